"""One token for each lit sensor, in place of one for each pulse."""

from dataclasses import replace

import numpy as np

from kit.data.events import Events, to_offsets
from kit.data.order import tasks
from kit.environment import in_threads, inline, jit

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
# What is known of a sensor while an event is read: its signal's charge, and its token's row.
STATE = np.dtype(
    [("total", "f8"), ("so_far", "f8"), ("row", "i4"), ("seen", "i4"), ("has_signal", "?")],
    align=True,
)


def first_light(events: Events, describe: bool = False) -> Events:
    """At most one pulse per sensor: the time of its first light, with its total charge.

    A sensor's first photon has scattered least, so it says the most about direction. Most auxiliary
    pulses are noise, and those that no light could explain go. That halves a typical event.
    With `describe`, `Events.light` tells of each sensor's later pulses.
    """
    if events.one_per_sensor:
        return events
    xyz, width = events.geometry.xyz, len(LIGHT) if describe else 0
    parts = in_threads(lambda task: _tokens(task, events.pulses, xyz, width), tasks(events.offsets))
    counts, kept, charge, light = map(np.concatenate, zip(*parts, strict=True))
    return replace(
        events,
        offsets=to_offsets(counts),
        sensor=events.sensor[kept],
        time=events.time[kept],
        charge=charge,
        auxiliary=events.auxiliary[kept],
        one_per_sensor=True,
        light=light if describe else None,
    )


def _tokens(offsets: np.ndarray, pulses: tuple, xyz: np.ndarray, width: int) -> tuple:
    """Each event's number of tokens; each token's pulse, its charge, and its `LIGHT`."""
    room, counts = np.minimum(np.diff(offsets), len(xyz)).sum(), np.zeros(len(offsets) - 1, int)
    results = np.empty(room, int), np.empty(room, np.float32), np.empty((room, width), np.float32)
    scratch = np.zeros(len(xyz), STATE), np.empty(len(xyz), int), np.empty((4, ANCHORS), np.float32)
    _reduce(offsets, pulses, xyz, scratch, counts, results)
    kept, charge, light = (column[: counts.sum()] for column in results)
    return counts, kept.copy(), charge.copy(), np.log(light)


@jit
def _reduce(
    offsets: np.ndarray,
    pulses: tuple,
    xyz: np.ndarray,
    scratch: tuple,
    counts: np.ndarray,
    results: tuple,
) -> None:
    sensor, time, charge, auxiliary = pulses
    (states, firsts, anchors), (kept, kept_charge, light), out = scratch, results, 0
    for event in range(len(counts)):
        start, end, lit = offsets[event], offsets[event + 1], 0
        for pulse in range(start, end):
            state = states[sensor[pulse]]
            if not auxiliary[pulse]:
                state.total += charge[pulse]
                if not state.has_signal:
                    state.has_signal, firsts[lit], lit = True, pulse, lit + 1
        asked = lit if lit < ANCHORS else ANCHORS
        for anchor in range(asked):
            pulse = firsts[anchor * lit // asked if lit > asked else anchor]
            for axis in range(3):
                anchors[axis, anchor] = xyz[sensor[pulse], axis]
            anchors[3, anchor] = time[pulse] - time[start]

        for pulse in range(start, end):
            here, state = sensor[pulse], states[sensor[pulse]]
            if auxiliary[pulse] and state.has_signal:
                continue
            before = state.so_far
            state.so_far += charge[pulse]
            if not state.seen:
                if state.so_far < EARLY_SHARE * state.total:
                    continue
                now = time[pulse] - time[start]
                if auxiliary[pulse] and asked and not _is_near(anchors, asked, xyz, here, now):
                    continue
                state.row, kept[out] = out, pulse
                kept_charge[out] = charge[pulse] if auxiliary[pulse] else state.total
                for column in range(light.shape[1]):
                    light[out, column] = 1
                out, counts[event] = out + 1, counts[event] + 1
            row, number = state.row, state.seen
            state.seen += 1

            # A quartile is the delay by which that share of the charge is in.
            if light.shape[1] and number < RAW_PULSES:
                light[row, number] = 1 + charge[pulse]
            if light.shape[1] and number:
                delay = np.sqrt(1 + (time[pulse] - time[kept[row]]) / 10)
                if number < RAW_PULSES:
                    light[row, DELAYS + number] = delay
                for quartile in range(3):
                    if before < (quartile + 1) / 4 * kept_charge[row] <= state.so_far:
                        light[row, QUARTILES + quartile] = delay
        for pulse in range(start, end):
            state = states[sensor[pulse]]
            state.total, state.so_far, state.seen, state.has_signal = 0, 0, 0, False


@inline
def _is_near(anchors: np.ndarray, count: int, xyz: np.ndarray, here: int, now: np.float32) -> bool:
    if anchors[3, 0] - NEAR_NS < now < anchors[3, count - 1] + NEAR_NS:
        x, y, z = xyz[here, 0], xyz[here, 1], xyz[here, 2]
        for i in range(count):
            dx, dy, dz = anchors[0, i] - x, anchors[1, i] - y, anchors[2, i] - z
            if (dx * dx + dy * dy + dz * dz < NEAR_METRES**2) & (
                abs(anchors[3, i] - now) < NEAR_NS
            ):
                return True
    return False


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


@jit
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
