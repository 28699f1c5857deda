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
# # 6. Blending your models
#
# Different networks make different mistakes, so an average of their answers may beat the best of
# them. Such a team is an **ensemble**, its models are **members**, and their average is a
# **blend**. How should vectors be averaged? With what weights? And which members are worth their
# time?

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
MODELS = None  # a list of model files; None takes yours, from lessons 2 to 4
STEPS = 350  # for each of two twins
TRIAL_STEPS = 150  # for stand-ins, if you have fewer than three models
EVENTS = 10_000  # to fit on, and as many again to report on
KEEP = 6  # the most members in the saved ensemble
METHOD = "powell"  # how it mixes them: mean, least-squares, powell, vote or stack

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import kit
from kit.lessons import expect, experiment, paired

data = kit.open_data(DATA, SIMULATED_EVENTS)
files = list(MODELS or kit.trained_models())
stand_ins = ["sensor-transformer-small", "dynedge-small", "lstm-small"]
for recipe in [] if MODELS else stand_ins[len(files) :]:
    print(f"Training a stand-in: {recipe}")
    files.append(experiment(recipe, data, steps=TRIAL_STEPS).path)
[Path(file).name for file in files]

# %% [markdown]
# ## The members
#
# We need each model's vectors on two sets of events that none has trained on. Everything that we
# *choose* is chosen on the first set, `fit`. The second, `report`, is only for scores. `kit.Lab`
# predicts both, and keeps the vectors.

# %%
lab = kit.Lab(files, data, events=EVENTS, caps=[4096], draws=1)  # each model at its largest cap
print(lab)
lab.table()[["score", "seconds per million"]].round(4)

# %% [markdown]
# The number after `@` is the member's cap. The last column is its price on this machine.
#
# A good member is accurate, and also *different*. The table below gives the correlation of two
# members' errors over the events. Near 1, they fail on the same events. Background events make
# every pair look alike, since all members fail on them.

# %%
names = [name.split("-small")[0] for name in lab.names]
lab.correlations().round(2).set_axis(names, axis=1)

# %% [markdown]
# ## The plain mean
#
# It is tempting to make every vector length 1 before averaging, since only directions are scored.
# But the length is the member's confidence (lesson 2). Left alone, a member that is sure of an
# event outvotes one that is guessing. We try both ways. The control is the member that is best on
# the fitting events.

# %%
vectors, truth = lab.vectors["report"], lab.truth["report"]  # (members, events, 3), (events, 3)
fitting, fitting_truth = lab.vectors["fit"], lab.truth["fit"]
best = np.argmin([kit.score(own, fitting_truth) for own in fitting])

answers = {
    "best member": vectors[best],
    "mean of unit vectors": kit.unit(vectors).mean(axis=0),
    "mean as they come": vectors.mean(axis=0),
}
paired({name: kit.angular_error(found, truth) for name, found in answers.items()}, data)

# %% [markdown]
# In the saved run both means *lose* to the best member. It is far ahead of the others, and an equal
# say for them drags it down. Of the two means, though, the one that keeps the lengths is better:

# %%
paired({name: kit.angular_error(answers[name], truth) for name in list(answers)[1:]}, data)

# %% [markdown]
# ## Fitted weights
#
# Better members deserve more weight. The blend is then a weighted sum, and we search for the
# weights with the best score on the fitting events. **Powell's method** needs no gradient: it tries
# one way of changing the weights after another, and follows each as far as pays.


# %%
def blend(weights, vectors):
    return sum(weight * own for weight, own in zip(weights, vectors, strict=True))


def fitting_score(weights):
    return kit.score(blend(weights, fitting), fitting_truth)


weights = minimize(fitting_score, np.ones(len(fitting)), method="Powell", tol=1e-6).x
weights /= weights.sum()  # only their ratios matter

# %% [markdown]
# The kit's own search is faster with many members, and arrives at nearly the same weights.

# %%
everyone = lab.stages()[0]
print("by hand", weights.round(2), f"score on the fitting events {fitting_score(weights):.4f}")
print("kit    ", everyone.weights.round(2), f"score on the fitting events {everyone.score:.4f}")

# %%
answers["fitted weights"] = blend(weights, vectors)
paired({name: kit.angular_error(found, truth) for name, found in answers.items()}, data)

# %% [markdown]
# Most of the weight goes to the best member, and the blend no longer trails it. But the gain over
# that member is so small that the saved run cannot tell it from zero. Much weaker members have
# little to add.
#
# ## When the members are equals
#
# So when does blending pay? We try two models that differ only in their seed, and so only by luck.
# The first is from lesson 4's ablation, if you have run it.

