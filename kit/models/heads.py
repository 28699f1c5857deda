"""Heads turn a backbone's summary of an event into a direction. Any head fits any backbone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.errors import KitError, require_one_of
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


class Mixture(NamedTuple):
    """Von Mises-Fisher parts: bells on the sphere, each about 1 / sqrt(kappa) radians wide."""

    means: Tensor  # (events, parts, 3) unit vectors
    kappas: Tensor  # (events, parts)
    log_weights: Tensor  # (events, parts)
    background: Tensor  # (events,) the logit of the chance that the light is not the label's

    def log_density(self, direction: Tensor) -> Tensor:
        """Given that the light is the labelled particle's."""
        miss = (self.means - direction[:, None]).square().sum(-1) / 2  # 1 - cos, with no cancelling
        peak = (self.kappas / -torch.expm1(-2 * self.kappas) / (2 * math.pi)).log()
        return (self.log_weights + peak - self.kappas * miss).logsumexp(1)


class SkyMixture(Head):
    """The vector, a distribution over the sky around it, and the chance of background.

    The vector has numbers of its own, since the direction with the least mean error is not where a
    distribution peaks. The rest are, for each part, an offset, a sharpness and a weight.
    """

    parts = 3
    size = 3 + 5 * parts + 1
    sharpest = 1e5  # kappa; such a part is 0.2 degrees wide
    flattest = 0.5  # a flatter part could not be told from background
    start = 1.0, 2.5  # log kappa of the first part before any training, and its step to the next

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__(widths, activation)
        self.forget_distribution()

    def forget_distribution(self) -> None:
        """Its weights stay zero until a loss trains them."""
        nn.init.zeros_(self.out.weight[3:])
        nn.init.zeros_(self.out.bias[3:])

    def decode(self, output: Tensor) -> Tensor:
        return output[:, :3]

    def mixture(self, output: Tensor) -> Mixture:
        sizes = [3, 3 * self.parts, self.parts, self.parts, 1]
        vector, offsets, sharpness, logits, background = output.split(sizes, dim=1)
        start = self.start[0] + self.start[1] * torch.arange(self.parts, device=output.device)
        kappas = self.sharpest * (start + 2 * sharpness - math.log(self.sharpest)).sigmoid()
        kappas = kappas + self.flattest
        # An offset counts in its part's own widths, so that a sharp part starts on the answer.
        offsets = offsets.unflatten(1, (self.parts, 3)) * (1 + kappas.detach()[..., None]).rsqrt()
        means = F.normalize(F.normalize(vector, eps=0.2)[:, None] + offsets, dim=2)
        return Mixture(means, kappas, logits.log_softmax(1), background[:, 0])


HEADS = {"vector": Head, "sky-bins": SkyBins, "angle-bins": AngleBins, "sky-mixture": SkyMixture}


def make_head(kind: str, widths: Sequence[int], activation: str) -> Head:
    require_one_of("head", kind, HEADS)
    return HEADS[kind](widths, activation)


class Network(Model):
    """A backbone that sums up each event in one row of numbers, and a head."""

    head: Head

    def summarise(self, batch: PulseBatch) -> Tensor:
        """(events, width): what the head reads."""
        raise NotImplementedError

    def outputs(self, batch: PulseBatch) -> Tensor:
        """(events, head.size): the head's numbers, before they are decoded into a vector."""
        return self.head(self.summarise(batch))

    def forward(self, batch: PulseBatch) -> Tensor:
        return self.head.decode(self.outputs(batch))

    @property
    def has_sky(self) -> bool:
        """Has it learnt a distribution? A loss that reads only the vector leaves that untrained.

        A subclass with a `forward` of its own gives answers that the distribution knows nothing of.
        """
        if type(self).forward is not Network.forward:
            return False
        return isinstance(self.head, SkyMixture) and bool(self.head.out.weight[3:].any())

    def distribution(self, batch: PulseBatch) -> Tensor:
        """The vector; each part's mean, kappa and weight; and the chance of background."""
        if not isinstance(self.head, SkyMixture):
            raise KitError('Only the head "sky-mixture" gives a distribution.')
        output = self.outputs(batch)
        means, kappas, log_weights, background = self.head.mixture(output)
        parts = torch.cat([means, kappas[..., None], log_weights.exp()[..., None]], dim=2)
        return torch.cat(
            [self.head.decode(output), parts.flatten(1), background.sigmoid()[:, None]], 1
        )
