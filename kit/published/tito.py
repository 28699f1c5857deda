"""The 1st place (tito): edge convolutions on one graph, alternating with attention; and a stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import TIME, Inputs
from kit.errors import KitError, require_one_of, require_positive
from kit.models.base import Model, register
from kit.models.dynedge import EdgeConv, event_values
from kit.models.heads import Head, Network, make_head
from kit.models.layers import (
    Block,
    Linear,
    attention_mask,
    full_precision,
    mlp,
    nearest_neighbours,
    pool,
)
from kit.training.losses import angle, von_mises_fisher

GRAPHS = ("xyz", "xyzt")
TIME_UNIT = 115  # ns; of the time that this network reads


class TwoVectors(Head):
    """The first is the answer. The second is a von Mises-Fisher vector, whose length is kappa."""

    size = 6

    def decode(self, output: Tensor) -> Tensor:
        return output[:, :3]


class MaxEdgeConv(EdgeConv):
    """For each pulse i, the maximum over its neighbours j of an MLP of [x_i, x_j - x_i, x_j]."""

    def __init__(self, width: int, out: int) -> None:
        super().__init__(width, out, out, "none")
        self.first = Linear(3 * width, out)

    def split_weight(self) -> tuple[Tensor, Tensor]:
        a, b, c = self.first.weight.chunk(3, dim=1)
        return a - b, b + c

    def forward(self, x: Tensor, neighbours: Tensor, real: Tensor | None) -> Tensor:
        """A spare place repeats a neighbour. `real` is false for an event that has none."""
        messages = self.second(F.leaky_relu_(self.edges(x, neighbours)))
        x = F.leaky_relu(messages.amax(0))  # it keeps the order, so it can follow the maximum
        return x if real is None else x * real


class FirstEdgeConv(MaxEdgeConv):
    """Times run into the hundreds, and half precision would lose their differences."""

    def edges(self, x: Tensor, neighbours: Tensor) -> Tensor:
        with full_precision(x):
            return super().edges(x, neighbours)


@register("tito")
class Tito(Network):
    """The `bare` form has neither the per-pulse layers after its blocks nor the event values."""

    inherited = ("graph",)
    max_cap = 6_001

    def __init__(
        self,
        inputs: Inputs,
        blocks: int = 4,
        graph: str = "xyz",
        bare: bool = False,
        neighbours: int = 6,
        width: int = 256,
        heads: int = 8,
        hidden: int = 2048,
        post_hidden: int = 336,
        head: str = "two-vectors",
        head_widths: Sequence[int] = (256, 128),
    ) -> None:
        super().__init__(inputs)
        require_positive(blocks=blocks, neighbours=neighbours)
        require_one_of("graph", graph, GRAPHS)
        self.graph, self.neighbours = graph, neighbours
        self.nanoseconds = 30_000 if inputs.base == "published" else 2_000  # the time feature's 1
        self.convs = nn.ModuleList([FirstEdgeConv(inputs.width, width)])
        self.convs.extend(MaxEdgeConv(width, width) for _ in range(blocks - 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(blocks))
        self.blocks = nn.ModuleList(Block(width, heads, hidden, "post") for _ in range(blocks))
        for block in self.blocks:
            assert isinstance(block, Block)
            block.up.activation = "relu"
        self.post = None if bare else mlp([width, post_hidden, width], "leaky_relu")
        widths = [width if bare else width + inputs.width + 5, *head_widths]
        if head == "two-vectors":
            self.head, self.evidence_width = TwoVectors(widths, "leaky_relu"), 8 + widths[-1]
        else:
            self.head = make_head(head, widths, "leaky_relu")

    def summarise(self, batch: PulseBatch) -> Tensor:
        graph, real = self.find_neighbours(batch)
        features = batch.features.clone()
        features[..., TIME] *= self.nanoseconds / TIME_UNIT
        filled = graph.where(real, graph[:1])  # a repeat does not change a maximum
        any_edges = None if batch.shortest > 1 else (batch.lengths > 1)[:, None, None]
        x, mask = features, None
        for depth, block in enumerate(self.blocks):
            messages = self.convs[depth](x, filled, any_edges)  # (events, pulses, width)
            if batch.padded and mask is None:
                mask = attention_mask(batch.mask, messages.dtype)
            x = block(self.norms[depth](x + messages if depth else messages), mask)
        if self.post is None:
            return pool(x, batch, ["max"])
        overall = event_values(features, batch.lengths, batch, graph, real)
        return torch.cat([pool(self.post(x), batch, ["max"]), overall], dim=1)

    def find_neighbours(self, batch: PulseBatch) -> tuple[Tensor, Tensor]:
        """Rows of the flattened batch, and which of them are edges; each (k + 1, events, pulses).

        The weights learnt on a search that takes the k + 1 nearest, the earlier pulse winning a
        tie, and then removes the pulse itself. A pulse with k + 1 earlier ones in its very place is
        not among its own nearest, and keeps them all.
        """
        k, (events, pulses, _) = self.neighbours, batch.features.shape
        # Metres and tenths of the time in ns. Rounding to whole cm and ns gives back the data's own
        # numbers, so that two sensors which are equally far away compare as they did in training.
        points = (batch.features[..., :3].double() * 50_000).round() / 100
        if self.graph == "xyzt":
            time = (batch.features[..., TIME, None].double() * self.nanoseconds).round() + 10_000
            points = torch.cat([points, time / 10], dim=-1)
        graph = nearest_neighbours(points, batch.lengths, k + 1)
        places = torch.arange(k + 1, device=graph.device)[:, None, None]
        own = torch.arange(events * pulses, device=graph.device).view(events, pulses)
        same_place = (F.embedding(graph[k], points.flatten(0, 1)) == points).all(-1)
        return graph, (graph != own) & ((places < k) | (same_place & (graph[k] < own)))

    def evidence(self, batch: PulseBatch) -> Tensor:
        """The answer, and then the `evidence_width` values that the stack reads of a member."""
        summary = self.summarise(batch)
        with full_precision(summary):
            hidden = self.head.hidden(summary)
            answer, kappa = self.head.out(hidden).chunk(2, dim=1)
            # Each direction is followed by the other's length, as the stack's weights expect.
            first = [F.normalize(answer), kappa.norm(dim=1, keepdim=True).log1p()]
            second = [F.normalize(kappa), answer.norm(dim=1, keepdim=True).log1p()]
            return torch.cat([answer, *first, *second, hidden], dim=1)

    def loss(self, batch: PulseBatch) -> Tensor:
        """The angle of the first vector plus von Mises-Fisher on the second, for each event."""
        if not isinstance(self.head, TwoVectors):
            raise KitError('The loss "own" needs the head "two-vectors"; name another loss.')
        assert batch.direction is not None
        answer, kappa = self.head(self.summarise(batch)).chunk(2, dim=1)
        truth = F.normalize(batch.direction)  # a teacher's vectors have other lengths
        return angle(answer, truth) + von_mises_fisher(kappa, truth)


@dataclass(frozen=True)
class StackInputs:
    members: int = 6
    width: int = 136  # of each member's evidence


@register("tito-stack")
class TitoStack(Model):
    """An MLP from the members' evidence, side by side, to a direction. See `Ensemble.stack`."""

    input_type = StackInputs

    def __init__(self, inputs: Any, widths: Sequence[int] = (512, 512, 512)) -> None:
        super().__init__(inputs)
        require_positive(members=inputs.members)
        self.head = TwoVectors([inputs.members * inputs.width, *widths], "leaky_relu")

    def forward(self, evidence: Tensor) -> Tensor:
        """(events, members, width) -> (events, 3)."""
        return self.head.decode(self.head(evidence.flatten(1)))
