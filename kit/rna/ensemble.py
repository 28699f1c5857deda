"""Weighted models, and what ensemble.json says of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kit.ensemble.folder import member_file, read_index
from kit.errors import KitError
from kit.files import PathLike, as_path, packaged
from kit.rna.features import has_vienna
from kit.rna.network import Network, load


@dataclass
class Ensemble:
    models: list[Network]
    weights: list[float]

    def mix(self, each: np.ndarray) -> np.ndarray:
        """(models, bases, reagents) -> (bases, reagents). Where one gave NaN, the others answer."""
        finite = np.isfinite(each)
        if not finite.any(axis=0).all():
            raise KitError("No model gave a finite answer; try the precision float32.")
        if not finite.all():
            print(f"{(~finite).any(axis=(0, 2)).sum():,} bases lacked a model's finite answer.")
        weights = finite * (np.array(self.weights, np.float32) + 1e-9)[:, None, None]
        return ((np.where(finite, each, 0) * weights).sum(axis=0) / weights.sum(axis=0)).clip(0, 1)


Weights = Ensemble | Network | PathLike | None


def shipped_weights() -> Path:
    return packaged("weights") / "rna"


def load_ensemble(weights: Weights = None) -> Ensemble:
    """A folder or its ensemble.json, one model or its file, or by default the shipped one."""
    if isinstance(weights, Ensemble | Network):
        return weights if isinstance(weights, Ensemble) else Ensemble([weights], [1.0])
    path = as_path(weights or shipped_weights())
    if not path.is_dir() and path.suffix.lower() != ".json":
        return Ensemble([load(path)], [1.0])
    ensemble = read_index(path, "rna", _parse)
    if weights or has_vienna():
        return ensemble
    print("Using the shipped sequence-only models. The better blend needs: pip install ViennaRNA")
    plain = [model for model in ensemble.models if not model.inputs.folds]
    return Ensemble(plain, [1.0] * len(plain))


def _parse(record: dict[str, Any], folder: Path) -> Ensemble:
    weights = [float(member["weight"]) for member in record["members"]]
    if not (np.isfinite(weights).all() and sum(weights) > 0):
        raise KitError("the weights must be finite and add up to more than 0.")
    return Ensemble([load(member_file(folder, m["file"])) for m in record["members"]], weights)
