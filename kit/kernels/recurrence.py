"""An LSTM that reads each sequence's real steps, forwards or backwards."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.kernels.linear import linear, packed, product, weight_gradient
from kit.kernels.numbers import ONE, array, exp, f32, inline, loop, read, stored, suits

# Products come in multiples of these sizes, since oneDNN compiles one for each shape.
ROWS, SEQUENCES = 64, 4
NARROWEST = 128  # below this, a Python step for each time step costs more than it saves


def recur(lstm: nn.LSTM, x: Tensor, lengths: Tensor, backwards: bool) -> Tensor:
    """(sequences, steps, width) in and out, for one layer. The padding's outputs mean nothing."""
    sequences, steps, _ = x.shape
    place = torch.arange(steps, device=x.device)
    real = place < lengths[:, None]
    # Backwards, the real steps change places among themselves and the padding stays at the end.
    order = torch.where(real, lengths[:, None] - 1 - place, place) if backwards else place
    rows = order + steps * torch.arange(sequences, device=x.device)[:, None]
    if not suits(x) or lstm.hidden_size < NARROWEST:
        return _take(lstm(_take(x, rows))[0], rows) if backwards else lstm(x)[0]

    # Only real steps, in time order. With the longest sequences first, each step has a few less.
    longest_first = lengths.argsort(descending=True, stable=True)
    rows, sizes = rows[longest_first].T[real[longest_first].T], real.sum(0).tolist()
    weight, recurrent, *biases = lstm.all_weights[0]
    spare = -len(rows) % ROWS + SEQUENCES
    gates = linear(_take(x, F.pad(rows, (0, spare))), weight, biases[0] + biases[1])
    source = rows.new_zeros(real.numel()).index_put_((rows,), torch.arange(len(rows)))
    return _take(_Recurrence.apply(gates, recurrent, sizes), source.view(real.shape))


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.flatten(0, -2).index_select(0, rows.flatten()).view(*rows.shape, -1)


class _Recurrence(torch.autograd.Function):
    """`gates` holds the inputs' share of each gate, and is overwritten with the gates' values."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
        states = gates.new_empty(len(gates), weight.shape[1])
        states[sum(sizes) :] = 0
        cells = torch.empty_like(states, dtype=torch.float32)
        ctx.sizes, ctx.starts = sizes, np.cumsum([0, *sizes]).tolist()
        ready, arrays = packed(weight, states[: sizes[0]]), [*map(array, (gates, cells, states))]
        _step(*arrays, array(gates.new_zeros(sizes[0], len(weight))), 0, -1)
        for before, start, size in zip(ctx.starts, ctx.starts[1:], sizes[1:], strict=False):
            _step(*arrays, _product(states, before, size, ready), start, before)
        ctx.save_for_backward(gates, weight, cells, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        (gates, weight, cells, states), sizes, starts = ctx.saved_tensors, ctx.sizes, ctx.starts
        d_gates, d_cells = torch.empty_like(gates), torch.zeros(sizes[0], weight.shape[1])
        arrays = [*map(array, (d_states.contiguous(), gates, cells, d_cells, d_gates))]
        ready, from_next = packed(weight.T, gates[: sizes[0]]), array(states[:0])
        d_gates[starts[-1] :] = 0
        for step in reversed(range(len(sizes))):
            start, end = starts[step : step + 2]
            _step_back(*arrays, from_next, start, end, starts[step - 1] if step else -1)
            if step and start < end:
                from_next = _product(d_gates, start, end - start, ready)
        earlier = torch.full((len(gates),), len(gates) - 1)  # a spare row: the zero state
        back = np.repeat([0, *sizes[:-1]], sizes)[sizes[0] :]
        earlier[sizes[0] : starts[-1]] = torch.from_numpy(np.arange(sizes[0], starts[-1]) - back)
        return d_gates, weight_gradient(d_gates, states.index_select(0, earlier)), None


def _product(x: Tensor, start: int, size: int, weight: Tensor) -> np.ndarray:
    return array(product(x[start : start + size + -size % SEQUENCES], weight))[:size]


@inline
def _tanh(x: Any) -> Any:
    return f32(2) / (ONE + exp(f32(-2) * x)) - ONE


@loop
def _quarters(gates: np.ndarray) -> tuple[np.ndarray, ...]:
    parts = gates.reshape(4, -1)
    return parts[0], parts[1], parts[2], parts[3]


@loop
def _step(
    gates: np.ndarray,
    cells: np.ndarray,
    states: np.ndarray,
    recurrent: np.ndarray,
    start: int,
    before: int,
) -> None:
    width = cells.shape[1]
    values, nothing = np.empty(4 * width, np.float32), np.zeros(width, np.float32)
    take, keep, new, show = _quarters(values)
    doubled = np.ones(4 * width, np.float32)  # tanh(x) = 2 sigmoid(2 x) - 1
    doubled[2 * width : 3 * width] = 2
    for n in range(len(recurrent)):
        gate, cell, state = gates[start + n], cells[start + n], states[start + n]
        for i in range(4 * width):
            x = (read(gate[i]) + read(recurrent[n, i])) * doubled[i]
            values[i] = doubled[i] / (ONE + exp(-x)) - (doubled[i] - ONE)
        for i in range(4 * width):
            gate[i] = stored(values[i], gate.dtype)
        old = cells[before + n] if before >= 0 else nothing
        for i in range(width):
            cell[i] = keep[i] * old[i] + take[i] * new[i]
        for i in range(width):
            state[i] = stored(show[i] * _tanh(cell[i]), state.dtype)


@loop
def _step_back(
    d_states: np.ndarray,
    gates: np.ndarray,
    cells: np.ndarray,
    d_cells: np.ndarray,
    d_gates: np.ndarray,
    from_next: np.ndarray,
    start: int,
    end: int,
    before: int,
) -> None:
    width = cells.shape[1]
    values, pulls = np.empty(4 * width, np.float32), np.empty(4 * width, np.float32)
    take, keep, new, show = _quarters(values)
    d_take, d_keep, d_new, d_show = _quarters(pulls)
    d_state, nothing = np.empty(width, np.float32), np.zeros(width, np.float32)
    for n in range(end - start):
        row, d_cell, old = start + n, d_cells[n], cells[before + n] if before >= 0 else nothing
        for i in range(4 * width):
            values[i] = read(gates[row, i])
        for i in range(width):
            d_state[i] = read(d_states[row, i])
        for i in range(width if n < len(from_next) else 0):
            d_state[i] += read(from_next[n, i])
        for i in range(width):
            squashed = _tanh(cells[row, i])
            d_show[i] = d_state[i] * squashed * show[i] * (ONE - show[i])
            d_cell[i] += d_state[i] * show[i] * (ONE - squashed * squashed)
        for i in range(width):
            d_take[i] = d_cell[i] * new[i] * take[i] * (ONE - take[i])
        for i in range(width):
            d_new[i] = d_cell[i] * take[i] * (ONE - new[i] * new[i])
        for i in range(width):
            d_keep[i] = d_cell[i] * old[i] * keep[i] * (ONE - keep[i])
            d_cell[i] *= keep[i]
        out = d_gates[row]
        for i in range(4 * width):
            out[i] = stored(pulls[i], out.dtype)
