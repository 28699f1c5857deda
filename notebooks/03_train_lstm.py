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
# # 3. An event as a sequence
#
# Pulses arrive one after another, like words in a sentence. An **LSTM** reads such a sequence a
# step at a time and keeps a running memory of it. The difficulty is that events have anything from
# thirty to a hundred thousand pulses, while a batch must be a rectangle. How do we make one
# cheaply, and without changing the answers?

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
RECIPE = "lstm-small"  # "lstm" is the published size, for a GPU
MINUTES = 2.5  # the longest that this run may train
STEPS = None  # set it to spread one long schedule over several runs of this notebook
NAME = RECIPE  # of the model's file; a run with other settings needs another name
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
# ## What padding costs
#
# The simple way to a rectangle is to cut every event at some **cap**, and to fill shorter ones with
# zeros. The network then computes on the zeros too. Padding only to each batch's longest event
# helps less than one would hope, since most batches hold one long event. Sorting by length first
# puts like with like.

# %%
cap = 384
lengths = np.minimum(held_out.counts, cap)


def work(batches):
    return sum(len(batch) * batch.max() for batch in batches) / lengths.sum()


pieces = max(len(lengths) // 64, 1)
print(f"padded to the cap      {cap / lengths.mean():.2f} times the real pulses")
print(f"to the batch's longest {work(np.array_split(lengths, pieces)):.2f}")
print(f"sorted by length first {work(np.array_split(np.sort(lengths), pieces)):.2f}")

# %% [markdown]
# The kit does the last, for every model, and afterwards puts the answers back in order. It also
# fills each batch up to a budget of *pulses*, not of events, so that all batches need about equal
# memory.

# %%
from kit.data.batches import length_sorted_batches

batches = [lengths[rows] for rows in length_sorted_batches(lengths, tokens=4096)]
print(
    f"kit: {work(batches):.2f}, with {min(map(len, batches))} to {len(batches[0])} events a batch"
)

# %% [markdown]
# ## Padding can also change the answer
#
# We want each pulse to know both what came before it and what came after, so one LSTM reads
# forwards and another backwards. Watch what happens to the first pulse's output when we add zeros
# at the end.

# %%
torch.manual_seed(0)
pulses = torch.randn(1, 5, 6)
padded = torch.cat([pulses, torch.zeros(1, 20, 6)], dim=1)

stock = torch.nn.LSTM(6, 8, batch_first=True, bidirectional=True)
change = stock(padded)[0][:, :5] - stock(pulses)[0]
print(f"forwards {change[..., :8].abs().max():.4f}   backwards {change[..., 8:].abs().max():.4f}")

# %% [markdown]
# The backward reader starts in the padding, and its memory is already changed when it reaches the
# real pulses. An event's answer would depend on which events share its batch. The cure is to
# reverse only the real pulses, leave the zeros at the end, read *forwards*, and reverse the outputs
# again. The kit's layer does that for a whole batch at once.

# %%
from kit.models.lstm import BothWays

layer = BothWays(6, 8)
backwards = layer.backwards(pulses.flip(1))[0].flip(1)
by_hand = torch.cat([layer.forwards(pulses)[0], backwards], dim=-1)

five = torch.tensor([5])
batch = kit.PulseBatch(padded, lengths=five, counts=five, shortest=5)
torch.allclose(layer(padded, batch)[:, :5], by_hand, atol=1e-6)

# %% [markdown]
# ## Which pulses to keep
#
# An event over the cap must lose some. Keeping the first ones, or the brightest, shows the network
# only part of the event. SolverWorld, whose 12th place this lesson follows, found that a **uniform
# random sample**, kept in time order, beat every such ranking. Compare the two on a bright event:
# the first pulses cover only its start, and the random ones all of it.

# %%
from kit.data.batches import sample_pulses

event = held_out[np.argmin(abs(held_out.counts - 400))]
frame = event.to_frame()
sampled = frame.iloc[sample_pulses(event, np.array([0]), cap=64)[0]]

_, axes = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, title, kept in zip(
    axes, ["the first 64", "64 at random"], [frame[:64], sampled], strict=True
):
    ax.scatter(frame.time / 1000, frame.z, s=8, color="0.75")
    ax.scatter(kept.time / 1000, kept.z, s=14)
    ax.set(title=title, xlabel="time (µs)", ylabel="z (m)")

# %% [markdown]
# ## Training
#
# The network has one output for each pulse, and must sum them up in one answer. We let it learn a
# weight for each pulse, which is called **attention**, and take the weighted mean.
#
# The model goes into the kit's runs folder, where lessons 6 and 7 find it. A checkpoint is written
# every minute, so after a disconnect, running the cell again carries on. On Colab, mount Drive
# first, and the runs folder will be there.

# %%
out = kit.runs_folder() / f"{NAME}.safetensors"
choices = {"attention": True, "selection": "uniform"}
run = kit.train(RECIPE, data, out=out, minutes=MINUTES, steps=STEPS, resume=True, **choices)

# %% [markdown]
# The held-out score, on the right, should lie below the dashed line fit from early on, and level
# off as the learning rate falls to zero.

# %%
validation = kit.split(data).fit.read(data, run.model.card["validation"]["events"])
kit.plots.curves([run], line_fit=kit.score(kit.line_fit(validation), validation.truth))

# %% [markdown]
# ## What four draws buy
#
# A random sample can be drawn again. Each draw gives a slightly different vector, and their mean is
# better than any one. Only events over the cap need further draws, so the higher the cap, the less
# they cost and the less they buy.

# %%
model, rows = run.model, []
for cap in [model.inputs.max_pulses // 4, model.inputs.max_pulses // 2, model.inputs.max_pulses]:
    one, four = (
        kit.score(kit.predict(model, held_out, draws, pulses=cap), held_out.truth)
        for draws in (1, 4)
    )
    rows.append([cap, (held_out.counts > cap).mean(), one, four, one - four])
print(f"On {data} the line fit scores {kit.score(kit.line_fit(held_out), held_out.truth):.4f}.")
pd.DataFrame(rows, columns=["cap", "share over it", "1 draw", "4 draws", "gain"]).round(4)

# %% [markdown]
# ## Where it looks
#
# Here are the attention weights on an event that the model is sure about. Nobody told it which
# pulses matter. Large, dark markers carry the answer; but by then each has read the whole event, so
# a heavy pulse is where the summary is *collected*, not necessarily where the evidence lies.

# %%
fits = (held_out.counts <= model.inputs.pulses) * np.linalg.norm(
    kit.predict(model, held_out), axis=1
)
event = held_out[np.argmax(fits)]
batch = kit.make_batch(event, model.inputs)
with torch.no_grad():
    weights = model.attention_weights(model.states(batch), batch)[0].numpy()
kit.plots.attention(event, weights)

# %% [markdown]
# ## What we learnt
#
# - Sorting by length removes nearly all the work on padding.
# - Padding leaks into a backward LSTM unless each event is reversed within its own length.
# - Random samples make a cap cheap, and averaging a few wins back part of what it lost.
#
# ## Things to try
#
# 1. Set `"attention": False` under a new `NAME`, and stop before the last figure. The model then
#    takes the mean and maximum over the pulses. Which is better?
# 2. Try `"selection": "non-auxiliary-first"`, which spends the cap on the likely signal.
# 3. Score only the events over the cap, with 1, 2, 4, 8 and 16 draws. Where does the gain level
#    off?
