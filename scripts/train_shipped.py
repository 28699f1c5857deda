"""Train and blend the shipped ensemble: python scripts/train_shipped.py FOLDER [MEMBER...]

It resumes where it was interrupted. Naming members trains only those, so that several processes
can share the work. To ship the result, copy FOLDER/ensemble into weights/.
"""

import os
import sys
from pathlib import Path
from typing import Any

import kit

INPUTS = {"selection": "first-light", "features": "fitted", "pulses": 192, "max_pulses": 192}
SETTINGS = {"step_events": 384, "optimizer": "muon", "learning_rate": 0.005, "weight_decay": 0.03}
SETTINGS |= {"validations": 3, "validation_events": 10_000}
ATTENTION = {"width": 128, "heads": 4, "hidden": 256, "embedding_hidden": 128, "registers": 0}
GRAPH = {"layers": 3, "neighbours": 5, "first_hidden": 96, "hidden": 96, "post_hidden": 192}
# Each member's recipe, pulses in a batch, steps in each stage, and network.
MEMBERS: dict[str, tuple[str, int, tuple[int, int], dict[str, Any]]] = {
    "transformer": ("iseecube-small", 3_072, (3_000, 6_000), {"depths": [4], **ATTENTION}),
    "lstm": ("lstm-small", 6_144, (2_200, 4_800), {"width": 64, "embedding": 96}),
    "dynedge": ("dynedge-small", 3_072, (1_200, 2_800), {"width": 96, **GRAPH}),
}


def surveyed_geometry() -> Path | None:
    reference = Path(os.environ.get("KIT_REFERENCE_DATA", "-"), "competition-sample")
    path = Path(os.environ.get("GEOMETRY") or reference / "sensor_geometry.csv")
    if os.environ.get("GEOMETRY") or path.exists():
        return path
    print("No GEOMETRY=sensor_geometry.csv was given: every stage uses the built-in geometry.")
    return None


def simulated(folder: Path, events: int, file_events: int, **options: Any) -> Path:
    if not folder.exists():
        kit.simulate(folder, events, 0, file_events=file_events, **options)
    return folder


def train(folder: Path, name: str, geometry: Path | None) -> None:
    """A stage at a constant rate on the built-in geometry, then a falling one on the surveyed."""
    recipe, tokens, steps, network = MEMBERS[name]
    first, last = folder / f"{name}-1.safetensors", folder / f"{name}.safetensors"
    start = {"schedule": "constant", "head_widths": [256, 128], **INPUTS, **network}
    stages: list[tuple[Path, Path | None, dict[str, Any]]] = [
        (first, None, {"recipe": recipe, **start}),
        (last, geometry, {"recipe": "finetune", "init": first}),
    ]
    for stage, (out, layout, own) in enumerate(stages, 1):
        options = {"seed": 1000 + stage, "geometry": layout, "varied": True}
        data = simulated(folder / f"data-{stage}", 3_000_000, 100_000, **options)
        settings: dict[str, Any] = {"steps": steps[stage - 1], "tokens": tokens, **SETTINGS}
        kit.train(data=data, out=out, resume=True, **settings, **own)


def main(folder: Path, names: list[str]) -> None:
    geometry = surveyed_geometry()
    for name in names or MEMBERS:
        train(folder, name, geometry)
    if not names:
        data = simulated(folder / "data-blend", 150_000, 50_000, seed=1000, geometry=geometry)
        files = [folder / f"{name}.safetensors" for name in MEMBERS]
        print(kit.blend(files, data, out=folder / "ensemble"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
