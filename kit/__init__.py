"""icecube-kit: parquet in, directions out.

Names load on first use, so that reading data or fitting a line never waits for torch.
"""

import importlib
import time
from typing import Any

__version__ = "0.2.0"
IMPORTED_AT = time.time()  # for the command line, whose time limit counts from its start

_MODULES = {
    "errors": ["KitError"],
    "directions": ["angular_error", "score", "to_angles", "to_vectors", "unit"],
    "data.events": ["Events"],
    "data.inputs": ["Inputs"],
    "data.pulses": ["PulseBatch", "make_batch"],
    "data.splits": ["split"],
    "sources": ["open_data"],
    "platform": ["runs_folder"],
    "simulation.folder": ["simulate"],
    "simulation.events": ["simulate_events"],
    "models.base": ["Model", "register"],
    "models.own_code": ["import_code"],
    "models.convert": ["convert"],
    "models.files": ["load", "save"],
    "models.graph": ["GraphModel"],
    "models.linefit": ["line_fit"],
    "training.grow": ["grow"],
    "training.recipes": ["RECIPES", "build"],
    "training.runs": ["compare"],
    "training.train": ["train"],
    "ensemble.blend": ["blend"],
    "ensemble.file": ["load_ensemble", "save_ensemble", "shipped_weights"],
    "ensemble.gather": ["gather_weights", "trained_models"],
    "ensemble.lab": ["Lab"],
    "inference.evaluate": ["evaluate"],
    "inference.predict": ["predict"],
    "inference.submission": ["check"],
    "inference.submit": ["submit"],
    "bundling.bundle": ["bundle"],
}
_PACKAGES = ("plots", "rna")
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"kit.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'kit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kit.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
