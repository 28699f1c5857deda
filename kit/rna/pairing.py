"""A layer that looks for complementary stretches.

Attention can learn that A pairs with U, but only from a million sequences. With thousands it learns
them by heart instead. This layer starts out knowing the rule, and learns its strengths.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.hardware import full_precision

REACH = 4  # neighbours of a pair, on each side, that say whether it lies in a stem
ROUNDS = 5
# How well the row's letter pairs with the column's, in the order A, C, G, U.
STRENGTHS = [[-2, -2, -2, 1.0], [-2, -2, 2.0, -2], [-2, 2.0, -2, 0.4], [1.0, -2, 0.4, -2]]


class Pairing(nn.Module):
    """(sequences, bases, 4) one-hot -> (sequences, bases, 2): how free each is, and how sought."""

    def __init__(self) -> None:
        super().__init__()
        place = torch.arange(-REACH, REACH + 1)
        # Two views of five pairs: with this one in the middle of the stem, or at its end.
        views = torch.stack([place.abs() <= 2, place >= 0]).float()
        self.strengths = nn.Parameter(views[..., None, None] * torch.tensor(STRENGTHS))
        self.threshold, self.nearness = (nn.Parameter(torch.tensor(x)) for x in (1.5, 0.8))

    def forward(self, letters: Tensor, mask: Tensor | None) -> Tensor:
        with full_precision(letters):
            letters = letters if mask is None else letters * mask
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
