"""What a network is shown of an event: which pulses, and which numbers describe each.

"published" is six numbers, scaled as the published networks expect. "centred" also describes the
pulse relative to its event, which a small network would take hours to work out. "fitted" adds how
it lies to a fitted track and point. "sensor" adds the later pulses of its sensor, and what it takes
to fit the track again. docs/reference.md explains each column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kit.data.events import Events
from kit.data.fits import FITTED, HIT, fitted_features
from kit.data.geometry import align, describe_detector
from kit.data.sensors import LIGHT, first_light
from kit.environment import jit, jitable
from kit.errors import KitError, require_one_of

PUBLISHED = ("x", "y", "z", "time", "charge", "auxiliary")
CENTRED = (
    *PUBLISHED, "offset_x", "offset_y", "offset_z", "slope_x", "slope_y", "slope_z", "first_time",
    "lateness", "sensor_charge", "time_above", "time_below", "beyond_reach", "deepcore",
    "event_size", "event_duration", "event_pulses",
)  # fmt: skip
TIME, CHARGE, AUXILIARY, OFFSET, _, _, SLOPE, _, _, FIRST_TIME, LATENESS = range(3, 14)
SENSOR_CHARGE, ABOVE, BELOW, BEYOND_REACH, DEEPCORE = range(14, 19)
EVENT_SIZE, EVENT_DURATION, EVENT_PULSES = range(19, 22)

SELECTIONS = ("uniform", "non-auxiliary-first", "first-light", "earliest")
MAX_CAP = 4_096  # attention and neighbour search grow with the square of this
SMALLEST_CHARGE = 0.025  # the detector's own, which keeps the logarithm finite
TRIGGER_TIME = 9_875  # ns; where the competition's clock puts the first non-auxiliary pulse

FeatureFunction = Callable[[Events], ArrayLike]


class FeatureSet(NamedTuple):
    columns: tuple[str, ...]
    base: str  # the built-in set with which it starts
    function: FeatureFunction | None = None  # gives the further columns


FEATURES = {
    "published": FeatureSet(PUBLISHED, "published"),
    "centred": FeatureSet(CENTRED, "centred"),
    "fitted": FeatureSet(CENTRED + FITTED, "fitted"),
    "sensor": FeatureSet(CENTRED + FITTED + HIT + LIGHT, "sensor"),
}


def register_features(
    name: str, columns: Sequence[str], extends: str = "centred"
) -> Callable[[FeatureFunction], FeatureFunction]:
    """Name a function from `Events` to (pulses, columns) numbers, to train with `features=name`.

    Its columns follow those of the built-in set that it `extends`.
    """
    built_in = [known for known, features in FEATURES.items() if not features.function]
    require_one_of("set to extend", extends, built_in)
    if name in built_in:
        raise KitError(f"{name!r} is one of the kit's feature sets; choose another name.")
    names = FEATURES[extends].columns + ((columns,) if isinstance(columns, str) else tuple(columns))

    def decorate(function: FeatureFunction) -> FeatureFunction:
        FEATURES[name] = FeatureSet(names, extends, function)
        return function

    return decorate


@dataclass(frozen=True)
class Inputs:
    """A model's input settings, which travel with it in its file."""

    pulses: int = 128  # the cap in training
    max_pulses: int = 256  # the largest cap, and the one at which it predicts by default
    selection: str = "uniform"
    features: str = "centred"

    def __post_init__(self) -> None:
        if not 1 <= self.pulses <= self.max_pulses:
            raise KitError(
                "Pulse caps must satisfy 1 <= pulses <= max_pulses; "
                f"got {self.pulses} and {self.max_pulses}."
            )
        require_one_of("selection", self.selection, SELECTIONS)
        if self.features not in FEATURES:
            raise KitError(
                f"The features {self.features!r} are not registered; choose from "
                f"{', '.join(FEATURES)}, or name the module of your own with --code FILE."
            )
        if self.base == "sensor" and self.selection != "first-light":
            raise KitError(f'The features {self.features!r} need selection="first-light".')

    @property
    def columns(self) -> tuple[str, ...]:
        """The name of each feature of a pulse."""
        return FEATURES[self.features].columns

    @property
    def width(self) -> int:
        """The number of features per pulse."""
        return len(self.columns)

    @property
    def base(self) -> str:
        """The built-in set with which the features start."""
        return FEATURES[self.features].base

    def candidates(self, events: Events) -> Events:
        """The events with just the pulses from which a sample is drawn."""
        if self.selection != "first-light":
            return events
        return first_light(events, describe=self.base == "sensor")

    def aligned(self, events: Events, detector: str | None = None) -> Events:
        """The events with the origin, sensor numbers and clock that a model has learnt."""
        if not (found := align(events.geometry, detector or events.geometry.detector)):
            raise KitError(
                f"The model learnt on {describe_detector(str(detector))}. This geometry is another:"
                f" {describe_detector(events.geometry.detector)}. Check its unit and axes, or"
                " fine-tune the model on this detector's events. If it did learn on this one, set"
                " model.detector = geometry.detector."
            )
        geometry, ids = found
        if geometry is not events.geometry:
            events = replace(events, sensor=ids[events.sensor], geometry=geometry)
        return _on_trigger_clock(events) if self.base == "published" else events


