"""IceMix (2nd place): a transformer whose first blocks see how pulse pairs lie in space-time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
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
# How far light flies in one unit of the time feature, in units of the position features.
LIGHT_SPEEDS = {"published": 18.0, "centred": 1.2, "fitted": 1.2}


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
        squared = dx**2 + dy**2 + dz**2 - (LIGHT_SPEEDS[self.inputs.features] * dt) ** 2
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


# Depth, scattering length and absorption length in metres, as measured and published by the IceCube
# Collaboration (arXiv 1301.5361).
ICE = (
    (1398.4, 13.2, 45.1), (1408.4, 14.0, 48.6), (1418.4, 14.7, 53.2), (1428.4, 17.0, 57.6),
    (1438.4, 16.0, 57.6), (1448.4, 14.4, 52.2), (1458.4, 16.0, 60.1), (1468.4, 20.8, 74.6),
    (1478.4, 26.7, 96.6), (1488.4, 34.7, 110.5), (1498.4, 39.7, 135.6), (1508.5, 38.7, 134.7),
    (1518.6, 27.8, 98.2), (1528.7, 16.6, 64.7), (1538.8, 13.7, 48.5), (1548.7, 13.5, 44.3),
    (1558.7, 15.7, 54.4), (1568.5, 15.7, 56.7), (1578.5, 14.7, 52.1), (1588.5, 17.6, 60.7),
    (1598.5, 21.6, 72.7), (1608.5, 24.0, 78.9), (1618.5, 20.0, 68.7), (1628.5, 17.8, 66.6),
    (1638.5, 28.9, 100.0), (1648.4, 36.9, 128.6), (1658.4, 42.1, 148.2), (1668.4, 46.5, 165.7),
    (1678.5, 45.4, 156.0), (1688.5, 39.1, 138.5), (1698.5, 30.6, 113.9), (1708.5, 26.5, 90.2),
    (1718.5, 19.3, 73.5), (1728.5, 20.8, 75.9), (1738.5, 20.1, 67.8), (1748.5, 20.3, 68.6),
    (1758.5, 24.5, 83.8), (1768.5, 33.5, 119.5), (1778.5, 36.2, 121.6), (1788.5, 35.4, 108.3),
    (1798.5, 32.3, 113.4), (1808.5, 40.2, 139.1), (1818.4, 44.7, 148.1), (1828.4, 34.5, 122.8),
    (1838.4, 30.6, 113.8), (1848.4, 27.5, 89.9), (1858.4, 19.7, 71.7), (1868.5, 21.4, 70.6),
    (1878.5, 28.8, 95.9), (1888.5, 38.3, 116.5), (1898.5, 38.4, 143.6), (1908.5, 44.2, 169.4),
    (1918.5, 50.5, 178.0), (1928.5, 46.6, 156.5), (1938.5, 36.8, 135.3), (1948.5, 26.7, 103.9),
    (1958.5, 20.3, 75.2), (1968.5, 17.4, 66.2), (1978.5, 16.1, 53.7), (1988.4, 9.4, 33.6),
    (1998.4, 10.6, 36.2), (2008.4, 13.2, 44.0), (2018.5, 10.9, 40.4), (2028.5, 6.8, 24.9),
    (2038.5, 5.5, 20.1), (2048.5, 5.0, 17.9), (2058.5, 7.2, 28.4), (2068.5, 9.8, 34.4),
    (2078.5, 12.2, 41.6), (2088.5, 21.1, 84.4), (2098.5, 54.3, 173.1), (2108.5, 50.5, 180.8),
    (2118.4, 33.5, 116.7), (2128.4, 34.6, 120.4), (2138.4, 48.4, 164.4), (2148.4, 53.2, 172.8),
    (2158.3, 46.3, 149.2), (2168.3, 32.9, 108.4), (2178.3, 27.4, 91.1), (2188.2, 30.5, 98.9),
    (2198.2, 28.9, 94.0), (2208.2, 35.1, 113.1), (2218.2, 39.9, 134.8), (2228.2, 48.0, 154.1),
    (2238.3, 53.3, 157.6), (2248.3, 54.8, 180.5), (2258.3, 57.9, 179.7), (2268.2, 61.1, 185.2),
    (2278.2, 76.8, 227.2), (2288.1, 79.0, 220.8), (2298.0, 75.6, 223.9), (2308.0, 75.3, 256.6),
    (2318.0, 78.0, 264.4), (2328.0, 59.4, 193.7), (2338.0, 51.8, 159.1), (2348.0, 32.9, 118.7),
    (2357.9, 23.9, 86.2), (2367.8, 28.6, 104.0), (2377.8, 32.5, 119.7), (2387.8, 44.5, 140.6),
    (2397.9, 56.9, 203.5), (2408.0, 57.5, 201.8), (2418.0, 54.3, 178.2), (2428.1, 61.3, 206.0),
    (2438.1, 68.8, 205.2), (2448.2, 77.6, 232.1), (2458.2, 79.8, 259.4), (2468.3, 89.4, 276.1),
    (2478.4, 80.7, 244.3), (2488.4, 56.7, 185.2),
)  # fmt: skip
