"""The Fourier code with which both published transformers read a pulse."""

import math

import torch
from torch import Tensor, nn

from kit.errors import KitError
from kit.models.layers import Linear, Norm


def fourier(values: Tensor, size: int) -> Tensor:
    """(...) -> (..., size): sines, then cosines, at frequencies falling from 1 to 1 / 10,000."""
    half = size // 2
    frequencies = (torch.arange(half, device=values.device) * -(math.log(10_000) / half)).exp()
    phases = values.float()[..., None] * frequencies
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


class FourierEmbedding(nn.Module):
    def __init__(self, size: int, hidden: int, width: int) -> None:
        super().__init__()
        if size % 4:
            raise KitError(f"The Fourier size must be a multiple of 4, not {size}.")
        self.size = size
        self.auxiliary = nn.Embedding(2, size // 2)
        self.first = Linear(6 * size, hidden)
        self.norm = Norm(hidden)
        self.second = Linear(hidden, width)

    def forward(self, features: Tensor, counts: Tensor) -> Tensor:
        x, y, z, time, charge, auxiliary = features[..., :6].unbind(-1)
        scaled = torch.stack([x * 4096, y * 4096, z * 4096, charge * 1024, time * 4096], dim=-1)
        count = fourier(counts.float().log10(), self.size // 2)[:, None].expand(*x.shape, -1)
        codes = [fourier(scaled, self.size).flatten(-2), self.auxiliary(auxiliary.long()), count]
        return self.second(nn.functional.gelu(self.norm(self.first(torch.cat(codes, dim=-1)))))


class PlainEmbedding(nn.Module):
    """A small MLP on the features. It starts to learn much sooner than the Fourier code."""

    def __init__(self, features: int, hidden: int, width: int) -> None:
        super().__init__()
        self.first = Linear(features, hidden, "gelu")
        self.second = Linear(hidden, width)

    def forward(self, features: Tensor, counts: Tensor) -> Tensor:
        return self.second(self.first(features))
