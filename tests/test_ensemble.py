import json
import shutil

import numpy as np
import pytest
from scipy.optimize import minimize

import kit
from kit.ensemble.ensemble import Ensemble
from kit.ensemble.sky import calibrate
from kit.ensemble.stacker import Vote, angular_metric, fit_lengths, fit_stack
from kit.ensemble.weights import eliminate, powell
from kit.inference.blend import METHODS
from kit.inference.evaluate import overlap_ratio, with_time_noise
from kit.inference.predict import Predictor


def noisy(sizes, events=4000, seed=0):
    rng = np.random.default_rng(seed)
    truth = kit.unit(rng.normal(size=(events, 3)))
    return np.float32([truth + size * rng.normal(size=truth.shape) for size in sizes]), truth


def test_powell_reaches_scipys_score():
    vectors, truth = noisy([0.3, 0.5, 0.6, 1.0])
    plain = minimize(
        lambda w: kit.score(np.tensordot(w, vectors, 1), truth), np.ones(4), method="Powell"
    )
    ours = powell(vectors.transpose(0, 2, 1), angular_metric(truth))
    assert ours.score == pytest.approx(plain.fun, abs=1e-4) and ours.weights.sum() == pytest.approx(
        1
    )


def test_weight_fitting_takes_any_arrays_and_metric():
    a, b = np.random.default_rng(0).random((2, 500))
    fit = powell(np.stack([a, b]), lambda blend: abs(blend - (0.7 * a + 0.3 * b)).mean())
    np.testing.assert_allclose(fit.weights, [0.7, 0.3], atol=2e-3)


def test_elimination_drops_a_copy_before_a_weaker_but_different_member():
    vectors, truth = noisy([0.3, 0.6])
    predictions = vectors[[0, 0, 1]].transpose(0, 2, 1)
    stages = eliminate(predictions, angular_metric(truth))
    assert 2 in stages[1].members and stages[2].members != [2]
    thrifty = eliminate(predictions[1:], angular_metric(truth), np.array([100.0, 1]), budget=50)
    assert thrifty[-1].members == [1]


def test_mixing_is_unnormalised_and_degrades_to_refitted_weights():
    ensemble = Ensemble([None] * 3, [[1], [0.6, 0.4], [0.5, 0.3, 0.2]])
    vectors = np.tile(np.float32([[2, 0, 0], [0, 1, 0], [0, 0, 1]])[:, None], (1, 5, 1))
    vectors[2, 1] = vectors[1:, 2] = vectors[0, 3] = vectors[:, 4] = np.nan
    expected = [[1, 0.3, 0.2], [1.2, 0.4, 0], [2, 0, 0], [0, 0.6, 0.4], [0, 0, 0]]
    np.testing.assert_allclose(ensemble.mix(vectors), expected, atol=1e-6)
    ensemble.combiner = Vote(1.0)  # the others are 90 degrees from the first
    np.testing.assert_allclose(ensemble.mix(vectors), [[1, 0, 0], *expected[1:]], atol=1e-6)


def test_the_stacker_learns_what_weights_cannot():
    vectors, truth = noisy([0.1, 0.1])
    vectors[:, :, 0] *= -1
    weights = np.array([0.5, 0.5])
    assert kit.score(fit_stack(vectors, weights, truth)(vectors, weights), truth) < 0.2


def with_kappa(seed):
    rng = np.random.default_rng(seed)
    truth, kappa = kit.unit(rng.normal(size=(20_000, 3))), np.exp(rng.uniform(-1, 6, (20_000, 1)))
    return kappa * kit.unit(truth + rng.normal(size=truth.shape) / np.sqrt(kappa)), truth


def test_calibrations_hold_on_fresh_events():
    calibration, lengths = calibrate(*with_kappa(0)), fit_lengths(*with_kappa(0))
    vectors, truth = with_kappa(1)
    errors, scaled = (
        kit.angular_error(vectors, truth),
        np.linalg.norm(lengths.rescale(vectors), axis=1),
    )
    radius = calibration.at(vectors).with_background().radii(vectors, 0.68)[:, 0]
    for half in (scaled < np.median(scaled), scaled >= np.median(scaled)):
        assert 0.65 < (errors <= radius)[half].mean() < 0.71
        assert scaled[half].mean() == pytest.approx(np.cos(errors[half]).mean(), abs=0.02)


