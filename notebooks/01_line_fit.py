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
# # 1. Where did the neutrino come from?
#
# IceCube is a cubic kilometre of Antarctic ice with 5,160 light sensors frozen into it. A neutrino
# leaves no trace until it hits an atom. The particles made in that crash fly on in nearly the same
# direction, glowing as they go, and the sensors record the glow as **pulses**.
#
# Given one **event**'s pulses, can we tell where the neutrino came from? This lesson gets a first
# answer with no learning at all, and finds out why no method can get every event right.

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

# %%
import matplotlib.pyplot as plt
import numpy as np

import kit

data = kit.open_data(DATA, SIMULATED_EVENTS)
events = data.batch("train", data.batch_ids("train")[0])
data, events

# %% [markdown]
# ## The detector and its files
#
# The sensors hang on 86 cables, called strings. Eight strings in the middle, DeepCore, are packed
# more tightly, to catch faint events. Notice how wide the gaps between strings are: most light is
# never seen.

# %%
kit.plots.detector(events.geometry)

# %% [markdown]
# A data folder has the sensors' positions, a *meta* file with each event's true direction, and
# *batch* files with a row for each pulse. Here is the start of one event, with the positions joined
# on. Time is in nanoseconds, and charge is roughly the number of photons. A pulse is `auxiliary`
# when no sensor near it fired too, which means that it is probably noise.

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
# straight above) to $\pi$ (from below), and the **azimuth** goes round the horizon. An answer's
# error is its angle to the truth, and the score is the mean error in radians. A blind guess is off
# by a right angle on average, $\pi / 2 \approx 1.571$.

# %%
guesses = kit.unit(np.random.default_rng(0).normal(size=(len(events), 3)))
cosines = (guesses * events.truth).sum(axis=1)
print(f"by hand {np.arccos(cosines.clip(-1, 1)).mean():.4f}")
print(f"kit     {kit.score(guesses, events.truth):.4f}")

# %% [markdown]
# ## A clear event
#
# We start with a kind one, a bright event that we know the method below gets right. On the left,
# the colours change along the arrow: that is a particle crossing the ice. On the right, the same
# pulses form a streak, because depth changes steadily with time. The grey crosses, spread evenly,
# are noise.

# %%
plain = kit.line_fit(events, neighbours=False)
error = kit.angular_error(plain, events.truth)
bright = (events.counts > 120) & (events.counts < 400)
sloping = abs(abs(events.truth[:, 2]) - 0.6) < 0.2
event = events[np.argmin(error + ~bright + ~sloping)]
kit.plots.event(event)

# %% [markdown]
# ## The line fit
#
# If the light moved along a straight line, position would grow linearly with time:
# $\mathbf r = \mathbf r_0 + \mathbf v t$. Least squares gives the slope,
#
# $$\mathbf v = \frac{\mathrm{cov}(\mathbf r, t)}{\mathrm{var}(t)}.$$
#
# We need only its direction, so the variance drops out. The neutrino came *from* the opposite side,
# hence the minus.


# %%
def fit(pulses):
    slope = pulses[["x", "y", "z"]].apply(pulses.time.cov).to_numpy()
    return -slope / np.linalg.norm(slope)


pulses = event.to_frame()
with_noise, without = fit(pulses), fit(pulses.query("not auxiliary"))
for name, vector in [("all pulses", with_noise), ("not auxiliary", without)]:
    print(f"{name:<14} {np.degrees(kit.angular_error(vector, event.truth[0])):5.1f} degrees off")

# %% [markdown]
# Noise does harm out of proportion. A covariance weighs each pulse by its distance from the centre
# in both space and time, and noise is what lies farthest out. Dimmer events suffer more, as the
# mean over many events shows. The kit's plain line fit is our second one, in a compiled loop.

# %%
assert np.allclose(without, kit.line_fit(event, neighbours=False)[0], atol=1e-4)

