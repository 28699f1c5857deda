import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import kit
from kit.simulation import light as tables


def test_events_resemble_the_real_ones():
    events = kit.simulate_events(40_000, seed=1)
    percentiles = np.percentile(events.counts, [10, 25, 50, 75, 90, 95, 99])
    np.testing.assert_allclose(percentiles, [40, 48, 63, 89, 144, 219, 1_130], rtol=0.15)
    starts, ends = events.offsets[:-1], events.offsets[1:]
    durations = np.percentile(events.time[ends - 1] - events.time[starts], [25, 50, 75])
    np.testing.assert_allclose(durations, [9_990, 10_965, 12_431], rtol=0.05)
    auxiliary = np.add.reduceat(events.auxiliary, starts, dtype=int) / events.counts
    assert auxiliary.mean() == pytest.approx(0.64, abs=0.03) and events.counts.max() > 10_000
    plain, better = (kit.score(kit.line_fit(events, n), events.truth) for n in (False, True))
    assert plain == pytest.approx(1.21, abs=0.03) and better < plain - 0.015
    assert kit.score(kit.line_fit(events)[events.unrelated], events.truth[events.unrelated]) > 1.5
    assert abs(events.truth.mean(axis=0)).max() < 0.03
    groups = np.digitize(events.counts, [200, 1_000])
    rising = pd.Series(events.truth[:, 2] < 0).groupby(groups).mean()
    np.testing.assert_allclose(rising, [0.49, 0.38, 0.2], atol=0.05)
    assert events.unrelated[groups == 1].mean() == pytest.approx(0.2, abs=0.04)
    steps = (events.charge.astype(float) - 0.025) / 0.05
    assert abs(steps - steps.round()).max() < 0.01


def test_the_light_tables_obey_physics():
    shape = (2, len(tables.RADII), tables.ANGLES, tables.TURNS)
    light, delays = (table.reshape(*shape, -1) for table in tables.light_tables())
    cascade = light[0, ..., 0].mean(axis=(1, 2)) * tables.fading(tables.RADII, False)
    assert cascade[0] * 4 * np.pi * tables.RADII[0] ** 2 == pytest.approx(1, rel=0.15)
    far = np.log(cascade * tables.RADII)[-4:]  # diffusion: exp(-r sqrt(3 s / a)) / r
    assert np.polyfit(tables.RADII[-4:], far, 1)[0] == pytest.approx(-((3 / 3.4) ** 0.5), rel=0.1)
    assert (np.diff(delays) >= 0).all() and (light[0, ..., -1, :] > light[0, ..., 0, :]).all()


def test_varied_events_hold_more_neutrinos_and_are_another_data_set(data, tmp_path):
    varied = kit.simulate(tmp_path / "v", 4000, 0, seed=7, file_events=4000, varied=True)
    assert varied.batch("train", 1).unrelated.mean() < 0.4 and varied.name != data.name


def test_a_seed_fixes_the_events_on_any_number_of_cores(monkeypatch):
    first = kit.simulate_events(1200, seed=3)
    monkeypatch.setattr("kit.environment.cores", lambda: 1)
    np.testing.assert_array_equal(kit.simulate_events(1200, seed=3).time, first.time)
    assert len(kit.simulate_events(1200, seed=4).time) != len(first.time)


def test_the_files_have_the_competitions_types(data, reference):
    names = ["train_meta", "test_meta", "sample_submission", "train/batch_1", "test/batch_661"]
    for name in names:
        ours, real = (
            pq.read_schema(f / f"{name}.parquet")
            for f in (data.path, reference / "competition-sample")
        )
        assert ours.equals(real), name


def test_the_meta_files_pulse_indices_are_right(data):
    meta = pd.read_parquet(data.path / "train_meta.parquet").query("batch_id == 2")
    pulses = pd.read_parquet(data.file("train", 2))
    for column in ("first_pulse_index", "last_pulse_index"):
        np.testing.assert_array_equal(pulses.index[meta[column]], meta.event_id)
    assert (meta.last_pulse_index - meta.first_pulse_index + 1).sum() == len(pulses)


def test_another_detector_works(data, tmp_path):
    pd.read_csv(data.path / "sensor_geometry.csv")[:2400].to_csv(tmp_path / "half.csv")
    half = kit.simulate(tmp_path / "half", 0, 50, geometry=tmp_path / "half.csv")
    assert half.name != data.name and half.batch("test", 661).sensor.max() < 2400


def test_it_replaces_only_its_own_folder(tmp_path):
    kit.simulate(tmp_path / "a", 20, 5)
    assert kit.simulate(tmp_path / "a", 5, 5).batch_ids("train") == [1, 2, 3, 4, 5]
    (tmp_path / "a/train/mine.txt").write_text("precious")
    for folder in (tmp_path / "a", tmp_path):
        with pytest.raises(kit.KitError, match="did not write"):
            kit.simulate(folder, 5, 5)
    assert (tmp_path / "a/train/mine.txt").read_text() == "precious"
