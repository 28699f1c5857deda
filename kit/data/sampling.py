"""Choose which pulses of a long event a network sees."""

import numba
import numpy as np

from kit.data.batching import coarse
from kit.data.events import Events


def sample_pulses(
    events: Events,
    rows: np.ndarray,
    cap: int,
    selection: str = "uniform",
    seed: int = 0,
    draw: int = 0,
    coarsely: bool = False,
) -> np.ndarray:
    """A row of pulse positions for each of the events `rows`, in time order, padded with -1.

    The draw is keyed by the seed, the event's id and the draw's number, so an event gets the same
    pulses whichever events stand beside it.
    """
    longest = (events.offsets[rows + 1] - events.offsets[rows]).max(initial=1)
    chosen = np.full((len(rows), min(cap, int(coarse(longest)) if coarsely else longest)), -1)
    key = np.uint64((int(seed) * 0x9E3779B97F4A7C15 + int(draw) * 0xD1B54A32D192ED03) % 2**64)
    ranked = selection != "uniform"
    _sample(events.offsets, events.auxiliary, rows, events.event_id[rows], ranked, key, chosen)
    return chosen


@numba.njit(cache=True, nogil=True)
def _scramble(x: np.uint64) -> np.uint64:
    """SplitMix64: consecutive numbers in, random-looking ones out."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@numba.njit(cache=True, nogil=True)
def _sample(
    offsets: np.ndarray,
    auxiliary: np.ndarray,
    rows: np.ndarray,
    event_id: np.ndarray,
    ranked: bool,
    key: np.uint64,
    chosen: np.ndarray,
) -> None:
    """Walk each event once, taking a pulse with probability (still wanted) / (still to come)."""
    cap = chosen.shape[1]
    wanted, left = np.zeros(2, np.int64), np.zeros(2, np.int64)  # by rank
    for out, row in enumerate(rows):
        start, count = offsets[row], offsets[row + 1] - offsets[row]
        if count <= cap:
            for i in range(count):
                chosen[out, i] = start + i
            continue
        left[1] = auxiliary[start : start + count].sum() if ranked else 0
        left[0] = count - left[1]
        wanted[0] = min(cap, left[0])
        wanted[1] = cap - wanted[0]
        state, taken = _scramble(_scramble(np.uint64(event_id[out])) + key), 0
        for pulse in range(start, start + count):
            state += np.uint64(0x9E3779B97F4A7C15)
            rank = int(ranked and auxiliary[pulse])
            if np.int64(_scramble(state) >> np.uint64(32)) * left[rank] < wanted[rank] << 32:
                chosen[out, taken] = pulse
                taken += 1
                wanted[rank] -= 1
            left[rank] -= 1
