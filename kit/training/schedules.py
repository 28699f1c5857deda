"""The learning rate, as a share of its peak."""

import math
from collections.abc import Sequence

WARM_UP = 0.03
PATIENCE, DROP = 2, 0.5


def rate_factor(schedule: str, progress: float, scores: Sequence[float] = ()) -> float:
    """At `progress` from 0 to 1, given the validation scores so far."""
    if schedule == "one-cycle":
        rising = progress < 0.1
        phase, floor = (1 - progress / 0.1, 0.04) if rising else ((progress - 0.1) / 0.9, 1e-4)
        return floor + (1 - floor) * (1 + math.cos(math.pi * phase)) / 2
    warm = min(1.0, 0.1 + 0.9 * progress / WARM_UP)
    if schedule == "linear":
        return warm * (1 - progress)
    return warm * DROP ** (_plateaus(scores) if schedule == "plateau" else 0)


def _plateaus(scores: Sequence[float]) -> int:
    """How often the score has failed to improve `PATIENCE` times running."""
    best, waited, plateaus = math.inf, 0, 0
    for score in scores:
        best, waited = (score, 0) if score < best else (best, waited + 1)
        if waited == PATIENCE:
            waited, plateaus = 0, plateaus + 1
    return plateaus