# %%
options = {"steps": STEPS, "validations": 1}
twins = [experiment("sensor-transformer-small", data, seed=seed, **options) for seed in (1, 2)]
events = lab.parts["report"].read(data, EVENTS)
one, other = (kit.predict(twin, events) for twin in twins)
found = {"one twin": one, "the other": other, "their mean": one + other}
paired({name: kit.angular_error(own, truth) for name, own in found.items()}, data)

# %% [markdown]
# This time the plain mean is ahead of both, since their random mistakes partly cancel. The gain is
# small: the saved run cannot tell the mean from the luckier twin. That is typical: the 12th place's
# blend of six gained 0.006 over its best member.
#
# ## Which members to keep
#
# Back to your models. A small weight does not always mark a useless member: two near-copies share
# one weight between them. So we ask directly. Drop each member in turn, refit the others, and let
# go of the one that is missed least. Then repeat. Each row is a blend of that many members, and
# names the one to go next.

# %%
lab.elimination().round(4)

# %% [markdown]
# On the fitting events more members never hurt, since a weight can be 0. The column `report` is the
# honest one. Where it stops improving, a further member only costs time.
#
# ## Other ways to mix
#
# Least squares finds weights in one line, but for another loss than our metric. In a **vote**, a
# member that disagrees too much with the best one is ignored for that event. A **stacker** is a
# small network that corrects the weighted sum. The control here is Powell's method, and a positive
# difference means worse.

# %%
lab.methods(KEEP).rename(columns={"95% within": "interval (±)"}).round(4)

# %% [markdown]
# In the saved run the plain mean is clearly behind, and all the others are within about their
# intervals of Powell's method. With one member so far ahead, there is nothing for a cleverer method
# to find.
#
# ## Save it
#
# The saved folder also holds weights for each smaller set of members, in case a time limit forces
# some out. If the blend loses to its best member, the kit saves that member alone, and says so.
# Lesson 7 finds the folder by itself.

# %%
ensemble = lab.ensemble(METHOD, KEEP)
folder = kit.save_ensemble(ensemble, kit.runs_folder() / "ensemble")
ensemble

# %% [markdown]
# A mean hides a lot, so we look at where the errors are. On the left, neutrinos from below (a large
# zenith) seem far harder. That is the background at work: the model follows a muon from above,
# which is furthest from a label below. The error falls for bright events, and far more steeply with
# the vector's length.

# %%
kit.plots.error_breakdown(kit.evaluate(data, folder, events=EVENTS))
plt.show()

# %% [markdown]
# ## What we learnt
#
# - Add vectors as they come, because their lengths are confidences.
# - A plain mean can help a little if the members are about equally good. Otherwise, fit weights.
# - Choose on one set of events, and report on another.
#
# ## Exercises
#
# ### Exercise 1: let the surest member answer
#
# Instead of averaging, take for each event the one vector that is longest. Does that beat the
# fitted weights?


# %% tags=["exercise"]
def surest(vectors):
    """(members, events, 3) -> (events, 3)"""
    ...


# %% tags=["check"]
toy = np.array([[[0.1, 0, 0], [0, 0.9, 0]], [[0, 0, -0.5], [0.2, 0, 0]]])
if expect(surest(toy), [[0, 0, -0.5], [0, 0.9, 0]], "Take the argmax of the lengths."):
    both = {"fitted weights": answers["fitted weights"], "surest": surest(vectors)}
    display(paired({name: kit.angular_error(found, truth) for name, found in both.items()}, data))

# %% [markdown]
# ### Exercise 2: why two sets of events?
#
# Write the search for weights as a function. The check gives it only 20 events, and then compares
# its score on those with its score on the report events. The control is our weights from above.


# %% tags=["exercise"]
def fit_weights(vectors, truth):
    """The weights with the best score, scaled to add up to 1."""
    ...


# %% tags=["check"]
x, y, _ = np.eye(3)
toy = np.array([[x], [y]]), kit.unit([3 * x + y])  # two members, and one event
if expect(fit_weights(*toy), [0.75, 0.25], "Score the arguments, not `fitting`.", tolerance=0.02):
    few = fitting[:, :20], fitting_truth[:20]
    for name, own in [("fitted on all", weights), ("fitted on 20", fit_weights(*few))]:
        seen, unseen = kit.score(blend(own, few[0]), few[1]), kit.score(blend(own, vectors), truth)
        print(f"{name}: {seen:.3f} on those 20 events, {unseen:.3f} on the report events")

# %% [markdown]
# ## Sources
#
# All are among the [competition's
# write-ups](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice/discussion), except
# the last.
#
# - SolverWorld, *12th Place Solution Details*: vectors as they come, Powell's method, and dropping
#   members.
# - Team QuData's write-up of their 11th place: the correlation of errors, and the stacker.
# - Chen Li, *Refine Neutrino Events Reconstruction with BEiT-3*,
#   [arXiv:2308.13285](https://arxiv.org/abs/2308.13285): the vote.
