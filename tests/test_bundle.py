import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT, run_kit

import kit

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
    blend = kit.blend([own, members[0]], data, out=tmp_path / "blend", caps=[64])
    bundle = kit.bundle(tmp_path / "it's mine", "someone", blend.folder, lessons=True)
    dataset = bundle.folder / "dataset"
    assert {"mine.py", "my_model.safetensors", "01_line_fit.ipynb"} < {
        p.name for p in dataset.iterdir()
    }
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
    again = run_kit("bundle", tmp_path / "again", "--owner", "someone", **installed)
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


def test_weights_flow_from_attached_notebook_outputs(members, ensemble, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KIT_INPUT", str(tmp_path))
    assert kit.gather_weights() == kit.shipped_weights()
    (runs := tmp_path / "notebooks/someone/lesson-2/runs").mkdir(parents=True)
    shutil.copy(members[0], runs)
    assert [m.path.parent for m in kit.gather_weights().members] == [runs]
    blended = shutil.copytree(ensemble, tmp_path / "lesson-6/runs/ensemble")
    assert kit.gather_weights() == blended / "ensemble.json"
