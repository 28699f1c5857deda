import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kit
from kit.data.events import Events, to_offsets
from kit.data.geometry import built_in_geometry
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates

ROOT = Path(__file__).parent.parent
TINY = {"width": 16, "hidden": 16, "first_hidden": 16, "post_hidden": 16, "head_widths": [16]}


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test finds, or leaves, anything in the places where a user keeps things."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        patch.setenv("KIT_CACHE", str(home / "cache"))
        patch.setenv("KIT_RUNS", str(home / "runs"))
        for name in ("KIT_DATA", "KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"):
            patch.delenv(name, raising=False)
        patch.setattr("kit.environment._home", Path.cwd)
        patch.chdir(home)
        gc.freeze()  # or each collection would walk through all of torch
        yield


@pytest.fixture(scope="session")
def reference():
    if not os.environ.get("KIT_REFERENCE_DATA"):
        pytest.skip("KIT_REFERENCE_DATA does not name the folder of reference data")
    return ROOT / os.environ["KIT_REFERENCE_DATA"]


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Train batches 1-4 and test batches 661-662, of 500 events each."""
    return kit.simulate(tmp_path_factory.mktemp("données à moi") / "data", 2000, 1000, 7, None, 500)


@pytest.fixture
def copy(data, tmp_path):
    """A folder that a test may damage."""
    return Path(shutil.copytree(data.path, tmp_path / "copy"))


@pytest.fixture
def real(copy):
    """A folder that passes for real data, and that a test may damage."""
    for name in ("simulation.json", "unrelated_labels.parquet"):
        (copy / name).unlink()
    return copy


def edit(path, change, **options):
    change(pd.read_parquet(path)).to_parquet(path, **options)


def vectors_in(path):
    table = pd.read_csv(path)
    return kit.to_vectors(table.azimuth, table.zenith)


@pytest.fixture(scope="session")
def events(data):
    return data.batch("train", 1)


def make_events(*pulse_lists):
    """Events from lists of (sensor, time, charge, auxiliary), all labelled straight up."""
    rows = np.concatenate([np.reshape(pulses, (-1, 4)) for pulses in pulse_lists])
    types = (np.int16, np.float32, np.float32, bool)
    return Events(
        np.arange(len(pulse_lists)) + 2**60,
        to_offsets([len(pulses) for pulses in pulse_lists]),
        *(column.astype(dtype) for column, dtype in zip(rows.T, types, strict=True)),
        built_in_geometry(),
        np.tile(np.float32([0, 0, 1]), (len(pulse_lists), 1)),
    )


@pytest.fixture(scope="session")
def odd_events():
    rng, huge = np.random.default_rng(0), 200_000
    times = np.sort(rng.integers(0, 80_000, huge))
    return make_events(
        [],
        [(5, 10_000, 1, 0)],
        [(5, 10_000, 1, 0), (700, 10_100, 1, 0), (900, 10_300, 1, 0)],
        [(5, 10_000 + 10 * i, 1, 0) for i in range(20)],  # one sensor
        [(i, 10_000 + 60 * i, 1, 0) for i in range(20)],  # one string
        [(i * 70, 10_000, 1, 0) for i in range(20)],  # one time
        [(i * 70, 10_000 + 90 * i, 1, 1) for i in range(20)],  # only auxiliary
        [(i * 70, 79_000 + 90 * i, [0, 2762][i % 2], 0) for i in range(20)],
        np.stack([rng.integers(0, 5160, huge), times, np.ones(huge), rng.integers(0, 2, huge)], 1),
    )


def shrunk(recipe):
    """Changes that keep a recipe's structure and make it small."""
    return {
        "dynedge": TINY,
        "sensor-transformer": {
            "width": 16,
            "heads": 2,
            "hidden": 16,
            "embedding_hidden": 16,
            "blocks": 2,
            "head_widths": [16],
        },
        "tito": {"width": 16, "heads": 2, "hidden": 16, "blocks": 2, "post_hidden": 16},
        "graph": {"width": 16, "head_widths": [16]},
        "lstm": {"width": 8, "head_widths": [16]},
        "iseecube": {
            "width": 16,
            "heads": 2,
            "hidden": 16,
            "embedding_hidden": 16,
            "depths": [2] * len(kit.RECIPES[recipe].arguments.get("depths", [1])),
            "fourier": 0 if "small" in recipe else 8,
        },
        "icemix": {
            "width": 16,
            "head_size": 8,
            "blocks": 2,
            "fourier": 0 if "small" in recipe else 8,
        },
    }[kit.RECIPES[recipe].architecture]


def unzeroed(model):
    """With no layer left at zero, so that every path counts."""
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.data += parameter.new_tensor(rng.normal(0, 0.05, parameter.shape))
    return model


@pytest.fixture(scope="session")
def members(data, tmp_path_factory):
    """Two briefly trained model files."""
    folder = tmp_path_factory.mktemp("members")
    options = {"steps": 25, "validations": 1, "quiet": True}
    return [
        kit.train(name, data, out=folder / f"{name}.safetensors", **options, **shrunk(name)).path
        for name in ("dynedge-small", "lstm-small")
    ]


@pytest.fixture(scope="session")
def ensemble(members, data, tmp_path_factory):
    """The mean of the two, which counts as fitted on batch 3."""
    both = average(load_candidates(members, caps=[64]))
    both.fitted_on = kit.split(data).fit.sampled(data)
    return kit.save_ensemble(both, tmp_path_factory.mktemp("blend"))


@pytest.fixture(scope="session")
def hairpins(tmp_path_factory):
    from kit.rna.sequences import find_files, write_hairpins

    write_hairpins(folder := tmp_path_factory.mktemp("hairpins"), train=200, test=12)
    return find_files(folder)


def run_kit(*arguments, **options):
    command = [sys.executable, "-m", "kit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
