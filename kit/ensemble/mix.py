"""An ensemble, and how it turns whatever its members answered into one vector per event."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kit.data.splits import Selection
from kit.ensemble.calibration import UNIT_LENGTH, Curve

if TYPE_CHECKING:
    from kit.ensemble.combiners import Stack, Vote
    from kit.models.base import Model

DRAWS = 4


@dataclass(frozen=True)
class Member:
    """A model at a pulse cap. `lengths` brings its vectors to the common scale, if they are not."""

    path: Path
    model: "Model"
    pulses: int
    draws: int = DRAWS
    lengths: Curve | None = None

    @property
    def name(self) -> str:
        return f"{self.path.stem} @ {self.pulses}"

    def scaled(self, vectors: np.ndarray) -> np.ndarray:
        return self.lengths.rescale(vectors) if self.lengths else vectors


@dataclass
class Ensemble:
    """Members come most valuable first, and `weights[k]` blends the first k + 1 of them.

    With no members at all, it is the line fit.
    """

    members: list[Member] = field(default_factory=list)
    weights: list[list[float]] = field(default_factory=list)
    combiner: "Vote | Stack | None" = None
    rotations: bool = False
    radius: Curve | None = None
    fitted_on: Selection | None = None

    def mix(self, vectors: np.ndarray) -> np.ndarray:
        """(members, events, 3), NaN where a member gave no answer -> (events, 3), 0 where none did.

        Vectors are added as they are: an unsure member's short vector counts for little.
        """
        if not self.members:
            return np.zeros(vectors.shape[1:], np.float32)
        answered = np.isfinite(vectors).all(axis=2)
        vectors = np.where(answered[..., None], vectors, 0)
        count = len(self.members)
        table = np.array([[*row, *[0] * (count - len(row))] for row in [[], *self.weights]])
        # Any other set than the first k has no fit of its own: its members all count positively.
        others = np.maximum(table[-1], 0.01)[:, None] * answered
        others /= others.sum(axis=0).clip(min=1e-9)
        first_k = (answered[:-1] >= answered[1:]).all(axis=0)
        weights = np.where(first_k, table[answered.sum(axis=0)].T, others)
        mixed = np.einsum("me,mei->ei", weights.astype(np.float32), vectors)
        if self.combiner:
            complete = answered.all(axis=0)
            mixed[complete] = self.combiner(vectors[:, complete], table[-1])
        return mixed

    def has_seen(self, events: Selection) -> list[str]:
        """A warning for each member, and for the blend, that has learnt from these events."""
        learners = {str(member.path): member.model.trained_on for member in self.members}
        if self.fitted_on:
            learners["The blend"] = [self.fitted_on]
        return [
            f"WARNING: {name} was trained on these events ({events}), so its score is too good."
            for name, seen in learners.items()
            if any(events.overlaps(selection) for selection in seen)
        ]


def average(members: list[Member], rotations: bool = False) -> Ensemble:
    """Equal weights, fitted on nothing. If any lengths are on their own scale, of unit vectors."""
    if any(member.model.card.get("own_scale") for member in members):
        members = [replace(member, lengths=UNIT_LENGTH) for member in members]
    return Ensemble(members, equal_weights(len(members)), rotations=rotations)


def equal_weights(count: int) -> list[list[float]]:
    return [[1 / size] * size for size in range(1, count + 1)]
