"""The submission file: write it, and check it as Kaggle would."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kit.data.csv_files import read_csv
from kit.data.events import positions
from kit.data.tables import reading, refuse_degrees, refuse_duplicates
from kit.directions import to_angles
from kit.errors import KitError
from kit.files import PathLike, as_path, writing
from kit.sources import QUICK_EVENTS, Data, open_data

HEADER = "event_id,azimuth,zenith"


def write_submission(path: Path, event_id: np.ndarray, vectors: np.ndarray) -> None:
    """The file takes its name only once it has been read back and checked."""
    angles = (np.floor(angle * 1e7) / 1e7 for angle in to_angles(vectors))  # down, to stay in range
    table = pa.table([event_id, *angles], HEADER.split(","))
    with writing(path) as temporary:
        with temporary.open("wb") as file:
            file.write(f"{HEADER}\n".encode())
            pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=False))
        _check(temporary, event_id)


def check(path: PathLike, data: Data = None) -> int:
    """The number of rows, if the file is a valid submission for this data; else a `KitError`."""
    return _check(as_path(path), open_data(data, QUICK_EVENTS, submitting=True).submission_ids())


def _check(path: Path, wanted: np.ndarray) -> int:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        header = file.readline(200).rstrip("\r\n").replace('"', "")
    if header != HEADER:
        hint = " It has an index column; save with index=False." if header.endswith(HEADER) else ""
        raise KitError(f"{path}: the first line must be {HEADER}, not {header!r}.{hint}")
    table = read_csv(
        path, {"event_id": np.int64, "azimuth": np.float64, "zenith": np.float64}, False
    )
    ids = table["event_id"]
    refuse_degrees(path, table["azimuth"], table["zenith"])
    if not np.array_equal(ids, wanted):
        refuse_duplicates(path, "event_id", ids)
        lost, stray = wanted[positions(wanted, ids) < 0], ids[positions(ids, wanted) < 0]
        if len(lost):
            raise KitError(f"{path} has no row for {len(lost):,} events, such as {lost[0]}.")
        if len(stray):
            raise KitError(f"{path} has a row for event {stray[0]}, which is not a test event.")
    return len(ids)
