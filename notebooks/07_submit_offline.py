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
# # 7. Submitting offline, against the clock
#
# Kaggle reruns a submitted notebook without internet, on about a million hidden events, and stops
# it after 9 hours. If `submission.csv` is not complete by then, there is no score at all. How do we
# run as many models as the time allows, and never too many?

# %%
import time

STARTED = time.time()  # the limit counts from here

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
DATA = None  # a competition folder; None finds the attached one
WEIGHTS = None  # a model file, an ensemble's folder or "linefit"; None finds yours, or the kit's
CHECKPOINTS = []  # or a team's attached data set, such as ["ice-cube-final-models"], or files
TIME_LIMIT = 8.5 * 3600  # seconds
OUT = "submission.csv"

# %% [markdown]
# ## The submission
#
# On Kaggle the next cell stops if the competition's data is not attached. Elsewhere it may simulate
# events, and says so. It also says which weights it has found: lesson 6's ensemble, if you have
# one.
#
# To submit a winning solution, attach its data set and name it in `CHECKPOINTS`: `"icecubedatas"`
# for the 1st place, or `"ice-cube-final-models"` for the 2nd.

# %%
import kit
from kit.data.folder import QUICK_EVENTS

data = kit.open_data(DATA, QUICK_EVENTS, submitting=True)
weights = kit.gather_weights(data, WEIGHTS, CHECKPOINTS, TIME_LIMIT)

# %%
report = kit.submit(data, weights, OUT, TIME_LIMIT, started=STARTED)
report

# %% [markdown]
# The table counts the events that each member answered, that were *dropped* for want of time, and
# on which it *failed* with an error. Then come its *extra views*, which are further draws of pulses
# (lesson 3), and how many of those were dropped. The bars below show where the time went. With few
# events, start-up is a large part of it. With a million it should be nearly all networks.
#
# Before it scores, Kaggle shows the notebook only three test events. The kit then also tries each
# member on full-size batches, and stops with an error if one fails, while you can still see it.

# %%
kit.plots.time_report(report)
print(f"{OUT} is valid, with {kit.check(OUT, data):,} rows.")

# %% [markdown] tags=["lesson"]
# ## How it works
#
# That was the whole job. The rest of this notebook builds the same loop by hand. The command
# `kit bundle` packs the kit and its weights into a **bundle** for Kaggle, and leaves this part out.
# We make a small test set of four files, and take two of the kit's shipped models as members.

# %% tags=["lesson"]
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from kit.lessons import expect

scratch = tempfile.TemporaryDirectory()
toy = kit.simulate(Path(scratch.name, "toy"), 0, 1200, seed=7, file_events=300)
files = toy.batch_ids("test")
paths = [kit.shipped_weights() / f"{name}.safetensors" for name in ("lstm", "dynedge")]
members = [kit.load(path) for path in paths]
toy, files

# %% [markdown] tags=["lesson"]
# ### Read each file once
#
# The obvious loop takes one member at a time through all the files. It reads every file once for
# each member, and a real file holds 33 million pulses. With six members, five sixths of the reading
# is wasted.
#
# So we turn the loops round. We read a file, keep it in memory, and let all members answer it.
# Keeping something for reuse is called **caching**.
#
# ### Watch the clock
#
# Each file gets an equal share of the time that is left. The members take turns, the best first. We
# time each turn, and start another only if it should end within the file's share. If no member
# fits, the line fit answers, since it costs next to nothing.


# %% tags=["lesson"]
def our_submission(seconds, clock=time.monotonic, predict=kit.predict):
    deadline, pace, answers, turns = clock() + seconds, 0, [], []
    for done, file in enumerate(files):
        until = clock() + (deadline - clock()) / (len(files) - done)
        events = toy.batch("test", file)  # the only time that this file is read
        found = []
        for member in members:
            if (began := clock()) + pace > until:  # it would probably not finish in time
                break
            found.append(predict(member, events))
            pace = clock() - began
        answers.append(np.mean(found, axis=0) if found else kit.line_fit(events))
        turns.append(len(found))
    return np.concatenate(answers), turns


