"""Set simulated events against the competition's first batch: python scripts/compare_simulator.py

It needs that batch's statistics in KIT_REFERENCE_DATA, and writes docs/simulator.png.
"""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import kit

FIGURE = Path(__file__).resolve().parent.parent / "docs" / "simulator.png"


def main(reference: Path) -> None:
    real = pd.read_parquet(reference / "batch1-statistics" / "events.parquet")
    events = kit.simulate_events(len(real), seed=2027)
    starts, ends = events.offsets[:-1], events.offsets[1:]
    durations = events.time[ends - 1] - events.time[starts]
    columns = {"pulses": events.counts, "duration_ns": durations}
    simulated = pd.DataFrame(columns | {"zenith": kit.to_angles(events.truth)[1]})

    count, duration, upward = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")[1]
    edges = np.geomspace(15, 150_000, 45).round() - 0.5
    for label, table in [("competition, batch 1", real), ("simulated", simulated)]:
        count.hist(table.pulses, edges.tolist(), histtype="step", label=label)
        duration.hist(table.duration_ns / 1e3, 60, range=(4, 34), histtype="step")
        labelled = table.dropna()
        groups = pd.cut(labelled.pulses, [0, 50, 70, 100, 200, 1_000, 5_000, np.inf])
        rising = (labelled.zenith > np.pi / 2).groupby(groups)
        upward.errorbar(labelled.pulses.groupby(groups).median(), rising.mean(), rising.sem())
        print(label, table.describe([0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999]), sep="\n")
    count.set(xscale="log", yscale="log", xlabel="pulses in an event", ylabel="events")
    duration.set(yscale="log", xlabel="duration (µs)", ylabel="events")
    upward.set(xscale="log", xlabel="pulses in an event", ylabel="up-going share", ylim=(0, 0.7))
    count.legend()
    plt.savefig(FIGURE, dpi=90)

    auxiliary = np.add.reduceat(events.auxiliary, starts, dtype=int) / events.counts
    print(f"auxiliary: {auxiliary.mean():.3f} of an event, {events.auxiliary.mean():.3f} of all")
    print("charge quartiles:", np.percentile(events.charge, [25, 50, 75]))
    print("line fits:", [kit.score(kit.line_fit(events, n), events.truth) for n in (False, True)])


if __name__ == "__main__":
    main(Path(os.environ["KIT_REFERENCE_DATA"]))
