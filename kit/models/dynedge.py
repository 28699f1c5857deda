"""DynEdge (GraphNeT): edge convolutions on a graph that is redrawn after every layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.errors import require_positive
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import ACTIVATIONS, Linear, mlp, nearest_neighbours, pool


class EdgeConv(nn.Module):
    """For each pulse i, the sum over its neighbours j of an MLP of [x_i, x_j - x_i]."""

    def __init__(self, width: int, hidden: int, out: int, activation: str) -> None:
        super().__init__()
        self.first = Linear(2 * width, hidden, activation)
        self.second = Linear(hidden, out, activation)

    def split_weight(self) -> tuple[Tensor, Tensor]:
        """A x_i + B (x_j - x_i) = (A - B) x_i + B x_j: two products per pulse, not one per edge."""
        a, b = self.first.weight.chunk(2, dim=1)
        return a - b, b

    def edges(self, x: Tensor, neighbours: Tensor) -> Tensor:
        """The first linear layer on every edge: (k, events, pulses, hidden)."""
        for_own, for_theirs = self.split_weight()
        own, theirs = F.linear(x, for_own, self.first.bias), F.linear(x, for_theirs)
        return F.embedding(neighbours, theirs.flatten(0, 1)).add_(own)

    def forward(self, x: Tensor, neighbours: Tensor, real: Tensor | None) -> Tensor:
        """`x` is (events, pulses, width). `real` is false where `neighbours` has a spare place."""
        messages = self.second(ACTIVATIONS[self.first.activation](self.edges(x, neighbours)))
        if real is not None:
            messages = messages * real[..., None]
        return messages.sum(0, dtype=messages.dtype)  # every pulse has k places, so no scatter


@register("dynedge")
class DynEdge(Network):
    """Each layer finds neighbours by the first three outputs of the layer before it."""

    inherited = ("activation",)

    def __init__(
        self,
        inputs: Inputs,
        layers: int = 4,
        neighbours: int = 8,
        width: int = 256,
        first_hidden: int = 128,
        hidden: int = 336,
        post_hidden: int = 336,
        activation: str = "leaky_relu",
        head: str = "vector",
        head_widths: Sequence[int] = (128,),
    ) -> None:
        super().__init__(inputs)
        require_positive(layers=layers, neighbours=neighbours)
        self.neighbours = neighbours
        features = 2 * inputs.width + 5
        self.layers = nn.ModuleList([EdgeConv(features, first_hidden, width, activation)])
        self.layers.extend(EdgeConv(width, hidden, width, activation) for _ in range(layers - 1))
        self.post = mlp([features + layers * width, post_hidden, width], activation)
        self.head = make_head(head, [3 * width, *head_widths], activation)

    def summarise(self, batch: PulseBatch) -> Tensor:
        x, k = batch.features, self.neighbours
        # (k, events, 1): an event of n pulses fills only n - 1 places.
        real = (torch.arange(k, device=x.device)[:, None] < batch.lengths - 1)[..., None]
        graph = nearest_neighbours(x[..., :3], batch.lengths, k)
        overall = event_values(x, batch.counts, batch, graph, real & batch.mask)
        outputs = [torch.cat([x, overall[:, None].expand(-1, x.shape[1], -1)], dim=-1)]
        full = batch.shortest > k
        for depth, layer in enumerate(self.layers):
            if depth:
                graph = nearest_neighbours(outputs[-1][..., :3], batch.lengths, k)
            outputs.append(layer(outputs[-1], graph, None if full else real))
        outputs[0] = outputs[0].to(outputs[1].dtype)  # or autocast would join them in float32
        return pool(self.post(torch.cat(outputs, dim=-1)), batch, ["min", "max", "mean"])


def event_values(
    x: Tensor, counts: Tensor, batch: PulseBatch, graph: Tensor, real: Tensor
) -> Tensor:
    """Feature means; the shares of edges whose ends agree in x, y, z and time; the pulse count."""
    place = x[..., :4].contiguous()
    ends = place.flatten(0, 1).index_select(0, graph.flatten()).view(*graph.shape, 4)
    equal = ((ends == place) & real[..., None]).sum(0, dtype=torch.float32).sum(1)
    shares = equal / real.sum((0, 2)).clamp(min=1)[:, None]
    means = pool(x, batch, ["mean"])
    return torch.cat([means, shares, counts.float().log10()[:, None]], dim=1)
