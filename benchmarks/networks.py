"""Each published-size network against its baseline, from `Events` to vectors."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import kit
from benchmarks import textbook
from benchmarks.timing import rate, seconds, sized_like_real
from kit.data.batches import PulseBatch, length_sorted_batches
from kit.data.events import Events
from kit.data.features import Inputs
from kit.environment import choose_devices, choose_precision, token_budget
from kit.models.base import Model
from kit.training.distributed import Ranks
from kit.training.grow import Start
from kit.training.losses import make_loss, vector_norm
from kit.training.recipes import Settings
from kit.training.trainer import Trainer, TrainingData

DEVICE = choose_devices()[0]
PRECISIONS = ["float32"] + ["auto"] * (choose_precision("auto", DEVICE) != torch.float32)
BASELINES: dict[str, tuple[int, Callable[[], nn.Module]]] = {
    "dynedge": (256, textbook.EdgeByEdge),
    "lstm": (384, textbook.PaddedLSTM),
    "iseecube": (256, textbook.PaddedTransformer),
}


def _trainer(model: Model, settings: Settings, precision: str) -> Trainer:
    parts = kit.batches(sized_like_real(256), model.inputs).parts
    data = TrainingData(parts, 64, None, float, dict, {}, {}, [], False)
    start, loss = Start("", model, settings), make_loss("vector-norm", model)
    return Trainer(start, data, loss, Path(), Ranks(DEVICE), precision)


def kit_rate(model: Model, precision: str, training: bool) -> float:
    if not training:
        return rate(partial(kit.predict, model.eval(), precision=precision), 512, share=1.5)
    trainer = _trainer(model, Settings(learning_rate=1e-5), precision)
    tokens = trainer.batch_sizes()["tokens"]

    def step(events: Events) -> None:
        cut = length_sorted_batches(np.minimum(events.counts, model.inputs.pulses), tokens)
        trainer.step([kit.make_batch(events, model.inputs, rows) for rows in cut], len(events))

    return rate(step, 256)


def baseline_rate(
    model: nn.Module, inputs: Inputs, training: bool, sizes: tuple[int, ...] = (4, 16, 64)
) -> float:
    """At its best batch size, sorted by length, and with one optimiser step for all batches."""
    model.to(DEVICE).train(training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def work(size: int, events: Events) -> None:
        order = np.argsort(events.counts)
        for rows in np.split(order, range(size, len(order), size)):
            batch = kit.make_batch(events, inputs, rows, device=DEVICE)
            with torch.set_grad_enabled(training):
                vectors = model(batch)
            if training and batch.direction is not None:
                vector_norm(vectors, batch.direction).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    sizes = sizes if DEVICE.type == "cpu" else tuple(16 * size for size in sizes)
    return max(rate(partial(work, size), size, share=0.5) for size in sizes)


def loop_rate(model: Model, by_length: bool) -> float:
    """The kit's network in a plain loop: on 16 events at a time, or on the kit's batches."""
    model = copy.deepcopy(model).to(DEVICE).eval()

    @torch.no_grad()
    def work(events: Events) -> None:
        lengths, size = (
            np.minimum(events.counts, model.inputs.pulses),
            16 if DEVICE.type == "cpu" else 256,
        )
        cut = np.split(np.arange(len(events)), range(size, len(events), size))
        for rows in (
            length_sorted_batches(lengths, token_budget(DEVICE, model)) if by_length else cut
        ):
            model(kit.make_batch(events, model.inputs, rows, device=DEVICE))

    return rate(work, 256 if by_length else 48, share=0.5)


def multiply_rate(precision: str) -> float:
    """FLOP/s of one large matrix product."""
    dtype, size = choose_precision(precision, DEVICE), 2048 if DEVICE.type == "cpu" else 8192
    x = torch.randn(size, size, device=DEVICE, dtype=dtype)
    return 2 * size**3 / seconds(lambda: x @ x.T, 10)


def flops_per_event(model: Model) -> float:
    """Two for each weight that meets a real pulse, or one of its edges. Attention is left out."""
    per_pulse = 0
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "weight" in name and not name.startswith("head."):
            per_edge = name.startswith("layers.") and ".second." in name
            per_pulse += 2 * weight.numel() * (model.arguments["neighbours"] if per_edge else 1)
    return per_pulse * np.minimum(sized_like_real(5000).counts, model.inputs.pulses).mean()


def run(name: str) -> Iterator[dict[str, Any]]:
    cap, baseline = BASELINES[name]
    model = kit.build(name, pulses=cap, max_pulses=cap)
    flops, peaks = flops_per_event(model), [multiply_rate(precision) for precision in PRECISIONS]
    for training in (False, True):
        sizes = (4, 16) if name == "iseecube" else (4, 16, 64) if name == "dynedge" else (8, 32)
        theirs = baseline_rate(
            baseline(), replace(model.inputs, selection="uniform"), training, sizes
        )
        for by_length in () if training else (False, True):
            work = f"{name} in a plain loop, {'sorted by length' if by_length else 'unsorted'}"
            ours = loop_rate(model, by_length)
            yield {"work": work, "kit": ours, "baseline": theirs, "unit": "events/s"}
        for precision, peak in zip(PRECISIONS, peaks, strict=True):
            ours = kit_rate(model, precision, training)
            share = ours * flops * (3 if training else 1) / peak
            work = f"{name} {'training' if training else 'inference'}, {precision}"
            note = f"{share:.0%} of the limit, {ours / share:,.1f} at {peak / 1e9:,.0f} GFLOP/s"
            yield {"work": work, "kit": ours, "baseline": theirs, "unit": "events/s", "note": note}


class Counter(TorchDispatchMode):
    """Counts the operators that do work, and those that make the host wait for a GPU."""

    operators = waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += not (func.is_view or "view" in func.__name__)
        self.waits += func.__name__.startswith(("_local_scalar_dense", "nonzero"))
        return func(*args, **(kwargs or {}))


def operators() -> Iterator[dict[str, Any]]:
    """A GPU takes some microseconds to launch each operator, however little it has to do."""
    for name in ("sensor-transformer", *(name for name in kit.RECIPES if name.endswith("-small"))):
        model = kit.build(name)
        batch = kit.make_batch(sized_like_real(20), model.inputs, cap=32)
        trainer = _trainer(model, model.settings, "float32")
        trainer.step([batch], len(batch))  # the first also makes the optimiser's state
        with torch.no_grad(), Counter() as forward:
            model(batch.to(DEVICE))
        with Counter() as backward:
            trainer.backward([batch], len(batch))
        with Counter() as step:
            trainer.step([batch], len(batch))
        update = step.operators - backward.operators
        note = f"{backward.operators} to learn from it, {update} to update, {step.waits} waits"
        yield {"work": name, "kit": forward.operators, "unit": "operators a batch", "note": note}


@kit.register("sleeper")
class Sleeper(Model):
    """Stands in for a GPU: it takes its time, and leaves the processor free."""

    pace = 0.0  # seconds per pulse

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.vector = nn.Parameter(torch.ones(3))

    def forward(self, batch: PulseBatch) -> Tensor:
        time.sleep(Sleeper.pace * int(batch.lengths.sum()))
        return self.vector.expand(len(batch), 3)


def overlap() -> Iterator[dict[str, Any]]:
    """With a device that takes as long as the building, 2x means that the two overlap fully."""
    with TemporaryDirectory() as folder:
        data = kit.simulate(Path(folder, "data"), 120_000, 0, file_events=40_000)
        events, model = data.batch("train", 1), kit.build("sleeper", features="fitted")
        options: dict[str, Any] = {"tokens": 32_768, "device": "cpu"}

        def predict() -> float:
            return seconds(lambda: kit.predict(model, events, pulses=64, **options))

        def train() -> float:
            out = Path(folder, str(Sleeper.pace))
            run = kit.train(model, data, out=out, steps=200, validations=1, quiet=True, **options)
            return 60 * run.history.minutes.max() * len(events) / run.history.events.max()

        for work, timed in [("prediction", predict), ("training", train)]:
            Sleeper.pace = 0
            building = timed()
            Sleeper.pace = building / events.counts.clip(max=64).sum()
            rates = {"kit": len(events) / timed(), "baseline": len(events) / (2 * building)}
            note = "baseline: building, then waiting"
            yield {
                "work": f"{work} beside a sleeping model",
                **rates,
                "unit": "events/s",
                "note": note,
            }
