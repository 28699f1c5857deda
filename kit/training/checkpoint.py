"""A run's place in its schedule, and the one file from which it resumes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from kit.errors import KitError
from kit.files import writing
from kit.models.files import read_tensors, write_tensors
from kit.training.learner import Learner

CHECKPOINT, BEST, HISTORY = "last.checkpoint", "best.safetensors", "history.csv"
COLUMNS = ["step", "events", "minutes", "learning_rate", "loss", "score"]


@dataclass
class Progress:
    identity: dict[str, Any]  # all that must stay the same for a run to be the same run
    resolved: dict[str, int]  # settings that were left to the device on which the run began
    step: int = 0
    events: int = 0
    seconds: float = 0.0
    share: float = 0.0  # of the schedule
    position: tuple[int, int] = (0, 0)  # in the stream
    losses: tuple[float, int] = (0.0, 0)  # their sum and number since the last validation
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best validation

    @property
    def scores(self) -> list[float]:
        return [row["score"] for row in self.history]

    @property
    def loss(self) -> float:
        return self.losses[0] / self.losses[1] if self.losses[1] else math.nan

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.history, columns=COLUMNS)


def save_checkpoint(folder: Path, progress: Progress, learner: Learner) -> None:
    values, groups = learner.state()
    plain = {name: value for name, value in vars(progress).items() if name != "best"}
    groups["best"] = progress.best
    flat = {
        f"{group}/{name}": t for group, tensors in groups.items() for name, t in tensors.items()
    }
    folder.mkdir(exist_ok=True)
    write_tensors(folder / CHECKPOINT, "checkpoint", {"progress": plain, "learner": values}, flat)
    with writing(folder / HISTORY) as temporary:
        progress.table().to_csv(temporary, index=False)


def load_checkpoint(folder: Path, identity: dict[str, Any], learner: Learner) -> Progress:
    """Put the saved state into `learner`, unless the run's settings have changed."""
    header, flat = read_tensors(folder / CHECKPOINT, "checkpoint")
    saved = header["progress"]["identity"]
    changes = [
        f"{name} was {saved.get(name)} and is now {identity.get(name)}"
        for name in sorted(saved.keys() | identity.keys())
        if saved.get(name) != identity.get(name)
    ]
    if changes:
        raise KitError(
            f"Cannot resume {folder}, as its settings differ: {'; '.join(changes)}. New "
            "settings make a new run: give it another name (--init starts it from this model)."
        )
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in flat.items():
        group, name = key.split("/", 1)
        groups[group][name] = tensor
    learner.restore(header["learner"], groups)
    return Progress(**header["progress"], best=groups["best"])
