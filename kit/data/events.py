"""Many events in a few flat arrays, and the checks that they mean what the kit takes them to."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from kit.data.geometry import ICECUBE, Geometry, Rule, make_rule, mark_coincident
from kit.data.order import in_time_order
from kit.directions import turn
from kit.environment import jit
from kit.errors import KitError

if TYPE_CHECKING:
    import pandas as pd

    from kit.data.locate import Layout

PULSE_TYPES = {"sensor": np.int16, "time": np.float32, "charge": np.float32, "auxiliary": np.bool_}
MAX_PULSES = 5_000_000  # in one event; 45 times the most in the competition's first batch
LATEST = 2**20  # ns; beyond this, float32 would begin to round times
SPEED = 0.2998  # m/ns, of light in a vacuum and of a muon
CHECKED_EVENTS = 64  # how many of a set are looked at to tell its units


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """Event i owns the pulses from `offsets[i]` up to `offsets[i + 1]`, in time order.

    Making one sorts the pulses if need be, and refuses impossible values. Indexing by a number, a
    slice, a mask or a list of positions gives `Events` again.
    """

    event_id: np.ndarray
    offsets: np.ndarray
    sensor: np.ndarray
    time: np.ndarray  # ns; on a clock that runs past `LATEST`, counted from each event's start
    charge: np.ndarray  # photoelectrons
    auxiliary: np.ndarray
    geometry: Geometry
    direction: np.ndarray | None = None  # the labels, as unit vectors
    unrelated: np.ndarray | None = None  # simulation only: the label's neutrino left no light
    one_per_sensor: bool = False  # see `first_light` in kit/data/sensors.py
    meta: dict[str, np.ndarray] = field(default_factory=dict)  # the meta file's further columns
    light: np.ndarray | None = None  # with one pulse per sensor: a row on its later pulses

    def __post_init__(self) -> None:
        vars(self).update(event_id=np.asarray(self.event_id), offsets=np.asarray(self.offsets))
        vars(self).update(_valid_pulses(self))

    @staticmethod
    def from_frame(frame: "pd.DataFrame", geometry: "Layout" = None) -> "Events":
        """From a row for each pulse, in any order, to events in the order of their ids.

        It needs `time` in ns, and `sensor_id` or x, y and z in metres. Without `charge` each pulse
        has 1, without `auxiliary` IceCube's is worked out, and without `event_id` it is all one
        event. `geometry` is a geometry file or a data folder; by default the detector is IceCube.
        """
        from kit.data.pulses import from_frame

        return from_frame(frame, geometry)

    def __len__(self) -> int:
        return len(self.event_id)

    def __repr__(self) -> str:
        return f"Events({len(self):,} events, {len(self.time):,} pulses)"

    @property
    def counts(self) -> np.ndarray:
        """The number of pulses in each event."""
        return np.diff(self.offsets)

    @property
    def pulses(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The sensor, time, charge and auxiliary flag of every pulse."""
        return self.sensor, self.time, self.charge, self.auxiliary

    @property
    def truth(self) -> np.ndarray:
        """The labels, for code that cannot go on without them."""
        if self.direction is None:
            raise KitError("These events have no labels; use a batch of the train split.")
        return self.direction

    def __getitem__(self, index: ArrayLike | slice) -> "Events":
        rows = pick(len(self), index)
        starts = self.offsets[rows]
        offsets, pulses = gather_ranges(starts, self.offsets[rows + 1] - starts)
        return replace(
            self,
            event_id=self.event_id[rows],
            offsets=offsets,
            direction=None if self.direction is None else self.direction[rows],
            unrelated=None if self.unrelated is None else self.unrelated[rows],
            light=None if self.light is None else self.light[pulses],
            meta={name: column[rows] for name, column in self.meta.items()},
            **{name: getattr(self, name)[pulses] for name in PULSE_TYPES},
        )

    def turned(self, sixths: int) -> "Events":
        """With the detector and the labels turned about the vertical by this many times 60°."""
        direction = None if self.direction is None else turn(self.direction, 60 * sixths)
        return replace(self, geometry=self.geometry.turns[sixths % 6], direction=direction)

    def to_frame(self) -> "pd.DataFrame":
        """A row per pulse, with its sensor's position: for looking at a few events."""
        import pandas as pd

        x, y, z = self.geometry.xyz[self.sensor].astype(float).T
        columns = {
            "sensor_id": self.sensor,
            "x": x,
            "y": y,
            "z": z,
            "time": self.time.astype(float),
            "charge": self.charge.astype(float),
            "auxiliary": self.auxiliary,
        }
        return pd.DataFrame(columns, pd.Index(self.event_id.repeat(self.counts), name="event_id"))


