"""The winners' networks against plain forms of the same functions, with the same weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kit
from benchmarks.networks import DEVICE
from benchmarks.timing import seconds, sized_like_real
from kit.data.batches import PulseBatch, length_sorted_batches
from kit.data.events import Events
from kit.data.features import Inputs
from kit.models.layers import fourier
from kit.published.icemix import StemIceMix

Plain = Callable[[PulseBatch], Tensor]


def _edges(points: Tensor, mask: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each edge's pulse i and neighbour j, among the real pulses. Ties fall as `topk` has them."""
    dense, counts = _padded(points, mask), mask.sum(1)
    distance = torch.cdist(dense, dense, compute_mode="donot_use_mm_for_euclid_dist")
    distance.masked_fill_(~mask[:, None], torch.inf).diagonal(dim1=1, dim2=2).fill_(torch.inf)
    distance, nearest = distance.topk(min(k, mask.shape[1]), largest=False)
    j, real = (
        (nearest + (counts.cumsum(0) - counts)[:, None, None])[mask],
        distance[mask].isfinite(),
    )
    return real.nonzero()[:, 0], j[real]


def _padded(x: Tensor, mask: Tensor, value: float = 0) -> Tensor:
    return x.new_full((*mask.shape, x.shape[1]), value).index_put_((mask,), x)


def _event_values(x: Tensor, mask: Tensor, counts: Tensor, i: Tensor, j: Tensor) -> Tensor:
    owner = mask.nonzero()[:, 0][i]
    equal = x.new_zeros(len(mask), 4).index_add_(0, owner, (x[i, :4] == x[j, :4]).float())
    shares = equal / owner.bincount(minlength=len(mask)).clamp(min=1)[:, None]
    means = _padded(x, mask).sum(1) / mask.sum(1, keepdim=True)
    return torch.cat([means, shares, counts.log10()[:, None]], dim=1)


def _attention(block: Any) -> nn.MultiheadAttention:
    attention = nn.MultiheadAttention(block.project.in_features, block.heads, batch_first=True)
    attention.in_proj_weight, attention.in_proj_bias = block.qkv.weight, block.qkv.bias
    attention.out_proj = block.project
    return attention.eval()


def plain_tito(model: Any) -> Plain:
    """The whole MLP on every edge, a scattered maximum, and `nn.TransformerEncoderLayer`."""
    layers = []
    for block in model.blocks:
        layer = nn.TransformerEncoderLayer(block.up.in_features, block.heads, batch_first=True)
        layer.self_attn, layer.linear1, layer.linear2 = _attention(block), block.up, block.down
        layer.norm1, layer.norm2 = block.norm1, block.norm2
        layers.append(layer.eval())

    def forward(batch: PulseBatch) -> Tensor:
        mask = batch.mask
        x = batch.features[mask]
        points = x[:, :4] * x.new_tensor([500, 500, 500, 3_000])
        i, j = _edges(points[:, : len(model.graph)], mask, model.neighbours)
        x = x * x.new_tensor([1, 1, 1, 30_000 / 115, 1, 1])
        overall = _event_values(x, mask, batch.lengths, i, j)
        for conv, norm, layer in zip(model.convs, model.norms, layers, strict=True):
            own, other = x[i], x[j]
            hidden = F.leaky_relu(conv.first(torch.cat([own, other - own, other], dim=1)))
            messages = F.leaky_relu(conv.second(hidden))
            most = messages.new_zeros(len(x), messages.shape[1]).scatter_reduce_(
                0, i[:, None].expand_as(messages), messages, "amax", include_self=False
            )
            x = norm(most if layer is layers[0] else x + most)
            x = layer(_padded(x, mask), src_key_padding_mask=~mask)[mask]
        pooled = _padded(model.post(x) if model.post else x, mask, -torch.inf).amax(1)
        return model.head(torch.cat([pooled, overall], dim=1) if model.post else pooled)[:, :3]

    return forward


