"""The competition's metric, and the loss that knows each measurement's error."""

import numpy as np
import torch
from torch import Tensor

from kit.errors import KitError
from kit.rna.sequences import Sequences

LOSSES = ("error-aware", "error-aware-mse", "mae", "mse")


def score(predicted: np.ndarray, measured: Sequences) -> float:
    """Mean absolute error of (bases, reagents) against measurements clipped to 0..1."""
    scored, truth = scored_truth(measured)
    return mean_error(predicted[scored], truth)


def mean_error(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(abs(predicted.clip(0, 1) - truth).mean(dtype=float))


def scored_truth(measured: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """Which bases count, and their clipped measurements."""
    if not (scored := measured.scored).any():
        raise KitError("No sequence here passes SN_filter for both reagents, so none is scored.")
    return scored, np.asarray(measured.reactivity)[scored].astype(np.float32).clip(0, 1)


def base_losses(name: str, predicted: Tensor, measured: Tensor, sigma: Tensor) -> Tensor:
    """For each base and reagent; zero where nothing was measured.

    The error-aware weight is the chance that the truth lies nearer to the measurement than the
    prediction does. A miss within the error bar then costs little, and a wide miss costs in full.
    """
    miss = (predicted - measured.nan_to_num().clamp(0, 1)).abs() * measured.isfinite()
    loss = miss.square() if name.endswith("mse") else miss
    if name.startswith("error-aware"):
        loss = loss * torch.erf(miss / (sigma * 2**0.5).clamp(min=1e-6))
    return loss
