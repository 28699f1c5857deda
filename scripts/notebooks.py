"""Execute notebooks in a real kernel. As a command: rebuild .ipynb files from their scripts.

python scripts/notebooks.py [01 06 ...]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jupytext
import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent


def execute(notebook: Any, folder: Path, parameters: dict[str, Any] | None = None) -> Any:
    """Run it top to bottom in `folder`, with some of its parameters replaced."""
    for cell in tagged(notebook, "parameters"):
        cell.source += "".join(f"\n{k} = {v!r}" for k, v in (parameters or {}).items())
    options: dict[str, Any] = {"record_timing": False, "coalesce_streams": True, "timeout": 900}
    return NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()


def tagged(notebook: Any, tag: str) -> list[Any]:
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def with_solutions(script: Path) -> Any:
    """The lesson, and then each exercise again: its solution, and its check."""
    lesson, solutions = (
        jupytext.read(script),
        jupytext.read(script.parent / "solutions" / script.name),
    )
    for pair in zip(tagged(solutions, "solution"), tagged(lesson, "check"), strict=True):
        lesson.cells += [nbformat.v4.new_code_cell(cell.source) for cell in pair]
    return lesson


def printed(notebook: Any) -> str:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def rebuild(script: Path, folder: Path) -> None:
    notebook = execute(jupytext.read(script), folder)
    for number, cell in enumerate(notebook.cells):
        if cell.cell_type == "code":  # tqdm's advice to install widgets is no part of a lesson
            cell.outputs = [out for out in cell.outputs if "IProgress" not in out.get("text", "")]
        cell.id = f"cell-{number}"  # random ids would change every line of the diff
    text = nbformat.writes(notebook)
    for local, shown in [(folder, "."), (ROOT, "icecube-kit")]:
        text = text.replace(json.dumps(str(local))[1:-1], shown)
    script.with_suffix(".ipynb").write_text(text + "\n", "utf-8")
    script.touch()  # jupytext refuses to open a notebook that is newer than its script


def main(numbers: list[str]) -> None:
    """The lessons share one runs folder, as they do for a reader who takes them in order."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(os.environ.get("KIT_RUNS", Path(temporary) / "runs")).parent
        os.environ.update(CI="true", KIT_RUNS=str(folder / "runs"))
        for script in sorted((ROOT / "notebooks").glob("*.py")):
            if not numbers or script.name[:2] in numbers:
                started = time.monotonic()
                rebuild(script, folder)
                print(f"{script.stem}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
