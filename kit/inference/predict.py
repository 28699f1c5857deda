"""The one path from `Events` to vectors, for every model."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kit.data.events import Events
from kit.data.geometry import Geometry
from kit.data.pulses import make_batch
from kit.directions import turn
from kit.errors import KitError, require_positive
from kit.hardware import Device
from kit.models.base import Model
from kit.workers import Crew


@dataclass(frozen=True, order=True)
class View:
    """One look at the events: a draw of pulses, with the detector turned by some sixths."""

    sixths: int = 0
    draw: int = 0


def views(draws: int, rotations: bool) -> list[View]:
    require_positive(draws=draws)
    return [View(sixths, draw) for sixths in range(6 if rotations else 1) for draw in range(draws)]


class Runner(Crew):
    """A model on the devices, with its pulse cap."""

    def __init__(
        self,
        model: Model,
        pulses: int | None = None,
        precision: str = "auto",
        device: Device = "auto",
        seed: int = 0,
        tokens: int | None = None,
    ) -> None:
        require_positive(pulses=pulses)
        self.inputs, self.seed = model.inputs, seed
        self.pulses = pulses or model.inputs.max_pulses
        if self.pulses > model.inputs.max_pulses:
            raise KitError(
                f"This model takes at most {model.inputs.max_pulses} pulses, not {pulses}."
            )
        super().__init__(model, precision, device, tokens)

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
        """Those of the rows that were reached in time, and their vectors."""
        if view.sixths:
            centre = events.geometry.xyz.mean(axis=0)
            turned = turn(events.geometry.xyz - centre, 60 * view.sixths) + centre
            events = replace(events, geometry=Geometry(turned))
        vectors, draw = np.zeros((len(rows), 3), np.float32), (self.pulses, self.seed, view.draw)

        def forward(model: torch.nn.Module, device: torch.device, places: np.ndarray) -> None:
            output = model(make_batch(events, self.inputs, rows[places], *draw, device))
            if output.shape != (len(places), 3):
                raise KitError(f"A model must return (events, 3), not {tuple(output.shape)}.")
            vectors[places] = output.float().cpu().numpy()

        done = self.work(np.minimum(events.counts[rows], self.pulses), forward, until, deadline)
        return rows[done], turn(vectors[done], -60 * view.sixths)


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
