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
# # 2. An event as a graph
#
# The line fit treats every pulse alike, after one hand-made test for noise. Could a network learn
# by itself which pulses belong together? A **graph neural network** (GNN) lets each pulse look at
# its neighbours. We build its layer, choose a loss, write a whole training loop, and train past the
# line fit.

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
RECIPE = "dynedge-small"  # "dynedge" is the published size, for a GPU
STEPS = 450  # of training, for the model that later lessons use
MINUTES = None  # stops that training early; running the cell again carries on
TRIAL_STEPS = 120  # for each run of an experiment
EVENTS = 10_000  # held-out events to score on

# %%
import copy
from itertools import islice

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
# `held_out` are events that no model will train on. We keep them for honest scores.
#
# ## From pulses to a graph
#
# A network receives a **batch**: a few events as one tensor of shape (events, pulses, features). A
# pulse's **features** are the numbers that describe it. We take the six that the published networks
# use: x, y, z, time, charge and the auxiliary flag, scaled to be small.

# %%
event = held_out[np.argmin(abs(held_out.counts - 90))]
batch = kit.make_batch(event, kit.Inputs(features="published"))
x = batch.features[0]
x.shape

# %% [markdown]
# Each pulse is a *node*, with an *edge* from each of the 8 pulses nearest to it in space. Real
# light makes tight knots of short edges, while a noise pulse has to reach far for its neighbours. A
# network can use that difference.

# %%
from kit.models.graph import edge_index

edges = edge_index(batch, k=8)  # (2, edges): from a neighbour j to a pulse i
kit.plots.graph(event, edges.numpy())

# %% [markdown]
# ## EdgeConv
#
# An **MLP** (multi-layer perceptron) is the plainest network: linear layers, each followed by a
# *bend*, a simple non-linear function such as ReLU. In the layer **EdgeConv**, an MLP turns each
# edge into a *message*. It sees the pulse, $x_i$, and how the neighbour differs from it,
# $x_j - x_i$. Each pulse adds up the messages that it receives:
#
# $$x_i' = \sum_{j \in \text{neighbours}(i)} \mathrm{MLP}([x_i,\; x_j - x_i]).$$
#
# The difference holds a step in space and a step in time, so each edge is a tiny line fit.

# %%
torch.manual_seed(0)
first, second = nn.Linear(12, 32), nn.Linear(32, 16)
mlp = nn.Sequential(first, nn.LeakyReLU(), second, nn.LeakyReLU())

j, i = edges
messages = mlp(torch.cat([x[i], x[j] - x[i]], dim=1))
by_hand = torch.zeros(len(x), 16).index_add(0, i, messages)
by_hand.shape

# %% [markdown]
# Our code runs the first linear layer once for every edge. But a linear layer splits:
# $A x_i + B (x_j - x_i) = (A - B) x_i + B x_j$. Each of those terms belongs to one *pulse*, so the
# kit computes them once per pulse and only adds them per edge. With our weights it gives our
# numbers, for an eighth of that layer's work.

# %%
from kit.models.dynedge import EdgeConv
from kit.models.layers import nearest_neighbours

fast = EdgeConv(6, 32, 16, "leaky_relu")
fast.first.load_state_dict(first.state_dict())
fast.second.load_state_dict(second.state_dict())
neighbours = nearest_neighbours(batch.features[..., :3], batch.lengths, k=8)
torch.allclose(fast(batch.features, neighbours, None)[0], by_hand, atol=1e-5)

# %% [markdown]
# The network **DynEdge** stacks such layers. After each it draws the graph anew from the layer's
# first three outputs. At the end it takes the minimum, maximum and mean over the pulses, and a last
# MLP, the **head**, turns those into three numbers.
#
# ## The loss
#
# Training makes a **loss** small: one number that says how wrong the answers are. We could predict
# the two angles, but azimuths of 1 and 359 degrees are neighbours that look far apart. So we
# predict a vector. The loss is the distance from its tip to the tip of the true unit vector.
#
# Nothing forces the prediction to have length 1. Suppose that the model has the right direction for
# some share of the events that look alike, and that the rest are background. What length serves it
# best?

# %%
rng = np.random.default_rng(0)
lengths = np.linspace(0, 1.2, 61)
for share in (0.0, 0.3, 0.6, 0.9):
    solved = rng.random((4000, 1)) < share
    truth = kit.unit(solved * [0, 0, 4] + rng.normal(size=(4000, 3)))
    losses = [np.linalg.norm(truth - [0, 0, length], axis=1).mean() for length in lengths]
    (line,) = plt.plot(lengths, losses, label=f"{share:.0%} solvable")
    plt.plot(lengths[np.argmin(losses)], min(losses), "o", color=line.get_color())
