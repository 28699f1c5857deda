"""From hits to recorded pulses: noise, local coincidence, the trigger and the read-out window."""

from typing import NamedTuple

import numpy as np
from numpy.random import exponential, normal, poisson, randint, random, uniform

from kit.data.geometry import Rule, mark_coincident
from kit.data.order import MOST_BUCKETS, sort_pulses
from kit.environment import jitable

BEFORE, AFTER = 4_000, 6_000  # the window around the triggering pulses
RESOLUTION = 4  # hits on one sensor closer than this, in ns, are one pulse
WAVEFORM = 6_400  # ns that a sensor in coincidence records; no pulse in them is auxiliary
DEAD = 50, 2_450  # any other sensor misses what comes this many ns after a pulse


class Record(NamedTuple):
    """One event's hits in time order, and scratch space for putting them so."""

    sensor: np.ndarray
    time: np.ndarray
    order: np.ndarray  # each one's row among the hits
    hard: np.ndarray  # is it in local coincidence?
    buckets: np.ndarray
    fired: np.ndarray  # for each sensor; -inf between uses


def empty_record(hits: int, sensors: int) -> Record:
    sensor, time, order, hard = (np.empty(hits, kind) for kind in ("i2", "f8", "u4", "?"))
    return Record(
        sensor, time, order, hard, np.empty(MOST_BUCKETS, "u4"), np.full(sensors, -np.inf)
    )


@jitable
def record_hits(hits: np.ndarray, n: int, rule: Rule, record: Record) -> None:
    sensor, time, order, hard, buckets, fired = record
    for row in range(n):
        time[row] = hits[row, 0] + hits[row, 1] / 65_536  # like the real files: ties by sensor
    sort_pulses(0, n, time, time, time, buckets, order)
    for i in range(n):
        time[i], sensor[i] = hits[order[i], 0], hits[order[i], 1]
    mark_coincident(sensor[:n], time[:n], rule, fired, hard)


@jitable
def trigger(
    record: Record, n: int, string: np.ndarray, deepcore: np.ndarray, on_string: np.ndarray
) -> tuple[float, float]:
    """The times of the first and last triggering hit, or (inf, -inf) if there is no trigger.

    It takes 8 sensors in local coincidence, or 5 on one string, or 3 in DeepCore.
    """
    sensor, time, _, hard, _, fired = record
    first, last, sensors, in_core, triggered = np.inf, -np.inf, 0, 0, False
    for i in range(n):
        here = sensor[i]
        if hard[i] and fired[here] < 0:
            fired[here] = 0
            first, last = min(first, time[i]), time[i]
            sensors, in_core = sensors + 1, in_core + deepcore[here]
            on_string[string[here]] += 1
            triggered |= sensors >= 8 or in_core >= 3 or on_string[string[here]] >= 5
    for i in range(n):
        fired[sensor[i]], on_string[string[sensor[i]]] = -np.inf, 0
    return (first, last) if triggered else (np.inf, -np.inf)


@jitable
def add_noise(hits: np.ndarray, n: int, start: float, end: float, rate: float, sensors: int) -> int:
    """Radioactivity in the sensors' glass: `rate` flashes per ns, some with echoes."""
    for _ in range(poisson(rate * (end - start))):
        time, sensor = uniform(start, end), randint(0, sensors)
        while n < len(hits):
            hits[n, 0], hits[n, 1], hits[n, 2] = time, sensor, max(normal(0.92, 0.36), 0.2)
            n += 1
            luck = random()
            if luck > 0.15:
                break
            time += uniform(6.0, 45.0) if luck < 0.025 else 2_000 + exponential(3e3)
    return n


@jitable
def read_out(
    hits: np.ndarray,
    count: int,
    record: Record,
    start: float,
    end: float,
    pulses: np.ndarray,
    n: int,
) -> int:
    """Append the pulses that are recorded between two times, as rows of (time, sensor, charge,
    when its sensor's waveform began). A pulse later than that waveform is auxiliary."""
    sensor, time, order, hard, _, fired = record
    for i in range(count):
        here, now, charge = sensor[i], time[i], hits[order[i], 2]
        if not start <= now <= end:
            continue
        since, launched = np.inf, -np.inf
        if fired[here] >= 0:  # here the scratch space holds each sensor's latest row
            before = int(fired[here])
            since, launched = now - pulses[before, 0], pulses[before, 3]
            if since < RESOLUTION:
                pulses[before, 2] += charge
                continue
        if hard[i] and now - launched > WAVEFORM:
            launched = now
        if now - launched > WAVEFORM and DEAD[0] < since < DEAD[1]:
            continue
        pulses[n, 0], pulses[n, 1], pulses[n, 2], pulses[n, 3] = now, here, charge, launched
        fired[here], n = n, n + 1
    for i in range(count):
        fired[sensor[i]] = -np.inf
    return n