# %% [markdown] tags=["lesson"]
# With ample time, every member answers every file, and our directions are those of `kit.submit`.

# %% tags=["lesson"]
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates

ours, turns = our_submission(seconds=3600)
pair = average(load_candidates(paths, caps=[192], draws=1))
kit.submit(toy, pair, Path(scratch.name, "kit.csv"))
table = pd.read_csv(Path(scratch.name, "kit.csv"))
apart = kit.angular_error(ours, kit.to_vectors(table.azimuth, table.zenith))
print(f"members for each file: {turns}; median angle to the kit's answers: {np.median(apart):.4f}")

# %% [markdown] tags=["lesson"]
# ### An experiment with a pretend clock
#
# Real timings differ on every machine. So we use a clock of our own, on which a member takes
# exactly 10 seconds for a file. All the work then needs 80 seconds. The control has no shares: it
# runs every member on each file, until the time is up.

# %% tags=["lesson"]
now = 0.0


def slow_predict(member, events):
    global now
    now += 10
    return np.ones((len(events), 3))


_, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for ax, seconds in zip(axes, (80, 60, 40), strict=True):
    in_order = np.clip(seconds // 10 - 2 * np.arange(4), 0, 2)
    _, shared = our_submission(seconds, lambda: now, slow_predict)
    ax.bar(np.arange(1, 5) - 0.2, in_order, 0.4, label="in order until time is up")
    ax.bar(np.arange(1, 5) + 0.2, shared, 0.4, label="a share for each file")
    ax.set(title=f"{seconds} seconds", xlabel="file", xticks=[1, 2, 3, 4], yticks=[0, 1, 2])
axes[0].set(ylabel="members that answered")
plt.gcf().legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
plt.show()

# %% [markdown] tags=["lesson"]
# When time is short, the control gives the first files everything and the last files nothing.
# Sharing gives every file its first member, and spends only what is left on second ones. That is
# the better bargain. In lesson 6, the first member gained far more over the line fit than the
# others added.
#
# `kit.submit` follows the same plan in finer steps. It checks the clock after every batch of a few
# hundred events. It also builds each batch's features once for all members that read the same ones,
# and survives a member that fails.
#
# ## What we learnt
#
# - Put the files in the outer loop, so that each is read once.
# - Give each file its share of the time that is left, and spend it on the best members first.
# - Keep a cheap answer in reserve, so that the submission is always complete.
#
# ## Exercises
#
# ### Exercise 1: files of different sizes
#
# Our loop gives every file the same time, however many events it has. Write the fair rule.


# %% tags=["exercise", "lesson"]
def fair_share(seconds_left, sizes):
    """The seconds for the next file. `sizes` counts the events of it and of all later files."""
    ...


# %% tags=["check", "lesson"]
solved = expect(fair_share(90, [200, 50, 50]), 60, "Share in proportion to the events.")

# %% [markdown] tags=["lesson"]
# ### Exercise 2: the file's two columns
#
# Kaggle wants angles, and refuses the whole file for one bad value. Turn vectors of any length
# above zero into an azimuth from 0 to $2\pi$, and a zenith from 0 to $\pi$. The azimuth is 0 along
# x and $\pi / 2$ along y, and the zenith is 0 along z.


# %% tags=["exercise", "lesson"]
def angles(vectors):
    """(events, 3) -> azimuth and zenith, each (events,)."""
    ...


# %% tags=["check", "lesson"]
some = ours[:50].astype(float)
solved = expect(
    angles(some),
    kit.to_angles(some),
    "These vectors are not of length 1, and np.arctan2 gives negative angles too.",
)

# %% [markdown] tags=["lesson"]
# ## Sources
#
# - Kaggle, [IceCube - Neutrinos in Deep
#   Ice](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice): the rules for
#   notebooks.
# - SolverWorld, *12th Place Solution Details*, among that competition's write-ups: reading each
#   file once for all members.
