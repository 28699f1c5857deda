"""IceMix (2nd place): a transformer whose first blocks see how pulse pairs lie in space-time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.data.ice import ICE
from kit.errors import KitError, require_one_of, require_positive
from kit.models.base import register
from kit.models.dynedge import EdgeConv, event_values
from kit.models.heads import Network, make_head
from kit.models.layers import (
    Block,
    FourierEmbedding,
    Linear,
    PlainEmbedding,
    attention_mask,
    fourier,
    nearest_neighbours,
)
from kit.published.tito import GRAPHS

PAIRS_AT_ONCE = 1 << 20  # each holds a head's worth of numbers, so long events go a few at a time


@register("icemix")
class IceMix(Network):
    """`pulse_blocks` over the pulses alone, then `blocks` with a class token in front of them."""

    inherited: tuple[str, ...] = ("relative_blocks",)
    rigid = ("width", "head_size", "fourier")

    def __init__(
        self,
        inputs: Inputs,
        width: int = 192,
        head_size: int = 32,
        fourier: int = 96,  # the code's size, or 0 for a plain MLP on the features
        pulse_blocks: int = 4,  # before the class token joins
        relative_blocks: int = 1,  # how many of those see the pair code
        blocks: int = 12,
        head: str = "vector",
        head_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(inputs)
        require_positive(blocks=blocks)
        if not 1 <= relative_blocks <= pulse_blocks:
            raise KitError(f"relative_blocks must be 1 to {pulse_blocks}, not {relative_blocks}.")
        self.relative_blocks = relative_blocks
        # How far light flies in one unit of the time feature, in units of the position features.
        self.light_speed = 18.0 if inputs.base == "published" else 1.2
        sizes = (width, width // head_size, 4 * width)
        self.embed = (
            FourierEmbedding(fourier, 6 * fourier, width)
            if fourier
            else PlainEmbedding(inputs.width, 2 * width, width)
        )
        self.pair = nn.Linear(head_size, head_size)
        self.pulse_blocks = nn.ModuleList(
            Block(*sizes, qkv_bias=False) for _ in range(pulse_blocks)
        )
        self.token = nn.Parameter(0.02 * torch.randn(1, width))
        self.blocks = nn.ModuleList(Block(*sizes, layer_scale=True) for _ in range(blocks))
        self.head = make_head(head, [width, *head_widths], "gelu")

    def pulse_tokens(self, batch: PulseBatch) -> Tensor:
        return self.embed(batch.features, batch.counts)

    def summarise(self, batch: PulseBatch) -> Tensor:
        x = self.pulse_tokens(batch)  # (events, pulses, width)
        mask = attention_mask(batch.mask, x.dtype)
        x = x.float()
        if torch.compiler.is_compiling():  # a loop over parts would tie the graph to one shape
            x = self._relative(x, batch.features, mask)
        else:
            events = max(PAIRS_AT_ONCE // x.shape[1] ** 2, 1)
            parts = zip(*(t.split(events) for t in (x, batch.features, mask)), strict=True)
            x = torch.cat([self._relative(*part) for part in parts])
        for block in self.pulse_blocks[self.relative_blocks :]:
            x = block(x, mask if batch.padded else None)
        x, mask = torch.cat([self.token.expand(x.shape[0], 1, -1), x], dim=1), F.pad(mask, (1, 0))
        for block in self.blocks:
            x = block(x, mask if batch.padded else None, first_only=block is self.blocks[-1])
        return x[:, 0]

    def _relative(self, x: Tensor, features: Tensor, mask: Tensor) -> Tensor:
        """The blocks that add the pair code to their logits and to their output.

        The code passes through a linear layer, W c + b. Applying W to the query and to the weighted
        sum instead costs a product per pulse, not per pair; in the logits b cancels in the softmax.
        """
        dx, dy, dz, dt = (axis[:, :, None] - axis[:, None] for axis in features[..., :4].unbind(-1))
        squared = dx**2 + dy**2 + dz**2 - (self.light_speed * dt) ** 2
        interval = (squared.sign() * squared.abs().sqrt()).clamp(-4, 4)
        code = fourier(1024 * interval, self.pair.in_features)  # (events, pulses, pulses, size)
        for block in self.pulse_blocks[: self.relative_blocks]:
            assert isinstance(block, Block)
            q, k, v = block.split_heads(x)
            q, code = q * q.shape[-1] ** -0.5, code.to(q.dtype)
            logits = q @ k.mT + ((q @ self.pair.weight).transpose(1, 2) @ code.mT).transpose(1, 2)
            weights = (logits + mask).softmax(-1).to(v.dtype)
            x = block.finish(
                x, weights @ v + self.pair(weights.transpose(1, 2) @ code).transpose(1, 2)
            )
        return x


class NormedEdgeConv(EdgeConv):
    """With a LayerNorm and GELU after each linear layer."""

    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__(width, hidden, out, "none")
        self.norm1, self.norm2 = nn.LayerNorm(hidden), nn.LayerNorm(out)

    def forward(self, x: Tensor, neighbours: Tensor, real: Tensor | None) -> Tensor:
        hidden = F.gelu(self.norm1(self.edges(x, neighbours)))
        messages = F.gelu(self.norm2(self.second(hidden)))
        return (messages if real is None else messages * real[..., None]).sum(0)


@register("icemix-stem")
class StemIceMix(IceMix):
    """Half of a pulse's token is its Fourier code, and half comes from an unpooled DynEdge."""

    inherited = ("relative_blocks", "graph")
    neighbours = 8
    ice: Tensor

    def __init__(
        self,
        inputs: Inputs,
        width: int = 384,
        head_size: int = 32,
        fourier: int = 128,
        pulse_blocks: int = 4,
        relative_blocks: int = 1,
        blocks: int = 8,
        graph: str = "xyz",  # the axes of the stem's first graph
        stem_width: int = 256,
        first_hidden: int = 128,
        hidden: int = 336,
        head: str = "vector",
        head_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(
            inputs, width, head_size, 0, pulse_blocks, relative_blocks, blocks, head, head_widths
        )
        require_one_of("graph", graph, GRAPHS)
        if inputs.features != "published":
            raise KitError('IceMix with a stem reads only features="published".')
        self.graph, features = graph, 9 + 14  # of the pulse, and of its event
        self.embed = FourierEmbedding(fourier, 6 * fourier, width // 2)
        self.layers = nn.ModuleList([NormedEdgeConv(features, first_hidden, stem_width)])
        self.layers.extend(NormedEdgeConv(stem_width, hidden, stem_width) for _ in range(3))
        self.post = nn.Sequential(
            Linear(features + 4 * stem_width, hidden), nn.LayerNorm(hidden), nn.GELU(),
            Linear(hidden, width // 2), nn.LayerNorm(width // 2), nn.GELU(),
        )  # fmt: skip
        self.register_buffer("ice", torch.tensor(ICE).T.contiguous(), persistent=False)

    def pulse_tokens(self, batch: PulseBatch) -> Tensor:
        x, k = self.stem_features(batch), self.neighbours
        real = (torch.arange(k, device=x.device)[:, None] < batch.lengths - 1)[..., None]
        graph = nearest_neighbours(x[..., : len(self.graph)], batch.lengths, k)
        overall = event_values(x, batch.counts, batch, graph, real & batch.mask)
        outputs = [torch.cat([x, overall[:, None].expand(-1, x.shape[1], -1)], dim=-1)]
        for depth, layer in enumerate(self.layers):
            if depth:
                graph = nearest_neighbours(outputs[-1][..., :3], batch.lengths, k)
            outputs.append(layer(outputs[-1], graph, None if batch.shortest > k else real))
        code = self.embed(batch.features, batch.counts)
        return torch.cat([code, self.post(torch.cat(outputs, dim=-1)).to(code.dtype)], dim=-1)

    def stem_features(self, batch: PulseBatch) -> Tensor:
        """(events, pulses, 9). The weights learnt on two slips, which therefore have to stay."""
        assert batch.sensor is not None
        x, y, z, time, charge, auxiliary = batch.features.unbind(-1)
        # Meant for the high-efficiency sensors, but off by one.
        on_string = batch.sensor % 60
        efficient = (batch.sensor > 4_680) & ((on_string == 0) | (on_string >= 11))
        # Upside down: the true depth is 1,950 - z.
        depths, depth = self.ice[0], 1_950 + 500 * z
        below = torch.searchsorted(depths, depth).clamp(1, len(depths) - 1)
        share = ((depth - depths[below - 1]) / (depths[below] - depths[below - 1])).clamp(0, 1)
        scattering, absorption = self.ice[1:, below - 1].lerp(self.ice[1:, below], share)
        ice = (scattering - 32.4) / 27.175, (absorption - 111.8) / 89.325
        return torch.stack([x, y, z, time, auxiliary, efficient.float(), charge, *ice], dim=-1)
