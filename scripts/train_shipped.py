"""Train the shipped weights: python scripts/train_shipped.py FOLDER [START]

START is a model file for the first member to go on from, such as transformer.safetensors.
A run resumes where it was interrupted. To ship the result, copy FOLDER/ensemble into weights/.
"""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kit
from kit.data.sensors import first_light
from kit.training.train import UNRELATED_KEPT

NETWORK: dict[str, Any] = {"blocks": 4, "width": 128, "heads": 4, "hidden": 256, "block": "post"}
NETWORK |= {"embedding_hidden": 128, "head_widths": [256, 128], "turn": False, "fit_steps": 2}
NETWORK |= {"pulses": 192, "max_pulses": 384}
# The second member is built differently, so that it errs differently.
TURNING = NETWORK | {"width": 96, "heads": 3, "block": "modern", "turn": True}
SETTINGS: dict[str, Any] = {"tokens": 2_048, "step_events": 768, "ema": 0.98, "augment": "resplit"}
SETTINGS |= {"loss": "vector-norm", "validations": 1, "validation_events": 1_000, "resume": True}
MUON: dict[str, Any] = {"optimizer": "muon", "weight_decay": 0.03, "processes": 2}


class Round(NamedTuple):
    """A pass or so over events of its own. Its rates are shares of the peak learning rate."""

    seed: int
    events: int
    steps: int
    first_rate: float
    last_rate: float

    def rate(self, done: float) -> float:
        return self.first_rate + done * (self.last_rate - self.first_rate)


ROUNDS = [
    Round(1003, 1_000_000, 850, 1.0, 0.8),
    Round(1005, 1_500_000, 970, 0.8, 0.5),
    Round(1004, 2_000_000, 1_520, 0.5, 0.0),
]


def favour_dim_neutrinos(events: kit.Events) -> np.ndarray:
    """Events of few sensors cost the least, and hold most of the error."""
    by_size = (24 / first_light(events).counts.clip(min=1)).clip(0.35, 1)
    return by_size * np.where(np.asarray(events.unrelated), UNRELATED_KEPT, 1)


def surveyed_geometry() -> Path | None:
    reference = Path(os.environ.get("KIT_REFERENCE_DATA", "-"), "competition-sample")
    path = Path(os.environ.get("GEOMETRY") or reference / "sensor_geometry.csv")
    if os.environ.get("GEOMETRY") or path.exists():
        return path
    print("No GEOMETRY=sensor_geometry.csv was given: training on the built-in geometry.")
    return None


def simulated(folder: Path, events: int, **options: Any) -> Path:
    if not folder.exists():
        kit.simulate(folder, events, 0, file_events=25_000, geometry=surveyed_geometry(), **options)
    return folder


def train_round(model: kit.Model, folder: Path, seed: int, events: int, **own: Any) -> kit.Model:
    data = simulated(folder / f"data-{seed}", events, seed=seed, varied=True)
    own |= {"out": folder / f"round-{seed}.safetensors", "seed": seed}
    run = kit.train(model, data, event_weight=favour_dim_neutrinos, **own, **MUON, **SETTINGS)
    return run.model


def first_member(folder: Path, start: str | None) -> kit.Model:
    model = kit.load(start) if start else kit.build("sensor-transformer", **NETWORK)
    for stage in ROUNDS:
        own = {"steps": stage.steps, "schedule": stage.rate, "learning_rate": 0.002}
        model = train_round(model, folder, stage.seed, stage.events, **own)
    return model


def second_member(folder: Path) -> kit.Model:
    model = kit.build("sensor-transformer", **TURNING)
    own = {"steps": 4_865, "schedule": "linear", "learning_rate": 0.003}
    return train_round(model, folder, 1011, 2_000_000, **own)


def finish_head(model: Any, usual: Path, out: Path) -> Path:
    """The rounds drew too little background. How sure to be is learnt last, on the usual mix."""
    model.requires_grad_(False).head.requires_grad_(True)
    own: dict[str, Any] = {"steps": 150, "learning_rate": 0.001}
    model = kit.train(model, usual, out=out.with_stem(f"{out.stem}-head"), **own, **SETTINGS).model

    # The vector-norm loss cares little where a short vector points, so the head ends on the angle.
    model.requires_grad_(False).head.requires_grad_(True)
    own = {"loss": "angle+vector-norm", "steps": 70, "learning_rate": 0.0003, "seed": 1, "ema": 0.9}
    kit.train(model, usual, out=out, **SETTINGS | own)
    return out


def main(folder: Path, start: str | None) -> None:
    usual = simulated(folder / "data-usual", 200_000, seed=1000)
    members = [
        finish_head(first_member(folder, start), usual, folder / "transformer.safetensors"),
        finish_head(second_member(folder), usual, folder / "turning.safetensors"),
    ]
    print(kit.blend(members, usual, out=folder / "ensemble", caps=[384], draws=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
