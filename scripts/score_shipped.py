"""The figures of the model card: python scripts/score_shipped.py [EARLIER_WEIGHTS]

It needs IceCube's events in KIT_REFERENCE_DATA, and draws docs/brightness.png and sky_map.png.
"""

import os
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import kit
from kit.inference.evaluate import interval

DOCS = Path(__file__).resolve().parent.parent / "docs"
EDGES = [0, 45, 60, 80, 120, 200, 400, 1_000, 3_000, np.inf]


def scored(events: kit.Events, earlier: str | None) -> pd.DataFrame:
    """The shipped weights' table, with each method's error."""
    began = time.monotonic()
    table = kit.reconstruct(events).assign(pulses=events.counts)
    print(f"\n{len(events):,} events: {time.monotonic() - began:.0f} s")
    answers = {"shipped": kit.to_vectors(table.azimuth, table.zenith)}
    if earlier:
        began, answers["earlier"] = time.monotonic(), kit.predict(earlier, events)
        print(f"the earlier weights: {time.monotonic() - began:.0f} s")
    answers["plain line fit"] = kit.line_fit(events, neighbours=False)
    return table.assign(**{k: kit.angular_error(v, events.truth) for k, v in answers.items()})


def summarise(name: str, table: pd.DataFrame) -> None:
    methods = table.columns[list(table).index("shipped") :]
    print(f"{name} ({len(table):,}):", table[methods].agg(["mean", "median"]).round(4), sep="\n")
    print("95% within {1:.4f}".format(*interval(table.shipped.to_numpy())))
    if "earlier" in table:
        print("gain {:.4f} ± {:.4f}".format(*interval((table.earlier - table.shipped).to_numpy())))
    for radius in ("radius_68", "radius_90"):
        held, size = (table.shipped <= table[radius]).mean(), np.degrees(table[radius].median())
        print(f"{radius} holds {held:.1%}; its median is {size:.2f} degrees")


def first_batch(folder: Path) -> kit.Events:
    data = kit.open_data(folder)
    return data.batch("train", data.batch_ids("train")[0])


def main(reference: Path, earlier: str | None) -> None:
    summarise("low energy", scored(first_batch(reference / "deepcore-simulation"), earlier))
    alerts = first_batch(reference / "detector-alerts")
    info = pd.read_csv(reference / "detector-alerts/event_info.csv", index_col="event_id")
    summarise("alert tracks", scored(alerts[info.is_track[alerts.event_id].to_numpy()], earlier))

    events = kit.simulate_events(40_000, seed=2027, geometry=alerts.geometry)
    table = scored(events, earlier)
    related = table[~np.asarray(events.unrelated)]
    summarise("simulated", table)
    summarise("not background", related)
    for low, high in [(0, 200), (200, 1_000), (1_000, np.inf)]:
        summarise(f"from {low} pulses", table[table.pulses.between(low, high, "left")])
    chances = table[["background"]].assign(share=events.unrelated)
    for tenths in (np.ceil(10 * table.background), pd.qcut(table.background, 10)):
        print(chances.groupby(tenths).mean().round(3))

    ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")[1]
    medians = related.groupby(pd.cut(related.pulses, EDGES)).median()
    labels = {
        "plain line fit": "plain line fit",
        "earlier": "earlier weights",
        "shipped": "shipped weights",
    }
    for column in filter(medians.columns.__contains__, labels):
        ax.loglog(medians.pulses, np.degrees(medians[column]), "o-", label=labels[column])
    ax.set(xlabel="pulses in an event", ylabel="median error (degrees)")
    ax.set(title="Simulated events, background left out")
    ax.yaxis.set_major_formatter("{x:g}")
    ax.legend()
    plt.savefig(DOCS / "brightness.png", dpi=90)

    typical = related.pulses.between(300, 600) & (related.shipped < related.radius_90)
    shown = related[typical & (related.background < 0.01)].radius_68.sort_values().index
    kit.plots.sky_map(events, event_id=shown[len(shown) // 4])
    plt.savefig(DOCS / "sky_map.png", dpi=80)


if __name__ == "__main__":
    main(Path(os.environ["KIT_REFERENCE_DATA"]), sys.argv[1] if len(sys.argv) > 1 else None)
