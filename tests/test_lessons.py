import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
from conftest import TINY

import kit
from kit.lessons import expect, experiment, paired, run_file

QUICK = {"steps": 2, "step_events": 8, "validation_events": 8, "quiet": True}


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_RUNS", str(tmp_path / "runs"))


def test_the_same_call_comes_back_and_any_change_is_a_new_run(data, copy, monkeypatch):
    def run(data=data, **changes):
        return experiment("dynedge-small", data, **TINY | QUICK | changes)

    first = run(share=True)
    (copy / "train/batch_4.parquet").unlink()
    others = [run(), run(steps=3), run(seed=1), run(kit.open_data(copy)), run(init=first)]
    assert len({other.path for other in [first, *others]}) == 6
    assert kit.trained_models() == [first.path]
    monkeypatch.setattr("kit.training.trainer.Trainer.step", None)
    assert run(share=True, minutes=5).model.checksum() == first.model.checksum()


def test_a_run_that_its_minutes_stopped_carries_on(data):
    cut = experiment("dynedge-small", data, minutes=1e-9, **TINY | QUICK)
    whole = experiment("dynedge-small", data, **TINY | QUICK)
    assert whole.path == cut.path and whole.finished and not cut.finished


CELL = """
import torch, kit

@kit.register("edited")
class Edited(kit.Model):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.out = torch.nn.Linear(inputs.width, 3, bias=BIAS)

    def forward(self, batch):
        return self.out(batch.features[:, 0])

def loss(model, batch):
    return SCALE * (model(batch) - batch.direction).norm(dim=1)
"""


def test_an_edited_class_or_variable_is_a_new_run(data):
    paths = set()
    for bias, scale in [(True, 1), (False, 1), (False, 2)]:
        names = {"__name__": "__main__", "BIAS": bias, "SCALE": scale}
        if scale == 1:
            exec(CELL, cell := names)
        cell["SCALE"] = scale
        run = experiment("edited", data, loss=cell["loss"], **QUICK)
        assert (run.model.out.bias is not None) == bias
        paths.add(run.path)
    assert len(paths) == 3


HELPERS = """
def size(): return {}
def loss(model, batch, power=1):
    return size() * (model(batch) - batch.direction).norm(dim=1) ** power
"""


def test_a_name_follows_the_code_that_a_setting_reaches_and_nothing_else(tmp_path):
    def names(size, blank_lines=0):
        (file := tmp_path / f"helpers{size}{blank_lines}.py").write_text(
            "\n" * blank_lines + HELPERS.format(size)
        )
        kit.import_code(file)
        module = sys.modules[f"kit_user_{file.stem}"]
        exec("def loss(*both): return helpers.loss(*both)", cell := {"helpers": module})
        losses = [module.loss, partial(module.loss, power=2), cell["loss"]]
        return {run_file("m", loss=loss) for loss in losses}

    assert names(1) == names(1, blank_lines=3) and len(names(1) | names(2)) == 6


def test_freezing_a_teacher_and_the_flag_each_make_a_new_run(members, copy, tmp_path):
    model, teacher = kit.load(members[1]), tmp_path / "teacher.safetensors"
    paths = [experiment(model, copy, **QUICK).path]
    model.layers.requires_grad_(False)
    paths.append(experiment(model, copy, **QUICK).path)
    (copy / "unrelated_labels.parquet").unlink()
    paths.append(experiment(model, copy, **QUICK).path)
    for member in members:
        shutil.copyfile(member, teacher)
        paths.append(experiment(model, copy, teacher=teacher, **QUICK).path)
    assert len(set(paths)) == 5


def test_a_paired_difference_is_seen_through_far_greater_luck(data):
    luck, noise = np.random.default_rng(0).normal(size=(2, 1000))
    errors = {"a": luck, "b": luck - 0.01 + 0.01 * noise, "c": luck + 0.01 + noise, "d": luck + 1}
    table = paired(errors, data)
    assert table.verdict.tolist() == ["control", "better", "tie", "worse"]
    assert table.columns.name == "1,000 simulated events"


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (None, "Not done yet."),
        ([1, 2, 3], "the shape is (3,), and should be (2,). A hint."),
        ([1, np.nan], "the entry [1] is nan, and should be 2"),
        (["1", "2"], "Not yet"),
        (torch.tensor([1.0, 2.0], requires_grad=True), "Correct."),
    ],
)
def test_a_check_says_what_is_wrong(found, said, capsys):
    assert expect(found, [1, 2], "A hint.") == (said == "Correct.")
    assert said in capsys.readouterr().out
