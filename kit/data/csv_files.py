"""Read CSV files, which may be compressed or have passed through a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kit.data.tables import Columns, Types, numbers, reading, require_among
from kit.errors import KitError

CHUNK_BYTES = 1 << 22


def csv_names(path: Path) -> list[str]:
    return _header(path)[0]


def _header(path: Path) -> tuple[list[str], str]:
    """The columns' names in lower case, and the delimiter."""
    with reading(path), io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as file:
        header = file.readline(1 << 20)
        delimiter = max(",;\t", key=header.count)
        names = next(csv.reader([header], delimiter=delimiter), [])
    return [name.strip().lower() for name in names], delimiter


def csv_chunks(
    path: Path, types: dict[str, pa.DataType], skip_empty_rows: bool = True
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Stream some columns, with their rows' numbers, which count from 1 below the header."""
    names, delimiter = _header(path)
    require_among(path, names, types)
    done = 0
    with reading(path):
        for chunk in _batches(path, names, delimiter, types):
            keep = np.full(len(chunk), not skip_empty_rows)
            for column in chunk.columns:
                if not keep.all():
                    keep |= column.is_valid().to_numpy(zero_copy_only=False)
            if keep.any():
                yield done + 1 + np.flatnonzero(keep), chunk if keep.all() else chunk.filter(keep)
            done += len(chunk)


def _batches(
    path: Path, names: list[str], delimiter: str, types: dict[str, pa.DataType]
) -> Iterator[pa.Table]:
    commas = delimiter == ";"  # spreadsheets choose it where the decimal mark is a comma
    parsed = dict.fromkeys(types, pa.string()) if commas else types
    options = (
        pa.csv.ReadOptions(column_names=names, skip_rows=1, block_size=CHUNK_BYTES),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        pa.csv.ConvertOptions(
            column_types=parsed,
            include_columns=list(types),
            strings_can_be_null=True,
            null_values=[" ", *pa.csv.ConvertOptions().null_values],
        ),
    )
    try:
        for batch in pa.csv.open_csv(path, *options):
            columns = [
                pc.replace_substring(pc.utf8_trim_whitespace(column), ",", ".").cast(kind)
                if column.type != kind
                else column
                for column, kind in zip(batch.columns, types.values(), strict=True)
            ]
            yield pa.table(columns, list(types))
    except pa.ArrowInvalid as error:
        if found := re.search(r"column #(\d+):.*invalid value ('.*')", str(error)):
            name, value = names[int(found[1])], found[2]
            raise KitError(f"{path}: the column {name} holds {value}, not a number.") from error
        raise


def read_csv(path: Path, types: Types, skip_empty_rows: bool = True) -> Columns:
    """Columns of numbers. Others are ignored."""
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0, t)] for name, t in types.items()}
    # Whole numbers come as text: ids above 2^53 must stay exact, and yet 7.0 is whole too.
    parsed = {name: pa.string() if t is np.int64 else pa.float64() for name, t in types.items()}
    for _, chunk in csv_chunks(path, parsed, skip_empty_rows):
        for name, dtype in types.items():
            column = chunk[name]
            if dtype is np.int64:
                column = pc.utf8_trim_whitespace(column)
                if pc.any(pc.match_substring(column, ".")).as_py():
                    column = pa.array(numbers(path, name, column, np.float64))
            parts[name].append(numbers(path, name, column, dtype))
    return {name: np.concatenate(columns) for name, columns in parts.items()}
