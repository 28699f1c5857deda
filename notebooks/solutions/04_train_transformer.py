# %% [markdown]
# # Solutions to lesson 4
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: hide the padding
#
# The padded *queries* still get an output. That does no harm, since no real token ever reads it.

# %% tags=["solution"]
def masked_attention(q, k, v, length):
    logits = q @ k.mT / k.shape[-1] ** 0.5
    logits[..., length:] = -torch.inf
    return logits.softmax(dim=-1) @ v


# %% [markdown]
# ## Exercise 2: turn an event
#
# The model does this to every horizontal vector among its features. Gravity and the layers of the
# ice single out the vertical, so no other rotation would do.


# %% tags=["solution"]
def turned(points, azimuth):
    x, y, z = points.T
    cos, sin = np.cos(azimuth), np.sin(azimuth)
    return np.stack([cos * x + sin * y, cos * y - sin * x, z], axis=1)


# %% [markdown]
# ## Exercise 3: your own ablation
#
# Expect about as much as a change of seed. A short run makes little use of them.


# %% tags=["solution"]
def single_pulses(names):
    return [name for name in names if name.startswith(("pulse_", "quartile_"))]
