"""Stand-ins for a few stock operations that are slow on a CPU. Elsewhere they change nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.hardware import native_bfloat16

SLOPE = 0.01
ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


class _LeakyReLU(torch.autograd.Function):
    """torch's bfloat16 gradient for it takes longer than the layer's matrix products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(F.leaky_relu_(x, SLOPE))
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        where_positive = torch.ops.aten.threshold_backward(gradient, *ctx.saved_tensors, 0)
        return where_positive.mul_(1 - SLOPE).add_(gradient, alpha=SLOPE)


def leaky_relu_(x: Tensor) -> Tensor:
    slow = x.is_cpu and x.requires_grad and x.dtype == torch.bfloat16
    return _LeakyReLU.apply(x) if slow else F.leaky_relu_(x, SLOPE)


# Each activation in torch, and as oneDNN's (name, scalars, algorithm).
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[str, list[float], str]]] = {
    "none": (lambda x: x, ("none", [], "")),
    "relu": (F.relu_, ("relu", [], "")),
    "leaky_relu": (leaky_relu_, ("leaky_relu", [SLOPE], "")),
    "gelu": (F.gelu, ("gelu", [], "none")),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    """`F.linear`, then the activation. In float32 its BLAS can be half as fast as oneDNN."""
    activate, fused = ACTIVATIONS[activation]
    rows, onednn = x.reshape(-1, x.shape[-1]), x.is_cpu and ONEDNN and x.numel() > 0
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    supported = dtype == torch.float32 or (dtype == torch.bfloat16 and native_bfloat16())
    if onednn and supported and not torch.is_grad_enabled():
        rows, weight = rows.to(dtype).contiguous(), weight.to(dtype).contiguous()
        bias = None if bias is None else bias.to(dtype)
        y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, *fused)
    elif onednn and dtype == torch.float32 and weight.requires_grad:
        y = activate(F.linear(rows.to_mkldnn(), weight.contiguous(), bias).to_dense())
    else:
        y = activate(F.linear(rows, weight, bias))
    return y.view(*x.shape[:-1], len(weight))


def add_up(stack: Tensor) -> Tensor:
    """The sum over the first axis, which it may overwrite. `sum` takes a CPU twice as long."""
    if not stack.is_cpu or stack.requires_grad:
        return stack.sum(0, dtype=stack.dtype)
    while (half := len(stack) // 2) > 0:
        stack[:half].add_(stack[-half:])
        stack = stack[:-half]
    return stack[0]


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Fused attention, except in half precision on a CPU, where the formula itself is quicker."""
    bias = None if bias is None else bias.to(q.dtype)
    if not q.is_cpu or q.dtype == torch.float32:
        return F.scaled_dot_product_attention(q, k, v, bias)
    logits = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT
    return (logits if bias is None else logits.add_(bias)).softmax(-1) @ v
