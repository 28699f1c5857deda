"""A model answers only input that it understands: mended where that is certain, else refused."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, edit

import kit
from kit.data.geometry import Geometry, read_geometry

EXACT = {"precision": "float32"}


@pytest.fixture(scope="module")
def shipped():
    return kit.load(kit.shipped_weights() / "dynedge.safetensors")


def moved(events, change):
    return replace(events, geometry=Geometry(change(events.geometry.xyz).astype(np.float32)))


def renumbered(events, order):
    geometry = Geometry(events.geometry.xyz[order])
    return replace(events, sensor=np.argsort(order)[events.sensor], geometry=geometry)


SAME_DETECTOR = {
    "z as depth": lambda e: moved(e, lambda xyz: xyz - [0, 0, 1948.07]),
    "another origin": lambda e: moved(e, lambda xyz: xyz + np.array([5000, -30, 12])),
    "shuffled ids": lambda e: renumbered(e, np.random.default_rng(0).permutation(5160)),
    "ids from the bottom up": lambda e: renumbered(
        e, np.arange(5160).reshape(86, 60)[:, ::-1].ravel()
    ),
    "nanoseconds since 1970": lambda e: replace(e, time=e.time.astype(int) + 1_700_000_000 * 10**9),
    "a clock at ten million": lambda e: replace(e, time=e.time.astype(float) + 1e7 + 0.25),
}


@pytest.mark.parametrize("surveyed", [False, True])
@pytest.mark.parametrize("change", SAME_DETECTOR.values(), ids=SAME_DETECTOR)
def test_the_same_detector_gives_the_same_answers(shipped, events, change, surveyed, request):
    some = events[:60]
    if surveyed:
        path = request.getfixturevalue("reference") / "competition-sample/sensor_geometry.csv"
        some = replace(some, geometry=read_geometry(path))
    found, expected = (kit.predict(shipped, e, **EXACT) for e in (change(some), some))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(kit.line_fit(change(some)), kit.line_fit(some), atol=1e-3)


@pytest.mark.parametrize("offset", [-9_000, 700, 10**12])
def test_published_features_are_put_on_the_competitions_clock(events, offset):
    class Clock(kit.Model):
        def forward(self, batch):
            return 10_000 + 30_000 * batch.features[:, 0, 3:4].expand(-1, 3)

    model, some = Clock(kit.Inputs(features="published")), events[events.counts < 200][:100]
    np.testing.assert_allclose(
        kit.predict(model, some)[:, 0], some.time[some.offsets[:-1]], atol=0.1
    )
    found = kit.predict(model, replace(some, time=some.time.astype(int) + offset))
    assert np.quantile(abs(found - kit.predict(model, some)), 0.9) < 25  # the trigger's own jitter


OTHER = {
    "kilometres": (lambda e: moved(e, lambda xyz: xyz / 1000), "metres"),
    "centimetres": (lambda e: moved(e, lambda xyz: xyz * 100), "metres"),
    "feet": (lambda e: moved(e, lambda xyz: xyz / 0.3048), "learnt on IceCube"),
    "upside down": (lambda e: moved(e, lambda xyz: xyz * [1, 1, -1]), "learnt on IceCube"),
    "x and y swapped": (lambda e: moved(e, lambda xyz: xyz[:, [1, 0, 2]]), "learnt on IceCube"),
    "microseconds": (lambda e: replace(e, time=e.time / 1e3), "nanoseconds"),
    "seconds": (lambda e: replace(e, time=e.time / 1e9), "nanoseconds"),
    "tens of ns": (lambda e: replace(e, time=e.time / 10), "nanoseconds"),
    "picoseconds": (lambda e: replace(e, time=e.time.astype(int) * 1000), "nanoseconds"),
    "tenths of ns": (lambda e: replace(e, time=e.time * 10), "nanoseconds"),
    "one event in microseconds": (lambda e: replace(e[0], time=e[0].time / 1e3), "nanoseconds"),
    "another unit of charge": (lambda e: replace(e, charge=e.charge * 1000), "photoelectrons"),
}


@pytest.mark.parametrize(("change", "cause"), OTHER.values(), ids=OTHER)
def test_another_detector_or_unit_is_refused(shipped, events, change, cause):
    with pytest.raises(kit.KitError, match=cause):
        kit.predict(shipped, change(events))


def test_a_folder_in_another_unit_is_refused_by_every_command(real, tmp_path):
    for path in real.glob("*/batch_*.parquet"):
        edit(path, lambda frame: frame.assign(time=frame.time / 1e3))
    for call in (
        lambda: kit.evaluate(real, "linefit"),
        lambda: kit.submit(real, out=tmp_path / "s.csv"),
        lambda: kit.train("lstm-small", real, out=tmp_path / "m", steps=1),
    ):
        with pytest.raises(kit.KitError, match=r"batch_\d+\.parquet.*nanoseconds"):
            call()


def test_files_may_number_their_sensors_from_one(copy, events):
    path = copy / "sensor_geometry.csv"
    pd.read_csv(path).eval("sensor_id = sensor_id + 1").to_csv(path)
    edit(copy / "train/batch_1.parquet", lambda frame: frame.eval("sensor_id = sensor_id + 1"))
    assert kit.open_data(copy).batch("train", 1).to_frame().equals(events.to_frame())
    with pytest.raises(kit.KitError, match="sensor_id 0 is not"):
        kit.open_data(copy).batch("train", 2)


def test_a_model_from_a_loop_of_ones_own_is_icecubes_unless_told(events):
    model, in_feet = kit.build("lstm-small"), moved(events[:5], lambda xyz: xyz / 0.3048)
    model.head.out.bias.data += 1
    with pytest.raises(kit.KitError, match=r"IceCube.*model\.detector"):
        kit.predict(model, in_feet)
    model.detector = in_feet.geometry.detector
    assert np.isfinite(kit.predict(model, in_feet)).all()


def test_fine_tuning_takes_a_model_to_another_detector(members, data, events, tmp_path):
    pd.read_csv(data.path / "sensor_geometry.csv")[:2400].to_csv(tmp_path / "half.csv")
    half = kit.simulate(tmp_path / "half", 300, 0, geometry=tmp_path / "half.csv", file_events=100)
    other = half.batch("train", 1)
    with pytest.raises(kit.KitError, match=r"IceCube of 5,160 sensors.*2,400 sensors"):
        kit.predict(members[0], other)
    run = kit.train("finetune", half, out=tmp_path / "m", init=members[0], steps=2, quiet=True)
    shifted = renumbered(moved(other, lambda xyz: xyz + 100.0), np.arange(2400)[::-1])
    np.testing.assert_allclose(*(kit.predict(run, e, **EXACT) for e in (shifted, other)), atol=1e-5)
    with pytest.raises(kit.KitError, match=r"learnt on a detector of 2,400.*IceCube"):
        kit.predict(run, events)


@pytest.mark.parametrize(
    "flag", [lambda a: False, lambda a: True, lambda a: ~a], ids=["false", "true", "inverted"]
)
def test_an_auxiliary_column_that_means_something_else_is_worked_out(copy, events, flag):
    edit(copy / "train/batch_1.parquet", lambda f: f.assign(auxiliary=flag(f.auxiliary)))
    assert (kit.open_data(copy).batch("train", 1).auxiliary == events.auxiliary).mean() > 0.99
    result = kit.evaluate(copy, "linefit", [1])
    assert "auxiliary" in result.notes[0]
    expected = kit.score(kit.line_fit(events, neighbours=False), events.truth)
    assert result.table["mean"]["plain line fit"] == pytest.approx(expected, abs=0.01)


def test_an_auxiliary_column_of_halves_is_refused(copy):
    edit(copy / "train/batch_1.parquet", lambda f: f.assign(auxiliary=f.auxiliary - 0.5))
    with pytest.raises(kit.KitError, match=r"auxiliary.*0\.5"):
        kit.evaluate(copy, "linefit", [1])


@pytest.mark.parametrize(
    "name", ["competition-sample", "deepcore-simulation", "detector-alerts", "parity/events"]
)
def test_icecubes_own_events_raise_no_alarm(reference, name):
    data, inputs = kit.open_data(reference / name), kit.Inputs(features="published")
    for split in ("train", "test"):
        for batch in data.batch_ids(split) if (data.path / split).exists() else []:
            events = data.batch(split, batch)
            assert inputs.aligned(events, "IceCube") is events and not data.notes
            for i in range(min(len(events), 20)):
                assert kit.data.events.checked(events[i])[1] is None


def test_events_sort_their_pulses_and_leave_the_given_arrays_alone(events):
    owner = np.arange(len(events)).repeat(events.counts)
    given = [column[np.lexsort((events.sensor, owner))] for column in events.pulses]
    before = given[1].copy()
    made = kit.Events(events.event_id, events.offsets, *given, events.geometry)
    for found, expected in zip(made.pulses, events.pulses, strict=True):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(given[1], before)


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("offsets", lambda x: x[::-1], "offsets"),
        ("time", lambda x: x[1:], "Each pulse array"),
        ("time", lambda x: x * np.nan, "NaN"),
        ("time", lambda x: x + np.float32(1e12), "rounded"),
        ("sensor", lambda x: x.astype(int) + 65_536, "not among"),
        ("sensor", lambda x: x + 0.5, "whole numbers"),
        ("charge", lambda x: -x, "negative"),
        ("auxiliary", lambda x: x - 0.5, "true and false"),
        ("direction", lambda x: x[1:], "3-vector"),
    ],
)
def test_impossible_events_cannot_be_made(events, field, change, cause):
    with pytest.raises(kit.KitError, match=cause):
        replace(events, **{field: change(getattr(events, field))})


def test_no_label_reaches_a_model_that_predicts_or_its_features(data, events, tmp_path):
    @kit.register_features("peeking", ["label"])
    def peeking(events):
        assert events.direction is None and events.unrelated is None
        return np.zeros(len(events.time))

    @kit.register("cheat")
    class Cheat(kit.Model):
        def __init__(self, inputs):
            super().__init__(inputs)
            self.guess = torch.nn.Parameter(torch.ones(3))

        def forward(self, batch):
            guess = self.guess.expand(len(batch), 3)
            return guess if batch.direction is None else batch.direction + 0 * guess

    run = kit.train("cheat", data, out=tmp_path / "m", steps=2, features="peeking", quiet=True)
    assert run.score > 1.4 and kit.evaluate(data, run).score > 1.4


def test_the_natural_calls_work_or_name_the_remedy(members, ensemble, data, events, tmp_path):
    model, some = kit.load(members[0]), events[:20]
    np.testing.assert_array_equal(kit.predict(members[0], some), kit.predict(model, some))
    both = kit.load_ensemble(ensemble)
    each = [kit.predict(member.model, some, 4, pulses=64) for member in both.members]
    for weights in (both, ensemble, str(ensemble)):
        np.testing.assert_allclose(kit.predict(weights, some), np.mean(each, axis=0), atol=1e-3)
    assert kit.evaluate(data, model).score == kit.evaluate(data, members[0]).score
    assert len(kit.blend(str(members[0].parent), data, out=tmp_path / "b").lab.candidates) == 4
    assert (
        len(kit.compare(members[0])[0]) == 1 and len(kit.grow(members[0], layers=3)[0].layers) == 3
    )
    for call, remedy in [
        (lambda: kit.evaluate(events), "kit.predict and kit.score"),
        (lambda: kit.predict(model, data), "open_data"),
        (lambda: kit.predict(events, model), "a model and then Events"),
        (lambda: kit.blend(model, data, out=tmp_path / "c"), "kit.save"),
        (lambda: kit.make_batch(events, model), "model.inputs"),
        (lambda: kit.line_fit(data), "takes Events"),
        (lambda: kit.train(model, data, out=tmp_path / "m", loss=torch.nn.MSELoss()), "lambda"),
        (lambda: kit.train(model, data, out=tmp_path / "m", optimizer=torch.optim.SGD), "lambda"),
        (lambda: kit.open_data(data.file("train", 1)), "name the folder"),
        (lambda: kit.submit(data, "", tmp_path / "s.csv"), "Give the path"),
        (lambda: kit.blend([model], data, out=tmp_path / "c"), "Give the path"),
        (lambda: kit.train(model, data, out=tmp_path / "m", **TINY | {"width": 8}), "kit.grow"),
    ]:
        with pytest.raises(kit.KitError, match=remedy):
            call()
