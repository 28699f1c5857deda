import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from conftest import TINY

import kit


@pytest.fixture
def saved(tmp_path):
    return kit.save(kit.build("dynedge", **TINY), tmp_path / "model.safetensors")


def rewrite_header(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["kit"])
    change(header)
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save(tensors, {"kit": json.dumps(header)}))


def test_a_model_reloads_equal_with_its_record(members, events, tmp_path):
    model = kit.load(members[0])
    again = kit.load(kit.save(model, tmp_path / "again"))
    np.testing.assert_array_equal(kit.predict(again, events), kit.predict(model, events))
    assert again.card == model.card and again.inputs == model.inputs
    assert again.trained_on[0].batches == (1, 2) and again.card["validation"]["batches"] == [3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda h: h.update(format=2), "format 2.*upgrade"),
        (lambda h: h.update(architecture="os.system"), "not registered.*--code"),
        (lambda h: h["arguments"].update(layers=10**9), "larger model"),
        (lambda h: h["arguments"].update(width=17), "do not agree"),
        (lambda h: h["inputs"].update(max_pulses=10**9), "max_pulses"),
        (lambda h: h.pop("inputs"), "do not agree"),
    ],
)
def test_a_bad_header_is_refused(saved, change, cause):
    rewrite_header(saved, change)
    with pytest.raises(kit.KitError, match=f"model.safetensors.*{cause}"):
        kit.load(saved)


def test_a_file_cut_short_is_refused(saved):
    saved.write_bytes(saved.read_bytes()[:-10])
    with pytest.raises(kit.KitError, match="cut short"):
        kit.load(saved)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_never_run(tmp_path):
    (tmp_path / "raw").write_bytes(pickle.dumps(Bomb(tmp_path / "ran"), protocol=2))
    torch.save({"state_dict": Bomb(tmp_path / "ran")}, tmp_path / "zipped")
    for name in ("raw", "zipped"):
        with pytest.raises(kit.KitError, match="not a kit model"):
            kit.load(tmp_path / name)
        with pytest.raises(kit.KitError, match="Python objects"):
            kit.convert(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_an_unregistered_subclass_is_not_saved_under_its_parents_name(tmp_path):
    class Mine(kit.GraphModel):
        pass

    with pytest.raises(kit.KitError, match=r"kit\.register"):
        kit.save(Mine(kit.Inputs()), tmp_path / "mine")


def test_the_shipped_weights_are_never_overwritten(saved, members, data):
    with pytest.raises(kit.KitError, match="shipped weights"):
        kit.save(kit.load(saved), kit.shipped_weights() / "lstm.safetensors")
    with pytest.raises(kit.KitError, match="shipped weights"):
        kit.blend(members, data, out=kit.shipped_weights())
