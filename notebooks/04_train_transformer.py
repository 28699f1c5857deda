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
# # 4. Every pulse looks at every other
#
# A graph layer sees a few neighbours, and an LSTM passes news along one pulse at a time. But the
# best evidence for a direction is often a pair of pulses at opposite ends of the detector. A
# **transformer** compares all pairs directly, and the competition's best solutions were built on
# it. We build its block. Then we take ideas out of a good model one at a time, to see which of them
# pay.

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
RECIPE = "sensor-transformer-small"  # "sensor-transformer" is the full size, for a GPU
STEPS = 350  # of training, for that model and for each variant of it
MINUTES = None  # stops the first of those early; running the cell again carries on
TRIAL_STEPS = 100  # for each run of the shorter experiment
EVENTS = 10_000  # held-out events to score on

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

import kit
from kit.lessons import expect, experiment, paired

data = kit.open_data(DATA, SIMULATED_EVENTS)
held_out = kit.split(data).report.read(data, EVENTS)
data

# %% [markdown]
# ## Attention
#
# Each pulse becomes a vector, called a **token**. Linear layers make three more from it: a *query*
# (what am I looking for?), a *key* (what do I offer?) and a *value* (what do I pass on?).
#
# **Attention** gives each pair of tokens a **logit**, a raw score of how well the key matches the
# query. **Softmax** turns a token's logits into positive weights that add up to 1. The token then
# gets the weighted mean of all values. With $d$ numbers in a key:
#
# $$\mathrm{softmax}\left(\frac{Q K^T}{\sqrt d}\right) V.$$


# %%
def attention(q, k, v):
    logits = q @ k.mT / k.shape[-1] ** 0.5  # (..., tokens, tokens)
    return logits.softmax(dim=-1) @ v


torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 10, 16)
torch.allclose(attention(q, k, v), F.scaled_dot_product_attention(q, k, v), atol=1e-5)

# %% [markdown]
# One set of weights can ask only one question. **Multi-head attention** cuts the vectors into
# pieces, called heads, and lets each piece attend by itself. One head might look along the string,
# and another for the earliest light. A last linear layer mixes their results. We borrow the random
# weights of one of the kit's blocks.

# %%
from kit.models.layers import Block

block = Block(width=16, heads=4, hidden=32, norm="pre")


