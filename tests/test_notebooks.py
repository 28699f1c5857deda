import json

import jupytext
import pytest
from conftest import ROOT

import kit
from scripts.notebooks import execute, printed

SCRIPTS = sorted((ROOT / "notebooks").glob("*.py"))
each_notebook = pytest.mark.parametrize("script", SCRIPTS, ids=[script.stem for script in SCRIPTS])


def label(script):
    return "SYNTHETIC" if "rna" in script.stem else "SIMULATED"


def cells(path):
    return [(c.cell_type, c.source, c.metadata.get("tags")) for c in jupytext.read(path).cells]


@each_notebook
def test_the_pair_has_not_drifted(script):
    assert cells(script) == cells(script.with_suffix(".ipynb")), "run `make notebooks`"


@each_notebook
def test_it_is_committed_executed_and_small(script):
    content = script.with_suffix(".ipynb").read_bytes()
    code = [cell for cell in json.loads(content)["cells"] if cell["cell_type"] == "code"]
    assert (
        len(content) < 1_000_000 and b"image/png" in content and label(script).encode() in content
    )
    assert all(cell["execution_count"] for cell in code)
    assert sum(cell["metadata"].get("tags") == ["parameters"] for cell in code) == 1


def test_all_share_one_set_up_cell():
    assert (
        len(
            {source for script in SCRIPTS for _, source, tags in cells(script) if tags == ["setup"]}
        )
        == 1
    )


@pytest.mark.notebooks
@each_notebook
def test_it_runs_alone_in_a_real_kernel(script, tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("KIT_DATA", str(tiny_data(tmp_path)))
    minutes = dict.fromkeys(["MINUTES", "OWN_MINUTES", "HEAD_MINUTES"], 0.02)
    notebook = execute(
        jupytext.read(script.with_suffix(".ipynb")),
        tmp_path,
        {"EVENTS": 300, "SEQUENCES": 200, **minutes},
    )
    assert label(script) in printed(notebook)


def tiny_data(folder):
    return kit.simulate(folder / "data", 1500, 100, file_events=500).path
