"""Sampling, batching and the training stream."""

from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from conftest import make_events

import kit
from kit.data.batching import length_sorted_batches
from kit.data.sampling import sample_pulses
from kit.data.stream import Stream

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
    stream = Stream(3, lambda part: part, lambda part, rng: np.arange(1, 41), tokens=100)
    plans = list(islice(stream.plans(), 100))
    epochs = [
        [(p.part, row) for p in plans if p.epoch == epoch for row in p.rows] for epoch in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [(p, r) for p in range(3) for r in range(40)]
    assert epochs[0] != epochs[1]
    longest = [plan.rows.max() for plan in plans if plan.after[0] == 0]
    assert longest != sorted(longest)
    for cut in (0, 9, 10, 31):
        resumed = islice(stream.plans(plans[cut].after), 20)
        assert [p.rows.tolist() for p in resumed] == [
            p.rows.tolist() for p in plans[cut + 1 : cut + 21]
        ]
