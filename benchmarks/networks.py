"""Each published-size network against its baseline, from `Events` to vectors."""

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

import kit
from benchmarks import textbook
from benchmarks.timing import rate, seconds, sized_like_real
from kit.data.batches import PulseBatch, length_sorted_batches
from kit.data.events import Events
from kit.data.features import Inputs
from kit.environment import choose_devices, choose_precision
from kit.models.base import Model
from kit.training.distributed import Ranks
from kit.training.grow import Start
from kit.training.losses import make_loss, vector_norm
from kit.training.recipes import Settings
from kit.training.trainer import Trainer, TrainingData

DEVICE = choose_devices()[0]
PRECISIONS = ("float32", "auto")
BASELINES: dict[str, tuple[int, Callable[[], nn.Module]]] = {
    "dynedge": (256, textbook.EdgeByEdge),
    "lstm": (384, textbook.PaddedLSTM),
    "iseecube": (256, textbook.PaddedTransformer),
}


def kit_rate(model: Model, precision: str, training: bool) -> float:
    if not training:
        return rate(partial(kit.predict, model.eval(), precision=precision), 512, share=1.5)
    parts = kit.batches(sized_like_real(256), model.inputs).parts
    data = TrainingData(parts, 64, None, float, dict, {}, {}, [], False)
    start, loss = Start("", model, Settings(learning_rate=1e-5)), make_loss("vector-norm", model)
    trainer = Trainer(start, data, loss, Path(), Ranks(DEVICE), precision)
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
        for precision, peak in zip(PRECISIONS, peaks, strict=True):
            ours = kit_rate(model, precision, training)
            share = ours * flops * (3 if training else 1) / peak
            work = f"{name} {'training' if training else 'inference'}, {precision}"
            note = f"{share:.0%} of {peak / 1e9:,.0f} GFLOP/s"
            yield {"work": work, "kit": ours, "baseline": theirs, "unit": "events/s", "note": note}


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
