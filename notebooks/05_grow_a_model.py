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
# # 5. Growing a trained network
#
# You have trained a network for days, and now suspect that it is too small. Must you start again?
# Team QuData reached 11th place without doing so: they grew one DynEdge in four stages, and each
# stage kept what the last had learnt. We see how that is done. Then we ask whether it beats the two
# obvious alternatives, training on and starting again.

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
STEPS = 250  # for the parent, and as many again for what follows it
TRIAL_STEPS = 30  # for fine-tuning the shipped weights
EVENTS = 10_000  # held-out events to score on

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

import kit
from kit.lessons import expect, experiment, paired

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
old = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
new = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2))

with torch.no_grad():
    new[0].weight[:4], new[0].bias[:4] = old[0].weight, old[0].bias
    new[2].weight[:, :4], new[2].bias[:] = old[2].weight, old[2].bias
print(f"largest change in the output: {(new(x) - old(x)).abs().max():.4f}")

# %% [markdown]
# The fix is to set the weights that lead *out of* the new units to zero. The new units then compute
# something, but nothing listens to them yet. The weights *into* them must stay random: if both were
# zero, neither would ever get a gradient.

# %%
with torch.no_grad():
    new[2].weight[:, 4:] = 0
print(f"largest change in the output: {(new(x) - old(x)).abs().max():.4f}")

# %% [markdown]
# ## A parent that is too small
#
# Our **parent** has a single graph layer, and a narrow layer after it. For speed, it reads only
# each sensor's first pulse.

# %%
small, large = {"layers": 1, "post_hidden": 16}, {"layers": 2, "post_hidden": 96}
common = {"selection": "first-light", "validations": 4, "validation_events": 2000}
parent = experiment(RECIPE, data, steps=STEPS, **small, **common)
parent

# %% [markdown]
# `kit.grow` applies our trick to a whole model. In DynEdge, every graph layer's output goes into
# one shared layer near the end. So a new graph layer is just more inputs to that one, at zero
# weight. The child starts with its parent's answers. The printout lists the layers that are new or
# wider; `post` is that shared one.

# %%
child, growth = kit.grow(parent.model, **large)
print(growth)

before, after = (kit.predict(m, held_out[:500], precision="float32") for m in (parent.model, child))
print(f"largest change in a prediction: {abs(after - before).max():.4f}")

# %% [markdown]
# ## Four ways to go on
#
# A child that trains will surely improve, but so would the parent. So we need controls.
#
# 1. *Train on:* the parent gets `STEPS` more, at its own size. We do this with two seeds.
# 2. *Grow:* the child gets `STEPS`, with no weights frozen (`frozen=0`) and at the full learning
#    rate (`thawed_rate=1`).
# 3. *Grow cautiously,* as QuData did. At first the old weights are frozen, so that the new ones'
#    early, wild gradients cannot harm them. Then all learn, in smaller moves. This is the kit's
#    default.
# 4. *Start again:* the large network gets twice `STEPS` from scratch, and so as many steps in all
#    as the others.

# %%
further = {"init": parent.path, "steps": STEPS, "seed": 1, **common}
ways = {
    "train on": experiment(RECIPE, data, **small, **further),
    "train on, another seed": experiment(RECIPE, data, **small, **further | {"seed": 2}),
    "grow": experiment(RECIPE, data, **large, **further, frozen=0, thawed_rate=1),
    "grow cautiously": experiment(RECIPE, data, **large, **further),
    "start again": experiment(RECIPE, data, steps=2 * STEPS, **large, **common),
}

# %% [markdown]
# The figure shows the validation scores. All but one of the ways begin where the parent's ends.

# %%
plt.plot(parent.history.step, parent.history.score, "k.-", label="parent")
for name, run in ways.items():
    steps, scores = run.history.step, run.history.score
    if name != "start again":
        steps, scores = [STEPS, *(steps + STEPS)], [parent.score, *scores]
    plt.plot(steps, scores, ".-", label=name)
