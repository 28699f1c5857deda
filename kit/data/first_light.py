"""Reduce each event to the first light on each sensor, without the noise far from it.

A sensor's first photon has scattered least, so it says the most about direction; its later pulses
only add their charge. Most auxiliary pulses are noise, and those that no light could explain go.
That halves a typical event, and lets a sample of a bright one cover many more sensors.
"""

from dataclasses import replace

import numba
import numpy as np

from kit.data.events import Events, to_offsets

NEAR_METRES, NEAR_NS = 280, 1_200  # an auxiliary pulse stays if a non-auxiliary one is this close
ANCHORS = 64  # of the non-auxiliary sensors, at most this many are asked
EARLY_SHARE = 0.01  # of a bright sensor's charge may be stray early pulses, which do not count


def first_light(events: Events) -> Events:
    """At most one pulse per sensor: the time of its first light, with its total charge."""
    if events.one_per_sensor:
        return events
    counts = np.zeros(len(events), np.int64)
    pulses = (events.sensor, events.time, events.charge, events.auxiliary)
    room = np.minimum(events.counts, len(events.geometry)).sum()
    kept, charge = np.empty(room, np.int64), np.empty(room, np.float32)
    _reduce(events.offsets, *pulses, events.geometry.xyz, counts, kept, charge)
    kept = kept[: counts.sum()]
    return replace(
        events,
        offsets=to_offsets(counts),
        sensor=events.sensor[kept],
        time=events.time[kept],
        charge=charge[: len(kept)].copy(),
        auxiliary=events.auxiliary[kept],
        one_per_sensor=True,
    )


@numba.njit(cache=True, nogil=True)
def _reduce(
    offsets: np.ndarray,
    sensor: np.ndarray,
    time: np.ndarray,
    charge: np.ndarray,
    auxiliary: np.ndarray,
    xyz: np.ndarray,
    counts: np.ndarray,
    kept: np.ndarray,
    kept_charge: np.ndarray,
) -> None:
    total, so_far = np.zeros(len(xyz)), np.zeros(len(xyz))
    has_signal, taken = np.zeros(len(xyz), np.bool_), np.zeros(len(xyz), np.bool_)
    firsts, anchors, out = np.empty(len(xyz), np.int64), np.empty((4, ANCHORS), np.float32), 0
    for event in range(len(counts)):
        start, end, lit = offsets[event], offsets[event + 1], 0
        for pulse in range(start, end):
            here = sensor[pulse]
            if not auxiliary[pulse]:
                total[here] += charge[pulse]
                if not has_signal[here]:
                    has_signal[here], firsts[lit], lit = True, pulse, lit + 1
        asked = min(lit, ANCHORS)
        for anchor in range(asked):
            pulse = firsts[anchor * lit // asked]
            for axis in range(3):
                anchors[axis, anchor] = xyz[sensor[pulse], axis]
            anchors[3, anchor] = time[pulse] - time[start]

        for pulse in range(start, end):
            here = sensor[pulse]
            if taken[here] or (auxiliary[pulse] and has_signal[here]):
                continue
            if auxiliary[pulse]:
                now = np.float32(time[pulse] - time[start])
                taken[here] = not asked or _is_near(anchors, asked, xyz, here, now)
            else:
                so_far[here] += charge[pulse]
                taken[here] = so_far[here] >= EARLY_SHARE * total[here]
            if taken[here]:
                kept[out] = pulse
                kept_charge[out] = charge[pulse] if auxiliary[pulse] else total[here]
                out, counts[event] = out + 1, counts[event] + 1
        for here in sensor[start:end]:
            total[here], so_far[here], has_signal[here], taken[here] = 0, 0, False, False


@numba.njit(cache=True, nogil=True, inline="always")
def _is_near(anchors: np.ndarray, count: int, xyz: np.ndarray, here: int, now: np.float32) -> bool:
    if not anchors[3, 0] - NEAR_NS < now < anchors[3, count - 1] + NEAR_NS:
        return False
    x, y, z, near = xyz[here, 0], xyz[here, 1], xyz[here, 2], 0
    for i in range(count):
        squared = (anchors[0, i] - x) ** 2 + (anchors[1, i] - y) ** 2 + (anchors[2, i] - z) ** 2
        near += (squared < NEAR_METRES**2) & (abs(anchors[3, i] - now) < NEAR_NS)
    return near > 0
