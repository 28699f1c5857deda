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
# # 5. Growing a trained model
#
# You have trained a network for a week, and now suspect that it is too small. Must you start again?
# Team QuData reached 11th place without doing so. They grew one DynEdge in four steps, and each
# step kept what the last had learnt. We repeat their steps in miniature, and measure each one.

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
RECIPE = "dynedge-small"  # "dynedge" is the published size, for a GPU
MINUTES = 0.6  # for the first model, and again for each of the four steps
NAME = RECIPE  # of the folder for this chain; a run with other settings needs another name
EVENTS = 10_000  # held-out events to score on

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import kit

data = kit.open_data(DATA, SIMULATED_EVENTS)
held_out = kit.split(data).report.read(data, EVENTS)
data

# %% [markdown]
# ## Growing without forgetting
#
# Take a network with 4 hidden units and give it 6. The obvious way is to copy the old weights into
# the larger layers and to leave the new ones random. That spoils the output at once.

# %%
torch.manual_seed(0)
x = torch.randn(100, 3)
old = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
new = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.ReLU(), torch.nn.Linear(6, 2))

with torch.no_grad():
    new[0].weight[:4], new[0].bias[:4] = old[0].weight, old[0].bias
    new[2].weight[:, :4], new[2].bias[:] = old[2].weight, old[2].bias
print(f"largest change in the output: {(new(x) - old(x)).abs().max():.4f}")

# %% [markdown]
# The fix is to set the weights that lead *out of* the new units to zero. The new units then compute
# something, but nobody listens yet. The weights *into* them must stay random: if both were zero,
# neither would ever get a gradient.

# %%
with torch.no_grad():
    new[2].weight[:, 4:] = 0
print(f"largest change in the output: {(new(x) - old(x)).abs().max():.4f}")

# %% [markdown]
# ## The parent
#
# First we need something to grow.

# %%
folder = kit.runs_folder() / "growth" / NAME
common = {"minutes": MINUTES, "resume": True, "validations": 4, "quiet": True}
parent = kit.train(RECIPE, data, out=folder / "0-parent.safetensors", **common)
parent

# %% [markdown]
# `kit.grow` applies the same trick to a whole model. In DynEdge, every layer's output goes into one
# shared layer near the end, so a new graph layer is just more inputs to that one, at zero weight.

# %%
sizes = parent.model.arguments
child, growth = kit.grow(parent.model, layers=sizes["layers"] + 1)
print(growth)

before, after = (kit.predict(m, held_out[:500], precision="float32") for m in (parent.model, child))
print(f"largest change in a prediction: {abs(after - before).max():.6f}")

# %% [markdown]
# ## Four steps
#
# 1. **A further layer**, which changes nothing at first.
# 2. **Twice the neighbours.** There are no new weights. Messages are summed, so the kit halves
#    each, but the new neighbours do change the sum.
# 3. **A wider layer** after the graph layers, which again changes nothing at first.
# 4. **A classifier head**, as in lesson 4. Its last layer must start from nothing.
#
# Given `init`, training first lets only the new weights learn, so that their early, wild gradients
# cannot harm the old ones. Then it thaws everything, at a lower learning rate.

# %%
steps = {
    "layer": {"layers": sizes["layers"] + 1},
    "neighbours": {"neighbours": 2 * sizes["neighbours"]},
    "wider": {"post_hidden": 4 * sizes["post_hidden"]},
    "classifier": {"head": "sky-bins", "loss": "cross-entropy"},
}
first_run = parent.model.card["settings"]
common |= {name: first_run[name] for name in ("optimizer", "step_events")}
common["learning_rate"] = first_run["learning_rate"] / 2


# %%
def errors(model):
    return kit.angular_error(kit.predict(model, held_out), held_out.truth)


run, last, rows = parent, errors(parent.model), {}
rows["parent"] = [np.nan, last.mean(), np.nan, np.nan]
for number, (name, change) in enumerate(steps.items(), 1):
    at_start = errors(kit.grow(run.model, **change)[0])
    out = folder / f"{number}-{name}.safetensors"
    run = kit.train("finetune", data, out=out, init=run.path, **common, **change)
    now = errors(run.model)
    gain, last = last - now, now
    rows[name] = [at_start.mean(), now.mean(), gain.mean(), 1.96 * gain.std() / len(gain) ** 0.5]

table = pd.DataFrame(rows, ["at step 0", "trained", "gain", "95% within"]).T
print(f"Mean angular error in radians, on {len(held_out):,} held-out {data}")
table.round(4)

# %% [markdown]
# Read each row against the one above it. For `layer` and `wider`, the score at step 0 is the
# previous model's, up to rounding. A gain smaller than its 95% interval may be chance, and a
# negative one is a step that did not pay in the time that it had.

# %%
plt.errorbar(table.index[1:], table.gain[1:], table["95% within"][1:], fmt="o", capsize=4)
plt.axhline(0, color="k", linewidth=0.8)
plt.gca().set(xlabel="growth step", ylabel="gain over the previous model (rad)")
plt.show()
print(f"For scale, the line fit scores {kit.score(kit.line_fit(held_out), held_out.truth):.4f}.")

# %% [markdown]
# One caution: each step also added training time, and a model this young gains from time alone.
# Growth earns its keep when the parent has stopped improving, as QuData's had after a week.
#
# ## Fine-tuning the shipped weights
#
# The best parent is one that somebody else has trained. The kit's shipped models have seen millions
# of simulated events, but not one real one. With `DATA` set to a few of the competition's batches,
# this cell teaches one of them what the simulator got wrong. Nothing grows, so all weights learn
# from the first step, gently: a high rate would wipe out more than a short run can teach.

# %%
shipped = kit.shipped_weights() / "transformer.safetensors"
gentle = {"minutes": MINUTES, "learning_rate": 1e-4, "resume": True, "quiet": True}
tuned = kit.train("finetune", data, out=folder / "tuned.safetensors", init=shipped, **gentle)

before, after = errors(kit.load(shipped)), errors(tuned.model)
within = 1.96 * (before - after).std() / len(after) ** 0.5
print(
    f"shipped {before.mean():.4f}, fine-tuned {after.mean():.4f}; a change is sure to {within:.4f}"
)

# %% [markdown]
# On simulated events there is nothing new to learn, so expect no gain. On real batches, give it an
# hour of a GPU, and blend it with your own models as in lesson 6.
#
# ## What we learnt
#
# - New units with zero outgoing weights leave a model's predictions exactly as they were.
# - New weights learn first, and then all weights, more gently.
# - Fine-tuning is the same start with nothing added, and is the cheapest way to a good model.
# - Differences this small need an interval, taken over the *same* events.
#
# ## Things to try
#
# 1. Run the control: fine-tune the parent four times with no change at all. How much of the gain is
#    left?
# 2. Pass `frozen=0`, so that everything learns from the first step. Which step suffers most?
# 3. Grow the shipped model, `kit.shipped_weights() / "dynedge.safetensors"`, which has trained for
#    longer.
