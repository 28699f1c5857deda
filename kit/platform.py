"""Where the kit runs (Kaggle, Colab or elsewhere), and where things are kept there."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kit.files import PACKAGE, PathLike, as_path

COMPETITION_SLUG = "icecube-neutrinos-in-deep-ice"
SEARCH_DEPTH = 5
DRIVE = Path("/content/drive/MyDrive")


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    return not on_kaggle() and "COLAB_RELEASE_TAG" in os.environ  # Kaggle sets this too


def progress_bar(*items: Any, hidden: bool = False, **options: Any) -> tqdm:
    """A bar where someone is watching. In a log it would only be clutter."""
    unattended = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch" or "CI" in os.environ
    watched = sys.stderr.isatty() or ("ipykernel" in sys.modules and not unattended)
    return tqdm(*items, disable=hidden or not watched, leave=False, mininterval=1, **options)


def attached(pattern: str) -> list[Path]:
    """Files among a Kaggle notebook's inputs, nearest first, under the old or the new layout."""
    root = Path(os.environ.get("KIT_INPUT", "/kaggle/input"))
    depths = range(1, SEARCH_DEPTH + 1) if on_kaggle() else []
    return [path for depth in depths for path in sorted(root.glob("*/" * depth + pattern))]


def find_data() -> Path | None:
    """The competition's folder: named by KIT_DATA, attached on Kaggle, or in a usual place."""
    if os.environ.get("KIT_DATA"):
        return as_path(os.environ["KIT_DATA"])
    # Some notebook's simulated output, attached as an input, must not pass for the competition.
    folders = [path.parent for path in attached("sensor_geometry.csv")]
    folders = [f for f in folders if f.name == COMPETITION_SLUG] + [
        folder for folder in folders if not (folder / "simulation.json").exists()
    ]
    homes = [
        Path.cwd(),
        *([Path("/content"), DRIVE] if on_colab() else [_checkout() or Path.cwd()]),
    ]
    folders += [
        home / name for home in homes for name in (COMPETITION_SLUG, "data") if not on_kaggle()
    ]
    return next((folder for folder in folders if any(folder.glob("*_meta.parquet"))), None)


def _checkout() -> Path | None:
    return PACKAGE.parent if (PACKAGE.parent / "notebooks" / "01_line_fit.py").exists() else None


def runs_folder() -> Path:
    """Where notebooks keep their models, so that each finds the others' without being told."""
    folder: PathLike | None = os.environ.get("KIT_RUNS")
    if not folder:
        if on_colab() and DRIVE.exists():
            folder = DRIVE / "icecube-kit" / "runs"
        else:
            folder = (_checkout() or Path.cwd()) / "runs"
    return as_path(folder)


def find_in_runs(pattern: str) -> list[Path]:
    """Files in the runs folder and in attached notebooks' outputs. Ours hide attached namesakes."""
    ours = sorted(runs_folder().glob(pattern))
    names = {path.name for path in ours}
    return ours + [path for path in attached(f"runs/{pattern}") if path.name not in names]
