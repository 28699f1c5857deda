"""The IceCube side of the training loop."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kit.data.events import Events
from kit.data.folder import DataFolder
from kit.data.pulses import make_batch
from kit.data.splits import Split
from kit.data.stream import Plan, Stream
from kit.directions import score
from kit.inference.predict import predict
from kit.training.job import Job
from kit.training.losses import make_loss

UNRELATED_KEPT = 0.25  # simulated events with a random label teach only when to be unsure


@dataclass
class PulseJob(Job):
    data: DataFolder
    held: Split

    @property
    def typical_length(self) -> int:
        return 32 if self.model.inputs.selection == "first-light" else 64

    @property
    def data_identity(self) -> dict[str, Any]:
        held = self.held
        return {"data": self.data.name, "training": str(held.train), "validation": str(held.fit)}

    def prepare(self, tokens: int, validation_items: int) -> Stream:
        held, settings = self.held, self.recipe.settings
        self.say(f"Data: {self.data}; training on {held.train}, validating on {held.fit}.")
        if any(held.fit.overlaps(seen) for seen in self.model.trained_on):
            self.say("WARNING: the starting model was trained on the validation events.")
        self._loss = make_loss(settings.loss, self.model)
        self.validation = self.model.inputs.candidates(held.fit.read(self.data, validation_items))
        return Stream(len(held.train.batches), self._read, self._lengths, tokens, settings.seed)

    def _read(self, part: int) -> Events:
        events = self.held.train.read_batch(self.data, self.held.train.batches[part])
        return self.model.inputs.candidates(events)

    def _lengths(self, events: Events, rng: np.random.Generator) -> np.ndarray:
        sits_out = np.asarray(events.unrelated, bool) & (rng.random(len(events)) > UNRELATED_KEPT)
        return np.minimum(events.counts, self.model.inputs.pulses) * ~sits_out

    def loss(self, model: Any, plan: Plan) -> Tensor:
        draw = self.recipe.settings.seed, plan.epoch
        batch = make_batch(plan.part, model.inputs, plan.rows, None, *draw, self.ranks.device, True)
        return self._loss(model, batch)

    def score(self, model: Any) -> float:
        vectors = predict(model, self.validation, 1, self.precision, device=self.ranks.device)
        return score(vectors, self.validation.truth)

    def card(self) -> dict[str, Any]:
        trained_on = dict.fromkeys([*self.model.trained_on, self.held.train])
        return {
            "trained_on": [asdict(selection) for selection in trained_on],
            "validation": {"events": len(self.validation), **asdict(self.held.fit)},
            # Under any other loss a vector's length runs from 0 to about 1.
            "own_scale": self.recipe.settings.loss.endswith("von-mises-fisher"),
        }
