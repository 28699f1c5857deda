"""Each fast path against its plain form, and what every model must guarantee."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, shrunk, unzeroed
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import kit
from kit.environment import autocast, choose_devices
from kit.models.dynedge import EdgeConv
from kit.models.graph import edge_index
from kit.models.heads import HEADS
from kit.models.layers import Block, attention_mask, fourier, nearest_neighbours, pool
from kit.models.lstm import BothWays
from kit.rna import training as rna_recipes
from kit.rna.network import BaseBatch
from kit.training.losses import make_loss

FAMILIES = [
    "dynedge",
    "pointnet",
    "lstm",
    "lstm-attention",
    "iseecube",
    "iseecube-classifier",
    "icemix",
]
FAMILIES += ["dynedge-small", "iseecube-small", "tito", "sensor-transformer"]
PUBLISHED = kit.Inputs(features="published")
DEVICE = choose_devices()[0]
NETWORKS = ["dynedge", "pointnet", "lstm-attention", "iseecube", "icemix", "tito", "rna"]
NETWORKS += ["sensor-transformer"]


def small(recipe, **changes):
    model = kit.build(recipe, **shrunk(recipe) | changes).eval()
    return unzeroed(model) if recipe == "sensor-transformer" else model


def network(name):
    """One of `NETWORKS`, with as few layers as show all of its parts."""
    if name == "rna":
        return rna_recipes.build(width=8, heads=2, kernel=3).to(DEVICE)
    fewer = {
        "iseecube": {},
        "tito": {},
        "sensor-transformer": {},
        "icemix": {"pulse_blocks": 2, "blocks": 1},
    }
    fewer = fewer.get(name, {"layers": 2})
    if name in ("dynedge", "pointnet"):
        fewer["neighbours"] = 3
    return small(name, **fewer).to(DEVICE)


def random_batch(model, lengths, device=DEVICE):
    generator, lengths = torch.Generator().manual_seed(sum(lengths)), torch.tensor(lengths)
    shape, shortest = (len(lengths), int(lengths.max())), int(lengths.min())
    if not isinstance(model.inputs, kit.Inputs):
        letters = F.one_hot(torch.randint(4, shape, generator=generator), 4).float()
        features = F.pad(letters, (0, model.inputs.width))
        return BaseBatch(features.to(device), lengths.to(device), shortest=shortest)
    features = torch.rand(*shape, model.inputs.width, generator=generator)
    features[torch.arange(shape[1]) >= lengths[:, None]] = 0
    lengths = lengths.to(device)
    return kit.PulseBatch(features.to(device), lengths, lengths.clone(), shortest=shortest)


def assert_same_values_and_gradients(fast, plain, module):
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    weights = list(module.parameters())
    gradients = (torch.autograd.grad(y.sin().mean(), weights) for y in (fast, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("recipe", "size"), [("dynedge", 1_348_627), ("icemix", 7_566_339), ("tito", 6_395_862)]
)
def test_published_sizes(recipe, size):
    assert sum(p.numel() for p in kit.build(recipe).parameters()) == size


def test_neighbours_are_the_nearest_and_ties_go_to_the_earlier_pulse():
    points = torch.randint(0, 4, (3, 30, 3), generator=torch.Generator().manual_seed(0)).float()
    lengths = torch.tensor([30, 17, 3])
    found = nearest_neighbours(points.to(DEVICE), lengths.to(DEVICE), 8)
    for event, n in enumerate(lengths.tolist()):
        for i in range(n):
            distance = (points[event, :n] - points[event, i]).square().sum(1)
            order = [j for j in distance.argsort(stable=True).tolist() if j != i]
            assert (found[:, event, i] - 30 * event).tolist() == (order + [i] * 8)[:8]


def test_edge_conv_equals_torch_geometrics(events, odd_events):
    from torch_geometric.nn import EdgeConv as Reference

    ours = EdgeConv(6, 24, 16, "leaky_relu")
    theirs = Reference(
        nn.Sequential(nn.Linear(12, 24), nn.LeakyReLU(), nn.Linear(24, 16), nn.LeakyReLU()), "add"
    )
    theirs.nn[0].load_state_dict(ours.first.state_dict())
    theirs.nn[2].load_state_dict(ours.second.state_dict())
    ours, theirs = ours.to(DEVICE), theirs.to(DEVICE)
    for some in (events[:10], odd_events[1:6]):
        batch = kit.make_batch(some, PUBLISHED, device=DEVICE)
        graph = nearest_neighbours(batch.features[..., :3], batch.lengths, 8)
        real = (torch.arange(8, device=DEVICE)[:, None] < batch.lengths - 1)[..., None]
        fast = ours(batch.features, graph, real)[batch.mask]
        plain = theirs(batch.features[batch.mask], edge_index(batch, 8))
        torch.testing.assert_close(fast, plain)
        gradients = (
            torch.autograd.grad(y.square().mean(), w)[0]
            for y, w in [(fast, ours.first.weight), (plain, theirs.nn[0].weight)]
        )
        torch.testing.assert_close(*gradients)


def test_the_lstm_equals_torchs_packed_one(events):
    batch, ours = kit.make_batch(events[:10], PUBLISHED, device=DEVICE), BothWays(6, 8).to(DEVICE)
    theirs = nn.LSTM(6, 8, batch_first=True, bidirectional=True).to(DEVICE)
    backwards = {f"{name}_reverse": value for name, value in ours.backwards.state_dict().items()}
    theirs.load_state_dict(ours.forwards.state_dict() | backwards)
    x = batch.features.requires_grad_()
    packed = nn.utils.rnn.pack_padded_sequence(x, batch.lengths.cpu(), True, False)
    plain = nn.utils.rnn.pad_packed_sequence(theirs(packed)[0], True)[0][batch.mask]
    fast = ours(x, batch)[batch.mask]
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (fast, plain)))


def test_pooling_leaves_out_the_padding():
    batch = random_batch(network("dynedge"), [7, 1, 4])
    x = torch.randn(3, 7, 5, device=DEVICE)
    events = [x[0], x[1, :1], x[2, :4]]
    plain = torch.stack([torch.cat([e.amin(0), e.amax(0), e.mean(0)]) for e in events])
    torch.testing.assert_close(pool(x, batch, ["min", "max", "mean"]), plain)


def test_the_last_blocks_single_token_equals_plain_attention():
    block, x = Block(16, 2, 16).to(DEVICE), torch.randn(2, 11, 16, device=DEVICE)
    bias = torch.randn(2, 11, 11, device=DEVICE)
    real = torch.arange(11, device=DEVICE) < torch.tensor([[11], [4]], device=DEVICE)
    q, k, v = block.split_heads(x)
    logits = (q @ k.mT / 8**0.5 + bias).where(real[:, None, None], -torch.inf)
    plain = block.finish(x, logits.softmax(-1) @ v)[:, :1]
    fast = block(x, attention_mask(real, x.dtype, bias), first_only=True)
    assert_same_values_and_gradients(fast, plain, block)


def test_icemixs_pair_algebra_equals_a_linear_layer_on_every_pair():
    model = network("icemix")
    block, features = model.pulse_blocks[0], random_batch(model, [9, 9]).features
    features[..., :4] = features[..., :4].mul(4).round() / 16  # whose squares are exact
    x, apart = torch.randn(2, 9, 16, device=DEVICE), features[:, :, None] - features[:, None]
    squared = apart[..., :3].square().sum(-1) - (18 * apart[..., 3]) ** 2
    pair = model.pair(fourier(1024 * (squared.sign() * squared.abs().sqrt()).clamp(-4, 4), 8))
    q, k, v = block.split_heads(x)
    weights = ((q @ k.mT + torch.einsum("bhic,bijc->bhij", q, pair)) / 8**0.5).softmax(-1)
    plain = block.finish(x, weights @ v + torch.einsum("bhij,bijc->bhic", weights, pair))
    fast = model._relative(x, features, x.new_zeros(2, 1, 1, 9))
    assert_same_values_and_gradients(fast, plain, nn.ModuleList([block, model.pair]))


@pytest.mark.parametrize("layer", ["PointNetConv", "GATConv", "GCNConv", "GINConv", "GENConv"])
def test_a_graph_model_equals_its_layers_on_the_real_pulses_alone(layer):
    model = small("pointnet", layer=layer, layers=2).to(DEVICE).train()  # GENConv has a batch norm
    batch = random_batch(model, [20, 1, 3, 12])
    fast, pulses = model.summarise(batch), batch.features[batch.mask]
    outputs = [model.embed(pulses)]
    for conv in model.layers:
        conv.add_self_loops = model.make_layer(16).__dict__.get("add_self_loops")
        pos = [pulses[:, :3]] if layer == "PointNetConv" else []
        outputs.append(F.leaky_relu(conv(outputs[-1], *pos, edge_index(batch, 8))))
    events = model.post(torch.cat(outputs, dim=1)).split(batch.lengths.tolist())
    plain = torch.stack([torch.cat([e.amin(0), e.amax(0), e.mean(0)]) for e in events])
    assert_same_values_and_gradients(fast, plain, model.layers)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_compiled_network_gives_the_same(name):
    model = network(name).train()
    batch = random_batch(model, [12, 2, 7])
    whole = "lstm" not in name  # torch.compile leaves every nn.LSTM out of its graph
    compiled = torch.compile(model, fullgraph=whole, backend="aot_eager")
    assert_same_values_and_gradients(compiled(batch), model(batch), model)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_exported_network_answers_another_batch(name):
    model = network(name)
    example, other = random_batch(model, [13, 13, 13]), random_batch(model, [18, 1, 5, 9])
    sizes = {0: Dim.AUTO, 1: Dim.AUTO}
    if "lstm" in name:  # torch fixes the number of an LSTM's steps
        other, sizes = random_batch(model, [13, 1, 5, 9]), {0: Dim.AUTO}
    shapes = [sizes, {0: Dim.AUTO}] if name == "rna" else [sizes, {0: Dim.AUTO}, {0: Dim.AUTO}]
    shapes += [] if name == "rna" else [{}]  # the meta columns, of which there are none
    program = torch.export.export(model, (example,), dynamic_shapes=(shapes,), strict=False)
    if torch.__version__ < "2.7":
        pytest.skip("this torch exports a program that takes a dataclass, but cannot run it")
    torch.testing.assert_close(program.module()(other), model(other))


@pytest.mark.parametrize("name", NETWORKS)
def test_second_derivatives_match_a_difference_of_gradients(name):
    model = network(name).train()
    batch, weight = random_batch(model, [6, 2]), next(p for p in model.parameters() if p.ndim == 2)

    def gradient():
        return torch.autograd.grad(model(batch).square().sum(), weight, create_graph=True)[0]

    # torch's fused attention and cuDNN's LSTM have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        before = gradient()
        step = 1e-4 * F.normalize(before.detach().flatten(), dim=0).view_as(weight)
        (predicted,) = torch.autograd.grad(before, weight, step)
        weight.data += step
        assert (gradient() - before - predicted).norm() < 0.05 * predicted.norm()


@pytest.mark.parametrize("recipe", [*kit.RECIPES, *(f"rna-{name}" for name in rna_recipes.RECIPES)])
def test_every_recipe_trains_on_the_meta_device(recipe):
    """Meta tensors have no values, so this refuses whatever would make the host wait for a GPU."""
    recipes = rna_recipes.RECIPES if recipe.startswith("rna-") else kit.RECIPES
    with torch.device("meta"):
        model = recipes[recipe.removeprefix("rna-")].build()
    model(random_batch(model, [3, 1], "meta")).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.fixture
def attention_inputs(monkeypatch):
    calls, attend = [], F.scaled_dot_product_attention

    def record(q, k, v, mask):
        calls.append((q, mask))
        return attend(q, k, v, mask)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    return calls


def test_all_blocks_share_one_mask_that_needs_no_copy(attention_inputs):
    model = network("iseecube")
    with autocast(DEVICE, torch.float16):
        model(random_batch(model, [9, 2]))
    assert len({mask.data_ptr() for _, mask in attention_inputs}) == 1
    assert all(mask.dtype == q.dtype and mask.stride(1) % 8 == 0 for q, mask in attention_inputs)


def test_the_bias_alone_can_be_trained(attention_inputs):
    model = network("iseecube").requires_grad_(False)
    model.bias.requires_grad_()
    model(random_batch(model, [9, 2])).sum().backward()
    assert model.bias.grad.any() and all(q.requires_grad for q, _ in attention_inputs)


def test_graph_layers_run_in_half_precision():
    model, found = network("pointnet"), []
    model.layers[0].register_forward_hook(lambda *call: found.append(call[-1].dtype))
    with autocast(DEVICE, torch.float16):
        model(random_batch(model, [9, 2]))
    assert found == [torch.float16]


def test_an_lstm_runs_under_autocast_on_a_cpu_without_half_precision():
    code = """if True:
        import torch, kit
        model, lengths = kit.build("lstm-small"), torch.tensor([4])
        batch = kit.PulseBatch(torch.ones(1, 4, model.inputs.width), lengths, lengths)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                vector = model(batch)
            vector.sum().backward()
    """
    older = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], env=older, cwd=ROOT, check=True, timeout=120)


@pytest.mark.parametrize("recipe", FAMILIES)
def test_an_answer_depends_on_its_event_alone(recipe, events):
    model, some = small(recipe), events[:40]
    options = {"draws": 2, "precision": "float32", "pulses": 64}
    together = kit.predict(model, some, **options)
    alone = kit.predict(model, some, tokens=1, **options)
    order = np.random.default_rng(0).permutation(40)[:25]
    np.testing.assert_allclose(alone, together, atol=2e-5)
    np.testing.assert_allclose(
        kit.predict(model, some[order], **options), together[order], atol=2e-5
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("recipe", FAMILIES)
def test_odd_events_give_finite_answers_and_every_parameter_a_gradient(
    recipe, precision, odd_events
):
    model = small(recipe, pulses=48, max_pulses=48)
    assert np.isfinite(kit.predict(model, odd_events, 2, precision)).all()
    for some in (odd_events, odd_events[1]):
        with autocast(DEVICE, getattr(torch, precision)):
            batch = kit.make_batch(some, model.inputs, device=DEVICE)
            loss = make_loss("vector-norm", model)(model.to(DEVICE).train(), batch)
        loss.sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("name", ["sky-bins", "angle-bins"])
def test_a_classifier_decodes_to_its_label_and_is_short_when_unsure(name):
    head = HEADS[name]([4], "relu")
    edges = kit.to_vectors([2 * np.pi, 0, np.pi], [np.pi, 0, np.pi / 2])
    truth = torch.tensor(
        np.vstack([kit.unit(np.random.default_rng(0).normal(size=(50, 3))), edges])
    ).float()
    logits = torch.zeros(len(truth), head.size, requires_grad=True)
    head.cross_entropy(logits, truth).sum().backward()
    assert kit.angular_error(head.decode(-100 * logits.grad), truth).max() < 0.31
    assert head.decode(logits).norm(dim=1).max() < 1e-5


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("recipe", ["dynedge", "pointnet", "lstm", "iseecube", "icemix", "tito"])
def test_any_head_fits_any_backbone(recipe, head, events):
    assert kit.predict(small(recipe, head=head), events[:3]).shape == (3, 3)


@pytest.mark.parametrize("layer", ["SAGEConv", "GATConv", "EdgeConv", "GINConv"])
def test_any_torch_geometric_layer_is_a_model(layer, events):
    assert np.isfinite(kit.predict(small("pointnet", layer=layer), events[:5])).all()


def test_only_layers_can_be_named():
    with pytest.raises(kit.KitError, match="not a message-passing layer"):
        kit.build("pointnet", layer="__loader__")


class LineFitLike(kit.Model):
    def forward(self, batch):
        return -batch.features[..., 6:9].mul(batch.features[..., 12:13]).sum(1)


def test_rotations_are_averaged_and_turned_back(events):
    class Constant(kit.Model):
        def forward(self, batch):
            return batch.features.new_ones(len(batch), 3)

    model, some = LineFitLike(kit.Inputs()), events[:50]
    turned, plain = kit.predict(model, some, rotations=True), kit.predict(model, some)
    assert np.median(kit.angular_error(turned, plain)) < 0.05
    # What does not turn with the detector cancels, apart from its vertical part.
    found = kit.predict(Constant(kit.Inputs()), some, rotations=True)
    np.testing.assert_allclose(found, [[0, 0, 1]] * 50, atol=1e-6)


def test_further_draws_run_only_for_events_over_the_cap(events):
    model = small("lstm")
    one, four = (kit.predict(model, events, draws, pulses=100) for draws in (1, 4))
    np.testing.assert_array_equal((one != four).any(axis=1), events.counts > 100)
    with pytest.raises(kit.KitError, match="at most 384"):
        kit.predict(model, events, pulses=385)


def test_running_out_of_memory_halves_the_batch(events):
    class Hungry(LineFitLike):
        def forward(self, batch):
            if len(batch) > 3:
                raise torch.OutOfMemoryError
            return super().forward(batch)

    found, expected = (kit.predict(cls(kit.Inputs()), events[:50]) for cls in (Hungry, LineFitLike))
    np.testing.assert_allclose(found, expected, atol=1e-4)
