"""The lessons' figures. Each function draws one; `plt.savefig` after it keeps it."""

from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from kit.data.events import Events, checked
from kit.data.geometry import Geometry
from kit.data.locate import Layout
from kit.directions import angular_error, to_angles, to_vectors, unit
from kit.ensemble.ensemble import Weights
from kit.ensemble.sky import Sky
from kit.errors import KitError
from kit.inference.evaluate import ANGLE_RANGES, OVERLAP_BINS, Evaluation
from kit.inference.predict import Predictor
from kit.inference.reconstruct import NO_SKY, Pulses, load_once, pick_event, read_pulses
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
    _in_space(figure, one, arrows or {})
    _depth_against_time(figure.add_subplot(1, 2, 2), _some_pulses(one), _limits(one.geometry)[2])


def _some_pulses(one: Events) -> pd.DataFrame:
    pulses = one.to_frame()
    return pulses.iloc[:: len(pulses) // MOST_MARKERS + 1]


def _limits(geometry: Geometry) -> np.ndarray:
    """(3, 2): a cube around the detector."""
    low, high = geometry.xyz.min(axis=0), geometry.xyz.max(axis=0)
    return ((low + high) / 2)[:, None] + max(np.max(high - low), 1) * np.array([-0.5, 0.5])


def _in_space(figure: Any, one: Events, arrows: Mapping[str, np.ndarray]) -> None:
    space = figure.add_subplot(1, 2, 1, projection="3d", computed_zorder=False)
    pulses, geometry, limits = _some_pulses(one), one.geometry, _limits(one.geometry)
    hard, soft = pulses[~pulses.auxiliary], pulses[pulses.auxiliary]
    for string in geometry.strings:
        space.plot(*string[[0, -1]].T, color="0.88", linewidth=0.6, zorder=0)
    space.scatter(soft.x, soft.y, soft.z, s=7, color=GREY, depthshade=False)
    space.scatter(
        hard.x, hard.y, hard.z, s=_size(hard), c=hard.time, cmap="turbo_r", depthshade=False
    )
    centre = (hard if len(hard) else pulses)[["x", "y", "z"]].mean().to_numpy()
    named = ({} if one.direction is None else {"truth": one.truth[0]}) | dict(arrows)
    colours = "kmcy" if "truth" in named else "mcy"
    for (label, vector), colour in zip(named.items(), colours, strict=False):
        way = -0.8 * np.ptp(limits[0]) * unit(np.ravel(vector))
        space.quiver(*centre - way / 2, *way, color=colour, arrow_length_ratio=0.14, label=label)
    space.set(xlabel="x (m)", ylabel="y (m)", zlabel="z (m)", xlim=limits[0], ylim=limits[1])
    space.set(zlim=limits[2], title=f"Event {one.event_id[0]}: red is early, blue late")
    space.set_box_aspect((1, 1, 1), zoom=0.9)
    size = np.ptp(limits[0])
    ticks = limits.mean(axis=1)[:, None] + size * np.array([-0.35, 0, 0.35])
    ticks = ticks.round(-int(np.log10(0.3 * size))) + 0  # + 0 turns -0 into 0
    space.set(xticks=ticks[0], yticks=ticks[1], zticks=ticks[2])
    space.grid(False)
    space.zaxis.set_rotate_label(False)
    space.zaxis.label.set_rotation(90)
    if named:
        # From where no arrow is seen end on. Along an axis, that axis's labels would collide.
        sides = np.add.outer([0, 90, 180, 270], [35, 55]).ravel()
        ways = unit(np.stack([np.ravel(vector) for vector in named.values()]))
        end_on = abs(to_vectors(np.radians(sides), np.radians(np.full(8, 72))) @ ways.T).max(axis=1)
        space.view_init(18, sides[end_on.argmin()])
        space.legend(loc="upper left")


def sky_map(
    pulses: Pulses,
    weights: Weights = None,
    geometry: Layout = None,
    *,
    event_id: int | None = None,
    **options: Any,
) -> None:
    """An event, by default the first, and the smallest regions that hold its source with chances
    of 68% and 90%, if its light is the neutrino's. The arguments are `kit.reconstruct`'s."""
    one = checked(pick_event(read_pulses(pulses, geometry), event_id), however_few=True)[0]
    ensemble = load_once(weights)
    vectors, *_, sky = Predictor(ensemble, strict=ensemble.alone, sky=True, **options).answer(one)
    if sky is None:
        raise KitError(NO_SKY)
    figure = plt.figure(figsize=(10.5, 4.8), layout="constrained")
    _in_space(figure, one, {"answer": vectors[0]})
    _regions(figure.add_subplot(1, 2, 2), sky, unit(vectors), one.direction)


def _regions(ax: Any, sky: Sky, answer: np.ndarray, truth: np.ndarray | None) -> None:
    """Seen from the detector, with the answer in the middle. Distances from there are true."""
    (azimuth,), (zenith,) = to_angles(answer)
    sideways, up = (
        to_vectors(azimuth + np.pi / 2, np.pi / 2),
        to_vectors(azimuth, zenith - np.pi / 2),
    )
    core, radius_68, radius_90, rim = sky.radii(answer, [0.3, 0.68, 0.9, 0.99])[0]

    # The grid is finest in the middle, so that it resolves a sharp core inside a wide halo.
    steps = core * np.sinh(np.linspace(-1, 1, 401) * np.arcsinh(min(1.5 * rim, np.pi) / core))
    x, y = np.meshgrid(steps, steps)
    angle = np.hypot(x, y)
    shrink = np.sinc(angle / np.pi) * (angle < np.pi)  # sin(angle) / angle
    points = np.cos(angle)[..., None] * answer + shrink[..., None] * (
        x[..., None] * sideways + y[..., None] * up
    )
    density = sky.density(0, points) * (angle < np.pi)
    chances = (density * shrink * np.outer(np.gradient(steps), np.gradient(steps))).ravel()
    order = np.argsort(-density.ravel())
    levels = np.interp([0.9, 0.68], chances[order].cumsum(), density.ravel()[order])

    levels, colours = [levels[0] * (1 - 1e-6), levels[1], 2 * density.max()], ["#c6dbef", "#4292c6"]
    ax.contourf(np.degrees(x), np.degrees(y), density, levels, colors=colours)
    for label, colour in zip(["90% region", "68% region"], colours, strict=True):
        ax.fill([], [], color=colour, label=label)
    ax.plot(0, 0, "k+", markersize=10, label="answer")
    reach = max(np.abs(x[density >= levels[0]]).max(), np.abs(y[density >= levels[0]]).max())
    if truth is not None:
        off = angular_error(answer, truth)[0]
        place = off * unit([truth[0] @ sideways, truth[0] @ up, 0])[:2]
        ax.plot(*np.degrees(place), "r*", markersize=11, label="truth")
        reach = max(reach, *np.abs(place))
    limits = np.degrees(1.2 * reach) * np.array([-1, 1])
    ax.set(xlabel="towards greater azimuth (degrees)", ylabel="towards the zenith (degrees)")
    title = f"From azimuth {np.degrees(azimuth):.1f}°, zenith {np.degrees(zenith):.1f}°\n"
    title += f"radii {np.degrees(radius_68):.3g}° and {np.degrees(radius_90):.3g}°"
    title += f", background {sky.background[0]:.0%}" if np.isfinite(sky.background[0]) else ""
    ax.set(xlim=limits, ylim=limits, aspect="equal", title=title)
    ax.locator_params(nbins=6)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _size(pulses: pd.DataFrame) -> pd.Series:
    return 24 * np.sqrt(pulses.charge).clip(upper=5)


def _depth_against_time(ax: Any, pulses: pd.DataFrame, heights: np.ndarray) -> None:
    hard, soft = pulses[~pulses.auxiliary], pulses[pulses.auxiliary]
    ax.scatter(soft.time / 1e3, soft.z, s=12, color=GREY, marker="x", label="auxiliary")
    ax.scatter(
        hard.time / 1e3, hard.z, s=_size(hard), c=hard.time, cmap="turbo_r", label="not auxiliary"
    )
    ax.set(xlabel="time (µs)", ylabel="z (m)", ylim=heights)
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
    plt.colorbar(points, ax=ax, label="the pulse's weight")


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
    score.set(title=f"validation: {' and '.join(table['scored on'].unique())}")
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
