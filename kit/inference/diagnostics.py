"""Look past the mean score."""

from dataclasses import replace

import numpy as np

from kit.data.events import Events
from kit.directions import to_angles

OVERLAP_BINS = 50
ANGLE_RANGES = {"azimuth": (0, 2 * np.pi), "zenith": (0, np.pi)}


def interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and the half-width of its 95% confidence interval."""
    return float(values.mean()), float(1.96 * values.std() / np.sqrt(max(len(values) - 1, 1)))


def angle_errors(vectors: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    azimuth, zenith = np.abs(np.subtract(to_angles(vectors), to_angles(truth)))
    around = np.minimum(azimuth, 2 * np.pi - azimuth)
    return {"azimuth error": float(around.mean()), "zenith error": float(zenith.mean())}


def overlap_ratio(predicted: np.ndarray, true: np.ndarray, angle: str) -> float:
    """The share of the true angles' histogram that the predicted angles' histogram covers."""
    ours, theirs = (
        np.histogram(a, OVERLAP_BINS, ANGLE_RANGES[angle])[0] for a in (predicted, true)
    )
    return float(np.minimum(ours, theirs).sum() / theirs.sum())


def with_time_noise(events: Events, nanoseconds: float, seed: int = 0) -> Events:
    """Every pulse's time moved at random, as the hosts did to test the winners' robustness."""
    noise = np.random.default_rng(abs(seed)).standard_normal(len(events.time), np.float32)
    time = events.time + np.float32(nanoseconds) * noise
    # One key sorts by event and then by time; it is nearly in order, which a stable sort exploits.
    span = float(time.max(initial=0) - time.min(initial=0)) + 1
    order = np.argsort(
        np.repeat(np.arange(len(events)) * span, events.counts) + time, kind="stable"
    )
    moved = {name: getattr(events, name)[order] for name in ("sensor", "charge", "auxiliary")}
    return replace(events, time=time[order], **moved)
