# %% [markdown]
# # Solutions to lesson 8
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: fold a hairpin
#
# The loop comes out more reactive than the stem. That alone does not show that the network has
# found the pairs, since A and C are the more reactive letters anyway.

# %% tags=["solution"]
def hairpin(side, loop):
    return side + loop + side[::-1].translate(str.maketrans("ACGU", "UGCA"))


# %% [markdown]
# ## Exercise 2: padding in a convolution
#
# The kit's network does this before every convolution, since each layer fills the padding with new
# numbers.


# %% tags=["solution"]
def masked_convolution(convolution, x, length):
    return convolution(x * (torch.arange(x.shape[1]) < length))
