"""What a vector's length means, read from held-out events."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kit.directions import angular_error, length, unit

COVERAGE = 0.68
MOST_BINS, LEAST_PER_BIN = 25, 100


class Curve(NamedTuple):
    """A value for each vector length, linear between the points and level beyond them."""

    lengths: list[float]
    values: list[float]

    def at(self, vectors: np.ndarray) -> np.ndarray:
        return np.interp(length(vectors), self.lengths, self.values)

    def rescale(self, vectors: np.ndarray) -> np.ndarray:
        """The same directions, with the curve's values as their lengths. Zero and NaN stay."""
        return (unit(vectors) * (self.at(vectors) * np.sign(length(vectors)))[:, None]).astype(
            np.float32
        )


UNIT_LENGTH = Curve([1.0], [1.0])


def _by_length(
    vectors: np.ndarray, truth: np.ndarray, statistic: Callable[[np.ndarray], float]
) -> Curve:
    lengths, errors = np.nan_to_num(length(vectors)), angular_error(vectors, truth)
    bins = np.array_split(np.argsort(lengths), np.clip(len(lengths) // LEAST_PER_BIN, 1, MOST_BINS))
    return Curve(
        [float(np.median(lengths[rows])) for rows in bins],
        [float(statistic(errors[rows])) for rows in bins],
    )


def fit_lengths(vectors: np.ndarray, truth: np.ndarray) -> Curve:
    """From a member's own scale (kappa, say) to the mean cosine of its error, which is 0 to 1."""
    curve = _by_length(vectors, truth, lambda errors: np.cos(errors).mean())
    return curve._replace(values=np.maximum.accumulate(np.maximum(curve.values, 0.01)).tolist())


def fit_radius(vectors: np.ndarray, truth: np.ndarray) -> Curve:
    """From a vector's length to the angle that holds the truth 68% of the time."""
    return _by_length(vectors, truth, lambda errors: np.quantile(errors, COVERAGE))
