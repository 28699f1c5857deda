"""From anyone's table of pulses to `Events`: rows in any order, sensors by id or by position."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.spatial import KDTree

from kit.data import tables
from kit.data.events import Events, flagged, positions, to_offsets
from kit.data.folder import GEOMETRY_FILE, DataFolder
from kit.data.geometry import ICECUBE, MAX_SENSORS, Geometry, built_in_geometry, read_geometry
from kit.environment import find_data
from kit.errors import KitError, announce
from kit.files import PathLike, as_path, cache_folder

# Each column's names: the kit's own, then GraphNeT's and Prometheus's.
NAMES = {
    "event_id": ("event_id", "event_no"),
    "time": ("time", "dom_time", "t"),
    **{axis: (axis, f"dom_{axis}", f"sensor_pos_{axis}") for axis in "xyz"},
    **{name: (name,) for name in ("sensor_id", "charge", "auxiliary", "hlc")},
}
SHELF_PULSES = 2_000_000  # about this many are held in memory at once
CENTRE_DEPTH = 1_948.07  # of IceCube; some programs count z from the surface

Layout: TypeAlias = Geometry | DataFolder | PathLike | None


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
    return {
        k: v for k, v in found.items() if k not in (["sensor_id"] if placed else ["x", "y", "z"])
    }


def _dtype(name: str) -> Any:
    return {"event_id": np.int64, "sensor_id": np.int64, "auxiliary": np.bool_}.get(
        name, np.float64
    )


def from_frame(frame: pd.DataFrame, geometry: Layout = None) -> Events:
    if not isinstance(frame, pd.DataFrame):
        raise KitError(f"Give a DataFrame with a row for each pulse, not {type(frame).__name__}.")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    held = [(str(name), frame.index.get_level_values(name)) for name in levels]
    held += [(str(name), column) for name, column in frame.items()]
    names, columns = [name for name, _ in held], {}
    source: Any = "The table of pulses"
    for name, own in find_columns(names, source).items():
        tables.require_among(source, names, [own])
        try:
            values = pa.array(dict(held)[own].to_numpy(), from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise KitError(f"{source}: the column {own} must hold numbers.") from error
        # Events takes the time in its own type, to tell whether that has rounded it.
        exact = name == "time" and frame.dtypes.get(own) in (np.int64, np.float32)
        columns[name] = tables.numbers(
            source, own, values, frame[own].dtype.type if exact else _dtype(name)
        )
    return to_events(columns, open_geometry(geometry))


def from_file(path: Path, geometry: Layout = None) -> tuple[int, Iterator[Events]]:
    """A CSV or parquet file's events in some number of parts, each of which fits into memory."""
    present = tables.find_header(path, [alias for aliases in NAMES.values() for alias in aliases])[
        0
    ]
    names, layout = find_columns(present, path), open_geometry(geometry)
    kinds = {np.int64: tables.WHOLE, np.float64: pa.float64(), np.bool_: pa.string()}
    if tables.is_parquet(path):  # its whole numbers need no detour
        kinds |= {np.int64: pa.int64(), np.bool_: pa.float64()}
        rows = tables.parquet_rows(path)
    else:
        rows = path.stat().st_size // (20 if path.suffix.lower() in (".csv", ".tsv", ".txt") else 4)
    count = rows // SHELF_PULSES + 1 if "event_id" in names else 1

    def parts() -> Iterator[Events]:
        with TemporaryDirectory(dir=cache_folder()) as folder:
            shelves = Shelves(Path(folder), count)
            types = {own: kinds[_dtype(name)] for name, own in names.items()}
            for _, chunk in tables.table_chunks(path, types):
                batch = chunk.combine_chunks().to_batches()[0]
                shelves.add(
                    {n: tables.numbers(path, o, batch[o], _dtype(n)) for n, o in names.items()}
                )
            for number in range(count):
                if columns := shelves.take(number):
                    try:
                        events = to_events(columns, layout)
                    except KitError as error:
                        raise KitError(f"{path}: {error}") from error
                    yield events

    return count, parts()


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
        if sum(rows.nbytes for rows in self.waiting) > 2**24:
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


def to_events(columns: tables.Columns, geometry: Geometry | None) -> Events:
    """In the order of their ids. Without `event_id`, all the pulses are one event's."""
    count = len(columns["time"])
    if not count:
        raise KitError("The table has no pulses.")
    if "sensor_id" in columns:
        geometry, sensor = geometry or default_geometry(), columns["sensor_id"]
        if geometry.file_ids is not None:
            if (rows := positions(sensor, geometry.file_ids)).min() < 0:
                raise KitError(f"sensor_id {sensor[rows.argmin()]} is not in the geometry.")
            sensor = rows
    else:
        place, codes = pd.factorize(position_codes(columns))
        geometry, ids = locate(decoded(codes), geometry)
        sensor = ids[place]

    charge, auxiliary = columns.get("charge"), columns.get("auxiliary")
    if charge is None or (charge == -1).all():  # GraphNeT writes -1 for what it does not know
        charge = np.ones(count, np.float32)
    if auxiliary is None and "hlc" in columns and np.isin(columns["hlc"], (0, 1)).all():
        auxiliary = columns["hlc"] == 0
    owner = columns.get("event_id", np.zeros(count, np.int64))
    order = owner.argsort(kind="stable")
    event_id, counts = np.unique(owner[order], return_counts=True)
    flag = np.zeros(count, bool) if auxiliary is None else auxiliary
    sensor, time, charge, flag = (c[order] for c in (sensor, columns["time"], charge, flag))
    events = Events(event_id, to_offsets(counts), sensor, time, charge, flag, geometry)
    return flagged(events) if auxiliary is None and geometry.detector == ICECUBE else events


