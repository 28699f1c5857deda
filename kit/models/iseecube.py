"""ISeeCube (Chen Li, arXiv 2308.13285): a transformer with class and register tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.data.features import Inputs
from kit.errors import KitError, require_positive
from kit.models.base import register
from kit.models.heads import Network, make_head
from kit.models.layers import Block, FourierEmbedding, PlainEmbedding, attention_mask


def distance_buckets(tokens: int, device: torch.device) -> Tensor:
    """(queries, keys): one of 16 buckets that widen with distance, and 16 more for later keys."""
    place = torch.arange(tokens, device=device)
    ahead = place - place[:, None]
    distance = ahead.abs()
    far = 8 + ((distance.clamp(min=8) / 8).log() / math.log(32) * 8).long()
    return torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (ahead > 0)


@register("iseecube")
class ISeeCube(Network):
    """`depths` lists the encoders. With several, each is added to its input."""

    inherited = ("norm", "attend_to_padding")
    rigid = ("width", "heads", "fourier", "embedding_hidden")

    def __init__(
        self,
        inputs: Inputs,
        depths: Sequence[int] = (16,),
        width: int = 384,
        heads: int = 12,
        hidden: int = 1536,
        fourier: int = 196,  # the code's size, or 0 for a plain MLP on the features
        embedding_hidden: int = 2048,
        positions: int = 256,  # rows of the learned position table, or 0 for none
        registers: int = 3,
        relative_bias: bool = True,  # in the first encoder
        norm: str = "sub",
        attend_to_padding: bool = False,  # as the released checkpoint does, up to `positions`
        head: str = "vector",
        head_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(inputs)
        require_positive(depths=min(depths))
        if (positions or attend_to_padding) and inputs.max_pulses > positions:
            raise KitError(f"max_pulses is {inputs.max_pulses}, but positions only {positions}.")
        self.attend_to_padding = attend_to_padding
        self.embed = (
            FourierEmbedding(fourier, embedding_hidden, width)
            if fourier
            else PlainEmbedding(inputs.width, embedding_hidden, width)
        )
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width)) if positions else None
        self.tokens = nn.Parameter(0.02 * torch.randn(1 + registers, width))
        self.bias = nn.Parameter(torch.zeros(32, heads)) if relative_bias else None
        self.encoders = nn.ModuleList(
            nn.ModuleList(Block(width, heads, hidden, norm) for _ in range(depth))
            for depth in depths
        )
        self.norms = nn.ModuleList(
            nn.Identity() if norm == "post" else nn.LayerNorm(width) for _ in depths
        )
        self.head = make_head(head, [width, *head_widths], "gelu")

    def summarise(self, batch: PulseBatch) -> Tensor:
        x = self._embed(batch)  # (events, pulses, width)
        dtype = x.dtype
        if self.positions is not None:
            x = x + self.positions[: x.shape[1]]
        x = torch.cat([self.tokens.expand(x.shape[0], -1, -1), x], dim=1)

        masked = batch.padded and not self.attend_to_padding
        real = x.new_ones(1, x.shape[1], dtype=torch.bool)
        if masked:
            real = F.pad(batch.mask, (len(self.tokens), 0), value=True)
        mask = unbiased = attention_mask(real, dtype) if masked else None
        if self.bias is not None:
            bias = F.embedding(distance_buckets(x.shape[1], x.device), self.bias)
            mask = attention_mask(real, dtype, bias.permute(2, 0, 1).contiguous())
            # A GPU's attention crashes if only its mask needs a gradient (pytorch#148476), as when
            # the bias alone is trained. This makes the queries need one too.
            x = x + 0 * self.bias[0, 0]

        for number, (encoder, norm) in enumerate(zip(self.encoders, self.norms, strict=True), 1):
            y, blocks = x, list(encoder.children())
            last = blocks[-1] if number == len(self.encoders) else None
            for block in blocks:
                y = block(y, mask, first_only=block is last)
            x = norm(y) if len(self.encoders) == 1 else x[:, : y.shape[1]] + norm(y)
            mask = unbiased
        return x[:, 0]

    def _embed(self, batch: PulseBatch) -> Tensor:
        if self.positions is None or not self.attend_to_padding:
            return self.embed(batch.features, batch.counts)
        # An event's padding pulses are all alike, so one is embedded and then repeated.
        x = self.embed(F.pad(batch.features, (0, 0, 0, 1)), batch.counts)
        return x[:, torch.arange(len(self.positions), device=x.device).clamp(max=x.shape[1] - 1)]
