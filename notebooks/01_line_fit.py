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
# # 1. Where did the neutrino come from?
#
# IceCube is a cubic kilometre of ice under the South Pole, with 5,160 light sensors frozen into it.
# It is a telescope for neutrinos. Given the flashes that its sensors record, can we tell where a
# neutrino came from? This lesson gets a first answer with no learning at all, and finds out why no
# method can get every event right.
#
# In 2023, Kaggle ran a competition on this question. We use its files and its metric, and `kit`,
# this course's Python package. You need Python with a little NumPy and pandas, but no physics.
# Every **bold** term is also in `glossary.md`, which lies beside the lessons or in the kit's `docs`
# folder.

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
EVENTS = 20_000  # how many to look at

# %%
import matplotlib.pyplot as plt
import numpy as np

import kit
from kit import primer
from kit.lessons import expect, paired

# %% [markdown]
# ## A primer
#
# A **neutrino** is a particle with no electric charge and almost no mass. It hardly ever touches
# matter, so it flies in a straight line out of places from which no light escapes, and even through
# the Earth. Its direction points back to its source. That is why astronomers want it.
#
# Once in a long while, a neutrino hits an atom in the ice. The crash makes charged particles, which
# fly on in nearly the same direction. One of them may be a **muon**, a heavy cousin of the electron
# that can cross kilometres of ice.
#
# Muons have another source too. Cosmic rays, which are fast atomic nuclei from space, make them in
# the air. These **atmospheric muons** far outnumber the neutrinos that IceCube sees. As the sketch
# shows, they can only come from above.

# %%
primer.earth()

# %% [markdown]
# Light is about a quarter slower in ice than in a vacuum, so a fast particle outruns it. Like a
# supersonic aircraft, the particle then drags a cone behind it: a faint blue glow, called
# **Cherenkov light**. The sensors see that glow in two patterns.
#
# - A muon leaves a long **track**. The light comes early at one end and late at the other, which
#   gives away the direction.
# - Other particles stop within metres, and make a **cascade**. Its light spreads almost as a ball,
#   so its direction is much harder to tell.
#
# In the sketch, grey dots are dark sensors, larger dots saw more light, and the star is the crash.

# %%
primer.track_and_cascade()

# %% [markdown]
# ## The detector and its files
#
# The competition's data is 100 GB. If it is not at hand, the kit uses its **simulator** to make
# events, which takes about a minute the first time. The saved outputs of all lessons are from
# simulated events. Their scores say nothing about the leaderboard.

# %%
data = kit.open_data(DATA, SIMULATED_EVENTS)
events = data.batch("train", data.batch_ids("train")[0])[:EVENTS]
data, events

# %% [markdown]
# The sensors hang on 86 cables, called **strings**. Eight strings in the middle, **DeepCore**, are
# packed more tightly, to catch faint events. The others stand 125 m apart, so most light is never
# seen.

# %%
kit.plots.detector(events.geometry)

# %% [markdown]
# A **pulse** is one flash at one sensor, and an **event** is all the pulses of about ten
# microseconds. Here is the start of an event. Time is in nanoseconds (ns), and **charge** is
# roughly the number of photons. A pulse is **auxiliary** when no sensor near it fired too, which
# means that it is probably noise.

# %%
events[0].to_frame().head().round(2)

# %% [markdown]
# Most events have a few dozen pulses, and a rare one has thousands. Both axes are logarithmic.

# %%
plt.hist(events.counts, np.geomspace(10, 1e5, 50), log=True)
plt.gca().set(xscale="log", xlabel="pulses in the event", ylabel="events")
plt.show()

# %% [markdown]
# ## The metric
#
# A direction is two angles, or equally a vector of length 1. The **zenith** runs from 0 (from
# straight above) to $\pi$ (from below), and the **azimuth** goes round the horizon. Each training
# event has a **label**: its neutrino's true direction.
#
# An answer's **error** is its angle to the label, and the **score** is the mean error in radians
# (rad). Lower is better. A blind guess is off by a right angle on average, $\pi / 2 \approx 1.571$.

# %%
guesses = kit.unit(np.random.default_rng(0).normal(size=(len(events), 3)))
cosines = (guesses * events.truth).sum(axis=1)
print(f"by hand {np.arccos(cosines.clip(-1, 1)).mean():.4f}")
print(f"kit     {kit.score(guesses, events.truth):.4f}")

# %% [markdown]
# ## The line fit
#
# We start with an easy event, picked because the method below gets it right. On the left, the
# colours change along the arrow: that is a track. Arrows point the way that the particle flies,
# while a label points back to where it came from. On the right, the same pulses form a streak,
# because height changes steadily with time. The grey crosses, spread evenly, are mostly noise.

