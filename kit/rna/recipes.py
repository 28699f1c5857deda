"""Named starting points for the RNA network."""

from dataclasses import replace
from typing import Any

from kit.models.base import Model
from kit.rna.features import Features
from kit.rna.network import Network
from kit.training.recipes import Recipe
from kit.training.settings import Settings

SMALL = Settings(
    steps=1_000, loss="error-aware", step_events=24, optimizer="muon", learning_rate=6e-3,
    weight_decay=0.1, validations=5,
)  # fmt: skip
FULL = replace(SMALL, steps=200_000, step_events=128, learning_rate=2e-3, ema=0.999, validations=50)
RECIPES = {
    "small": Recipe(
        Network.architecture, {"width": 64, "stages": 1, "pairing": True}, Features(), SMALL
    ),
    "full": Recipe(Network.architecture, {}, Features(), FULL),
}


def build(**changes: Any) -> Model:
    """An untrained small model, for instance `build(profiles="exact", width=96)`."""
    return RECIPES["small"].changed(**changes).build()
