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
# # 2. An event as a graph
#
# The line fit treats every pulse alike, after one hand-made test for noise. Could a network learn
# by itself which pulses belong together? A **graph neural network** lets each pulse look at its
# neighbours. We build its layer by hand, see why the loss is a plain distance, train it past the
# line fit, and plug in a layer of our own.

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
MINUTES = 1.5  # the longest that this run may train
STEPS = None  # set it to spread one long schedule over several runs of this notebook
NAME = RECIPE  # of the model's file; a run with other settings needs another name
EVENTS = 10_000  # held-out events to score on
OWN_MINUTES = 0.5  # for the model that we write at the end

# %%
import copy

import matplotlib.pyplot as plt
import numpy as np
import torch

import kit

data = kit.open_data(DATA, SIMULATED_EVENTS)
held_out = kit.split(data).report.read(data, EVENTS)
data

# %% [markdown]
# ## From pulses to a graph
#
# A network receives a `PulseBatch`. Its `features` have a row for each pulse. We take the six that
# the published networks use: x, y, z, time, charge and the auxiliary flag, each scaled to be near
# 1.

# %%
event = held_out[np.argmin(abs(held_out.counts - 90))]
batch = kit.make_batch(event, kit.Inputs(features="published"))
x = batch.features[0]
x.shape

# %% [markdown]
# Each pulse is a node, linked to the 8 pulses nearest to it in space. Real light makes tight knots
# of short links, while a noise pulse has to reach far for its neighbours. That is a difference that
# a network can use.

# %%
from kit.models.graph import edge_index

edges = edge_index(batch, k=8)  # (2, edges): from a neighbour j to a pulse i
kit.plots.graph(event, edges.numpy())

# %% [markdown]
# ## EdgeConv
#
# Along each edge goes a *message*: a small network's view of the pulse, $x_i$, and of how its
# neighbour differs from it, $x_j - x_i$. Each pulse adds up the messages that it receives:
#
# $$x_i' = \sum_{j \in \text{neighbours}(i)} \mathrm{MLP}([x_i,\; x_j - x_i]).$$
#
# The difference holds a step in space and a step in time, so each edge is a tiny line fit.

# %%
torch.manual_seed(0)
first, second, bend = torch.nn.Linear(12, 32), torch.nn.Linear(32, 16), torch.nn.LeakyReLU()
mlp = torch.nn.Sequential(first, bend, second, bend)

j, i = edges
messages = mlp(torch.cat([x[i], x[j] - x[i]], dim=1))
by_hand = torch.zeros(len(x), 16).index_add(0, i, messages)
by_hand.shape

# %% [markdown]
# The torch-geometric library has this layer, and many others like it.

# %%
from torch_geometric.nn import EdgeConv

library = EdgeConv(copy.deepcopy(mlp), aggr="add")
library.nn.load_state_dict(mlp.state_dict())  # it starts from new weights; give it ours
torch.allclose(library(x, edges), by_hand, atol=1e-5)

# %% [markdown]
# Both run the first linear layer once for every edge. But a linear layer splits:
# $A x_i + B (x_j - x_i) = (A - B) x_i + B x_j$. Each of those terms belongs to one *pulse*, so the
# kit computes them once per pulse and only adds them per edge. The numbers are the same, for an
# eighth of that layer's work.

# %%
from kit.models import dynedge
from kit.models.layers import nearest_neighbours

fast = dynedge.EdgeConv(6, 32, 16, "leaky_relu")
fast.first.load_state_dict(first.state_dict())
fast.second.load_state_dict(second.state_dict())
neighbours = nearest_neighbours(batch.features[..., :3], batch.lengths, k=8)
torch.allclose(fast(batch.features, neighbours, None)[0], by_hand, atol=1e-5)

