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
# # 3. An event as a sequence
#
# Pulses arrive one after another, like words in a sentence. An **LSTM** (long short-term memory)
# reads such a sequence one step at a time, and keeps a running memory of it. We build one. Then we
# meet the difficulty of all sequences: events have anything from 20 pulses to 100,000, while a
# batch must be a rectangle.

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
DATA = None  # a competition folder; None finds one, or else simulates events
SIMULATED_EVENTS = 200_000  # how many to simulate in that case
RECIPE = "lstm-small"  # "lstm" is the published size, for a GPU
STEPS = 300  # of training, for the model that later lessons use
MINUTES = None  # stops that training early; running the cell again carries on
TRIAL_STEPS = 150  # for each run of an experiment
EVENTS = 10_000  # held-out events to score on

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

import kit
from kit.lessons import expect, experiment, paired

data = kit.open_data(DATA, SIMULATED_EVENTS)
held_out = kit.split(data).report.read(data, EVENTS)
data

# %% [markdown]
# ## The LSTM cell
#
# The LSTM carries two vectors from pulse to pulse: its memory $c$ and its output $h$. From the new
# pulse and the last output, a linear layer makes a candidate for the memory, and three **gates**. A
# gate is a vector of numbers from 0 (shut) to 1 (open).
#
# - The *forget gate* says how much of the old memory stays.
# - The *input gate* says how much of the candidate is added.
# - The *output gate* says how much of the memory is shown.
#
# So the network can learn to shut the input gate on a noise pulse, and to carry its memory past it
# unchanged.

# %%
torch.manual_seed(0)
lstm, pulses = nn.LSTM(6, 8, batch_first=True), torch.randn(1, 5, 6)


def cell(pulse, h, c):
    mixed = lstm.weight_ih_l0 @ pulse + lstm.weight_hh_l0 @ h + lstm.bias_ih_l0 + lstm.bias_hh_l0
    input_gate, forget_gate, candidate, output_gate = mixed.chunk(4)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c.tanh(), c


# %% [markdown]
# The same cell, with the same weights, reads every pulse. Our loop gives the numbers of PyTorch's
# layer, which is the one that the kit uses.

# %%
h, c, outputs = torch.zeros(8), torch.zeros(8), []
for pulse in pulses[0]:
    h, c = cell(pulse, h, c)
    outputs.append(h)
torch.allclose(torch.stack(outputs), lstm(pulses)[0][0], atol=1e-6)

# %% [markdown]
# ## What padding costs
#
# The simple way to a rectangle is to cut every event at some **cap**, and to fill shorter ones with
# zeros, called **padding**. The network then computes on the zeros too. Padding only to each
# batch's longest event helps less than one would hope, since most batches hold one long event.
# Sorting by length first puts like with like.

# %%
lengths = np.minimum(held_out.counts, 384)


def work(batches):
    return sum(len(batch) * batch.max() for batch in batches) / lengths.sum()