def plain_icemix(model: Any) -> Plain:
    """The whole MLP on every edge, a linear layer on every pair, and every token in every block."""
    attentions = [_attention(block) for block in model.blocks]

    def stem(batch: PulseBatch) -> Tensor:
        mask = batch.mask
        x = model.stem_features(batch)[mask]
        i, j = _edges(x[:, : len(model.graph)], mask, 8)
        overall = _event_values(x, mask, batch.counts, i, j)
        outputs = [x := torch.cat([x, overall[mask.nonzero()[:, 0]]], dim=1)]
        for depth, layer in enumerate(model.layers):
            if depth:
                i, j = _edges(x[:, :3], mask, 8)
            own = x[i]
            hidden = F.gelu(layer.norm1(layer.first(torch.cat([own, x[j] - own], dim=1))))
            messages = F.gelu(layer.norm2(layer.second(hidden)))
            outputs.append(x := x.new_zeros(len(x), messages.shape[1]).index_add_(0, i, messages))
        return _padded(model.post(torch.cat(outputs, dim=1)), mask)

    def forward(batch: PulseBatch) -> Tensor:
        x = torch.cat([model.embed(batch.features, batch.counts), stem(batch)], dim=-1)
        apart = batch.features[:, :, None, :4] - batch.features[:, None, :, :4]
        squared = apart[..., :3].square().sum(-1) - (18 * apart[..., 3]) ** 2
        interval = (squared.sign() * squared.abs().sqrt()).clamp(-4, 4)
        pair = model.pair(fourier(1024 * interval, model.pair.in_features))
        mask = torch.where(batch.mask, 0, -torch.inf)[:, None, None]
        for depth, block in enumerate(model.pulse_blocks):
            q, k, v = block.split_heads(x)
            q, relative = q * q.shape[-1] ** -0.5, depth < model.relative_blocks
            logits = q @ k.mT + mask
            if relative:
                logits = logits + torch.einsum("bhic,bijc->bhij", q, pair)
            weights = logits.softmax(-1)
            attended = weights @ v
            if relative:
                attended = attended + torch.einsum("bhij,bijc->bhic", weights, pair)
            x = block.finish(x, attended)
        x, padding = (
            torch.cat([model.token.expand(len(x), 1, -1), x], 1),
            F.pad(~batch.mask, (1, 0)),
        )
        for block, attention in zip(model.blocks, attentions, strict=True):
            normed = block.norm1(x)
            x = x + block.scale1 * attention(normed, normed, normed, padding, False)[0]
            x = x + block.scale2 * block.down(block.up(block.norm2(x)))
        return model.head(x[:, 0])

    return forward


_STEM = partial(StemIceMix, Inputs(192, 768, "uniform", "published"))
NETWORKS: dict[str, tuple[Callable[[], kit.Model], Callable[[Any], Plain], int]] = {
    # How to build it and its plain form, and how many events a CPU is timed on.
    "tito": (partial(kit.build, "tito"), plain_tito, 100),
    "tito-xyzt": (partial(kit.build, "tito", blocks=3, graph="xyzt"), plain_tito, 100),
    "tito-bare": (partial(kit.build, "tito", blocks=3, bare=True), plain_tito, 100),
    "icemix-v22": (_STEM, plain_icemix, 48),
    "icemix-v23": (partial(_STEM, 768, 64, 192, 4, 4, 12, "xyzt"), plain_icemix, 24),
}


def _run_plain(plain: Plain, inputs: Inputs, events: Events, tokens: int) -> None:
    with torch.no_grad():
        for rows in length_sorted_batches(np.minimum(events.counts, inputs.max_pulses), tokens):
            plain(kit.make_batch(events, inputs, rows, inputs.max_pulses, device=DEVICE))


def run(name: str) -> Iterator[dict[str, Any]]:
    """From `Events` to vectors. The plain form gets the kit's batching, and its best settings."""
    build, make_plain, count = NETWORKS[name]
    model, scale = build().to(DEVICE).eval(), 1 if DEVICE.type == "cpu" else 8
    plain, events = make_plain(model), sized_like_real(count * scale)
    ours = seconds(lambda: kit.predict(model, events, precision="float32"))
    theirs, before = {}, torch.backends.mha.get_fastpath_enabled()
    for fast_path in (True, False):  # torch's default for attention, which a CPU is quicker without
        torch.backends.mha.set_fastpath_enabled(fast_path)
        theirs[fast_path] = min(
            seconds(partial(_run_plain, plain, model.inputs, events, tokens * scale))
            for tokens in (256, 1_024)
        )
    torch.backends.mha.set_fastpath_enabled(before)
    rates = {"kit": len(events) / ours, "baseline": len(events) / min(theirs.values())}
    note = f"{theirs[True] / ours:.1f}x with torch's attention as it comes"
    yield {"work": f"{name} inference, float32", **rates, "unit": "events/s", "note": note}
