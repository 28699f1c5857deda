"""The training loop, for any model and any kind of item. `Trainer.step` is its heart."""

import copy
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import Timeout
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kit import environment
from kit.data.batches import AHEAD, Batch, Part, Plan, shuffled
from kit.environment import Bar, ahead, autocast, choose_precision, progress_bar
from kit.errors import KitError
from kit.files import PathLike, keep_copy, lock, run_folder
from kit.models.files import describe, read_header, write_model
from kit.training.checkpoint import (
    BEST,
    CHECKPOINT,
    Progress,
    Run,
    find_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from kit.training.distributed import Ranks, joined, leave
from kit.training.grow import Start
from kit.training.optimizers import load_state, make_optimizers, rate_factor, save_state
from kit.training.sizes import MOST_VALIDATION_ITEMS, fitting_tokens, validation_sizes

CHECKPOINT_SECONDS = 60
CHECKPOINT_PATIENCE = 10  # times as long as it took to write, a checkpoint is also waited for
DRIVE_BYTES_PER_DAY = 4e9  # what is replaced on Google Drive goes to its trash, and fills its quota
OVERFLOWS = 20  # in a row, that a run with loss scaling may skip
CHECK_STEPS = 25  # reading the loss makes the host wait for a GPU, so it is read only this often


class TrainingData(NamedTuple):
    """What a track hands to the trainer."""

    parts: Sequence[Callable[[], Part]]  # a reader for each file
    typical_length: int
    held_out: Any  # items that can be counted and sliced
    score: Callable[..., float]  # of (model, items, precision=, device=); lower is better
    describe: Callable[[Any], dict[str, Any]]  # what a model's card says of its validation items
    identity: dict[str, Any]  # what must stay the same, for a resumed run to be the same run
    card: dict[str, Any]  # what a model's card says of its training items
    notes: list[str]  # to say at the start; a WARNING even in a quiet run
    fixed_validations: bool  # the user has said how many there are


def fit(
    start: Start,
    data: TrainingData,
    loss: Callable[[Any, Any], Tensor],
    *,
    out: Path,
    resume: PathLike | bool | None,
    minutes: float | None,
    device: torch.device,
    **options: Any,
) -> Run:
    """Train until the schedule ends or `minutes` have passed, and write the best model to `out`."""
    with joined(device) as ranks, ExitStack() as stack:
        try:
            if ranks.leads:
                stack.enter_context(lock(out, timeout=0))
        except Timeout:
            raise KitError(f"Another run is training {out} now; choose another --out.") from None
        checkpoint = find_checkpoint(out, resume)
        gpus = [ranks.device] if ranks.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), environment.torch_settings([ranks.device]):
            trainer = Trainer(start, data, loss, out, ranks, **options)
            trainer.run(checkpoint, minutes)
        ranks.follow(0)  # the others wait for the file
        if not (ranks.leads or out.exists()):
            leave()  # only the first rank's machine has the file
        trainer.say(run := Run(out))
        return run