def multi_head(x):
    events, tokens, width = x.shape
    pieces = block.qkv(x).view(events, tokens, 3, 4, width // 4)
    q, k, v = pieces.permute(2, 0, 3, 1, 4)  # each is (events, heads, tokens, width / heads)
    joined = attention(q, k, v).transpose(1, 2).reshape(events, tokens, width)
    return block.project(joined)


# %% [markdown]
# ## The block
#
# A **block** is attention, and then an MLP on each token. Two details let many blocks be stacked.
# Each half is *added* to its input, so it has only a correction to learn. And **LayerNorm** first
# brings each token to mean 0 and spread 1, so that no numbers run away.


# %%
def layer_norm(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def our_block(x):
    x = x + multi_head(layer_norm(x))
    hidden = F.gelu(
        F.linear(layer_norm(x), block.up.weight, block.up.bias)
    )  # GELU is a smooth bend
    return x + block.down(hidden)


x = torch.randn(2, 10, 16)
torch.allclose(our_block(x), block(x, mask=None), atol=1e-5)

# %% [markdown]
# That is the kit's block, which also learns a scale and a shift after each LayerNorm. A transformer
# is a stack of them. One extra learnt token, the **class token**, stands in front of the pulses and
# gathers what the network's last MLP needs for the answer.
#
# ## Does the Fourier code pay?
#
# How should a position become a token? A network is slow to tell 300 m from 301 m when they are the
# inputs 0.600 and 0.602. The published transformers therefore show each number through many sines
# and cosines, like the hands of a clock. This is the **Fourier code**. Each column of the figure is
# one position's code: the top rows change within a metre, and the bottom rows hardly at all.

# %%
metres = torch.linspace(0, 60, 600)
frequencies = 10_000 ** (-torch.arange(32) / 32)
code = (metres[:, None] / 500 * 4096 * frequencies).sin()

plt.imshow(code.T, aspect="auto", extent=(0, 60, 32, 0), cmap="coolwarm")
plt.gca().set(xlabel="position (m)", ylabel="sine number, from fast to slow")
plt.colorbar(label="value")
plt.show()

# %% [markdown]
# We try it in a small transformer over pulses. The control gets the six published features as plain
# numbers. The second run gets them through the code. The third gets lesson 2's 22 features instead.


# %%
def errors(model):
    return kit.angular_error(kit.predict(model, held_out), held_out.truth)


trial = {"steps": TRIAL_STEPS, "pulses": 32, "max_pulses": 32, "validations": 1}
inputs = {
    "6 plain numbers": {"features": "published"},
    "their Fourier code": {"features": "published", "fourier": 32},
    "22 features": {"features": "centred"},
}
runs = {name: experiment("iseecube-small", data, **trial, **own) for name, own in inputs.items()}
paired({name: errors(run) for name, run in runs.items()}, data)

# %% [markdown]
# The code helps a little, but the model is still close to guessing, at 1.571. The code's authors
# trained for days, and a hundred steps cannot show what it is worth then. When time is short,
# features that we work out for the network pay far more. So let us go further that way.
#
# ## The sensor transformer
#
# The kit's best small model has four ideas.
#
# 1. A token is a **sensor**, with its first few pulses. Noise far from any light is dropped.
# 2. **Fitted features** say how early or late each sensor is against a track that was fitted to the
#    event. The network has only a correction to learn.
# 3. **Turning** rotates each event so that this track always comes from the same azimuth, and
#    rotates the answer back. What is learnt for one side then serves for all.
# 4. A **modern block** has its last layers start at zero, so that at first it passes its input on
#    unharmed. It also puts the queries and keys through LayerNorm, which keeps the logits small.
#
# The first makes events much shorter, and attention's work grows with the square of the length.

# %%
sensors = kit.RECIPES[RECIPE].inputs.candidates(held_out)
print(f"median pulses {np.median(held_out.counts):.0f}, tokens {np.median(sensors.counts):.0f}")

# %%
checks = {"validations": 3, "validation_events": 2000}
run = experiment(RECIPE, data, share=True, steps=STEPS, minutes=MINUTES, **checks)

# %% [markdown]
# ## An ablation
#
# An **ablation** takes one idea out and leaves all else alone. We do that for the last three. As in
# lesson 2, a run with another seed shows how much is luck. The "post-norm" block is that of the
# first transformer, which has its LayerNorm after each sum.

# %%
changes = {
    "another seed": {"seed": 1},
    "without fitted features": {"hide": ["track_", "point_", "hit_"]},
    "without turning": {"turn": False},
    "with the post-norm block": {"block": "post"},
}
ablation = {"everything": errors(run)}
for name, change in changes.items():
    ablation[name] = errors(experiment(RECIPE, data, steps=STEPS, validations=1, **change))
paired(ablation, data)

# %% [markdown]
# The second row changes only the seed, and yet the saved run calls it better. An interval allows
# for the luck of the events, but not for the luck of the training.
#
# So an idea has earned its place only if taking it out costs clearly more than a change of seed
# does. The fitted features and the modern block pass that test. Turning does not: this experiment
# cannot tell it from luck. That does not prove it useless. It would take more seeds and more events
# to say.
#
# All of this holds for a short run. Given more time, a network may learn for itself some of what we
# hand it here.
#
# ## What we learnt
#
# - Attention is a weighted mean of all tokens, with weights that the tokens choose.
# - A block adds multi-head attention and an MLP to its input, each after a LayerNorm.
# - In a short run, good features are worth far more than the Fourier code.
# - An ablation with a second seed tells which ideas pay, and which it cannot judge.
#
# ## Exercises
#
# ### Exercise 1: hide the padding
#
# Our attention would read padding as if it were pulses. Set the logits of padded *keys* to
# $-\infty$, which softmax turns into a weight of exactly 0.


# %% tags=["exercise"]
def masked_attention(q, k, v, length):
    """As `attention`, where only the first `length` tokens are real."""
    ...


# %% tags=["check"]
solved = expect(
    masked_attention(q, k, v, 7), attention(q, k[:, :7], v[:, :7]), "Keys are the last axis."
)

# %% [markdown]
# ### Exercise 2: turn an event
#
# Rotate points about the vertical axis, so that a direction of the given azimuth comes to lie at
# azimuth 0. Heights stay as they are.


# %% tags=["exercise"]
def turned(points, azimuth):
    """(n, 3) -> (n, 3)"""
    ...


# %% tags=["check"]
toy = np.array([[4.0, 3, 2], [0, 5, -1]])
solved = expect(
    turned(toy, np.arctan2(3, 4)), [[5, 0, 2], [3, 4, -1]], "Rotate by minus the azimuth."
)

# %% [markdown]
# ### Exercise 3: your own ablation
#
# What are a sensor's single pulses worth, beside its first time and total charge? Their features'
# names start with `pulse_` or `quartile_`. Pick those names out, and the check trains without them.


# %% tags=["exercise"]
def single_pulses(names):
    """The list of those names that tell of a sensor's single pulses."""
    ...


# %% tags=["check"]
names = run.model.inputs.columns
found = single_pulses(names)
if expect(found and sorted(found), sorted(names[-18:]), "str.startswith takes a tuple."):
    blind = experiment(RECIPE, data, steps=STEPS, validations=1, hide=list(found))
    display(paired(ablation | {"without single pulses": errors(blind)}, data))

# %% [markdown]
# ## Sources
#
# - Vaswani and others, *Attention Is All You Need*,
#   [arXiv:1706.03762](https://arxiv.org/abs/1706.03762): the transformer.
# - Bukhari and others, *IceCube - Neutrinos in Deep Ice: The Top 3 Solutions*,
#   [arXiv:2310.15674](https://arxiv.org/abs/2310.15674): the Fourier code for pulses.
# - Chen Li, *Refine Neutrino Events Reconstruction with BEiT-3*,
#   [arXiv:2308.13285](https://arxiv.org/abs/2308.13285): ISeeCube, our transformer over pulses.
# - The model N2-T2 in [timinar/iceaggr](https://github.com/timinar/iceaggr): a token for each
#   sensor, and the modern block.
