"""The lessons' figures. Each function draws one; `plt.savefig` after it keeps it."""

from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from kit.data.events import Events
from kit.data.geometry import Geometry
from kit.directions import angular_error, unit
from kit.inference.evaluate import ANGLE_RANGES, OVERLAP_BINS, Evaluation
from kit.inference.submit import Report

ERROR = "mean angular error (rad)"
GREY = "0.65"
MOST_MARKERS = 5_000  # more would only hide one another


def _panels(count: int = 1, width: float = 6.5, height: float = 3.8, **options: Any) -> Any:
    return plt.subplots(1, count, figsize=(width, height), layout="constrained", **options)[1]


def detector(geometry: Geometry) -> None:
    """The sensors, from above and from the side."""
    above, side = _panels(2, 9.5, 4.4)
    for label, chosen in [("main array", ~geometry.deepcore), ("DeepCore", geometry.deepcore)]:
        x, y, z = geometry.xyz[chosen].T
        above.scatter(x, y, s=16, label=label)
        side.scatter(x, z, s=1)
    above.set(title="From above", xlabel="x (m)", ylabel="y (m)", aspect="equal")
    side.set(title="From the side", xlabel="x (m)", ylabel="z (m)", aspect="equal")
    above.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)


def event(one: Events, arrows: Mapping[str, np.ndarray] | None = None) -> None:
    """One event in space and as depth against time. Arrows show the way of travel."""
    figure = plt.figure(figsize=(10.5, 4.6), layout="constrained")
    space: Any = figure.add_subplot(1, 2, 1, projection="3d", computed_zorder=False)
    pulses, geometry = one.to_frame(), one.geometry
    pulses = pulses.iloc[:: len(pulses) // MOST_MARKERS + 1]
    hard, soft = pulses[~pulses.auxiliary], pulses[pulses.auxiliary]
    for string in geometry.strings:
        space.plot(*string[[0, -1]].T, color="0.88", linewidth=0.6, zorder=0)
    space.scatter(soft.x, soft.y, soft.z, s=7, color=GREY, depthshade=False)
    space.scatter(
        hard.x, hard.y, hard.z, s=_size(hard), c=hard.time, cmap="turbo_r", depthshade=False
    )
    centre = (hard if len(hard) else pulses)[["x", "y", "z"]].mean().to_numpy()
    named = ({} if one.direction is None else {"truth": one.truth[0]}) | dict(arrows or {})
    for (label, vector), colour in zip(named.items(), ["k", "m", "c", "y"], strict=False):
        way = -unit(np.ravel(vector))
        space.quiver(
            *centre - 450 * way, *900 * way, color=colour, arrow_length_ratio=0.14, label=label
        )
    space.set(xlabel="x (m)", ylabel="y (m)", zlabel="z (m)", xlim=(-600, 600), ylim=(-600, 600))
    space.set(zlim=(-550, 550), title=f"Event {one.event_id[0]}: red is early, blue late")
    space.set_box_aspect((1, 1, 1), zoom=0.9)
    space.set(xticks=(-400, 0, 400), yticks=(-400, 0, 400), zticks=(-400, 0, 400))
    space.grid(False)
    if named:
        space.view_init(15, np.degrees(np.arctan2(way[1], way[0])) - 70)  # side on
        space.legend(loc="upper left")
    _depth_against_time(figure.add_subplot(1, 2, 2), pulses)


def _size(pulses: pd.DataFrame) -> pd.Series:
    return 24 * np.sqrt(pulses.charge).clip(upper=5)


def _depth_against_time(ax: Any, pulses: pd.DataFrame) -> None:
    hard, soft = pulses[~pulses.auxiliary], pulses[pulses.auxiliary]
    ax.scatter(soft.time / 1e3, soft.z, s=12, color=GREY, marker="x", label="auxiliary")
    ax.scatter(
        hard.time / 1e3, hard.z, s=_size(hard), c=hard.time, cmap="turbo_r", label="not auxiliary"
    )
    ax.set(xlabel="time (µs)", ylabel="z (m)", ylim=(-550, 550))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def graph(one: Events, edges: np.ndarray) -> None:
    """An event from the side, with (2, edges) links between its pulses."""
    ax, pulses = _panels(1, 6.5, 5), one.to_frame()
    ax.plot(
        pulses.x.to_numpy()[edges],
        pulses.z.to_numpy()[edges],
        color="0.75",
        linewidth=0.5,
        zorder=0,
    )
    for label, group in [("auxiliary", pulses.auxiliary), ("not auxiliary", ~pulses.auxiliary)]:
        ax.scatter(pulses.x[group], pulses.z[group], s=22, label=label)
    ax.set(xlabel="x (m)", ylabel="z (m)", aspect="equal")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def attention(one: Events, weights: np.ndarray) -> None:
    """A weight for each of an event's pulses, drawn on depth against time."""
    ax, pulses = _panels(1, 7.5, 4.2), one.to_frame().assign(weight=weights)
    style = {
        "cmap": "viridis_r",
        "vmin": 0,
        "vmax": weights.max(),
        "edgecolors": "0.3",
        "linewidths": 0.4,
    }
    for label, marker, auxiliary in [("auxiliary", "s", True), ("not auxiliary", "o", False)]:
        group = pulses[pulses.auxiliary == auxiliary].sort_values("weight")
        size = 14 + 160 * group.weight / weights.max()
        points = ax.scatter(
            group.time / 1e3, group.z, size, group.weight, marker=marker, label=label, **style
        )
    ax.set(xlabel="time (µs)", ylabel="z (m)")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    plt.colorbar(points, ax=ax, label="share of attention")


def errors(vectors: Mapping[str, np.ndarray], truth: np.ndarray) -> None:
    """Each method's errors, beside those of blind guessing."""
    ax, degrees = _panels(), np.linspace(0, 180, 46)
    for label, found in vectors.items():
        error = angular_error(found, truth)
        label = f"{label}: {error.mean():.3f} rad"
        ax.hist(
            np.degrees(error), degrees, density=True, histtype="step", linewidth=1.6, label=label
        )
    ax.plot(
        degrees,
        np.sin(np.radians(degrees)) * np.pi / 360,
        ":",
        color="k",
        label="guessing: 1.571 rad",
    )
    ax.set(xlabel="angular error (degrees)", ylabel="share of events per degree", xlim=(0, 180))
    ax.legend()


def curves(runs: Iterable[Any], line_fit: float | None = None) -> None:
    """Training loss and held-out score of some runs (or model files), against training time."""
    from kit.training.checkpoint import compare

    loss, score = _panels(2, 10)
    table, histories = compare(runs)
    for name, history in histories.groupby("run", sort=False):
        loss.plot(history.minutes, history.loss, ".-")
        score.plot(history.minutes, history.score, ".-", label=name)
    if line_fit is not None:
        score.axhline(line_fit, color="k", linestyle="--", label="line fit")
    loss.set(xlabel="training time (minutes)", ylabel="loss", title="training events")
    score.set(xlabel="training time (minutes)", ylabel=ERROR)
    score.set(title=f"held-out {' and '.join(table['scored on'].unique())}")
    score.legend()


def elimination(table: pd.DataFrame) -> None:
    """From `Lab.elimination`. The batches' levels differ by chance, so each starts from zero."""
    ax = _panels()
    for part, label in [("fit", "fitting batch"), ("report", "held-out batch")]:
        ax.plot(table.index, table[part] - table[part][1], "o-", label=label)
    ax.set(xlabel="members kept", ylabel="score minus the last member's (rad)")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()


def correlations(table: pd.DataFrame) -> None:
    """From `Lab.correlations`."""
    ax, places = _panels(1, 8, 6.5), range(len(table))
    plt.colorbar(ax.imshow(table, cmap="viridis", vmax=1), ax=ax, label="correlation of errors")
    ax.set_xticks(places, table.columns, rotation=45, ha="right")
    ax.set_yticks(places, table.index)


def overlap(evaluation: Evaluation) -> None:
    """Histograms of the true and the predicted angles."""
    for ax, (angle, ratio) in zip(_panels(2, 10), evaluation.overlap().items(), strict=True):
        for label, column in [("true", f"true_{angle}"), ("predicted", angle)]:
            ax.hist(
                evaluation.events[column],
                OVERLAP_BINS,
                ANGLE_RANGES[angle],
                alpha=0.55,
                label=label,
            )
        ax.set(xlabel=f"{angle} (rad)", ylabel="events", title=f"overlap ratio {ratio:.3f}")
    ax.legend()


def error_breakdown(evaluation: Evaluation) -> None:
    """The error against the zenith, the number of pulses and the confidence."""
    labels = {"zenith": "true zenith (rad)", "pulses": "pulses", "confidence": "vector length"}
    axes = _panels(3, 11, 3.4, sharey=True)
    for ax, (what, label) in zip(axes, labels.items(), strict=True):
        table = evaluation.by(what)
        ax.errorbar(table.index, table["mean"], table["sem"], marker="o")
        ax.set(xlabel=label)
    axes[0].set(ylabel=ERROR, ylim=(0, 1.7))


def time_report(report: Report) -> None:
    """Where a submission's time went."""
    seconds = {tally.member: tally.seconds for tally in report.members}
    seconds["reading files"] = report.reading_seconds
    seconds["start-up, line fit, writing"] = report.seconds - sum(seconds.values())
    ax = _panels(1, 7, 1.2 + 0.35 * len(seconds))
    ax.barh(list(seconds), list(seconds.values()))
    ax.set(
        xlabel="seconds", title=f"{report.seconds:,.0f} of {report.time_limit:,.0f} seconds used"
    )
    ax.invert_yaxis()
