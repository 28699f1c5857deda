"""Train and blend the shipped ensemble: python scripts/train_shipped.py FOLDER

It resumes where it was interrupted. To ship the result, copy FOLDER/ensemble into weights/.
"""

import sys
from pathlib import Path
from typing import Any

import kit

COMMON = {"pulses": 80, "max_pulses": 160, "head_widths": [256, 128], "step_events": 256}
SETTINGS = {"learning_rate": 0.006, "weight_decay": 0.03, "validation_events": 10_000}
GRAPH = {"layers": 3, "neighbours": 5, "first_hidden": 64, "hidden": 64, "post_hidden": 128}
ATTENTION = {"width": 64, "heads": 2, "hidden": 128, "embedding_hidden": 64}
MEMBERS: dict[str, tuple[str, dict[str, Any]]] = {
    "dynedge": ("dynedge-small", {"steps": 8_000, "width": 64, **GRAPH}),
    "lstm": ("lstm-small", {"steps": 7_000, "width": 64, "embedding": 64}),
    "transformer": ("iseecube-small", {"steps": 5_000, "depths": [4], "norm": "pre", **ATTENTION}),
}


def main(folder: Path) -> None:
    data = folder / "data"
    if not data.exists():
        kit.simulate(data, train_events=3_000_000, test_events=0, seed=1000)
    files = [folder / f"{name}.safetensors" for name in MEMBERS]
    for file, (recipe, changes) in zip(files, MEMBERS.values(), strict=True):
        kit.train(recipe, data, out=file, resume=True, **COMMON, **SETTINGS, **changes)
    print(kit.blend(files, data, out=folder / "ensemble", caps=[160], events=50_000))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
