"""Fold each sequence once: on all cores, into a cache that outlives the run."""

import hashlib
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from kit.errors import KitError
from kit.files import cache_folder
from kit.platform import progress_bar
from kit.rna.sequences import Sequences
from kit.threads import cores, in_threads

FOLDING = Path(__file__).with_name("folding.py")
FOLDED = 8  # numbers for each base
SEQUENCES_PER_PROCESS = 500


def fill(out: np.ndarray, sequences: Sequences, method: str, columns: slice) -> None:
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