def open_geometry(geometry: Layout) -> Geometry | None:
    """From a geometry, its file, or a data folder."""
    if geometry is None or isinstance(geometry, Geometry):
        return geometry
    if isinstance(geometry, DataFolder):
        return geometry.geometry
    path = as_path(geometry)
    path = path / GEOMETRY_FILE if path.is_dir() else path
    return _read_once(path, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=4)
def _read_once(path: Path, changed: int) -> Geometry:
    return read_geometry(path)


def default_geometry() -> Geometry:
    """What sensor ids mean if nothing else is said: the competition's numbering."""
    found = open_geometry(find_data())
    return found if found and found.detector == ICECUBE else _design_geometry()


@lru_cache(maxsize=1)
def _design_geometry() -> Geometry:
    announce(
        "No geometry was given: using IceCube's design figures, which are up to 31 m off for a few "
        "strings. For the sharpest answers, name the competition's sensor_geometry.csv."
    )
    return built_in_geometry()


def position_codes(columns: tables.Columns) -> np.ndarray:
    """One whole number for each position, to the centimetre."""
    codes = np.zeros(len(columns["x"]), np.int64)
    for axis in "xyz":
        if not np.abs(columns[axis]).max(initial=0) < 10_000:
            raise KitError(f"{axis} must be a number of metres, within 10 km of the origin.")
        codes = (codes << 21) + np.rint(100 * columns[axis]).astype(np.int64) + 2**20
    return codes


def decoded(codes: np.ndarray) -> np.ndarray:
    if len(codes) > MAX_SENSORS:
        raise KitError(f"The pulses have more than {MAX_SENSORS:,} positions, the most sensors.")
    return ((codes[:, None] >> np.array([42, 21, 0])) % 2**21 - 2**20) / 100


def locate(xyz: np.ndarray, geometry: Geometry | None) -> tuple[Geometry, np.ndarray]:
    """The id of each position. Without a geometry, it is IceCube's, or else just these sensors."""
    if geometry is None:
        from_surface = xyz + np.array([0, 0, CENTRE_DEPTH * (xyz[:, 2].max() < -1_000)])
        if found := _in_icecube(from_surface):
            return found
        order = Geometry(xyz).order
        return Geometry(xyz[order].astype(np.float32)), order.argsort()
    tree, surface = _tree(geometry), np.array([0, 0, CENTRE_DEPTH])
    for origin in (np.zeros(3), geometry.origin, surface, -surface):
        distances, ids = tree.query(xyz - origin)
        if distances.max() < 0.5:
            return geometry, ids
    distances = tree.query(xyz)[0]
    raise KitError(
        f"The geometry has no sensor at {xyz[distances.argmax()].tolist()}; the nearest is "
        f"{distances.max():,.1f} m away. Are both in metres, and of the same detector?"
    )


@lru_cache(maxsize=4)
def _tree(geometry: Geometry) -> KDTree:
    return KDTree(geometry.xyz)


def _in_icecube(xyz: np.ndarray) -> tuple[Geometry, np.ndarray] | None:
    """The design geometry with its strings moved to these positions, if they are close enough."""
    design = built_in_geometry()
    strings = design.xyz.reshape(len(design.outline), -1, 3).astype(float)
    gaps, string = KDTree(strings[:, 0, :2]).query(xyz[:, :2])
    if gaps.max() > 35 or np.median(gaps[np.unique(string, return_index=True)[1]]) > 15:
        return None
    lifts, ids = np.array(sorted(np.arange(-26, 26.1, 0.5), key=abs)), np.zeros(len(xyz), np.int64)
    for number in np.unique(string):
        own, sensors = xyz[string == number], strings[number]
        heights = own[:, 2] - lifts[:, None]  # (lifts, positions)
        places = np.searchsorted(-(sensors[1:, 2] + sensors[:-1, 2]) / 2, -heights)
        fits = np.abs(heights - sensors[places, 2]).max(axis=1) < 2.3
        if not fits.any() or np.abs(own[:, :2] - own[0, :2]).max() > 2:
            return None
        sensors += np.append(own[0, :2] - sensors[0, :2], lifts[fits.argmax()])
        ids[string == number] = number * len(sensors) + places[fits.argmax()]
    if len(np.unique(ids)) < len(ids):
        return None
    moved = strings.reshape(-1, 3)
    moved[ids] = xyz
    geometry = Geometry(moved.round(2).astype(np.float32))
    vars(geometry).update(string=design.string, deepcore=design.deepcore)  # slow to find anew
    return geometry, ids
