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
# # 4. Every pulse sees every other
#
# A graph layer sees a few neighbours, and an LSTM passes news along one pulse at a time. But the
# best evidence for a direction is often a pair of pulses at opposite ends of the detector. A
# **transformer** compares all pairs directly, and the best solutions of the competition were built
# on it. What are its parts, and which of them are worth having when training time is short?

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
RECIPE = "iseecube-small"  # "iseecube" is the published size, for a GPU
MINUTES = 2.0  # the longest that this run may train
STEPS = None  # set it to spread one long schedule over several runs of this notebook
NAME = RECIPE  # of the model's file; a run with other settings needs another name
EVENTS = 10_000  # held-out events to score on
HEAD_MINUTES = 0.5  # for trying a classifier head at the end

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

import kit

data = kit.open_data(DATA, SIMULATED_EVENTS)
held_out = kit.split(data).report.read(data, EVENTS)
data

# %% [markdown]
# ## Attention
#
# Each pulse becomes a vector, called a *token*. From it come a *query* (what am I looking for?), a
# *key* (what do I offer?) and a *value* (what I pass on if chosen). A token's new content is the
# mean of all values, weighted by how well their keys match its query:
#
# $$\mathrm{softmax}\left(\frac{Q K^T}{\sqrt d} + \text{bias}\right) V.$$
#
# The bias is how we hide padding: a logit of $-\infty$ gets a weight of exactly 0. Here are 7 real
# tokens and 3 of padding.

# %%
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 10, 16)
bias = torch.tensor([[0.0] * 7 + [-torch.inf] * 3])

by_hand = (q @ k.mT / 16**0.5 + bias).softmax(dim=-1) @ v
fused = F.scaled_dot_product_attention(q, k, v, bias)
unpadded = F.scaled_dot_product_attention(q, k[:, :7], v[:, :7])
torch.allclose(by_hand, fused, atol=1e-5), torch.allclose(by_hand, unpadded, atol=1e-5)

# %% [markdown]
# torch's fused kernel gives the same numbers, and the padding has no effect. The work grows with
# the *square* of the length, so the length-sorted batches of lesson 3 matter even more here.
#
# A transformer **block** is attention followed by a small network on each token, both added to
# their input. One extra learnt token, the *class token*, stands in front of the pulses and gathers
# the answer. ISeeCube adds three *register* tokens as scratch space.
#
# ## The Fourier code
#
# How should a position become a token? A network learns slowly to tell 300 m from 301 m when they
# are the inputs 0.600 and 0.602. The published models therefore show each number through many sines
# and cosines, like the hands of a clock: slow hands say roughly where, and fast hands say exactly.

# %%
from kit.models.layers import fourier

metres = torch.linspace(0, 60, 600)
scaled = metres / 500 * 4096
frequencies = 10_000 ** (-torch.arange(32) / 32)
code = torch.cat([(scaled[:, None] * frequencies).sin(), (scaled[:, None] * frequencies).cos()], 1)
assert torch.allclose(code, fourier(scaled, 64), atol=1e-3)

plt.imshow(code[:, :32].T, aspect="auto", extent=(0, 60, 32, 0), cmap="coolwarm")
plt.gca().set(xlabel="position (m)", ylabel="sine number, from fast to slow")
plt.colorbar(label="value")
plt.show()

# %% [markdown]
# Each column is one position's code: the top rows change within a metre, the bottom rows hardly at
# all. The price is that the network must learn to read a clock before it learns anything else. With
# days of training that pays. With minutes it does not, so the small recipe feeds a plain layer with
# features measured from the event's centre.
#
# ## Relative position bias
#
# Attention by itself does not know the pulses' order. ISeeCube adds a learnt number to each logit,
# chosen by how many places apart the two pulses are. Near distances get a number each, and far ones
# share, as the widening steps show.

# %%
from kit.models.iseecube import distance_buckets

plt.step(np.arange(-128, 129), distance_buckets(257, torch.device("cpu"))[128], where="mid")
plt.gca().set(xlabel="key's place minus query's place (pulses)", ylabel="row of the bias table")
plt.show()

# %% [markdown]
# ## Training
#
# The model goes into the kit's runs folder, where lessons 6 and 7 find it. A checkpoint is written
# every minute, so after a disconnect, running the cell again carries on. On Colab, mount Drive
# first, and the runs folder will be there.

# %%
out = kit.runs_folder() / f"{NAME}.safetensors"
run = kit.train(RECIPE, data, out=out, minutes=MINUTES, steps=STEPS, resume=True)

# %% [markdown]
# ## Another head: classes in place of a vector
#
# A vector can say "probably there", but not "either here or exactly opposite". A **classifier**
# can. It cuts the sky into 24 x 24 patches of equal area and gives each a probability. We keep the
# trained transformer, swap its head, and go on with the cross-entropy loss.

# %%
swap = {"head": "sky-bins", "loss": "cross-entropy", "learning_rate": 5e-3, "validations": 4}
file = out.with_name(f"{NAME}-classifier.safetensors")
classifier = kit.train(
    "finetune", data, out=file, init=out, minutes=HEAD_MINUTES, resume=True, **swap
)

# %% [markdown]
# Here is its opinion of one event that it is fairly sure of; the map's left and right edges are the
# same direction. The answer that it hands in is the mean of the patches' unit vectors, weighted by
# probability. That mean is short when the probability is spread out, so its length is again a
# confidence.

# %%
model = classifier.model
confidence = np.linalg.norm(kit.predict(model, held_out[:1000]), axis=1)
event = held_out[np.argsort(confidence)[len(confidence) * 9 // 10]]
with torch.no_grad():
    logits = model.head(model.summarise(kit.make_batch(event, model.inputs)))
sky = logits.softmax(-1).view(24, 24)

plt.imshow(sky.T, extent=(0, 2 * np.pi, -1, 1), aspect="auto", cmap="Blues")
plt.colorbar(label="probability")
for label, vector, style in [
    ("truth", event.truth, "r*"),
    ("answer", model.head.decode(logits), "kx"),
]:
    azimuth, zenith = kit.to_angles(np.asarray(vector))
    plt.plot(azimuth, np.cos(zenith), style, markersize=12, label=label)
plt.gca().set(xlabel="azimuth (rad)", ylabel="cos(zenith)")
plt.legend()
plt.show()

# %% [markdown]
# ## Comparing runs
#
# One call lays runs side by side, with only the settings that differ. The two losses are in
# different units, so compare the scores, on the right, and not the losses. The classifier's clock
# starts again at zero, but it inherits all of the first run's training.

# %%
validation = kit.split(data).fit.read(data, run.model.card["validation"]["events"])
kit.plots.curves([run, classifier], line_fit=kit.score(kit.line_fit(validation), validation.truth))
table, _ = kit.compare([run, classifier])
table.T

# %% [markdown]
# ## What we learnt
#
# - Attention compares all pairs of pulses, and a bias of $-\infty$ hides padding exactly.
# - The Fourier code and the relative bias give a large model precision, at the cost of a slow
#   start.
# - Heads are interchangeable, because each ends in a vector whose length is its confidence.
#
# ## Things to try
#
# 1. Pass `fourier=32` to `kit.train`, under a new `NAME`. How far behind does it start?
# 2. The published models end with `loss="angle+mse"`, the metric itself plus a little of their
#    first loss. Fine-tune with `loss="angle+vector-norm"`. Does the score gain? Do the lengths
#    change?
# 3. Set `RECIPE = "icemix-small"`, whose first block also sees how each pair lies in space and
#    time.
