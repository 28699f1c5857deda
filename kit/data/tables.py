"""Read columns of numbers from parquet and CSV files, or say what is wrong with the file."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kit.errors import KitError

CHUNK_ROWS, CHUNK_BYTES = 1 << 18, 1 << 22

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
        _require(path, pq.read_schema(path).names, names)


def parquet_chunks(path: Path, types: Types) -> Iterator[Columns]:
    """Stream some columns. Memory stays small however large the file's row groups are."""
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        _require(path, file.schema_arrow.names, types)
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


def csv_names(path: Path) -> list[str]:
    return _csv_header(path)[0]


def _csv_header(path: Path) -> tuple[list[str], str]:
    """The columns' names in lower case, and the delimiter."""
    with reading(path), io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as file:
        header = file.readline(1 << 20)
        delimiter = max(",;\t", key=header.count)
        names = next(csv.reader([header], delimiter=delimiter), [])
    return [name.strip().lower() for name in names], delimiter


def csv_chunks(
    path: Path, types: dict[str, pa.DataType], skip_empty_rows: bool = True
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Stream some columns of a table that may be compressed, or saved by a spreadsheet.

    Each chunk comes with its rows' numbers, which count from 1 below the header.
    """
    names, delimiter = _csv_header(path)
    _require(path, names, types)
    options = (
        pa.csv.ReadOptions(column_names=names, skip_rows=1, block_size=CHUNK_BYTES),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        pa.csv.ConvertOptions(
            column_types=types, include_columns=list(types), strings_can_be_null=True
        ),
    )
    done = 0
    with reading(path), pa.csv.open_csv(path, *options) as chunks:
        for chunk in chunks:
            keep = np.full(len(chunk), not skip_empty_rows)
            for column in chunk.columns:
                if not keep.all():
                    keep |= column.is_valid().to_numpy(zero_copy_only=False)
            if keep.any():
                table = pa.table(chunk if keep.all() else chunk.filter(keep))
                yield done + 1 + np.flatnonzero(keep), table
            done += len(chunk)


def read_csv(path: Path, types: Types, skip_empty_rows: bool = True) -> Columns:
    """Other columns are ignored."""
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0, t)] for name, t in types.items()}
    for _, chunk in csv_chunks(path, dict.fromkeys(types, pa.string()), skip_empty_rows):
        for name, dtype in types.items():
            text = pc.utf8_trim_whitespace(chunk[name])
            if pc.any(pc.match_substring(text, ".")).as_py():  # 7.0 is a whole number too
                text = pa.array(numbers(path, name, text, np.float64))
            parts[name].append(numbers(path, name, text, dtype))
    return {name: np.concatenate(columns) for name, columns in parts.items()}


def _require(path: Path, present: Sequence[str], names: Iterable[str]) -> None:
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
