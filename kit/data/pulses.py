"""From anyone's table of pulses to `Events`: rows in any order, sensors by id or by position."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kit.data import tables
from kit.data.events import Events, flagged, to_offsets
from kit.data.folder import GEOMETRY_FILE
from kit.data.geometry import ICECUBE, Geometry
from kit.data.locate import Layout, decoded, default_geometry, locate, open_geometry, position_codes
from kit.environment import progress_bar
from kit.errors import KitError
from kit.files import cache_folder

# Each column's names: the kit's own, then GraphNeT's and Prometheus's.
NAMES = {
    "event_id": ("event_id", "event_no"),
    "time": ("time", "dom_time", "t"),
    **{axis: (axis, f"dom_{axis}", f"sensor_pos_{axis}") for axis in "xyz"},
    **{name: (name,) for name in ("sensor_id", "charge", "auxiliary", "hlc")},
    "string": ("string", "string_id", "sensor_string_id"),
}
FLAGS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}
FLAGS |= dict.fromkeys(["-1", "-1.0", "none"], -1)  # GraphNeT writes -1 for what it does not know
SHELF_PULSES = 2_000_000  # about this many are held in memory at once
MERGED_NS = 10  # photons within this time on one sensor are one pulse


def find_columns(present: Collection[str], source: object) -> dict[str, str]:
    """From the kit's names to the table's. Positions win over ids, on which programs differ."""
    lower = {tables.plain_name(name): name for name in present}
    found = {}
    for name, aliases in NAMES.items():
        if known := [lower[alias] for alias in aliases if alias in lower]:
            found[name] = known[0]
    placed = {"x", "y", "z"} <= found.keys()
    if "time" not in found or not (placed or "sensor_id" in found):
        raise KitError(
            f"{source} needs the columns time and sensor_id, or time, x, y and z. "
            f"Its columns are: {', '.join(present)[:200]}."
        )
    likely = [name for name in present if re.fullmatch(r"(?i)(event|evt)\W?_?(id|n\w*)?", name)]
    if likely and "event_id" not in found:
        raise KitError(f"{source}: if {likely[0]} tells the events apart, rename it event_id.")
    unused = ["sensor_id", "string"] if placed else ["x", "y", "z"]
    return {name: own for name, own in found.items() if name not in unused}


def holds_photons(names: dict[str, str]) -> bool:
    """Prometheus writes a row for each photon, with no charge."""
    return "charge" not in names and names.get("x", "").lower() == "sensor_pos_x"


def _values(source: Any, name: str, own: str, column: pa.Array) -> np.ndarray:
    if name in ("auxiliary", "hlc"):
        codes, written = pd.factorize(column.to_pandas(), use_na_sentinel=False)
        flags = ["none" if pd.isna(flag) else str(flag).strip().lower() for flag in written]
        if odd := set(flags) - FLAGS.keys():
            raise KitError(
                f"{source}: {own} must hold true and false, or 1 and 0, not {odd.pop()}."
            )
        return np.array([FLAGS[flag] for flag in flags], np.int8)[codes]
    whole = pa.types.is_integer(column.type) or column.type == tables.WHOLE
    if name.endswith("_id") or (name == "time" and whole):
        return tables.numbers(source, own, column, np.int64)
    # A time keeps its own type, from which `Events` tells whether it was rounded.
    return tables.numbers(
        source, own, column, np.float32 if column.type == pa.float32() else np.float64
    )


def from_frame(frame: pd.DataFrame, geometry: Layout = None) -> Events:
    if not isinstance(frame, pd.DataFrame):
        raise KitError(f"Give a DataFrame with a row for each pulse, not {type(frame).__name__}.")
    source: Any = "The table of pulses"
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    held = [(str(name), frame.index.get_level_values(name)) for name in levels]
    held += [(str(name), column) for name, column in frame.items()]
    present = [name for name, _ in held]
    names, columns = find_columns(present, source), {}
    if "event_id" not in names and frame.index.nlevels > 1:
        raise KitError(f"{source}: if its index tells the events apart, name that level event_id.")
    for name, own in names.items():
        tables.require_among(source, present, [own])
        try:
            column = pa.array(dict(held)[own].to_numpy(), from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise KitError(f"{source}: the column {own} must hold numbers.") from error
        columns[name] = _values(source, name, own, column)
    return to_events(columns, open_geometry(geometry), holds_photons(names))


def from_file(path: Path, geometry: Layout = None) -> Iterator[Events]:
    """A CSV or parquet file's events, in parts that fit into memory.

    Sensor ids without a geometry mean that of the data folder which the file lies in, if any.
    """
    names = find_columns(tables.find_header(path, NAMES["time"])[0], path)
    if geometry is None and "sensor_id" in names:
        geometry = next((f for f in path.parents[:2] if (f / GEOMETRY_FILE).exists()), None)
    layout, (types, rows) = open_geometry(geometry), _types_and_rows(path, names)
    count = rows // SHELF_PULSES + 1 if "event_id" in names else 1
    with TemporaryDirectory(dir=cache_folder()) as folder:
        shelves = Shelves(Path(folder), count)
        with progress_bar(desc="reading", unit=" pulses", unit_scale=True, delay=2) as bar:
            for _, chunk in tables.table_chunks(path, types):
                batch = chunk.combine_chunks().to_batches()[0]
                shelves.add({n: _values(path, n, own, batch[own]) for n, own in names.items()})
                bar.update(len(batch))
        for number in progress_bar(range(count), unit="part", hidden=count == 1):
            if columns := shelves.take(number):
                try:
                    events = to_events(columns, layout, holds_photons(names))
                except KitError as error:
                    raise KitError(f"{path}: {error}") from error
                yield events


def _types_and_rows(path: Path, names: dict[str, str]) -> tuple[dict[str, pa.DataType], int]:
    """The type in which to read each column; and the number of rows, or more."""
    if tables.is_parquet(path):
        stored = {tables.plain_name(field.name): field.type for field in pq.read_schema(path)}
        return {own: stored.get(own, pa.int64()) for own in names.values()}, tables.parquet_rows(
            path
        )
    kinds = {
        "event_id": tables.WHOLE,
        "sensor_id": tables.WHOLE,
        "auxiliary": pa.string(),
        "hlc": pa.string(),
    }
    types = {own: kinds.get(name, pa.float64()) for name, own in names.items()}
    with closing(tables.table_chunks(path, {names["time"]: pa.float64()})) as chunks:
        if (first := next(chunks, None)) and abs(first[1][0][0].as_py()) > 2**53:
            types[names["time"]] = tables.WHOLE  # nanoseconds since 1970 need all their digits
    plain = path.suffix.lower() in (".csv", ".tsv", ".txt")
    return types, path.stat().st_size // (20 if plain else 4)


class Shelves:
    """Rows sorted into files by their event, so that each file holds whole events."""

    def __init__(self, folder: Path, count: int) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.count = folder, count
        self.waiting: list[np.ndarray] = []
        self.record: np.dtype | None = None

    def add(self, columns: tables.Columns) -> None:
        self.record = np.dtype([(name, column.dtype) for name, column in columns.items()])
        self.waiting.append(np.rec.fromarrays(list(columns.values()), self.record))
        if sum(rows.nbytes for rows in self.waiting) > max(2**24, 2**15 * self.count):
            self._write()

    def _write(self) -> None:
        rows, self.waiting = np.concatenate(self.waiting), []
        shelf = np.zeros(len(rows), np.uint16)
        if self.count > 1:  # the factor spreads ids that come in regular steps
            mixed = rows["event_id"].astype(np.uint64) * np.uint64(0xD1B54A32D192ED03)
            shelf[:] = (mixed >> np.uint64(32)) % np.uint64(self.count)
        rows = rows.view(f"V{rows.itemsize}")[shelf.argsort(kind="stable")]
        for number, own in enumerate(np.split(rows, np.bincount(shelf).cumsum()[:-1])):
            with (self.folder / str(number)).open("ab") as file:
                own.tofile(file)

    def take(self, number: int) -> tables.Columns:
        """One file's columns, or none if it is empty. The file is removed."""
        if self.waiting:
            self._write()
        path = self.folder / str(number)
        rows: Any = np.fromfile(path, self.record) if path.exists() else np.empty(0)
        path.unlink(missing_ok=True)
        return {name: rows[name].copy() for name in rows.dtype.names or []} if len(rows) else {}


