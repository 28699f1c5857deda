"""Read columns from parquet and CSV files, or say what is wrong with the file."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kit.errors import KitError

CHUNK_ROWS, CHUNK_BYTES = 1 << 18, 1 << 22
WHOLE = pa.decimal128(38, 10)  # keeps ids above 2^53 exact, and yet takes 7.0 for 7
DAMAGE = (pa.ArrowException, OSError, EOFError, UnicodeError, csv.Error, zlib.error)

Columns = dict[str, np.ndarray]
Types = dict[str, type[np.generic]]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a parser's complaint into a message that names the file."""
    if not path.is_file():
        if Path(f"{path}.zip").is_file():
            raise KitError(f"{path} is missing, but {path.name}.zip is there; unzip it.")
        raise KitError(f"{path} is not a file." if path.exists() else f"{path} is missing.")
    try:
        yield
    except (*DAMAGE, zipfile.BadZipFile) as error:
        if is_parquet(path) and zipfile.is_zipfile(path):
            raise KitError(f"{path} is a zip archive; unzip it.") from error
        raise KitError(f"{path} cannot be read; is it damaged or cut short? ({error})") from error


def is_parquet(path: Path) -> bool:
    return path.name.lower().removesuffix(".zip").endswith((".parquet", ".pq"))


def parquet_rows(path: Path) -> int:
    with reading(path):
        return int(pq.read_metadata(path).num_rows)


def _counted_index(schema: pa.Schema) -> dict[str, range]:
    """pandas stores an index of evenly spaced ids as a note, and not as a column."""
    notes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [note for note in notes if isinstance(note, dict) and note.get("name")]
    found = {str(note["name"]): range(note["start"], note["stop"], note["step"]) for note in ranges}
    return {name: ids for name, ids in found.items() if name not in schema.names}


def parquet_names(path: Path) -> list[str]:
    with reading(path):
        schema = pq.read_schema(path)
    return [*schema.names, *_counted_index(schema)]


def require_columns(path: Path, names: Iterable[str]) -> None:
    require_among(path, parquet_names(path), names)


def parquet_batches(path: Path, names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Stream some columns. Memory stays small however large the file's row groups are."""
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 18, pre_buffer=False) as file:
        counted, done = _counted_index(file.schema_arrow), 0
        stored = [name for name in names if name not in counted]
        for batch in file.iter_batches(rows, columns=stored, use_threads=False):
            for name in counted.keys() & names:
                ids = counted[name][done : done + len(batch)]
                batch = batch.append_column(
                    name, pa.array(np.arange(ids.start, ids.stop, ids.step))
                )
            done += len(batch)
            yield batch


def parquet_chunks(path: Path, types: Types) -> Iterator[Columns]:
    require_columns(path, types)
    for chunk in parquet_batches(path, list(types), CHUNK_ROWS):
        yield {name: numbers(path, name, chunk[name], types[name]) for name in types}


def read_parquet(path: Path, types: Types) -> Columns:
    rows, done = parquet_rows(path), 0
    columns = {name: np.empty(rows, dtype) for name, dtype in types.items()}
    for chunk in parquet_chunks(path, types):
        for name, values in chunk.items():
            columns[name][done : done + len(values)] = values
        done += len(values)
    return columns


def open_bytes(path: Path) -> IO[bytes]:
    """A file's contents, unpacked if its name ends in .gz, .bz2, .zst or .zip."""
    if path.suffix.lower() != ".zip":
        return pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else "detect")
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^./]", name)]
        if len(files) != 1:
            raise KitError(f"{path} holds {len(files)} files; unzip it, and name one.")
        return archive.open(files[0])


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig", errors="replace")


def find_header(path: Path, wanted: Collection[str]) -> tuple[list[str], str, int]:
    """The columns' names in lower case, the delimiter, and the number of the header's line.

    The header is the line that names the most `wanted` columns, so a title above it does no harm.
    """
    with reading(path):
        if is_parquet(path):
            return [plain_name(name) for name in parquet_names(path)], "", 0
        with open_text(path) as file:
            best: tuple[list[str], str, int] = ([], ",", 0)
            for number, line in enumerate(islice(file, 1_000), start=1):
                for delimiter in ",;\t|":
                    names = [
                        plain_name(name) for name in next(csv.reader([line], delimiter=delimiter))
                    ]
                    if len({*names} & {*wanted}) > len({*best[0]} & {*wanted}):
                        best = names, delimiter, number
                if {*wanted} <= {*best[0]}:
                    break
    if not best[0]:
        raise KitError(f"{path} must be a UTF-8 table with the columns {', '.join(wanted)}.")
    return best