def _on_trigger_clock(events: Events) -> Events:
    """Only the published features read the clock itself. Events that are off it are put on it."""
    lateness = _trigger_times(events.offsets, events.time, events.auxiliary) - TRIGGER_TIME
    if len(events) < 10 or abs(np.median(lateness)) < 100:
        lateness[abs(lateness) < 4_500] = 0  # other light may come before the trigger's
    if not lateness.any():
        return events
    return replace(events, time=events.time - lateness.repeat(events.counts))


@jit
def _trigger_times(offsets: np.ndarray, time: np.ndarray, auxiliary: np.ndarray) -> np.ndarray:
    found = np.full(len(offsets) - 1, TRIGGER_TIME, np.float32)
    for event in range(len(found)):
        for pulse in range(offsets[event], offsets[event + 1]):
            if not auxiliary[pulse]:
                found[event] = time[pulse]
                break
    return found


def pulse_features(events: Events, rows: np.ndarray, chosen: np.ndarray, name: str) -> np.ndarray:
    """(events, pulses, features) for the pulse positions `chosen`; zeros where they are -1."""
    columns, base, function = FEATURES[name]
    out = np.zeros((*chosen.shape, len(FEATURES[base].columns)), np.float32)
    spans, xyz = events.offsets[rows[:, None] + [0, 1]], events.geometry.xyz
    if base == "published":
        _published(events.pulses, xyz, chosen, out)
    else:
        scratch = np.full(len(xyz) + 1, np.inf), np.zeros(len(xyz))
        _centred(events.pulses, (xyz, events.geometry.deepcore), spans, chosen, scratch, out)
    if base in ("fitted", "sensor"):
        fitted_features(events, spans, chosen, out, len(CENTRED))
    if base == "sensor":
        if events.light is None:
            raise KitError("These events are first light alone; this model needs all their pulses.")
        out[chosen >= 0, -len(LIGHT) :] = events.light.take(chosen[chosen >= 0], axis=0)
    if not function:
        return out

    own = replace(events[rows], direction=None, unrelated=None, meta={})  # a test event has none
    values, shape = np.asarray(function(own), np.float32), (len(own.time), len(columns))
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != (shape[0], shape[1] - out.shape[2]) or not np.isfinite(values).all():
        raise KitError(
            f"The features {name!r} must be finite, with a row for each of {shape[0]:,} pulses and "
            f"the columns {columns[out.shape[2] :]}; they have the shape {values.shape}."
        )
    further = np.zeros((*chosen.shape, values.shape[1]), np.float32)
    further[chosen >= 0] = values[(chosen - spans[:, :1] + own.offsets[:-1, None])[chosen >= 0]]
    return np.concatenate([out, further], axis=2)


