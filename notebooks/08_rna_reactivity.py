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
# # 8. The same kit, another science
#
# An RNA is a chain of the bases A, C, G and U, which folds back on itself: A pairs with U, and G
# with C. Chemists probe the fold with two reagents, DMS and 2A3, that mostly attack *unpaired*
# bases. Kaggle's Ribonanza competition asked for each base's reactivity, from the sequence alone.
#
# The data could hardly be less like light in ice. How much of what we built carries over? We follow
# the 10th place, and meet two new problems: every label has its own error bar, and the test
# sequences are longer than any in training.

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
DATA = None  # a folder with train_data.csv and test_sequences.csv; None finds it, or makes hairpins
SEQUENCES = 2_000  # how many of the train file's to use; folding takes some 30 ms for each
RECIPE = "small"  # "full" is for a GPU
MINUTES = 0.25  # for each of seven models
SUBMIT = None  # whether to answer the test file; None does so only for the synthetic one

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import kit
from kit import rna
from kit.rna import plots

files = rna.find_files(DATA)
everything = rna.read_train(files.train)
measured = everything[:: max(len(everything) // SEQUENCES, 1)]
runs = kit.runs_folder() / "rna"
options = {"recipe": RECIPE, "minutes": MINUTES, "resume": True, "quiet": True}
measured

# %% [markdown]
# Without the competition's files, these are **synthetic** chains of hairpins, far simpler than real
# RNA: their scores say nothing about the leaderboard. Like `Events`, `Sequences` is a few flat
# arrays with offsets. Here is one that was measured well, and one that was not.

# %%
plots.reactivity(measured[[np.argmax(measured.clean), np.argmin(measured.clean)]])

# %% [markdown]
# In the upper one, runs of silent bases stand out; those are the two sides of a stem. In the lower
# one, the error bars are as large as the signal. The competition scores only sequences of the first
# kind, by the mean absolute error against reactivities clipped to 0..1. But most of its training
# rows are of the second kind, and it would be a pity to throw them away.
#
# ## A loss that reads error bars
#
# Say that a prediction misses a measurement by $d$, and the measurement's error is $\sigma$. Weigh
# that miss by the chance that the truth lies nearer to the measurement than the prediction does:
#
# $$\text{loss} = |d| \; \mathrm{erf}\left(\frac{|d|}{\sigma\sqrt 2}\right).$$

# %%
from kit.rna.training import base_losses

predicted, target = torch.linspace(0, 1, 201), torch.tensor(0.3)
for sigma in (0.0, 0.1, 0.3, 1.0):
    miss = (predicted - target).abs()
    by_hand = miss * torch.erf(miss / (sigma * 2**0.5 + 1e-6))
    ours = base_losses("error-aware", predicted, target, torch.tensor(sigma))
    assert torch.allclose(by_hand, ours, atol=1e-4)
    plt.plot(predicted, by_hand, label=f"error {sigma}")
plt.gca().set(xlabel="predicted reactivity, where 0.3 was measured", ylabel="loss")
plt.legend()
plt.show()

# %% [markdown]
# With no error it is the metric itself. Inside its error bar a measurement hardly pulls at all, but
# far outside, it pulls as hard as an exact one. Simply dividing by $\sigma$ could not do both.
#
# ## No position code
#
# The network alternates convolutions, which see eight bases to either side, with the transformer
# block of lesson 4. It is never told *where* a base is, because position 400 would be new to it in
# the test set. Order reaches it through the convolutions alone.
#
# With few sequences to learn from, attention never discovers that A pairs with U. So the small
# recipe adds a layer that starts out looking for complementary stretches: `kit/rna/network.py`.
#
# Convolutions bring a trap, though: they read the padding beside a short sequence's end. Watch an
# answer change with its batch mates, and then stop changing once padding is set to zero.

# %%
convolution, short = torch.nn.Conv1d(1, 1, 17, padding=8), torch.rand(1, 20)
padded = torch.cat([short, torch.rand(1, 12)], dim=1)  # whatever the last layer left there
mask = torch.arange(32) < 20
for name, x in [("unmasked", padded), ("masked", padded * mask)]:
    print(name, "changes it by", (convolution(x)[:, :20] - convolution(short)).abs().max().item())

untrained, alone = rna.build(), "GGGAAACCCAAGGCUUCGGCC"
beside = rna.predict(untrained, [alone, "A" * 60], precision="float32")[: len(alone)]
np.allclose(beside, rna.predict(untrained, alone, precision="float32"), atol=1e-5)

# %% [markdown]
# The kit's network masks before every convolution, so its answer depends on its own sequence only.
#
# ## Will it work on longer sequences?
#
# A random hold-out cannot tell us. So we train on the *middles* of the shorter sequences, and score
# their ends and the longest sequences. The same split can compare the two losses.

# %%
from kit.rna.splits import split

training, held_out = split(measured, "lengths")
for loss in ("error-aware", "mae"):
    out = runs / f"lengths-{loss}.safetensors"
    model = rna.train(measured, out=out, split="lengths", loss=loss, **options).model
    print(f"{loss}: {rna.score(rna.predict(model, held_out), held_out):.4f}")

seen = training.reactivity.astype(float).clip(0, 1)
medians = np.array([np.nanmedian(seen[training.bases == base], axis=0) for base in range(4)])
print(f"each letter's median: {rna.score(medians[held_out.bases], held_out):.4f}")

# %% [markdown]
# The last line is what the letter alone tells; any gain over it comes from context. Do not read
# much into a small gap between the losses: another seed moves such short runs as much. Nothing in
# `rna.train` is a new training loop. It is lesson 2's, given other batches, a loss and a score.
#
# ## Letting physics help
#
# Folding has known energies. ViennaRNA adds up all the folds that a sequence can take, and from
# that comes each base's chance of lying in a stem or in each of five kinds of loop. Those six
# *profiles*, with the sum and the greatest of the base's pair probabilities, feed a second family
# of models. ViennaRNA is optional: `pip install ViennaRNA`. Without it we go on with one family.

# %%
from kit.rna.features import has_vienna

example = measured[np.argmax(measured.clean)]
if has_vienna():
    plots.profiles(example, rna.structure_features(example))

# %% [markdown]
# Compare the stems here with the silent runs in the first figure.
#
# ## Two families, one blend
#
# Final models train on all positions and lengths, less a tenth of the sequences. A held-out mutant
# whose parent was in training would flatter the score, so near-duplicates are held out together.
# The error bars are themselves estimates, so each member scales and shifts them by amounts of its
# own. Within a family we average; between the two, lesson 6's Powell search finds the weights. If
# the blend loses to its best member, the kit keeps that member alone and says so.

# %%
members = {f"sequence-{seed}": {"seed": seed} for seed in range(3)}
if has_vienna():
    structure = {"profiles": "sampled", "pairs": "vienna"}
    members |= {f"features-{seed}": {"seed": seed, **structure} for seed in range(2)}
paths = [
    rna.train(measured, out=runs / f"{name}.safetensors", vary_errors=True, **own, **options).path
    for name, own in members.items()
]
blend = rna.blend(paths, measured, out=runs / "ensemble")
plots.blend(blend)
blend

# %% [markdown]
# On the left, see what each further member adds; on the right, what the mix of families does. The
# 10th place chose 5:3 in favour of the sequence-only models, against his own validation: he feared
# that the energy rules would fail on new kinds of RNA.
#
# ## Mutate and map
#
# Has a model understood pairing? Change one base, and see whose reactivity changes. If base $i$ was
# paired with $j$, breaking the pair should expose $j$ too. We ask the kit's shipped models, which
# learnt from real measurements by the Das Lab, about an RNA made up of two hairpins inside a
# third stem.


# %%
def stem(side, inside):
    return side + inside + side[::-1].translate(str.maketrans("ACGU", "UGCA"))


first, second = stem("GCAUCGGACG", "GAAA"), stem("CAGGUGCUCC", "UUCG")
chain = "AAAAA" + stem("GGACUCAGCC", "AA" + first + "AA" + second + "AA") + "AAAAA"
change = rna.mutate_and_map(rna.shipped_weights() if has_vienna() else None, chain)
plots.mutate_and_map(change)

# %% [markdown]
# The main diagonal is each mutated base itself. A stem is a line *across* it: as the mutation moves
# along one side of the stem, the effect moves backwards along the other.
#
# ## The submission
#
# The real one has 270 million rows, so it is written a few thousand sequences at a time. For that
# file, use a GPU, and allow hours for folding unless the blend is of sequence-only models.

# %%
if files.synthetic if SUBMIT is None else SUBMIT:
    rows = rna.submit(files.test, runs / "submission.parquet", blend.path)
    print(f"{rows:,} rows")

# %% [markdown]
# ## What we learnt
#
# - The loop, the batching, the model files and the weight fitting needed no change.
# - A loss can use each label's error bar, and so learn from rows that the metric would drop.
# - To reach longer sequences, leave out the position code, and validate on longer sequences.
#
# ## Things to try
#
# 1. Train on `measured[measured.clean]` alone, with each loss. Which one misses the noisy rows?
# 2. Map `runs / "sequence-0.safetensors"`. Then train with `pairing=False`, and map again. Does
#    that model know of pairs, or only of neighbours?
# 3. Map a long RNA, such as CASP15's 720-base R1138, with a sequence-only model.