def to_events(columns: tables.Columns, geometry: Geometry | None, photons: bool) -> Events:
    """In the order of their ids. Without `event_id`, all the pulses are one event's."""
    if not (count := len(columns["time"])):
        raise KitError("The table has no pulses.")
    geometry, sensor = _sensors(columns, geometry)
    pulses = {"event_id": columns.get("event_id", np.zeros(count, np.int64)), "sensor_id": sensor}
    pulses |= {"time": columns["time"], "charge": columns.get("charge", np.ones(count, np.float32))}
    if (pulses["charge"] == -1).all():
        pulses["charge"] = np.ones(count, np.float32)
    known = [
        name for name in ("auxiliary", "hlc") if name in columns and (columns[name] >= 0).all()
    ]
    pulses["auxiliary"] = (
        columns[known[0]] == (known[0] == "auxiliary") if known else np.zeros(count, bool)
    )
    if photons:
        pulses = merge_photons(pulses)

    order = pulses["event_id"].argsort(kind="stable")
    owner, sensor, time, charge, auxiliary = (column[order] for column in pulses.values())
    event_id, counts = np.unique(owner, return_counts=True)
    events = Events(event_id, to_offsets(counts), sensor, time, charge, auxiliary, geometry)
    return flagged(events) if not known and geometry.detector == ICECUBE else events


def _sensors(columns: tables.Columns, geometry: Geometry | None) -> tuple[Geometry, np.ndarray]:
    if "sensor_id" not in columns:
        place, codes = pd.factorize(position_codes(columns))
        geometry, ids = locate(decoded(codes), geometry)
        return geometry, ids[place]
    if (
        "string" in columns
        and pd.Series(columns["string"]).groupby(columns["sensor_id"]).nunique().max() > 1
    ):
        raise KitError("sensor_id counts along each string; give the sensors' x, y and z instead.")
    geometry = geometry or default_geometry()
    return geometry, geometry.rows(columns["sensor_id"].astype(np.int64))


def merge_photons(columns: tables.Columns) -> tables.Columns:
    """Pulses of `MERGED_NS` each, counted from a sensor's first photon, with a charge of 1 each."""
    order = np.lexsort((columns["time"], columns["sensor_id"], columns["event_id"]))
    event, sensor, time = (columns[name][order] for name in ("event_id", "sensor_id", "time"))
    new_sensor = np.append(True, (event[1:] != event[:-1]) | (sensor[1:] != sensor[:-1]))
    slot = (time - time[new_sensor][new_sensor.cumsum() - 1]) // MERGED_NS
    starts = np.flatnonzero(new_sensor | np.append(True, slot[1:] != slot[:-1]))
    pulses = {name: column[order[starts]] for name, column in columns.items()}
    return pulses | {"charge": np.diff(starts, append=len(time)).astype(np.float32)}
