"""Where the sensors are, which of them are neighbours, and which detector they make up."""

import json
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from kit.data.tables import Types, find_header, read_csv, refuse_duplicates
from kit.directions import turn
from kit.environment import jitable
from kit.errors import KitError
from kit.files import PathLike, as_path

MAX_SENSORS = 32_767  # sensor ids are int16
STRING_RADIUS = 8  # metres
REACH = 3  # places along a string within which sensors can be neighbours
ICECUBE = "IceCube"
SURVEYED_CENTRE = (5.87083, -2.51861, -23.90577)  # the mean position in the competition's geometry


@dataclass(frozen=True, eq=False, repr=False)
class Geometry:
    """Sensor positions in metres, a row per sensor id."""

    xyz: np.ndarray
    file_ids: np.ndarray | None = None  # each row's id in the files, if those do not count from 0
    origin: tuple[float, ...] = (0, 0, 0)  # where that lies in the files it was imported from

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"Geometry({len(self):,} sensors on {len(self.outline):,} strings)"

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """From sensor ids as files have them."""
        if self.file_ids is None:
            return ids
        rows = np.searchsorted(self.file_ids, ids).clip(max=len(self) - 1)
        if len(stray := ids[self.file_ids[rows] != ids]):
            raise KitError(f"sensor_id {stray[0]} is not in the geometry.")
        return rows

    @cached_property
    def string(self) -> np.ndarray:
        """Each sensor's string, found from the positions: a string's sensors hang in a column."""
        string, left = np.zeros(len(self), np.int64), np.arange(len(self))
        while len(left):
            left = left[np.hypot(*(self.xyz[left, :2] - self.xyz[left[0], :2]).T) > STRING_RADIUS]
            string[left] += 1
        return string

    @cached_property
    def order(self) -> np.ndarray:
        """The sensor ids, string by string from the top down. That is how IceCube numbers them."""
        return np.lexsort((-self.xyz[:, 2], self.string))

    @cached_property
    def string_starts(self) -> np.ndarray:
        """String s holds the sensors `order[string_starts[s] : string_starts[s + 1]]`."""
        return np.concatenate([[0], np.bincount(self.string).cumsum()])

    @property
    def strings(self) -> list[np.ndarray]:
        """Each string's sensor positions."""
        return np.split(self.xyz[self.order], self.string_starts[1:-1])

    @cached_property
    def deepcore(self) -> np.ndarray:
        """True for sensors on the closely spaced strings."""
        close = [len(xyz) > 1 and np.median(-np.diff(xyz[:, 2])) < 12 for xyz in self.strings]
        return np.array(close)[self.string]

    @cached_property
    def outline(self) -> np.ndarray:
        """A row for each string: the x, y and z of its middle, its length and its sensor count."""
        xyz, starts = self.xyz[self.order], self.string_starts
        counts, lengths = np.diff(starts), xyz[starts[:-1], 2] - xyz[starts[1:] - 1, 2]
        middles = np.add.reduceat(xyz.astype(float), starts[:-1]) / counts[:, None]
        return np.column_stack([middles, lengths, counts])

    @cached_property
    def detector(self) -> str:
        """What a model records of it: the name IceCube, or else the outline as JSON."""
        return ICECUBE if align(self, ICECUBE) else json.dumps(self.outline.round(4).tolist())

    @cached_property
    def turns(self) -> list["Geometry"]:
        """The detector turned about its centre by 0 to 5 sixths of a circle."""
        centre = self.xyz.mean(axis=0)
        return [self, *(Geometry(turn(self.xyz - centre, 60 * n) + centre) for n in range(1, 6))]


def read_geometry(path: PathLike) -> Geometry:
    """The competition's table, or GraphNeT's."""
    path, theirs = as_path(path), [f"sensor_pos_{axis}" for axis in "xyz"]
    present = find_header(path, ["sensor_id", *"xyz", *theirs])[0]
    axes = theirs if {*theirs} <= {*present} else [*"xyz"]
    origin = [name for name in ("origin_x", "origin_y", "origin_z") if name in present]
    types: Types = dict.fromkeys([*axes, *origin], np.float32)
    types |= {"sensor_id": np.int64} if "sensor_id" in present or axes != theirs else {}
    table = read_csv(path, types)
    xyz = np.stack([table[axis] for axis in axes], axis=1)
    ids, places = (
        table.get("sensor_id", np.empty(0)),
        np.unique(xyz, axis=0) if axes == theirs else xyz,
    )
    if axes == theirs and 0 < len(places) <= MAX_SENSORS and len(np.unique(ids)) != len(places):
        # It has no ids, or they count along a string or a module's tubes. Only positions will do.
        return Geometry(places, np.full(len(places), -1))
    refuse_duplicates(path, "sensor_id", ids)
    if not 0 < len(ids) <= MAX_SENSORS:
        raise KitError(f"{path} lists {len(ids):,} sensors; the kit takes 1 to {MAX_SENSORS:,}.")
    xyz, ids = xyz[np.argsort(ids)], np.sort(ids)
    if ids[0] < 0 or ids[-1] > MAX_SENSORS:
        raise KitError(f"{path}: sensor ids must be from 0 to {MAX_SENSORS:,}.")
    at = tuple(float(table.get(f"origin_{axis}", [0])[0]) for axis in "xyz")
    return Geometry(xyz, None if ids[-1] == len(ids) - 1 else ids, at)


