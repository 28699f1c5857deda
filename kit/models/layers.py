"""The layers that several networks share."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.data.batches import PulseBatch
from kit.errors import KitError, require_one_of, require_positive

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu_,  # in place, so that backward keeps one tensor for a layer and not two
    "leaky_relu": F.leaky_relu_,
    "gelu": F.gelu,
}


def full_precision(x: Tensor) -> AbstractContextManager[object]:
    """A block that autocast leaves alone. The meta device has no autocast."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


class Linear(nn.Linear):
    """`nn.Linear` with its activation."""

    def __init__(self, width: int, out: int, activation: str = "none", bias: bool = True) -> None:
        require_positive(width=min(width, out))
        require_one_of("activation", activation, ACTIVATIONS)
        super().__init__(width, out, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        # On more than two axes the product is a view, and changing a view makes backward copy it.
        y = super().forward(x.reshape(-1, self.in_features))
        return ACTIVATIONS[self.activation](y).view(*x.shape[:-1], self.out_features)


def mlp(widths: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers from the first width to the last, each followed by the activation."""
    return nn.Sequential(*(Linear(width, out, activation) for width, out in pairwise(widths)))


def pool(x: Tensor, batch: PulseBatch, ways: Sequence[str]) -> Tensor:
    """(events, pulses, width) -> (events, ways x width): min, max or mean over real pulses."""

    def padded_with(value: float) -> Tensor:
        return x.where(batch.mask[..., None], value) if batch.padded else x

    reductions = {
        "min": lambda: padded_with(torch.inf).amin(1),
        "max": lambda: padded_with(-torch.inf).amax(1),
        "mean": lambda: padded_with(0).sum(1, dtype=torch.float32) / batch.lengths[:, None],
    }
    return torch.cat([reductions[way]().float() for way in ways], dim=1)


def nearest_neighbours(points: Tensor, lengths: Tensor, k: int) -> Tensor:
    """(events, pulses, axes) -> (k, events, pulses): rows of the flattened batch, nearest first.

    A pulse is not its own neighbour, and ties go to the earlier pulse. Padding points at itself,
    and so do the spare places of a pulse whose event has too few others.
    """
    events, pulses, _ = points.shape
    place = torch.arange(pulses, device=points.device)
    padding = place >= lengths[:, None]
    axes = points.detach().float().permute(2, 0, 1).contiguous()
    squares = ((axis[:, :, None] - axis[:, None]).square_() for axis in axes)
    distance = next(squares)  # (events, pulses, pulses)
    for square in squares:
        distance += square

    # A distance's bits sort as the distance does. With the pulse's place as its fraction, no two
    # keys are equal, so every device picks the same ones. k minima are quicker than one `topk`.
    places, far = 2**20, 2.0**32
    keys = distance.view(torch.int32).double()
    keys += (place.double() / places + far * padding)[:, None]
    found, nearest = place.expand(events, pulses), []
    for _ in range(k):
        least = keys.scatter_(2, found[..., None], far).amin(2)  # strike out the last one found
        found = (least.frac() * places).long()
        nearest.append(found.where(least < far, place))
    first_row = pulses * torch.arange(events, device=points.device)[:, None]
    return first_row + torch.where(padding, place, torch.stack(nearest))


def fourier(values: Tensor, size: int) -> Tensor:
    """(...) -> (..., size): sines, then cosines, at frequencies falling from 1 to 1 / 10,000."""
    half = size // 2
    frequencies = (torch.arange(half, device=values.device) * -(math.log(10_000) / half)).exp()
    phases = values.float()[..., None] * frequencies
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


class FourierEmbedding(nn.Module):
    """An MLP on the Fourier code of each pulse, as in both published transformers."""

    def __init__(self, size: int, hidden: int, width: int) -> None:
        super().__init__()
        if size % 4:
            raise KitError(f"The Fourier size must be a multiple of 4, not {size}.")
        self.size = size
        self.auxiliary = nn.Embedding(2, size // 2)
        self.first = Linear(6 * size, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.second = Linear(hidden, width)

    def forward(self, features: Tensor, counts: Tensor) -> Tensor:
        x, y, z, time, charge, auxiliary = features[..., :6].unbind(-1)
        scaled = torch.stack([x * 4096, y * 4096, z * 4096, charge * 1024, time * 4096], dim=-1)
        count = fourier(counts.float().log10(), self.size // 2)[:, None].expand(*x.shape, -1)
        codes = [fourier(scaled, self.size).flatten(-2), self.auxiliary(auxiliary.long()), count]
        return self.second(F.gelu(self.norm(self.first(torch.cat(codes, dim=-1)))))


class PlainEmbedding(nn.Module):
    """A small MLP on the features. It starts to learn much sooner than the Fourier code."""

    def __init__(self, features: int, hidden: int, width: int) -> None:
        super().__init__()
        self.first = Linear(features, hidden, "gelu")
        self.second = Linear(hidden, width)

    def forward(self, features: Tensor, counts: Tensor) -> Tensor:
        return self.second(self.first(features))


def attention_mask(real: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """What attention adds to its logits: any (heads, tokens, tokens) bias, and -inf on padding.

    `real` is (events, tokens). Attention would copy the mask in every block, unless it has the
    `dtype` of a linear layer's output and, on a GPU, its rows start at multiples of 8.
    """
    mask = torch.where(real, 0.0, -torch.inf).to(dtype)[:, None, None]
    if bias is None:
        return mask  # (events, 1, 1, tokens), too small for copies to matter
    tokens = real.shape[1]
    spare = (0, 8 - tokens % 8)
    return (F.pad(mask, spare) + F.pad(bias.to(dtype), spare))[..., :tokens]


def require_heads(width: int, heads: int) -> None:
    if heads < 1 or width % heads:
        raise KitError(f"A width of {width} cannot be split into {heads} heads.")


class Block(nn.Module):
    """A transformer block: attention, then an MLP, each added to its input.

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
        require_heads(width, heads)
        self.heads, self.post_norm = heads, norm == "post"
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = Linear(width, 3 * width, bias=qkv_bias), Linear(width, width)
        self.up, self.down = Linear(width, hidden, "gelu"), Linear(hidden, width)
        self.inner1 = nn.LayerNorm(width) if norm == "sub" else nn.Identity()
        self.inner2 = nn.LayerNorm(hidden) if norm == "sub" else nn.Identity()
        self.scale1 = nn.Parameter(torch.ones(width)) if layer_scale else None
        self.scale2 = nn.Parameter(torch.ones(width)) if layer_scale else None

    def forward(self, x: Tensor, mask: Tensor | None, first_only: bool = False) -> Tensor:
        """(events, tokens, width) in and out. With `first_only`, just the class token comes out."""
        q, k, v = self.split_heads(x)
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
            mask = None if mask is None else mask[:, :, :1]
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, mask))

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each (events, heads, tokens, head size)."""
        qkv = self.qkv(x if self.post_norm else self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        return tuple(part.transpose(1, 2) for part in qkv.unbind(2))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Everything after attention, whose output is (events, heads, tokens, head size)."""
        x = _add(x, self.project(self.inner1(attended.transpose(1, 2).flatten(2))), self.scale1)
        if self.post_norm:
            x = self.norm1(x)
            return self.norm2(x + self.down(self.up(x)))
        return _add(x, self.down(self.inner2(self.up(self.norm2(x)))), self.scale2)


def _add(x: Tensor, change: Tensor, scale: Tensor | None) -> Tensor:
    return x + (change if scale is None else scale * change)
