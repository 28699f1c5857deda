"""Put each event's pulses in the competition's order: by time, then by sensor."""

from functools import partial
from itertools import pairwise

import numpy as np

from kit.environment import in_threads, jit, jitable

PULSES_PER_TASK = 1 << 18
BUCKETS, MOST_BUCKETS = 4, 1 << 14  # for each pulse, and for an event


def in_time_order(
    offsets: np.ndarray, pulses: tuple, light: np.ndarray | None
) -> tuple[tuple, np.ndarray | None]:
    """The four pulse arrays and any rows of `light`: as they are, or else as sorted copies."""
    parts = tasks(offsets)
    if not any(in_threads(partial(_disordered, *pulses[:2]), parts)):
        return pulses, light
    copies = tuple(np.empty_like(column) for column in pulses)
    light = None if light is None else light.copy()

    def sort(part: np.ndarray) -> None:
        rows = slice(part[0], part[-1])
        own, own_copies = (tuple(column[rows] for column in four) for four in (pulses, copies))
        order, buckets = np.empty(len(own[0]), np.uint32), np.empty(MOST_BUCKETS, np.uint32)
        _sort_events(part - part[0], own, buckets, order, own_copies)
        if light is not None:
            light[rows] = light[rows][order]

    in_threads(sort, parts)
    return copies, light


def tasks(offsets: np.ndarray) -> list[np.ndarray]:
    """The offsets of runs of events, each a thread's work that fits into its cache."""
    cuts = offsets.searchsorted(np.arange(PULSES_PER_TASK, offsets[-1], PULSES_PER_TASK))
    ends = [0, *np.unique([*cuts, len(offsets) - 1])]
    return [offsets[first : last + 1] for first, last in pairwise(ends)]


def _disordered(sensor: np.ndarray, time: np.ndarray, offsets: np.ndarray) -> bool:
    s, t = sensor[offsets[0] : offsets[-1]], time[offsets[0] : offsets[-1]]
    backwards = np.zeros(len(t) + 1, bool)
    backwards[1:-1] = (t[1:] < t[:-1]) | ((t[1:] == t[:-1]) & (s[1:] < s[:-1]))
    backwards[offsets - offsets[0]] = False  # where the next event starts
    return bool(backwards.any())


@jit
def _sort_events(
    offsets: np.ndarray, pulses: tuple, buckets: np.ndarray, order: np.ndarray, out: tuple
) -> None:
    sensor, time, charge, auxiliary = pulses
    for event in range(len(offsets) - 1):
        sort_pulses(offsets[event], offsets[event + 1], time, sensor, charge, buckets, order)
    for place in range(len(order)):
        pulse = order[place]
        out[0][place], out[1][place] = sensor[pulse], time[pulse]
        out[2][place], out[3][place] = charge[pulse], auxiliary[pulse]


@jitable
def sort_pulses(
    start: int,
    end: int,
    time: np.ndarray,
    sensor: np.ndarray,
    charge: np.ndarray,
    buckets: np.ndarray,
    order: np.ndarray,
) -> None:
    """Fill `order[start:end]` with those positions, by time, then sensor, then charge.

    Pulses are dealt into buckets of time, which nearly sorts them, and Shell's sort does the rest.
    """
    if start == end:
        return
    earliest, latest = np.inf, -np.inf
    for pulse in range(start, end):
        now = time[np.uint64(pulse)]  # unsigned: no wrap-around test
        earliest, latest = now if now < earliest else earliest, now if now > latest else latest
    used = min(BUCKETS * (end - start), len(buckets) - 1)
    # In whole numbers, so that no rounding can put a pulse into two different buckets.
    scale = (used << 32) // (int(latest - earliest) + 1)

    for bucket in range(used + 1):
        buckets[np.uint64(bucket)] = 0
    for pulse in range(start, end):
        buckets[np.uint32(int(time[np.uint64(pulse)] - earliest) * scale >> 32)] += 1
    before = fullest = 0
    for bucket in range(used + 1):  # from counts to first places
        count = buckets[np.uint64(bucket)]
        buckets[np.uint64(bucket)] = before
        before, fullest = before + count, count if count > fullest else fullest
    for pulse in range(start, end):
        own = np.uint32(int(time[np.uint64(pulse)] - earliest) * scale >> 32)
        order[np.uint64(start + buckets[own])] = pulse
        buckets[own] += 1

    gap = fullest // 64 * 4 + 1  # no pulse is further from its place than its bucket is long
    while gap:
        for place in range(start + gap, end):
            new = order[np.uint64(place)]
            while place >= start + gap:
                old = order[np.uint64(place - gap)]
                tied = time[old] == time[new]
                lower = (sensor[old] < sensor[new]) | (
                    (sensor[old] == sensor[new]) & (charge[old] <= charge[new])
                )
                if (time[old] < time[new]) | (tied & lower):
                    break
                order[np.uint64(place)] = old
                place -= gap
            order[np.uint64(place)] = new
        gap = (gap + 1) // 3
