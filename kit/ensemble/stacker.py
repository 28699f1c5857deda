"""What is fitted to directions besides weights: a vote, a stacker, and what a length means.

The vote and the stacker mix (members, events, 3) vectors in other ways than a weighted sum.
"""

from dataclasses import dataclass

import numpy as np

from kit.directions import angular_error, length, score, unit
from kit.ensemble.ensemble import Curve
from kit.ensemble.weights import Metric, blended

MOST_BINS, LEAST_PER_BIN = 25, 100


def angular_metric(truth: np.ndarray) -> Metric:
    """`kit.score` for a (3, events) float32 blend: the layout in which it is quickest."""
    target = np.ascontiguousarray(truth.T, np.float32)

    def metric(blend: np.ndarray) -> float:
        cosine = np.einsum("ie,ie->e", blend, target)
        cosine /= np.sqrt(np.einsum("ie,ie->e", blend, blend) + np.float32(1e-30))
        return float(np.arccos(cosine.clip(-1, 1, out=cosine), out=cosine).mean(dtype=float))

    return metric


@dataclass(frozen=True)
class Vote:
    """A member further than `threshold` radians from the first, the best, has no say."""

    threshold: float

    def __call__(self, vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        apart = angular_error(vectors, vectors[:1])
        agrees = apart <= max(self.threshold, 1e-6)  # the first agrees with itself
        some = blended(np.maximum(weights, 1e-3), vectors * np.expand_dims(agrees, -1))
        return np.where(np.all(agrees, axis=0, keepdims=True).T, blended(weights, vectors), some)


def fit_vote(vectors: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> Vote:
    votes = [Vote(float(threshold)) for threshold in np.linspace(np.pi, 0.1, 16)]
    return min(votes, key=lambda vote: score(vote(vectors, weights), truth))


@dataclass(frozen=True)
class Stack:
    """One hidden layer on the members' vectors, whose output corrects the weighted sum."""

    first: list[list[float]]
    bias: list[float]
    second: list[list[float]]

    def __call__(self, vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        first, bias, second = (
            np.array(w, np.float32) for w in (self.first, self.bias, self.second)
        )
        linear = blended(weights, vectors)
        corrected = linear + np.maximum(np.hstack(list(vectors)) @ first + bias, 0) @ second
        return unit(corrected) * length(linear)[:, None]  # a cosine loss says nothing of length


def fit_stack(
    vectors: np.ndarray, weights: np.ndarray, truth: np.ndarray, hidden: int = 128, seed: int = 0
) -> Stack:
    """Cosine loss and Adam, starting as the weighted sum; a fifth of the events picks the step."""
    import torch

    arrays = np.hstack(list(vectors)), blended(weights, vectors), truth
    x, linear, target = (torch.tensor(array, dtype=torch.float32) for array in arrays)
    random = torch.Generator().manual_seed(seed)
    first = torch.randn(x.shape[1], hidden, generator=random) / x.shape[1] ** 0.5
    layers = [w.requires_grad_() for w in (first, torch.zeros(hidden), torch.zeros(hidden, 3))]
    held, used = torch.randperm(len(x), generator=random).tensor_split([len(x) // 5])

    def forward(rows: torch.Tensor) -> torch.Tensor:
        return linear[rows] + (x[rows] @ layers[0] + layers[1]).relu() @ layers[2]

    optimizer, steps, tried = torch.optim.Adam(layers), 2_000, []
    for step in range(steps + 1):
        if step % 100 == 0:
            result = score(forward(held).detach().numpy(), target[held].numpy()) if len(held) else 0
            tried.append((result, Stack(*(layer.tolist() for layer in layers))))
        rows = used[torch.randint(len(used), (1024,), generator=random)]
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / steps)
        optimizer.zero_grad()
        (-torch.cosine_similarity(forward(rows), target[rows], eps=0.02).mean()).backward()
        optimizer.step()
    return min(tried, key=lambda pair: pair[0])[1]


COMBINERS: dict[str, type[Vote] | type[Stack]] = {"vote": Vote, "stack": Stack}


def fit_lengths(vectors: np.ndarray, truth: np.ndarray) -> Curve:
    """From a member's own scale (kappa, say) to the mean cosine of its error, which is 0 to 1."""
    lengths, cosines = np.nan_to_num(length(vectors)), np.cos(angular_error(vectors, truth))
    bins = np.array_split(np.argsort(lengths), np.clip(len(lengths) // LEAST_PER_BIN, 1, MOST_BINS))
    means = np.maximum([cosines[rows].mean() for rows in bins], 0.01)
    middles = [float(np.median(lengths[rows])) for rows in bins]
    return Curve(middles, np.maximum.accumulate(means).tolist())
