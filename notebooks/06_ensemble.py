# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Many models, one answer
#
# Different networks make different mistakes, so their average is usually better than the best of
# them. But how exactly should vectors be averaged? With what weights? And which models are worth
# their time? The gains are small here, so we also need a way to tell them from luck.

# %% tags=["setup"]
# Set-up: use the kit that is installed, or else install it offline from a bundle that is attached
# (Kaggle), on Drive or uploaded (Colab), or beside this notebook. Nothing else is replaced.
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

sys.path += [str(p) for p in (Path.cwd(), Path.cwd().parent) if (p / "kit/cli.py").exists()]
if not importlib.util.find_spec("kit"):
    places = [os.environ.get("KIT_INPUT", "/kaggle/input"), "/content", "."]
    found = (
        w for n in range(6) for p in places for w in Path(p).glob("*/" * n + "icecube_kit-*.whl")
    )
    if not (wheel := next(found, None)):
        raise RuntimeError("Attach or upload the files that `kit bundle` wrote, or mount Drive.")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, *wheel.parent.glob("*.whl")], check=True)
    importlib.invalidate_caches()

# %% tags=["parameters"]
DATA = None  # a competition folder; None finds one, or else simulates events
SIMULATED_EVENTS = 300_000  # how many to simulate in that case
MODELS = None  # a list of model files; None takes those from lessons 2 to 4, and the shipped ones
EVENTS = 10_000  # to fit on, and as many again to report on; None takes two whole batches
KEEP = 6  # the most members in the saved ensemble
METHOD = "powell"  # how it mixes them: mean, least-squares, powell, vote or stack

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import kit

data = kit.open_data(DATA, SIMULATED_EVENTS)
trained = kit.trained_models()
files = MODELS or [*trained, *sorted(kit.shipped_weights().glob("*.safetensors"))]
[Path(file).name for file in files]

# %% [markdown]
# ## The candidates
#
# A **candidate** is a model at a pulse cap. The lab predicts each once, on two batches that none
# was trained on, and keeps the vectors. Everything that we *choose* is chosen on the first batch.
# The second is only for reporting.

# %%
lab = kit.Lab(files, data, events=EVENTS)
print(lab)
lab.table().round(4)

# %% [markdown]
# *Gain from averaging* is what four draws of pulses buy over one, and *spread* is how much single
# draws' scores vary. The last column is the price on this machine.
#
# A good member is accurate, and also *different*. Below, each square is the correlation of two
# candidates' errors over the events. One model at two caps is nearly the same thing twice; the
# darker squares are the promising pairs.

# %%
kit.plots.correlations(lab.correlations())

# %% [markdown]
# ## Why members are not normalised
#
# It is tempting to make every vector length 1 before averaging, since only directions are scored.
# But the length is the member's confidence (lesson 2). Left alone, a member that is sure of this
# event outvotes one that is guessing.

# %%
vectors, truth = lab.vectors["report"], lab.truth["report"]
print(f"mean of unit vectors {kit.score(kit.unit(vectors).mean(axis=0), truth):.4f}")
print(f"mean as they come    {kit.score(vectors.mean(axis=0), truth):.4f}")

# %% [markdown]
# ## Powell against least squares
#
# Better members deserve more weight. Least squares finds weights in one line, but it minimises the
# squared distance between vectors, which is not our metric. **Powell's method** minimises any
# function, by searching along one direction after another, so it can take the metric itself. We try
# both on a few of the candidates.

# %%
few = lab.vectors["fit"][::2]


def fitted_score(weights):
    return kit.score(np.tensordot(weights, few, axes=1), lab.truth["fit"])


squares = np.linalg.lstsq(few.reshape(len(few), -1).T, lab.truth["fit"].ravel())[0]
searched = minimize(fitted_score, np.ones(len(few)), method="Powell", options={"ftol": 1e-6})
print(f"least squares {fitted_score(squares):.4f}   Powell {searched.fun:.4f}")

# %% [markdown]
# The kit's Powell arrives at the same score in far fewer steps. Members agree so closely that
# changing one weight at a time zigzags, so it searches along combinations that do not interfere.

# %%
from kit.ensemble.stacker import angular_metric
from kit.ensemble.weights import powell

print(f"kit's Powell  {powell(few.transpose(0, 2, 1), angular_metric(lab.truth['fit'])).score:.4f}")

# %% [markdown]
# ## Which members to keep
#
# A small weight does not mark a useless member: two near-copies share one weight between them. So
# we ask directly. Drop each member in turn, refit the others, and let go of the one that is missed
# least. Then repeat.

# %%
elimination = lab.elimination()
kit.plots.elimination(elimination)
elimination.round(4)

# %% [markdown]
# On the fitting batch, more members never hurt, since a weight can always be 0. The held-out curve
# is the honest one. Where it levels off or turns upwards, further members only cost time, or fit
# noise.
#
# ## Five ways to mix
#
# Two more ways come from other teams. In a **vote**, a member that disagrees too much with the best
# one is ignored for that event. A **stacker** is a small network that corrects the weighted sum.
#
# Each score here is uncertain by far more than the differences between them. But all methods meet
# the *same* events, so we take the difference event by event, and most of the luck cancels. Believe
# a difference only where it exceeds its interval.

# %%
lab.methods(KEEP).round(4)

# %% [markdown]
# Members can also be chosen by time. Here we allow only twice what the fastest candidate needs.

# %%
quick = lab.ensemble(seconds_per_million=2 * lab.seconds.min())
print([member.name for member in quick.members], f"{kit.score(lab.mixed(quick), truth):.4f}")

# %% [markdown]
# ## Save it, and look past the mean
#
# The saved folder also holds refitted weights for each smaller set of members, in case a time limit
# forces some out. Had the blend lost to its best member, the kit would save that member alone.
# Lesson 7 finds the folder by itself. As a test of robustness, we also score it with 5 ns of noise
# on every pulse's time, as the competition's hosts did.

# %%
folder = kit.save_ensemble(lab.ensemble(METHOD, KEEP), kit.runs_folder() / "ensemble")
result = kit.evaluate(data, folder, events=EVENTS, time_noise=5, radius=True)
result

# %% [markdown]
# The error falls with the number of pulses, and far more steeply with the vector's length: the
# ensemble knows which events it has solved.

# %%
kit.plots.error_breakdown(result)

# %% [markdown]
# A good mean does not make the *distribution* of answers right. An unsure model drifts towards a
# few favourite directions, which show as peaks that the truth does not have. The **overlap ratio**
# is the area that the two histograms share.

# %%
kit.plots.overlap(result)
plt.show()

# %% [markdown]
# ## What we learnt
#
# - Add vectors as they come, because their lengths are confidences.
# - Fit weights on the metric itself, choose members by refitting, and report on other events.
# - Compare methods event by event, with an interval.
#
# ## Things to try
#
# 1. Set `EVENTS = 1_000`. How far do the two elimination curves part?
# 2. Give the lab `rotations=True`, which averages over six turns of the hexagonal detector. Is the
#    gain worth six times the price?
# 3. `result.events` has a row for each event. What is the median error of the most confident tenth?