some = events[:500]
all_pulses = [fit(some[i].to_frame()) for i in range(len(some))]
print(f"all pulses     {kit.score(all_pulses, some.truth):.3f} rad")
print(f"not auxiliary  {kit.score(plain[:500], some.truth):.3f} rad, on {data}")

# %% [markdown]
# ## Mending it with neighbours
#
# The `auxiliary` flag is a blunt test: some noise passes it, and some real light fails it. Robert
# Hatch found a better one. Keep a pulse if another sensor on its string, within 3 places, fired
# within 350 ns (in DeepCore, 1 place and 180 ns). The obvious code compares every pulse with every
# other.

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
# He also mixes in a second fit that trusts bright pulses more. The kit gets the same vector without
# the table of pairs, which for 100,000 pulses would not fit in memory: pulses are in time order, so
# one sweep forwards and one backwards find every neighbour.

# %%
covariance = np.cov(kept[["x", "y", "z", "time"]].T, aweights=kept.charge)
by_hand = kit.unit(0.58 * kit.unit(-covariance[:3, 3]) + 0.42 * fit(kept))
assert np.allclose(by_hand, kit.line_fit(event)[0], atol=1e-4)

mended = kit.line_fit(events)
kit.plots.errors({"plain": plain, "with neighbours": mended}, events.truth)
plt.title(f"{len(events):,} {'simulated' if data.simulated else 'competition'} events")
plt.show()

# %% [markdown]
# Neighbours help a little. More striking is the shape: a peak of events that are nearly right, on
# top of a broad hump with just the shape of blind guessing.
#
# ## Why half the events cannot be solved
#
# Here is a bright event from the hump. It has a clear track too, and our fit roughly follows it.
# But the label points somewhere else entirely.

# %%
downwards = (abs(plain[:, 2] - 0.75) < 0.1) & (kit.angular_error(plain, mended) < 0.05)
stray = events[np.argmax(bright * 2 + downwards * 2 + (error > 1.3) * (error < 2.2))]
kit.plots.event(stray, {"line fit": kit.line_fit(stray)})

# %% [markdown]
# This is most likely a **muon** made by a cosmic ray in the air above. Such muons rain down all the
# time. One crossed the detector while the labelled neutrino left no light at all, so nothing in the
# pulses says where the neutrino came from. Muons only come from above, because the Earth stops
# them. So a fit that points upwards, to the sky, deserves less trust.

# %%
from_above = mended[:, 2] > 0
for name, group in [("from above", from_above), ("from below", ~from_above)]:
    result = kit.score(mended[group], events.truth[group])
    print(f"fit says {name}: {group.mean():.0%} of events, score {result:.3f}")

# %% [markdown]
# Errors beyond 90 degrees come almost only from guessing, and half of all guesses land there. Twice
# their share therefore estimates how many events a method cannot solve.

# %%
hopeless = 2 * (kit.angular_error(mended, events.truth) > np.pi / 2).mean()
print(f"For the line fit, about {hopeless:.0%} of these events are no better than a guess.")

# %% [markdown]
# This explains the competition's scores. If half the events are hopeless, they alone add
# $0.5 \times 1.571 = 0.79$ to the mean. A score of 1.0, which is 57 degrees, does not mean that a
# typical answer is 57 degrees off. It means that half the answers are guesses and the others are
# off by 25 degrees on average, many of them by only a few.
#
# ## What we learnt
#
# - An event is a list of pulses, and a track shows as position changing with time.
# - Choosing pulses matters as much as the fit, because noise has great leverage.
# - Many events hold no information. A good model must also know *when it does not know*.
#
# ## Things to try
#
# 1. Plot the score against the number of pulses. Are bright events always easier?
# 2. Change the 350 ns window in our own selection. How sharp is the best value?
# 3. Keep only each sensor's first pulse. Later light has bounced around in the ice: does leaving it
#    out help?