# %%
plain = kit.line_fit(events, neighbours=False)
error = kit.angular_error(plain, events.truth)
bright = (events.counts > 120) & (events.counts < 400)
sloping = abs(abs(events.truth[:, 2]) - 0.6) < 0.2
event = events[np.argmin(np.where(bright & sloping, error, np.inf))]
kit.plots.event(event)

# %% [markdown]
# If the light moved along a straight line, position would grow linearly with time:
# $\mathbf r = \mathbf r_0 + \mathbf v t$. The slope that fits best is the *covariance* of position
# and time, which says how they rise together, over the variance of the time:
#
# $$\mathbf v = \frac{\mathrm{cov}(\mathbf r, t)}{\mathrm{var}(t)}.$$
#
# This is the **line fit**. We need only the direction, so the variance drops out. The neutrino came
# *from* the opposite side, so the code returns $-\mathbf v$. We leave out the auxiliary pulses, and
# get the same vector as the kit.


# %%
def fit(pulses):
    slope = pulses[["x", "y", "z"]].apply(pulses.time.cov).to_numpy()
    return -kit.unit(slope)


pulses = event.to_frame()
print("by hand", fit(pulses.query("not auxiliary")).round(4))
print("kit    ", kit.line_fit(event, neighbours=False)[0].round(4))

# %% [markdown]
# ## A first experiment
#
# Was it right to leave those pulses out? One event cannot tell us. We need many events, and a
# **control**: the same method without the change.
#
# Some events are far harder than others, so a mean over a thousand is uncertain. But both methods
# meet the *same* events. If we subtract their errors event by event, much of that luck cancels.
# What luck is left is the differences' spread over the square root of their number, called the
# *standard error*. About twice that is the **interval**: in 95% of experiments, the true difference
# is within that distance of ours.

# %%
frames = [events[i].to_frame() for i in range(min(len(events), 1000))]
truth = events.truth[: len(frames)]
with_noise = kit.angular_error([fit(frame) for frame in frames], truth)
without = error[: len(frames)]

change = without - with_noise
print(f"change {change.mean():+.4f} ± {1.96 * change.std(ddof=1) / np.sqrt(len(change)):.4f} rad")

# %% [markdown]
# `paired` does that sum for us from now on. Its verdict is a *tie* if the interval includes zero.

# %%
paired({"all pulses": with_noise, "not auxiliary": without}, data)

# %% [markdown]
# Leaving the noise out is clearly better. A covariance weighs each pulse by its distance from the
# centre in both space and time, and noise lies farthest out.
#
# ## A better test for noise
#
# Some noise passes the auxiliary flag, and some real light fails it. Robert Hatch found another
# test. Keep a pulse if another sensor on its string, within 3 places, fired within 350 ns (in
# DeepCore, 1 place and 180 ns). The obvious code compares every pulse with every other.

# %%
sensor, time = event.sensor.astype(int), event.time
core = event.geometry.deepcore[sensor][:, None]
places_apart = abs(sensor[:, None] - sensor)
same_string = sensor[:, None] // 60 == sensor // 60
near = same_string & (places_apart > 0) & (places_apart <= np.where(core, 1, 3))
soon = abs(time[:, None] - time) <= np.where(core, 180, 350)
kept = pulses[(near & soon).any(axis=1)]
print(f"kept {len(kept)} of {len(pulses)} pulses")

# %% [markdown]
# He also mixes in a second fit that trusts bright pulses more, in a proportion of 58 to 42. The kit
# gets the same vector without the table of pairs, which for 100,000 pulses would not fit in memory.

# %%
covariance = np.cov(kept[["x", "y", "z", "time"]].T, aweights=kept.charge)
print("by hand", kit.unit(0.58 * kit.unit(-covariance[:3, 3]) + 0.42 * fit(kept)).round(4))
print("kit    ", kit.line_fit(event)[0].round(4))

# %%
better = kit.line_fit(events)
better_error = kit.angular_error(better, events.truth)
paired({"not auxiliary": error, "with neighbours": better_error}, data)

# %% [markdown]
# The gain is small, but with this many events it is well outside its interval. More striking is the
# shape of the errors: a peak of events that are nearly right, on top of a broad hump with the shape
# of blind guessing.

# %%
kit.plots.errors({"not auxiliary": plain, "with neighbours": better}, events.truth)
plt.title(f"{len(events):,} {'simulated' if data.simulated else 'competition'} events")
plt.show()

# %% [markdown]
# ## Why many events cannot be solved
#
# Here is a bright event from the hump. It has a clear track too, and our fit follows it. But the
# label points somewhere else entirely.

# %%
wrong = bright & (plain[:, 2] > 0.5) & (abs(error - 1.6) < 0.5)
if events.unrelated is not None:  # a simulation knows which events are of the kind that we mean
    wrong &= events.unrelated
