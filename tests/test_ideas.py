"""The examples of docs/ideas.md run as they stand, and each kind of idea does what it says."""

import inspect
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, edit

import kit
from kit.directions import turn

QUICK = {"steps": 6, "step_events": 16, "validations": 2, "validation_events": 20, "quiet": True}


def train(data, out, **options):
    return kit.train("dynedge-small", data, out=out, **QUICK | TINY | options)


def seen_in_one_pass(data, out, **options):
    """The batches that reach the loss in one step over the first file."""
    batches = []

    def loss(model, batch):
        batches.append(batch.to("cpu"))
        return model(batch).norm(dim=1)

    options = {"event_weight": lambda events: np.ones(len(events)), "step_events": 500} | options
    train(data, out, batches=[1], steps=1, loss=loss, **options)
    return batches


def test_the_page_runs(copy, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    edit(copy / "train_meta.parquet", lambda frame: frame.assign(energy=100.0))
    monkeypatch.setenv("KIT_DATA", str(copy))
    monkeypatch.setenv("KIT_RUNS", str(tmp_path))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ideas.md").read_text("utf-8"), re.S)
    names = {"__name__": __name__}
    exec(blocks[0], names)
    names["quick"] = {"steps": 5, "step_events": 16, "validation_events": 20, "quiet": True}
    for block in blocks[1:]:
        exec(block, names)
    written = {path.stem for path in names["runs"].glob("*.safetensors")}
    assert {"cosine", "energy", "student", "fold-1", "own"} < written and len(written) == 13
    assert next((names["runs"] / "board").iterdir()).read_bytes().count(b"score") == 5
    assert kit.load(names["dusty"]).inputs.columns[-1] == "in_dust"
    before, after = kit.load(kit.shipped_weights() / "lstm.safetensors"), names["tuned"].model
    torch.testing.assert_close(after.layers.state_dict(), before.layers.state_dict())
    assert not torch.equal(after.head.out.weight, before.head.out.weight)


def test_a_built_model_trains_as_its_recipe_does(data, tmp_path):
    built = kit.train(kit.build("dynedge-small", **TINY), data, out=tmp_path / "a", **QUICK)
    named = train(data, tmp_path / "b")
    torch.testing.assert_close(built.model.state_dict(), named.model.state_dict(), atol=0, rtol=0)
    altered = kit.build("dynedge-small", **TINY)
    altered.head.out = torch.nn.Linear(16, 4)
    with pytest.raises(kit.KitError, match="changed after it was built"):
        kit.train(altered, data, out=tmp_path / "c", **QUICK)


def test_a_run_of_functions_resumes_exactly(data, tmp_path):
    def stop(record):
        raise KeyboardInterrupt

    options = {
        "loss": lambda model, batch: torch.dropout(model(batch) - batch.direction, 0.2, True).norm(
            dim=1
        ),
        "optimizer": lambda model: torch.optim.NAdam(model.parameters(), lr=0.01),
        "schedule": lambda done: 1 - done / 2,
        "augment": lambda e, rng: replace(e, time=e.time + rng.normal(0, 9, len(e.time))),
        "event_weight": lambda events: events.counts.clip(max=200) / 80,
        "teacher": "linefit",
    }
    whole = train(data, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "cut", callback=stop, **options)
    with pytest.raises(kit.KitError, match="schedule was"):
        train(
            data, tmp_path / "cut", resume=True, **options | {"schedule": lambda done: 1 - done / 3}
        )
    cut = train(data, tmp_path / "cut", resume=True, **options)
    torch.testing.assert_close(cut.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert cut.history.learning_rate.tolist() == pytest.approx([0.01 * 10 / 12, 0.01 * 7 / 12])


def test_weights_say_how_often_events_come_and_their_columns_come_with_them(copy, tmp_path):
    edit(copy / "train_meta.parquet", lambda frame: frame.assign(number=frame.event_id, note="x"))
    batches = seen_in_one_pass(
        copy, tmp_path / "m", event_weight=lambda events: events.meta["number"] % 3, step_events=499
    )
    numbers = torch.cat([batch.meta["number"] for batch in batches])
    np.testing.assert_array_equal(np.bincount(numbers, minlength=500), np.arange(500) % 3)
    truth = kit.open_data(copy).batch("train", 1).truth
    np.testing.assert_array_equal(torch.cat([batch.direction for batch in batches]), truth[numbers])


def test_rotating_turns_the_labels_with_the_detector(copy, events, tmp_path):
    edit(copy / "train_meta.parquet", lambda frame: frame.assign(number=frame.event_id))
    xyz, turns = events.geometry.xyz, set()
    for batch in seen_in_one_pass(copy, tmp_path / "m", augment="rotate"):
        truth = events.truth[batch.meta["number"].numpy()]
        (sixths,) = [
            n for n in range(6) if np.allclose(turn(truth, 60 * n), batch.direction, atol=1e-5)
        ]
        expected = turn(xyz - xyz.mean(0), 60 * sixths) + xyz.mean(0)
        found = 500 * batch.features[batch.mask][:, :3]
        np.testing.assert_allclose(found, expected[batch.sensor[batch.mask]], atol=0.01)
        turns.add(sixths)
    assert len(turns) > 2


def test_a_student_learns_its_teachers_answers_and_inherits_its_history(
    members, copy, events, tmp_path
):
    edit(copy / "train_meta.parquet", lambda frame: frame.assign(number=frame.event_id))
    answers = kit.predict(members[0], events, 4)
    answers /= np.linalg.norm(answers, axis=1, keepdims=True).clip(min=1)
    for batch in seen_in_one_pass(copy, tmp_path / "m", teacher=members[0]):
        np.testing.assert_allclose(
            batch.direction, answers[batch.meta["number"].numpy()], atol=1e-3
        )
    assert "was trained on these" in kit.evaluate(copy, tmp_path / "m", [2]).notes[0]


def test_the_line_fit_teaches_unit_vectors(data, tmp_path):
    batch = seen_in_one_pass(data, tmp_path / "m", teacher="linefit")[0]
    np.testing.assert_allclose(batch.direction.norm(dim=1), 1, atol=1e-5)


@pytest.mark.parametrize("selection", ["uniform", "first-light"])
def test_registered_features_stay_with_their_pulses(events, selection):
    kit.register_features("ids", ["id", "minus"], "published")(
        lambda e: np.stack([e.sensor, -e.sensor], 1)
    )
    batch = kit.make_batch(events, kit.Inputs(16, 16, selection, "ids"), [9, 2, 400])
    assert torch.equal(batch.features[..., 6], batch.sensor.float())
    kit.register_features("short", ["id"])(lambda events: events.counts)
    with pytest.raises(kit.KitError, match="a row for each of"):
        kit.make_batch(events, kit.Inputs(features="short"))


def test_a_module_of_features_is_bundled(tmp_path):
    code = (
        "import kit\nkit.register_features('ones', ['one'])(lambda events: events.charge * 0 + 1)"
    )
    (tmp_path / "mine.py").write_text(code)
    kit.import_code(tmp_path / "mine.py")
    path = kit.save(kit.build("lstm-small", features="ones"), tmp_path / "m.safetensors")
    assert (kit.bundle(tmp_path / "b", "someone", path).folder / "dataset/mine.py").exists()


def test_every_public_name_has_a_docstring_and_a_short_repr(data, events, members, ensemble):
    for package in (kit, kit.rna):
        for name in set(package.__all__) - {"RECIPES"}:
            text = inspect.getdoc(getattr(package, name))
            assert text and not text.startswith(f"{name}("), name
    model = kit.load(members[0])
    batch = kit.make_batch(events, model.inputs)
    for thing in (
        data, events, events.geometry, model, model.inputs, batch, kit.batches(data, model.inputs),
        kit.split(data), kit.load_ensemble(ensemble), kit.RECIPES["lstm"],
    ):  # fmt: skip
        assert len(repr(thing)) < 160 and " at 0x" not in repr(thing), thing


def test_a_type_checker_sees_every_public_name(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import kit", *(f"reveal_type(kit.{name})" for name in kit.__all__), "kit.predcit"]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert found.count("Revealed type") == len(kit.__all__) and 'type is "Any"' not in found
    assert found.count("error:") == 1 and '"predcit"' in found
