import json
import shutil

import numpy as np
import pytest
import torch
from conftest import TINY, run_kit, shrunk

import kit
from kit.models.dynedge import DynEdge
from kit.training import trainer
from kit.training.optimizers import Muon
from kit.training.trainer import Trainer

QUICK = {"step_events": 32, "validation_events": 50, "validations": 3, "quiet": True}


def train(data, out, recipe="dynedge-small", **options):
    return kit.train(recipe, data, out=out, **TINY | QUICK | options)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), atol=0, rtol=0)


def assert_same_but_for_rounding(a, b):
    """By predictions: Adam turns rounding noise into steps on weights that have no effect."""
    events = kit.simulate_events(50)
    vectors = (kit.predict(run.model, events, precision="float32") for run in (a, b))
    np.testing.assert_allclose(*vectors, atol=2e-5)
    np.testing.assert_allclose(a.history.loss, b.history.loss, atol=1e-5)


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    return kit.simulate(tmp_path_factory.mktemp("five"), 0, 5)


@pytest.mark.parametrize("recipe", kit.RECIPES)
def test_every_recipe_trains_saves_loads_and_submits(recipe, data, five, tmp_path, monkeypatch):
    monkeypatch.setattr("kit.inference.submit.seconds_per_million", lambda *_, **__: None)
    few = QUICK | {"step_events": 4, "validation_events": 4, "weight_decay": 0}
    run = kit.train(recipe, data, out=tmp_path / "m.safetensors", steps=2, **few, **shrunk(recipe))
    untrained = kit.build(recipe, **shrunk(recipe))
    assert not torch.equal(run.model.head.out.weight, untrained.head.out.weight)
    report = kit.submit(five, run.path, tmp_path / "s.csv")
    assert report.members[0].answered == 5 and report.line_fit_rows == 0


def test_training_learns(data, tmp_path):
    options = {"steps": 60, "quiet": True, "validations": 2, "validation_events": 500}
    run = kit.train("sensor-transformer-small", data, out=tmp_path / "m", **options)
    assert run.score < 1.35 and run.score == run.history.score.min() and run.simulated
    fit = data.batch("train", 3)
    assert kit.score(kit.predict(run.model, fit), fit.truth) == pytest.approx(run.score, abs=1e-6)


def test_every_event_weighs_the_same_whatever_its_batch(data, tmp_path):
    """One step over a whole file descends by the mean loss, however the file is cut."""
    options = {"batches": [1], "steps": 1, "step_events": 500, "clip": 1e9, "tokens": 1000}
    run = train(
        data, tmp_path / "m", **options, schedule=lambda done: 1,
        loss=lambda model, batch: model.head.out.bias[0] * batch.lengths,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1),
        event_weight=lambda events: np.ones(len(events)),
    )  # fmt: skip
    moved = kit.build("dynedge-small", **TINY).head.out.bias[0] - run.model.head.out.bias[0]
    assert moved.item() == pytest.approx(data.batch("train", 1).counts.clip(max=64).mean())


def kill_after(monkeypatch, steps):
    original = Trainer.step

    def step(self, *rest):
        if self.progress.step == steps:
            raise KeyboardInterrupt
        return original(self, *rest)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "CHECKPOINT_PATIENCE", 0)


