"""Did a nearby sensor fire at about the same time? Light does that; noise rarely does."""

from typing import NamedTuple

import numba
import numpy as np

from kit.data.geometry import Geometry

REACH = 3  # places along a string, at most


class Rule(NamedTuple):
    """For each sensor: those that count as near, padded with its own id, and the window in ns."""

    near: np.ndarray
    window: np.ndarray


def make_rule(geometry: Geometry, places: int | np.ndarray, window: float | np.ndarray) -> Rule:
    ids, steps = np.arange(len(geometry))[:, None], np.r_[-REACH:0, 1 : REACH + 1]
    others = (ids + steps) % len(geometry)
    on_string = (geometry.string[others] == geometry.string[ids]) & (others == ids + steps)
    near = np.where(on_string & (abs(steps) <= np.reshape(places, (-1, 1))), others, ids)
    return Rule(near.astype(np.uint16), np.full(len(geometry), window, float))


@numba.njit(cache=True, nogil=True)
def coincident(sensor: np.ndarray, time: np.ndarray, rule: Rule, fired: np.ndarray) -> np.ndarray:
    """Mark one event's pulses that have a neighbour, in a sweep forwards and one backwards.

    `fired` is scratch space for each sensor's latest time. It must be, and is left, all -inf.
    """
    near, window = rule
    count = len(sensor)
    found = np.zeros(count, np.bool_)
    for sign in (1, -1):
        for step in range(count):
            i = np.uint32(step if sign == 1 else count - 1 - step)  # unsigned: no wrap-around test
            here, now = np.uint16(sensor[i]), sign * time[i]
            fired[here] = latest = -np.inf  # a sensor is not its own neighbour
            for place in range(2 * REACH):
                latest = max(latest, fired[near[here, place]])
            found[i] |= now - latest <= window[here]
            fired[here] = now
        for here in sensor:
            fired[np.uint16(here)] = -np.inf
    return found
