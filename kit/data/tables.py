"""Read columns of numbers from parquet files, or say what is wrong with the file."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kit.errors import KitError

CHUNK_ROWS = 1 << 18

Columns = dict[str, np.ndarray]
Types = dict[str, type[np.generic]]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a parser's complaint into a message that names the file."""
    if not path.is_file():
        raise KitError(f"{path} is missing.")
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, csv.Error) as error:
        raise KitError(f"{path} cannot be read; is it damaged or cut short? ({error})") from error


def parquet_rows(path: Path) -> int:
    with reading(path):
        return int(pq.read_metadata(path).num_rows)


def require_columns(path: Path, names: Iterable[str]) -> None:
    with reading(path):
        require_among(path, pq.read_schema(path).names, names)


def parquet_chunks(path: Path, types: Types) -> Iterator[Columns]:
    """Stream some columns. Memory stays small however large the file's row groups are."""
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        require_among(path, file.schema_arrow.names, types)
        for chunk in file.iter_batches(CHUNK_ROWS, columns=list(types), use_threads=False):
            yield {name: numbers(path, name, chunk[name], types[name]) for name in types}


def read_parquet(path: Path, types: Types) -> Columns:
    rows, done = parquet_rows(path), 0
    columns = {name: np.empty(rows, dtype) for name, dtype in types.items()}
    for chunk in parquet_chunks(path, types):
        for name, values in chunk.items():
            columns[name][done : done + len(values)] = values
        done += len(values)
    return columns


def require_among(path: Path, present: Sequence[str], names: Iterable[str]) -> None:
    for name in names:
        if present.count(name) != 1:
            found = ", ".join(present[:12])
            raise KitError(f"{path} needs one column named {name}; its columns are: {found[:200]}.")


def numbers(path: Path, name: str, column: pa.Array, dtype: type[np.generic]) -> np.ndarray:
    if column.null_count:
        raise KitError(f"{path}: the column {name} has empty or NaN values.")
    try:
        # pyarrow refuses a cast that would change a whole number; rounding a float is fine.
        column = column.cast(pa.from_numpy_dtype(dtype), safe=not issubclass(dtype, np.floating))
    except pa.ArrowException as error:
        raise KitError(f"{path}: the column {name} has an unusable value ({error}).") from error
    values: np.ndarray = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise KitError(f"{path}: the column {name} has NaN or infinite values.")
    return values


def refuse_duplicates(path: Path, name: str, ids: np.ndarray) -> None:
    ordered = np.sort(ids, kind="stable")
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        raise KitError(f"{path}: {name} {repeated[0]} appears more than once.")


def refuse_degrees(path: Path, azimuth: np.ndarray, zenith: np.ndarray) -> None:
    rounding = 1e-5
    for name, angles, top in [("azimuth", azimuth, 2 * np.pi), ("zenith", zenith, np.pi)]:
        outside = angles[(angles < -rounding) | (angles > top + rounding)]
        if len(outside):
            raise KitError(
                f"{path}: {name} {outside[0]:g} is outside 0 to {top:.4f}. "
                "Angles must be in radians, not degrees."
            )
