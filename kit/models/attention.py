"""The transformer block that all the kit's transformers share."""

import torch
from torch import Tensor, nn

from kit.data.pulses import PulseBatch
from kit.errors import KitError, require_one_of
from kit.kernels.attention import Keys, attention
from kit.models.layers import Linear, Norm


def real_keys(batch: PulseBatch, in_front: int = 0) -> Keys:
    """An event's pulses and the tokens in front of them, but not its padding."""
    lengths = batch.lengths + in_front if batch.padded else None
    return Keys(in_front + batch.features.shape[1], lengths)


class Block(nn.Module):
    """Attention, then an MLP, each added to its input.

    `norm` places the LayerNorms: "pre" before each half, "post" after each sum, and "sub" before
    each half and again before its last linear.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        norm: str = "pre",
        qkv_bias: bool = True,
        layer_scale: bool = False,
    ) -> None:
        super().__init__()
        require_one_of("norm", norm, ("pre", "post", "sub"))
        if heads < 1 or width % heads:
            raise KitError(f"A width of {width} cannot be split into {heads} heads.")
        self.heads, self.post_norm = heads, norm == "post"
        self.norm1, self.norm2 = Norm(width, not self.post_norm), Norm(width, not self.post_norm)
        self.qkv, self.project = Linear(width, 3 * width, bias=qkv_bias), Linear(width, width)
        self.up, self.down = Linear(width, hidden, "gelu"), Linear(hidden, width)
        self.inner1 = Norm(width) if norm == "sub" else nn.Identity()
        self.inner2 = Norm(hidden) if norm == "sub" else nn.Identity()
        self.scale1 = nn.Parameter(torch.ones(width)) if layer_scale else None
        self.scale2 = nn.Parameter(torch.ones(width)) if layer_scale else None

    def forward(self, x: Tensor, keys: Keys, first_only: bool = False) -> Tensor:
        """With `first_only`, compute just the class token's row: all that the last block owes."""
        q, k, v = self.split_heads(x)
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
        return self.finish(x, attention(q, k, v, keys))

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each (events, heads, tokens, head size)."""
        qkv = self.qkv(x if self.post_norm else self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        return tuple(part.transpose(1, 2) for part in qkv.unbind(2))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = _add(x, self.project(self.inner1(attended.transpose(1, 2).flatten(2))), self.scale1)
        if self.post_norm:
            x = self.norm1(x)
            return self.norm2(x + self.down(self.up(x)))
        return _add(x, self.down(self.inner2(self.up(self.norm2(x)))), self.scale2)


def _add(x: Tensor, change: Tensor, scale: Tensor | None) -> Tensor:
    return x + (change if scale is None else scale * change)
