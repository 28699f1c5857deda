"""Convolutions for what is near, attention for what is far. With no position code anywhere, what
is learnt on short sequences carries over to long ones."""

from dataclasses import InitVar, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import Batch
from kit.errors import require_positive
from kit.files import PathLike
from kit.models import files
from kit.models.base import Model, register
from kit.models.layers import Block, Linear, attention_mask, full_precision
from kit.rna.features import Features
from kit.rna.sequences import LETTERS, REAGENTS, Sequences

REACH = 4  # neighbours of a pair, on each side, that say whether it lies in a stem
ROUNDS = 5
# How well the row's letter pairs with the column's, in the order A, C, G, U.
STRENGTHS = [[-2, -2, -2, 1.0], [-2, -2, 2.0, -2], [-2, 2.0, -2, 0.4], [1.0, -2, 0.4, -2]]


@dataclass(repr=False)
class BaseBatch(Batch):
    """A few sequences, padded to the longest. A loss also has their measurements."""

    features: Tensor  # (sequences, bases, features): a one-hot letter, then any structure
    lengths: Tensor  # (sequences,)
    shortest: InitVar[int] = 0
    reactivity: Tensor | None = None  # (sequences, bases, reagents); NaN where not measured
    error: Tensor | None = None  # its standard error

    def __post_init__(self, shortest: int) -> None:
        self.shortest = shortest


torch.export.register_dataclass(BaseBatch, serialized_type_name="kit.rna.BaseBatch")


def make_batch(sequences: Sequences, structure: np.ndarray, rows: np.ndarray) -> BaseBatch:
    places, real = sequences.padded(rows)
    letters = np.eye(len(LETTERS), dtype=np.float32)[sequences.bases[places]]
    features = np.concatenate([letters, structure[places]], axis=-1)
    lengths = real.sum(axis=1)
    return BaseBatch(torch.from_numpy(features), torch.from_numpy(lengths), int(lengths.min()))


class Pairing(nn.Module):
    """(sequences, bases, 4) one-hot -> (sequences, bases, 2): how free each is, and how sought.

    It looks for complementary stretches. Attention can learn that A pairs with U, but only from a
    million sequences; with thousands it learns them by heart instead. This layer starts out knowing
    the rule, and learns its strengths. Padding must come as zeros.
    """

    def __init__(self) -> None:
        super().__init__()
        place = torch.arange(-REACH, REACH + 1)
        # Two views of five pairs: with this one in the middle of the stem, or at its end.
        views = torch.stack([place.abs() <= 2, place >= 0]).float()
        self.strengths = nn.Parameter(views[..., None, None] * torch.tensor(STRENGTHS))
        self.threshold, self.nearness = (nn.Parameter(torch.tensor(x)) for x in (1.5, 0.8))

    def forward(self, letters: Tensor) -> Tensor:
        with full_precision(letters):
            around = F.pad(letters, (0, 0, REACH, REACH)).unfold(1, 2 * REACH + 1, 1).mT
            # A stem's sides run opposite ways: base i + d meets base j - d.
            queries = torch.einsum("sbda,vdac->svbdc", around, self.strengths).flatten(-2)
            place = torch.arange(letters.shape[1], device=letters.device)
            apart = (place - place[:, None]).abs()
            prior = -self.threshold - self.nearness * apart.clamp(min=1).log()
            logits = queries @ around.flip(2).flatten(2).mT[:, None]
            wish = (logits + prior.masked_fill(apart <= 3, -60)).exp().sum(1)
            wish = wish + wish.mT
            # A base has one partner at most, so each is as free as its suitors leave it.
            free = real = letters.sum(-1)[:, None]
            for _ in range(ROUNDS):
                free = real * (free / (1 + free @ wish) + 1e-12).sqrt()
            return torch.cat([4 * free - 2, (real @ wish).log1p() - 2], dim=1).mT


class ConvBlock(nn.Module):
    """Widen, let each channel look along the sequence both ways, weigh the channels, narrow."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.expand, self.project = Linear(width, 2 * width), Linear(2 * width, width)
        self.along = nn.Conv2d(
            2 * width, 2 * width, (1, kernel), padding="same", groups=2 * width, bias=False
        )
        self.norm = nn.LayerNorm(2 * width)  # of each base alone, so that no other leaks in
        self.channels = nn.Conv1d(1, 1, 5, padding=2, bias=False)

    def forward(self, x: Tensor, batch: BaseBatch) -> Tensor:
        y = _real(F.silu(self.expand(x)), batch)  # padding now looks like the space past the end
        # As an image one row high, the channels stay last in memory, where they are quickest.
        with full_precision(y):  # in bfloat16, a CPU's kernel never returns for some shapes
            y = self.norm(self.along(y.float().mT[:, :, None])[:, :, 0].mT)
        total = _real(y, batch).sum(1, keepdim=True, dtype=torch.float32)
        mean = total / batch.lengths[:, None, None]
        return x + self.project(y * self.channels(mean).sigmoid())


def _real(x: Tensor, batch: BaseBatch) -> Tensor:
    return x * batch.mask[..., None] if batch.padded else x


@register("rna-reactivity")
class Network(Model):
    """Stages of three convolution blocks and a transformer block; (sequences, bases, 2) in 0..1."""

    inputs: Features  # type: ignore[assignment]
    input_type = Features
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
        if kernel % 2 == 0:
            kernel += 1  # so that it has a middle
        self.convolutions = nn.ModuleList(ConvBlock(width, kernel) for _ in range(3 * stages))
        self.attentions = nn.ModuleList(Block(width, heads, 2 * width) for _ in range(stages))
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, len(REAGENTS))

    def forward(self, batch: BaseBatch) -> Tensor:
        x = batch.features
        if self.pairing is not None:
            x = torch.cat([x, self.pairing(_real(x[..., : len(LETTERS)], batch))], dim=-1)
        x = self.embed(x)  # (sequences, bases, width)
        mask = attention_mask(batch.mask, x.dtype) if batch.padded else None
        x = x.float()
        for stage, attention in enumerate(self.attentions):
            for convolution in self.convolutions[3 * stage : 3 * stage + 3]:
                x = convolution(x, batch)
            x = attention(x, mask)
        return self.out(self.norm(x)).float().sigmoid()


def load(path: PathLike) -> Network:
    """An RNA model from its file, ready to predict."""
    model = files.load(path, Features)
    assert isinstance(model, Network)
    return model
