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
# # 7. Submit, offline and on time
#
# Kaggle reruns this notebook without internet, on about a million hidden events, and stops it after
# 9 hours. It installs the kit from the attached bundle, reads each test file once, runs every
# member on it, and writes a checked `submission.csv`.
#
# If the time will not suffice, it gives up extra draws first, then the least valuable members, and
# last falls back on the line fit. The file is always complete.
#
# Before scoring, Kaggle shows the notebook only three test events. The kit then also tries each
# member on full-size batches, and stops with an error if one fails, while you can still see it.

# %%
import time

STARTED = time.time()  # the limit counts from here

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
DATA = None  # a competition folder; None finds the attached one
WEIGHTS = None  # a model file, an ensemble's folder or "linefit"; None finds yours, as shown below
CHECKPOINTS = []  # or a team's attached data set, such as ["ice-cube-final-models"], or files
TIME_LIMIT = 8.5 * 3600  # seconds
OUT = "submission.csv"

# %% [markdown]
# On Kaggle the next cell stops if the competition's data is not attached. Elsewhere it may simulate
# events, and says so.
#
# To submit a winning solution, attach its data set and name it in `CHECKPOINTS`: `"icecubedatas"`
# for the 1st place, or `"ice-cube-final-models"` for the 2nd. The cell converts the files and
# builds that team's own ensemble. If you name several, it weighs them on train batches that none of
# them has seen. If there is no such batch, it says so and takes their plain mean.

# %%
import kit
from kit.data.folder import QUICK_EVENTS

data = kit.open_data(DATA, QUICK_EVENTS, submitting=True)
weights = kit.gather_weights(data, WEIGHTS, CHECKPOINTS, TIME_LIMIT)

# %%
report = kit.submit(data, weights, OUT, TIME_LIMIT, started=STARTED)
report

# %% [markdown]
# The table counts events for each member. *Extra views* are the further draws of pulses, which only
# events over a member's cap need. The bars show where the time went: with few events it is mostly
# start-up, and with many it should be nearly all networks.

# %%
kit.plots.time_report(report)
print(f"{OUT} is valid, with {kit.check(OUT, data):,} rows.")

# %% [markdown]
# ## Things to try
#
# 1. Lower `TIME_LIMIT` until the report shows dropped work. What goes first?
# 2. Attach the output of lesson 6 to this notebook. Its ensemble is used, unless the bundle was
#    made with `--weights`.
