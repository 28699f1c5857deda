"""Linear layers and pooling, shared by all networks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.pulses import PulseBatch
from kit.errors import require_one_of, require_positive

# Each activation in torch, and as oneDNN's (name, scalars, algorithm).
ACTIVATIONS: dict[str, tuple[Any, tuple[str, list[float], str]]] = {
    "none": (lambda x: x, ("none", [], "")),
    "relu": (F.relu_, ("relu", [], "")),
    "leaky_relu": (F.leaky_relu_, ("leaky_relu", [0.01], "")),
    "gelu": (F.gelu, ("gelu", [], "none")),
}
ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    """`F.linear`, then the activation.

    On a CPU `F.linear` goes to a BLAS that can be half as fast as oneDNN, so this asks for oneDNN.
    """
    activate, fused = ACTIVATIONS[activation]
    if x.is_cpu and ONEDNN:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        if not torch.is_grad_enabled() and (dtype == torch.float32 or native):
            bias = None if bias is None else bias.to(dtype)
            x, weight = x.to(dtype).contiguous(), weight.to(dtype).contiguous()
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *fused)
        if dtype == torch.float32:  # as a 1 x 1 convolution, which has gradients
            image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
            y = activate(F.conv2d(image, weight[:, :, None, None], bias))
            return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    # In place on a view, an activation would make autograd copy the whole tensor.
    return activate(F.linear(x.reshape(-1, x.shape[-1]), weight, bias)).view(*x.shape[:-1], -1)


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


def fill_padding(x: Tensor, batch: PulseBatch, value: float) -> Tensor:
    return x.masked_fill(~batch.mask[..., None], value) if batch.padded else x


def pool(x: Tensor, batch: PulseBatch, ways: Sequence[str]) -> Tensor:
    """(events, pulses, width) -> (events, ways x width): "min", "max" or "mean" over real pulses."""
    reductions = {
        "min": lambda: fill_padding(x, batch, torch.inf).amin(1),
        "max": lambda: fill_padding(x, batch, -torch.inf).amax(1),
        "mean": lambda: (
            fill_padding(x, batch, 0).sum(1, dtype=torch.float32) / batch.lengths[:, None]
        ),
    }
    return torch.cat([reductions[way]().float() for way in ways], dim=1)
