"""What a model is told of an RNA's likely structure: folded by ViennaRNA, or read from files."""

import hashlib
import importlib.util
import os
import sqlite3
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from kit.environment import cores, in_threads, progress_bar
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path, cache_folder
from kit.rna.sequences import Sequences

PROFILES = ("bulge", "exterior", "hairpin", "interior", "multibranch", "stem")
FOLDING = Path(__file__).with_name("folding.py")
FOLDED = 8  # numbers for each base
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
        return (0 if self.profiles == "none" else len(PROFILES)) + (
            0 if self.pairs == "none" else 2
        )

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
    if not isinstance(features, Features):
        raise KitError(f'Name the features like rna.Features("exact", "vienna"), not {features!r}.')
    features.require(pair_files)
    out = np.zeros((len(sequences.bases), features.width), np.float16)
    if features.folds:
        wanted = slice(0 if features.profiles != "none" else -2, None)
        _fill(out, sequences, "sampled" if features.profiles == "sampled" else "exact", wanted)
    if features.pairs == "files" and pair_files:
        folder, offsets = as_path(pair_files), sequences.offsets
        for name, start, end in zip(sequences.ids, offsets, offsets[1:], strict=False):
            out[start:end, -2:] = read_pairs(folder, name, end - start)
    return out


def _fill(out: np.ndarray, sequences: Sequences, method: str, columns: slice) -> None:
    """Fold each sequence once: on all cores, and into a cache that outlives the run."""
    missing = defaultdict(list)  # where each sequence's copies start
    for text, start in zip(sequences.texts, sequences.offsets.tolist(), strict=False):
        missing[text].append(start)

    def place(text: str, folded: np.ndarray) -> None:
        for start in missing.pop(text):
            out[start : start + len(text)] = folded[:, columns][:, : out.shape[1]]

    for text, folded in _recall(list(missing), method):
        place(text, folded)

    def fold_batch(batch: list[str]) -> None:
        found = _fold(batch, method)
        _keep(batch, found, method)
        for text, folded in zip(batch, found, strict=True):
            place(text, folded)
        bar.update(len(batch))

    texts = list(missing)
    size = min(max(-(-len(texts) // cores()), 16), SEQUENCES_PER_PROCESS)
    with progress_bar(total=len(texts), desc="folding", hidden=len(texts) < 100) as bar:
        in_threads(fold_batch, (texts[i : i + size] for i in range(0, len(texts), size)))


def _fold(texts: list[str], method: str) -> list[np.ndarray]:
    command, lines = [sys.executable, "-P", str(FOLDING), method], "\n".join(texts).encode()
    done = subprocess.run(command, input=lines, capture_output=True)
    if done.returncode:  # numba's cache may be damaged, or have nowhere to go
        done = subprocess.run([*command, "--no-cache"], input=lines, capture_output=True)
    ends = np.cumsum([len(text) for text in texts])
    if done.returncode or len(done.stdout) != 2 * FOLDED * ends[-1]:
        raise KitError(f"ViennaRNA failed: {done.stderr.decode(errors='replace')[-300:]}")
    return np.split(np.frombuffer(done.stdout, np.float16).reshape(-1, FOLDED), ends[:-1])


def _recall(texts: list[str], method: str) -> Iterator[tuple[str, np.ndarray]]:
    """What the cache holds of these sequences, less any entry that is damaged."""
    with _optional_cache(method) as path, closing(_connect(path)) as database:
        for text in texts:
            query = database.execute("SELECT features FROM folded WHERE key = ?", [_key(text)])
            (entry,) = query.fetchone() or [None]
            if isinstance(entry, bytes) and len(entry) == 2 * FOLDED * len(text):
                folded = np.frombuffer(entry, np.float16).reshape(-1, FOLDED)
                values = folded.astype(np.float32)
                in_range = values.min() >= 0 and values.max() <= 1
                if in_range and abs(values[:, : len(PROFILES)].sum(axis=1) - 1).max() < 0.02:
                    yield text, folded


def _keep(texts: list[str], found: list[np.ndarray], method: str) -> None:
    """One transaction, so that a stopped run keeps all that it had finished."""
    rows = [(_key(text), folded.tobytes()) for text, folded in zip(texts, found, strict=True)]
    with _optional_cache(method) as path, closing(_connect(path)) as database, database:
        database.executemany("REPLACE INTO folded VALUES (?, ?)", rows)


@contextmanager
def _optional_cache(method: str) -> Iterator[Path]:
    """The cache's file. If it cannot be used, the block ends early and the work goes on."""
    path = cache_folder() / f"rna-{method}-1.sqlite"
    try:
        yield path
    except (OSError, sqlite3.OperationalError):  # read-only, full or locked
        pass
    except sqlite3.DatabaseError:  # damaged: the next write starts a new one
        with suppress(OSError):
            path.unlink()


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path, timeout=30)
    try:
        database.execute("CREATE TABLE IF NOT EXISTS folded (key BLOB PRIMARY KEY, features BLOB)")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


@cache
def _pair_folders(folder: Path) -> dict[str, str]:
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
    if sequence_id not in _pair_folders(folder):
        _pair_folders.cache_clear()  # so that a second try sees files that were added meanwhile
        raise KitError(f"There is no {sequence_id}.txt under {folder}.")
    return Path(_pair_folders(folder)[sequence_id], f"{sequence_id}.txt")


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
