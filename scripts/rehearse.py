"""Rehearse a Kaggle submission: python scripts/rehearse.py KAGGLE_PYTHON [BUNDLE]

KAGGLE_PYTHON has Kaggle's packages, and neither the kit nor torch-geometric. Each notebook run gets
a new environment on top of it, no package index, and read-only inputs. Without BUNDLE, the bundle
holds the shipped transformer and a freshly trained model of a user's own class. Each winning
team's data set is submitted too, at full size, with generated weights.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import kit
from kit.ensemble.ensemble import average
from kit.environment import COMPETITION_SLUG
from kit.inference.blend import load_candidates

sys.path.append(str(Path(__file__).parent.parent))  # run as a file, it does not see its package
from scripts.published_sets import SETS

LAYOUTS = {
    "old": (COMPETITION_SLUG, "icecube-kit-bundle"),
    "new": (f"competitions/{COMPETITION_SLUG}", "datasets/someone/icecube-kit-bundle"),
}
OWN_MODEL = """
import kit
from torch_geometric.nn import SAGEConv

@kit.register("rehearsal-gnn")
class RehearsalGNN(kit.GraphModel):
    def make_layer(self, width):
        return SAGEConv(width, width)
"""
DRIVER = """
import json, sys, nbformat, notebooks
notebook = notebooks.execute(nbformat.read(sys.argv[1], 4), ".", json.loads(sys.argv[2]))
print(notebooks.printed(notebook))
"""


def make_bundle(work: Path) -> Path:
    (work / "own_model.py").write_text(OWN_MODEL)
    kit.import_code(work / "own_model.py")
    data, own = kit.simulate(work / "train", 20_000, 0, seed=1), work / "own.safetensors"
    kit.train("rehearsal-gnn", data, out=own, steps=30, layers=1, width=16, quiet=True)
    members = load_candidates([own, kit.shipped_weights() / "transformer.safetensors"], [128])
    kit.save_ensemble(average(members), work / "blend")  # a fitted blend would drop the weak one
    return kit.bundle(work / "bundle", "someone", work / "blend", lessons=True).folder


def run(
    python: str, place: Path, mounts: dict[str, Path], notebook: Path, parameters: dict[str, Any]
) -> "subprocess.CompletedProcess[str]":
    """Run a notebook in `place`/working, with `mounts` under `place`/input."""
    for name, source in mounts.items():
        shutil.copytree(source, place / "input" / name)
    (place / "working").mkdir(parents=True)
    subprocess.run([python, "-m", "venv", "--without-pip", place / "env"], check=True)
    base = next(Path(python).parent.parent.glob("lib/*/site-packages")).absolute()
    (next(place.glob("env/lib/*/site-packages")) / "kaggle.pth").write_text(f"{base}\n")
    shutil.copy(Path(__file__).with_name("notebooks.py"), place)
    environment = {
        "PATH": f"{place / 'env/bin'}{os.pathsep}/usr/bin{os.pathsep}/bin",
        "HOME": str(place),
        "PYTHONPATH": str(place),
        "PIP_NO_INDEX": "1",
        "KAGGLE_KERNEL_RUN_TYPE": "Batch",
        "KIT_INPUT": str(place / "input"),
    }
    subprocess.run(["chmod", "-R", "a-w", place / "input"], check=True)
    before = _listing(place / "input")
    command = [str(place / "env/bin/python"), "-c", DRIVER, str(notebook), json.dumps(parameters)]
    result = subprocess.run(
        command, cwd=place / "working", env=environment, capture_output=True, text=True
    )
    # Permissions do not stop root, so look as well.
    assert _listing(place / "input") == before, "the notebook wrote into its inputs"
    return result


def _listing(folder: Path) -> dict[Path, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.stat().st_mtime_ns for path in files}


def main(python: str, work: Path, given: str | None) -> None:
    bundle = Path(given).absolute() if given else make_bundle(work)
    offline = bundle / "kernel" / "07_submit_offline.ipynb"
    sample = Path(os.environ.get("KIT_REFERENCE_DATA", work)) / "competition-sample"
    if not sample.is_dir():
        print("KIT_REFERENCE_DATA has no competition-sample: rehearsing on SIMULATED events.")
        kit.simulate(sample := work / "sample", 0, 3)
    large = kit.simulate(work / "large", 0, 300_000, seed=2, file_events=100_000).path

    cases = [("old", sample, {}), ("new", sample, {}), ("new", large, {"TIME_LIMIT": 75})]
    for number, (layout, data, parameters) in enumerate(cases):
        place = work / f"case-{number}"
        mounts = dict(zip(LAYOUTS[layout], [data, bundle / "dataset"], strict=True))
        result = run(python, place, mounts, offline, parameters)
        assert result.returncode == 0 and "WARNING: the limit" not in result.stdout, result
        rows = kit.check(place / "working" / "submission.csv", data)
        print(result.stdout, f"ok: {layout} layout, {data.name}: {rows:,} valid rows\n", sep="")

    for slug, write in SETS.items():
        place = work / slug
        mounts = dict(zip(LAYOUTS["new"], [sample, bundle / "dataset"], strict=True))
        mounts[f"datasets/team/{slug}"] = write(place / "generated")
        result = run(python, place, mounts, offline, {"CHECKPOINTS": [slug]})
        assert result.returncode == 0 and "place's" in result.stdout, result
        assert "Nothing was dropped" in result.stdout and "WARNING" not in result.stdout, result
        rows = kit.check(place / "working" / "submission.csv", sample)
        print(result.stdout, f"ok: the data set {slug}: {rows:,} valid rows\n", sep="")
        subprocess.run(["chmod", "-R", "u+w", place], check=True)
        shutil.rmtree(place)  # the 2nd place's three copies take 6 GB

    alone = {LAYOUTS["new"][1]: bundle / "dataset"}
    result = run(python, work / "no-data", alone, offline, {})
    assert "No competition data is attached" in result.stderr, result
    assert not (work / "no-data/working/submission.csv").exists()
    print("ok: without the competition's data, the notebook stops and writes nothing")

    if (lesson := bundle / "lessons" / "02_train_gnn.ipynb").exists():
        tiny = {"SIMULATED_EVENTS": 5_000, "STEPS": 20, "TRIAL_STEPS": 5}
        result = run(python, work / "lesson", alone, lesson, tiny)
        assert result.returncode == 0 and "SIMULATED" in result.stdout, result
        print(f"ok: {lesson.name} runs from the pack, with no checkout")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(os.path.abspath(sys.argv[1]), Path(temporary), next(iter(sys.argv[2:]), None))
