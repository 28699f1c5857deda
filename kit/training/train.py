"""Train a recipe on a data folder: from the user's choices to a job, here or on several ranks."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kit.data.folder import DataFolder
from kit.data.splits import Split, format_batches, select, split
from kit.errors import KitError, require_positive
from kit.files import PathLike
from kit.hardware import Device
from kit.models.base import Model
from kit.models.files import load
from kit.sources import Data, open_data
from kit.training.grow import Growth, inherit, recipe_after
from kit.training.job import output_model
from kit.training.launch import launch
from kit.training.losses import make_loss
from kit.training.pulse_job import PulseJob
from kit.training.ranks import joined
from kit.training.recipes import find_recipe
from kit.training.runs import Run


def train(
    recipe: str,
    data: Data = None,
    *,
    out: PathLike,
    minutes: float | None = None,
    steps: int | None = None,
    init: PathLike | None = None,
    resume: PathLike | bool | None = None,
    batches: str | Iterable[int] | None = None,
    device: Device = "auto",
    precision: str = "auto",
    processes: int = 1,
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """Train, and write the model with the best held-out score to `out`.

    `steps` fixes the schedule and `minutes` bounds this call; `minutes` alone does both. `resume`
    names a folder with the run's checkpoint; True takes this run's own, if there is one yet.
    `changes` alter the recipe, for instance `layers=5, learning_rate=3e-4`.
    """
    started = time.monotonic()
    require_positive(processes=processes)
    parent = load(init) if init else None
    plan = (recipe_after(parent, recipe) if parent else find_recipe(recipe)).changed(**changes)
    plan = plan.lasting(steps, minutes)
    model = plan.build()
    growth = inherit(model, parent) if parent else Growth()
    make_loss(plan.settings.loss, model)  # refuse a bad one before any data is simulated
    data = open_data(data)
    out, checkpoint = output_model(out, data.path, init, resume)
    held = _split(data, model, batches)
    if processes > 1:
        options = {"minutes": minutes, "steps": steps, "init": init, "resume": checkpoint}
        chosen = None if batches is None else format_batches(held.train.batches)
        given = {**options, "batches": chosen, "device": device, "precision": precision}
        launch(processes, recipe, plan.architecture, data, out, given, changes)
        return Run(out)

    with joined(device) as ranks:
        job = PulseJob(
            recipe, plan, model, out, ranks, precision, parent, growth.fresh, quiet, data, held
        )
        if parent and not checkpoint:
            job.say(growth)
        return job.run(checkpoint, started, steps and minutes)


def _split(data: DataFolder, model: Model, batches: str | Iterable[int] | None) -> Split:
    """The usual split, with training limited to `batches`, less any that are held out."""
    held = split(data, model.trained_on)
    if batches is None:
        return held
    wanted = tuple(batch for batch in select(data, batches).batches if batch in held.train.batches)
    if not wanted:
        raise KitError(f"The batches {batches} are held out; train on some of {held.train}.")
    return held._replace(train=replace(held.train, batches=wanted))
