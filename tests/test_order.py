import numpy as np
import pytest

import kit
from kit.data.events import to_offsets
from kit.data.geometry import built_in_geometry

RNG = np.random.default_rng(0)
COUNTS = np.array([0, 1, 2, 7, 0, 60, 300, 5_000, 300_000, 40, 0])
TIMES = {
    "spread": lambda n: RNG.integers(6_000, 20_000, n),
    "all at once": lambda n: np.full(n, 10_000),
    "a burst and a straggler": lambda n: RNG.normal(0, 0.01, n) + 1e6 * (RNG.random(n) < 0.02),
    "backwards": lambda n: -np.arange(n),
}


@pytest.mark.parametrize("times", TIMES)
def test_pulses_are_sorted_by_time_then_sensor_then_charge(times):
    total = COUNTS.sum()
    time, sensor = TIMES[times](total).astype("f4"), RNG.integers(0, 40, total).astype("i2")
    charge = RNG.integers(1, 5, total).astype("f4")
    given = sensor, time, charge, charge > 2
    before = [column.copy() for column in given]
    ids, light = np.arange(len(COUNTS)), np.stack([time, sensor, charge], axis=1)
    events = kit.Events(ids, to_offsets(COUNTS), *given, built_in_geometry(), light=light)

    order = np.lexsort((charge, sensor, time, ids.repeat(COUNTS)))
    np.testing.assert_array_equal(events.pulses, [column[order] for column in before])
    np.testing.assert_array_equal(events.light, light[order])
    np.testing.assert_array_equal(given, before)


def test_sorted_pulses_are_not_copied(events):
    assert np.shares_memory(events[:100].time, events.time)
