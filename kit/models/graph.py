"""Any torch-geometric layer as a model, on one fixed graph of nearest neighbours."""

import inspect
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.inputs import Inputs
from kit.data.pulses import PulseBatch
from kit.errors import KitError, require_positive
from kit.hardware import full_precision
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import Linear, mlp, pool
from kit.models.neighbours import nearest_neighbours


def edge_index(batch: PulseBatch, k: int) -> Tensor:
    """torch-geometric's (2, edges), from neighbour to pulse, over `batch.features[batch.mask]`."""
    k = min(k, batch.features.shape[1])
    node = batch.mask.flatten().cumsum(0) - 1
    source = node[nearest_neighbours(batch.features[..., :3], batch.lengths, k)[:, batch.mask]]
    target = torch.arange(source.shape[1], device=source.device).expand_as(source)
    return torch.stack([source, target])[:, source != target]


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
        pulses = batch.features[batch.mask]
        graph = {"edge_index": edge_index(batch, self.neighbours), "pos": pulses[:, :3]}
        with full_precision(pulses):  # not every layer's scatter accepts mixed types
            outputs = [self.embed(pulses)]
            for layer in self.layers:
                wanted = inspect.signature(layer.forward).parameters
                given = {name: value for name, value in graph.items() if name in wanted}
                outputs.append(F.leaky_relu(layer(outputs[-1], **given)))
        x = self.post(torch.cat(outputs, dim=-1))
        dense = x.new_zeros(*batch.mask.shape, x.shape[-1]).index_put((batch.mask,), x)
        return pool(dense, batch, ["min", "max", "mean"])
