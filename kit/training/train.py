"""Train a recipe on a data folder: the IceCube side of the loop."""

import math
import time
import zlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kit.data.events import Events
from kit.data.folder import DataFolder
from kit.data.pulses import make_batch
from kit.data.splits import Selection, Split, format_batches, select, split
from kit.data.stream import Plan, Stream
from kit.directions import score
from kit.errors import KitError, require_positive
from kit.files import PathLike, output_file
from kit.hardware import Device, choose_precision, token_budget
from kit.inference.predict import predict
from kit.models.base import Model
from kit.models.files import describe, load, save
from kit.sources import Data, open_data
from kit.training.checkpoint import BEST, Progress, load_checkpoint, save_checkpoint
from kit.training.grow import inherit, recipe_after
from kit.training.launch import launch
from kit.training.learner import Learner
from kit.training.loop import Loop
from kit.training.losses import make_loss
from kit.training.ranks import Ranks, joined
from kit.training.recipes import Recipe, find_recipe
from kit.training.runs import Run, find_checkpoint, run_folder
from kit.training.settings import Settings

UNRELATED_KEPT = 0.25  # simulated events with a random label teach only when to be unsure
TYPICAL_PULSES = 64
BATCHES_PER_STEP = 3  # at least, so that every step mixes dim and bright events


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
    growth = inherit(model, parent) if parent else None
    loss = make_loss(plan.settings.loss, model)
    data = open_data(data)
    out = output_file(out, data.path)
    checkpoint = find_checkpoint(out, resume)
    held = _split(data, model, batches)
    if processes > 1:
        options = {"minutes": minutes, "steps": steps, "init": init, "resume": checkpoint}
        options |= {"batches": batches and format_batches(held.train.batches), "device": device}
        launch(
            processes,
            recipe,
            plan.architecture,
            data,
            out,
            {**options, "precision": precision},
            changes,
        )
        return Run(out)

    with joined(device) as ranks:
        say = print if ranks.leads and not quiet else lambda text: None
        identity = _identity(model, plan, held, parent)
        dtype = choose_precision(precision, ranks.device)

        def planned_loss(model: Any, plan: Plan) -> Tensor:
            draw = {"seed": settings.seed, "draw": plan.epoch, "device": ranks.device}
            return loss(model, make_batch(plan.part, model.inputs, plan.rows, **draw))

        settings = plan.settings
        learner = Learner(model, planned_loss, settings, ranks, dtype, growth and growth.fresh)
        progress = Progress(identity, _device_defaults(settings, ranks))
        if checkpoint:
            progress = load_checkpoint(checkpoint, identity, learner)
        validation = held.fit.read(data, progress.resolved["validation_events"])

        def validate(model: Any) -> float:
            vectors = predict(model, validation, precision=precision, device=ranks.device)
            return score(vectors, validation.truth)

        def write(path: Path, weights: dict[str, Tensor], result: float) -> None:
            snapshot.load_state_dict(weights)
            snapshot.card = _card(model, recipe, settings, progress, held, result, len(validation))
            save(snapshot, path)

        def keep() -> None:
            save_checkpoint(run_folder(out), progress, learner)
            if progress.best:
                write(run_folder(out) / BEST, progress.best, min(progress.scores))

        snapshot = plan.build()
        size = sum(parameter.numel() for parameter in model.parameters())
        say(f"Training {recipe} ({size:,} weights) on {ranks.device} in {str(dtype)[6:]}.")
        say(f"Data: {data}; training on {held.train}, validating on {held.fit}.")
        if any(held.fit.overlaps(seen) for seen in model.trained_on):
            say("WARNING: the starting model was trained on the validation events.")
        if checkpoint:
            say(f"Resuming at step {progress.step:,}, {progress.share:.0%} through the schedule.")
        elif growth:
            say(str(growth))

        stream = _stream(data, held.train, model, progress.resolved["tokens"], settings.seed)
        deadline = started + 60 * minutes if steps and minutes else math.inf
        Loop(learner, stream, validate, progress, keep, quiet).run(deadline)

        if ranks.leads:
            keep()
            # A run cut short may be at its best right now, between two validations.
            best = min(progress.scores, default=math.inf)
            latest = validate(learner.average) if progress.share < 1 else math.inf
            write(
                out,
                learner.average.state_dict() if latest < best else progress.best,
                min(latest, best),
            )
        ranks.follow(0)  # the others wait for the file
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


def _device_defaults(settings: Settings, ranks: Ranks) -> dict[str, int]:
    """Settled when a run starts, so that it can resume on another device."""
    mixed = max(settings.step_events * TYPICAL_PULSES // BATCHES_PER_STEP, 1)
    usual_validation = 2_000 if ranks.device.type == "cpu" else 50_000
    return {
        "tokens": settings.tokens or min(token_budget(ranks.device, 2), mixed),
        "validation_events": settings.validation_events or usual_validation,
    }


def _identity(model: Model, plan: Recipe, held: Split, parent: Model | None) -> dict[str, Any]:
    description = describe(model)
    return {
        "architecture": model.architecture,
        **description["arguments"],
        **description["inputs"],
        **asdict(plan.settings),
        "data": held.train.data,
        "training": str(held.train),
        "validation": str(held.fit),
        "init": parent and f"a {parent.architecture} model with checksum {_checksum(parent)}",
    }


def _checksum(model: Model) -> int:
    return sum(zlib.crc32(p.detach().numpy().tobytes()) for p in model.parameters()) % 2**32


def _stream(data: DataFolder, files: Selection, model: Model, tokens: int, seed: int) -> Stream:
    def lengths(events: Events, rng: np.random.Generator) -> np.ndarray:
        sits_out = events.unrelated & (rng.random(len(events)) > UNRELATED_KEPT)
        return np.minimum(events.counts, model.inputs.pulses) * ~sits_out

    def read(part: int) -> Events:
        return files.read_batch(data, files.batches[part])

    return Stream(len(files.batches), read, lengths, tokens, seed)


def _card(
    model: Model,
    recipe: str,
    settings: Settings,
    progress: Progress,
    held: Split,
    result: float,
    events: int,
) -> dict[str, Any]:
    trained_on = dict.fromkeys([*model.trained_on, held.train])
    return {
        "recipe": recipe,
        "settings": asdict(settings),
        "trained_on": [asdict(selection) for selection in trained_on],
        "validation": {"score": result, "events": events, **asdict(held.fit)},
        "history": progress.history,
        "step": progress.step,
        "finished": progress.share >= 1,
        # Under any other loss a vector's length runs from 0 to about 1, and members can be added.
        "own_scale": settings.loss.endswith("von-mises-fisher"),
        **({"source": model.card["source"]} if "source" in model.card else {}),
    }
