"""Score against training time, for a small recipe of each family. It draws docs/training_time.png.

python -m benchmarks.curves

Each point is a whole run with a schedule of its own, without the simulator's flag for background.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt

import kit
from kit.data.folder import UNRELATED_FILE

FAMILIES = ("sensor-transformer", "iseecube", "dynedge", "icemix", "lstm")
SECONDS = (15, 30, 60)
FIGURE = Path(__file__).resolve().parent.parent / "docs/training_time.png"


def main(folder: Path) -> None:
    data = kit.simulate(folder / "data", 160_000, 0)
    (data.path / UNRELATED_FILE).unlink()
    events = kit.simulate_events(10_000, seed=2028)
    options: dict[str, Any] = {"validations": 1, "validation_events": 200, "quiet": True}
    ax = plt.subplots(figsize=(7, 4.2), layout="constrained")[1]
    for recipe in (f"{family}-small" for family in FAMILIES):
        kit.predict(kit.build(recipe), events[:500])  # numba compiles off the clock
        scores = []
        for seconds in SECONDS:
            out = folder / f"{recipe}-{seconds}"
            run = kit.train(recipe, data.path, out=out, minutes=seconds / 60, **options)
            scores.append(kit.score(kit.predict(run, events), events.truth))
        print(recipe, *(f"{score:.3f}" for score in scores), flush=True)
        ax.semilogx(SECONDS, scores, "o-", label=recipe)
    ax.axhline(kit.score(kit.line_fit(events), events.truth), c="k", ls="--", label="line fit")
    ax.set(xlabel="training time (s)", ylabel="mean angular error (rad)")
    ax.set(title=f"{len(events):,} simulated events")
    ax.set_xticks(SECONDS, map(str, SECONDS))
    ax.minorticks_off()
    ax.legend()
    plt.savefig(FIGURE, dpi=100)


with TemporaryDirectory() as temporary:
    main(Path(temporary))
