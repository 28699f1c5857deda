"""Did a nearby sensor fire at about the same time? Light does that; noise rarely does."""

from typing import NamedTuple

import numba
import numpy as np

from kit.data.geometry import Geometry


class Rule(NamedTuple):
    """For each sensor: the lowest and highest id that count as near, and the window in ns."""

    first: np.ndarray
    last: np.ndarray
    window: np.ndarray


def make_rule(geometry: Geometry, places: int | np.ndarray, window: float | np.ndarray) -> Rule:
    ids, starts, string = np.arange(len(geometry)), geometry.string_starts, geometry.string
    return Rule(
        np.maximum(ids - places, starts[string]),
        np.minimum(ids + places, starts[string + 1] - 1),
        np.full(len(geometry), window, float),
    )


@numba.njit(cache=True, nogil=True)
def coincident(sensor: np.ndarray, time: np.ndarray, rule: Rule, fired: np.ndarray) -> np.ndarray:
    """Mark one event's pulses that have a neighbour, in a sweep forwards and one backwards.

    `fired` is scratch space for each sensor's latest time. It must be, and is left, all -inf.
    """
    first, last, window = rule
    count = len(sensor)
    found = np.zeros(count, np.bool_)
    for sign in (1, -1):
        for step in range(count):
            i = step if sign == 1 else count - 1 - step
            here, now = sensor[i], sign * time[i]
            if not found[i]:
                fired[here] = latest = -np.inf  # a sensor is not its own neighbour
                for other in range(np.uint64(first[here]), np.uint64(last[here] + 1)):
                    latest = max(latest, fired[other])
                found[i] = now - latest <= window[here]
            fired[here] = now
        for here in sensor:
            fired[here] = -np.inf
    return found
