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
# # 8. The same tools on RNA
#
# An **RNA** is a chain of the **bases** A, C, G and U, which folds back on itself: A pairs with U,
# and G with C. A run of pairs is a **stem**, and a stem with a loop at its end is a **hairpin**.
# Chemists probe the fold with two reagents, DMS and 2A3, that mostly attack *unpaired* bases. How
# strongly a base is attacked is its **reactivity**. Kaggle's Ribonanza competition asked for each
# base's reactivity, from the letters alone.
#
# The data could hardly be less like light in ice, yet the same training loop serves. We meet two
# new problems: every label has its own error bar, and the test sequences are longer than any in
# training.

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
DATA = None  # a folder with train_data.csv and test_sequences.csv; None finds it, or makes hairpins
SEQUENCES = 2_000  # how many of the train file's to use
RECIPE = "small"  # "full" is for a GPU
STEPS = 150  # for each run

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import kit.rna.plots
from kit import rna
from kit.lessons import expect, paired, run_file

files = rna.find_files(DATA)
everything = rna.read_train(files.train)
measured = everything[:: max(len(everything) // SEQUENCES, 1)]
measured

# %% [markdown]
# Without the competition's files, these are *synthetic* chains of hairpins, far simpler than real
# RNA. Their scores say nothing about the leaderboard. Here is one that was measured well, and so
# passes the competition's filter, and one that was not.

# %%
kit.rna.plots.reactivity(measured[[np.argmax(measured.clean), np.argmin(measured.clean)]])

# %% [markdown]
# In the upper one, runs of silent bases stand out; those are the two sides of a stem. In the lower
# one, the error bars are as large as the signal. The competition scores only sequences of the first
# kind, by the mean absolute error against reactivities clipped to the range 0 to 1. But most of its
# training rows are of the second kind, and it would be a pity to throw them away.
#
# ## A loss that reads error bars
#
# Say that a prediction misses a measurement by $d$, and the measurement's error bar is $\sigma$.
# The 10th place weighed that miss by the chance that the measurement's own error is smaller than
# $d$:
#
# $$\text{loss} = |d| \; \mathrm{erf}\left(\frac{|d|}{\sigma\sqrt 2}\right).$$
#
# The *error function* $\mathrm{erf}$ gives that chance for errors that follow a bell curve. It
# rises from 0 to 1.

# %%
from kit.rna.training import base_losses

predicted, target = torch.linspace(0, 1, 201), torch.tensor(0.3)
for sigma in (0.0, 0.1, 0.3, 1.0):
    miss = (predicted - target).abs()
    by_hand = miss * torch.erf(miss / (sigma * 2**0.5 + 1e-6))
    kits = base_losses("error-aware", predicted, target, torch.tensor(sigma))
    assert torch.allclose(by_hand, kits, atol=1e-4)
    plt.plot(predicted, by_hand, label=f"error bar {sigma}")
plt.gca().set(xlabel="predicted reactivity, where 0.3 was measured", ylabel="loss")
plt.legend()
plt.show()

# %% [markdown]
# With no error bar, the loss is the metric itself. A miss that is much smaller than the error bar
# hardly pulls on the model. From about one error bar on, the curve is about as steep as for an
# exact measurement.
#
# ## A test for longer sequences
#
# The network alternates lesson 4's transformer block with **convolutions**. A convolution applies
# the same weights to a window around each base, here eight bases to either side. It is never told
# *where* a base is, because position 400 would be new to it in the test set.
#
# Will it work on longer sequences? A random hold-out cannot tell us. So we train on the *middles*
# of the shorter sequences, and hold out their ends and the longest sequences. The first experiment
# scores those two kinds apart.

# %%
from kit.rna.splits import split

training, held_out = split(measured, "lengths")
held_out = held_out.passing  # those that were measured well
scored = [held_out[i] for i in range(len(held_out)) if held_out[i].scored.any()]
longer = np.array([one.lengths[0] > training.lengths.max() for one in scored])
print(f"the ends of {sum(~longer):,} training sequences, and {sum(longer):,} longer ones")


# %%
def train(**changes):
    options = {"recipe": RECIPE, "steps": STEPS, "split": "lengths", **changes}
    out = run_file("rna", sequences=measured, **options)  # named after its settings
    return rna.train(measured, out=out, resume=True, quiet=True, **options).model


def errors(predicted):
    """The score of each held-out sequence, from a prediction for all their bases."""
    pieces = dict(zip(held_out.ids, np.split(predicted, held_out.offsets[1:-1]), strict=True))
    return np.array([rna.score(pieces[one.ids[0]], one) for one in scored])


# %% [markdown]
# The control knows only each letter's usual reactivity. Any gain over it must come from the letters
# around a base.

# %%
seen = training.reactivity.astype(float).clip(0, 1)
medians = np.array([np.nanmedian(seen[training.bases == base], axis=0) for base in range(4)])
model = train(loss="mae")
plain = errors(rna.predict(model, held_out))

label = "synthetic sequences" if files.synthetic else "sequences"
control = errors(medians[held_out.bases])
for name, rows in [("ends", ~longer), ("longer", longer)]:
    both = {"each letter's median": control[rows], "the network": plain[rows]}
    display(paired(both, f"{label}, {name}"))

# %% [markdown]
# The network is clearly better, both at places and at lengths that it has not trained on.
#
# ## Does the new loss pay?
#
# That run had the plain loss, `mae`, which is the mean absolute error. Now we try the one that
# reads error bars, and as always a second seed.

# %%
others = {
    "plain, another seed": train(loss="mae", seed=1),
    "error-aware": train(loss="error-aware"),
}
outcome = {name: errors(rna.predict(other, held_out)) for name, other in others.items()}
paired({"plain": plain} | outcome, label)

# %% [markdown]
# It does not pay here. Look at the second row before you trust any verdict: a mere change of seed
# moves the score by more than its interval. The interval allows only for the luck of the sequences.
# The new loss differs from the plain one by less than the two seeds do, so we must call it a tie.
# Its author reports a gain of about 0.001, on the competition's far larger and noisier data.
#
# ## What we learnt
#
# - The training loop, the batching and the model files serve another science unchanged.
# - To learn whether a model will cope with new conditions, hold those conditions out.
# - A sound idea may show no gain in your experiment. Report the tie.
#
# In the kit's checkout, `docs/rna.md` goes on from here: features from the physics of folding,
# blending, and the submission.
#
# ## Exercises
#
# ### Exercise 1: fold a hairpin
#
# A stem's second side is its first side backwards, with each base swapped for its partner. Build a
# hairpin from one side and a loop. The check asks our network about it. Does it find the loop?


# %% tags=["exercise"]
def hairpin(side, loop):
    """The letters of one side, the loop, and the other side."""
    ...


# %% tags=["check"]
if expect(hairpin("GGAC", "AAAA"), "GGACAAAAGUCC", "Reverse the side; A pairs with U, G with C."):
    chain = "AACAA" + hairpin("GCAUCGGA", "AACAA") + "AACAA"
    found = rna.predict(model, chain).mean(axis=1)
    print(f"stem {found[np.r_[5:13, 18:26]].mean():.2f}, loop {found[13:18].mean():.2f}")

# %% [markdown]
# ### Exercise 2: padding in a convolution
#
# In lesson 3, padding leaked into a backward LSTM. It leaks into a convolution too, which reads
# past a short sequence's end. Mend that, so that the answer for a padded sequence is the answer for
# it alone.


# %% tags=["exercise"]
def masked_convolution(convolution, x, length):
    """`x` is (channels, places), and only its first `length` places are real."""
    ...


# %% tags=["check"]
convolution, x = torch.nn.Conv1d(1, 1, 17, padding=8), torch.rand(1, 32)
found = masked_convolution(convolution, x, 20)
found = None if found is None else found[:, :20]
solved = expect(found, convolution(x[:, :20]), "Beyond the ends, a convolution sees zeros.")

# %% [markdown]
# ## Sources
#
# - Kaggle, [Stanford Ribonanza RNA
#   Folding](https://www.kaggle.com/competitions/stanford-ribonanza-rna-folding): the task and the
#   metric.
# - [The 10th place's
#   write-up](https://www.kaggle.com/competitions/stanford-ribonanza-rna-folding/discussion/463352):
#   the loss, and the network without positions.
