"""Score an ensemble and its members on measured sequences."""

from typing import Any

import numpy as np
import pandas as pd

from kit.rna.ensemble import Weights, load_ensemble
from kit.rna.files import Files, read_train
from kit.rna.metric import mean_error, scored_truth
from kit.rna.network import Network
from kit.rna.prediction import predict_each
from kit.rna.splits import landmarks

FAMILIES = ("sequence only", "with features")


def family(model: Network) -> str:
    return FAMILIES[model.inputs.width > 0]


def evaluate(files: Files, weights: Weights = None, **options: Any) -> pd.DataFrame:
    """The score of each family and of the blend, with 95% intervals over sequences."""
    ensemble, measured = load_ensemble(weights), read_train(files)
    measured = measured[np.asarray(measured.clean)]
    present = set(landmarks(measured))
    if any(present & set(model.card.get("landmarks", [])) for model in ensemble.models):
        print("WARNING: a model was trained on some of these sequences, so its score is too good.")
    scored, truth = scored_truth(measured)
    each = predict_each(ensemble.models, measured, **options)
    names = np.array([family(model) for model in ensemble.models])
    found = {name: each[names == name].mean(axis=0) for name in dict.fromkeys(names.tolist())}
    if len(each) > 1:
        found["blend"] = ensemble.mix(each)
    owner, rows = np.arange(len(measured)).repeat(measured.lengths)[scored], {}
    for name, predicted in found.items():
        mean = mean_error(predicted[scored], truth)
        excess = np.bincount(owner, abs(predicted[scored] - truth).mean(axis=1) - mean)
        rows[name] = mean, 1.96 * np.linalg.norm(excess) / len(owner)
    return pd.DataFrame.from_dict(rows, "index", columns=["mean absolute error", "95% within"])
