"""Scores are held out by the events' identity, and a result is never worse than it had to be."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, edit

import kit
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates

QUICK = {"steps": 2, "step_events": 16, "validations": 1, "quiet": True, **TINY}


def train(data, out, **options):
    return kit.train("dynedge-small", data, out=out, **QUICK | options)


def other_data(folder, events, **options):
    kit.simulate(folder, events, 0, seed=8, **options)
    (folder / "simulation.json").unlink()
    return folder


def test_training_events_are_recognised_under_other_numbers(real, tmp_path):
    run = train(real, tmp_path / "m")
    assert not kit.evaluate(real, run).notes
    edit(real / "train/batch_1.parquet", lambda f: f.set_axis(f.index + 10**6))
    (real / "train/batch_1.parquet").rename(real / "train/batch_9.parquet")
    edit(
        real / "train_meta.parquet",
        lambda f: pd.concat([f, f[20:40].assign(batch_id=9, event_id=f.event_id + 10**6)]),
    )
    assert "was trained on these events" in kit.evaluate(real, run, [9]).notes[0]
    assert kit.evaluate(real, run).selection.batches == (4,)


def test_an_unrelated_folder_is_scored_whole_and_in_peace(real, tmp_path):
    blend = kit.blend([train(real, tmp_path / "m")], real, out=tmp_path / "b", caps=[64], draws=1)
    result = kit.evaluate(
        other_data(tmp_path / "o", 200, file_events=200), blend.folder, radius=True
    )
    assert len(result.events) == 200 and "OTHER DATA" in result.notes[0]
    assert "WARNING" not in str(result)


def test_a_run_does_not_resume_on_other_data(real, tmp_path):
    train(real, tmp_path / "m", minutes=1e-9)
    others = [other_data(tmp_path / "events", 400, file_events=100)]
    others += [shutil.copytree(real, tmp_path / name) for name in ("pulses", "geometry", "charges")]
    edit(others[3] / "train/batch_1.parquet", lambda f: f.assign(charge=2 * f.charge))
    edit(others[1] / "train/batch_1.parquet", lambda f: f[f.charge > 0.5])
    path = others[2] / "sensor_geometry.csv"
    pd.read_csv(path).eval("z = z * 1.01").to_csv(path)
    for folder in others:
        with pytest.raises(kit.KitError, match="content was"):
            train(folder, tmp_path / "m", resume=True)
    assert train(real.rename(tmp_path / "moved"), tmp_path / "m", resume=True).finished


@pytest.mark.parametrize(
    ("named", "trained", "validated"),
    [
        ({"batches": [1, 2, 4]}, (1, 2, 4), [3]),
        ({"batches": "2-3"}, (2, 3), [4]),
        ({"batches": "3-4"}, (3, 4), [2]),
        ({"validate_on": [1]}, (2,), [1]),
        ({"batches": [2, 3, 4], "validate_on": [1]}, (2, 3, 4), [1]),
    ],
)
def test_exactly_the_named_batches_are_used(data, tmp_path, named, trained, validated):
    run = train(data, tmp_path / "m", **named)
    assert run.model.trained_on[0].batches == trained
    assert run.model.card["validation"]["batches"] == validated
    assert not set(kit.evaluate(data, run).selection.batches) & set(trained)


def test_events_that_a_file_lacks_are_left_out_and_counted(copy, data, members, tmp_path):
    for batch in (3, 4):
        edit(copy / f"train/batch_{batch}.parquet", lambda f: f[f.index % 10 == 0])
    result, whole = kit.evaluate(copy, "linefit"), kit.evaluate(data, "linefit").events
    assert result.score == pytest.approx(whole.error[whole.index % 10 == 0].mean())
    assert "no pulses for 450" in result.notes[0]
    assert train(copy, tmp_path / "m").model.card["validation"]["events"] == 50
    assert len(kit.Lab(members[0], copy).truth["fit"]) == 50


def test_a_model_from_a_loop_of_ones_own_has_an_unknown_history(members, data, tmp_path):
    model = kit.load(members[0])
    assert not kit.evaluate(data, kit.save(model, tmp_path / "same")).notes
    with torch.no_grad():
        model.head.out.bias += 0.01
    path = kit.save(model, tmp_path / "changed")
    assert (
        "unknown" in kit.evaluate(data, path).notes[0]
        and "unknown" in kit.Lab(path, data).warnings[0]
    )
    assert "was trained on these" in kit.evaluate(data, path, [1]).notes[0]
    assert "unknown" in kit.evaluate(data, train(data, tmp_path / "m", init=path)).notes[0]


def test_a_blend_that_loses_to_its_best_member_is_not_written(data, tmp_path, capsys):
    fit = data.batch("train", 3)
    labels = dict(zip(fit.event_id, fit.truth, strict=True))

    @kit.register_features("by-heart", ["label_x", "label_y", "label_z"])
    def by_heart(events):
        known = [labels.get(event, [1, 0, 0]) for event in events.event_id]
        return np.repeat(known, events.counts, axis=0)

    @kit.register("knows-the-fitting-batch")
    class Knows(kit.Model):
        def __init__(self, inputs):
            super().__init__(inputs)

        def forward(self, batch):
            return batch.features[:, 0, -3:]

    leaky = kit.save(kit.build("knows-the-fitting-batch", features="by-heart"), tmp_path / "leaky")
    sound = kit.shipped_weights() / "lstm.safetensors"
    for keep in (1, 2):
        kit.blend([leaky, sound], data, out=tmp_path / "b", caps=[64], keep=keep)
        assert [m.name for m in kit.load_ensemble(tmp_path / "b").members] == ["lstm @ 64"]
    assert "loses to its best member" in capsys.readouterr().out


@pytest.mark.parametrize("events", [3, 500])
def test_weights_are_not_fitted_to_noise(data, tmp_path, events):
    files = [train(data, tmp_path / str(seed), seed=seed, steps=1).path for seed in range(3)]
    for method in ("powell", "least-squares"):
        weights = kit.Lab(files, data, caps=[64], events=events).ensemble(method).weights[-1]
        assert np.abs(weights).sum() <= 2 and (events > 3 or np.ptp(weights) == 0)


def test_a_model_that_learnt_nothing_is_called_so(data, tmp_path):
    run = train(data, tmp_path / "m.safetensors")
    fit = data.batch("train", 3)[: run.model.card["validation"]["events"]]
    assert f"The line fit has {kit.score(kit.line_fit(fit), fit.truth):.4f}" in str(run)
    blend = kit.blend(run, data, out=tmp_path / "b")
    for result in (run, blend, kit.bundle(tmp_path / "bundle", "someone", run)):
        assert "no better than the line fit" in str(result)
    good = kit.save_ensemble(
        average(load_candidates(kit.shipped_weights() / "dynedge.safetensors", [64])),
        tmp_path / "g",
    )
    assert "no better" not in str(kit.blend(good, data, out=tmp_path / "c", caps=[64], draws=1))


def test_validation_takes_a_small_share_of_a_run(data, tmp_path):
    run = kit.train("dynedge-small", data, out=tmp_path / "m", steps=40, quiet=True, **TINY)
    validated = len(run.history) * run.model.card["validation"]["events"]
    assert 0.1 < validated / run.history.events.max() < 0.25


def test_a_slow_start_takes_none_of_a_runs_minutes(data, tmp_path, monkeypatch):
    now = [0.0]

    def augment(events, rng):  # the first batch waits an hour, as if for a compiler
        now[0] = max(now[0], 3600)
        return events

    def loss(model, batch):
        now[0] += 1
        return model(batch).norm(dim=1)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    run = train(
        data, tmp_path / "m", steps=None, minutes=0.4, augment=augment, loss=loss, step_events=1
    )
    assert run.model.card["step"] == 24


def test_the_labs_cache_knows_the_code_and_survives_damage(
    members, data, tmp_path, monkeypatch, capsys
):
    def predicts():
        kit.Lab(members[0], data, caps=[16], draws=1, events=20)
        return "Predicting" in capsys.readouterr().err

    monkeypatch.setenv("KIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("kit.inference.blend.PACKAGE", tmp_path)
    (tmp_path / "features.py").write_text("one")
    assert predicts() and not predicts()
    (tmp_path / "features.py").write_text("two")
    assert predicts() and not predicts()
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(b"")
    assert predicts() and not predicts()
