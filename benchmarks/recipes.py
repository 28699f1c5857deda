"""The small recipes, and the sensor transformer without each of its ideas, at equal training time.

python -m benchmarks.recipes [MINUTES]

Training goes without the simulator's flag for background, as it must on the competition's data.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import kit
from kit.data.folder import UNRELATED_FILE
from kit.inference.evaluate import interval

SENSOR, MINUTES = "sensor-transformer-small", float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
FITTED = {"recipe": "iseecube-small", "selection": "first-light", "features": "fitted"}
WHOLE: dict[str, Any] = {"fit_steps": 1}  # the small recipe itself has no least-squares step
RUNS: dict[str, dict[str, Any]] = {
    "the small sensor transformer with every idea": WHOLE,
    "without later pulses": WHOLE | {"hide": ["pulse_", "quartile_"]},
    "without fitted features": WHOLE | {"hide": ["track_", "point_", "hit_"]},
    "with the post-norm block": WHOLE | {"block": "post"},
    "without turning": WHOLE | {"turn": False},
    "with the vector head": WHOLE | {"head": "vector"},
    **{f"`{name}`": {"recipe": name} for name in kit.RECIPES if name.endswith("-small")},
    "`iseecube-small`, first light, fitted": FITTED,
    "the same, four times as long": FITTED | {"minutes": 4 * MINUTES},
    f"`{SENSOR}`, twice as long": {"minutes": 2 * MINUTES},
}


def main(folder: Path) -> None:
    kit.simulate(folder / "data", 400_000, 0)
    (folder / "data" / UNRELATED_FILE).unlink()
    events = kit.simulate_events(40_000, seed=2028)
    bright, first = events.counts >= 1_000, None
    print(
        f"{MINUTES:g} minutes each. Line fit: {kit.score(kit.line_fit(events), events.truth):.3f}\n"
    )
    print("| | weights | events seen | score | minus the first | median, 1,000+ pulses |")
    print("|---|--:|--:|--:|--:|--:|")
    for number, (name, changes) in enumerate(RUNS.items()):
        options: dict[str, Any] = {"recipe": SENSOR, "minutes": MINUTES} | changes
        options |= {"validations": 1, "validation_events": 200, "quiet": True}
        if not number:  # numba compiles off the clock
            kit.predict(kit.build(SENSOR), events[:100])
        run = kit.train(data=folder / "data", out=folder / str(number), **options)
        errors = kit.angular_error(kit.predict(run.model, events), events.truth)
        first = errors if first is None else first
        counts = sum(p.numel() for p in run.model.parameters()), run.history.events.max()
        cells = [name, *(f"{count:,}" for count in counts), f"{errors.mean():.3f}"]
        cells += [
            "{:+.3f} ± {:.3f}".format(*interval(errors - first)),
            f"{np.median(errors[bright]):.3f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


with TemporaryDirectory() as temporary:
    main(Path(temporary))
