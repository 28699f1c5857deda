"""Weighted models, on disk and at work."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kit.data.batching import length_sorted_batches
from kit.ensemble.folder import member_file, read_index
from kit.errors import KitError
from kit.files import PathLike, as_path, packaged
from kit.hardware import (
    Device,
    autocast,
    choose_devices,
    choose_precision,
    placed,
    token_budget,
    workers,
)
from kit.kernels.linear import constant_weights
from kit.rna.features import has_vienna, structure_features
from kit.rna.network import Network, load, make_batch
from kit.rna.sequences import LETTERS, REAGENTS, Sequences


@dataclass
class Ensemble:
    models: list[Network]
    weights: list[float]


Weights = Ensemble | Network | PathLike | None


def shipped_weights() -> Path:
    return packaged("weights") / "rna"


def load_ensemble(weights: Weights = None) -> Ensemble:
    """A folder or its ensemble.json, one model or its file, or by default the shipped one."""
    if isinstance(weights, Ensemble | Network):
        return weights if isinstance(weights, Ensemble) else Ensemble([weights], [1.0])
    path = as_path(weights or shipped_weights())
    if not path.is_dir() and path.suffix != ".json":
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


def run(
    model: Any,
    sequences: Sequences,
    structure: np.ndarray,
    precision: str = "auto",
    device: Device = "auto",
    tokens: int | None = None,
) -> np.ndarray:
    """One model's (bases, reagents), in batches of similar length."""
    devices = choose_devices(device)
    dtype, replicas = choose_precision(precision, devices[0]), placed(model, devices)
    batches = length_sorted_batches(sequences.lengths, tokens or token_budget(devices[0]))
    out = np.empty((len(sequences.bases), len(REAGENTS)), np.float32)

    def work(worker: int) -> None:
        model, device = replicas[worker]
        with torch.no_grad(), autocast(device, dtype), constant_weights():
            for rows in batches[worker :: len(replicas)]:
                places, real = sequences.padded(rows)
                found = model(make_batch(sequences, structure, rows, device))
                out[places[real]] = found.cpu().numpy()[real]

    list(workers(len(replicas), torch.get_num_threads()).map(work, range(len(replicas))))
    return out


def predict_each(
    models: list[Network],
    sequences: Sequences,
    pair_files: PathLike | None = None,
    sampled: bool = False,
    **options: Any,
) -> np.ndarray:
    """(models, bases, reagents). `sampled` stands sampled profiles in for exact ones."""
    structures, found = {}, []
    for model in models:
        inputs = model.inputs
        if sampled and inputs.profiles == "exact":
            inputs = replace(inputs, profiles="sampled")
        if inputs not in structures:
            structures[inputs] = structure_features(sequences, inputs, pair_files)
        found.append(run(model, sequences, structures[inputs], **options))
    return np.stack(found)


def predict(weights: Weights, sequences: Sequences | str | list[str], **options: Any) -> np.ndarray:
    """(bases, 2): every sequence's reactivity to DMS and to 2A3, end to end.

    `options` are `pair_files`, `sampled`, `precision`, `device` and `tokens`.
    """
    ensemble = load_ensemble(weights)
    each = predict_each(ensemble.models, Sequences.of(sequences), **options)
    return np.average(each, 0, np.array(ensemble.weights, np.float32)).clip(0, 1)


def mutate_and_map(weights: Weights, sequence: str, **options: Any) -> np.ndarray:
    """(mutated base, base, 2): the change in reactivity, averaged over the three mutations.

    Breaking a pair frees its partner too, so stems show as lines across the diagonal.
    """
    (wild,) = Sequences.of(sequence).texts
    mutants = [
        wild[:i] + other + wild[i + 1 :]
        for i, letter in enumerate(wild)
        for other in LETTERS.replace(letter, "")
    ]
    found = predict(weights, [wild, *mutants], **options).reshape(-1, len(wild), 2)
    return found[1:].reshape(len(wild), 3, len(wild), 2).mean(axis=1) - found[0]
