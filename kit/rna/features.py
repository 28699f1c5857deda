"""What a model is told of an RNA's likely structure."""

import importlib.util
from dataclasses import dataclass

import numpy as np

from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path
from kit.rna.cache import fill
from kit.rna.pairs import read_pairs
from kit.rna.sequences import Sequences

PROFILES = ("bulge", "exterior", "hairpin", "interior", "multibranch", "stem")


@dataclass(frozen=True)
class Features:
    """A model's input settings, which travel with it in its file. By default, only the letters."""

    profiles: str = "none"  # CapR's six: "exact", or "sampled" from 1,000 structures
    pairs: str = "none"  # sum and maximum: from "vienna", or from the competition's "files"

    def __post_init__(self) -> None:
        require_one_of("profiles", self.profiles, ("none", "exact", "sampled"))
        require_one_of("pairs", self.pairs, ("none", "vienna", "files"))

    @property
    def width(self) -> int:
        return len(PROFILES) * (self.profiles != "none") + 2 * (self.pairs != "none")

    @property
    def folds(self) -> bool:
        return self.profiles != "none" or self.pairs == "vienna"

    def require(self, pair_files: PathLike | None) -> None:
        """Refuse now what could not be computed later."""
        if self.folds and not has_vienna():
            raise KitError("Structure features need ViennaRNA: pip install ViennaRNA")
        if self.pairs == "files" and not pair_files:
            raise KitError("This model reads pair files; name their folder with --pair-files.")


def has_vienna() -> bool:
    return importlib.util.find_spec("RNA") is not None


def structure_features(
    sequences: Sequences | str | list[str],
    features: Features = Features("exact", "vienna"),
    pair_files: PathLike | None = None,
) -> np.ndarray:
    """(bases, up to 8) in float16: the `PROFILES`, then the sum and maximum of pair chances."""
    sequences = Sequences.of(sequences)
    features.require(pair_files)
    out = np.zeros((len(sequences.bases), features.width), np.float16)
    if features.folds:
        wanted = slice(0 if features.profiles != "none" else -2, None)
        fill(out, sequences, "sampled" if features.profiles == "sampled" else "exact", wanted)
    if features.pairs == "files" and pair_files:
        folder, offsets = as_path(pair_files), sequences.offsets
        for name, start, end in zip(sequences.ids, offsets, offsets[1:], strict=False):
            out[start:end, -2:] = read_pairs(folder, name, end - start)
    return out
