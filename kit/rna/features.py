"""What a model is told of an RNA's likely structure, computed on all cores and cached."""

import hashlib
import importlib.util
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path, cache_folder
from kit.platform import progress_bar
from kit.rna.files import read_pairs
from kit.rna.sequences import Sequences
from kit.threads import cores, in_threads

PROFILES = ("bulge", "exterior", "hairpin", "interior", "multibranch", "stem")
FOLDING = Path(__file__).with_name("folding.py")
FOLDED = len(PROFILES) + 2
SEQUENCES_PER_PROCESS = 500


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
        _fold(sequences, "sampled" if features.profiles == "sampled" else "exact", wanted, out)
    if features.pairs == "files" and pair_files:
        folder, offsets = as_path(pair_files), sequences.offsets
        for name, start, end in zip(sequences.ids, offsets, offsets[1:], strict=False):
            out[start:end, -2:] = read_pairs(folder, name, end - start)
    return out


def _fold(sequences: Sequences, method: str, columns: slice, out: np.ndarray) -> None:
    texts = sequences.texts
    with _database(method) as known:
        missing = [text for text in dict.fromkeys(texts) if _look_up(known, text) is None]
        size = min(max(-(-len(missing) // cores()), 16), SEQUENCES_PER_PROCESS)
        with progress_bar(total=len(missing), desc="folding", hidden=len(missing) < 100) as bar:
            batches = (missing[start : start + size] for start in range(0, len(missing), size))
            in_threads(lambda batch: bar.update(_fold_and_keep(batch, method)), batches)
        for text, start in zip(texts, sequences.offsets, strict=False):
            folded = np.frombuffer(_look_up(known, text) or b"", np.float16).reshape(-1, FOLDED)
            out[start : start + len(text)] = folded[:, columns][:, : out.shape[1]]


def _fold_and_keep(texts: list[str], method: str) -> int:
    command = [sys.executable, "-P", str(FOLDING), method]
    done = subprocess.run(command, input="\n".join(texts).encode(), capture_output=True)
    ends = np.cumsum([2 * FOLDED * len(text) for text in texts])
    if done.returncode or len(done.stdout) != ends[-1]:
        raise KitError(f"ViennaRNA failed: {done.stderr.decode(errors='replace')[-300:]}")
    rows = zip(map(_key, texts), map(slice, [0, *ends], ends), strict=False)
    with _database(method) as known:
        known.executemany(
            "REPLACE INTO folded VALUES (?, ?)", [(k, done.stdout[s]) for k, s in rows]
        )
    return len(texts)


@contextmanager
def _database(method: str) -> Iterator[sqlite3.Connection]:
    """One file, whose transactions make a stopped run keep all that it had finished."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    path = cache_folder() / f"rna-{method}-1.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=600)) as known, known:
            known.execute("CREATE TABLE IF NOT EXISTS folded (key BLOB PRIMARY KEY, features BLOB)")
            yield known
    except sqlite3.Error as error:
        raise KitError(
            f"The cache {path} cannot be used ({error}); it is safe to delete."
        ) from error


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


def _look_up(known: sqlite3.Connection, text: str) -> bytes | None:
    row = known.execute("SELECT features FROM folded WHERE key = ?", [_key(text)]).fetchone()
    return row and row[0]
