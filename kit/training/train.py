"""Train a recipe on a data folder: from the user's choices to a job, here or on several ranks."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kit.data.folder import DataFolder
from kit.data.splits import Split, format_batches, select, split
from kit.errors import KitError, require_positive
from kit.files import PathLike, as_path, output_file
from kit.hardware import Device
from kit.models.base import Model
from kit.models.files import load
from kit.sources import Data, open_data
from kit.training.grow import Growth, inherit, recipe_after
from kit.training.job import Job
from kit.training.launch import launch
from kit.training.losses import make_loss
from kit.training.ranks import joined, leave
from kit.training.recipes import find_recipe
from kit.training.runs import Run, find_checkpoint, keep_previous, run_folder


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
    require_positive(minutes=minutes, steps=steps, processes=processes)
    parent = load(init) if init else None
    plan = (recipe_after(parent, recipe) if parent else find_recipe(recipe)).changed(**changes)
    if steps or minutes:
        plan = plan.changed(steps=steps, minutes=None if steps else minutes)
    model = plan.build()
    growth = inherit(model, parent) if parent else Growth()
    make_loss(plan.settings.loss, model)  # refuse a bad one before any data is simulated
    data = open_data(data)
    out = output_file(out, data.path)
    if init and (
        out.resolve() == (start := as_path(init).resolve())
        or run_folder(out.resolve()) in start.parents
    ):
        raise KitError(f"This run would overwrite its own start, {init}; choose another --out.")
    checkpoint, held = find_checkpoint(out, resume), _split(data, model, batches)
    if processes > 1:
        options = {"minutes": minutes, "steps": steps, "init": init, "resume": checkpoint}
        chosen = None if batches is None else format_batches(held.train.batches)
        given = {**options, "batches": chosen, "device": device, "precision": precision}
        launch(processes, recipe, plan.architecture, data, out, given, changes)
        return Run(out)

    with joined(device) as ranks:
        say = print if ranks.leads and not quiet else lambda text: None
        job = Job(recipe, plan, model, data, held, out, ranks, precision, parent, growth.fresh)
        job.start(checkpoint)
        size = sum(parameter.numel() for parameter in model.parameters())
        say(f"Training {recipe} ({size:,} weights) on {ranks.device} in {str(job.dtype)[6:]}.")
        say(f"Data: {data}; training on {held.train}, validating on {held.fit}.")
        if any(held.fit.overlaps(seen) for seen in model.trained_on):
            say("WARNING: the starting model was trained on the validation events.")
        if checkpoint:
            say(f"Resuming at step {job.progress.step:,}: {job.progress.share:.0%} is done.")
        elif parent:
            say(str(growth))
        if ranks.leads and out.exists() and not checkpoint:
            say(f"{out.name} will be replaced; a copy stays in {keep_previous(out)}")
        job.run(started + 60 * minutes if steps and minutes else math.inf, quiet)
    if not (ranks.leads or out.exists()):
        leave()  # only the first rank's machine has the file
    run = Run(out)
    say(str(run))
    return run


def _split(data: DataFolder, model: Model, batches: str | Iterable[int] | None) -> Split:
    """The usual split, with training limited to `batches`, less any that are held out."""
    held = split(data, model.trained_on)
    if batches is None:
        return held
    wanted = tuple(batch for batch in select(data, batches).batches if batch in held.train.batches)
    if not wanted:
        raise KitError(f"The batches {batches} are held out; train on some of {held.train}.")
    return held._replace(train=replace(held.train, batches=wanted))
