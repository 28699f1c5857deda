"""A bidirectional LSTM over the pulses in time order, after SolverWorld's 12th place."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.errors import require_positive
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import Linear, full_precision, pool


class BothWays(nn.Module):
    """`nn.LSTM(bidirectional=True)` would start backwards in the padding, and packing is slow."""

    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(width, out, batch_first=True)
        self.backwards = nn.LSTM(width, out, batch_first=True)

    def forward(self, x: Tensor, batch: PulseBatch) -> Tensor:
        """(events, pulses, width) -> (events, pulses, 2 x out), meaningless in the padding."""
        # Given float32 under autocast, cuDNN runs in float16; before 9.13 it would take bfloat16
        # step by step. Many CPUs have no LSTM in half precision at all.
        with nullcontext() if x.is_cuda else full_precision(x):
            x, reverse = x.float(), _reversed_rows(batch)
            forwards, _ = self.forwards(x)
            backwards, _ = self.backwards(F.embedding(reverse, x.flatten(0, 1)))
        return torch.cat([forwards, F.embedding(reverse, backwards.flatten(0, 1))], dim=-1)


def _reversed_rows(batch: PulseBatch) -> Tensor:
    """Rows of the flattened batch: each event's real pulses backwards, then its padding."""
    events, pulses, _ = batch.features.shape
    place = torch.arange(pulses, device=batch.lengths.device)
    order = torch.where(batch.mask, batch.lengths[:, None] - 1 - place, place)
    return order + pulses * torch.arange(events, device=place.device)[:, None]


@register("lstm")
class LSTM(Network):
    """All layers' states are pooled: by their mean and maximum, or with `attention` by weight."""

    rigid = ("width", "layers", "attention")
    batch_scale = 3  # each time step is a product over the batch's events alone

    def __init__(
        self,
        inputs: Inputs,
        layers: int = 3,
        width: int = 512,
        embedding: int = 0,  # the width of a layer before the first LSTM, or 0 for none
        attention: bool = False,
        head: str = "vector",
        head_widths: Sequence[int] = (256, 64, 64),
    ) -> None:
        super().__init__(inputs)
        require_positive(layers=layers)
        self.embed = Linear(inputs.width, embedding, "gelu") if embedding else nn.Identity()
        self.layers = nn.ModuleList([BothWays(embedding or inputs.width, width)])
        self.layers.extend(BothWays(2 * width, width) for _ in range(layers - 1))
        outputs = 2 * width * layers
        self.attention = nn.Linear(outputs, 1, bias=False) if attention else None
        self.head = make_head(head, [outputs * (1 if attention else 2), *head_widths], "leaky_relu")

    def states(self, batch: PulseBatch) -> Tensor:
        """(events, pulses, 2 x width x layers): every layer's output, side by side."""
        outputs = [self.embed(batch.features)]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], batch))
        return torch.cat(outputs[1:], dim=-1)

    def attention_weights(self, states: Tensor, batch: PulseBatch) -> Tensor:
        """(events, pulses): each pulse's share of the summary."""
        assert self.attention is not None, "this LSTM was built without attention"
        return self.attention(states)[..., 0].float().where(batch.mask, -torch.inf).softmax(1)

    def summarise(self, batch: PulseBatch) -> Tensor:
        states = self.states(batch)
        if self.attention is None:
            return pool(states, batch, ["mean", "max"])
        return (self.attention_weights(states, batch)[:, None] @ states)[:, 0]
