"""EdgeConv's messages: two layers on every edge, summed for each node."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kit.kernels.linear import (
    ACTIVATIONS,
    SLOPES,
    add_rows,
    linear,
    packed,
    product,
    weight_gradient,
)
from kit.kernels.numbers import ONE, ZERO, array, f32, loop, read, stored, suits

EDGES_AT_ONCE = 2_048  # so that they stay in the cache from one step to the next


def messages(
    own: Tensor,
    theirs: Tensor,
    neighbours: Tensor,
    real: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    activation: str,
) -> Tensor:
    """For each node i, the sum over its neighbours j of f(linear(f(own[i] + theirs[j]))).

    `neighbours` is (k, ...) of rows. A node with fewer than k points at itself, and is not `real`.
    """
    k, *shape = neighbours.shape
    if suits(own) and activation in SLOPES:
        graph = neighbours.view(k, -1).T.contiguous()
        keep = torch.is_grad_enabled()
        return _Messages.apply(own, theirs, graph, weight, bias, activation, keep).view(*shape, -1)
    edges = own + theirs.index_select(0, neighbours.flatten()).view(k, *own.shape)
    sent = linear(ACTIVATIONS[activation](edges), weight, bias, activation).view(k, *shape, -1)
    # Every node has k places, so a plain sum does what a scatter would.
    return (sent if real is None else sent * real[..., None]).sum(0, dtype=sent.dtype)


class _Messages(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        theirs: Tensor,
        graph: Tensor,
        weight: Tensor,
        bias: Tensor,
        activation: str,
        keep: bool,
    ) -> Tensor:
        (nodes, k), slope = graph.shape, f32(SLOPES[activation])
        out, ready, bias = (
            own.new_empty(nodes, len(weight)),
            packed(weight, own),
            bias.to(own.dtype),
        )
        ctx.pieces, ctx.slope, ctx.shape = [], slope, own.shape
        ctx.save_for_backward(graph, weight)
        arrays, total = (array(own), array(theirs), array(graph)), array(out)
        for first in range(0, nodes, step := max(EDGES_AT_ONCE // k, 1)):
            edges = own.new_empty(min(step, nodes - first) * k, own.shape[1])
            _gather(*arrays, first, slope, array(edges))
            sent = product(edges, ready, bias, activation)
            _add_up(array(sent), arrays[2], first, total)
            if keep:
                ctx.pieces.append((first, edges, sent))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        graph, weight = ctx.saved_tensors
        d_own, d_theirs = d_out.new_empty(ctx.shape), torch.zeros(ctx.shape)
        d_weight, d_bias = torch.zeros_like(weight), torch.zeros(len(weight))
        ready, outer, links = packed(weight.T, d_out), array(d_out.contiguous()), array(graph)
        for first, edges, sent in ctx.pieces:
            d_sent = torch.empty_like(sent)
            _spread(outer, array(sent), links, first, ctx.slope, array(d_sent))
            add_rows(array(d_sent), array(d_bias))
            d_weight += weight_gradient(d_sent, edges)
            d_edges = array(product(d_sent, ready))
            _scatter(d_edges, array(edges), links, first, ctx.slope, array(d_own), array(d_theirs))
        return d_own, d_theirs, None, d_weight, d_bias, None, None


@loop
def _gather(
    own: np.ndarray,
    theirs: np.ndarray,
    graph: np.ndarray,
    first: int,
    slope: float,
    out: np.ndarray,
) -> None:
    for edge in range(len(out)):
        node, place = divmod(edge, graph.shape[1])
        mine, other, row = own[first + node], theirs[graph[first + node, place]], out[edge]
        for i in range(len(row)):
            x = read(mine[i]) + read(other[i])
            row[i] = stored(x if x > ZERO else x * slope, row.dtype)


@loop
def _add_up(sent: np.ndarray, graph: np.ndarray, first: int, out: np.ndarray) -> None:
    k, total = graph.shape[1], np.empty(sent.shape[1], np.float32)
    for node in range(first, first + len(sent) // k):
        total[:], row = 0, out[node]
        for place in range(k):
            edge = sent[(node - first) * k + place]
            for i in range(len(total) if graph[node, place] != node else 0):
                total[i] += read(edge[i])
        for i in range(len(total)):
            row[i] = stored(total[i], row.dtype)


@loop
def _spread(
    d_out: np.ndarray,
    sent: np.ndarray,
    graph: np.ndarray,
    first: int,
    slope: float,
    out: np.ndarray,
) -> None:
    for edge in range(len(out)):
        node, place = divmod(edge, graph.shape[1])
        real = f32(graph[first + node, place] != first + node)
        pull, value, row = d_out[first + node], sent[edge], out[edge]
        for i in range(len(row)):
            row[i] = stored(
                read(pull[i]) * real * (ONE if read(value[i]) > ZERO else slope), row.dtype
            )


@loop
def _scatter(
    d_edges: np.ndarray,
    edges: np.ndarray,
    graph: np.ndarray,
    first: int,
    slope: float,
    d_own: np.ndarray,
    d_theirs: np.ndarray,
) -> None:
    k, total = graph.shape[1], np.empty(edges.shape[1], np.float32)
    for node in range(first, first + len(edges) // k):
        total[:], row = 0, d_own[node]
        for place in range(k):
            edge, other = (node - first) * k + place, d_theirs[graph[node, place]]
            for i in range(len(total)):
                pull = read(d_edges[edge, i]) * (ONE if read(edges[edge, i]) > ZERO else slope)
                total[i] += pull
                other[i] += pull
        for i in range(len(total)):
            row[i] = stored(total[i], row.dtype)
