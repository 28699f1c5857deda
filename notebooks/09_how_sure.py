# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 9. How sure is the model?
#
# An astronomer who gets a neutrino's direction must decide where to point a telescope, and how wide
# to search. A direction alone is no use for that. The search needs a region of the sky, and a
# promise such as "the source is in here nine times out of ten". We learn how a model makes that
# promise, test whether it keeps it, and reconstruct an event of our own.
#
# This lesson needs only lessons 1 and 2. It uses the kit's shipped weights, and trains nothing.

# %% _kg_hide-input=true cellView="form" jupyter={"source_hidden": true} tags=["setup"]
# @title Set-up: find the kit, or install it offline from a bundle
import os
import subprocess
import sys
from importlib import invalidate_caches, util
from pathlib import Path

sys.path += [str(p) for p in (Path.cwd(), Path.cwd().parent) if (p / "kit/cli.py").exists()]
places = [os.environ.get("KIT_INPUT", "/kaggle/input"), "/content", ".", "../dataset"]
wheels = (w for n in range(6) for p in places for w in Path(p).glob("*/" * n + "icecube_kit-*.whl"))
if not util.find_spec("kit") and (wheel := next(wheels, None)):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, *wheel.parent.glob("*.whl")], check=True)
    invalidate_caches()
if lacking := [n for n in ("kit", "matplotlib", "numba", "torch") if not util.find_spec(n)]:
    raise RuntimeError(
        f"This kernel ({sys.executable}) lacks {lacking[0]}. It may be the wrong one: start with "
        "`make lab`. On Kaggle or Colab, attach or upload the files that `kit bundle` wrote."
    )

# %% tags=["parameters"]
SEED = 9  # of the simulated events
EVENTS = 6_000  # how many to simulate

# %% [markdown]
# Only a simulation can say which events are background, so here we always simulate.
# `kit.reconstruct` gives a table with a row for each event. Angles are in radians.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import kit
from kit.lessons import expect, paired

events = kit.simulate_events(EVENTS, seed=SEED)
table = kit.reconstruct(events)
print(f"{len(events):,} SIMULATED events")
table.head().round(3)

# %%
table["error"] = kit.angular_error(kit.to_vectors(table.azimuth, table.zenith), events.truth)
signal = table[~events.unrelated]  # the events whose light is the neutrino's

# %% [markdown]
# ## A bell on the sphere
#
# A **distribution** says how likely each direction is. The simplest on a sphere is the **von
# Mises-Fisher** bell. At an angle $\theta$ from its centre, its density is
#
# $$p(\theta) = \frac{\kappa \, e^{\kappa (\cos\theta - 1)}}{2\pi \, (1 - e^{-2\kappa})}.$$
#
# The number $\kappa$, **kappa**, is its sharpness: the bell is about $1 / \sqrt\kappa$ radians
# wide. We write its logarithm, and check that against the kit's.

# %%
from kit.ensemble.sky import bell


def log_density(angle, kappa):
    return kappa * (np.cos(angle) - 1) + np.log(kappa / (2 * np.pi * (1 - np.exp(-2 * kappa))))


angles = np.linspace(0, 1, 5)
np.allclose(np.exp(log_density(angles, 20)), bell(np.cos(angles), 20))

# %% [markdown]
# ## Likelihood
#
# Which kappa should a model claim? The density that it gave to the true direction is its
# **likelihood**. As a loss we take minus the logarithm of that. The figure shows this loss for an
# answer that is 3, 10 or 30 degrees off.

# %%
kappas = np.geomspace(0.3, 3000, 200)
for degrees in (3, 10, 30):
    losses = -log_density(np.radians(degrees), kappas)
    (line,) = plt.semilogx(kappas, losses, label=f"{degrees} degrees off")
    plt.plot(kappas[losses.argmin()], losses.min(), "o", color=line.get_color())
plt.gca().set(xlabel="the kappa that was claimed", ylabel="minus log likelihood", ylim=(-5, 6))
plt.legend()
plt.show()

