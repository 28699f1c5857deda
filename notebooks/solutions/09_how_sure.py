# %% [markdown]
# # Solutions to lesson 9
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: the best kappa
#
# Ten bells win by far. That is what the model's knowledge of its own errors is worth, in units of
# the loss.

# %% tags=["solution"]
def best_kappa(errors):
    return kappas[np.argmax([log_density(errors, kappa).mean() for kappa in kappas])]


# %% [markdown]
# ## Exercise 2: choose the alerts
#
# About one event in ten is left. Their coverage is near 90% even without the simulator's help,
# because the cut has removed almost all the background.


# %% tags=["solution"]
def alerts(table):
    return (table.background < 0.1) & (table.radius_90 < np.radians(10))
