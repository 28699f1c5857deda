"""The IceCube side of the loop: a run's batches, its score, and the model files that it writes."""

import math
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kit.data.events import Events
from kit.data.folder import DataFolder
from kit.data.pulses import make_batch
from kit.data.splits import Split
from kit.data.stream import Plan, Stream
from kit.directions import score
from kit.hardware import choose_precision, cpu_workers, token_budget
from kit.inference.predict import predict
from kit.models.base import BUILT_IN, Model
from kit.models.files import describe, save
from kit.training.checkpoint import BEST, Progress, load_checkpoint, save_checkpoint
from kit.training.learner import Learner
from kit.training.loop import Loop
from kit.training.losses import make_loss
from kit.training.ranks import Ranks
from kit.training.recipes import Recipe
from kit.training.runs import run_folder

UNRELATED_KEPT = 0.25  # simulated events with a random label teach only when to be unsure
BATCHES_PER_STEP = 3  # at least, so that every step mixes dim and bright events


@dataclass
class Job:
    name: str
    recipe: Recipe
    model: Model
    data: DataFolder
    held: Split
    out: Path
    ranks: Ranks
    precision: str
    parent: Model | None
    fresh: dict[str, Tensor]

    def start(self, checkpoint: Path | None) -> None:
        settings, device = self.recipe.settings, self.ranks.device
        self.dtype = choose_precision(self.precision, device)
        self._loss = make_loss(settings.loss, self.model)
        hands = cpu_workers(device) if self.model.architecture in BUILT_IN else 1
        self.learner = Learner(
            self.model, self.loss, settings, self.ranks, self.dtype, self.fresh, hands
        )
        typical = 32 if self.model.inputs.selection == "first-light" else 64  # pulses an event
        mixed = max(settings.step_events * typical // BATCHES_PER_STEP, 1)
        budget = token_budget(device, self.model.batch_scale * hands)
        small = sum(parameter.numel() for parameter in self.model.parameters()) < 500_000
        affordable = 50_000 if device.type != "cpu" else 6_000 if small else 2_000
        resolved = {
            "tokens": settings.tokens or min(budget * self.ranks.size, mixed),
            "validation": settings.validation_events or affordable,
        }
        self.progress = Progress(self._identity(), resolved)
        if checkpoint:
            self.progress = load_checkpoint(checkpoint, self.progress.identity, self.learner)
        self.validation = self.held.fit.read(self.data, self.progress.resolved["validation"])

    def run(self, deadline: float, quiet: bool) -> None:
        progress, average = self.progress, self.learner.average
        files, tokens = len(self.held.train.batches), progress.resolved["tokens"]
        stream = Stream(files, self.read, self.lengths, tokens, self.recipe.settings.seed)
        Loop(self.learner, stream, self.score, progress, self.checkpoint, quiet).run(deadline)
        if self.ranks.leads:
            self.checkpoint()
            # A run cut short may be at its best right now, between two validations.
            best = min(progress.scores, default=math.inf)
            latest = self.score(average) if progress.share < 1 else math.inf
            weights = average.state_dict() if latest < best else progress.best
            self._write(self.out, weights, min(latest, best))
        self.ranks.follow(0)  # the others wait for the file

    def read(self, part: int) -> Events:
        events = self.held.train.read_batch(self.data, self.held.train.batches[part])
        return self.model.inputs.candidates(events)

    def lengths(self, events: Events, rng: np.random.Generator) -> np.ndarray:
        sits_out = np.asarray(events.unrelated, bool) & (rng.random(len(events)) > UNRELATED_KEPT)
        return np.minimum(events.counts, self.model.inputs.pulses) * ~sits_out

    def loss(self, model: Any, plan: Plan) -> Tensor:
        seed, device = self.recipe.settings.seed, self.ranks.device
        batch = make_batch(plan.part, model.inputs, plan.rows, None, seed, plan.epoch, device, True)
        return self._loss(model, batch)

    def score(self, model: Any) -> float:
        vectors = predict(model, self.validation, 1, self.precision, device=self.ranks.device)
        return score(vectors, self.validation.truth)

    def checkpoint(self) -> None:
        save_checkpoint(run_folder(self.out), self.progress, self.learner)
        if self.progress.best:
            self._write(run_folder(self.out) / BEST, self.progress.best, min(self.progress.scores))

    def _identity(self) -> dict[str, Any]:
        description, start = describe(self.model), None
        if self.parent:
            weights = b"".join(p.detach().numpy().tobytes() for p in self.parent.parameters())
            start = f"a model with checksum {zlib.crc32(weights)}"
        return {
            "architecture": self.model.architecture,
            **description["arguments"],
            **description["inputs"],
            **asdict(self.recipe.settings),
            "data": self.data.name,
            "training": str(self.held.train),
            "validation": str(self.held.fit),
            "init": start,
        }

    def _write(self, path: Path, weights: dict[str, Tensor], result: float) -> None:
        model, settings = self.recipe.build(), self.recipe.settings
        model.load_state_dict(weights)
        trained_on = dict.fromkeys([*self.model.trained_on, self.held.train])
        model.card = self.model.card | {
            "recipe": self.name,
            "settings": asdict(settings),
            "trained_on": [asdict(selection) for selection in trained_on],
            "validation": {
                "score": result,
                "events": len(self.validation),
                **asdict(self.held.fit),
            },
            "history": self.progress.history,
            "step": self.progress.step,
            "finished": self.progress.share >= 1,
            # Under any other loss a vector's length runs from 0 to about 1.
            "own_scale": settings.loss.endswith("von-mises-fisher"),
        }
        save(model, path)
