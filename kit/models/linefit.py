"""The line fit: light that moves along a line makes position grow linearly with time."""

import numba
import numpy as np

from kit.data.coincidence import Rule, coincident, make_rule
from kit.data.events import Events
from kit.directions import unit
from kit.threads import in_threads

EVENTS_PER_TASK = 5_000
CHARGE_WEIGHTED_SHARE = 0.58


def line_fit(events: Events, neighbours: bool = True) -> np.ndarray:
    """A unit vector per event: minus the covariance of position with time.

    The plain fit uses the non-auxiliary pulses. With `neighbours` (Robert Hatch's selection) it
    uses any pulse that has a close neighbour in space and time, and blends a charge-weighted fit
    with an unweighted one. Where a selection gives no line, the next looser one is tried.
    """
    return unit(line_fit_or_zero(events, neighbours)).astype(np.float32)


def line_fit_or_zero(events: Events, neighbours: bool = True) -> np.ndarray:
    """As `line_fit`, but zero for an event through which no line can be drawn."""
    geometry, core = events.geometry, events.geometry.deepcore
    rule = make_rule(geometry, places=np.where(core, 1, 3), window=np.where(core, 180, 350))
    pulses = (events.sensor, events.time, events.charge, events.auxiliary)
    vectors = np.zeros((len(events), 3))

    def fit_from(start: int) -> None:
        offsets = events.offsets[start : start + EVENTS_PER_TASK + 1]
        _fit_events(offsets, *pulses, geometry.xyz, rule, neighbours, vectors[start:])

    in_threads(fit_from, range(0, len(events), EVENTS_PER_TASK))
    return vectors


@numba.njit(cache=True, nogil=True)
def _fit_events(
    offsets: np.ndarray,
    sensors: np.ndarray,
    times: np.ndarray,
    charges: np.ndarray,
    auxiliary: np.ndarray,
    xyz: np.ndarray,
    rule: Rule,
    neighbours: bool,
    out: np.ndarray,
) -> None:
    fired = np.full(len(xyz), -np.inf)
    for event in range(len(offsets) - 1):
        own = slice(offsets[event], offsets[event + 1])
        sensor, time, charge = sensors[own], times[own], charges[own]
        # Selections from strict to loose: with a neighbour, not auxiliary, all.
        for selection in range(0 if neighbours else 1, 3):
            keep = (
                coincident(sensor, time, rule, fired) if selection == 0 else auxiliary[own].copy()
            )
            for i in range(len(keep) if selection else 0):
                keep[i] = selection == 2 or not keep[i]
            if not _add_line(sensor, time, charge, keep, xyz, False, out[event]):
                continue
            if neighbours:
                for axis in range(3):
                    out[event, axis] *= 1 / CHARGE_WEIGHTED_SHARE - 1
                _add_line(sensor, time, charge, keep, xyz, neighbours, out[event])
            break


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"})
def _add_line(
    sensor: np.ndarray,
    time: np.ndarray,
    charge: np.ndarray,
    keep: np.ndarray,
    xyz: np.ndarray,
    weighted: bool,
    out: np.ndarray,
) -> bool:
    """Add the kept pulses' unit vector to `out`, if they have one."""
    first = 0
    while first < len(keep) and not keep[first]:
        first += 1
    if first == len(keep):
        return False
    # Measuring from the first pulse makes "no movement" exactly zero, not rounding noise.
    t0, (x0, y0, z0) = float(time[first]), xyz[sensor[first]]
    total = t = x = y = z = xt = yt = zt = 0.0
    for i in range(len(keep)):
        weight, here = keep[i] * (float(charge[i]) if weighted else 1.0), np.uint16(sensor[i])
        dt, dx = time[i] - t0, weight * (xyz[here, 0] - x0)
        dy, dz = weight * (xyz[here, 1] - y0), weight * (xyz[here, 2] - z0)
        total, t = total + weight, t + weight * dt
        x, y, z = x + dx, y + dy, z + dz
        xt, yt, zt = xt + dx * dt, yt + dy * dt, zt + dz * dt
    x, y, z = x * t - total * xt, y * t - total * yt, z * t - total * zt
    length = np.sqrt(x * x + y * y + z * z)
    if length == 0:
        return False
    out[0] += x / length
    out[1] += y / length
    out[2] += z / length
    return True
