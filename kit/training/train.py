"""Train a model on a folder of events: from the user's choices to what the trainer needs."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kit.data import tables
from kit.data.batches import Part, PulseBatch, events_part
from kit.data.events import Events
from kit.data.fits import line_fit
from kit.data.folder import Data, DataFolder, open_data
from kit.data.geometry import align, describe_detector
from kit.data.splits import BatchIds, Selection, format_batches, leaks, select, split
from kit.directions import length, score, unit
from kit.ensemble.ensemble import Weights, load_ensemble
from kit.environment import Device
from kit.errors import KitError, require_positive
from kit.files import PathLike, digest
from kit.inference.predict import Predictor, predict
from kit.models.base import Model
from kit.models.files import load
from kit.models.heads import SkyMixture
from kit.training.checkpoint import Run, output_model
from kit.training.distributed import launch, own_device
from kit.training.grow import recipe_after, recipe_of, start_from, start_with
from kit.training.losses import make_loss
from kit.training.recipes import find_recipe
from kit.training.sizes import MOST_VALIDATION_ITEMS
from kit.training.trainer import TrainingData, fit

# Simulated events with a random label teach only when to be unsure. So just this share of them is
# drawn, and each counts for those left out.
UNRELATED_KEPT = 0.25


def train(
    recipe: str | Model,
    data: Data = None,
    *,
    out: PathLike,
    minutes: float | None = None,
    steps: int | None = None,
    init: PathLike | None = None,
    resume: PathLike | bool | None = None,
    loss: str | Callable[[Any, PulseBatch], Tensor] | None = None,
    optimizer: str | Callable[[Any], Any] | None = None,
    schedule: str | Callable[[float], float] | None = None,
    augment: str | Callable[[Events, np.random.Generator], Events] | None = None,
    event_weight: Callable[[Events], ArrayLike] | None = None,
    callback: Callable[[dict[str, float]], object] | None = None,
    teacher: Weights = None,
    batches: BatchIds | None = None,
    validate_on: BatchIds | None = None,
    device: Device = "auto",
    precision: str = "auto",
    processes: int = 1,
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """Train a recipe, or a copy of a built model, and write the best on held-out events to `out`.

    `steps` fixes the schedule and `minutes` bounds this call; `minutes` alone does both. `init`
    starts from a model file. `resume` names a folder with the run's checkpoint; True takes this
    run's own, if there is one yet. `changes` alter the recipe, as in `layers=5, clip=1`.

    `loss(model, batch)` gives a loss for each event. `optimizer(model)` gives an optimiser, whose
    rate `schedule(done)` multiplies as `done` runs from 0 to 1. `augment(events, rng)` changes each
    batch's events. `event_weight(events)` says how often each is drawn in a pass.
    `callback(record)` gets each row of the history. A `teacher`'s answers stand in for the labels.
    `batches` and `validate_on` name exactly the files to train and to validate on.
    """
    arguments: dict[str, Any] = {
        name: value for name, value in locals().items() if name != "changes"
    }
    require_positive(processes=processes)
    names = ("loss", "optimizer", "schedule", "augment", "event_weight")
    changes |= {name: arguments[name] for name in names if arguments[name] is not None}
    if isinstance(recipe, Model):
        if init:
            raise KitError("Give a built model or init, not both: each says where the run starts.")
        start = start_with(recipe, recipe_of(recipe).changed(**changes).lasting(steps, minutes))
    else:
        parent = load(init) if init else None
        plan = recipe_after(parent, recipe) if parent else find_recipe(recipe)
        start = start_from(recipe, plan.changed(**changes).lasting(steps, minutes), parent)
    model, settings = start.model, start.settings
    # A bad loss is refused before any data is simulated.
    loss_function = make_loss(settings.loss, model, true_labels=teacher is None)
    if not settings.event_weight:
        loss_function = partial(_making_up_for_thinning, loss_function)
    data, taught_by = open_data(data), None if teacher is None else load_ensemble(teacher)
    if taught_by and len(taught_by.networks) < len(taught_by.members):
        raise KitError("A teacher must answer every event, so a table of answers cannot be one.")
    out = output_model(out, init, data.path, *(taught_by.files if taught_by else []))
    learners = {"the starting model": model.learnt}
    learners |= taught_by.learners if taught_by else {}
    earlier = [selection for seen in learners.values() for selection in seen if selection]
    training, validation = _choose_batches(data, earlier, batches, validate_on)
    if processes > 1:
        arguments |= changes | {"data": data.path, "processes": 1, "callback": None}
        models = [model, *(member.model for member in (taught_by.networks if taught_by else []))]
        launch(processes, partial(train, **arguments), models, callback)
        return Run(out)

    head = getattr(model, "head", None)
    if isinstance(head, SkyMixture) and (taught_by or callable(settings.loss)):
        head.forget_distribution()  # this run would leave it describing an earlier model
    training = training.sampled(data)
    notes = [f"Data: {data}; training on {training}, validating on {validation}."]
    if not (model.detector and align(data.geometry, model.detector)):
        if model.detector:
            notes.append(
                f"From now on the model is for {describe_detector(data.geometry.detector)}."
            )
        model.detector = data.geometry.detector
    notes += leaks(data, validation, learners | {"this run": [training]})
    options: dict[str, Any] = {"precision": precision, "device": own_device(device)}
    predictor, answers = taught_by and Predictor(taught_by, strict=True, **options), {}

    def read(batch_id: int) -> Part:
        events = training.read_batch(data, batch_id)
        if predictor:
            if batch_id not in answers:
                vectors = predictor.answer(events).vectors
                # Lengths above 1 are on another scale, and the line fit's rows have next to none.
                odd = (length(vectors) > 1) | (length(vectors) < 1e-5)
                answers[batch_id] = np.where(odd[:, None], unit(vectors), vectors).astype("f4")
            events = replace(events, direction=answers[batch_id], unrelated=None)
        events = model.inputs.aligned(events, model.detector)
        weights: Any = (
            None if events.unrelated is None else np.where(events.unrelated, UNRELATED_KEPT, 1)
        )
        weights = settings.event_weight(events) if settings.event_weight else weights
        return events_part(events, model.inputs, settings.seed, settings.augment, weights)

    def describe(events: Events) -> dict[str, Any]:
        return {
            "events": len(events),
            "line_fit": score(line_fit(events), events.truth),
            **asdict(validation),
        }

    identity = {"data": data.name, "training": str(training), "validation": str(validation)}
    identity["content"] = _content(data, training, validation.sampled(data))
    if taught_by:
        checksums = [(member.model.checksum(), member.pulses) for member in taught_by.networks]
        identity["teacher"] = digest(repr((checksums, taught_by.weights)).encode())
    card = {
        "trained_on": [asdict(selection) for selection in dict.fromkeys([*earlier, training])],
        # Under any other loss a vector's length runs from 0 to about 1.
        "own_scale": callable(settings.loss) or str(settings.loss).endswith(("fisher", "own")),
        "history_unknown": any(None in seen for seen in learners.values()),
    }
    given = TrainingData(
        parts=[partial(read, batch_id) for batch_id in training.batches],
        typical_length=32 if model.inputs.selection == "first-light" else 64,
        held_out=validation.read(data, settings.validation_events or MOST_VALIDATION_ITEMS),
        score=lambda model, events, **how: score(predict(model, events, **how), events.truth),
        describe=describe,
        identity=identity,
        card=card,
        notes=notes,
        fixed_validations="validations" in changes,
    )
    options |= {"out": out, "resume": resume, "callback": callback, "quiet": quiet}
    return fit(start, given, loss_function, minutes=steps and minutes, **options)


def _making_up_for_thinning(loss: Callable, model: Model, batch: PulseBatch) -> Tensor:
    losses = loss(model, batch)
    if batch.unrelated is None or getattr(losses, "shape", None) != batch.unrelated.shape:
        return losses  # the trainer names a wrong shape
    return losses.where(~batch.unrelated, losses / UNRELATED_KEPT)


def _choose_batches(
    data: DataFolder, seen: list[Selection], batches: BatchIds | None, validate_on: BatchIds | None
) -> tuple[Selection, Selection]:
    """Those to train on and to validate on: exactly what was named, and else the usual split."""
    training, validation, report = split(data, seen)
    if batches is None and validate_on is None:
        return training, validation
    present = data.batch_ids("train")
    if batches is not None:
        training = select(data, batches)
    if validate_on is not None:
        validation = select(data, validate_on)
    elif len(present) < 3 or validation.overlaps(training):
        spare = [batch for batch in [*present, *report.batches] if batch not in training.batches]
        if not spare:
            raise KitError(f"With {training} in training, none is held out to validate on.")
        validation = select(data, spare[-1])
    if batches is None:
        usual = training.batches if len(present) > 2 else present
        if not (rest := [batch for batch in usual if batch not in validation.batches]):
            raise KitError(f"With {validation} held out, no batch is left to train on.")
        training = select(data, rest)
    if both := set(training.batches) & set(validation.batches):
        raise KitError(f"Batch {format_batches(both)} cannot both train and be held out.")
    return training, validation


def _content(data: DataFolder, *selections: Selection) -> str:
    """Changes with the labels, the number of pulses, the first pulses, or the geometry."""
    files = [data.file("train", batch) for selection in selections for batch in selection.batches]
    checksum = zlib.crc32(repr([selection.sample for selection in selections]).encode())
    start = next(tables.parquet_chunks(files[0], {"time": np.float64, "charge": np.float32}), {})
    checksum = zlib.crc32(b"".join(column.tobytes() for column in start.values()), checksum)
    pulses, geometry = sum(map(tables.parquet_rows, files)), zlib.crc32(data.geometry.xyz.tobytes())
    return f"{pulses:,} pulses of events {checksum:08x} in geometry {geometry:08x}"
