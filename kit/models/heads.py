"""Heads turn a backbone's summary of an event into a direction. Any head fits any backbone."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.errors import require_one_of
from kit.models.base import Model
from kit.models.layers import full_precision, mlp


class Head(nn.Module):
    """An MLP to three numbers: the vector itself."""

    size = 3

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.hidden = mlp(widths, activation)
        self.out = nn.Linear(widths[-1], self.size)

    def forward(self, summary: Tensor) -> Tensor:
        with full_precision(summary):  # cheap, and half precision would blur the angle
            return self.out(self.hidden(summary.float()))

    def decode(self, output: Tensor) -> Tensor:
        return output


class Classifier(Head):
    """Logits over bins of azimuth and of cos(zenith); even steps in both give equal areas.

    It decodes to the mean of the bins' unit vectors, weighted by probability. That is short when
    the probability is spread out, like a vector head's output, so the two kinds blend.
    """

    azimuths: int
    zeniths: int

    def bins(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        x, y, z = direction.unbind(-1)
        azimuth = (torch.atan2(y, x) / (2 * math.pi) * self.azimuths).floor().long() % self.azimuths
        return azimuth, ((1 - z) / 2 * self.zeniths).long().clamp(0, self.zeniths - 1)

    def centres(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Factors (azimuths, 3) and (zeniths, 3) whose product is a bin's unit vector."""
        azimuth = (torch.arange(self.azimuths, device=device) + 0.5) * 2 * math.pi / self.azimuths
        z = 1 - (torch.arange(self.zeniths, device=device) + 0.5) * 2 / self.zeniths
        across = (1 - z * z).sqrt()
        around = torch.stack([azimuth.cos(), azimuth.sin(), torch.ones_like(azimuth)], dim=1)
        return around, torch.stack([across, across, z], dim=1)

    def cross_entropy(self, logits: Tensor, direction: Tensor) -> Tensor:
        raise NotImplementedError


class SkyBins(Classifier):
    """One class for each of 24 x 24 patches of sky."""

    azimuths, zeniths, size = 24, 24, 24 * 24

    def decode(self, output: Tensor) -> Tensor:
        around, down = self.centres(output.device)
        with full_precision(output):
            return output.softmax(-1) @ (around[:, None] * down).flatten(0, 1)

    def cross_entropy(self, logits: Tensor, direction: Tensor) -> Tensor:
        azimuth, zenith = self.bins(direction)
        return F.cross_entropy(logits, azimuth * self.zeniths + zenith, reduction="none")


class AngleBins(Classifier):
    """One classifier for the azimuth and another for the zenith."""

    azimuths, zeniths, size = 128, 64, 128 + 64

    def decode(self, output: Tensor) -> Tensor:
        around, down = self.centres(output.device)
        azimuth, zenith = output.split([self.azimuths, self.zeniths], dim=-1)
        with full_precision(output):
            return (azimuth.softmax(-1) @ around) * (zenith.softmax(-1) @ down)

    def cross_entropy(self, logits: Tensor, direction: Tensor) -> Tensor:
        parts = zip(
            logits.split([self.azimuths, self.zeniths], -1), self.bins(direction), strict=True
        )
        azimuth, zenith = (F.cross_entropy(part, label, reduction="none") for part, label in parts)
        return azimuth + zenith


HEADS = {"vector": Head, "sky-bins": SkyBins, "angle-bins": AngleBins}


def make_head(kind: str, widths: Sequence[int], activation: str) -> Head:
    require_one_of("head", kind, HEADS)
    return HEADS[kind](widths, activation)


class Network(Model):
    """A backbone that sums up each event in one row of numbers, and a head."""

    head: Head

    def summarise(self, batch: PulseBatch) -> Tensor:
        """(events, width): what the head reads."""
        raise NotImplementedError

    def forward(self, batch: PulseBatch) -> Tensor:
        return self.head.decode(self.head(self.summarise(batch)))
