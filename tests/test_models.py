"""Each fast path against its plain form, and what every model must guarantee."""

import numpy as np
import pytest
import torch
from conftest import shrunk
from torch import nn

import kit
from kit.hardware import autocast, choose_devices, native_bfloat16
from kit.models import neighbours
from kit.models.dynedge import EdgeConv
from kit.models.graph import edge_index
from kit.models.heads import HEADS
from kit.models.lstm import BothWays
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
FAMILIES += ["dynedge-small", "iseecube-small"]
PUBLISHED = kit.Inputs(features="published")


def small(recipe, **changes):
    return kit.build(recipe, **shrunk(recipe) | changes).eval()


@pytest.mark.parametrize(("recipe", "size"), [("dynedge", 1_348_627), ("icemix", 7_566_339)])
def test_published_sizes(recipe, size):
    assert sum(p.numel() for p in kit.build(recipe).parameters()) == size


def test_neighbours_are_the_nearest_and_ties_go_to_the_earlier_pulse():
    points = torch.randint(0, 4, (3, 30, 3), generator=torch.Generator().manual_seed(0)).float()
    lengths = torch.tensor([30, 17, 3])
    found = neighbours.nearest_neighbours(points, lengths, 8)
    assert torch.equal(found, neighbours._in_torch(points, lengths, 8))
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
    for some in (events[:10], odd_events[1:6]):
        batch = kit.make_batch(some, PUBLISHED)
        graph = neighbours.nearest_neighbours(batch.features[..., :3], batch.lengths, 8)
        real = (torch.arange(8)[:, None] < batch.lengths - 1)[..., None]
        fast = ours(batch.features, graph, real)[batch.mask]
        plain = theirs(batch.features[batch.mask], edge_index(batch, 8))
        torch.testing.assert_close(fast, plain)
        gradients = (
            torch.autograd.grad(y.square().mean(), w)[0]
            for y, w in [(fast, ours.first.weight), (plain, theirs.nn[0].weight)]
        )
        torch.testing.assert_close(*gradients)


def test_the_lstm_equals_torchs_packed_one(events):
    batch, ours = kit.make_batch(events[:10], PUBLISHED), BothWays(6, 8)
    theirs = nn.LSTM(6, 8, batch_first=True, bidirectional=True)
    backwards = {f"{name}_reverse": value for name, value in ours.backwards.state_dict().items()}
    theirs.load_state_dict(ours.forwards.state_dict() | backwards)
    packed = nn.utils.rnn.pack_padded_sequence(batch.features, batch.lengths, True, False)
    expected, _ = nn.utils.rnn.pad_packed_sequence(theirs(packed)[0], True)
    torch.testing.assert_close(ours(batch.features, batch)[batch.mask], expected[batch.mask])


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
    device = choose_devices()[0]
    if device.type == "cpu" and precision != "float32":
        if precision == "float16" and "lstm" in recipe:
            pytest.skip("torch has no float16 LSTM on a CPU")
        if not native_bfloat16():
            pytest.skip("this CPU has no half precision")
    model = small(recipe, pulses=48, max_pulses=48)
    assert np.isfinite(kit.predict(model, odd_events, 2, precision)).all()
    for some in (odd_events, odd_events[1]):
        with autocast(device, getattr(torch, precision)):
            batch = kit.make_batch(some, model.inputs, device=device)
            loss = make_loss("vector-norm", model)(model.to(device).train(), batch)
        loss.backward()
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
@pytest.mark.parametrize("recipe", ["dynedge", "pointnet", "lstm", "iseecube", "icemix"])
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


def test_rotations_are_turned_back(events):
    model, some = LineFitLike(kit.Inputs()), events[:50]
    assert (
        np.median(
            kit.angular_error(kit.predict(model, some, rotations=True), kit.predict(model, some))
        )
        < 0.05
    )


def test_further_draws_run_only_for_events_over_the_cap(events):
    model = small("lstm")
    one, four = (kit.predict(model, events, draws, pulses=100) for draws in (1, 4))
    np.testing.assert_array_equal((one != four).any(axis=1), events.counts > 100)
    with pytest.raises(kit.KitError, match="at most 384"):
        kit.predict(model, events, pulses=385)


def test_predicting_leaves_the_callers_model_and_threads_alone(events):
    model, threads = small("lstm").train(), torch.get_num_threads()
    kit.predict(model, events[:5])
    assert model.training and torch.get_num_threads() == threads


def test_running_out_of_memory_halves_the_batch(events):
    class Hungry(LineFitLike):
        def forward(self, batch):
            if len(batch) > 3:
                raise torch.OutOfMemoryError
            return super().forward(batch)

    found, expected = (kit.predict(cls(kit.Inputs()), events[:50]) for cls in (Hungry, LineFitLike))
    np.testing.assert_allclose(found, expected, atol=1e-4)