@cache
def built_in_geometry() -> Geometry:
    """IceCube from its design figures: 78 strings on a hexagonal lattice, and 8 in DeepCore."""
    row_sizes = [6, 7, 8, 9, 10, 10, 9, 8, 7, 4]
    lattice = [(i - min(j, 4), j) for j, size in enumerate(row_sizes) for i in range(size)]
    main = np.array([-255.2, -520.8]) + np.array(lattice) @ [[123.3, 19.8], [44.4, 116.8]]
    core = [(31, -73), (72, -67), (42, 35), (107, 27), (113, -60), (57, -106), (-10, -80), (-11, 7)]
    main_heights = np.linspace(501, -503, 60)
    core_heights = np.concatenate([188 - 10 * np.arange(10), -160 - 7 * np.arange(50)])
    sensors = [(x, y, z) for x, y in main for z in main_heights]
    sensors += [(x, y, z) for x, y in core for z in core_heights]
    return Geometry(np.round(sensors, 2).astype(np.float32))


def _outline(detector: str) -> np.ndarray:
    return built_in_geometry().outline if detector == ICECUBE else np.array(json.loads(detector))


def describe_detector(detector: str) -> str:
    rows = _outline(detector)
    name = ICECUBE if detector == ICECUBE else "a detector"
    size = f"{np.ptp(rows[:, :2], axis=0).max():.4g} m across and {rows[:, 3].max():.4g} m high"
    return f"{name} of {rows[:, 4].sum():,.0f} sensors on {len(rows):,} strings, {size}"


@lru_cache(maxsize=8)
def align(geometry: Geometry, detector: str) -> tuple[Geometry, np.ndarray] | None:
    """The geometry with that detector's origin and numbering, and each sensor's id there.

    None if its strings do not stand as that detector's do.
    """
    known, own, centre = _outline(detector), geometry.outline, geometry.xyz.mean(0, dtype=float)
    if len(known) != len(own):
        return None
    shift = np.average(known[:, :3], axis=0, weights=known[:, 4]) - centre
    own = own + np.append(shift, [0, 0])
    nearest = np.array([np.linalg.norm(own - row, axis=1).argmin() for row in known])
    gap = np.linalg.norm(own[nearest] - known, axis=1).max()
    tolerance = 40 if detector == ICECUBE else 3  # its design figures are 31 m from its survey
    if gap > tolerance or len(set(nearest)) < len(own) or (own[nearest, 4] != known[:, 4]).any():
        return None
    if detector == ICECUBE and gap > 1:
        shift = SURVEYED_CENTRE - centre
    order = np.lexsort((-geometry.xyz[:, 2], nearest.argsort()[geometry.string]))
    if np.linalg.norm(shift) > 2:  # rounding to centimetres brings back the very same numbers
        geometry = Geometry((geometry.xyz[order] + shift).round(2).astype(np.float32))
    elif (np.diff(order) != 1).any():
        geometry = Geometry(geometry.xyz[order])
    return geometry, order.argsort().astype(np.int16)


class Rule(NamedTuple):
    """For each sensor: those that count as near, padded with its own id, and the window in ns."""

    near: np.ndarray
    window: np.ndarray


def make_rule(geometry: Geometry, places: int | np.ndarray, window: float | np.ndarray) -> Rule:
    """Local coincidence: a sensor up to `places` along the string fires within `window` ns."""
    steps, ids = np.r_[-REACH:0, 1 : REACH + 1], np.arange(len(geometry))[:, None]
    wanted = geometry.order.argsort()[:, None] + steps
    others = geometry.order[wanted.clip(0, len(geometry) - 1)]
    exists = (wanted >= 0) & (wanted < len(geometry))
    on_string = exists & (geometry.string[others] == geometry.string[ids])
    near = np.where(on_string & (abs(steps) <= np.reshape(places, (-1, 1))), others, ids)
    return Rule(near.astype(np.uint16), np.full(len(geometry), window, float))


@jitable
def mark_coincident(
    sensor: np.ndarray, time: np.ndarray, rule: Rule, fired: np.ndarray, found: np.ndarray
) -> None:
    """Set `found` for one event's pulses that have a neighbour, in a sweep forwards and one back.

    `fired` is scratch space for each sensor's latest time. It must be, and is left, all -inf.
    """
    near, window = rule
    count = len(sensor)
    for sweep in range(2):
        for step in range(count):
            i = np.uint32(count - 1 - step if sweep else step)  # unsigned: no wrap-around test
            here, now = np.uint16(sensor[i]), -time[i] if sweep else time[i]
            if not (sweep and found[i]):
                fired[here] = latest = -np.inf  # a sensor is not its own neighbour
                for place in range(2 * REACH):
                    other = fired[near[here, place]]
                    latest = other if other > latest else latest
                found[i] = now - latest <= window[here]
            fired[here] = now
        for step in range(count):
            fired[np.uint16(sensor[np.uint32(step)])] = -np.inf
