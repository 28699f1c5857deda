"""Linear layers and pooling, shared by all networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from kit.data.pulses import PulseBatch
from kit.errors import require_one_of, require_positive
from kit.models.kernels import ACTIVATIONS, linear


class Linear(nn.Linear):
    """`nn.Linear` with its activation."""

    def __init__(self, width: int, out: int, activation: str = "none", bias: bool = True) -> None:
        require_positive(width=min(width, out))
        require_one_of("activation", activation, ACTIVATIONS)
        super().__init__(width, out, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.activation)


def mlp(widths: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers from the first width to the last, each followed by the activation."""
    return nn.Sequential(*(Linear(width, out, activation) for width, out in pairwise(widths)))


def push_padding(x: Tensor, batch: PulseBatch, by: float) -> Tensor:
    """Add `by`, an infinity, to the padding's rows: several times quicker than `masked_fill`."""
    return x + torch.where(batch.mask, 0, by).to(x.dtype)[..., None] if batch.padded else x


def pool(x: Tensor, batch: PulseBatch, ways: Sequence[str]) -> Tensor:
    """(events, pulses, width) -> (events, ways x width): min, max or mean over real pulses."""

    def mean() -> Tensor:
        real = x * batch.mask.to(x.dtype)[..., None] if batch.padded else x
        return real.sum(1, dtype=torch.float32) / batch.lengths[:, None]

    reductions = {
        "min": lambda: push_padding(x, batch, torch.inf).amin(1),
        "max": lambda: push_padding(x, batch, -torch.inf).amax(1),
        "mean": mean,
    }
    return torch.cat([reductions[way]().float() for way in ways], dim=1)
