import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT, run_kit

import kit
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates

OWN = """
import torch
import kit

@kit.register("mean-pulse")
class MeanPulse(kit.Model):
    def __init__(self, inputs, bias=True):
        super().__init__(inputs)
        self.linear = torch.nn.Linear(inputs.width, 3, bias)

    def forward(self, batch):
        return self.linear(batch.features.sum(1) / batch.lengths[:, None])
"""


def test_a_users_model_goes_from_training_to_an_offline_install(data, members, tmp_path):
    (code := tmp_path / "mine.py").write_text(OWN)
    kit.import_code(code)
    own = kit.train(
        "mean-pulse", data, out=tmp_path / "my+model.safetensors", steps=5, quiet=True
    ).path
    blend = kit.save_ensemble(average(load_candidates([own, members[0]], [64])), tmp_path / "blend")
    bundle = kit.bundle(tmp_path / "it's mine", "someone", blend, lessons=True)
    dataset = bundle.folder / "dataset"
    assert {"mine.py", "my_model.safetensors"} < {p.name for p in dataset.iterdir()}
    handout = {p.name for p in (bundle.folder / "lessons").iterdir()}
    assert handout == {"glossary.md", *(p.name for p in (ROOT / "notebooks").glob("*.ipynb"))}
    assert (bundle.folder / "README.md").exists() and "competitions submit" not in str(bundle)
    submitting = (bundle.folder / "kernel/07_submit_offline.ipynb").read_text("utf-8")
    assert "kit.submit(data" in submitting and "Exercise" not in submitting
    metadata = json.loads((bundle.folder / "kernel/kernel-metadata.json").read_text())
    assert metadata["enable_internet"] is False
    assert metadata["dataset_sources"] == ["someone/icecube-kit-bundle"]
    assert "it'\"'\"'s mine" in str(bundle)

    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", *dataset.glob("*.whl")], check=True)
    assert (tmp_path / "site/torch_geometric/nn/conv/edge_conv.py").exists()
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    submit = ["submit", "--data", data.path, "--weights", dataset, "--out", tmp_path / "s.csv"]
    assert "--code" in run_kit(*submit, **installed).stderr
    assert run_kit(*submit, "--code", dataset / "mine.py", **installed).returncode == 0
    again = run_kit("bundle", tmp_path / "again", "--owner", "someone", "--lessons", **installed)
    assert again.returncode == 0, again.stderr


def test_a_bad_owner_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(kit.KitError, match="not a Kaggle id"):
        kit.bundle(tmp_path / "b", "me; rm -rf")
    assert not list(tmp_path.iterdir())


def test_the_built_wheel_holds_what_the_bundled_one_does(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    kit.bundle(tmp_path / "b", "someone")
    built, bundled = (
        {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("kit/")}
        for wheel in tmp_path.rglob("icecube_kit*.whl")
    )
    assert built == bundled and "kit/weights/ensemble.json" in built


def test_the_printed_commands_wait_for_the_upload(tmp_path):
    """With a stand-in for Kaggle's client, whose data set is ready at the third asking."""
    lines = str(kit.bundle(tmp_path / "b", "someone")).splitlines()
    stand_in = """sleep() { :; }
    kaggle() { echo "$1 $2" >> log; [ "$(grep -c 'datasets status' log)" -ge 3 ] && echo ready; }
    """
    commands = [line for line in lines if line.startswith("  ") and "later uploads" not in line]
    subprocess.run(["sh", "-c", stand_in + "\n".join(commands)], cwd=tmp_path, timeout=20)
    assert (tmp_path / "log").read_text().splitlines()[:5] == [
        "datasets create", *["datasets status"] * 3, "kernels push"
    ]  # fmt: skip


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The output of an attached notebook, on Kaggle."""
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KIT_INPUT", str(tmp_path))
    (folder := tmp_path / "notebooks/someone/lesson-2/runs").mkdir(parents=True)
    return folder


def test_weights_flow_from_attached_notebook_outputs(runs, ensemble, tmp_path):
    kit.bundle(tmp_path / "default", "someone")
    assert kit.gather_weights() == kit.shipped_weights()
    shutil.copy(kit.shipped_weights() / "lstm.safetensors", runs)
    assert [m.path.parent for m in kit.gather_weights().members] == [runs]
    blended = shutil.copytree(ensemble, tmp_path / "lesson-6/runs/ensemble")
    assert kit.gather_weights() == blended / "ensemble.json"
    shutil.rmtree(tmp_path / "default")
    kit.bundle(tmp_path / "chosen", "someone", ensemble)
    assert kit.gather_weights() == tmp_path / "chosen/dataset"


def test_strays_neither_run_nor_decide_what_is_submitted(runs, data):
    kit.save(kit.build("lstm-small"), runs / "untrained.safetensors")
    kit.train("lstm-small", data, out=runs / "weak.safetensors", steps=1, quiet=True)
    shutil.copy(kit.shipped_weights() / "rna/sequence.safetensors", runs)
    (runs / "._gnn.safetensors").write_bytes(bytes(4096))
    (runs / "plot.py").write_text("raise SystemExit")
    (runs / "ensemble").mkdir()
    (runs / "ensemble/ensemble.json").write_text('{"models": ["trees"]}')
    assert kit.gather_weights() == kit.shipped_weights()
    assert kit.gather_weights(weights="linefit") == "linefit"
    with pytest.raises(kit.KitError, match="path"):
        kit.gather_weights(weights="")


def test_only_the_module_that_a_member_needs_is_imported(runs, monkeypatch):
    (runs / "mine.py").write_text(OWN.replace("mean-pulse", "attached-pulse"))
    (runs / "plot.py").write_text("raise SystemExit")
    kit.import_code(runs / "mine.py")
    path = kit.save(kit.build("attached-pulse"), runs / "mine.safetensors")
    monkeypatch.delitem(kit.models.base.ARCHITECTURES, "attached-pulse")
    assert kit.load(kit.gather_weights(weights=path)).architecture == "attached-pulse"
