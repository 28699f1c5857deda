"""Train the shipped weights: python scripts/train_shipped.py FOLDER [START]

START is a model file to go on from: the shipped transformer of this or of an earlier version.
A run resumes where it was interrupted. To ship the result, copy FOLDER/ensemble into weights/.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch

import kit

NETWORK: dict[str, Any] = {"blocks": 4, "width": 128, "heads": 4, "hidden": 256, "block": "post"}
NETWORK |= {"embedding_hidden": 128, "head_widths": [256, 128], "turn": False, "fit_steps": 2}
NETWORK |= {"pulses": 192, "max_pulses": 384}
SETTINGS: dict[str, Any] = {"tokens": 2_048, "step_events": 256, "augment": "resplit"}
SETTINGS |= {"validation_events": 4_000, "resume": True}
SEED, EVENTS, STEPS = 1003, 1_000_000, 3_800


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


@torch.no_grad()
def starting_model(file: str | None) -> kit.Model:
    """An `iseecube` of the same sizes hands over all its weights; what it lacks starts at zero."""
    model: Any = kit.build("sensor-transformer", **NETWORK)
    if file is None:
        return model
    parent = kit.load(file)
    if parent.architecture == model.architecture:
        return parent
    weights = model.state_dict()
    for name, old in parent.state_dict().items():
        if name == "embed.first.weight":
            old = torch.nn.functional.pad(old, (0, model.inputs.width - old.shape[1]))
            old = old[:, model.shown]
        new = weights[name.replace("encoders.0", "blocks").replace("tokens", "token")].zero_()
        new[tuple(map(slice, old.shape))] = old
    model.card, model.card_checksum, model.detector = parent.card, model.checksum(), parent.detector
    return model


def main(folder: Path, start: str | None) -> None:
    varied = simulated(folder / "data-varied", EVENTS, seed=SEED, varied=True)
    muon: Any = {
        "optimizer": "muon",
        "learning_rate": 0.0015,
        "weight_decay": 0.03,
        "validations": 6,
    }
    out = folder / "varied.safetensors"
    model: Any = kit.train(
        starting_model(start), varied, out=out, steps=STEPS, **muon, **SETTINGS
    ).model

    # The chance of background depends on the mix of events, so the last layer meets the usual one.
    usual, out = (
        simulated(folder / "data-usual", 200_000, seed=1000),
        folder / "transformer.safetensors",
    )
    model.requires_grad_(False).head.out.requires_grad_(True)
    kit.train(model, usual, out=out, steps=300, learning_rate=0.001, validations=1, **SETTINGS)
    print(kit.blend(out, usual, out=folder / "ensemble", caps=[384], events=10_000))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
