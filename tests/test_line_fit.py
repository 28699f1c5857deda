from dataclasses import replace

import numpy as np
import pytest

import kit
from kit.data.geometry import Geometry
from kit.directions import turn


def slope(pulses, weights=None):
    return kit.unit(-np.cov(pulses[["x", "y", "z", "time"]].T, aweights=weights)[:3, 3])


def test_both_fits_equal_their_definitions(events):
    plain, selected = kit.line_fit(events, neighbours=False), kit.line_fit(events)
    compared = 0
    for i in np.flatnonzero(events.counts < 500)[:100]:
        pulses = events[i].to_frame()
        np.testing.assert_allclose(plain[i], slope(pulses[~pulses.auxiliary]), atol=1e-4)
        sensor, time = pulses.sensor_id.to_numpy().astype(int), pulses.time.to_numpy()
        core, apart = sensor[:, None] >= 4680, abs(sensor[:, None] - sensor)
        near = (
            (sensor[:, None] // 60 == sensor // 60) & (apart > 0) & (apart <= np.where(core, 1, 3))
        )
        kept = pulses[(near & (abs(time[:, None] - time) <= np.where(core, 180, 350))).any(axis=1)]
        if kept.sensor_id.nunique() > 1:
            expected = kit.unit(0.58 * slope(kept, kept.charge) + 0.42 * slope(kept))
            np.testing.assert_allclose(selected[i], expected, atol=1e-4)
            compared += 1
    assert compared > 80


def test_it_turns_with_the_detector_and_ignores_a_time_shift(events):
    moved = replace(
        events, geometry=Geometry(turn(events.geometry.xyz, 40)), time=events.time + 5000
    )
    assert kit.angular_error(kit.line_fit(moved), turn(kit.line_fit(events), 40)).max() < 1e-3


def test_odd_events_get_unit_vectors(odd_events):
    vectors = kit.line_fit(odd_events)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(vectors[4], [0, 0, 1], atol=1e-6)  # down a string: from above


def test_the_plain_fit_has_its_known_score_on_icecube_events(reference):
    events = kit.open_data(reference / "deepcore-simulation").batch("train", 1)
    assert kit.score(kit.line_fit(events, False), events.truth) == pytest.approx(1.163, abs=5e-4)


def test_angles_and_vectors_round_trip():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 1000), rng.uniform(0.001, np.pi - 0.001, 1000)
    np.testing.assert_allclose(kit.to_angles(3 * kit.to_vectors(*angles)), angles, atol=1e-9)
    assert np.isfinite(
        kit.to_angles([[0, 0, 1.0000001], [0, 0, 0], [np.nan, 0, 1], [np.inf, 0, 0]])
    ).all()
