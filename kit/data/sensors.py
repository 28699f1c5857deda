"""One token for each lit sensor, in place of one for each pulse."""

from dataclasses import replace

import numpy as np

from kit.data.events import Events, to_offsets
from kit.environment import jit

NEAR_METRES, NEAR_NS = 280, 1_200  # an auxiliary pulse stays if a non-auxiliary one is this close
ANCHORS = 64  # of the non-auxiliary sensors, at most this many are asked
EARLY_SHARE = 0.01  # of a bright sensor's charge may be stray early pulses, which do not count

RAW_PULSES = 8  # of a sensor, that are shown one by one
LIGHT = (
    *(f"pulse_{number}_charge" for number in range(1, RAW_PULSES + 1)),
    *(f"pulse_{number}_delay" for number in range(2, RAW_PULSES + 1)),
    "quartile_1", "quartile_2", "quartile_3",
)  # fmt: skip
DELAYS, QUARTILES = RAW_PULSES - 1, 2 * RAW_PULSES - 1  # DELAYS + n is the column of pulse n + 1


def first_light(events: Events, describe: bool = False) -> Events:
    """At most one pulse per sensor: the time of its first light, with its total charge.

    A sensor's first photon has scattered least, so it says the most about direction. Most auxiliary
    pulses are noise, and those that no light could explain go. That halves a typical event.
    With `describe`, `Events.light` tells of each sensor's later pulses.
    """
    if events.one_per_sensor:
        return events
    counts = np.zeros(len(events), np.int64)
    room = np.minimum(events.counts, len(events.geometry)).sum()
    kept, charge = np.empty(room, np.int64), np.empty(room, np.float32)
    _reduce(events.offsets, events.pulses, events.geometry.xyz, (counts, kept, charge))
    offsets, kept, light = to_offsets(counts), kept[: counts.sum()], None
    if describe:
        light = np.zeros((len(kept), len(LIGHT)), np.float32)
        _describe(events.offsets, events.pulses, len(events.geometry), offsets, kept, charge, light)
    return replace(
        events,
        offsets=offsets,
        sensor=events.sensor[kept],
        time=events.time[kept],
        charge=charge[: len(kept)].copy(),
        auxiliary=events.auxiliary[kept],
        one_per_sensor=True,
        light=light,
    )


@jit()
def _reduce(offsets: np.ndarray, pulses: tuple, xyz: np.ndarray, results: tuple) -> None:
    (sensor, time, charge, auxiliary), (counts, kept, kept_charge) = pulses, results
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


@jit(inline="always")
def _is_near(anchors: np.ndarray, count: int, xyz: np.ndarray, here: int, now: np.float32) -> bool:
    if not anchors[3, 0] - NEAR_NS < now < anchors[3, count - 1] + NEAR_NS:
        return False
    x, y, z, near = xyz[here, 0], xyz[here, 1], xyz[here, 2], 0
    for i in range(count):
        squared = (anchors[0, i] - x) ** 2 + (anchors[1, i] - y) ** 2 + (anchors[2, i] - z) ** 2
        near += (squared < NEAR_METRES**2) & (abs(anchors[3, i] - now) < NEAR_NS)
    return near > 0


@jit(fastmath=True, error_model="numpy")
def _describe(
    offsets: np.ndarray,
    pulses: tuple,
    sensors: int,
    kept_offsets: np.ndarray,
    kept: np.ndarray,
    total: np.ndarray,
    light: np.ndarray,
) -> None:
    """Fill the columns `LIGHT`. A quartile is the delay by which that share of the charge is in."""
    sensor, time, charge, auxiliary = pulses
    token, seen, so_far = np.full(sensors, -1), np.zeros(sensors, np.int64), np.zeros(sensors)
    for event in range(len(offsets) - 1):
        for row in range(kept_offsets[event], kept_offsets[event + 1]):
            here = sensor[kept[row]]
            token[here], seen[here], so_far[here] = row, 0, 0
        for pulse in range(offsets[event], offsets[event + 1]):
            here = sensor[pulse]
            row, number = token[here], seen[here]
            if row < kept_offsets[event] or auxiliary[pulse] != auxiliary[kept[row]]:
                continue
            before, so_far[here] = so_far[here], so_far[here] + charge[pulse]
            if pulse < kept[row]:
                continue
            seen[here] += 1
            delay = time[pulse] - time[kept[row]]
            if number < RAW_PULSES:
                light[row, number] = np.log1p(charge[pulse])
            if 0 < number < RAW_PULSES:
                light[row, DELAYS + number] = _delay_code(delay)
            for quartile in range(3 if number else 0):
                if before < (quartile + 1) / 4 * total[row] <= so_far[here]:
                    light[row, QUARTILES + quartile] = _delay_code(delay)


@jit(fastmath=True, inline="always")
def _delay_code(nanoseconds: np.float32) -> np.float32:
    return np.log1p(nanoseconds / np.float32(10)) / np.float32(2)


def resplit(events: Events, rng: np.random.Generator) -> Events:
    """The same light, cut into other pulses: some are merged with the next, and some split in two.

    Files differ in how a sensor's waveform was unfolded. Each event gets its own random habits.
    """
    windows = rng.choice([0, 0, 10, 30, 100], len(events)) * rng.random(len(events))
    chances = rng.choice([0, 0, 0.3, 1], len(events)) * rng.random(len(events))
    luck = rng.random((len(events.time), 3), np.float32)
    habits = windows, chances, luck
    offsets, source, time, charge = _resplit(
        events.offsets, events.pulses, len(events.geometry), habits
    )
    return replace(
        events,
        offsets=offsets,
        sensor=events.sensor[source],
        time=time,
        charge=charge,
        auxiliary=events.auxiliary[source],
    )


@jit()
def _resplit(offsets: np.ndarray, pulses: tuple, sensors: int, habits: tuple) -> tuple:
    """New offsets; and for each new pulse the old one that it comes from, its time and charge."""
    (sensor, time, charge, auxiliary), (windows, chances, luck) = pulses, habits
    room, latest, out = 2 * len(time), np.full(sensors, -1), 0
    source, times, charges = np.empty(room, np.int64), np.empty(room), np.empty(room)
    starts = np.zeros(len(offsets), np.int64)
    for event in range(len(windows)):
        for pulse in range(offsets[event], offsets[event + 1]):
            last, signal = latest[sensor[pulse]], not auxiliary[pulse]
            if signal and last >= starts[event] and time[pulse] - times[last] < windows[event]:
                charges[last] += charge[pulse]
                continue
            source[out], times[out], charges[out] = pulse, time[pulse], charge[pulse]
            latest[sensor[pulse]] = out if signal else -1
            out += 1
            if signal and charge[pulse] > 0.6 and luck[pulse, 0] < chances[event]:
                source[out], times[out] = pulse, time[pulse] + np.rint(4 + 12 * luck[pulse, 1])
                charges[out] = charge[pulse] * (0.2 + 0.4 * luck[pulse, 2])
                charges[out - 1] -= charges[out]
                out += 1
        starts[event + 1] = out
    return starts, source[:out], times[:out], charges[:out]
