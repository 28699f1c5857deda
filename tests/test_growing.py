import numpy as np
import pytest
import torch

import kit

QUICK = {"steps": 4, "step_events": 16, "validation_events": 20, "validations": 1}


@pytest.mark.parametrize(
    "change", [{"layers": 3}, {"post_hidden": 64}, {"hidden": 40, "head_widths": [48]}]
)
def test_adding_a_layer_or_widening_changes_no_prediction(members, events, change):
    parent = kit.load(members[0])
    child, growth = kit.grow(parent, **change)
    before, after = (
        kit.predict(model, events[:100], precision="float32") for model in (parent, child)
    )
    np.testing.assert_allclose(after, before, atol=1e-5)
    assert growth.loaded == sum(p.numel() for p in parent.parameters()) and growth.fresh


def test_while_frozen_only_the_new_part_learns(members, data, tmp_path):
    change = {"layers": 3, "post_hidden": 32}
    start, growth = kit.grow(kit.load(members[0]), **change)
    options = {"init": members[0], "optimizer": "muon", **QUICK, **change}
    frozen = kit.train("finetune", data, out=tmp_path / "a", frozen=1.0, **options).model
    for name, before in start.state_dict().items():
        moved = frozen.state_dict()[name] != before
        fresh = growth.fresh.get(name, torch.zeros_like(moved))
        assert not (moved & ~fresh).any() and moved.any() == fresh.any(), name
    thawed = kit.train("finetune", data, out=tmp_path / "b", **options).model
    assert not torch.equal(thawed.layers[0].first.weight, start.layers[0].first.weight)


def test_the_four_steps_run_in_sequence_and_report(members, data, tmp_path, capsys):
    path = members[0]
    steps = [
        {"layers": 3},
        {"neighbours": 8},
        {"post_hidden": 64},
        {"head": "sky-bins", "loss": "cross-entropy"},
    ]
    for number, change in enumerate([*steps, {"loss": "angle+cross-entropy", "pulses": 256}]):
        path = kit.train(
            "finetune", data, out=tmp_path / str(number), init=path, **QUICK, **change
        ).path
    model, printed = kit.load(path), capsys.readouterr().out
    assert (len(model.layers), model.neighbours, model.head.size, model.inputs.pulses) == (
        3,
        8,
        576,
        256,
    )
    assert all(
        text in printed
        for text in ["new: layers.2", "neighbours 4 -> 8", "widened: post.0", "new: head.out"]
    )


def test_a_start_that_does_not_fit_is_refused(members, data, tmp_path):
    with pytest.raises(kit.KitError, match="cannot start from"):
        kit.train("lstm", data, out=tmp_path / "m", init=members[0])
    with pytest.raises(kit.KitError, match="does not fit"):
        kit.grow(kit.load(members[0]), width=64)