def plain_name(name: str) -> str:
    return "_".join(name.lower().strip('#" ').split())


def table_chunks(
    path: Path, types: dict[str, pa.DataType], skip_empty_rows: bool = True
) -> Generator[tuple[np.ndarray, pa.Table], None, None]:
    """Stream columns of a CSV or parquet file, with their rows' numbers, which count from 1."""
    names, delimiter, line = find_header(path, types)
    require_among(path, names, types)
    done = 0
    with reading(path):
        for batch in _batches(path, names, delimiter, line, types):
            columns = zip(types.items(), batch.columns, strict=True)
            chunk = pa.table({name: _cast(path, name, own, kind) for (name, kind), own in columns})
            keep = np.full(len(chunk), not skip_empty_rows)
            for column in chunk.columns:
                if not keep.all():
                    keep |= column.is_valid().to_numpy(zero_copy_only=False)
            if keep.any():
                yield done + 1 + np.flatnonzero(keep), chunk if keep.all() else chunk.filter(keep)
            done += len(chunk)


def _batches(
    path: Path, names: list[str], delimiter: str, line: int, types: dict[str, pa.DataType]
) -> Iterator[pa.RecordBatch]:
    if is_parquet(path):
        stored = [parquet_names(path)[names.index(name)] for name in types]
        for batch in parquet_batches(path, stored, CHUNK_ROWS // 32):
            yield batch.select(stored)
        return
    reads = pa.csv.ReadOptions(column_names=names, skip_rows=line, block_size=CHUNK_BYTES)
    parses = pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    parses.invalid_row_handler = lambda row: "error" if row.text.strip(",; \t") else "skip"
    converts = pa.csv.ConvertOptions(include_columns=list(types), strings_can_be_null=True)
    converts.null_values = [" ", *converts.null_values]
    # Spreadsheets choose semicolons where the decimal mark is a comma, so numbers come as text.
    converts.column_types = dict.fromkeys(types, pa.string()) if delimiter == ";" else types
    try:
        yield from pa.csv.open_csv(open_bytes(path), reads, parses, converts)
    except pa.ArrowInvalid as error:
        if found := re.search(r"column #(\d+): (.*)", str(error)):
            raise _unusable(path, names[int(found[1])], found[2]) from error
        raise


def _cast(path: Path, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == pa.string() and kind != pa.string():
        column = pc.replace_substring(pc.utf8_trim_whitespace(column), ",", ".")
    try:
        # pyarrow refuses a cast that would change a whole number; rounding a float is fine.
        return column.cast(kind, safe=not pa.types.is_floating(kind))
    except pa.ArrowException as error:
        raise _unusable(path, name, error) from error


def _unusable(path: Path, name: str, cause: object) -> KitError:
    return KitError(f"{path}: the column {name} has an unusable value ({cause}).")


def read_csv(path: Path, types: Types, skip_empty_rows: bool = True) -> Columns:
    """Columns of numbers. Others are ignored."""
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0, t)] for name, t in types.items()}
    by_kind = {"i": WHOLE, "u": WHOLE, "f": pa.float64(), "b": pa.bool_()}
    parsed = {name: by_kind[np.dtype(dtype).kind] for name, dtype in types.items()}
    for _, chunk in table_chunks(path, parsed, skip_empty_rows):
        for name, dtype in types.items():
            parts[name].append(numbers(path, name, chunk[name], dtype))
    return {name: np.concatenate(columns) for name, columns in parts.items()}


def require_among(path: Path, present: Sequence[str], names: Iterable[str]) -> None:
    for name in names:
        if present.count(name) != 1:
            found = ", ".join(present[:12])
            raise KitError(f"{path} needs one column named {name}; its columns are: {found[:200]}.")


def numbers(path: Path, name: str, column: pa.Array, dtype: type[np.generic]) -> np.ndarray:
    if column.null_count:
        raise KitError(f"{path}: the column {name} has empty or NaN values.")
    if dtype is np.bool_ and column.type != pa.bool_():
        for flag in column.unique().to_pylist():  # a cast would take -0.5 and 0.5 alike for true
            if flag not in (0, 1) and str(flag).strip().lower() not in ("0", "1", "true", "false"):
                raise _unusable(path, name, f"{flag!r} is not 0, 1, true or false")
    rounded = dtype is np.int64 and pa.types.is_floating(column.type)
    if rounded and np.spacing(np.abs(column.to_numpy()).max(initial=0)) > 1:
        raise KitError(f"{path}: {name} was rounded by {column.type}; store it as integers.")
    values = _cast(path, name, column, pa.from_numpy_dtype(dtype)).to_numpy(zero_copy_only=False)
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