def _valid_pulses(events: Events) -> dict[str, Any]:
    """The pulse arrays in the kit's types and order. Those that were given are not changed."""
    sensor, time, charge, auxiliary = given = [np.asarray(column) for column in events.pulses]
    offsets, counts, sensors = events.offsets, events.counts, len(events.geometry)
    if len(counts) != len(events) or offsets[0] or offsets.dtype.kind != "i" or (counts < 0).any():
        raise KitError("offsets must be whole numbers that rise from 0, one more than the events.")
    if any(column.shape != (offsets[-1],) or column.dtype.kind not in "biuf" for column in given):
        raise KitError(f"Each pulse array must hold {offsets[-1]:,} numbers, as the offsets say.")
    if events.direction is not None and np.shape(events.direction) != (len(events), 3):
        raise KitError("direction must hold one 3-vector for each event.")
    if counts.max(initial=0) > MAX_PULSES:
        raise KitError(
            f"event {events.event_id[counts.argmax()]} has {counts.max():,} pulses, and the kit "
            f"takes at most {MAX_PULSES:,}. Is the column event_id right?"
        )
    if not 0 <= sensor.min(initial=0) <= sensor.max(initial=0) < sensors:
        stray = sensor[~((sensor >= 0) & (sensor < sensors))][0]
        raise KitError(f"sensor_id {stray} is not among the geometry's {sensors:,}.")
    if sensor.dtype.kind == "f" and (sensor % 1).any():
        raise KitError("sensor_id must hold whole numbers.")
    if not 0 <= charge.min(initial=0) <= charge.max(initial=0) < np.inf:
        raise KitError("the column charge has negative, NaN or infinite values.")
    if auxiliary.dtype != bool and not np.isin(auxiliary, (0, 1)).all():
        raise KitError("the column auxiliary must hold only true and false, or 1 and 0.")
    latest = max(float(time.max(initial=0)), -float(time.min(initial=0)))
    if not latest < np.inf:
        raise KitError("the column time has NaN or infinite values.")
    if latest > LATEST:
        if time.dtype.kind == "f" and np.spacing(time.dtype.type(latest)) > 2:
            raise KitError(f"times near {latest:.3g} were rounded by {time.dtype}; use integers.")
        starts = np.minimum.reduceat(time, offsets[:-1][counts > 0])
        given[1] = time - starts.repeat(counts[counts > 0])
        if (longest := given[1].max()) > 16 * LATEST or given[1].min() < 0:
            raise KitError(
                f"an event lasts {longest:.3g}; are its times right, and in nanoseconds?"
            )

    pulses: tuple = tuple(map(np.ascontiguousarray, given, PULSE_TYPES.values()))
    pulses, light = in_time_order(offsets, pulses, events.light)
    return dict(zip(PULSE_TYPES, pulses, strict=True), light=light)


