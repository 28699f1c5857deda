"""Each CPU kernel against the plain torch that a GPU runs: values and gradients."""

import numba
import numpy as np
import pytest
import torch
from torch import nn

import kit
from kit.hardware import autocast
from kit.kernels import numbers
from kit.kernels.attention import Keys, attention
from kit.kernels.linear import constant_weights, linear
from kit.kernels.messages import messages
from kit.kernels.norm import layer_norm
from kit.kernels.pooling import WAYS, reduce
from kit.kernels.recurrence import recur
from kit.models.neighbours import nearest_neighbours

LENGTHS = torch.tensor([37, 1, 70, 5, 70])
REAL = (torch.arange(70) < LENGTHS[:, None])[..., None]


@pytest.fixture(params=[(torch.float32, 2e-5), (torch.bfloat16, 0.1)], ids=["float32", "bfloat16"])
def agree(request, monkeypatch):
    dtype, tolerance = request.param
    if not numbers.suits(torch.ones(1, dtype=dtype)):
        pytest.skip(f"this CPU has no fast way in {dtype}")
    torch.manual_seed(0)

    def check(function, *shapes, parameters=()):
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

        def results(dtype):
            with autocast(torch.device("cpu"), dtype):
                y = function(*inputs).float()
                with torch.no_grad(), constant_weights():
                    again = function(*inputs).float()
            pull = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
            return y, again, *torch.autograd.grad(y, [*inputs, *parameters], pull)

        fast = results(dtype)
        monkeypatch.setattr(numbers, "ONEDNN", False)
        for found, expected in zip(fast, results(torch.float32), strict=True):
            assert (found - expected).norm() <= tolerance * expected.norm()

    return check


def half(x):
    """As a linear layer would hand it on."""
    return x.to(numbers.working_type(x))


@pytest.mark.parametrize("activation", ["none", "relu", "leaky_relu", "gelu"])
def test_linear(agree, activation):
    agree(lambda *tensors: linear(*tensors, activation), (3, 70, 19), (37, 19), (37,))


def test_layer_norm(agree):
    agree(lambda x, *weights: layer_norm(x + 5, *weights, True), (3, 7, 83), (83,), (83,))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("lengths", [LENGTHS, None])
def test_attention(agree, queries, lengths):
    def attend(q, k, v, bias):
        keys = Keys(70, lengths, bias - 200 * (lengths is None))
        return attention(half(q[:, :, :queries]), half(k), half(v), keys)

    agree(attend, *[(5, 2, 70, 8)] * 3, (2, 70, 70))


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_messages(agree, activation):
    graph = nearest_neighbours(torch.randn(5, 70, 3), LENGTHS, 8)
    real = (torch.arange(8)[:, None] < LENGTHS - 1)[..., None]

    def send(own, theirs, weight, bias):
        return messages(half(own), half(theirs), graph, real, weight, bias, activation) * REAL

    agree(send, (350, 21), (350, 21), (35, 21), (35,))


@pytest.mark.parametrize("backwards", [False, True])
def test_recurrence(agree, backwards):
    lstm = nn.LSTM(6, 131, batch_first=True)
    agree(
        lambda x: recur(lstm, x, LENGTHS, backwards) * REAL,
        (5, 70, 6),
        parameters=[*lstm.parameters()],
    )


def test_pooling(agree):
    agree(lambda x: torch.cat(reduce(x, LENGTHS, WAYS)), (5, 70, 19))


def test_exp_is_as_exact_as_float32_and_keeps_nan():
    exp = numba.njit(lambda values: [numbers.exp(x) for x in values])
    x = np.append(np.linspace(-20, 20, 1001), np.nan).astype(np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(float)), rtol=2e-6)


@pytest.mark.parametrize("recipe", ["dynedge-small", "lstm-small", "iseecube-small"])
def test_a_nan_is_never_hidden(recipe, events):
    model = kit.build(recipe)
    batch = kit.make_batch(events[:2], model.inputs)
    batch.features[0, 3, 7] = torch.nan
    assert model(batch).isnan().all(dim=1).tolist() == [True, False]
