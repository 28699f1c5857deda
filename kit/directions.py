"""Angles, vectors and the metric. A direction points to where the neutrino came from."""

import numpy as np
from numpy.typing import ArrayLike

# The answer when an event says nothing. With directions spread evenly, any guess is as good.
GUESS = np.array([1.0, 0.0, 0.0])


def to_vectors(azimuth: ArrayLike, zenith: ArrayLike) -> np.ndarray:
    """Unit vectors, (..., 3), from angles in radians."""
    azimuth, zenith = np.asarray(azimuth, float), np.asarray(zenith, float)
    across = np.sin(zenith)
    return np.stack([np.cos(azimuth) * across, np.sin(azimuth) * across, np.cos(zenith)], axis=-1)


def length(vectors: ArrayLike) -> np.ndarray:
    vectors = np.asarray(vectors, float)
    return np.sqrt(np.einsum("...i,...i", vectors, vectors))


def has_direction(vectors: ArrayLike) -> np.ndarray:
    """False for a vector that is zero or not finite."""
    lengths = length(vectors)
    return np.isfinite(lengths) & (lengths > 0)


def unit(vectors: ArrayLike) -> np.ndarray:
    """Unit vectors; one without a direction becomes `GUESS`."""
    vectors = np.where(has_direction(vectors)[..., None], vectors, GUESS)
    return vectors / length(vectors)[..., None]


def to_angles(vectors: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Azimuth in [0, 2 pi] and zenith in [0, pi], always finite."""
    x, y, z = np.moveaxis(unit(vectors), -1, 0)
    return np.arctan2(y, x) % (2 * np.pi), np.arctan2(np.hypot(x, y), z)


def angular_error(vectors: ArrayLike, truth: ArrayLike) -> np.ndarray:
    """The angle in radians between each pair of vectors, whatever their lengths."""
    return np.arccos(np.einsum("...i,...i", unit(vectors), unit(truth)).clip(-1, 1))


def score(vectors: ArrayLike, truth: ArrayLike) -> float:
    """The competition's metric: the mean angular error. Guessing scores pi / 2."""
    return float(angular_error(vectors, truth).mean())


def turn(vectors: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate vectors or positions about the vertical axis."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (vectors @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])).astype(vectors.dtype)
