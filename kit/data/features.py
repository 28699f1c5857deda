"""The numbers that describe a pulse to a network. All sets start x, y, z, time, charge, auxiliary.

"published" is just those six, scaled as the published networks expect. "centred" also describes the
pulse relative to its event, which a small network would take hours to work out, and does not change
when all of an event's times are shifted. "fitted" adds how it lies to a fitted track and point.
"""

import numba
import numpy as np

from kit.data.events import Events
from kit.data.first_guess import add_guesses
from kit.data.inputs import FEATURE_COUNTS

SMALLEST_CHARGE = 0.025  # the detector's own, which keeps the logarithm finite


def pulse_features(events: Events, rows: np.ndarray, chosen: np.ndarray, kind: str) -> np.ndarray:
    """(events, pulses, features) for the pulse positions `chosen`; zeros where they are -1."""
    out = np.zeros((*chosen.shape, FEATURE_COUNTS[kind]), np.float32)
    pulses = (events.sensor, events.time, events.charge, events.auxiliary)
    if kind == "published":
        _published(*pulses, events.geometry.xyz, chosen, out)
    else:
        spans = events.offsets[rows], events.offsets[rows + 1]
        _centred(*pulses, events.geometry.xyz, events.geometry.deepcore, *spans, chosen, out)
    if kind == "fitted":
        add_guesses(events, rows, chosen, out)
    return out


@numba.njit(cache=True, nogil=True)
def _published(
    sensor: np.ndarray,
    time: np.ndarray,
    charge: np.ndarray,
    auxiliary: np.ndarray,
    xyz: np.ndarray,
    chosen: np.ndarray,
    out: np.ndarray,
) -> None:
    for event in range(len(chosen)):
        for i, pulse in enumerate(chosen[event]):
            if pulse >= 0:
                for axis in range(3):
                    out[event, i, axis] = xyz[sensor[pulse], axis] / 500
                out[event, i, 3] = (time[pulse] - 10_000) / 30_000
                out[event, i, 4] = np.log10(max(charge[pulse], SMALLEST_CHARGE)) / 3
                out[event, i, 5] = auxiliary[pulse]


@numba.njit(cache=True, nogil=True, fastmath={"arcp"}, error_model="numpy")
def _squash(x: float) -> float:
    """Nearly x while it is small; never beyond 3."""
    return x / np.sqrt(1 + x * x / 9)


@numba.njit(cache=True, nogil=True, fastmath={"arcp"}, error_model="numpy")
def _centred(
    sensor: np.ndarray,
    time: np.ndarray,
    charge: np.ndarray,
    auxiliary: np.ndarray,
    xyz: np.ndarray,
    deepcore: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    chosen: np.ndarray,
    out: np.ndarray,
) -> None:
    # Each sensor's first non-auxiliary time and its total charge, over the whole event. The first
    # light has scattered least, and a sample of a bright event would nearly always miss it.
    first, total = np.full(len(xyz) + 1, np.inf), np.zeros(len(xyz))
    for event in range(len(chosen)):
        start, end = starts[event], ends[event]
        if start == end:
            continue
        only_auxiliary = auxiliary[start:end].all()
        n = x = y = z = t = rr = tt = 0.0
        for pulse in range(start, end):
            here = sensor[pulse]
            total[here] += charge[pulse]
            if only_auxiliary or not auxiliary[pulse]:
                first[here] = min(first[here], float(time[pulse]) - time[start])
                sx, sy, sz = float(xyz[here, 0]), float(xyz[here, 1]), float(xyz[here, 2])
                n, x, y, z, t = n + 1, x + sx, y + sy, z + sz, t + first[here]
                rr, tt = rr + sx * sx + sy * sy + sz * sz, tt + first[here] ** 2
        x, y, z, t = x / n, y / n, z / n, t / n
        size = np.sqrt(max(rr / n - x * x - y * y - z * z, 0) + 10**2)
        duration = np.sqrt(max(tt / n - t * t, 0) + 30**2)
        whole = np.log(size / 100), np.log(duration / 400), np.log(n / 30) / 2

        for i, pulse in enumerate(chosen[event]):
            if pulse < 0:
                break
            here, now, row = sensor[pulse], float(time[pulse]) - time[start], out[event, i]
            lit = now if auxiliary[pulse] else first[here]
            when = _squash((lit - t) / duration)
            for axis, centre in enumerate((x, y, z)):
                row[axis] = xyz[here, axis] / 500
                row[6 + axis] = _squash((xyz[here, axis] - centre) / size)
                row[9 + axis] = 0 if auxiliary[pulse] else row[6 + axis] * when  # the line fit
            row[3] = _squash((now - t) / 2000)
            row[4] = np.log(np.float32(max(charge[pulse], SMALLEST_CHARGE))) / 2
            row[5] = auxiliary[pulse]
            row[12] = when
            row[13] = _squash(np.sqrt(now - lit) / 15)
            row[14] = np.log(np.float32(total[here] + SMALLEST_CHARGE)) / 2
            for column, other in ((15, here - 1), (16, here + 1)):  # the sensors above and below
                row[column] = _squash((first[other] - lit) / 60) if first[other] < np.inf else 0
            apart = (xyz[here, 0] - x) ** 2 + (xyz[here, 1] - y) ** 2 + (xyz[here, 2] - z) ** 2
            row[17] = _squash((np.sqrt(apart) - 0.3 * abs(lit - t)) / 100)  # beyond light's reach?
            row[18] = deepcore[here]
            row[19], row[20], row[21] = whole
        for pulse in range(start, end):
            first[sensor[pulse]], total[sensor[pulse]] = np.inf, 0
