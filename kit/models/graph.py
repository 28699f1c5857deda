"""Any torch-geometric layer as a model, on one fixed graph of nearest neighbours."""

import inspect
from collections.abc import Sequence
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.errors import KitError, require_positive
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import Linear, mlp, nearest_neighbours, pool

# These add self-loops through a boolean mask, which waits for a GPU. They are given theirs instead.
LOOP_ADDERS = ("PointNetConv", "GATConv", "GATv2Conv")
NODE_NORMS = (nn.BatchNorm1d, nn.InstanceNorm1d)


def edge_index(batch: PulseBatch, k: int) -> Tensor:
    """torch-geometric's (2, edges), from neighbour to pulse, over `batch.features[batch.mask]`."""
    node = batch.mask.flatten().cumsum(0) - 1
    source = node[nearest_neighbours(batch.features[..., :3], batch.lengths, k)[:, batch.mask]]
    target = torch.arange(source.shape[1], device=source.device).expand_as(source)
    return torch.stack([source, target])[:, source != target]


def _padded_graph(batch: PulseBatch, k: int) -> tuple[Tensor, Tensor]:
    """Nodes and edges whose shapes follow from the batch's shape alone.

    Each event gets one more node of padding. An edge that the event is too small for becomes a loop
    on that node, so the real pulses have exactly the edges of `edge_index`.
    """
    nodes = F.pad(batch.features, (0, 0, 0, 1))  # (events, pulses + 1, features)
    source = nearest_neighbours(nodes[..., :3], batch.lengths, k)
    target = torch.arange(source[0].numel(), device=source.device).view_as(source[0])
    spare = (source == target) & F.pad(batch.mask, (0, 1))
    edges = [torch.where(spare, target[:, -1:], end).flatten() for end in (source, target)]
    return nodes.flatten(0, 1), torch.stack(edges)


@register("graph")
class GraphModel(Network):
    """`layer` names a class of `torch_geometric.nn`; for anything else, override `make_layer`."""

    def __init__(
        self,
        inputs: Inputs,
        layer: str = "PointNetConv",
        layers: int = 3,
        neighbours: int = 8,
        width: int = 64,
        head: str = "vector",
        head_widths: Sequence[int] = (128, 64),
    ) -> None:
        super().__init__(inputs)
        require_positive(layers=layers, neighbours=neighbours)
        self.layer, self.neighbours = layer, neighbours
        self.embed = Linear(inputs.width, width, "leaky_relu")
        self.layers = nn.ModuleList(self.make_layer(width) for _ in range(layers))
        self.takes = [set(inspect.signature(conv.forward).parameters) for conv in self.layers]
        self.needs_loops = [_adds_self_loops(conv) for conv in self.layers]
        for conv in compress(self.layers, self.needs_loops):
            conv.add_self_loops = False  # type: ignore[assignment]
        self.normalises_nodes = any(map(_normalises_nodes, self.layers.modules()))
        self.post = mlp([(layers + 1) * width, width], "leaky_relu")
        self.head = make_head(head, [3 * width, *head_widths], "leaky_relu")

    def make_layer(self, width: int) -> nn.Module:
        """A layer from `width` to `width`, called with `x`, `edge_index` and, if it asks, `pos`."""
        from torch_geometric.nn import conv

        cls = getattr(conv, self.layer, None)
        if not (isinstance(cls, type) and issubclass(cls, conv.MessagePassing)):
            raise KitError(f"{self.layer!r} is not a message-passing layer of torch_geometric.nn.")
        mlp_inputs = {"PointNetConv": width + 3, "EdgeConv": 2 * width, "GINConv": width}
        if self.layer in mlp_inputs:
            return cls(mlp([mlp_inputs[self.layer], width, width], "leaky_relu"))
        return cls(width, width)

    def summarise(self, batch: PulseBatch) -> Tensor:
        real = F.pad(batch.mask, (0, 1))
        if self.normalises_nodes:  # padding would enter the statistics, so it has to be cut out
            x = self._convolve(batch.features[batch.mask], edge_index(batch, self.neighbours))
            x = x.new_zeros(*real.shape, x.shape[-1]).index_put((real,), x)
        else:
            x = self._convolve(*_padded_graph(batch, self.neighbours), real.view(-1, 1))
        return pool(x.view(*real.shape, -1)[:, :-1], batch, ["min", "max", "mean"])

    def _convolve(self, nodes: Tensor, edges: Tensor, real: Tensor | None = None) -> Tensor:
        """(nodes, features) -> (nodes, width)."""
        loops = torch.arange(nodes.shape[0], device=nodes.device).expand(2, -1)
        looped = torch.cat([edges, loops], dim=1)
        outputs = [self.embed(nodes)]
        for conv, takes, needs_loops in zip(self.layers, self.takes, self.needs_loops, strict=True):
            # Padding is reset, so it cannot overflow. Zeros, once normalised, would be NaN.
            x = outputs[-1] if real is None else outputs[-1].where(real, 1)
            graph = {"edge_index": looped if needs_loops else edges, "pos": nodes[:, :3]}
            outputs.append(F.leaky_relu(conv(x, **{n: graph[n] for n in graph if n in takes})))
        return self.post(torch.cat(outputs, dim=-1))


def _adds_self_loops(conv: nn.Module) -> bool:
    return type(conv).__name__ in LOOP_ADDERS and getattr(conv, "add_self_loops", False)


def _normalises_nodes(module: nn.Module) -> bool:
    return isinstance(module, NODE_NORMS) or "torch_geometric.nn.norm" in type(module).__module__
