"""Each published-size network against its baseline, from `Events` to vectors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import kit
from benchmarks import textbook
from benchmarks.timing import rate, seconds, sized_like_real
from kit.data.batching import coarse, length_sorted_batches
from kit.data.events import Events
from kit.data.inputs import Inputs
from kit.data.stream import Plan
from kit.hardware import autocast, choose_devices, choose_precision, token_budget
from kit.kernels.linear import linear
from kit.models.base import Model
from kit.training.learner import Learner
from kit.training.losses import make_loss, vector_norm
from kit.training.ranks import Ranks
from kit.training.settings import Settings
from kit.workers import cpu_workers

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
    loss = make_loss("vector-norm", model)

    def planned(model: Any, plan: Plan) -> torch.Tensor:
        batch = kit.make_batch(plan.part, model.inputs, plan.rows, device=DEVICE, coarsely=True)
        return loss(model, batch)

    dtype, hands = choose_precision(precision, DEVICE), cpu_workers(DEVICE)
    learner = Learner(model, planned, Settings(), Ranks(DEVICE), dtype, hands=hands)

    def step(events: Events) -> None:
        lengths = coarse(np.minimum(events.counts, model.inputs.pulses))
        batches = length_sorted_batches(lengths, token_budget(DEVICE, model.batch_scale * hands))
        learner.step([Plan(events, rows, 0, (0, 0)) for rows in batches], 0, 1e-5, False)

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
            if training:
                vector_norm(vectors, batch.direction).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    sizes = sizes if DEVICE.type == "cpu" else tuple(16 * size for size in sizes)
    return max(rate(partial(work, size), size, share=0.5) for size in sizes)


def multiply_rate(precision: str) -> float:
    """FLOP/s of one large matrix product."""
    dtype, size = choose_precision(precision, DEVICE), 2048 if DEVICE.type == "cpu" else 8192
    x = torch.randn(size, size, device=DEVICE, dtype=dtype)
    with torch.no_grad(), autocast(DEVICE, dtype):
        return 2 * size**3 / seconds(lambda: linear(x, x, None), 10)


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
