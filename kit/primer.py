"""The sketches with which the lessons begin. They are drawn from formulas, and are not to scale."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from kit.data.fits import CONE_DELAY, GROUP_INDEX

NEUTRINO: dict[str, Any] = {"color": "k", "linestyle": "--", "linewidth": 1.3}
MUON: dict[str, Any] = {"color": "m", "linewidth": 2}


def _arrow(ax: Any, start: Any, end: Any, style: dict[str, Any]) -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "shrinkA": 0, **style})


def earth() -> None:
    """Neutrinos reach the detector from all sides, and atmospheric muons only from above."""
    ax = plt.subplots(figsize=(7.5, 4.4), layout="constrained")[1]
    ax.add_patch(plt.Circle((0, 0), 1.3, color="#e3f1fb"))
    ax.add_patch(plt.Circle((0, 0), 1, color="#e4d5bd"))
    ax.add_patch(plt.Rectangle((-0.07, 0.8), 0.14, 0.14, color="#1f77b4"))
    _arrow(ax, (-1.25, -1.15), (-0.07, 0.8), NEUTRINO)
    _arrow(ax, (-1.5, 1.5), (-0.07, 0.92), NEUTRINO)
    for start, air, end in [
        ((0.9, 1.7), (0.4, 1.2), (0.07, 0.9)),
        ((1.6, -0.9), (1.1, -0.6), (0.7, -0.36)),
    ]:
        _arrow(ax, start, air, {"color": "0.5", "linewidth": 2})
        _arrow(ax, air, end, MUON)
    labels = {
        "neutrino\nfrom above": (-2.2, 1.35),
        "neutrino from below:\nit crosses the Earth": (-2.6, -1.2),
        "a cosmic ray hits the air,\nand makes a muon": (0.95, 1.4),
        "this muon\nstops in the rock": (1.5, -0.6),
        "IceCube": (0.05, 0.63),
        "Earth": (-0.1, -0.2),
        "air": (-0.08, -1.2),
    }
    for text, place in labels.items():
        ax.text(*place, text)
    ax.set(xlim=(-2.65, 2.65), ylim=(-1.35, 1.8), aspect="equal")
    ax.axis("off")


def track_and_cascade() -> None:
    """The two patterns of light, on a slice through the detector."""
    axes = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained", sharey=True)[1]
    grid = np.meshgrid(np.arange(-375, 376, 125), np.arange(-340, 341, 34))
    sensors, way = np.stack(grid, axis=-1).reshape(-1, 2), np.array([0.86, 0.51])
    side = np.array([-way[1], way[0]])
    for ax, track in zip(axes, (True, False), strict=True):
        vertex = -330 * way if track else np.array([20.0, 0.0])
        ahead, aside = (sensors - vertex) @ way, abs((sensors - vertex) @ side)
        distance = np.hypot(ahead.clip(max=0) if track else ahead, aside)
        time = ahead + CONE_DELAY * aside if track else GROUP_INDEX * distance
        lit = distance < (105 if track else 190)
        size = 20 + 190 * np.exp(-distance[lit] / (45 if track else 90))
        ax.scatter(*sensors.T, s=5, color="0.75")
        ax.scatter(*sensors[lit].T, s=size, c=time[lit], cmap="turbo_r")
        _arrow(ax, vertex - (170 if track else 500) * way, vertex, NEUTRINO)
        ax.plot(*vertex, "k*", markersize=12)
        ax.set(xlim=(-450, 450), ylim=(-360, 360), aspect="equal", xlabel="x (m)")
    tip = 430 * way
    _arrow(axes[0], -330 * way, tip, MUON)
    cone = np.array([tip - 150 * way + 170 * side, tip, tip - 150 * way - 170 * side])
    axes[0].plot(*cone.T, color="#1f77b4", label="front of the Cherenkov light")
    axes[0].plot([], [], label="muon", **MUON)
    axes[0].plot([], [], label="neutrino", **NEUTRINO)
    axes[0].legend(loc="lower right", framealpha=1)
    axes[0].set(title="A track: red is early, blue late", ylabel="z (m)")
    axes[1].set(title="A cascade")