def checked(events: Events, however_few: bool = False) -> tuple[Events, str | None]:
    """Refuse other units than metres, ns and photoelectrons, and mend an `auxiliary` flag that
    means something else. Returns the events, and what there is to say about them.

    The flag is judged on a few events or more, unless `however_few` says to judge even one.
    """
    size = np.ptp(events.geometry.xyz, axis=0).max()
    if not 20 < size < 20_000:
        raise KitError(f"the geometry is {size:.4g} across; its positions must be in metres.")
    rows = np.flatnonzero((events.counts >= 8) & (events.counts <= 2_000))
    if not len(rows) or events.one_per_sensor:
        return events, None
    some = events[rows[:: len(rows) // CHECKED_EVENTS + 1]]
    starts, xyz = some.offsets[:-1], some.geometry.xyz[some.sensor]
    extents = (np.maximum.reduceat(xyz, starts) - np.minimum.reduceat(xyz, starts)).max(axis=1)
    durations = some.time[some.offsets[1:] - 1] - some.time[starts]
    # An event lasts about three times as long as light takes to cross it, and never far less.
    # The more events there are, the surer their median.
    slowness = np.median(durations * SPEED / extents.clip(min=1))
    many = len(some) >= 3 and len(some.time) >= 200
    least, most = (0.6, 12) if len(some) >= 10 else (0.012, 20 if many else 300)
    in_icecube = events.geometry.detector == ICECUBE
    least = least if in_icecube else min(least, 0.05)  # without noise, in water, it may be brief
    too_slow = np.median(durations * SPEED / extents.clip(min=300)) > most
    if too_slow or (slowness < least and (slowness or many)):
        raise KitError(
            f"a typical event is {np.median(extents):.4g} across and lasts "
            f"{np.median(durations):.4g}; times must be in nanoseconds, and positions in metres."
        )
    if many and not 0.2 < (charge := np.quantile(some.charge, 0.25)) < 8:
        raise KitError(f"a faint pulse's charge is {charge:.3g}; it must be in photoelectrons.")
    if not (in_icecube and (many or however_few)):  # the rule for the flag is IceCube's
        return events, None
    differs = flagged(some).auxiliary != some.auxiliary
    share = np.mean(np.add.reduceat(differs, starts, dtype=int) / some.counts)
    if share < (0.3 if 0 < some.auxiliary.mean() < 1 else 0.05):
        return events, None
    note = "The column auxiliary does not mark the pulses without local coincidence, as it should;"
    note += " the flag was worked out from the pulses."
    return flagged(events), note


def flagged(events: Events) -> Events:
    """With `auxiliary` worked out from the pulses."""
    rule, fired = _flag_rule(events.geometry), np.full(len(events.geometry), -np.inf)
    flags = np.empty(len(events.time), bool)
    _flag(events.offsets, events.sensor, events.time, rule, fired, flags)
    return replace(events, auxiliary=flags)


@lru_cache(maxsize=4)
def _flag_rule(geometry: Geometry) -> Rule:
    return make_rule(geometry, places=2, window=1000)


@jit
def _flag(
    offsets: np.ndarray,
    sensor: np.ndarray,
    time: np.ndarray,
    rule: Rule,
    fired: np.ndarray,
    flags: np.ndarray,
) -> None:
    """IceCube's flag: no pulse has a neighbour, nor falls in the 6.4 µs recorded after one has."""
    for event in range(len(offsets) - 1):
        start, end = offsets[event], offsets[event + 1]
        mark_coincident(sensor[start:end], time[start:end], rule, fired, flags[start:end])
        for pulse in range(start, end):
            if flags[pulse]:
                fired[sensor[pulse]] = time[pulse]
            flags[pulse] = time[pulse] - fired[sensor[pulse]] > 6_400
        for pulse in range(start, end):
            fired[sensor[pulse]] = -np.inf


def pick(count: int, index: Any) -> np.ndarray:
    """The positions among `count` that a number, a slice, a mask or a list stands for."""
    return np.atleast_1d(np.arange(count)[index])


def to_offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def gather_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Lay ranges end to end: their new offsets, and the index that gathers them."""
    offsets = to_offsets(counts)
    shifts = starts - offsets[:-1]
    moved = shifts[counts > 0]
    if len(moved) and moved.min() == moved.max():  # already end to end, so a view will do
        return offsets, slice(moved[0], moved[0] + offsets[-1])
    return offsets, np.repeat(shifts, counts) + np.arange(offsets[-1])


def positions(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of `ids` stands in `among`, or -1."""
    if not len(among):
        return np.full(len(ids), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.searchsorted(among, ids, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == ids, found, -1)


def join(parts: list[Events]) -> Events:
    """Several sets of events from one folder as one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ["event_id", *PULSE_TYPES, "direction", "unrelated", "light"]
        if getattr(first, name) is not None
    }
    meta = {name: np.concatenate([part.meta[name] for part in parts]) for name in first.meta}
    offsets = to_offsets(np.hstack([part.counts for part in parts]))
    return replace(first, offsets=offsets, meta=meta, **joined)
