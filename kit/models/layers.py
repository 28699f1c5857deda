"""Linear layers, norms and pooling, shared by all networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from kit.data.pulses import PulseBatch
from kit.errors import require_one_of, require_positive
from kit.kernels.linear import ACTIVATIONS, linear
from kit.kernels.norm import layer_norm
from kit.kernels.pooling import reduce


class Linear(nn.Linear):
    """`nn.Linear` with its activation."""

    def __init__(self, width: int, out: int, activation: str = "none", bias: bool = True) -> None:
        require_positive(width=min(width, out))
        require_one_of("activation", activation, ACTIVATIONS)
        super().__init__(width, out, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.activation)


class Norm(nn.LayerNorm):
    """`for_product` says that only a linear layer reads it, so that half precision will do."""

    def __init__(self, width: int, for_product: bool = True) -> None:
        super().__init__(width)
        self.for_product = for_product

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.for_product)


def mlp(widths: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers from the first width to the last, each followed by the activation."""
    return nn.Sequential(*(Linear(width, out, activation) for width, out in pairwise(widths)))


def pool(x: Tensor, batch: PulseBatch, ways: Sequence[str]) -> Tensor:
    """(events, pulses, width) -> (events, ways x width): min, max or mean over real pulses."""
    return torch.cat(reduce(x, batch.lengths, ways), dim=1)