pieces = max(len(lengths) // 64, 1)
print(f"padded to the cap      {384 / lengths.mean():.2f} times the real pulses")
print(f"to the batch's longest {work(np.array_split(lengths, pieces)):.2f}")
print(f"sorted by length first {work(np.array_split(np.sort(lengths), pieces)):.2f}")

# %% [markdown]
# The kit sorts for every model, and afterwards puts the answers back in order. It fills each batch
# up to a number of *pulses*, not of events, so that all batches need about equal memory.
#
# ## Padding can also change the answer
#
# We want each pulse to know what came before it and what came after, so one LSTM reads forwards and
# another backwards. Watch how far the outputs for our five pulses change when we add zeros at the
# end.

# %%
padded = torch.cat([pulses, torch.zeros(1, 20, 6)], dim=1)
stock = nn.LSTM(6, 8, batch_first=True, bidirectional=True)
change = (stock(padded)[0][:, :5] - stock(pulses)[0]).abs()
print(f"forwards {change[..., :8].max():.4f}   backwards {change[..., 8:].max():.4f}")

# %% [markdown]
# The backward reader starts in the padding, so its memory has changed before it reaches a real
# pulse. An event's answer would depend on which events share its batch. The cure is to reverse only
# the real pulses, read them forwards, and reverse the outputs again. The kit's layer does that, so
# the padding changes nothing.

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
# An event over the cap must lose some pulses. Here are three ways to choose 32 of them, on one
# event. A uniform random sample covers the whole event, noise and all. The earliest pulses are some
# noise, and then the start of the real light. The third way takes the auxiliary pulses only if
# there is room.

# %%
from kit.data.batches import sample_pulses

selections = ["uniform", "earliest", "non-auxiliary-first"]
event = held_out[np.argmin(abs(held_out.counts - 130))]
frame = event.to_frame()

_, axes = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
for ax, selection in zip(axes, selections, strict=True):
    kept = frame.iloc[sample_pulses(event, np.array([0]), 32, selection)[0]]
    ax.scatter(frame.time / 1000, frame.z, s=8, color="0.75", label="dropped")
    ax.scatter(kept.time / 1000, kept.z, s=14, label="kept")
    ax.set(title=selection, xlabel="time (µs)")
axes[0].set(ylabel="z (m)")
axes[2].legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()

# %% [markdown]
# SolverWorld, whose 12th place this lesson follows, found that a uniform sample beat every ranking
# that he tried. His caps were 128 pulses and more. Does that hold at a cap of 32, with a short
# training? The uniform sample is our control, and we run it with a second seed too.


# %%
def errors(model, events=held_out, **options):
    return kit.angular_error(kit.predict(model, events, **options), events.truth)


trial = {"steps": TRIAL_STEPS, "pulses": 32, "max_pulses": 32, "validations": 1}
trials = {name: experiment(RECIPE, data, selection=name, **trial) for name in selections}
trials["uniform, another seed"] = experiment(RECIPE, data, selection="uniform", seed=1, **trial)
paired({name: errors(run) for name, run in trials.items()}, data)

# %% [markdown]
# Here it does not hold: both rankings are better, by more than the seeds differ. A typical event
# has about 65 pulses, and two thirds of them are auxiliary. So a uniform 32 throws away half of the
# real light. At a cap of 128, nearly nine events in ten would lose nothing at all. A finding
# belongs to the conditions under which it was made.
#
# ## What four draws buy
#
# A random sample can be drawn again. Each **draw** gives a slightly different vector, and we can
# average them. We try that with the uniform model, against a single draw.

# %%
over_cap = held_out[held_out.counts > 32][: EVENTS // 2]
draws = {"1 draw": 1, "4 draws": 4}
paired({name: errors(trials["uniform"], over_cap, draws=n) for name, n in draws.items()}, data)

# %% [markdown]
# Four draws win back part of what the cap lost, for four times the work. (This table is on the
# events over the cap alone.) An event under the cap needs only one draw, so with a high cap the
# extra draws cost little and buy little.
#
# ## Training
#
# The network has one output for each pulse, and must sum them up in one answer. That is called
# **pooling**. We let it learn a weight for each pulse, and take the weighted mean. The recipe takes
# non-auxiliary pulses first, which does not depend on how much noise comes before the light. Its
# cap is 64 in training, and 128 afterwards.

# %%
checks = {"validations": 5, "validation_events": 2000}
run = experiment(RECIPE, data, share=True, steps=STEPS, minutes=MINUTES, attention=True, **checks)

# %%
line_fit = kit.angular_error(kit.line_fit(held_out), held_out.truth)
vectors = kit.predict(run, held_out)
paired({"line fit": line_fit, RECIPE: kit.angular_error(vectors, held_out.truth)}, data)

# %% [markdown]
# It beats the line fit too. Here are its pooling weights on the small event that it is surest of.
# Large, dark markers count the most, and most auxiliary pulses count for next to nothing. When the
# pooling happens, each output has read the whole event, so a heavy pulse is where the answer is
# *collected*, and not always where the evidence lies.

# %%
model = run.model
event = held_out[
    np.argmax((held_out.counts <= model.inputs.pulses) * np.linalg.norm(vectors, axis=1))
]
batch = kit.make_batch(event, model.inputs)
with torch.no_grad():
    weights = model.attention_weights(model.states(batch), batch)[0].numpy()
kit.plots.attention(event, weights)

# %% [markdown]
# ## What we learnt
#
# - An LSTM's gates decide what its memory keeps, takes in and shows.
# - Sorting by length removes nearly all the work on padding.
# - Padding leaks into a backward LSTM, unless each event is reversed within its own length.
# - Under a tight cap, a ranking beats a random sample. Averaging several draws helps too.
#
# ## Exercises
#
# ### Exercise 1: a mean that ignores padding
#
# The simplest pooling is the mean over the pulses. But an LSTM's outputs in the padding are not
# zero, and must not count. Write the mean over each event's real pulses.


# %% tags=["exercise"]
def masked_mean(states, lengths):
    """(events, pulses, width) and (events,) -> (events, width)."""
    ...


# %% tags=["check"]
states, real = torch.randn(2, 4, 3), torch.tensor([4, 2])
wanted = torch.stack([states[0].mean(dim=0), states[1, :2].mean(dim=0)])
solved = expect(
    masked_mean(states, real), wanted, "torch.arange(4) < lengths[:, None] marks real pulses."
)

# %% [markdown]
# ### Exercise 2: a ranking of your own
#
# Write a selection that keeps the pulses with the most charge, still in time order. The check
# counts how much of the real light it keeps, beside two of the selections above.


# %% tags=["exercise"]
def brightest(charge, cap):
    """The positions of the `cap` largest charges, in rising order of position."""
    ...


# %% tags=["check"]
if expect(brightest(np.array([1.0, 9, 2, 7, 0.5, 8]), 3), [1, 3, 5], "np.argsort, then np.sort."):
    some, shares = over_cap[:300], {"brightest": [], "uniform": [], "non-auxiliary-first": []}
    for one in (some[n] for n in range(len(some))):
        kept = {name: sample_pulses(one, np.array([0]), 32, name)[0] for name in list(shares)[1:]}
        for name, rows in (kept | {"brightest": brightest(one.charge, 32)}).items():
            shares[name].append((~one.auxiliary[rows]).sum() / (~one.auxiliary).sum())
    for name, values in shares.items():
        print(f"{name} keeps {np.mean(values):.0%} of an event's non-auxiliary pulses")

# %% [markdown]
# ## Sources
#
# - Hochreiter and Schmidhuber, *Long Short-Term Memory*, Neural Computation 9 (1997). The equations
#   here are those of PyTorch's `nn.LSTM`.
# - SolverWorld, *12th Place Solution Details*, among the [competition's
#   write-ups](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice/discussion): the
#   network, the random sample and the four draws.
