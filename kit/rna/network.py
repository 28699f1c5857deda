"""Convolutions for what is near, attention for what is far. With no position code anywhere, what
is learnt on short sequences carries over to long ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.errors import require_positive
from kit.files import PathLike
from kit.kernels.attention import Keys
from kit.models import files
from kit.models.attention import Block
from kit.models.base import Model, register
from kit.models.layers import Linear, Norm
from kit.rna.features import Features
from kit.rna.pairing import Pairing
from kit.rna.sequences import LETTERS, REAGENTS, Sequences


@dataclass
class BaseBatch:
    features: Tensor  # (sequences, bases, features): a one-hot letter, then any structure
    lengths: Tensor  # (sequences,)
    mask: Tensor | None  # (sequences, bases, 1), true for real bases; None without padding


def make_batch(
    sequences: Sequences, structure: np.ndarray, rows: np.ndarray, device: torch.device
) -> BaseBatch:
    places, real = sequences.padded(rows)
    letters = np.eye(len(LETTERS), dtype=np.float32)[sequences.bases[places]]
    features = np.concatenate([letters, structure[places]], axis=-1)
    mask = None if real.all() else torch.from_numpy(real[..., None]).to(device)
    lengths = torch.from_numpy(real.sum(axis=1)).to(device)
    return BaseBatch(torch.from_numpy(features).to(device), lengths, mask)


class ConvBlock(nn.Module):
    """Widen, let each channel look along the sequence both ways, weigh the channels, narrow."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.expand, self.project = Linear(width, 2 * width), Linear(2 * width, width)
        self.along = nn.Conv2d(2 * width, 2 * width, (1, kernel), groups=2 * width, bias=False)
        self.norm = Norm(
            2 * width
        )  # of each base alone, so that no other base or sequence leaks in
        self.channels = nn.Conv1d(1, 1, 5, padding=2, bias=False)

    def forward(self, x: Tensor, batch: BaseBatch) -> Tensor:
        y = _real(F.silu(self.expand(x)), batch)  # padding now looks like the space past the end
        # As an image one row high, the channels stay last in memory, where they are quickest.
        margin = self.along.kernel_size[1] // 2
        y = F.conv2d(y.mT[:, :, None], self.along.weight, None, 1, (0, margin), 1, y.shape[-1])
        y = self.norm(y[:, :, 0].mT)
        mean = _real(y, batch).sum(1, keepdim=True) / batch.lengths[:, None, None]
        return x + self.project(y * self.channels(mean).sigmoid())


def _real(x: Tensor, batch: BaseBatch) -> Tensor:
    return x if batch.mask is None else x * batch.mask.to(x.dtype)


@register("rna-reactivity")
class Network(Model):
    """Stages of three convolution blocks and a transformer block; (sequences, bases, 2) in 0..1."""

    inputs: Features  # type: ignore[assignment]
    input_type, threadsafe = Features, True
    rigid = ("width", "heads", "kernel", "pairing")

    def __init__(
        self,
        inputs: Any,
        width: int = 192,
        stages: int = 4,
        heads: int = 4,
        kernel: int = 17,
        pairing: bool = False,
    ) -> None:
        super().__init__(inputs)
        require_positive(stages=stages, kernel=kernel)
        self.pairing = Pairing() if pairing else None
        self.embed = Linear(len(LETTERS) + inputs.width + 2 * pairing, width)
        self.convolutions = nn.ModuleList(ConvBlock(width, kernel | 1) for _ in range(3 * stages))
        self.attentions = nn.ModuleList(Block(width, heads, 2 * width) for _ in range(stages))
        self.norm, self.out = Norm(width), nn.Linear(width, len(REAGENTS))

    def forward(self, batch: BaseBatch) -> Tensor:
        x = batch.features
        if self.pairing:
            x = torch.cat([x, self.pairing(x[..., : len(LETTERS)], batch.mask)], dim=-1)
        x = self.embed(x).float()
        keys = Keys(x.shape[1], None if batch.mask is None else batch.lengths)
        for stage, attention in enumerate(self.attentions):
            for convolution in self.convolutions[3 * stage : 3 * stage + 3]:
                x = convolution(x, batch)
            x = attention(x, keys)
        return self.out(self.norm(x)).float().sigmoid()


def load(path: PathLike) -> Network:
    model = files.load(path, Features)
    assert isinstance(model, Network)
    return model
