"""Each channel's least, greatest and mean value over a sequence's real steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kit.kernels.numbers import ZERO, array, f32, loop, read, stored, suits

WAYS = ("min", "max", "mean")


def reduce(x: Tensor, lengths: Tensor, ways: Sequence[str]) -> list[Tensor]:
    """(sequences, steps, width) -> (sequences, width) in float32, for each way."""
    if suits(x):
        pooled = _Pool.apply(x.contiguous(), lengths)
        return [pooled[WAYS.index(way)] for way in ways]
    padding = (torch.arange(x.shape[1], device=x.device) >= lengths[:, None])[..., None]
    reductions = {
        "min": lambda: x.masked_fill(padding, torch.inf).amin(1),
        "max": lambda: x.masked_fill(padding, -torch.inf).amax(1),
        "mean": lambda: x.masked_fill(padding, 0).sum(1, dtype=torch.float32) / lengths[:, None],
    }
    return [reductions[way]().float() for way in ways]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lengths: Tensor) -> Tensor:
        pooled = torch.empty(3, len(x), x.shape[2])
        _forward(array(x), array(lengths), array(pooled))
        ctx.save_for_backward(x, lengths, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        d_x = torch.empty_like(ctx.saved_tensors[0])
        _backward(*map(array, (*ctx.saved_tensors, gradient.contiguous(), d_x)))
        return d_x, None


@loop
def _forward(x: np.ndarray, lengths: np.ndarray, pooled: np.ndarray) -> None:
    for sequence, length in enumerate(lengths):
        least, most, mean = pooled[0, sequence], pooled[1, sequence], pooled[2, sequence]
        least[:], most[:], mean[:] = np.inf, -np.inf, 0
        for step in range(length):
            for i in range(len(mean)):
                value, low, high = read(x[sequence, step, i]), least[i], most[i]
                least[i], most[i] = low if low <= value else value, high if high >= value else value
                mean[i] += value / f32(length)


@loop
def _backward(
    x: np.ndarray, lengths: np.ndarray, pooled: np.ndarray, gradient: np.ndarray, d_x: np.ndarray
) -> None:
    """Of several steps that hold an extreme, the first takes its whole gradient."""
    owed = np.empty(x.shape[2], np.float32), np.empty(x.shape[2], np.float32)
    total = np.empty(x.shape[2], np.float32)
    for sequence, length in enumerate(lengths):
        for way in range(2):
            for i in range(len(total)):
                owed[way][i] = gradient[way, sequence, i]
        for step in range(length):
            row, out = x[sequence, step], d_x[sequence, step]
            for i in range(len(row)):
                total[i] = gradient[2, sequence, i] / f32(length)
            for way in range(2):
                extreme, left = pooled[way, sequence], owed[way]
                for i in range(len(row)):
                    due = left[i]
                    paid = due if read(row[i]) == extreme[i] else ZERO
                    total[i], left[i] = total[i] + paid, due - paid
            for i in range(len(row)):
                out[i] = stored(total[i], out.dtype)
        d_x[sequence, length:] = 0
