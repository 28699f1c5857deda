"""The Ribonanza track: each base's reactivity to two reagents, from an RNA's sequence.

It follows the competition's 10th place, on the kit's own loop, batching, model files and blending.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.rna.features import Features, structure_features
    from kit.rna.inference import (
        Ensemble,
        blend,
        evaluate,
        load_ensemble,
        mutate_and_map,
        predict,
        score,
        shipped_weights,
        submit,
    )
    from kit.rna.network import load
    from kit.rna.sequences import Sequences, find_files, read_test, read_train
    from kit.rna.training import build, train

__all__ = [
    "Ensemble", "Features", "Sequences", "blend", "build", "evaluate", "find_files", "load",
    "load_ensemble", "mutate_and_map", "predict", "read_test", "read_train", "score",
    "shipped_weights", "structure_features", "submit", "train",
]  # fmt: skip

# Each after those that it imports, so that a name is first found where it is defined.
_MODULES = ("sequences", "features", "splits", "network", "inference", "training")


def __getattr__(name: str) -> Any:
    """Import on first use: the command line imports this package, and `--help` needs no torch."""
    if name in (*_MODULES, "plots"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for module in map(__getattr__, _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
