"""From sequences to reactivities."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kit.files import PathLike
from kit.rna.ensemble import Weights, load_ensemble
from kit.rna.features import structure_features
from kit.rna.network import Network, make_batch
from kit.rna.sequences import LETTERS, REAGENTS, Sequences
from kit.workers import Crew


def run(model: Network, sequences: Sequences, structure: np.ndarray, **options: Any) -> np.ndarray:
    """One model's (bases, reagents)."""
    out = np.empty((len(sequences.bases), len(REAGENTS)), np.float32)

    def forward(model: torch.nn.Module, device: torch.device, rows: np.ndarray) -> None:
        places, real = sequences.padded(rows)
        out[places[real]] = (
            model(make_batch(sequences, structure, rows, device)).cpu().numpy()[real]
        )

    Crew(model, **options).work(sequences.lengths, forward)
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
    return ensemble.mix(predict_each(ensemble.models, Sequences.of(sequences), **options))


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