plt.gca().set(xlabel="steps in all", ylabel="validation score (rad)")
plt.legend()
plt.show()


# %%
def errors(model, events=held_out):
    return kit.angular_error(kit.predict(model, events), events.truth)


outcome = {name: errors(run) for name, run in ways.items()}
paired(outcome | {"the parent": errors(parent)}, data)

# %% [markdown]
# Every way ends with a lower score than the parent's. Without the controls, we would have given
# growth the credit for that. But most of the gain is just more training. In the saved run, growing
# is ahead of training on by no more than a change of seed is, so we call that a tie. The cautious
# way is behind, and starting again is best.
#
# So there is no clear case for growth here. Our parent is seconds old: it has little to protect,
# and little is lost by throwing it away. QuData's parent had trained for days, and starting again
# was out of their reach. That is the case for which growth is made, and one that this lesson is too
# short to test.
#
# ## Fine-tuning
#
# **Fine-tuning** is training on from somebody else's model. The kit's **shipped weights** have seen
# millions of simulated events, but not one real one. With `DATA` set to a few of the competition's
# files, this cell teaches one of them what the simulator got wrong. The learning rate is low: a
# high one would wipe out more than a short run can teach.

# %%
shipped, some = kit.shipped_weights() / "transformer.safetensors", held_out[: EVENTS // 4]
gentle = {"steps": TRIAL_STEPS, "step_events": 128, "learning_rate": 3e-5}
tuned = experiment("finetune", data, init=shipped, **gentle)
paired({"shipped": errors(shipped, some), "fine-tuned": errors(tuned, some)}, data)

# %% [markdown]
# On simulated events it has nothing new to learn, so expect no gain. These scores are on a quarter
# of the events above, so compare them only with each other.
#
# ## What we learnt
#
# - New units with zero outgoing weights leave a model's answers exactly as they were.
# - A grown model gains from the extra training too. Only a control tells the two gains apart.
# - If you can afford to start again, growth may have nothing to offer.
#
# ## Exercises
#
# ### Exercise 1: grow deeper
#
# We made a network wider. Now make one deeper. We will insert `x + second(relu(first(x)))`, with
# two new linear layers. Make those layers, so that this starts out returning `x` unchanged. It must
# still be able to learn.


# %% tags=["exercise"]
def new_layers(width):
    """`first` and `second`, two nn.Linear(width, width)."""
    ...


# %% tags=["check"]
found = None
if layers := new_layers(3):
    first, second = layers
    y = x + second(first(x).relu())
    y.square().sum().backward()
    learns = bool(second.weight.grad.any() or first.weight.grad.any())
    found = ["the same" if torch.equal(y, x) else "changed", "able to learn" if learns else "stuck"]
solved = expect(found, ["the same", "able to learn"], "Zero the second layer, and only that.")

# %% [markdown]
# ### Exercise 2: freeze the old weights
#
# For only the new weights to learn, the old ones' gradients must be zero. Do that for a layer whose
# first `kept` units are old.


# %% tags=["exercise"]
def frozen_gradient(gradient, kept):
    """A copy of a (units, inputs) gradient, with the old units' rows set to zero."""
    ...


# %% tags=["check"]
gradient = torch.ones(3, 2)
found = frozen_gradient(gradient, 2)
if found is not None and not gradient.all():
    print("Not yet: the gradient itself has changed. Work on gradient.clone().")
else:
    solved = expect(found, [[0, 0], [0, 0], [1, 1]], "A unit's weights are a row.")

# %% [markdown]
# ## Sources
#
# - Team QuData's write-up of their 11th place, among the [competition's
#   write-ups](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice/discussion):
#   growing in stages, with the old weights frozen at first.
# - Chen, Goodfellow and Shlens, *Net2Net*, [arXiv:1511.05641](https://arxiv.org/abs/1511.05641):
#   growing a network without changing its answers.