@dataclass
class Trainer:
    """One run."""

    start: Start
    data: TrainingData
    loss: Callable[[Any, Any], Tensor]  # of a model and a batch, for each item
    out: Path
    ranks: Ranks
    precision: str = "auto"
    callback: Callable[[dict[str, float]], object] | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        start, data, precision = self.start, self.data, self.precision
        self.settings, self.device = start.settings, self.ranks.device
        self.quiet = self.quiet or not self.ranks.leads
        self.size = sum(parameter.numel() for parameter in start.model.parameters())
        self.card = start.model.card | data.card
        self.average = copy.deepcopy(start.model).to(self.device).eval().requires_grad_(False)
        self.model = start.model.to(self.device).train()
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        # The entries of each parameter that a grown model's parent did not have.
        fresh = start.growth.fresh if start.growth else {}
        self.fresh = {name: mask.to(self.device) for name, mask in fresh.items()}
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        self.optimizers = make_optimizers(self.model, self.settings.optimizer, rate, decay)
        self.peak_rates = [float(group["lr"]) for group in self.groups]
        self.dtype = choose_precision(precision, self.device)
        if precision == "auto" and self.device.type == "cpu" and self.size < environment.LARGE:
            self.dtype = torch.float32  # a small model's backward pass gains nothing from bfloat16
        # Under any autocast, cuDNN runs an LSTM in float16, where unscaled gradients vanish.
        on_gpu = self.device.type == "cuda"
        scaled = self.dtype != torch.float32 if on_gpu else self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=scaled)
        self.pieces = 1  # how many parts each batch is cut into; doubles when memory runs out
        self.overflows = 0
        description = describe(self.model)
        identity = description.pop("arguments") | description.pop("inputs") | description
        identity |= self.settings.record() | data.identity | {"init": start.origin}
        self.progress = Progress(identity, {})

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def say(self, text: object) -> None:
        if not self.quiet:
            Bar.write(str(text), sys.stdout)

    def run(self, checkpoint: Path | None, minutes: float | None) -> None:
        folder, precision = run_folder(self.out), str(self.dtype).removeprefix("torch.")
        name = f"{self.start.name} ({self.size:,} weights)"
        self.say(f"Training {name} on {self.device} in {precision}.")
        for note in self.data.notes if self.ranks.leads else []:
            if note.startswith("WARNING") or not self.quiet:
                print(note)
        if checkpoint:
            self.restore(checkpoint)
            self.say(f"Resuming at step {self.progress.step:,}: {self.progress.share:.0%} is done.")
        else:
            self.progress.resolved = self.batch_sizes()
            if self.start.growth:
                self.say(self.start.growth)
        resumes_here = checkpoint and folder.exists() and checkpoint.samefile(folder)
        orphan = (folder / BEST).exists() and not (self.out.exists() or resumes_here)
        if orphan and self.ranks.leads:
            keep_copy(folder / BEST, folder)  # the only copy of an earlier run's model
        if self.progress.share < 1:
            self.data.describe(self.data.held_out[:1])  # whatever it compiles, not on the clock
            with closing(self.steps()) as steps:
                self.loop(steps, 60 * (minutes or math.inf))
        elif self.ranks.leads and not resumes_here:
            self.save()
        if self.ranks.leads:
            self.finish(resumed=bool(checkpoint))

    def steps(self) -> Generator[tuple[list[Plan], list[Batch]], None, None]:
        """Each step's plans, and this rank's batches of them, which threads build ahead."""
        progress, ranks, fewest = self.progress, self.ranks, self.settings.step_events
        multiple = progress.resolved.get("multiple", 1)

        def grouped(plans: Iterator[Plan]) -> Iterator[list[Plan]]:
            step = []
            for plan in plans:
                step.append(plan)
                if sum(plan.items for plan in step) >= fewest and len(step) % multiple == 0:
                    yield step
                    step = []

        def build(step: list[Plan]) -> tuple[list[Plan], list[Batch]]:
            return step, [plan.build() for plan in step[ranks.rank :: ranks.size]]

        tokens, seed = progress.resolved["tokens"], self.settings.seed
        with closing(shuffled(self.data.parts, tokens, seed, progress.position)) as plans:
            yield from ahead(build, grouped(plans), environment.builders(), AHEAD)

    def loop(self, steps: Iterator[tuple[list[Plan], list[Batch]]], seconds: float) -> None:
        progress, settings, ranks, losses = self.progress, self.settings, self.ranks, []
        plans, batches = next(steps)  # the clock starts once numba has compiled and a file is read
        began, earlier, now, validating = time.monotonic(), progress.seconds, 0.0, 0.0
        due, on_drive = (
            float(CHECKPOINT_SECONDS),
            self.out.resolve().is_relative_to(environment.DRIVE.parent),
        )
        look: Any = {"bar_format": "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"}
        with progress_bar(total=1, initial=progress.share, hidden=self.quiet, **look) as bar:
            while True:
                before, share = time.monotonic() - began, progress.share
                items = sum(plan.items for plan in plans)
                losses.append(self.step(batches, items))
                now = ranks.follow(time.monotonic() - began)
                progress.step, progress.events = progress.step + 1, progress.events + items
                progress.position, progress.seconds = plans[-1].after, earlier + now
                if settings.steps:
                    progress.share = progress.step / settings.steps
                else:
                    progress.share = min(progress.seconds / 60 / (settings.minutes or 0), 1)
                # Leave time for another step like this one, and for the closing validation.
                stop = progress.share >= 1 or ranks.follow(2 * now - before + validating >= seconds)
                validate = self.validation_is_due(share)
                save = stop or now >= due or (validate and not on_drive)
                if validate or save or progress.step % CHECK_STEPS == 0:
                    bar.set_postfix(loss=f"{self.collect(losses):.4f}", refresh=False)
                if validate:
                    self.validate()
                    validating = time.monotonic() - began - now
                if save:
                    due = ranks.follow(now + self.save(on_drive) if ranks.leads else 0)
                if validate and self.callback and ranks.leads:
                    self.callback(dict(progress.history[-1]))
                bar.update(progress.share - bar.n)
                if stop:
                    return
                plans, batches = next(steps)

    def step(self, batches: list[Batch], items: int) -> Tensor:
        """Learn from this rank's batches of a step. Returns the mean loss, still on the device."""
        frozen = self.set_rates()
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name in self.fresh or not frozen)
        # Seeding each step makes dropout the same in a resumed run as in an unbroken one.
        for generator in _generators(self.device):
            generator.manual_seed(hash((self.settings.seed, self.progress.step, self.ranks.rank)))
        while (loss := self.backward(batches, items)) is None:
            self.pieces *= 2
            torch.cuda.empty_cache()

        learning = [p for p in self.parameters.values() if p.requires_grad]
        if self.ranks.size > 1:
            for parameter in learning:  # this rank may have had no batch
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self.ranks.add_up([loss, *(p.grad for p in learning if p.grad is not None)])
        partly = [(self.parameters[name], mask) for name, mask in self.fresh.items() if frozen]
        before = [parameter.detach().clone() for parameter, _ in partly]
        for parameter, mask in partly:
            if parameter.grad is not None:
                parameter.grad.mul_(mask)

        self.scaler.scale(loss)  # an idle rank's scaler starts here
        active = [optimizer for optimizer in self.optimizers if _has_gradients(optimizer)]
        for optimizer in active:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in learning if p.grad is not None])
        # In float16 an overflow is routine: the scaler skips the optimiser that met it.
        nn.utils.clip_grads_with_norm_(learning, self.settings.clip, norm.nan_to_num(torch.inf))
        for optimizer in active:
            self.scaler.step(optimizer)
        self.scaler.update()

        with torch.no_grad():
            for (parameter, mask), old in zip(partly, before, strict=True):
                parameter.copy_(parameter.where(mask, old))  # undo weight decay on the old entries
            number = self.progress.step  # the average forgets the random start quickly
            update = get_ema_multi_avg_fn(min(self.settings.ema, number / (number + 9)))
            update(list(self.average.parameters()), list(self.model.parameters()), None)
            for kept, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
                kept.copy_(buffer)
        return loss

    def backward(self, batches: list[Batch], items: int) -> Tensor | None:
        """Add up the batches' gradients, and return their loss; None if memory ran out."""
        self.model.zero_grad()
        total = torch.zeros((), device=self.device)
        for batch in batches:
            size = -(-len(batch) // self.pieces)
            for piece in (batch[first : first + size] for first in range(0, len(batch), size)):
                try:
                    with autocast(self.device, self.dtype):
                        losses = self.loss(self.model, piece.to(self.device))
                    if not isinstance(losses, Tensor) or losses.shape != (len(piece),):
                        raise KitError("loss must return a tensor with one value for each event.")
                    # Dividing by the step's items, not the batch's, weighs long and short alike.
                    loss = losses.float().sum() / items
                    self.scaler.scale(loss).backward()
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise
                    return None
                total += loss.detach()
        return total

    def set_rates(self) -> bool:
        """Set the learning rates. True while only a grown model's new part learns."""
        settings, share = self.settings, self.progress.share
        thaw = settings.frozen if self.fresh else 0
        frozen = share < thaw
        within = share / thaw if frozen else (share - thaw) / (1 - thaw)  # each has a schedule
        factor = rate_factor(settings.schedule, within, self.progress.scores)
        for group, peak in zip(self.groups, self.peak_rates, strict=True):
            group["lr"] = peak * (settings.thawed_rate if thaw and not frozen else 1) * factor
        return frozen

    def collect(self, losses: list[Tensor]) -> float:
        """Read the waiting losses, and stop before anything that is not finite can be saved."""
        progress, worst = self.progress, 0
        for loss in torch.stack(losses).tolist():
            self.overflows = 0 if math.isfinite(loss) else self.overflows + 1
            worst = max(worst, self.overflows)
            if not self.overflows:
                progress.losses = progress.losses[0] + loss, progress.losses[1] + 1
        losses.clear()
        finite = nn.utils.get_total_norm(self.parameters.values()).isfinite()
        if worst > (OVERFLOWS if self.scaler.is_enabled() else 0) or not finite:
            raise KitError(
                f"Training stopped by step {progress.step}: the loss or the weights are no "
                "longer finite. The last good checkpoint stays; try a lower learning_rate."
            )
        return progress.loss

    def batch_sizes(self) -> dict[str, int]:
        """The tokens in a batch, and the number of which a step's batches are a multiple."""
        memory = environment.device_memory(self.device)
        if self.settings.tokens:
            return {"tokens": self.settings.tokens, "multiple": self.ranks.size if memory else 1}
        if memory:
            with autocast(self.device, self.dtype):
                part = self.data.parts[0]()
                tokens = fitting_tokens(self.model, self.loss, part, memory, self.device)
            return {"tokens": int(self.ranks.follow(tokens)), "multiple": self.ranks.size}
        # Small batches cost a CPU little, and let each step mix short items with long ones.
        mixing = 2 * self.settings.step_events * self.data.typical_length // 3
        return {"tokens": min(environment.token_budget(self.device, self.model), mixing)}

    def validation_is_due(self, before: float) -> bool:
        """Has the step from the share `before` passed one of the evenly spaced marks?"""

        def passed() -> bool:
            marks = self.progress.resolved.get("validations", self.settings.validations)
            return int(self.progress.share * marks + 1e-9) > int(before * marks + 1e-9)

        if passed() and "validation" not in self.progress.resolved:
            in_all = self.progress.events / self.progress.share
            self.progress.resolved |= self.validation_sizes(in_all)
        return passed()

    def validation_sizes(self, trained: float) -> dict[str, int]:
        usual = 6_000 if self.size < 500_000 else 2_000
        usual = usual if self.device.type == "cpu" else MOST_VALIDATION_ITEMS
        available, fixed = len(self.data.held_out), self.data.fixed_validations
        return validation_sizes(self.settings, usual, available, trained, fixed)

    @property
    def held_out(self) -> Any:
        sizes = self.validation_sizes(self.progress.events) | self.progress.resolved
        return self.data.held_out[: sizes["validation"]]

    def score(self) -> float:
        torch.cuda.empty_cache()  # another thread's first product needs memory outside torch's own
        options = {"precision": self.precision, "device": self.device}
        return self.data.score(self.average, self.held_out, **options)

    def validate(self) -> None:
        progress = self.progress
        score = self.ranks.follow(self.score() if self.ranks.leads else 0)
        if score < min(progress.scores, default=math.inf):
            weights = self.average.state_dict()
            progress.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        row = {"step": progress.step, "events": progress.events, "minutes": progress.seconds / 60}
        row |= {"learning_rate": self.groups[0]["lr"], "loss": progress.loss, "score": score}
        progress.history.append(row)
        progress.losses = (0.0, 0)
        place = f"step {progress.step:>7,}  {progress.events:>11,} seen  {row['minutes']:6.1f} min"
        self.say(f"{place}  loss {row['loss']:.4f}  held-out score {score:.4f}")

    def save(self, on_drive: bool = False) -> float:
        """Write all that the next step depends on. Returns the seconds until it is due again."""
        began, folder = time.monotonic(), run_folder(self.out)
        values, groups = save_state(self.optimizers)
        values |= {"scaler": self.scaler.state_dict(), "pieces": self.pieces}
        groups |= {"model": self.model.state_dict(), "average": self.average.state_dict()}
        groups |= {"fresh": self.fresh}
        save_checkpoint(folder, self.progress, values, groups)
        if self.progress.best:
            self.write(folder / BEST, self.progress.best, min(self.progress.scores))
        seconds = CHECKPOINT_SECONDS + CHECKPOINT_PATIENCE * (time.monotonic() - began)
        files = [path for path in (folder / CHECKPOINT, folder / BEST) if path.exists()]
        rationed = 86_400 * sum(path.stat().st_size for path in files) / DRIVE_BYTES_PER_DAY
        if on_drive and rationed > seconds:
            self.say(f"To spare Drive's quota, checkpoints are {rationed / 60:.0f} minutes apart.")
            return rationed
        return seconds

    def restore(self, checkpoint: Path) -> None:
        self.progress, values, groups = load_checkpoint(checkpoint, self.progress.identity)
        self.model.load_state_dict(groups["model"])
        self.average.load_state_dict(groups["average"])
        self.fresh = {name: mask.to(self.device) for name, mask in groups["fresh"].items()}
        load_state(self.optimizers, values, groups)
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        self.pieces = values["pieces"]

    def finish(self, resumed: bool) -> None:
        """Write the best weights. A run cut short may be at its best now, between validations."""
        best = min(self.progress.scores, default=math.inf)
        latest = self.score() if self.progress.share < 1 else math.inf
        earlier = read_header(self.out)["card"] if self.out.exists() else {}
        same_run = resumed and earlier.get("settings") == self.settings.record()
        continues = same_run and not earlier["finished"]  # then the earlier file is only a stage
        weights = self.average.state_dict() if latest < best else self.progress.best
        self.write(self.out, weights, min(latest, best), keep_old=not continues)

    def write(self, path: Path, weights: dict, score: float, keep_old: bool = False) -> None:
        card = self.card | {"recipe": self.start.name, "settings": self.settings.record()}
        card["validation"] = {"score": score, **self.data.describe(self.held_out)}
        card |= {"history": self.progress.history, "step": self.progress.step}
        card["finished"] = self.progress.share >= 1
        write_model(path, self.model, card, keep_old, weights)


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
