# %% [markdown]
# # Solutions to lesson 3
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: a mean that ignores padding
#
# Divide by each event's own length, and not by the batch's.

# %% tags=["solution"]
def masked_mean(states, lengths):
    mask = torch.arange(states.shape[1]) < lengths[:, None]
    return (states * mask[..., None]).sum(dim=1) / lengths[:, None]


# %% [markdown]
# ## Exercise 2: a ranking of your own
#
# Most pulses, of noise or not, are a single photon. So the charge tells them apart only a little
# better than chance.


# %% tags=["solution"]
def brightest(charge, cap):
    return np.sort(np.argsort(charge)[-cap:])
