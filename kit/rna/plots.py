"""The RNA lesson's figures."""

import matplotlib.pyplot as plt
import numpy as np

from kit.rna.features import PROFILES
from kit.rna.inference import Blend
from kit.rna.sequences import REAGENTS, Sequences

NAMES = [reagent.removesuffix("_MaP") for reagent in REAGENTS]


def reactivity(some: Sequences) -> None:
    """Each sequence's measurements, with their error bars."""
    size = (10, 0.6 + 2.2 * len(some))
    axes = plt.subplots(len(some), figsize=size, layout="constrained", squeeze=False)[1][:, 0]
    for row, ax in enumerate(axes):
        one = some[row]
        for name, values, errors in zip(
            NAMES, np.asarray(one.reactivity).T, np.asarray(one.error).T, strict=True
        ):
            ax.errorbar(np.arange(len(values)) + 1, values, errors, fmt=".-", lw=0.8, label=name)
        verdict = "passes" if np.all(one.clean) else "fails"
        ax.set(ylabel="reactivity", ylim=(-1, 2), title=f"{one.ids[0]}, which {verdict} the filter")
    ax.set(xlabel="base")
    axes[0].legend(ncols=2, loc="upper right")


def profiles(one: Sequences, features: np.ndarray) -> None:
    """From `rna.structure_features`: each base's chance of lying in each kind of place."""
    ax = plt.subplots(figsize=(10, 3), layout="constrained")[1]
    ax.stackplot(
        np.arange(len(features)) + 1, features[:, :6].T.astype(float), labels=PROFILES, step="mid"
    )
    ax.set(
        xlabel="base", ylabel="probability", title=one.ids[0], xlim=(1, len(features)), ylim=(0, 1)
    )
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def blend(result: Blend) -> None:
    """The score against each family's size, and against the mix of the two."""
    size, share = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained", sharey=True)[1]
    result.by_size.plot(ax=size, marker="o", xticks=result.by_size.index)
    size.set(xlabel="models averaged", ylabel="held-out mean absolute error")
    share.plot(result.by_share.index, result.by_share, "k.-")
    share.set(xlabel="share of the sequence-only family")


def mutate_and_map(change: np.ndarray) -> None:
    """From `rna.mutate_and_map`: how much each mutation raises each base's reactivity."""
    axes = plt.subplots(1, 2, figsize=(10.5, 4.8), layout="constrained")[1]
    extent, top = (0.5, len(change) + 0.5, len(change) + 0.5, 0.5), np.quantile(change, 0.995)
    for ax, name, image in zip(axes, NAMES, change.transpose(2, 0, 1), strict=True):
        shown = ax.imshow(image, cmap="gray_r", vmin=0, vmax=top, extent=extent)
        ax.set(title=name, xlabel="base that reacts", ylabel="base that was mutated")
    plt.colorbar(shown, ax=axes, label="rise in reactivity", shrink=0.8)