@pytest.mark.parametrize("growing", [False, True])
def test_a_killed_run_resumes_exactly_from_a_read_only_folder(
    data, members, tmp_path, monkeypatch, growing
):
    options = {"steps": 30, "schedule": "plateau"} | (
        {"init": members[0], "layers": 3} if growing else {}
    )
    unbroken = train(data, tmp_path / "whole.safetensors", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_after(patch, 7 if growing else 23)
        train(data, tmp_path / "cut.safetensors", **options)
    with pytest.raises(kit.KitError, match="--resume"):
        train(data, tmp_path / "cut.safetensors", **options)

    attached = shutil.copytree(tmp_path / "cut.run", tmp_path / "input")
    attached.chmod(0o555)
    before = {path: path.read_bytes() for path in attached.iterdir()}
    with pytest.raises(kit.KitError, match="learning_rate was"):
        train(data, tmp_path / "new.safetensors", resume=attached, learning_rate=1e-5, **options)
    resumed = train(data, tmp_path / "new.safetensors", resume=attached, **options)
    assert_same_weights(resumed, unbroken)
    assert resumed.history.drop(columns="minutes").equals(unbroken.history.drop(columns="minutes"))
    assert {path: path.read_bytes() for path in attached.iterdir()} == before


def test_minutes_bound_a_run_and_alone_set_the_schedule(data, tmp_path):
    cut = train(data, tmp_path / "a", steps=12, minutes=1e-6)
    assert not cut.finished and cut.model.card["step"] == 1 and "--resume" in str(cut)
    assert_same_weights(
        train(data, tmp_path / "a", steps=12, resume=True), train(data, tmp_path / "b", steps=12)
    )
    assert train(data, tmp_path / "c", minutes=0.005).finished


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    calls, forward = iter(range(10**6)), DynEdge.forward
    with monkeypatch.context() as patch, pytest.raises(kit.KitError, match="no longer finite"):
        patch.setattr(
            DynEdge, "forward", lambda m, b: forward(m, b) * (np.nan if next(calls) > 80 else 1)
        )
        train(data, tmp_path / "m.safetensors", steps=40, validations=20, validation_events=5)
    assert all(
        p.isfinite().all() for p in kit.load(tmp_path / "m.run/best.safetensors").parameters()
    )
    assert train(
        data, tmp_path / "m.safetensors", steps=40, validations=20, validation_events=5, resume=True
    ).finished


SMOOTH = {
    "steps": 6,
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "precision": "float32",
    "layers": 1,
}


def test_running_out_of_memory_changes_nothing(data, tmp_path, monkeypatch):
    roomy, forward = train(data, tmp_path / "a", **SMOOTH), DynEdge.forward

    def hungry(model, batch):
        if model.training and len(batch) > 4:
            raise torch.OutOfMemoryError
        return forward(model, batch)

    monkeypatch.setattr(DynEdge, "forward", hungry)
    assert_same_but_for_rounding(train(data, tmp_path / "b", **SMOOTH), roomy)


def test_a_gpus_memory_bounds_the_batch(data, tmp_path, monkeypatch):
    def largest_batch(megabytes, **sizes):
        seen = []

        def loss(model, batch):
            seen.append(batch.features.shape[:2].numel())
            return model(batch).norm(dim=1)

        monkeypatch.setattr("kit.environment.device_memory", lambda device: megabytes << 20)
        train(data, tmp_path / str(megabytes), steps=3, loss=loss, precision="float32", **sizes)
        return max(seen)

    narrow, wide = largest_batch(16), largest_batch(16, width=128, hidden=128)
    assert 2 * wide < narrow < 8_000 < largest_batch(15_000) <= 32_768


def test_float16_trains_with_loss_scaling(data, tmp_path):
    run = train(data, tmp_path / "m", steps=8, precision="float16", step_events=8, weight_decay=0)
    assert not torch.equal(
        run.model.head.out.weight, kit.build("dynedge-small", **TINY).head.out.weight
    )


def test_two_ranks_match_one_process_and_stop_together(data, tmp_path, capsys):
    options = SMOOTH | {"tokens": 100, "device": "cpu"}  # many batches of one event: uneven shards
    options |= {"loss": lambda model, batch: (model(batch) - batch.direction).norm(dim=1)}
    cut = train(data, tmp_path / "two", processes=2, minutes=1e-6, **options)
    assert cut.model.card["step"] == 1
    rows = []
    both = train(data, tmp_path / "two", processes=2, resume=True, callback=rows.append, **options)
    assert_same_but_for_rounding(both, train(data, tmp_path / "one", **options))
    assert rows == both.history.to_dict("records")
    assert "leaked semaphore" not in capsys.readouterr().out


def test_bad_settings_are_named(data, tmp_path):
    for changes, cause in [
        ({"layer": 5}, "Unknown setting 'layer'"),
        ({"learning_rate": "x"}, "must be float"),
        ({"steps": 0}, "above 0"),
        ({"minutes": "5m"}, "above 0"),
        ({"neighbours": 4.0}, "must be int"),
        ({"batches": "1-4"}, "none is held out"),
        ({"batches": "1-2", "validate_on": [2]}, "cannot both"),
        ({"loss": lambda model, batch: model(batch).sum()}, "one value for each"),
        ({"event_weight": lambda events: -events.counts}, "from 0 to"),
        ({"optimizer": lambda _: torch.optim.SGD([torch.ones(1)])}, "the model that it is given"),
        ({"augment": "flip"}, "choose from: rotate"),
    ]:
        with pytest.raises(kit.KitError, match=cause):
            train(data, tmp_path / "m", **changes)
    with pytest.raises(kit.KitError, match="data folder"):
        train(data, data.path / "m")


def test_a_new_run_loses_neither_the_earlier_model_nor_its_own_start(data, tmp_path):
    earlier = train(data, tmp_path / "m", steps=2, batches=np.arange(1, 3)).path.read_bytes()
    second = train(data, tmp_path / "m", steps=3).path.read_bytes()
    train(data, tmp_path / "m", steps=4)
    assert (tmp_path / "m.run/previous.safetensors").read_bytes() == earlier
    assert (tmp_path / "m.run/previous-2.safetensors").read_bytes() == second
    with pytest.raises(kit.KitError, match="its own start"):
        train(data, tmp_path / "m", steps=2, init=tmp_path / "m")


def test_comparing_runs_shows_only_the_settings_that_differ(data, tmp_path):
    runs = [
        train(data, tmp_path / name, steps=3, layers=layers).path
        for name, layers in [("a", 1), ("b", 2)]
    ]
    table, curves = kit.compare(runs)
    assert table.layers.to_dict() == {"a": "1", "b": "2"} and "width" not in table
    assert curves.groupby("run").size().tolist() == [3, 3]


def test_the_command_line_trains_with_a_short_log(data, tmp_path):
    changes = [f"--set={name}={json.dumps(value)}" for name, value in TINY.items()]
    result = run_kit(
        "train",
        "dynedge-small",
        "--data",
        data.path,
        "--out",
        tmp_path / "m",
        "--steps",
        20,
        *changes,
    )
    assert result.returncode == 0, result.stderr
    assert "SIMULATED" in result.stdout.splitlines()[-1]
    assert len((result.stdout + result.stderr).splitlines()) < 16


def test_muon_treats_each_matrix_as_if_it_were_alone():
    def trained(shapes):
        matrices = [torch.nn.Parameter(torch.ones(shape)) for shape in shapes]
        optimizer = Muon(matrices, lr=0.1, weight_decay=0.1)
        for step in range(3):
            for matrix in matrices:
                rng = np.random.default_rng([step, *matrix.shape])
                matrix.grad = matrix.new_tensor(rng.normal(size=matrix.shape))
            optimizer.step()
        return matrices

    shapes = [(16, 16), (16, 48), (40, 16), (24, 32)]
    for shape, together in zip(shapes, trained(shapes), strict=True):
        torch.testing.assert_close(together, trained([shape])[0], atol=1e-4, rtol=0)
        assert 0.01 < (together - 0.99**3).std() < 0.1
