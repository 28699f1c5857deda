"""Recipes, the loss that knows each measurement's error, and the RNA side of the training loop."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kit.data.batches import Part
from kit.environment import Device
from kit.errors import KitError, require_one_of
from kit.files import PathLike
from kit.models.base import Model
from kit.models.files import read_header
from kit.rna import splits
from kit.rna.features import Features, structure_features
from kit.rna.inference import run, score
from kit.rna.network import BaseBatch, Network, load, make_batch
from kit.rna.sequences import Files, Sequences, read_train
from kit.training.checkpoint import CHECKPOINT, Run, find_checkpoint, output_model
from kit.training.distributed import own_device
from kit.training.grow import recipe_of, start_from, start_with
from kit.training.recipes import Recipe, Settings
from kit.training.trainer import TrainingData, fit

LOSSES = ("error-aware", "error-aware-mse", "mae", "mse")
SMALL = Settings(
    steps=1_000, loss="error-aware", step_events=24, optimizer="muon", learning_rate=6e-3,
    weight_decay=0.1, validations=5,
)  # fmt: skip
FULL = replace(SMALL, steps=200_000, step_events=128, learning_rate=2e-3, ema=0.999, validations=50)
RECIPES = {
    "small": Recipe(
        Network.architecture, {"width": 64, "stages": 1, "pairing": True}, Features(), SMALL
    ),
    "full": Recipe(Network.architecture, {}, Features(), FULL),
}


def build(**changes: Any) -> Model:
    """An untrained small model, for instance `build(profiles="exact", width=96)`."""
    return RECIPES["small"].changed(**changes).build()


def base_losses(name: str, predicted: Tensor, measured: Tensor, sigma: Tensor) -> Tensor:
    """For each base and reagent; zero where nothing was measured.

    The error-aware weight is the chance that the truth lies nearer to the measurement than the
    prediction does. A miss within the error bar then costs little, and a wide miss costs in full.
    """
    miss = (predicted - measured.nan_to_num().clamp(0, 1)).abs() * measured.isfinite()
    loss = miss.square() if name.endswith("mse") else miss
    if name.startswith("error-aware"):
        loss = loss * torch.erf(miss / (sigma * 2**0.5).clamp(min=1e-6))
    return loss


def _loss(name: str, model: Network, batch: BaseBatch) -> Tensor:
    assert batch.reactivity is not None and batch.error is not None
    # Divided by a fixed count, every measured base weighs the same, whatever its sequence.
    return base_losses(name, model(batch), batch.reactivity, batch.error).sum((1, 2)) / 200


def _part(
    training: Sequences,
    settings: Settings,
    structure_of: Callable[[Sequences], np.ndarray],
    errors: tuple[float, float],
) -> Part:
    everyones = structure_of(training)

    def build(rows: np.ndarray, epoch: int, rng: np.random.Generator) -> BaseBatch:
        sequences, structure = training, everyones
        if callable(settings.augment):
            sequences = settings.augment(copy.deepcopy(training[rows]), rng)
            structure, rows = structure_of(sequences), np.arange(len(sequences))
        batch, (places, real) = make_batch(sequences, structure, rows), sequences.padded(rows)
        measured = np.where(real[..., None], np.asarray(sequences.reactivity)[places], np.nan)
        batch.reactivity = torch.from_numpy(measured).float()
        batch.error = (
            torch.from_numpy(np.asarray(sequences.error)[places]).float() * errors[0] + errors[1]
        )
        return batch

    return Part(
        training.lengths, settings.event_weight(training) if settings.event_weight else None, build
    )


def train(
    files: Files,
    *,
    out: PathLike,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: str | Model = "small",
    init: PathLike | None = None,
    resume: PathLike | bool | None = None,
    split: str = "fold",
    fold: int = 0,
    families: PathLike | None = None,
    pair_files: PathLike | None = None,
    vary_errors: bool = False,
    device: Device = "auto",
    precision: str = "auto",
    callback: Callable[[dict[str, float]], object] | None = None,
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """As `kit.train`, without a teacher, named batches or `processes` (torchrun does that).

    `profiles="exact", pairs="vienna"` trains the family with features.

    `init` keeps that model's network. `vary_errors` scales and shifts the measurements' errors by
    amounts drawn from the seed, so that an ensemble does not lean on their being right.
    """
    if isinstance(recipe, Model):
        if init:
            raise KitError("Give a built model or init, not both: each says where the run starts.")
        own = replace(recipe_of(recipe), settings=recipe.settings or SMALL)
        start = start_with(recipe, own.changed(**changes).lasting(steps, minutes))
    else:
        require_one_of("recipe", recipe, RECIPES)
        parent, plan = None if init is None else load(init), RECIPES[recipe]
        if parent:
            plan = replace(plan, arguments=parent.arguments, inputs=parent.inputs)
        start = start_from(f"rna {recipe}", plan.changed(**changes).lasting(steps, minutes), parent)
    settings, inputs, earlier = start.settings, start.model.inputs, start.model.card
    if not isinstance(inputs, Features) or isinstance(settings.augment, str):
        raise KitError("The RNA track takes its own models, and a function as its augmentation.")
    if isinstance(settings.loss, str):
        require_one_of("loss", settings.loss, LOSSES)
    if not start.model.history_known:
        earlier = earlier | {"history_unknown": True}
    inputs.require(pair_files)
    out, ours = output_model(out, init, pair_files), own_device(device)
    by_letters = _began_by_letters(find_checkpoint(out, resume))
    training, held = splits.split(read_train(files), split, fold, families, by_letters)
    notes: list[str] = []
    if earlier and (by_letters or split == "lengths"):
        notes = splits.overlap_warnings(held.passing, [("the starting model", earlier)])
    elif earlier:
        held, notes = splits.leave_out_learnt(held.passing, [("the starting model", earlier)])
    held = splits.sample(
        held, settings.validation_events or (1_501 if ours.type == "cpu" else 12_501)
    )
    held = held[np.random.default_rng(0).permutation(len(held))]  # a short run uses the first few
    structure_of = partial(structure_features, features=inputs, pair_files=pair_files)
    structure, rng = structure_of(held), np.random.default_rng(settings.seed)
    errors = (rng.lognormal(0, 0.4), rng.uniform(0, 0.05)) if vary_errors else (1.0, 0.0)

    how = splits.describe(split, fold, families, by_letters)
    checksum = zlib.crc32(np.asarray(training.reactivity).data, zlib.crc32(training.bases.data))
    identity: dict[str, Any] = {"data": f"{len(training):,} sequences, checksum {checksum}"}
    identity |= {"error_scale": errors[0], "error_offset": errors[1]}
    identity |= {} if by_letters else {"split": how}
    card = {
        "measurements": identity,
        "history_unknown": not start.model.history_known,
        "training_sequences": splits.record(training, earlier or None),
        "splits": list(dict.fromkeys([*earlier.get("splits", []), how])),
    }
    data = TrainingData(
        parts=[cache(partial(_part, training, settings, structure_of, errors))],
        typical_length=int(training.lengths.mean()),
        held_out=held,
        score=lambda model, first, **how: score(run(model, first, structure, **how), first),
        describe=lambda first: {
            "events": len(first),
            "unit": "mean absolute error",
            "items": "sequences",
        },
        identity=identity,
        card=card,
        notes=notes,
        fixed_validations="validations" in changes,
    )
    loss = settings.loss if callable(settings.loss) else partial(_loss, settings.loss)
    options: dict[str, Any] = {"precision": precision, "callback": callback, "quiet": quiet}
    return fit(
        start, data, loss, out=out, resume=resume, minutes=steps and minutes, device=ours, **options
    )


def _began_by_letters(checkpoint: Path | None) -> bool:
    """Whether the run began under 0.2.0, whose split it must keep in order to be the same run."""
    if not checkpoint:
        return False
    header = read_header(checkpoint / CHECKPOINT, "checkpoint")
    return "split" not in header["progress"]["identity"]
