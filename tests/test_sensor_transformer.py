"""The sensor's later pulses, the turned frame and the least-squares step."""

import numpy as np
import pytest
import torch
from conftest import make_events, shrunk, unzeroed

import kit
from kit.data.geometry import built_in_geometry
from kit.data.sensors import first_light, resplit
from kit.directions import turn
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates
from kit.models.sensor_transformer import facing_axes, fitted_track, least_squares_step

INPUTS = kit.Inputs(192, 192, "first-light", "sensor")


def small(**changes):
    return unzeroed(
        kit.build("sensor-transformer", **shrunk("sensor-transformer") | changes).eval()
    )


def test_a_token_holds_its_sensors_pulses_and_quartiles():
    late = [(5, 10_000, 1, 0), (6, 10_005, 2, 0), (5, 10_010, 4, 0), (5, 10_100, 3, 0)]
    row = kit.make_batch(make_events(late), INPUTS).features[0, 0]
    found = dict(zip(INPUTS.columns, row.tolist(), strict=True))
    charges = np.expm1([found[f"pulse_{n}_charge"] for n in (1, 2, 3, 4)])
    names = ["pulse_2_delay", "pulse_3_delay", "quartile_1", "quartile_2", "quartile_3"]
    np.testing.assert_allclose(charges, [1, 4, 3, 0], atol=1e-5)
    delays = 10 * np.expm1([2 * found[name] for name in names])
    np.testing.assert_allclose(delays, [10, 100, 10, 10, 100], rtol=1e-5)


def test_features_need_the_later_pulses(events):
    with pytest.raises(kit.KitError, match="needs all their pulses"):
        kit.make_batch(first_light(events), INPUTS)
    with pytest.raises(kit.KitError, match="first-light"):
        kit.Inputs(features="sensor")


def test_resplitting_keeps_each_sensors_charge_and_first_time(events):
    changed = resplit(events, np.random.default_rng(0))
    assert (changed.counts > events.counts).any() and (changed.counts < events.counts).any()
    before, after = (
        some.to_frame().groupby(["event_id", "sensor_id"]).agg({"time": "min", "charge": "sum"})
        for some in (events, changed)
    )
    np.testing.assert_allclose(after, before, rtol=1e-5)


def test_the_answer_turns_with_the_event(events):
    model, some = small(), events[events.counts > 100][:20]
    model.embed.first.weight.data[:, -4:] = 0  # the four inputs that tell how it was turned
    batch = kit.make_batch(some, INPUTS)
    turned = batch.to("cpu")
    for x in (i for i, name in enumerate(INPUTS.columns) if name.split("_")[-1] == "x"):
        turned.features[..., x : x + 3] = torch.tensor(
            turn(batch.features[..., x : x + 3].numpy(), 50)
        )
    with torch.no_grad():
        np.testing.assert_allclose(model(turned), turn(model(batch).numpy(), 50), atol=1e-3)


def test_steps_bring_a_tilted_track_back_onto_the_cherenkov_cone():
    way, xyz = kit.unit(np.array([0.8, 0.3, -0.5])), built_in_geometry().xyz - [20, 40, 0]
    ahead = xyz @ way
    aside = np.linalg.norm(xyz - ahead[:, None] * way, axis=1)
    time = 10_000 + (ahead + 0.917 * aside) / 0.2998
    event = make_events([(i, time[i], 2_000, 0) for i in np.flatnonzero(aside < 90)])
    batch = kit.make_batch(event, INPUTS)
    source = INPUTS.columns.index("track_source_x")
    batch.features[..., source : source + 3] = torch.tensor(-2 * turn(way, 3))
    track = fitted_track(batch.features, facing_axes(batch.features))
    advice = torch.zeros(*batch.mask.shape, 3)
    assert kit.angular_error(track.heading[0], way) > 0.04
    for _ in range(4):
        track = least_squares_step(track, advice, batch.features, batch.mask)
    assert kit.angular_error(track.heading[0], way) < 0.002 and track.variance < 0.01**2
    axes = torch.cat([track.across, track.heading], dim=1)[0]
    torch.testing.assert_close(axes @ axes.T, torch.eye(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"block": "post", "turn": False}, {"fit_steps": 0}])
def test_an_events_distribution_depends_on_it_alone(changes, events, odd_events):
    model = small(**changes)
    with torch.no_grad():
        for some in (events[:12], odd_events):
            together = model.distribution(kit.make_batch(some, model.inputs))
            alone = [
                model.distribution(kit.make_batch(one, model.inputs))
                for one in map(some.__getitem__, range(len(some)))
            ]
            assert together.isfinite().all()
            torch.testing.assert_close(torch.cat(alone), together, atol=2e-3, rtol=2e-3)


def test_hidden_features_do_not_reach_the_network(events):
    batch = kit.make_batch(events[:10], INPUTS)
    changed = batch.to("cpu")
    changed.features[..., INPUTS.columns.index("pulse_2_charge")] += 1
    blind, seeing = small(hide=["pulse_"]), small()
    assert torch.equal(blind(batch), blind(changed)) and not torch.equal(
        seeing(batch), seeing(changed)
    )


@pytest.mark.parametrize("block", ["modern", "post"])
@pytest.mark.parametrize("heads", [0, 5])
def test_heads_must_divide_the_width(block, heads):
    with pytest.raises(kit.KitError, match=f"32 cannot be split into {heads} heads"):
        small(block=block, width=32, heads=heads)


def test_it_shares_an_ensemble_with_a_model_of_first_light_alone(events, tmp_path):
    models = [kit.build("lstm-small", selection="first-light", features="fitted"), small()]
    files = [kit.save(model, tmp_path / f"{i}.safetensors") for i, model in enumerate(models)]
    both = average(load_candidates(files, [64], draws=1))
    each = [kit.predict(model, events, precision="float32", pulses=64) for model in models]
    np.testing.assert_allclose(
        kit.predict(both, events, precision="float32"), np.mean(each, 0), atol=1e-4
    )
