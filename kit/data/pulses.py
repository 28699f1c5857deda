"""What a network receives: a few events' sampled pulses as padded tensors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kit.data.events import Events
from kit.data.features import pulse_features
from kit.data.inputs import Inputs
from kit.data.sampling import sample_pulses


@dataclass
class PulseBatch:
    """Pulses are in time order, then zeros. An event without pulses gets one, all zeros."""

    features: Tensor  # (events, pulses, features)
    lengths: Tensor  # (events,) pulses shown
    counts: Tensor  # (events,) pulses before sampling
    shortest: int  # the least of `lengths`, known without waiting for a GPU
    direction: Tensor | None = None  # (events, 3) labels
    unrelated: Tensor | None = None  # (events,) see `Events.unrelated`

    def __len__(self) -> int:
        return len(self.features)

    @property
    def padded(self) -> bool:
        return self.shortest < self.features.shape[1]

    @cached_property
    def mask(self) -> Tensor:
        """(events, pulses), true for real pulses."""
        places = torch.arange(self.features.shape[1], device=self.features.device)
        return places < self.lengths[:, None]


def make_batch(
    events: Events,
    inputs: Inputs,
    rows: np.ndarray | None = None,
    cap: int | None = None,
    seed: int = 0,
    draw: int = 0,
    device: torch.device | str = "cpu",
    coarsely: bool = False,
) -> PulseBatch:
    """The events `rows` (default: all) with at most `cap` pulses each (default: as in training).

    `coarsely` pads them to one of the few lengths by which a `Stream` sorts.
    """
    rows = np.arange(len(events)) if rows is None else rows
    if inputs.selection == "first-light" and not events.one_per_sensor:
        events, rows = inputs.candidates(events[rows]), np.arange(len(rows))
    chosen = sample_pulses(
        events, rows, cap or inputs.pulses, inputs.selection, seed, draw, coarsely
    )
    counts = np.maximum(events.offsets[rows + 1] - events.offsets[rows], 1)
    lengths = np.minimum(counts, chosen.shape[1])

    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        on_gpu = torch.device(device).type == "cuda"
        return tensor.pin_memory().to(device, non_blocking=True) if on_gpu else tensor.to(device)

    return PulseBatch(
        features=send(pulse_features(events, rows, chosen, inputs.features)),
        lengths=send(lengths),
        counts=send(counts),
        shortest=int(lengths.min()),
        direction=None if events.direction is None else send(events.direction[rows]),
        unrelated=None if events.unrelated is None else send(events.unrelated[rows]),
    )
