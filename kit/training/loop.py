"""The training loop. It knows nothing of pulses: it takes a learner, a stream and a score."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from tqdm import tqdm

from kit.data.stream import Plan, Stream
from kit.errors import KitError
from kit.platform import progress_bar
from kit.training.checkpoint import Progress
from kit.training.learner import Learner
from kit.training.schedules import rate_factor

CHECKPOINT_SECONDS = 60
CHECKPOINT_PATIENCE = 10
OVERFLOWS = 20  # in a row, that a run with loss scaling may skip
CHECK_STEPS = 25  # reading the loss makes the host wait for a GPU, so it is read only this often


@dataclass
class Loop:
    learner: Learner
    stream: Stream
    score: Callable[[nn.Module], float]  # on held-out items; lower is better
    progress: Progress
    checkpoint: Callable[[], None]
    quiet: bool = False
    _overflows: int = 0

    def run(self, deadline: float = math.inf) -> None:
        """Train until the schedule ends, or until the `time.monotonic()` deadline."""
        learner, progress, ranks = self.learner, self.progress, self.learner.ranks
        plans = self.stream.plans(progress.position)
        pending: list[torch.Tensor] = []
        began = time.monotonic()
        due = began + CHECKPOINT_SECONDS
        earlier, validating, stop = progress.seconds, 0.0, False
        hidden = self.quiet or not ranks.leads
        layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        with progress_bar(
            total=1.0, initial=progress.share, bar_format=layout, hidden=hidden
        ) as bar:
            while progress.share < 1 and not stop:
                started, marks = time.monotonic(), self._marks()
                rate, frozen = self._rate()
                step = _next_step(plans, learner.settings.step_events)
                pending.append(learner.step(step, progress.step, rate, frozen))
                now = ranks.follow(time.monotonic() - began) + began
                self._advance(step, earlier + now - began)
                # Leave time for another step like this one, and for the closing validation.
                stop = bool(ranks.follow(2 * now - started + validating >= deadline))
                validate = self._marks() > marks
                save = validate or stop or now >= due
                if save or progress.step % CHECK_STEPS == 0:
                    bar.set_postfix(loss=f"{self._collect(pending):.4f}", refresh=False)
                if validate:
                    self._validate(rate)
                    validating = time.monotonic() - now
                if save:
                    due = began + ranks.follow(self._save() - began)
                bar.update(progress.share - bar.n)

    def _save(self) -> float:
        """Write a checkpoint; the next is due in a minute, or later if writing is slow."""
        started = time.monotonic()
        if self.learner.ranks.leads:
            self.checkpoint()
        return started + CHECKPOINT_SECONDS + CHECKPOINT_PATIENCE * (time.monotonic() - started)

    def _marks(self) -> int:
        """How many of the evenly spaced validations are due by now."""
        return int(self.progress.share * self.learner.settings.validations + 1e-9)

    def _rate(self) -> tuple[float, bool]:
        """The learning rate, and whether only a grown model's new part learns."""
        settings, share = self.learner.settings, self.progress.share
        thaw = settings.frozen if self.learner.fresh else 0
        frozen = share < thaw
        within = (
            share / thaw if frozen else (share - thaw) / (1 - thaw)
        )  # each phase has a schedule
        peak = settings.learning_rate * (settings.thawed_rate if thaw and not frozen else 1)
        return peak * rate_factor(settings.schedule, within, self.progress.scores), frozen

    def _advance(self, step: list[Plan], seconds: float) -> None:
        progress, settings = self.progress, self.learner.settings
        progress.step += 1
        progress.events += sum(len(plan.rows) for plan in step)
        progress.position, progress.seconds = step[-1].after, seconds
        if settings.steps:
            progress.share = progress.step / settings.steps
        else:
            assert settings.minutes, "a schedule needs steps or minutes"
            progress.share = min(seconds / 60 / settings.minutes, 1)

    def _collect(self, pending: list[torch.Tensor]) -> float:
        """Read the waiting losses, and stop before anything that is not finite can be saved."""
        worst = 0
        for loss in torch.stack(pending).tolist():
            self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
            worst = max(worst, self._overflows)
            if not self._overflows:
                self.progress.losses = self.progress.losses[0] + loss, self.progress.losses[1] + 1
        pending.clear()
        if worst > OVERFLOWS * self.learner.scaler.is_enabled() or not self.learner.is_finite():
            raise KitError(
                f"Training stopped by step {self.progress.step}: the loss or the weights are no "
                "longer finite. The last good checkpoint stays; try a lower learning_rate."
            )
        return self.progress.loss

    def _validate(self, rate: float) -> None:
        progress, average, ranks = self.progress, self.learner.average, self.learner.ranks
        score = ranks.follow(self.score(average) if ranks.leads else 0)
        if score < min(progress.scores, default=math.inf):
            progress.best = {
                name: t.to("cpu", copy=True) for name, t in average.state_dict().items()
            }
        loss, progress.losses = progress.loss, (0.0, 0)
        row = {"step": progress.step, "events": progress.events, "minutes": progress.seconds / 60}
        progress.history.append({**row, "learning_rate": rate, "loss": loss, "score": score})
        if ranks.leads and not self.quiet:
            place = (
                f"step {progress.step:>7,}  {progress.events:>11,} seen  {row['minutes']:6.1f} min"
            )
            tqdm.write(f"{place}  loss {loss:.4f}  held-out score {score:.4f}", sys.stdout)


def _next_step(plans: Iterator[Plan], items: int) -> list[Plan]:
    step = []
    while items > 0:
        step.append(next(plans))
        items -= len(step[-1].rows)
    return step
