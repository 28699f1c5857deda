"""IceMix (2nd place): a transformer whose first blocks see how pulse pairs lie in space-time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.errors import KitError, require_positive
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import Block, FourierEmbedding, PlainEmbedding, attention_mask, fourier

PAIRS_AT_ONCE = 1 << 20  # each holds a head's worth of numbers, so long events go a few at a time
# How far light flies in one unit of the time feature, in units of the position features.
LIGHT_SPEEDS = {"published": 18.0, "centred": 1.2, "fitted": 1.2}


@register("icemix")
class IceMix(Network):
    """`pulse_blocks` over the pulses alone, then `blocks` with a class token in front of them."""

    inherited = ("relative_blocks",)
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

    def summarise(self, batch: PulseBatch) -> Tensor:
        x = self.embed(batch.features, batch.counts)  # (events, pulses, width)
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