# %% [markdown]
# **DynEdge** stacks such layers. After each it draws the graph anew from the layer's first three
# outputs, so it *learns* what "near" should mean. At the end it takes the minimum, maximum and mean
# over the pulses, and a last small network, the *head*, turns those into three numbers.
#
# ## Why the loss is a vector norm
#
# We could predict the two angles, but azimuths of 1 and 359 degrees are neighbours that look far
# apart. So we predict a vector, and the loss is the distance from its tip to the true unit
# vector's.
#
# Nothing forces the prediction to have length 1. Suppose that the model has the right direction for
# some share of the events that look alike, and that the rest are hopeless. What length serves it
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
# The dots mark the best length. It is 0 for pure guessing and grows towards 1 as the model gets
# surer. So this loss teaches the model to report its **confidence** as a length, which lesson 6
# relies on.
#
# ## Training
#
# The model goes into the kit's runs folder, where lessons 6 and 7 find it. A checkpoint is written
# every minute, so after a disconnect, running the cell again carries on. On Colab, mount Drive
# first, and the runs folder will be there.
#
# The small recipes give each pulse some extra features, such as its place and time relative to the
# event's centre. A large network works those out for itself, but not in minutes.

# %%
out = kit.runs_folder() / f"{NAME}.safetensors"
run = kit.train(RECIPE, data, out=out, minutes=MINUTES, steps=STEPS, resume=True, validations=5)

# %% [markdown]
# On the left is the loss on the events that it trains on. On the right is the score on events that
# it never trains on, with the line fit's on the same events. If the left curve kept falling while
# the right one rose, the model would be memorising. On simulated events the loss can exceed 1: the
# kit skips three in four of the hopeless events, and counts each of the others four times.

# %%
validation = kit.split(data).fit.read(data, run.model.card["validation"]["events"])
kit.plots.curves([run], line_fit=kit.score(kit.line_fit(validation), validation.truth))

# %% [markdown]
# Those events chose which checkpoint to keep, so the fair test is on yet other events. See how the
# network moves events out of the broad hump, towards small errors.

# %%
vectors = kit.predict(run.model, held_out)
kit.plots.errors({"line fit": kit.line_fit(held_out), NAME: vectors}, held_out.truth)
plt.title(f"{len(held_out):,} held-out {'simulated' if data.simulated else 'competition'} events")
plt.show()

# %% [markdown]
# And has it learnt to report its confidence? We sort the events by the length of their vector.

# %%
by_length = np.argsort(np.linalg.norm(vectors, axis=1))
for name, rows in zip(["shortest", "middle", "longest"], np.array_split(by_length, 3), strict=True):
    print(f"{name:>8} third: {kit.score(vectors[rows], held_out.truth[rows]):.3f} rad")

# %% [markdown]
# ## Your own layer
#
# `kit.GraphModel` takes any torch-geometric layer. Here is one in which each pulse learns how much
# attention to pay to each neighbour. The class goes into a module, because a model file holds only
# numbers and a name: whoever loads it later needs the code too.

# %%
module = out.with_name("my_gnn.py")

# %%
# %%writefile "{module}"
from torch_geometric.nn import TransformerConv

import kit


@kit.register("my-gnn")
class MyGNN(kit.GraphModel):
    def make_layer(self, width):
        return TransformerConv(width, width)


# %% [markdown]
# Its name now works as a recipe. The model trains, saves, blends and submits like the kit's own.

# %%
kit.import_code(module)
sizes = {"layers": 2, "width": 32, "neighbours": 4, "validations": 3}
own_file = module.with_name("my-gnn.safetensors")
own = kit.train("my-gnn", data, out=own_file, minutes=OWN_MINUTES, resume=True, **sizes)

# %% [markdown]
# ## What we learnt
#
# - A graph layer sums learnt messages from each pulse's neighbours.
# - Splitting a linear layer moves its work from edges to pulses, and changes no number.
# - Under the vector-norm loss, the prediction's length becomes its confidence.
#
# ## Things to try
#
# 1. Pass `layers=4` or `neighbours=8` to `kit.train`, under a new `NAME`. In equal *time*, does the
#    larger model win? `kit.compare` puts runs side by side.
# 2. Pass `features="published"`. How much of a head start do the extra features give?
# 3. Replace `TransformerConv` by `SAGEConv`, and change the name `my-gnn` too.
