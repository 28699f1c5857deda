"""Converted checkpoints against the original code's outputs, for generated weights."""

import json
import zlib
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_events

import kit


@cache
def weights(reference, name):
    def draw(key, shape):
        z = np.random.RandomState(zlib.crc32(f"1:{key}".encode())).standard_normal(shape)
        return (
            z / np.sqrt(shape[-1])
            if len(shape) > 1
            else 0.05 * z
            if key.endswith("bias")
            else 1 + 0.1 * z
        )

    shapes = json.loads((reference / f"parity/{name}.shapes.json").read_text())
    return {key: torch.tensor(draw(key, shape)).float() for key, shape in shapes.items()}


def converted(state, folder, name="checkpoint.pth", **options):
    torch.save(state, folder / name)
    kit.convert(folder / name, folder / f"{name}.safetensors", **options)
    return folder / f"{name}.safetensors"


def mismatch(reference, name, path):
    events = kit.open_data(reference / "parity/events").batch("test", 661)
    table = pd.read_csv(reference / f"parity/{name}.expected.csv", index_col=0)
    events, model = events[np.isin(events.event_id, table.index)], kit.load(path)
    assert len(events) == len(table) >= 17
    found = kit.predict(model, events, precision="float32")
    if "x_vmf" in table:
        with torch.no_grad():
            both = model.head(model.summarise(kit.make_batch(events, model.inputs, cap=6_001)))
        found = np.hstack([found, both[:, 3:].numpy()])
    found, expected = found.reshape(-1, 3), table.loc[events.event_id].to_numpy().reshape(-1, 3)
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(
    ("name", "file", "options", "tolerance"),
    [
        ("dynedge", "a.pth", {}, 1e-4),
        ("iseecube", "a.pth", {}, 1e-4),
        ("icemix-tiny", "a.pth", {"relative_blocks": 1}, 2e-4),
        ("icemix-tiny-d64-rel4", "VFTV3_4RELFT_7.pth", {}, 2e-4),
        ("icemix-v22", "V22FT6_1.pth", {}, 2e-4),
        ("icemix-v23-tiny", "V23FT5_6.pth", {}, 2e-4),
        ("tito-4l-xyz", "base1-4l-splitModel2-650x2-theta10-retryFromStart3-last.pth", {}, 1e-4),
        ("tito-3l-xyzt", "base1-3l250p4n-batch1000-650x8-retryFromStart1-avg.pth", {}, 1e-4),
        ("tito-3l-bare", "a.pth", {"graph": "xyz"}, 1e-4),
    ],
)
def test_parity(reference, tmp_path, name, file, options, tolerance):
    path = converted(weights(reference, name), tmp_path, file, **options)
    print(f"{name}: {(worst := mismatch(reference, name, path)):.1e}")
    assert worst < tolerance


def test_wrapped_keys_in_todays_spelling_need_their_activation(reference, tmp_path):
    state = {
        "module." + k.replace("_gnn.", "backbone."): v
        for k, v in weights(reference, "dynedge").items()
    }
    with pytest.raises(kit.KitError, match="--activation"):
        converted({"state_dict": state}, tmp_path)
    for activation, matches in [("leaky_relu", True), ("relu", False)]:
        path = converted({"model": state, "epoch": 3}, tmp_path, activation=activation)
        assert (mismatch(reference, "dynedge", path) < 1e-4) == matches


def test_what_cannot_be_converted_is_refused_with_the_cause(reference, tmp_path):
    dynedge, icemix = weights(reference, "dynedge"), weights(reference, "icemix-tiny")
    for state, cause in [
        (icemix, "--relative-blocks"),
        (weights(reference, "tito-3l-bare"), "--graph"),
        ({k: v for k, v in dynedge.items() if "_readout" not in k}, "missing"),
        (dynedge | {"extra": torch.ones(1)}, "unexpected"),
        (dynedge | {"_gnn._readout.0.bias": torch.ones(5)}, "another shape"),
        ({"register_tokens": torch.ones(1, 3, 4)}, "incomplete"),
        ({"fc.weight": torch.ones(1)}, "none of.*fc"),
        ([1, 2], "not a state dict"),
    ]:
        with pytest.raises(kit.KitError, match=cause):
            converted(state, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_long_events_meet_the_pair_code_a_few_at_a_time(monkeypatch):
    from kit.published import icemix

    sizes, fourier = [], icemix.fourier
    monkeypatch.setattr(
        icemix, "fourier", lambda u, size: sizes.append(u.numel()) or fourier(u, size)
    )
    model = kit.build("icemix", width=8, head_size=8, fourier=8, blocks=1, max_pulses=768)
    kit.predict(
        model, make_events(*[[(i, 10_000 + i, 1, 0) for i in range(800)]] * 4), tokens=10**5
    )
    assert sizes == [768**2] * 4


def test_a_converted_model_is_a_member_like_any_other(reference, members, copy, tmp_path):
    path = converted(weights(reference, "dynedge"), tmp_path)
    unfitted = kit.blend([path, members[0]], copy, out=tmp_path / "unit")
    assert "UNIT vectors" in str(unfitted)
    assert [m.lengths.values for m in kit.load_ensemble(unfitted.folder).members] == [[1.0], [1.0]]

    (copy / "simulation.json").unlink()  # the folder now passes for the competition's
    fitted = kit.blend(
        [path, members[0]], copy, out=tmp_path / "fit", events=60, caps=[64], draws=1
    )
    assert "known only by batch number" in fitted.lab.warnings[0]  # DynEdge saw batches 1-50
    assert np.linalg.norm(fitted.lab.vectors["report"][0], axis=1).max() <= 1
    assert (
        kit.submit(reference / "competition-sample", fitted.folder, tmp_path / "s.csv").events == 3
    )

    few = {"step_events": 4, "validation_events": 4, "pulses": 32}
    run = kit.train("finetune", copy, out=tmp_path / "tuned", init=path, steps=1, **few)
    assert run.model.trained_on[0].batches == tuple(range(1, 51))


def test_the_offline_notebook_finds_attached_checkpoints(reference, tmp_path, monkeypatch):
    folder = tmp_path / "datasets/someone/weights"
    folder.mkdir(parents=True)
    torch.save(weights(reference, "dynedge"), folder / "state_dict.pth")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KIT_INPUT", str(tmp_path))
    assert mismatch(reference, "dynedge", kit.gather_weights(checkpoints=["state_dict.pth"])) < 1e-4
