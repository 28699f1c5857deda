"""The one path from `Events` to vectors, for every model."""

import time
from collections import deque
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kit.data.batching import length_sorted_batches
from kit.data.events import Events
from kit.data.geometry import Geometry
from kit.data.pulses import make_batch
from kit.directions import turn
from kit.errors import KitError, require_positive
from kit.hardware import (
    Device,
    autocast,
    choose_devices,
    choose_precision,
    placed,
    token_budget,
    workers,
)
from kit.kernels.linear import constant_weights
from kit.models.base import Model


@dataclass(frozen=True, order=True)
class View:
    """One look at the events: a draw of pulses, with the detector turned by some sixths."""

    sixths: int = 0
    draw: int = 0


def views(draws: int, rotations: bool) -> list[View]:
    require_positive(draws=draws)
    return [View(sixths, draw) for sixths in range(6 if rotations else 1) for draw in range(draws)]


class Runner:
    """A model placed on the devices, with its pulse cap. It leaves the caller's model as it was."""

    def __init__(
        self,
        model: Model,
        pulses: int | None = None,
        precision: str = "auto",
        device: Device = "auto",
        seed: int = 0,
        tokens: int | None = None,
    ) -> None:
        require_positive(pulses=pulses, tokens=tokens)
        self.inputs, self.seed = model.inputs, seed
        self.pulses = pulses or model.inputs.max_pulses
        if self.pulses > model.inputs.max_pulses:
            raise KitError(
                f"This model takes at most {model.inputs.max_pulses} pulses, not {pulses}."
            )
        devices = choose_devices(device)
        self.dtype = choose_precision(precision, devices[0])
        self.tokens = tokens or token_budget(devices[0], model.batch_scale)
        self.replicas = placed(model, devices)
        self._threads = workers(len(self.replicas), torch.get_num_threads())
        self._paces: deque[float] = deque(maxlen=25)

    def rows(self, events: Events, view: View) -> np.ndarray:
        """The events that a view adds to: a further draw is news only for those over the cap."""
        return np.flatnonzero(events.counts > (self.pulses if view.draw else 0))

    def run(
        self,
        events: Events,
        view: View,
        rows: np.ndarray,
        until: float = np.inf,
        deadline: float = np.inf,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows that were reached, shortest events first, and their vectors.

        No batch starts after `until`, and none is waited for after `deadline`, so that not even one
        very slow batch can make a submission late. Both are `time.monotonic()` times.
        """
        if view.sixths:
            centre = events.geometry.xyz.mean(axis=0)
            turned = turn(events.geometry.xyz - centre, 60 * view.sixths) + centre
            events = replace(events, geometry=Geometry(turned))
        lengths = np.minimum(events.counts[rows], self.pulses)
        queue = deque(length_sorted_batches(lengths, self.tokens))
        if until == np.inf:  # all will run, and with the costliest first the workers end together
            queue.reverse()
        vectors, reached = np.zeros((len(rows), 3), np.float32), np.zeros(len(rows), bool)

        def work(model: torch.nn.Module, device: torch.device) -> None:
            with torch.no_grad(), autocast(device, self.dtype), constant_weights():
                while (start := time.monotonic()) < until:
                    try:
                        places = queue.popleft()
                    except IndexError:
                        return
                    vectors[places] = self._forward(model, device, events, rows[places], view.draw)
                    reached[places] = True
                    self._paces.append((time.monotonic() - start) / lengths[places].sum())

        tasks = [self._threads.submit(work, *replica) for replica in self.replicas]
        try:
            patience = None if deadline == np.inf else max(deadline - time.monotonic(), 0)
            for task in wait(tasks, patience).done:
                task.result()
        finally:
            queue.clear()
        done = np.flatnonzero(reached)
        return rows[done], turn(vectors[done], -60 * view.sixths)

    @property
    def seconds_per_pulse(self) -> float:
        """From the median of recent batches, which a slow first one does not sway."""
        return float(np.median(list(self._paces) or [0])) / len(self.replicas)

    def _forward(
        self, model: Any, device: torch.device, events: Events, rows: np.ndarray, draw: int
    ) -> np.ndarray:
        batch = make_batch(events, self.inputs, rows, self.pulses, self.seed, draw, device)
        size = batch.features[..., 0].numel()
        try:
            if size <= self.tokens or len(rows) == 1:
                output = model(batch)
                if output.shape != (len(rows), 3):
                    raise KitError(f"A model must return (events, 3), not {tuple(output.shape)}.")
                return output.float().cpu().numpy()
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                raise
            self.tokens = size * 2 // 3  # so that later batches need not fail first
        halves = np.array_split(rows, 2)  # out here, the failed attempt's tensors are free again
        return np.concatenate([self._forward(model, device, events, half, draw) for half in halves])


class Average:
    """The mean of each event's views so far. A view that is not finite does not count."""

    def __init__(self, events: int) -> None:
        self._sums, self._counts = np.zeros((events, 3), np.float32), np.zeros(events, np.int32)

    def add(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        finite = np.isfinite(vectors).all(axis=1)
        self._sums[rows[finite]] += vectors[finite]
        self._counts[rows[finite]] += 1

    @property
    def vectors(self) -> np.ndarray:
        """NaN for an event without a view."""
        return self._sums / np.where(self._counts, self._counts, np.nan).astype(np.float32)[:, None]


def predict(
    model: Model,
    events: Events,
    draws: int = 1,
    precision: str = "auto",
    *,
    pulses: int | None = None,
    rotations: bool = False,
    device: Device = "auto",
    seed: int = 0,
    tokens: int | None = None,
) -> np.ndarray:
    """(events, 3) in the events' order, not normalised; zero for an event without pulses.

    An event over the cap `pulses` (default: the model's largest) is averaged over `draws` random
    samples. With `rotations`, all are averaged over six turns of the hexagonal detector.
    """
    runner, average = Runner(model, pulses, precision, device, seed, tokens), Average(len(events))
    events = model.inputs.candidates(events)
    for view in views(draws, rotations):
        average.add(*runner.run(events, view, runner.rows(events, view)))
    return np.where(events.counts[:, None] > 0, average.vectors, np.float32(0))