some = events[wrong] if wrong.any() else events[:10]
signals = (some[i].to_frame().query("not auxiliary") for i in range(len(some)))
stray = some[np.nanargmin([one.z.corr(one.time) for one in signals])]  # it falls most steadily
kit.plots.event(stray, {"line fit": kit.line_fit(stray)})

# %% [markdown]
# This is an atmospheric muon (on real data, most likely one). It crossed the detector while the
# labelled neutrino left no light at all, so nothing in the pulses tells of the neutrino. We call
# such events **background**. Atmospheric muons come only from above, so a fit that says "from
# above" deserves less trust.

# %%
from_above = better[:, 2] > 0
for name, group in [("above", from_above), ("below", ~from_above)]:
    print(f"from {name}: {group.mean():.0%} of events, score {better_error[group].mean():.3f}")

# %% [markdown]
# How many events are lost? Half of all guesses are more than 90 degrees off, and hardly any good
# answer is. So we count the answers that are more than 90 degrees off, and double their share. That
# estimates how often a method is only guessing.

# %%
print(f"The line fit is guessing on about {2 * (better_error > np.pi / 2).mean():.0%} of events.")
if events.unrelated is not None:  # only a simulation knows
    print(f"Background is {events.unrelated.mean():.0%} of events.")
    for name, group in [("background", events.unrelated), ("the rest", ~events.unrelated)]:
        print(f"Score on {name}: {better_error[group].mean():.3f}")

# %% [markdown]
# The first share is larger than the second, because the line fit also fails on many faint events
# and cascades. A better method can win those back. It cannot win back the background.
#
# The background's share is no discovery of ours: the simulator is *set* to one half, because the
# best models on the competition's data seem to be guessing about that often. It explains the
# competition's scores. Background alone adds $0.5 \times 1.571 = 0.79$ to the mean. So a score of
# 1.0 means that half the answers are guesses, and that the others are off by 0.43 rad (25 degrees)
# on average.
#
# ## What we learnt
#
# - An event is a list of pulses, and a track shows as position changing with time.
# - Choosing the pulses matters, because far noise pulls hard on a fit.
# - Compare a change with a control on the same events, and give the interval.
# - In our simulation, and probably in the competition, half the events say nothing of their label.
#   A good model must know when it does not know.
#
# ## Exercises
#
# Replace each `...` with your code, and run the check below it. The answers are in
# `notebooks/solutions` in the kit's checkout; with a handout, ask your teacher.
#
# ### Exercise 1: first light
#
# Later light has bounced around in the ice. Write a function that keeps only each sensor's first
# pulse. The rows are in time order already. Does the fit gain?


# %% tags=["exercise"]
def first_pulses(pulses):
    """The rows of this DataFrame that are the first of their `sensor_id`, in the same order."""
    ...


# %% tags=["check"]
toy = pulses.head(5).assign(sensor_id=[7, 9, 7, 8, 9])
if expect(first_pulses(toy), toy.iloc[[0, 1, 3]], "Look up DataFrame.drop_duplicates."):
    firsts = [fit(first_pulses(frame.query("not auxiliary"))) for frame in frames]
    display(paired({"every pulse": without, "first": kit.angular_error(firsts, truth)}, data))

# %% [markdown]
# ### Exercise 2: the speed of the line
#
# A muon moves at 0.3 m/ns, but a cascade stays where it is. Compute the length of $\mathbf v$, this
# time with the variance. Is the fit better on the events where it is fast?


# %% tags=["exercise"]
def speed(pulses):
    """The length of the line fit's slope, in metres per nanosecond."""
    ...


# %% tags=["check"]
toy = pulses.head(4).assign(x=[0, 6, 3, 9], y=0, z=[0, -8, -4, -12], time=[0, 20, 40, 60])
if expect(speed(toy), 0.2, "Divide the covariances by pulses.time.var(), not by np.var."):
    speeds = np.array([speed(frame.query("not auxiliary")) for frame in frames])
    for name, group in [("slow", speeds < 0.1), ("fast", speeds >= 0.1)]:
        rising = group & (plain[: len(frames), 2] < 0)  # leaves out most of the background
        print(f"{name}, from below: {rising.sum()} events, score {without[rising].mean():.3f}")

# %% [markdown]
# ## Sources
#
# - IceCube Collaboration, *The IceCube Neutrino Observatory: Instrumentation and Online Systems*,
#   [arXiv:1612.05093](https://arxiv.org/abs/1612.05093): the detector.
# - Kaggle, [IceCube - Neutrinos in Deep
#   Ice](https://www.kaggle.com/competitions/icecube-neutrinos-in-deep-ice): the task, the files and
#   the metric.
# - Robert Hatch's public notebook in that competition: the test for neighbours.
