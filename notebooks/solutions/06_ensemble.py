# %% [markdown]
# # Solutions to lesson 6
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: let the surest member answer
#
# It loses. Where all members are roughly right, their errors partly cancel in a sum, and choosing
# one throws that away.

# %% tags=["solution"]
def surest(vectors):
    longest = np.linalg.norm(vectors, axis=2).argmax(axis=0)
    return vectors[longest, np.arange(vectors.shape[1])]


# %% [markdown]
# ## Exercise 2: why two sets of events?
#
# The weights from 20 events look better on those 20, and are worse on others. They have fitted
# noise, and only the second set of events shows it.


# %% tags=["solution"]
def fit_weights(vectors, truth):
    def score(weights):
        return kit.score(blend(weights, vectors), truth)

    weights = minimize(score, np.ones(len(vectors)), method="Powell", tol=1e-6).x
    return weights / weights.sum()
