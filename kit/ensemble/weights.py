"""Fit blend weights and choose members, for any arrays and any metric (lower is better)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

Metric = Callable[[np.ndarray], float]  # scores one blend, shaped like one member's predictions

RIDGE = 1e-5  # on the squared weights: keeps near-copies from getting huge, opposite ones
TOLERANCE = 2e-6
SHORTLIST = 3


class Stage(NamedTuple):
    members: list[int]
    weights: np.ndarray  # they sum to 1
    score: float


def blended(weights: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.tensordot(weights.astype(predictions.dtype), predictions, axes=1)


def least_squares(predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
    flat = predictions.reshape(len(predictions), -1).astype(float)
    return np.linalg.lstsq(flat @ flat.T, flat @ truth.ravel(), rcond=1e-9)[0]


def powell(predictions: np.ndarray, metric: Metric) -> Stage:
    """The weights that minimise the metric itself, which need not be smooth."""
    everyone = list(range(len(predictions)))
    equal = np.full(len(everyone), 1 / len(everyone))
    return _refit(predictions, _gram(predictions), metric, everyone, equal)


def eliminate(
    predictions: np.ndarray, metric: Metric, costs: np.ndarray | None = None, budget: float = np.inf
) -> list[Stage]:
    """From all members down to one, each time dropping the one missed least after refitting.

    While the members' costs add up to more than the budget, that is judged per unit of cost.
    """
    gram, stages = _gram(predictions), [powell(predictions, metric)]
    while len(stages[-1].members) > 1:
        members, weights, score = stages[-1]
        saved = np.ones(len(members))
        if costs is not None and costs[members].sum() > budget:
            saved = costs[members]
        # Hand each member's weight to those who can best imitate it. That nearly is the refit, so
        # only the most promising few need the real one.
        steps = _directions(gram[np.ix_(members, members)])
        handover = steps.T @ steps
        starts = weights - handover * (weights / handover.diagonal())[:, None]
        rough = np.array([metric(blend) for blend in blended(starts, predictions[members])])
        trials = {
            i: _refit(
                predictions, gram, metric, np.delete(members, i).tolist(), np.delete(starts[i], i)
            )
            for i in np.argsort((rough - score) / saved, kind="stable")[:SHORTLIST]
        }
        stages.append(trials[min(trials, key=lambda i: (trials[i].score - score) / saved[i])])
    return stages


def _gram(predictions: np.ndarray) -> np.ndarray:
    """Of the members' differences from their mean, which is all that a change of weights sees."""
    flat = predictions.reshape(len(predictions), -1)
    spread = flat - flat.mean(axis=0)
    return (spread @ spread.T).astype(float) / max(np.vdot(flat, flat) / len(flat), 1e-30)


def _directions(gram: np.ndarray) -> np.ndarray:
    """Changes of weights that sum to zero, and move the blend equally far in unrelated ways.

    Members agree closely, so a search along one weight at a time zigzags; along these it does not.
    """
    sum_zero = np.linalg.svd(np.ones((1, len(gram))))[2][1:]
    sizes, axes = np.linalg.eigh(sum_zero @ gram @ sum_zero.T)
    return (axes / np.sqrt(sizes.clip(min=0) + 10 * RIDGE)).T @ sum_zero


def _refit(
    predictions: np.ndarray, gram: np.ndarray, metric: Metric, members: list[int], start: np.ndarray
) -> Stage:
    """Powell's method: search along each direction in turn, then along the sweep's net move.

    A blend is linear in its weights, so a trial point costs one sum, for any number of members.
    """
    chosen = predictions[members]
    steps = list(_directions(gram[np.ix_(members, members)]) / 20)
    images = list(blended(np.array(steps), chosen)) if steps else []
    weights, blend = start, blended(start, chosen)
    value = metric(blend) + RIDGE * weights @ weights

    def search(step: np.ndarray, image: np.ndarray) -> float:
        nonlocal weights, blend, value

        def along(t: float) -> float:
            moved = weights + t * step
            return metric(blend + np.float32(t) * image) + RIDGE * moved @ moved

        found = minimize_scalar(along, bounds=(-4, 4), options={"xatol": 0.02})
        gain = max(value - found.fun, 0)
        if gain:
            weights, blend = weights + found.x * step, blend + np.float32(found.x) * image
            value = found.fun
        return gain

    for _ in range(50 if steps else 0):
        origin, origin_blend = weights, blend
        gains = [search(step, image) for step, image in zip(steps, images, strict=True)]
        if sum(gains) < TOLERANCE:
            break
        search(weights - origin, blend - origin_blend)
    return Stage(members, weights, metric(blend))
