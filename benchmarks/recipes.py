"""The small recipes at equal training time: python -m benchmarks.recipes [MINUTES]"""

import sys
import tempfile
from pathlib import Path

import kit
from kit.inference.evaluate import interval

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
data = kit.open_data()
events = kit.split(data).report.read(data, 20_000)
baseline = kit.angular_error(kit.line_fit(events), events.truth)
print(
    f"{minutes:g} minutes each; {len(events):,} held-out {data}; line fit {baseline.mean():.3f}\n"
)
print("| recipe | weights | events seen | score | gain on the line fit |\n|---|--:|--:|--:|--:|")
for name in (name for name in kit.RECIPES if name.endswith("-small")):
    with tempfile.TemporaryDirectory() as folder:
        run = kit.train(
            name, data, out=Path(folder) / name, minutes=minutes, validations=1, quiet=True
        )
    errors = kit.angular_error(kit.predict(run.model, events), events.truth)
    gain, within = interval(baseline - errors)
    counts = sum(p.numel() for p in run.model.parameters()), run.history.events.max()
    cells = [
        f"`{name}`",
        *(f"{n:,}" for n in counts),
        f"{errors.mean():.3f}",
        f"{gain:.3f} ± {within:.3f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
