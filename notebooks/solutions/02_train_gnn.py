# %% [markdown]
# # Solutions to lesson 2
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: the strongest message
#
# A loop is the plainest way. The kit avoids it by giving every pulse exactly k places, so that one
# reduction serves all.

# %% tags=["solution"]
def strongest(messages, i, pulses):
    return torch.stack([messages[i == pulse].amax(dim=0) for pulse in range(pulses)])


# %% [markdown]
# ## Exercise 2: a loss that ignores the length
#
# In this short run the score is worse, and the length no longer ranks the events. Nothing in this
# loss asks it to.


# %% tags=["solution"]
def cosine_loss(vectors, truth):
    return 1 - (vectors * truth).sum(dim=1) / vectors.norm(dim=1)


# %% [markdown]
# ## Exercise 3: a layer of your own
#
# This model differs from the control in its width and its fixed graph too, so the table compares
# two models and not only two layers.


# %% tags=["solution"]
def my_layer(width):
    from torch_geometric.nn import SAGEConv

    return SAGEConv(width, width)
