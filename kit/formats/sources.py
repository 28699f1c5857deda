"""GraphNeT's SQLite and parquet, and Prometheus's output, each read as named tables of numbers."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kit.data import tables
from kit.errors import KitError
from kit.files import LITTER

EVENT = "event_no"  # joins the tables
CHUNK_ROWS = 1 << 16


class Source(Protocol):
    columns: dict[str, list[str]]  # of each table, those that hold numbers

    def rows(self, table: str) -> int: ...

    def chunks(self, table: str, columns: list[str]) -> Iterator[tables.Columns]:
        """`EVENT` as int64, and the `columns` as float64, NaN where a value is missing."""


def open_source(path: Path) -> Source:
    """A database, a folder with one or with a folder for each table, or Prometheus's files."""
    if not path.exists():
        raise KitError(f"{path} is missing.")
    if path.is_file():
        return Prometheus([path]) if tables.is_parquet(path) else Database(path)
    folder = path / "merged" if (path / "merged").is_dir() else path
    if databases := _files(folder, "*.db"):
        if len(databases) > 1:
            raise KitError(f"{folder} holds {len(databases)} databases; name one.")
        return Database(databases[0])
    if files := _files(folder, "*.parquet"):
        return Prometheus(files)
    if not (folders := {file.parent for file in _files(folder, "*/*.parquet")}):
        raise KitError(
            f"{path} holds neither GraphNeT's SQLite or parquet, nor Prometheus's files."
        )
    return ParquetTables({own.name: _files(own, "*.parquet") for own in sorted(folders)})


def _files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in sorted(folder.glob(pattern)) if not LITTER.fullmatch(path.name)]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, path: Path) -> None:
        self.path, self.columns = path, dict[str, list[str]]()
        with self._open() as database:
            names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            for (name,) in names.fetchall():
                cursor = database.execute(f"SELECT * FROM {_quoted(name)} LIMIT 1000")
                if rows := cursor.fetchall():  # a column may hold any type, whatever it declares
                    columns = zip(cursor.description, zip(*rows, strict=True), strict=True)
                    self.columns[name] = [
                        about[0]
                        for about, values in columns
                        if any(isinstance(value, int | float) for value in values)
                    ]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        # Even to read, SQLite may leave files beside a database, unless told that none writes.
        live = any(Path(f"{self.path}-{log}").exists() for log in ("wal", "journal"))
        address = f"{self.path.as_uri()}?mode=ro&immutable={int(not live)}"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                yield database
        except sqlite3.Error as error:
            raise KitError(f"{self.path} cannot be read as a SQLite database: {error}.") from error

    def rows(self, table: str) -> int:
        with self._open() as database:
            return database.execute(f"SELECT count(*) FROM {_quoted(table)}").fetchone()[0]

    def chunks(self, table: str, columns: list[str]) -> Iterator[tables.Columns]:
        numbers = [
            f"iif(typeof({q}) IN ('integer', 'real'), {q}, NULL)" for q in map(_quoted, columns)
        ]
        record = np.dtype([("", np.int64), *(("", np.float64) for _ in columns)])
        with self._open() as database:
            cursor = database.execute(
                f"SELECT {', '.join([EVENT, *numbers])} FROM {_quoted(table)}"
            )
            while rows := cursor.fetchmany(CHUNK_ROWS):
                try:
                    found = np.array(rows, record)
                except (TypeError, ValueError) as error:
                    raise KitError(f"{self.path}: {table} has a row with no {EVENT}.") from error
                yield {name: found[f"f{i}"] for i, name in enumerate([EVENT, *columns])}


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


class ParquetTables:
    def __init__(self, files: dict[str, list[Path]]) -> None:
        self.files, self.columns = files, dict[str, list[str]]()
        for table, (first, *_) in files.items():
            names = tables.parquet_names(first)
            others = [field.name for field in pq.read_schema(first) if not _is_number(field.type)]
            self.columns[table] = [name for name in names if name not in others]

    def rows(self, table: str) -> int:
        return sum(map(tables.parquet_rows, self.files[table]))

    def chunks(self, table: str, columns: list[str]) -> Iterator[tables.Columns]:
        for path in self.files[table]:
            tables.require_columns(path, [EVENT, *columns])
            for batch in tables.parquet_batches(path, [EVENT, *columns], CHUNK_ROWS):
                event = tables.numbers(path, EVENT, batch[EVENT], np.int64)
                yield {EVENT: event} | {name: _floats(batch[name]) for name in columns}


class Prometheus:
    """A row is an event, with a struct of its truth and one of lists of its photons.

    Events are numbered in the order of the files and their rows.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        with tables.reading(files[0]):
            structs = [
                field for field in pq.read_schema(files[0]) if pa.types.is_struct(field.type)
            ]
        self.columns: dict[str, list[str]] = {}
        for struct in structs:
            lists = struct.name != "mc_truth"
            kinds = {
                f.name: getattr(f.type, "value_type", f.type) if lists else f.type
                for f in struct.type
            }
            self.columns[struct.name] = [EVENT, *(n for n, k in kinds.items() if _is_number(k))]
        if "mc_truth" not in self.columns:
            raise KitError(
                f"{files[0]} is not Prometheus's output. For GraphNeT's parquet, name the folder "
                "above the tables' own. For a plain table of pulses, there is `kit reconstruct`."
            )

    def rows(self, table: str) -> int:
        if table == "mc_truth":
            return sum(map(tables.parquet_rows, self.files))
        return sum(len(chunk["t"]) for chunk in self.chunks(table, ["t"]))

    def chunks(self, table: str, columns: list[str]) -> Iterator[tables.Columns]:
        done, photons = 0, table != "mc_truth"
        for path in self.files:
            tables.require_columns(path, [table])
            # Few at a time, since one event may have a million photons.
            for batch in tables.parquet_batches(
                path, [f"{table}.{name}" for name in columns], 32 if photons else 4096
            ):
                fields, event = (
                    [batch[table].field(n) for n in columns],
                    done + np.arange(len(batch)),
                )
                if photons:
                    event = event.repeat(pc.list_value_length(fields[0]).fill_null(0).to_numpy())
                    fields = [field.flatten() for field in fields]
                if any(len(field) != len(event) for field in fields):
                    raise KitError(f"{path}: the lists of an event's photons differ in length.")
                done += len(batch)
                yield {EVENT: event} | dict(zip(columns, map(_floats, fields), strict=True))
