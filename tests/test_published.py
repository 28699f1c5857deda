"""The winners' networks against their plain forms, and each team's set from folder to answers."""

import json
import shutil
import threading
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import make_events, shrunk, vectors_in
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import kit
from benchmarks.published import plain_icemix, plain_tito
from kit.data.ice import ICE
from kit.environment import GPU_TOKENS
from kit.inference.predict import Predictor
from kit.published.icemix import StemIceMix
from scripts import published_sets as sets

SHRINK = 16


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    root = tmp_path_factory.mktemp("input")
    for slug, write in sets.SETS.items():
        write(root / "datasets/someone" / slug / "models", SHRINK)
    return root


@pytest.fixture
def kaggle(attached, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KIT_INPUT", str(attached))


@pytest.fixture(scope="module")
def first(attached, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    kit.convert(attached / "datasets/someone/icecubedatas", out)
    return out


@pytest.fixture(scope="module")
def few(events):
    return events[(events.counts > 1) & (events.counts < 80)][:12]


def stem(**changes):
    sizes = {"width": 16, "head_size": 8, "fourier": 8, "blocks": 1, "stem_width": 8, "hidden": 8}
    return StemIceMix(kit.Inputs(features="published"), **sizes | changes).eval()


def untied(lengths, device="cpu"):
    """Coordinates on a grid whose squares are exact, and too fine for distances to tie."""
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor(lengths)
    shape = (len(lengths), int(lengths.max()))
    features = torch.randint(256, (*shape, 6), generator=generator) / 256
    features[..., 3], features[..., 5] = features[..., 3] / 16, features[..., 5].round()
    sensor = torch.randint(5160, shape, generator=generator)
    return kit.PulseBatch(features, lengths, lengths, int(lengths.min()), sensor=sensor).to(device)


def test_the_generated_files_have_the_published_keys_and_shapes(reference):
    for name, shapes in [
        ("tito-4l-xyz", sets.tito(4, False)),
        ("tito-3l-xyzt", sets.tito(3, False)),
        ("tito-3l-bare", sets.tito(3, True)),
        ("icemix-tiny", sets.icemix(192, 96, 32, 12, False)),
        ("icemix-v22", sets.icemix(*sets.SECOND_PLACE["V22FT6_1.pth"])),
    ]:
        assert shapes == json.loads((reference / f"parity/{name}.shapes.json").read_text())
    v23 = sets.icemix(*sets.SECOND_PLACE["V23FT5_6.pth"])
    assert sum(map(np.prod, v23.values())) == 116_547_703
    table = np.loadtxt(reference / "parity/ice_transparency.txt", skiprows=1)
    np.testing.assert_array_equal(ICE, table)


@pytest.mark.parametrize("graph", ["xyz", "xyzt"])
def test_each_network_equals_its_plain_form(graph):
    torch.manual_seed(0)
    batch, tito = untied([20, 1, 4, 7, 9]), shrunk("tito") | {"graph": graph}
    for model, plain in [
        (kit.build("tito", **tito).eval(), plain_tito),
        (kit.build("tito", bare=True, **tito).eval(), plain_tito),
        (stem(graph=graph, relative_blocks=2), plain_icemix),
    ]:
        with torch.no_grad():
            torch.testing.assert_close(model(batch), plain(model)(batch), atol=1e-4, rtol=1e-4)


def test_a_sensors_eighth_pulse_has_seven_neighbours(events):
    model = kit.build("tito", **shrunk("tito"))
    crowded = make_events([(5 + (i % 3 == 0) * i, 10_000 + i, 1, 0) for i in range(30)])
    for event in (crowded, events[(events.counts > 150) & (events.counts < 300)][:1]):
        graph, real = model.find_neighbours(kit.make_batch(event, model.inputs))
        xyz = event.geometry.xyz[event.sensor]
        for i in range(len(xyz)):
            nearest = np.square(xyz - xyz[i]).sum(1).argsort(kind="stable")[:7]
            assert graph[:, 0, i][real[:, 0, i]].tolist() == [j for j in nearest if j != i]
        assert event is not crowded or set(real.sum(0).flatten().tolist()) == {6, 7}


def test_the_first_place_reads_the_earliest_pulses_on_the_competitions_clock(few):
    model, pulses = (
        kit.build("tito", **shrunk("tito")),
        [(7 * i, 9_875 + i, 1, 0) for i in range(60)],
    )
    cropped = kit.predict(model, make_events(pulses, pulses[:40]), 4, "float32", pulses=40)
    np.testing.assert_allclose(cropped[0], cropped[1], atol=1e-6)
    some = make_events(pulses)
    late = replace(some, time=some.time + 50_000)
    np.testing.assert_array_equal(kit.predict(model, late), kit.predict(model, some))


def test_only_the_first_place_takes_more_than_4096_pulses():
    for recipe, most in [("dynedge-small", 4_096), ("tito", 6_001)]:
        kit.build(recipe, max_pulses=most, selection="earliest", **shrunk(recipe))
        with pytest.raises(kit.KitError, match=f"at most {most}"):
            kit.build(recipe, max_pulses=most + 1, selection="earliest")


class PeakBytes(TorchDispatchMode):
    """The most memory that operators' results hold at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.alive.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def test_a_full_batch_of_the_longest_events_fits_a_t4():
    """Fake tensors have sizes and no memory. Attention is the fused kind, as it is on a T4."""
    model, count = kit.build("tito", graph="xyzt").eval(), GPU_TOKENS // 6_001
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        lengths = torch.full((count,), 6_000)
        batch = kit.PulseBatch(torch.zeros(count, 6_001, 6), lengths, lengths)
        with torch.autocast("cpu", torch.float16), PeakBytes() as memory:
            model(batch)
    print(f"{count} events: {memory.peak / 1e9:.1f} GB")
    assert count * 6_001**2 * 8 < memory.peak < 5e9


def test_the_stem_never_waits_for_the_device_and_survives_half_precision(odd_events):
    with torch.device("meta"):
        model = stem()
    model(untied([3, 1], "meta")).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model, batch = stem(), kit.make_batch(odd_events, stem().inputs)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            assert model(batch).isfinite().all()


def test_the_stack_follows_its_description(attached, first, few):
    folder, columns = attached / "datasets/someone/icecubedatas/models", []
    members = kit.load_ensemble(first).members
    assert [m.model.graph for m in members] == ["xyz", "xyz", "xyz", "xyzt", "xyz", "xyzt"]
    for name, member in zip(sets.FIRST_PLACE, members, strict=True):
        state, model = torch.load(folder / name), member.model
        state = state.get("state_dict", state)
        hidden = model.head.hidden(model.summarise(kit.make_batch(few, model.inputs)))
        zero, one = (linear(state, f"_tasks.{n}._affine", hidden) for n in (0, 1))
        a, b = zero.norm(dim=1, keepdim=True), one.norm(dim=1, keepdim=True)
        columns += [zero / a, (1 + b).log(), one / b, (1 + a).log(), hidden]
    x, state = torch.cat(columns, dim=1), torch.load(folder / sets.STACK)
    for layer in (0, 3, 6):
        x = F.leaky_relu(linear(state, f"_mlp.{layer}", x))
    expected = F.normalize(linear(state, "_tasks.0._affine", x)).detach()
    np.testing.assert_allclose(kit.predict(first, few, precision="float32"), expected, atol=1e-4)


def linear(state, name, x):
    return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])


def test_with_a_failing_member_the_stack_gives_way_to_the_others_mean(first, few, capsys):
    ensemble = kit.load_ensemble(first)
    broken = ensemble.members[2].model
    others = [m.model for m in ensemble.members if m.model is not broken]
    mean = np.mean([kit.unit(kit.predict(m, few, precision="float32")) for m in others], axis=0)
    broken.summarise = lambda batch: 1 / 0
    np.testing.assert_allclose(kit.predict(ensemble, few, precision="float32"), mean, atol=1e-5)
    assert "The stack left 12 events" in capsys.readouterr().err


def test_at_a_deadline_the_stack_gives_way_to_the_members_that_ran(first, few):
    ensemble, released = kit.load_ensemble(first), threading.Event()
    expected = np.mean([kit.unit(kit.predict(m.model, few)) for m in ensemble.members[:5]], axis=0)
    ensemble.members[5].model.evidence = lambda batch: released.wait(60)
    predictor = Predictor(ensemble)
    found = predictor.answer(few, time.monotonic() + 6).vectors
    released.set()
    assert predictor.tallies[5].dropped == predictor.unstacked_rows == len(few)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_stack_is_checked_against_its_members_and_travels_with_them(first, few, tmp_path):
    moved = kit.save_ensemble(kit.load_ensemble(first), tmp_path / "moved")
    np.testing.assert_array_equal(kit.predict(moved, few), kit.predict(first, few))
    record = json.loads((moved / "ensemble.json").read_text())
    assert record["format"] == 1
    for damage in (
        {"members": record["members"][:5], "weights": record["weights"][:5]},
        {"stack": record["members"][0]["file"]},
    ):
        (moved / "ensemble.json").write_text(json.dumps(record | damage))
        with pytest.raises(kit.KitError, match="is not a stack over"):
            kit.load_ensemble(moved)


def test_the_second_place_is_its_weighted_sum_of_clipped_vectors(attached, few, tmp_path):
    ensemble = kit.convert(attached / "datasets/someone/ice-cube-final-models", tmp_path / "out")
    shares = {"V22": 0.23597202, "V23": 0.3342965, "d32": 0.08254897, "d64": 0.15350807}
    ensemble.members[0].model.head.out.bias.data[0] = 5_000
    expected = 0
    for member in ensemble.members:
        share = next((share for key, share in shares.items() if key in member.name), 0.19367443)
        expected += share * kit.predict(member.model, few, precision="float32").clip(-1000, 1000)
    found = kit.predict(ensemble, few, precision="float32")
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_what_is_not_a_whole_set_is_refused_with_the_cause(attached, tmp_path):
    folder = shutil.copytree(attached / "datasets/someone/icecubedatas/models", tmp_path / "set")
    for source, options, cause in [
        (folder, {"graph": "xyz"}, "leave out graph"),
        (folder / sets.STACK, {}, "Name the folder"),
        (attached, {}, "several teams"),
    ]:
        with pytest.raises(kit.KitError, match=cause):
            kit.convert(source, tmp_path / "out", **options)
    (folder / sets.STACK).unlink()
    with pytest.raises(kit.KitError, match="0 files named base5"):
        kit.convert(folder, tmp_path / "out")
    renamed = shutil.copy(next(attached.rglob("V22*")), tmp_path / "mine.pth")
    with pytest.raises(kit.KitError, match="--graph"):
        kit.convert(renamed, tmp_path / "out", relative_blocks=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "size"), [("someone/icecubedatas", 6), ("ice-cube-final-models", 5)]
)
def test_naming_an_attached_set_is_all_that_a_submission_takes(kaggle, name, size, tmp_path):
    data = kit.simulate(tmp_path / "data", 0, 100)
    weights = kit.gather_weights(data, checkpoints=[name])
    weights.members = [replace(m, pulses=min(m.pulses, 64), draws=1) for m in weights.members]
    report = kit.submit(data, weights, tmp_path / "s.csv")
    assert [tally.answered for tally in report.members] == [100] * size and not report.problems
    expected = kit.predict(weights, data.batch("test", 661))
    assert kit.angular_error(vectors_in(tmp_path / "s.csv"), expected).max() < 1e-3


def test_teams_with_no_unseen_batch_get_equal_shares(kaggle, real, few, capsys):
    both = kit.gather_weights(real, checkpoints=["ice-cube-final-models", "icecubedatas"])
    assert "no train batch that none of these models has seen" in capsys.readouterr().out
    options = {"precision": "float32"}
    stacked = kit.predict(
        replace(both, members=both.members[:6], weights=both.weights[:6]), few, **options
    )
    units = [kit.unit(kit.predict(member.model, few, **options)) for member in both.members[6:]]
    assert sum(both.weights[-1][:6]) == pytest.approx(0.5)
    expected = stacked / 2 + np.tensordot(both.weights[-1][6:], units, 1)
    np.testing.assert_allclose(kit.predict(both, few, **options), expected, atol=1e-5)


def test_teams_blend_on_batches_that_none_has_seen(kaggle, real, monkeypatch, capsys):
    for name in ("FIRST_650", "ALL_BUT_VALIDATION"):
        monkeypatch.setattr(f"kit.published.convert.{name}", (3, 4))
    monkeypatch.setattr("kit.published.gather.seconds_per_million", lambda *given: 1)
    monkeypatch.setattr("kit.published.gather.CALIBRATION_EVENTS", 6)
    names = ["V22FT6_1.pth", "base1-3l250p4n-batch1000-650x8-retryFromStart1-avg.pth"]
    assert kit.gather_weights(real, checkpoints=names).fitted_on.batches == (1,)
    assert "Held-out score" in capsys.readouterr().out


def test_a_converted_member_is_fine_tuned_on_both_of_its_heads(first, data, tmp_path):
    parent, few = kit.load_ensemble(first).members[0], {"step_events": 4, "validation_events": 4}
    run = kit.train(
        "finetune", data, out=tmp_path / "m", init=parent.path, steps=2, weight_decay=0, **few
    )
    assert (run.model.head.out.weight != parent.model.head.out.weight).any(dim=1).all()
    assert run.model.card["own_scale"]
