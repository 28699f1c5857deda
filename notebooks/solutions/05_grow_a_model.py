# %% [markdown]
# # Solutions to lesson 5
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: grow deeper
#
# The second layer gets a gradient at once. As soon as it has moved from zero, the first gets one
# too. Lesson 4's modern block starts in this way.

# %% tags=["solution"]
def new_layers(width):
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    nn.init.zeros_(second.weight)
    nn.init.zeros_(second.bias)
    return first, second


# %% [markdown]
# ## Exercise 2: freeze the old weights
#
# `requires_grad` works only on whole tensors, and here old and new weights share one. So the kit
# masks the gradient, as this does.


# %% tags=["solution"]
def frozen_gradient(gradient, kept):
    gradient = gradient.clone()
    gradient[:kept] = 0
    return gradient
