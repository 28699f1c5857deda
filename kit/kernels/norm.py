"""LayerNorm."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kit.kernels.numbers import ONE, ZERO, array, f32, loop, read, stored, suits, working_type

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, for_product: bool) -> Tensor:
    """An output that goes only into a matrix product may come in that product's precision."""
    if not suits(x) or weight.dtype != torch.float32:
        return F.layer_norm(x, weight.shape, weight, bias, EPSILON)
    dtype = working_type(x) if for_product else x.dtype
    return _Norm.apply(x.reshape(-1, len(weight)).contiguous(), weight, bias, dtype).view(x.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
        y, moments = torch.empty_like(x, dtype=dtype), torch.empty(len(x), 2)
        _forward(*map(array, (x, weight, bias, y, moments)))
        ctx.save_for_backward(x, weight, moments)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, moments = ctx.saved_tensors
        results = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(weight)
        _backward(*map(array, (d_y.contiguous(), x, weight, moments, *results)))
        return *results, None


@loop
def _forward(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, moments: np.ndarray
) -> None:
    width = len(weight)
    for row in range(len(x)):
        mean = variance = ZERO
        for i in range(width):
            mean += read(x[row, i])
        mean /= f32(width)
        for i in range(width):
            variance += (read(x[row, i]) - mean) * (read(x[row, i]) - mean)
        scale, out = ONE / np.sqrt(variance / f32(width) + f32(EPSILON)), y[row]
        moments[row, 0], moments[row, 1] = mean, scale
        for i in range(width):
            out[i] = stored((read(x[row, i]) - mean) * scale * weight[i] + bias[i], out.dtype)


@loop
def _backward(
    d_y: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    moments: np.ndarray,
    d_x: np.ndarray,
    d_weight: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    width = len(weight)
    for row in range(len(x)):
        mean, scale, out = moments[row, 0], moments[row, 1], d_x[row]
        shift = stretch = ZERO  # the parts of the gradient that normalising would undo
        for i in range(width):
            normal, pull = (read(x[row, i]) - mean) * scale, read(d_y[row, i])
            shift += pull * weight[i]
            stretch += pull * weight[i] * normal
            d_weight[i] += pull * normal
            d_bias[i] += pull
        shift, stretch = shift / f32(width), stretch * scale / f32(width)
        for i in range(width):
            undone = shift + stretch * (read(x[row, i]) - mean)
            out[i] = stored((read(d_y[row, i]) * weight[i] - undone) * scale, out.dtype)