@pytest.fixture(scope="module")
def lab(members, data):
    return kit.Lab(members, data)


def test_the_lab_holds_out_and_tabulates(lab):
    assert [part.batches for part in lab.parts.values()] == [(3,), (4,)] and not lab.warnings
    assert "SIMULATED" in str(lab) and lab.table().shape == (4, 6)
    assert np.allclose(np.diag(lab.correlations()), 1) and lab.elimination().index.tolist() == [
        4,
        3,
        2,
        1,
    ]
    methods = lab.methods()
    assert set(METHODS) < set(methods.index) and (methods.loc["powell"][1:] == 0).all()
    assert len(lab.ensemble(seconds_per_million=lab.seconds.min()).members) == 1


def test_candidates_are_predicted_once(lab, members, data, monkeypatch):
    monkeypatch.setattr(Predictor, "answer", None)
    np.testing.assert_array_equal(kit.Lab(members, data).vectors["fit"], lab.vectors["fit"])


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_ensemble_scores_as_it_did_in_the_lab(lab, data, method, tmp_path):
    ensemble = lab.ensemble(method, keep=3)
    folder = kit.save_ensemble(ensemble, tmp_path / "e")
    expected = kit.score(lab.mixed(ensemble), lab.truth["report"])
    assert kit.evaluate(data, folder).score == pytest.approx(expected, abs=1e-4)
    assert kit.submit(data, folder, tmp_path / "s.csv").line_fit_rows == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda r: r["members"][0].update(file="gone.safetensors"), "gone.safetensors is missing"),
        (lambda r: r["members"][0].update(file="../x.safetensors"), "own folder"),
        (lambda r: r["members"][0].update(pulses=9999), "takes 1 to 128"),
        (lambda r: r["members"].pop(), "weights must hold"),
        (lambda r: r.update(weights=[[1], [float("nan"), 1]]), "finite"),
        (lambda r: r.update(format=2), "upgrade"),
        (lambda r: r.pop("weights"), "lacks the entry"),
    ],
)
def test_a_broken_ensemble_is_refused(ensemble, tmp_path, change, cause):
    path = shutil.copytree(ensemble, tmp_path / "e") / "ensemble.json"
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record), encoding="utf-8-sig")
    with pytest.raises(kit.KitError, match=f"ensemble.json.*{cause}"):
        kit.load_ensemble(path.parent)


def test_evaluation_says_when_events_were_learnt_from(ensemble, data):
    assert not kit.evaluate(data, ensemble).notes and "SIMULATED" in str(
        kit.evaluate(data, "linefit")
    )
    assert "lstm-small.safetensors was trained on these events" in str(
        kit.evaluate(data, ensemble, "1-2")
    )
    assert "The blend was trained" in str(kit.evaluate(data, ensemble, [3]))


def test_evaluation_details(members, data, tmp_path):
    result = kit.evaluate(data, members[0], time_noise=5, per_event=tmp_path / "events.csv")
    assert (
        (tmp_path / "events.csv")
        .read_text()
        .splitlines()[0]
        .endswith("error,confidence,pulses,radius,radius_68,radius_90,background")
    )
    assert "calibrated on batch 3" in result.notes[0]
    assert 0 < abs(result.table["mean"]["ensemble, 5 ns of noise"] - result.score) < 0.05
    for what in ("zenith", "pulses", "confidence"):
        groups = result.by(what)
        assert np.average(groups["mean"], weights=groups["size"]) == pytest.approx(result.score)


def test_overlap_ratio_and_time_noise(events):
    even = np.linspace(0, np.pi, 10_000)
    assert overlap_ratio(even / 2, even, "zenith") == pytest.approx(0.5, abs=0.01)
    before, after = events.to_frame(), with_time_noise(events, 5).to_frame()
    assert after.groupby("event_id").time.is_monotonic_increasing.all()
    assert (
        after.groupby("event_id").sensor_id.sum().equals(before.groupby("event_id").sensor_id.sum())
    )
