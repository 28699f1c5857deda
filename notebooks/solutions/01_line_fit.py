# %% [markdown]
# # Solutions to lesson 1
#
# Paste each cell over its starter in the lesson, and run the check below it.

# %% [markdown]
# ## Exercise 1: first light
#
# It is a tie. The first photon has scattered least, but dropping the others also takes weight from
# the bright sensors near the track. Lesson 4's best model keeps both the first time and the whole
# charge.

# %% tags=["solution"]
def first_pulses(pulses):
    return pulses.drop_duplicates("sensor_id")


# %% [markdown]
# ## Exercise 2: the speed of the line
#
# Fast fits are mostly tracks, and are far more accurate. So the speed is a first measure of
# confidence.


# %% tags=["solution"]
def speed(pulses):
    slope = pulses[["x", "y", "z"]].apply(pulses.time.cov) / pulses.time.var()
    return np.linalg.norm(slope)
