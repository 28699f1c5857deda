"""Losses on directions. Each takes (events, 3) predictions and unit labels, and gives (events,)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.data.batches import PulseBatch
from kit.errors import KitError, require_one_of
from kit.models.base import Model
from kit.models.heads import Classifier, Mixture, Network, SkyMixture
from kit.models.layers import full_precision

SECOND_WEIGHT = 0.05  # of the other loss, in "angle+other"
LIKELIHOOD_WEIGHT = 0.05  # which the head "sky-mixture" adds; more would cost mean error


def _length(vectors: Tensor) -> Tensor:
    """With a gradient of 0, not NaN, at the zero vector."""
    return torch.linalg.vector_norm(vectors, dim=-1)


def vector_norm(vectors: Tensor, truth: Tensor) -> Tensor:
    """The distance between the tips. An unsure model does best with a short vector."""
    return _length(vectors - truth)


def mse(vectors: Tensor, truth: Tensor) -> Tensor:
    return (vectors - truth).square().mean(-1)


def angle(vectors: Tensor, truth: Tensor) -> Tensor:
    """The metric itself, from half the angle's tangent: the slope of arccos is infinite at 1."""
    unit = vectors / _length(vectors).clamp(min=1e-6)[..., None]
    return 2 * torch.atan2(_length(unit - truth), _length(unit + truth))


def von_mises_fisher(vectors: Tensor, truth: Tensor) -> Tensor:
    """Minus the log density of a bell on the sphere, whose sharpness kappa is the vector's length.

    The density is kappa exp(kappa (cos - 1)) / (2 pi (1 - exp(-2 kappa))). Written so, and with
    1 - cos from a chord, no term overflows or cancels, at any kappa.
    """
    kappa = _length(vectors).clamp(min=1e-4)
    along = _length(vectors) - (vectors * truth).sum(-1)
    chord = kappa / 2 * (vectors / kappa[..., None] - truth).square().sum(-1)
    miss = torch.where(kappa > 1, chord, along)
    return miss + (-torch.expm1(-2 * kappa) / kappa).log() + math.log(2 * math.pi)


def negative_log_likelihood(mixture: Mixture, truth: Tensor, unrelated: Tensor | None) -> Tensor:
    """Of a label that follows the mixture or, if the light is background, falls anywhere.

    Labels alone tell the two apart. Where a simulation says which it was, only that term counts.
    """
    signal = F.logsigmoid(-mixture.background) + mixture.log_density(truth)
    background = F.logsigmoid(mixture.background) - math.log(4 * math.pi)
    if unrelated is None:
        return -torch.logaddexp(signal, background)
    return -torch.where(unrelated, background, signal)


VECTOR_LOSSES = {"vector-norm": vector_norm, "mse": mse, "von-mises-fisher": von_mises_fisher}
BASIC = [*VECTOR_LOSSES, "cross-entropy"]
LOSSES = [*BASIC, *(f"angle+{name}" for name in BASIC), "own"]


def make_loss(
    name: str | Callable, model: Model, true_labels: bool = True
) -> Callable[[Model, PulseBatch], Tensor]:
    """A function that runs a model on a batch, and gives each event's loss.

    A distribution learns only from `true_labels`: around a teacher's answers it would be too sure.
    """
    if callable(name):
        return name
    require_one_of("loss", name, LOSSES)
    if name == "own":
        if not hasattr(model, "loss"):
            raise KitError('The loss "own" needs a model with a method `loss(batch)`.')
        return lambda model, batch: model.loss(batch)  # type: ignore[operator]
    basic = name.removeprefix("angle+")
    classifies = isinstance(model, Network) and isinstance(model.head, Classifier)
    if basic == "cross-entropy" and not classifies:
        raise KitError('cross-entropy needs the head "sky-bins" or "angle-bins".')
    if basic == "von-mises-fisher" and classifies:
        raise KitError('von-mises-fisher needs the head "vector": its length is kappa.')

    def loss(model: Model, batch: PulseBatch) -> Tensor:
        assert batch.direction is not None
        head = getattr(model, "head", None)
        if isinstance(model, Network) and isinstance(head, Classifier | SkyMixture):
            outputs = model.outputs(batch)
            vectors = head.decode(outputs)
        else:
            vectors = model(batch).float()

        def against(truth: Tensor) -> Tensor:
            if name not in ("vector-norm", "mse"):  # only these can learn a teacher's lengths
                truth = F.normalize(truth, dim=-1)
            if isinstance(head, Classifier) and basic == "cross-entropy":
                value = head.cross_entropy(outputs, truth)
            else:
                value = VECTOR_LOSSES[basic](vectors, truth)
            return value if name == basic else angle(vectors, truth) + SECOND_WEIGHT * value

        with full_precision(vectors):
            values = against(batch.direction)
            if batch.unrelated is not None:
                # For a label unrelated to the light, its opposite was just as likely. Averaging
                # the two keeps the expected loss, and cancels the noise in its gradient.
                both = (values + against(-batch.direction)) / 2
                values = torch.where(batch.unrelated, both, values)
            if isinstance(head, SkyMixture) and true_labels:
                mixture = head.mixture(outputs)
                surprise = negative_log_likelihood(mixture, batch.direction, batch.unrelated)
                values = values + LIKELIHOOD_WEIGHT * surprise
            return values

    return loss