plt.gca().set(xlabel="length of the predicted vector", ylabel="mean loss")
plt.legend()
plt.show()

# %% [markdown]
# The dots mark the best length. It is 0 for pure guessing, and grows towards 1 as more events are
# solvable. So this loss should teach a model to give its **confidence** as a length. We test that
# below.
#
# ## A training loop
#
# A **recipe** names a network, its features and its training settings; `kit.build` makes the
# untrained network. Each **step** of training then does four things. It runs the network on a
# batch, and computes the loss. `backward` finds the **gradient**, which says how each weight
# changes the loss. Last, the **optimiser** moves each weight a little downhill. The **learning
# rate**, `lr`, sets how far.


# %%
def loss_of(model, batch):
    return (model(batch) - batch.direction).norm(dim=1)


def optimiser_for(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


untrained = kit.build("dynedge-small")
stream = {"tokens": 2048, "seed": 0, "event_weight": lambda events: np.ones(len(events))}

# %%
model, history = copy.deepcopy(untrained), []
optimiser = optimiser_for(model)
for training_batch in islice(kit.batches(data, model.inputs, **stream), TRIAL_STEPS):
    loss = loss_of(model, training_batch).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    history.append(loss.item())
print(f"{len(history)} steps; the last loss was {history[-1]:.3f}")

# %% [markdown]
# `stream` asks for batches of up to 2,048 pulses, in a fixed order, with every event drawn once.
# `kit.train` is the same loop with some extras, such as a falling learning rate and an average over
# recent weights. With those switched off, it arrives at our weights.
#
# We call it through `experiment`, which names the model's file after all its settings. So you can
# change anything and run a cell again. A new setting makes a new file, and an old one comes back at
# once.

# %%
ours = {"loss": loss_of, "optimizer": optimiser_for, "device": "cpu", "precision": "float32"}
no_extras = {
    "schedule": lambda done: 1,  # the learning rate stays as it is
    "ema": 0,  # no average over recent weights
    "clip": 1e9,  # no limit on the gradient's size
    "step_events": 1,  # a step for every batch, however few events it has
    "validations": 1,  # keep the last weights, and not the best of several
}
same = experiment(untrained, data, steps=TRIAL_STEPS, **stream, **ours, **no_extras)


def largest_difference(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


print(f"our weights moved by up to    {largest_difference(model, untrained):.6f}")
print(f"they differ from the kit's by {largest_difference(model, same.model):.6f}")

# %% [markdown]
# ## Training in earnest
#
# Now we train with the recipe's own settings: more events in each step, and an optimiser that
# learns faster. With `share=True`, the model goes into the folder `runs`, and joins lesson 6's
# blend. Delete from there any that you do not want in it. A **checkpoint** is written every minute,
# so after a disconnect the cell carries on where it was. On Colab, mount Drive first.
#
# In the log, a numbered "batch" is one of the data's files, as the competition calls them. The
# score is on **validation** events, a second held-out set that only watches the training.

# %%
run = experiment(
    RECIPE, data, share=True, steps=STEPS, minutes=MINUTES, validations=5, validation_events=2000
)

# %% [markdown]
# On the left is the loss on the events that it trains on. On the right is the validation score,
# with the line fit's on the same events. If the left curve kept falling while the right one rose,
# the model would be memorising.
#
# Only the loss's trend matters here. To save time on simulated events, the kit skips three in four
# background events, and counts each of the others four times. That teaches the same, but inflates
# the printed loss.

# %%
kit.plots.curves([run], line_fit=run.model.card["validation"]["line_fit"])

# %% [markdown]
# The validation events chose which checkpoint to keep, so the fair test is on our own set,
# `held_out`. The network should beat the line fit by far more than the interval.


# %%
def errors(model):
    return kit.angular_error(kit.predict(model, held_out), held_out.truth)


vectors = kit.predict(run, held_out)
error = kit.angular_error(vectors, held_out.truth)
paired({"line fit": kit.angular_error(kit.line_fit(held_out), held_out.truth), RECIPE: error}, data)

# %% [markdown]
# Has it learnt to give its confidence? We sort the events into five groups by the length of their
# vector.

# %%
length = np.linalg.norm(vectors, axis=1)
groups = np.array_split(length.argsort(), 5)
means, middles = [error[rows].mean() for rows in groups], [length[rows].mean() for rows in groups]
intervals = [1.96 * error[rows].std() / np.sqrt(len(rows)) for rows in groups]
plt.errorbar(middles, means, intervals, marker="o", capsize=3, label=RECIPE)
plt.axhline(np.pi / 2, color="k", linestyle=":", label="guessing")
plt.gca().set(xlabel="mean length of the vectors", ylabel="mean error (rad)", ylim=(0, 1.7))
plt.legend()
plt.show()

# %% [markdown]
# The shortest vectors are little better than guesses, and the longest are by far the best. So the
# length does rank the events. It is no error bar, though: lesson 9 makes one.
#
# ## What are the extra features worth?
#
# The small recipe gives each pulse 16 more features, such as its place and time relative to the
# event's centre. We take them away in a short run. A second control differs only in its **seed**,
# the number that fixes the random start and the order of the batches. It shows how far two runs
# differ by luck alone, which the interval does not cover.

# %%
trial = {"steps": TRIAL_STEPS, "validations": 1}
changes = {
    "22 features": {},
    "22 features, another seed": {"seed": 1},
    "6 features": {"features": "published"},
}
trials = {name: errors(experiment(RECIPE, data, **trial, **own)) for name, own in changes.items()}
paired(trials, data)

# %% [markdown]
# With six features the model is far behind, by much more than the two seeds differ. In so short a
# run it cannot work the others out for itself. The published networks do, but they train for days.
#
# Your numbers may differ from the saved ones by about as much as the two seeds do. The steps and
# the events are the same for everyone, but processors round differently.
#
# ## What we learnt
#
# - A graph layer sums learnt messages from each pulse's neighbours.
# - A training step is a loss, its gradient, and a small move of the weights.
# - When the loss is a distance, longer vectors are better answers.
# - A difference must beat both its interval and the gap between two seeds.
#
# ## Exercises
#
# ### Exercise 1: the strongest message
#
# The first EdgeConv took the *maximum* of a pulse's messages, and not their sum. Write that. The
# edges are not grouped by pulse, but `messages[i == 0]` picks those of pulse 0. The check uses
# torch-geometric, a library of graph layers.


# %% tags=["exercise"]
def strongest(messages, i, pulses):
    """(edges, width) -> (pulses, width): for each pulse, the maximum over its messages."""
    ...


# %% tags=["check"]
from torch_geometric.utils import scatter

solved = expect(
    strongest(messages, i, len(x)), scatter(messages, i, reduce="max"), "Try amax(dim=0)."
)

# %% [markdown]
# ### Exercise 2: a loss that ignores the length
#
# Write the loss $1 - \cos\theta$, where $\theta$ is the angle between the prediction and the label.
# The check trains with it. Does the score change? Does the length still rank the events? If not,
# could a blend tell when to trust this model?


# %% tags=["exercise"]
def cosine_loss(vectors, truth):
    """(events, 3) and (events, 3) -> (events,). Only `truth` has length 1."""
    ...


# %% tags=["check"]
toy = torch.tensor([[0.0, 0, 5], [2, 0, 0], [0, 3, -4]])
if expect(cosine_loss(toy, torch.eye(3)[[2, 1, 1]]), [0, 1, 0.4], "Divide by the length."):
    cosine = experiment(RECIPE, data, loss=lambda m, b: cosine_loss(m(b), b.direction), **trial)
    found = kit.predict(cosine, held_out)
    own = kit.angular_error(found, held_out.truth)
    display(paired({"distance": trials["22 features"], "cosine": own}, data))
    groups = np.array_split(np.linalg.norm(found, axis=1).argsort(), 5)
    print("scores from short vectors to long:", *(f"{own[rows].mean():.2f}" for rows in groups))

# %% [markdown]
# ### Exercise 3: a layer of your own
#
# `kit.GraphModel` takes any torch-geometric layer. Return one that maps `width` features to
# `width`, such as `SAGEConv` or `TransformerConv` from `torch_geometric.nn`. The check trains it.
# Then try another.


# %% tags=["exercise"]
def my_layer(width): ...


# %% tags=["check"]
@kit.register("my-gnn")
class MyGNN(kit.GraphModel):
    def make_layer(self, width):
        return my_layer(width)


layer = my_layer(6)
if expect(None if layer is None else layer(x, edges).shape, x.shape, "Keep the width."):
    mine = experiment("my-gnn", data, layers=2, width=32, neighbours=4, **trial)
    display(paired({"EdgeConv": trials["22 features"], "yours": errors(mine)}, data))

# %% [markdown]
# ## Sources
#
# - Wang and others, *Dynamic Graph CNN for Learning on Point Clouds*,
#   [arXiv:1801.07829](https://arxiv.org/abs/1801.07829): EdgeConv.
# - IceCube Collaboration, *Graph Neural Networks for Low-Energy Event Classification &
#   Reconstruction in IceCube*, [arXiv:2209.03042](https://arxiv.org/abs/2209.03042): DynEdge.
# - SolverWorld, *12th Place Solution Details*, among the [competition's
#   write-ups](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice/discussion): the
#   distance as a loss.
