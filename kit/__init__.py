"""icecube-kit: parquet in, directions out.

Names load on first use, so that reading data or fitting a line never waits for torch.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
IMPORTED_AT = time.time()  # for the command line, whose time limit counts from its start

__all__ = [
    "RECIPES", "Events", "GraphModel", "Inputs", "KitError", "Lab", "Model", "PulseBatch",
    "angular_error", "batches", "blend", "build", "bundle", "check", "compare", "convert",
    "evaluate", "gather_weights", "grow", "import_code", "import_data", "lessons", "line_fit",
    "load", "load_ensemble", "make_batch", "open_data", "plots", "predict", "reconstruct",
    "register", "register_features", "rna", "runs_folder", "save", "save_ensemble", "score",
    "shipped_weights", "simulate", "simulate_events", "split", "submit", "to_angles", "to_vectors",
    "train", "trained_models", "unit",
]  # fmt: skip
_MODULES = {
    "bundling": ["bundle"],
    "data.batches": ["PulseBatch", "batches", "make_batch"],
    "data.events": ["Events"],
    "data.features": ["Inputs", "register_features"],
    "data.fits": ["line_fit"],
    "data.folder": ["open_data"],
    "data.splits": ["split"],
    "directions": ["angular_error", "score", "to_angles", "to_vectors", "unit"],
    "ensemble.ensemble": ["load_ensemble", "save_ensemble", "shipped_weights"],
    "environment": ["runs_folder"],
    "errors": ["KitError"],
    "formats.importing": ["import_data"],
    "inference.blend": ["Lab", "blend"],
    "inference.evaluate": ["evaluate"],
    "inference.gather": ["gather_weights", "trained_models"],
    "inference.predict": ["predict"],
    "inference.reconstruct": ["reconstruct"],
    "inference.submit": ["check", "submit"],
    "models.base": ["Model", "import_code", "register"],
    "models.files": ["load", "save"],
    "models.graph": ["GraphModel"],
    "published.convert": ["convert"],
    "simulation.events": ["simulate", "simulate_events"],
    "training.checkpoint": ["compare"],
    "training.grow": ["grow"],
    "training.recipes": ["RECIPES", "build"],
    "training.train": ["train"],
}

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from kit import lessons, plots, rna
    from kit.bundling import bundle
    from kit.data.batches import PulseBatch, batches, make_batch
    from kit.data.events import Events
    from kit.data.features import Inputs, register_features
    from kit.data.fits import line_fit
    from kit.data.folder import open_data
    from kit.data.splits import split
    from kit.directions import angular_error, score, to_angles, to_vectors, unit
    from kit.ensemble.ensemble import load_ensemble, save_ensemble, shipped_weights
    from kit.environment import runs_folder
    from kit.errors import KitError
    from kit.formats.importing import import_data
    from kit.inference.blend import Lab, blend
    from kit.inference.evaluate import evaluate
    from kit.inference.gather import gather_weights, trained_models
    from kit.inference.predict import predict
    from kit.inference.reconstruct import reconstruct
    from kit.inference.submit import check, submit
    from kit.models.base import Model, import_code, register
    from kit.models.files import load, save
    from kit.models.graph import GraphModel
    from kit.published.convert import convert
    from kit.simulation.events import simulate, simulate_events
    from kit.training.checkpoint import compare
    from kit.training.grow import grow
    from kit.training.recipes import RECIPES, build
    from kit.training.train import train
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'kit' has no attribute {name!r}")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"kit.{module}"), name)
                return globals()[name]
        return importlib.import_module(f"kit.{name}")


def __dir__() -> list[str]:
    return __all__
