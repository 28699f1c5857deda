# %% [markdown]
# # Solutions to lesson 7
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: files of different sizes
#
# Work it out afresh before each file. Then time that one file saves or wastes is spread over all
# the rest.

# %% tags=["solution"]
def fair_share(seconds_left, sizes):
    return seconds_left * sizes[0] / sum(sizes)


# %% [markdown]
# ## Exercise 2: the file's two columns
#
# `arctan2` needs no unit vectors. Unlike `arccos`, it cannot give NaN when rounding takes a cosine
# just past 1.


# %% tags=["solution"]
def angles(vectors):
    x, y, z = vectors.T
    return np.arctan2(y, x) % (2 * np.pi), np.arctan2(np.hypot(x, y), z)
