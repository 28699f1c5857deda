"""The pair probabilities that the competition supplies, a file for each sequence."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from kit.errors import KitError


@cache
def _index(folder: Path) -> dict[str, str]:
    """The folder that holds each sequence id's file, anywhere under this one."""
    if not folder.is_dir():
        raise KitError(f"The folder of pair files, {folder}, does not exist.")
    return {
        name.removesuffix(".txt"): parent
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.endswith(".txt")
    }


def find_pairs(folder: Path, sequence_id: str) -> Path:
    if sequence_id not in _index(folder):
        _index.cache_clear()  # so that a second try sees files that were added meanwhile
        raise KitError(f"There is no {sequence_id}.txt under {folder}.")
    return Path(_index(folder)[sequence_id], f"{sequence_id}.txt")


def read_pairs(folder: Path, sequence_id: str, length: int) -> np.ndarray:
    """(bases, 2): the sum and the greatest of each base's pair probabilities."""
    path = find_pairs(folder, sequence_id)
    try:
        pairs = np.array(path.read_text("utf-8-sig").split(), float).reshape(-1, 3)
    except ValueError as error:
        raise KitError(f"{path} must have lines of `i j p` ({error}).") from error
    bases, chance = pairs[:, :2].T.ravel(), np.tile(pairs[:, 2], 2)
    if not ((bases >= 1) & (bases <= length) & (chance >= 0) & (chance <= 1.001)).all():
        raise KitError(f"{path}: i and j must be 1 to {length}, and p from 0 to 1.")
    found, places = np.zeros((2, length)), bases.astype(int) - 1
    np.add.at(found[0], places, chance)
    np.maximum.at(found[1], places, chance)
    return found.T
