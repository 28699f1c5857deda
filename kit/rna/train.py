"""The RNA side of the training loop."""

import time
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kit.data.stream import Plan, Stream
from kit.errors import require_one_of
from kit.files import PathLike
from kit.hardware import Device
from kit.rna import splits
from kit.rna.features import structure_features
from kit.rna.files import Files, read_train
from kit.rna.metric import LOSSES, base_losses, score
from kit.rna.network import load, make_batch
from kit.rna.prediction import run
from kit.rna.recipes import RECIPES
from kit.rna.sequences import Sequences
from kit.training.grow import inherit
from kit.training.job import Job, output_model
from kit.training.ranks import joined
from kit.training.runs import Run


@dataclass
class ReactivityJob(Job):
    training: Sequences
    held: Sequences
    splits: list[str]  # how this run and its ancestors held sequences out
    pair_files: PathLike | None
    error_scale: float
    error_offset: float

    @property
    def typical_length(self) -> int:
        return int(self.training.lengths.mean())

    @cached_property
    def data_identity(self) -> dict[str, Any]:
        bases, values = self.training.bases, np.asarray(self.training.reactivity)
        checksum = zlib.crc32(values.data, zlib.crc32(bases.data))
        errors = {"error_scale": self.error_scale, "error_offset": self.error_offset}
        return {"data": f"{len(self.training):,} sequences, checksum {checksum}", **errors}

    def prepare(self, tokens: int, validation_items: int) -> Stream:
        self.validation = splits.sample(self.held, validation_items // 4 + 1)
        self.structure, self.validation_structure = (
            structure_features(sequences, self.recipe.inputs, self.pair_files)
            for sequences in (self.training, self.validation)
        )
        self.landmarks = {*self.model.card.get("landmarks", []), *splits.landmarks(self.training)}
        if len(self.splits) > 1:
            self.say(
                f"WARNING: the starting model held out {self.splits[0]}, so the score is too good."
            )
        lengths, seed = self.training.lengths, self.recipe.settings.seed
        return Stream(1, lambda _: self.training, lambda *_: lengths, tokens, seed)

    def loss(self, model: Any, plan: Plan) -> Tensor:
        sequences, device = plan.part, self.ranks.device
        places, real = sequences.padded(plan.rows)
        measured = np.where(real[..., None], sequences.reactivity[places], np.nan)
        sigma = sequences.error[places].astype(np.float32) * self.error_scale + self.error_offset
        predicted = model(make_batch(sequences, self.structure, plan.rows, device))
        given = (torch.from_numpy(x).to(device, torch.float32) for x in (measured, sigma))
        # Divided by a fixed count, every measured base weighs the same, whatever its sequence.
        return base_losses(self.recipe.settings.loss, predicted, *given).sum() / 200

    def score(self, model: Any) -> float:
        options = {"precision": self.precision, "device": self.ranks.device}
        return score(
            run(model, self.validation, self.validation_structure, **options), self.validation
        )

    def card(self) -> dict[str, Any]:
        validation = {
            "events": len(self.validation),
            "unit": "mean absolute error",
            "items": "sequences",
        }
        record = {"measurements": self.data_identity, "landmarks": sorted(self.landmarks)}
        return record | {"validation": validation, "splits": self.splits}


def train(
    files: Files,
    *,
    out: PathLike,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: str = "small",
    init: PathLike | None = None,
    resume: PathLike | bool | None = None,
    split: str = "fold",
    fold: int = 0,
    families: PathLike | None = None,
    pair_files: PathLike | None = None,
    vary_errors: bool = False,
    device: Device = "auto",
    precision: str = "auto",
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """As `kit.train`. `profiles="exact", pairs="vienna"` trains the family with features.

    `init` keeps that model's network. `vary_errors` scales and shifts the measurements' errors by
    amounts drawn from the seed, so that an ensemble does not lean on their being right.
    """
    started, parent = time.monotonic(), load(init) if init else None
    require_one_of("recipe", recipe, RECIPES)
    plan = RECIPES[recipe]
    if parent:
        plan = replace(plan, arguments=parent.arguments, inputs=parent.inputs)
    plan = plan.changed(**changes).lasting(steps, minutes)
    require_one_of("loss", plan.settings.loss, LOSSES)
    plan.inputs.require(pair_files)
    model, (out, checkpoint) = plan.build(), output_model(out, None, init, resume)
    fresh = inherit(model, parent).fresh if parent else {}
    training, held = splits.split(read_train(files), split, fold, families)
    rng = np.random.default_rng(plan.settings.seed)
    errors = (rng.lognormal(0, 0.4), rng.uniform(0, 0.05)) if vary_errors else (1.0, 0.0)
    earlier = parent.card.get("splits", []) if parent else []
    record = list(dict.fromkeys([*earlier, splits.describe(split, fold, families)]))
    with joined(device) as ranks:
        common = (f"rna {recipe}", plan, model, out, ranks, precision, parent, fresh, quiet)
        job = ReactivityJob(*common, training, held, record, pair_files, *errors)
        return job.run(checkpoint, started, steps and minutes)
