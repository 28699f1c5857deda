"""Made-up hairpins in the competition's layout, for where its files are out of reach."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kit.files import PathLike, as_path, cache_folder, writing_folder
from kit.platform import attached
from kit.rna.sequences import LETTERS, REAGENTS

TRAIN, TEST = "train_data.csv", "test_sequences.csv"
UNPAIRED = np.array([[0.8, 0.5, 0.08, 0.08], [0.75, 0.3, 0.45, 0.55]])  # by reagent and letter
UNMEASURED = 3  # bases at each end


class DataFiles(NamedTuple):
    train: Path
    test: Path
    synthetic: bool


def find_files(folder: PathLike | None = None) -> DataFiles:
    """In the folder named, else attached on Kaggle, else synthetic ones, which it announces."""
    found = [as_path(folder)] if folder else [path.parent for path in attached(TRAIN)]
    if found:
        return DataFiles(found[0] / TRAIN, found[0] / TEST, False)
    print("No Ribonanza data was named or found: using SYNTHETIC hairpins.")
    cached = cache_folder() / "rna-synthetic-1"
    if not (cached / TEST).exists():
        write_hairpins(cached)
    return DataFiles(cached / TRAIN, cached / TEST, True)


def hairpins(length: int, rng: np.random.Generator) -> tuple[str, np.ndarray]:
    """A chain of hairpins, and which of its bases are paired."""
    bases, paired = rng.choice(4, length, p=[0.55, 0.17, 0.11, 0.17]), np.zeros(length, bool)
    start = rng.integers(2, 8)
    while start + 2 * (stem := rng.integers(5, 10)) + (loop := rng.integers(4, 8)) <= length:
        left = start + np.arange(stem)
        right = left[::-1] + stem + loop
        bases[left] = rng.choice(4, stem, p=[0.2, 0.3, 0.3, 0.2])
        bases[right] = 3 - bases[left]  # A with U, C with G
        paired[left] = paired[right] = True
        start = right[0] + rng.integers(3, 10)
    return "".join(LETTERS[base] for base in bases), paired


def write_hairpins(folder: PathLike, train: int = 2_000, test: int = 40, seed: int = 0) -> None:
    """Unpaired bases react. Some sequences are measured well, and others very badly."""
    rng, rows, values = np.random.default_rng(seed), [], []
    for number, length in enumerate(rng.choice([64, 96], train, p=[0.85, 0.15])):
        text, paired = hairpins(length, rng)
        for reagent, by_letter in zip(REAGENTS, UNPAIRED, strict=True):
            truth = np.where(paired, 0.04, by_letter[[LETTERS.index(letter) for letter in text]])
            error = rng.lognormal(-2, 0.9) * rng.uniform(0.7, 1.3, length)
            columns = np.full((2, 96), np.nan)
            inner = slice(UNMEASURED, length - UNMEASURED)
            columns[:, inner] = rng.normal(truth, error)[inner], error[inner]
            rows.append((f"s{number}", text, reagent, int(truth.mean() > error.mean())))
            values.append(columns.ravel())
    names = [f"reactivity{kind}_{base + 1:04}" for kind in ("", "_error") for base in range(96)]
    table = pd.DataFrame(rows, columns=["sequence_id", "sequence", "experiment_type", "SN_filter"])
    ends = np.cumsum(lengths := rng.choice([96, 160], test))
    tests = {
        "id_min": ends - lengths,
        "id_max": ends - 1,
        "sequence_id": [f"t{number}" for number in range(test)],
        "sequence": [hairpins(length, rng)[0] for length in lengths],
    }
    with writing_folder(folder, "rna") as out:
        table.join(pd.DataFrame(values, columns=names).round(3)).to_csv(out / TRAIN, index=False)
        pd.DataFrame(tests).to_csv(out / TEST, index=False)
