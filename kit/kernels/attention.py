"""Scaled dot-product attention over sequences of different lengths."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kit.kernels.numbers import ONE, ZERO, array, exp, f32, loop, read, stored, suits


@dataclass
class Keys:
    """What every layer may attend to: the first `lengths` of `count` tokens, or else all."""

    count: int
    lengths: Tensor | None  # (sequences,)
    bias: Tensor | None = None  # (heads, count, count), added to the logits

    @cached_property
    def added(self) -> Tensor | None:
        """The bias, with -inf on padding: (sequences, heads, queries, keys), or broadcastable."""
        if self.lengths is None:
            return None if self.bias is None else self.bias[None]
        real = torch.arange(self.count, device=self.lengths.device) < self.lengths[:, None]
        mask = torch.where(real, 0.0, -torch.inf)[:, None, None]
        return mask if self.bias is None else mask + self.bias


def attention(q: Tensor, k: Tensor, v: Tensor, keys: Keys) -> Tensor:
    """Each is (sequences, heads, tokens, head size). The queries may be only the first few."""
    if not suits(q):
        added = None if keys.added is None else keys.added[:, :, : q.shape[2]].to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, added)
    lengths = torch.full((len(q),), keys.count) if keys.lengths is None else keys.lengths
    logits = q.contiguous() @ k.contiguous().mT
    return _Softmax.apply(logits, keys.bias, lengths, q.shape[-1] ** -0.5) @ v


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, lengths: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.bias_shape = f32(scale), (0, 0, 0) if bias is None else bias.shape
        bias = torch.empty(0, 0, 0) if bias is None else bias.float().contiguous()
        _forward(array(logits), array(bias), array(lengths), ctx.scale)
        ctx.mark_dirty(logits)
        ctx.save_for_backward(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Only the product with the values made this gradient, so it may be overwritten.
        gradient, d_bias = gradient.contiguous(), torch.zeros(ctx.bias_shape)
        _backward(array(gradient), array(*ctx.saved_tensors), array(d_bias), ctx.scale)
        return gradient, d_bias if len(d_bias) else None, None, None


@loop
def _forward(logits: np.ndarray, bias: np.ndarray, lengths: np.ndarray, scale: float) -> None:
    """Rows are short, so whatever can be is done over a whole matrix at a time."""
    sequences, heads, queries, keys = logits.shape
    flat = np.empty(queries * keys, np.float32)
    matrix, bits = flat.reshape(queries, keys), flat.view(np.int32).reshape(queries, keys)
    for sequence in range(sequences):
        length = lengths[sequence]
        for head in range(heads):
            block = logits[sequence, head].reshape(-1)
            for i in range(len(flat)):
                flat[i] = read(block[i]) * scale
            if len(bias):
                added = bias[head].reshape(-1)
                for i in range(len(flat)):
                    flat[i] += added[i]
            for query in range(queries):
                top = np.int32(-(2**31))  # as integers, since a float maximum does not vectorise
                for key in range(length):
                    top = max(top, _ordered(bits[query, key]))
                highest = np.int32(_ordered(top)).view(np.float32)
                for key in range(keys):
                    matrix[query, key] -= highest
            for i in range(len(flat)):
                flat[i] = exp(flat[i])
            for query in range(queries):
                total = ZERO
                for key in range(length):
                    total += matrix[query, key]
                share = ONE / total
                for key in range(keys):
                    matrix[query, key] *= share if key < length else ZERO
            for i in range(len(flat)):
                block[i] = stored(flat[i], block.dtype)


@loop
def _ordered(bits: np.int32) -> np.int32:
    """Between a float's bits and an integer that sorts as it does, either way."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@loop
def _backward(gradient: np.ndarray, weights: np.ndarray, d_bias: np.ndarray, scale: float) -> None:
    sequences, heads, queries, keys = weights.shape
    flat = np.empty(queries * keys, np.float32)
    matrix = flat.reshape(queries, keys)
    for sequence in range(sequences):
        for head in range(heads):
            pulls, shares = gradient[sequence, head], weights[sequence, head]
            for query in range(queries):
                mean = ZERO
                for key in range(keys):
                    mean += read(pulls[query, key]) * read(shares[query, key])
                for key in range(keys):
                    matrix[query, key] = mean
            block, share = pulls.reshape(-1), shares.reshape(-1)
            for i in range(len(flat)):
                flat[i] = (read(block[i]) - flat[i]) * read(share[i])
                block[i] = stored(flat[i] * scale, block.dtype)
            if len(d_bias):
                total = d_bias[head].reshape(-1)
                for i in range(len(flat)):
                    total[i] += flat[i]