# %% [markdown]
# Each curve has a lowest point. A modest claim, to the left of it, costs a little. An overconfident
# one, to the right, costs a great deal. So a network that trains on this loss learns to claim the
# sharpness that it really has.
#
# Each of the two shipped networks does that with a **mixture** of three bells, since an event may
# have a sharp best guess and also a wide chance of being wrong. From all six bells come `radius_68`
# and `radius_90`: the circles around the answer that should hold the truth with chances of 68% and
# 90%.
#
# ## The sky map
#
# Here are two events: one of the surest, and a middling one. The right-hand panels are **sky
# maps**, with the answer in the middle. Look at their scales.

# %%
order = np.flatnonzero(~events.unrelated)[signal.radius_68.to_numpy().argsort()]
for place in (len(order) // 30, len(order) // 2):
    kit.plots.sky_map(events[order[place]])

# %% [markdown]
# A long track is pinned down to about a degree. The fainter event could have come from a region
# tens of degrees across. One radius could never suit both.
#
# ## Does it keep its promise?
#
# The **coverage** is the share of events whose truth really lies within the radius. It should be
# 68% for `radius_68`. The radii are a promise only about events whose light is the neutrino's, so
# we leave the background out.


# %%
def coverage(errors, radii):
    share = np.mean(errors <= radii)
    return share, 1.96 * np.sqrt(share * (1 - share) / len(errors))


for column in ("radius_68", "radius_90"):
    print("{} holds {:.1%} ± {:.1%}".format(column, *coverage(signal.error, signal[column])))

# %% [markdown]
# Both hold a little more than they promise. But that test is too easy. A single radius for all
# events passes it too, if we choose it to. So that is our control, and we look again, at events of
# each brightness.

# %%
fixed = signal.error.quantile(0.68)
pulses = events.counts[~events.unrelated]
groups = {
    "under 50": (0, 50),
    "50 to 99": (50, 100),
    "100 to 299": (100, 300),
    "300 up": (300, np.inf),
}
for label, radii in [
    ("its own radius", signal.radius_68),
    ("one radius for all", 0 * signal.error + fixed),
]:
    chosen = [(pulses >= low) & (pulses < high) for low, high in groups.values()]
    shares, intervals = np.transpose([coverage(signal.error[c], radii[c]) for c in chosen])
    plt.errorbar(list(groups), shares, intervals, marker="o", capsize=3, label=label)
plt.axhline(0.68, color="k", linestyle=":", label="the promise")
plt.gca().set(xlabel="pulses in the event", ylabel="coverage of the 68% radius", ylim=(0, 1.05))
plt.legend()
plt.show()

# %% [markdown]
# The single radius is too small for faint events, and far too large for bright ones. The model's
# own radii stay much nearer to the promise, though they are cautious for the brightest events.
#
# ## Is it a neutrino at all?
#
# All of that holds only if the light is the neutrino's. The column `background` is the model's
# chance that it is not. We test it in the same way. Of the events to which it gives 30%, are 30%
# background? A chance that passes this test is **calibrated**.

# %%
tenths = pd.Series(events.unrelated, table.index).groupby((table.background * 10).astype(int))
claimed = table.background.groupby((table.background * 10).astype(int)).mean()
plt.errorbar(claimed, tenths.mean(), 1.96 * tenths.sem(), marker="o", capsize=3, label="the model")
plt.plot([0, 1], [0, 1], "k:", label="calibrated")
plt.gca().set(xlabel="claimed chance of background", ylabel="share that is background")
plt.legend()
plt.show()

# %% [markdown]
# The points follow the diagonal, mostly within their intervals. But the model learnt on this very
# simulator. On real events it keeps its promises only as far as the simulator is right, so test the
# coverage there whenever you have labels.
#
# ## Your own event
#
# `kit.reconstruct` also takes a plain table, with a row for each pulse. We make one from lesson 1's
# picture of a track. A muon comes from a direction of our choice. Its Cherenkov light reaches a
# sensor a little after the muon has passed, and later still if it scatters on the way.

# %%
AZIMUTH, ZENITH = np.radians(40), np.radians(115)  # where it comes from; try others

rng, sensors = np.random.default_rng(0), events.geometry.xyz
source = kit.to_vectors(AZIMUTH, ZENITH)
ahead = (sensors - [0, 0, 200]) @ -source  # metres along the track
aside = np.linalg.norm(sensors - [0, 0, 200] + ahead[:, None] * source, axis=1)  # and from it
photons = rng.poisson(150 / (aside + 5) * np.exp(-aside / 35))  # a guess at how the light fades

lit = np.repeat(np.arange(len(sensors)), photons)
# The muon covers 0.2998 m in a nanosecond. Its cone trails by 0.917 m for each metre to the side.
unscattered = (ahead[lit] + 0.917 * aside[lit]) / 0.2998
times = unscattered + rng.exponential(0.05 * aside[lit] ** 2)  # far light has scattered more
mine = pd.DataFrame(sensors[lit], columns=["x", "y", "z"]).assign(time=times).astype(float).round(1)
mine.head(3)

# %%
answer = kit.reconstruct(mine).iloc[0]
off = kit.angular_error(kit.to_vectors(answer.azimuth, answer.zenith), source)
print(f"{len(mine)} pulses: {np.degrees(off):.1f} degrees from the direction that we chose")
kit.plots.sky_map(mine)

# %% [markdown]
# The model finds our muon, although these few lines are far cruder than the simulator that it
# learnt on.
#
# ## What we learnt
#
# - With the likelihood as its loss, a model learns how sure it may be.
# - Test a radius by its coverage, and do so within groups of events.
# - A promise that is kept on simulated events must be tested again on real ones.
#
# ## Exercises
#
# ### Exercise 1: the best kappa
#
# Find the one kappa with the highest likelihood for a set of errors, by trying each of the `kappas`
# from above. The check then compares one bell for all events with a bell for each tenth of them,
# sorted by their radius.


# %% tags=["exercise"]
def best_kappa(errors):
    """The value among `kappas` with the highest mean log density at these angles."""
    ...


# %% tags=["check"]
if expect(best_kappa(np.array([0.05, 0.1, 0.15])), 171.5, "Use log_density.", tolerance=8):
    fitting, unseen = (half.sort_values("radius_68").error for half in (signal[::2], signal[1::2]))
    fitting, unseen = fitting.to_numpy(), unseen.to_numpy()
    pairs = zip(np.array_split(fitting, 10), np.array_split(unseen, 10), strict=True)
    each = np.concatenate([-log_density(new, best_kappa(old)) for old, new in pairs])
    one = -log_density(unseen, best_kappa(fitting))
    losses = paired({"one bell": one, "ten bells": each}, "simulated events")
    display(losses.rename(columns={"mean error": "mean loss"}))

# %% [markdown]
# ### Exercise 2: choose the alerts
#
# A telescope can follow up only a few events. Choose those whose chance of background is under 10%
# and whose 90% radius is under 10 degrees. How many are left, and how often is the source really
# within the radius?


# %% tags=["exercise"]
def alerts(table):
    """True for each row that is worth following up."""
    ...


# %% tags=["check"]
toy = pd.DataFrame({"background": [0.09, 0.11, 0.05], "radius_90": [0.17, 0.1, 0.18]})
if expect(alerts(toy), [True, False, False], "The radii are in radians."):
    chosen = table[alerts(table)]
    share, interval = coverage(chosen.error, chosen.radius_90)
    print(f"{len(chosen)} alerts of {len(table)} events; coverage {share:.0%} ± {interval:.0%}")

# %% [markdown]
# ## Sources
#
# - IceCube Collaboration, *Graph Neural Networks for Low-Energy Event Classification &
#   Reconstruction in IceCube*, [arXiv:2209.03042](https://arxiv.org/abs/2209.03042): the von
#   Mises-Fisher likelihood as a loss.
# - The model N2-T2 in [timinar/iceaggr](https://github.com/timinar/iceaggr): a mixture of three
#   bells.
