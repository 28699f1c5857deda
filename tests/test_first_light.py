"""The inputs of the shipped models: one pulse per sensor, described against two fits."""

from dataclasses import replace

import numpy as np
import torch
from conftest import make_events

import kit
from kit.data.geometry import built_in_geometry
from kit.data.sensors import first_light

INPUTS = kit.Inputs(192, 192, "first-light", "fitted")
HEADING = slice(29, 32)


def test_a_sensor_keeps_its_first_light_and_its_whole_charge():
    event = make_events([
        (900, 2_000, 1, 1),  # noise, long before
        (5, 9_970, 0.1, 0),  # a stray early pulse on a bright sensor
        (5, 10_000, 30, 0),
        (6, 10_020, 1, 0),
        (5, 10_050, 20, 0),
        (9, 10_300, 2, 1),  # near in space and time
        (4000, 10_300, 1, 1),  # far away
    ])  # fmt: skip
    found = first_light(event).to_frame()[["sensor_id", "time", "charge"]]
    np.testing.assert_allclose(found, [[5, 10_000, 50.1], [6, 10_020, 1], [9, 10_300, 2]], 1e-6)


def test_a_batch_is_the_same_whether_or_not_its_events_were_reduced_first(events, odd_events):
    for some in (events[:50], odd_events):
        rows = np.arange(len(some))[::-1].copy()
        batches = [kit.make_batch(e, INPUTS, rows) for e in (some, first_light(some))]
        torch.testing.assert_close(*(batch.features for batch in batches), atol=0, rtol=0)
        assert batches[0].features.abs().max() < 10


def test_features_ignore_a_time_shift_and_the_other_events(events):
    together = kit.make_batch(events[:30], INPUTS)
    for i in range(30):
        shifted = replace(events[i], time=events[i].time + 12_345)
        alone = kit.make_batch(shifted, INPUTS).features[0]
        torch.testing.assert_close(alone, together.features[i, : len(alone)], atol=0, rtol=0)


def test_the_track_fit_follows_a_cherenkov_cone_better_than_the_line_fit():
    way, xyz = kit.unit(np.array([0.8, 0.3, -0.5])), built_in_geometry().xyz - [20, 40, 0]
    ahead = xyz @ way
    aside = np.linalg.norm(xyz - ahead[:, None] * way, axis=1)
    time = 10_000 + (ahead + 0.917 * aside) / 0.2998
    lit = [i for i in np.argsort(time) if aside[i] < 90]
    event = make_events([(i, time[i], 300, 0) for i in lit])
    fitted = kit.make_batch(event, INPUTS).features[:, 0, HEADING].numpy()
    assert kit.angular_error(fitted, -way) < kit.angular_error(kit.line_fit(event), -way) / 2
