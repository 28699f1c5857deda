import json
import re
import subprocess
import sys

import jupytext
import pytest
from conftest import ROOT

import kit
from scripts.notebooks import execute, printed, tagged, with_solutions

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
    tiny = {"EVENTS": 1500 if "sure" in script.stem else 300, "SEQUENCES": 200}
    text = printed(execute(with_solutions(script), tmp_path, tiny | {"STEPS": 6, "TRIAL_STEPS": 4}))
    exercises = len(tagged(jupytext.read(script), "exercise"))
    assert label(script) in text and exercises in (2, 3)
    assert text.count("Not done yet.") == text.count("Correct.") == exercises
    assert len(list((tmp_path / "runs").glob("*.safetensors"))) <= 1  # all that later lessons see


def test_a_kernel_without_the_kit_is_called_the_wrong_one():
    (setup,) = tagged(jupytext.read(SCRIPTS[0]), "setup")
    bare = [sys.executable, "-I", "-S", "-c", setup.source]
    done = subprocess.run(bare, cwd=ROOT / "notebooks", capture_output=True, text=True)
    assert "lacks matplotlib. It may be the wrong one" in done.stderr


@each_notebook
def test_the_glossary_has_every_bold_term(script):
    glossary = (ROOT / "docs/glossary.md").read_text("utf-8").lower()
    entries = re.findall(r"\*\*(.+?)\*\*", glossary)
    prose = " ".join(source for kind, source, _ in cells(script) if kind == "markdown")
    for term in re.findall(r"\*\*([^*:]+?)\*\*", " ".join(prose.lower().split())):
        assert term in ("bold", *entries) or term.removesuffix("s") in entries


def tiny_data(folder):
    return kit.simulate(folder / "data", 1500, 100, file_events=500).path