@jit
def _published(pulses: tuple, xyz: np.ndarray, chosen: np.ndarray, out: np.ndarray) -> None:
    sensor, time, charge, auxiliary = pulses
    for event in range(len(chosen)):
        for i, pulse in enumerate(chosen[event]):
            if pulse >= 0:
                for axis in range(3):
                    out[event, i, axis] = xyz[sensor[pulse], axis] / 500
                out[event, i, TIME] = (time[pulse] - 10_000) / 30_000
                out[event, i, CHARGE] = np.log10(max(charge[pulse], SMALLEST_CHARGE)) / 3
                out[event, i, AUXILIARY] = auxiliary[pulse]


@jitable
def _squash(x: float) -> float:
    """Nearly x while it is small; never beyond 3."""
    return x / np.sqrt(1 + x * x / 9)


@jit
def _centred(
    pulses: tuple,
    detector: tuple,
    spans: np.ndarray,
    chosen: np.ndarray,
    scratch: tuple,
    out: np.ndarray,
) -> None:
    (sensor, time, charge, auxiliary), (xyz, deepcore) = pulses, detector
    # Each sensor's first non-auxiliary time and its total charge, over the whole event. The first
    # light has scattered least, and a sample of a bright event would nearly always miss it.
    first, total = scratch
    for event in range(len(chosen)):
        start, end, only_auxiliary = spans[event, 0], spans[event, 1], True
        for pulse in range(start, end):
            if not auxiliary[pulse]:
                only_auxiliary = False
                break
        n = x = y = z = t = rr = tt = 0.0
        for pulse in range(start, end):
            here = sensor[pulse]
            total[here] += charge[pulse]
            if only_auxiliary or not auxiliary[pulse]:
                if first[here] == np.inf:
                    first[here] = time[pulse] - time[start]
                sx, sy = np.float64(xyz[here, 0]), np.float64(xyz[here, 1])
                sz, lit = np.float64(xyz[here, 2]), first[here]
                n, x, y, z, t = n + 1, x + sx, y + sy, z + sz, t + lit
                rr, tt = rr + sx * sx + sy * sy + sz * sz, tt + lit * lit
        x, y, z, t = x / n, y / n, z / n, t / n
        size = np.sqrt(max(rr / n - x * x - y * y - z * z, 0.0) + 10 * 10)
        duration = np.sqrt(max(tt / n - t * t, 0.0) + 30 * 30)
        whole = np.log(size / 100), np.log(duration / 400), np.log(n / 30) / 2

        for i in range(chosen.shape[1]):
            pulse, row = chosen[event, i], out[event, i]
            if pulse < 0:
                break
            here, now = sensor[pulse], np.float64(time[pulse] - time[start])
            lit = now if auxiliary[pulse] else first[here]
            when, apart = _squash((lit - t) / duration), 0.0
            for axis in range(3):
                offset = xyz[here, axis] - (x, y, z)[axis]
                row[axis], row[OFFSET + axis] = xyz[here, axis] / 500, _squash(offset / size)
                row[SLOPE + axis] = 0 if auxiliary[pulse] else row[OFFSET + axis] * when
                apart += offset * offset
            row[TIME] = _squash((now - t) / 2000)
            row[CHARGE] = np.log(np.float32(max(charge[pulse], SMALLEST_CHARGE))) / 2
            row[AUXILIARY] = auxiliary[pulse]
            row[FIRST_TIME] = when
            row[LATENESS] = _squash(np.sqrt(now - lit) / 15) if now > lit else 0
            row[SENSOR_CHARGE] = np.log(np.float32(total[here] + SMALLEST_CHARGE)) / 2
            above, below = first[here - 1], first[here + 1]
            row[ABOVE] = _squash((above - lit) / 60) if above < np.inf else 0
            row[BELOW] = _squash((below - lit) / 60) if below < np.inf else 0
            row[BEYOND_REACH] = _squash((np.sqrt(apart) - 0.3 * abs(lit - t)) / 100)
            row[DEEPCORE] = deepcore[here]
            row[EVENT_SIZE], row[EVENT_DURATION], row[EVENT_PULSES] = whole
        for pulse in range(start, end):
            first[sensor[pulse]], total[sensor[pulse]] = np.inf, 0
