"""One run from start to model file. A subclass supplies the batches, the loss and the score."""

import math
import zlib
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kit.data.stream import Plan, Stream
from kit.errors import KitError
from kit.files import PathLike, as_path, output_file
from kit.hardware import choose_precision, token_budget
from kit.models.base import Model
from kit.models.files import describe, save
from kit.training.checkpoint import BEST, Progress, load_checkpoint, save_checkpoint
from kit.training.learner import Learner
from kit.training.loop import Loop
from kit.training.ranks import Ranks, leave
from kit.training.recipes import Recipe
from kit.training.runs import Run, find_checkpoint, keep_previous, run_folder
from kit.workers import cpu_workers

BATCHES_PER_STEP = 3  # at least, so that every step mixes short and long items


def output_model(
    out: PathLike, data: Path | None, init: PathLike | None, resume: PathLike | bool | None
) -> tuple[Path, Path | None]:
    """The file to write and the checkpoint to go on from, unless the run would destroy work."""
    out = output_file(out, data)
    start = as_path(init).resolve() if init else None
    if start and (out.resolve() == start or run_folder(out.resolve()) in start.parents):
        raise KitError(f"This run would overwrite its own start, {init}; choose another --out.")
    return out, find_checkpoint(out, resume)


@dataclass
class Job(ABC):
    name: str
    recipe: Recipe
    model: Model
    out: Path
    ranks: Ranks
    precision: str
    parent: Model | None
    fresh: dict[str, Tensor]
    quiet: bool

    @property
    @abstractmethod
    def typical_length(self) -> int: ...

    @property
    @abstractmethod
    def data_identity(self) -> dict[str, Any]:
        """What must stay the same about the data, for a resumed run to be the same run."""

    @abstractmethod
    def prepare(self, tokens: int, validation_items: int) -> Stream: ...

    @abstractmethod
    def loss(self, model: Any, plan: Plan) -> Tensor: ...

    @abstractmethod
    def score(self, model: Any) -> float: ...

    @abstractmethod
    def card(self) -> dict[str, Any]:
        """What the model's file records of its data, with a "validation" entry."""

    def say(self, text: object) -> None:
        if self.ranks.leads and not self.quiet:
            print(text)

    def run(self, checkpoint: Path | None, started: float, minutes: float | None) -> Run:
        """Train until the schedule ends or `minutes` have passed, and write the best model."""
        deadline = started + 60 * (minutes or math.inf)
        stream, leads = self._start(checkpoint), self.ranks.leads
        progress, average = self.progress, self.learner.average
        if checkpoint:
            self.say(f"Resuming at step {progress.step:,}: {progress.share:.0%} is done.")
        elif leads and self.out.exists():
            self.say(f"{self.out.name} will be replaced; a copy stays in {keep_previous(self.out)}")
        if leads and progress.share >= 1:
            self._checkpoint()  # a finished run that is resumed from elsewhere still brings it here
        Loop(self.learner, stream, self.score, progress, self._checkpoint, self.quiet).run(deadline)
        if leads:
            # A run cut short may be at its best right now, between two validations.
            best = min(progress.scores, default=math.inf)
            latest = self.score(average) if progress.share < 1 else math.inf
            weights = average.state_dict() if latest < best else progress.best
            self._write(self.out, weights, min(latest, best))
        self.ranks.follow(0)  # the others wait for the file
        if not (leads or self.out.exists()):
            leave()  # only the first rank's machine has the file
        self.say(run := Run(self.out))
        return run

    def _start(self, checkpoint: Path | None) -> Stream:
        model, settings, device = self.model, self.recipe.settings, self.ranks.device
        dtype = choose_precision(self.precision, device)
        size = sum(parameter.numel() for parameter in model.parameters())
        hands = cpu_workers(device) if vars(type(model)).get("threadsafe") else 1
        hands = min(hands, 2) if size > 5_000_000 else hands  # each holds a batch's activations
        self.learner = Learner(model, self.loss, settings, self.ranks, dtype, self.fresh, hands)
        mixed = max(settings.step_events * self.typical_length * hands // BATCHES_PER_STEP, 1)
        budget = token_budget(device, model.batch_scale * hands) * self.ranks.size
        affordable = 50_000 if device.type != "cpu" else 6_000 if size < 500_000 else 2_000
        resolved = {
            "tokens": settings.tokens or min(budget, mixed),
            "validation": settings.validation_events or affordable,
            "coarsely": 1,
        }
        self.progress = Progress(self._identity(), resolved)
        if checkpoint:
            self.progress = load_checkpoint(checkpoint, self.progress.identity, self.learner)
        self.say(f"Training {self.name} ({size:,} weights) on {device} in {str(dtype)[6:]}.")
        resolved = self.progress.resolved
        stream = self.prepare(resolved["tokens"], resolved["validation"])
        # A checkpoint's place in the stream holds only for the batches as they were cut then.
        return replace(stream, coarsely=bool(resolved.get("coarsely")))

    def _checkpoint(self) -> None:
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
            **self.data_identity,
            "init": start,
        }

    def _write(self, path: Path, weights: dict[str, Tensor], result: float) -> None:
        model, card = self.recipe.build(), self.card()
        model.load_state_dict(weights)
        model.card = self.model.card | card | {
            "recipe": self.name,
            "settings": asdict(self.recipe.settings),
            "validation": {"score": result, **card["validation"]},
            "history": self.progress.history,
            "step": self.progress.step,
            "finished": self.progress.share >= 1,
        }  # fmt: skip
        save(model, path)
