"""Which events each batch holds, and their labels, without loading a 132-million-row file."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from kit.data.tables import Types, parquet_chunks, parquet_rows, refuse_degrees
from kit.files import cache_folder, temporary_name

TYPES: dict[str, Types] = {
    "test": {"event_id": np.int64},
    "train": {"event_id": np.int64, "azimuth": np.float32, "zenith": np.float32},
}
SMALL_ROWS = 4_000_000  # up to here, reading the file again is quicker than keeping a cache


def read_meta(path: Path, split: str, present: list[int]) -> dict[int, Callable[[], np.ndarray]]:
    """A loader of records per batch id: for all test batches, and for the train files present."""
    if split == "train" and parquet_rows(path) > SMALL_ROWS:
        return _cached(path, present)
    pieces = defaultdict(list)
    for batch_id, records in _scan(path, split, present if split == "train" else None):
        pieces[batch_id].append(records)
    return {batch_id: partial(np.concatenate, pieces[batch_id]) for batch_id in sorted(pieces)}


def _record(split: str) -> np.dtype:
    return np.dtype(list(TYPES[split].items()))


def _scan(path: Path, split: str, wanted: list[int] | None) -> Iterator[tuple[int, np.ndarray]]:
    """One streaming pass, yielding each chunk's rows grouped by batch."""
    for chunk in parquet_chunks(path, {"batch_id": np.int32, **TYPES[split]}):
        order = np.argsort(chunk["batch_id"], kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(chunk["batch_id"][order])) + 1):
            batch_id = int(chunk["batch_id"][rows[0]])
            if wanted is None or batch_id in wanted:
                columns = [chunk[name][rows] for name in TYPES[split]]
                if split == "train":
                    refuse_degrees(path, *columns[1:])
                yield batch_id, np.rec.fromarrays(columns, dtype=_record(split))


def _cached(path: Path, present: list[int]) -> dict[int, Callable[[], np.ndarray]]:
    """Split the labels into a file per batch in the cache, once."""
    stat = path.stat()
    key = hashlib.sha256(repr((path.resolve(), stat.st_size, stat.st_mtime_ns)).encode())
    folder = cache_folder() / f"labels-{key.hexdigest()[:16]}"
    missing = [batch_id for batch_id in present if not (folder / str(batch_id)).exists()]
    if missing:
        scratch = temporary_name(folder)
        scratch.mkdir(parents=True)
        try:
            for batch_id, records in _scan(path, "train", missing):
                with (scratch / str(batch_id)).open("ab") as file:
                    file.write(records.tobytes())
            folder.mkdir(exist_ok=True)
            for name in map(str, missing):
                (scratch / name).touch()
                (scratch / name).replace(folder / name)
        finally:
            shutil.rmtree(scratch)
    files = {batch_id: folder / str(batch_id) for batch_id in present}
    return {
        batch_id: partial(np.fromfile, file, _record("train"))
        for batch_id, file in files.items()
        if file.stat().st_size
    }
