"""From hits to recorded pulses: noise, local coincidence, the trigger and the read-out window."""

import numpy as np
from numpy.random import exponential, normal, poisson, randint, random, uniform

from kit.data.features import TRIGGER_TIME
from kit.data.geometry import Rule, coincident
from kit.environment import jit

BEFORE, AFTER = 4_000, 6_000  # the window around the triggering pulses
RESOLUTION = 4  # hits on one sensor closer than this, in ns, are one pulse
WAVEFORM = 6_400  # ns that a sensor in coincidence records; no pulse in them is auxiliary
DEAD = 50, 2_450  # any other sensor misses what comes this many ns after a pulse


@jit()
def _in_time_order(hits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = np.argsort(hits[:, 0] + hits[:, 1] / 65_536)  # like the real files: ties by sensor
    sensor, time, charge = np.empty(len(hits), np.int16), np.empty(len(hits)), np.empty(len(hits))
    for i, row in enumerate(order):
        time[i], sensor[i], charge[i] = hits[row, 0], hits[row, 1], hits[row, 2]
    return sensor, time, charge


@jit()
def trigger(
    hits: np.ndarray, rule: Rule, fired: np.ndarray, string: np.ndarray, deepcore: np.ndarray
) -> tuple[float, float]:
    """The times of the first and last triggering hit, or (inf, -inf) if there is no trigger.

    It takes 8 sensors in local coincidence, or 5 on one string, or 3 in DeepCore.
    """
    if len(hits) < 3:
        return np.inf, -np.inf
    sensor, time, _ = _in_time_order(hits)
    hard = coincident(sensor, time, rule, fired)
    first, last, sensors, in_core = np.inf, -np.inf, 0, 0
    on_string = np.zeros(string[-1] + 1, np.int64)
    triggered = False
    for i, here in enumerate(sensor):
        if hard[i] and fired[here] < 0:
            fired[here] = 0
            first, last = min(first, time[i]), time[i]
            sensors, in_core = sensors + 1, in_core + deepcore[here]
            on_string[string[here]] += 1
            triggered |= sensors >= 8 or in_core >= 3 or on_string[string[here]] >= 5
    for here in sensor:
        fired[here] = -np.inf
    return (first, last) if triggered else (np.inf, -np.inf)


@jit()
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
            time += uniform(6, 45) if luck < 0.025 else 2_000 + exponential(3_000)
    return n


@jit()
def read_out(
    hits: np.ndarray, first: float, last: float, rule: Rule, fired: np.ndarray
) -> np.ndarray:
    """The recorded pulses as rows of (time, sensor, charge, auxiliary), in time order."""
    shift = TRIGGER_TIME + uniform(-20, 20) - first
    for hit in hits:
        hit[0] = np.rint(hit[0] + shift)
    sensor, time, charge = _in_time_order(hits)
    hard = coincident(sensor, time, rule, fired)
    pulses, launched, n = np.empty((len(hits), 4)), np.empty(len(hits)), 0
    for i, here in enumerate(sensor):
        now = time[i]
        if not first - BEFORE <= now - shift <= last + AFTER:
            continue
        before = int(max(fired[here], -1))
        since = now - pulses[before, 0] if before >= 0 else np.inf
        if since < RESOLUTION:
            pulses[before, 2] += charge[i]
            continue
        launched[n] = launched[before] if before >= 0 else -np.inf
        if hard[i] and now - launched[n] > WAVEFORM:
            launched[n] = now
        if now - launched[n] > WAVEFORM and DEAD[0] < since < DEAD[1]:
            continue
        pulses[n, 0], pulses[n, 1], pulses[n, 2] = now, here, charge[i]
        pulses[n, 3] = now - launched[n] > WAVEFORM
        fired[here] = n  # here the scratch space holds each sensor's latest row
        n += 1
    for here in sensor:
        fired[here] = -np.inf
    return pulses[:n]
