"""Sampling, batching and the training stream."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from conftest import make_events

import kit
from kit.data.batches import Part, length_sorted_batches, sample_pulses, shuffled

LONG = make_events([(i, 10_000 + i, 1, i % 4 > 0) for i in range(40)])
ONLY = np.array([0])


def test_sampling_is_uniform_and_in_time_order():
    draws = np.concatenate([sample_pulses(LONG, ONLY, 10, draw=draw) for draw in range(4000)])
    assert (np.diff(draws) > 0).all()
    assert abs(np.bincount(draws.ravel()) / 4000 - 0.25).max() < 0.03


def test_non_auxiliary_pulses_can_come_first():
    for cap, hard in [(6, 6), (15, 10)]:
        chosen = sample_pulses(LONG, ONLY, cap, "non-auxiliary-first")[0]
        assert (~LONG.auxiliary[chosen]).sum() == hard and (np.diff(chosen) > 0).all()


def test_a_draw_is_keyed_by_seed_event_id_and_number():
    base = sample_pulses(LONG, ONLY, 10)
    assert (sample_pulses(LONG, ONLY, 10) == base).all()
    renamed = replace(LONG, event_id=LONG.event_id + 1)
    others = [
        sample_pulses(renamed, ONLY, 10),
        *(sample_pulses(LONG, ONLY, 10, **{k: 1}) for k in ("seed", "draw")),
    ]
    assert all((other != base).any() for other in others)


def test_batches_cover_every_item_within_the_budget():
    lengths = np.random.default_rng(0).integers(0, 300, 5000)
    batches = length_sorted_batches(lengths, 256)
    assert sorted(np.concatenate(batches)) == list(range(5000))
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= 256 for rows in batches)
    assert sum(len(rows) * lengths[rows].max() for rows in batches) < 1.01 * lengths.sum()


def test_centred_features_ignore_a_time_shift(events):
    shifted = replace(events, time=events.time + 12_345)
    a, b = (kit.make_batch(e, kit.Inputs()).features for e in (events, shifted))
    assert torch.equal(a, b)


def test_the_stream_shuffles_every_epoch_anew_and_resumes_anywhere():
    def part(number):
        return lambda: Part(np.arange(1, 41), None, lambda rows, epoch, rng: (number, rows, epoch))

    def take(count, start=(0, 0)):
        plans = islice(shuffled([part(n) for n in range(3)], 100, 0, start), count)
        return [(*plan.build(), plan.after) for plan in plans]

    plans = take(100)
    epochs = [
        [(n, row) for n, rows, e, _ in plans if e == epoch for row in rows] for epoch in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [(p, r) for p in range(3) for r in range(40)]
    assert epochs[0] != epochs[1]
    longest = [rows.max() for _, rows, _, after in plans if after[0] == 0]
    assert longest != sorted(longest)
    for cut in (0, 9, 10, 31):
        resumed = [plan[1].tolist() for plan in take(20, plans[cut][3])]
        assert resumed == [plan[1].tolist() for plan in plans[cut + 1 : cut + 21]]


def test_a_batch_names_its_sensors_and_its_columns(events):
    inputs = kit.Inputs(32, 32, features="fitted")
    batch = kit.make_batch(events, inputs, [3, 1]).to("cpu")
    assert len(set(inputs.columns)) == batch.features.shape[2] == 40
    xyz = torch.from_numpy(events.geometry.xyz)[batch.sensor]
    torch.testing.assert_close(batch.features[..., :3] * 500, xyz * batch.mask[..., None])
    in_core = torch.from_numpy(events.geometry.deepcore)[batch.sensor] & batch.mask
    assert torch.equal(batch.features[..., inputs.columns.index("deepcore")].bool(), in_core)


def test_rows_mean_what_they_do_for_events(events):
    last = kit.make_batch(events[len(events) - 1], kit.Inputs()).features
    for rows in (np.array([-1]), [-1], -1, np.arange(len(events)) == len(events) - 1):
        assert torch.equal(kit.make_batch(events, kit.Inputs(), rows).features, last)
    for rows in ([len(events)], [0.5], np.empty(0, int)):
        with pytest.raises(kit.KitError):
            kit.make_batch(events, kit.Inputs(), rows)


def test_batches_give_each_training_event_once_a_pass_in_a_new_order(data):
    loader = kit.batches(data, kit.Inputs(), seed=0)
    first, second = (torch.cat([batch.direction for batch in loader]) for _ in range(2))
    truth = kit.split(data).train.read(data).truth
    assert sorted(first.tolist()) == sorted(second.tolist()) == sorted(truth.tolist())
    assert not torch.equal(first, second)
    again = kit.batches(data, kit.Inputs(), seed=0)
    assert torch.equal(torch.cat([batch.direction for batch in again]), first)
