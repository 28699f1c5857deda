"""Train the shipped weights: python scripts/train_shipped.py FOLDER [START]

START is a model file to go on from, such as the shipped transformer.
A run resumes where it was interrupted. To ship the result, copy FOLDER/ensemble into weights/.
"""

import os
import sys
from pathlib import Path
from typing import Any

import kit

NETWORK: dict[str, Any] = {"blocks": 4, "width": 128, "heads": 4, "hidden": 256, "block": "post"}
NETWORK |= {"embedding_hidden": 128, "head_widths": [256, 128], "turn": False, "fit_steps": 2}
NETWORK |= {"pulses": 192, "max_pulses": 384}
SETTINGS: dict[str, Any] = {"tokens": 2_048, "step_events": 512, "ema": 0.995, "augment": "resplit"}
SETTINGS |= {"validation_events": 4_000, "resume": True}
SEED, EVENTS, STEPS, PROCESSES = 1004, 2_000_000, 1_730, 2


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


def main(folder: Path, start: str | None) -> None:
    varied = simulated(folder / "data-varied", EVENTS, seed=SEED, varied=True)
    first = kit.load(start) if start else kit.build("sensor-transformer", **NETWORK)
    muon: Any = {"optimizer": "muon", "learning_rate": 0.0008, "weight_decay": 0.03}
    muon |= {"steps": STEPS, "validations": 3, "seed": 2, "processes": PROCESSES}
    model: Any = kit.train(
        first, varied, out=folder / "varied.safetensors", **muon, **SETTINGS
    ).model

    # The chance of background depends on the mix of events, so the last layer meets the usual one.
    usual, out = (
        simulated(folder / "data-usual", 200_000, seed=1000),
        folder / "transformer.safetensors",
    )
    model.requires_grad_(False).head.out.requires_grad_(True)
    kit.train(model, usual, out=out, steps=150, learning_rate=0.001, validations=1, **SETTINGS)
    print(kit.blend(out, usual, out=folder / "ensemble", caps=[384], events=10_000))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
