"""A linear layer with its activation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.kernels.numbers import ONE, ZERO, array, f32, loop, read, stored, suits, working_type

SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": 0.01}  # below zero
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu_,
    "leaky_relu": partial(F.leaky_relu_, negative_slope=SLOPES["leaky_relu"]),
    "gelu": F.gelu,
}
_here = threading.local()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if not suits(x):
        y = ACTIVATIONS[activation](F.linear(rows, weight, bias))
    elif not torch.is_grad_enabled():
        rows = rows.to(working_type(x)).contiguous()
        y = product(rows, prepared(weight, rows), bias, activation)
    elif activation in SLOPES:
        y = _Linear.apply(rows, weight, bias, activation)
    else:
        y = ACTIVATIONS[activation](_Linear.apply(rows, weight, bias, "none"))
    return y.view(*x.shape[:-1], len(weight))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    """x @ weight.T by oneDNN, which in float32 can be twice as fast as torch's default."""
    if then == "relu":  # oneDNN's own would turn a NaN into 0, and hide a fault
        return product(x, weight, bias).relu_()
    bias = None if bias is None else bias.to(x.dtype)
    slope, exact = [SLOPES[then]] if then == "leaky_relu" else [], "none" * (then == "gelu")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, then, slope, exact)


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient.T @ x if x.dtype == torch.bfloat16 else product(gradient.T, x.T)


def packed(weight: Tensor, rows: Tensor) -> Tensor:
    """In oneDNN's own layout, which it would otherwise make anew for every product."""
    plain = weight.detach().to(rows.dtype).contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(plain, len(rows))


def prepared(weight: Tensor, rows: Tensor) -> Tensor:
    """A weight for `product`, kept from the last time if it cannot have changed."""
    kept = getattr(_here, "weights", None)
    if kept is None or not isinstance(weight, nn.Parameter):
        return weight.to(rows.dtype).contiguous()
    if (weight, rows.dtype) not in kept:
        kept[weight, rows.dtype] = packed(weight, rows)
    return kept[weight, rows.dtype]


@contextmanager
def constant_weights() -> Iterator[None]:
    """A promise that no parameter changes while this thread is inside."""
    _here.weights = {}
    try:
        yield
    finally:
        _here.weights = None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, then: str) -> Tensor:
        x, weight = (tensor.to(working_type(x)).contiguous() for tensor in (x, weight))
        y, ctx.slope = product(x, weight, bias, then), SLOPES[then]
        ctx.save_for_backward(x, weight, None if then == "none" else y)
        return y

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), outer = ctx.saved_tensors, outer.contiguous()
        inner, d_bias = outer if y is None else torch.empty_like(y), torch.zeros(len(weight))
        if y is not None:
            back_through(array(outer), array(y), f32(ctx.slope), array(inner))
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        if wants_bias:
            add_rows(array(inner), array(d_bias))
        d_x = product(inner, weight.T) if wants_x else None
        d_weight = weight_gradient(inner, x) if wants_weight else None
        return d_x, d_weight, d_bias if wants_bias else None, None


@loop
def back_through(outer: np.ndarray, y: np.ndarray, slope: float, inner: np.ndarray) -> None:
    """The gradient before an activation, from the one after it and its output."""
    outer, y, inner = outer.reshape(-1), y.reshape(-1), inner.reshape(-1)
    for i in range(len(y)):
        inner[i] = stored(read(outer[i]) * (ONE if read(y[i]) > ZERO else slope), inner.dtype)


@loop
def add_rows(rows: np.ndarray, total: np.ndarray) -> None:
    for row in range(len(rows)):
        for i in range(len(total)):
            total[i] += read(rows[row, i])
