import json
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import run_kit

import kit
from kit.data.folder import DataFolder
from kit.ensemble.mix import Ensemble, Member, equal_weights
from kit.simulation.folder import write_batch


def vectors_in(path):
    table = pd.read_csv(path)
    return kit.to_vectors(table.azimuth, table.zenith)


def test_rows_follow_the_sample_submission_and_each_file_is_read_once(
    copy, ensemble, tmp_path, monkeypatch
):
    kit.submit(copy, ensemble, tmp_path / "a.csv")
    sample = pd.read_parquet(copy / "sample_submission.parquet")[::-1]
    sample.to_parquet(copy / "sample_submission.parquet")
    reads, batch = [], DataFolder.batch
    monkeypatch.setattr(DataFolder, "batch", lambda *args: reads.append(args[2]) or batch(*args))
    report = kit.submit(copy, ensemble, tmp_path / "b.csv")
    assert sorted(reads) == [661, 662] and not report.dropped and "SIMULATED" in str(report)
    assert pd.read_csv(tmp_path / "b.csv").event_id.tolist() == sample.event_id.tolist()
    np.testing.assert_array_equal(
        vectors_in(tmp_path / "b.csv")[::-1], vectors_in(tmp_path / "a.csv")
    )


@pytest.mark.parametrize("weights", ["linefit", "ensemble"])
def test_odd_events_and_an_empty_file_all_get_rows(copy, odd_events, ensemble, weights, tmp_path):
    write_batch(odd_events, copy / "test/batch_661.parquet")
    write_batch(odd_events[:0], copy / "test/batch_662.parquet")
    meta = pd.DataFrame({"batch_id": [662] + [661] * 9, "event_id": [5, *odd_events.event_id]})
    meta.to_parquet(copy / "test_meta.parquet")
    (copy / "sample_submission.parquet").unlink()
    report = kit.submit(copy, ensemble if weights == "ensemble" else weights, tmp_path / "s.csv")
    assert pd.read_csv(tmp_path / "s.csv").event_id.tolist() == meta.event_id.tolist()
    assert kit.check(tmp_path / "s.csv", copy) == 10
    assert report.guessed_rows == (2 if weights == "ensemble" else 5)


class Clock:
    """Time passes only when a `Paced` model works, so these tests do not depend on the machine."""

    now = 0.0


class Paced(kit.Model):
    def __init__(self, answer, seconds_per_event=0.0):
        super().__init__(kit.Inputs(32, 32))
        self.answer, self.pace = torch.tensor(answer), seconds_per_event

    def forward(self, batch):
        Clock.now += self.pace * len(batch)
        return self.answer.float().expand(len(batch), 3)


def team(*models):
    members = [Member(Path(f"m{i}"), model.eval(), 32) for i, model in enumerate(models)]
    return Ensemble(members, equal_weights(len(members)))


@pytest.fixture
def paced(monkeypatch, data, tmp_path):
    monkeypatch.setattr(time, "monotonic", lambda: Clock.now)
    monkeypatch.setattr("kit.workers.token_budget", lambda *_: 64)
    monkeypatch.setattr("kit.workers.CPU_WORKERS", 1)

    def submit(limit, paces=(1, 1)):
        ensemble = team(Paced([1, 0, 0], paces[0]), Paced([0, 1, 0], paces[1]))
        report = kit.submit(data, ensemble, tmp_path / "s.csv", limit, device="cpu")
        assert report.seconds <= limit and kit.check(tmp_path / "s.csv", data) == 1000
        return report

    return submit


def test_an_ample_limit_drops_nothing(paced):
    assert not paced(9000).dropped


def test_extra_draws_go_first(paced):
    report = paced(3000)
    assert [m.dropped for m in report.members] == [0, 0] and report.members[1].extra_views_dropped
    assert report.network_seconds > 0.95 * 3000


def test_then_the_least_valuable_member_goes(paced):
    first, second = paced(1500).members
    assert first.dropped == first.extra_views == 0 and 450 < second.dropped < 550


def test_last_the_line_fit_stands_in_evenly_over_the_files(paced, tmp_path):
    report = paced(500)
    assert 500 <= report.line_fit_rows < 530
    by_network = (
        np.isclose(vectors_in(tmp_path / "s.csv")[:, 2], 0, atol=1e-6).reshape(2, 500).sum(axis=1)
    )
    assert abs(by_network[0] - by_network[1]) < 25


def test_a_fast_member_leads_when_the_best_cannot_cover_the_events(paced):
    report = paced(500, paces=(5, 0.2))
    assert report.line_fit_rows == 0 and report.members[1].answered == 1000


def test_a_batch_that_hangs_is_not_waited_for(data, tmp_path):
    release = threading.Event()

    class Stuck(Paced):
        def forward(self, batch):
            release.wait(120)
            return super().forward(batch)

    try:
        report = kit.submit(data, team(Stuck([1, 0, 0])), tmp_path / "s.csv", 2)
    finally:
        release.set()
    assert report.members[0].dropped == report.line_fit_rows == 1000


def test_the_limit_counts_from_a_given_start(data, tmp_path):
    report = kit.submit(
        data, team(Paced([1, 0, 0])), tmp_path / "s.csv", 100, started=time.time() - 100
    )
    assert report.line_fit_rows == 1000 and "WARNING" in str(report)


def test_when_a_member_returns_nan_the_others_answer(data, tmp_path):
    report = kit.submit(data, team(Paced([np.nan, 0, 0]), Paced([0, 1, 0])), tmp_path / "s.csv")
    assert report.members[0].not_finite == 1000 and report.line_fit_rows == 0
    np.testing.assert_allclose(vectors_in(tmp_path / "s.csv")[:, 1], 1)


def test_a_damaged_file_is_found_before_any_work(copy, tmp_path, monkeypatch):
    (copy / "test/batch_662.parquet").write_bytes(b"PAR1")
    monkeypatch.setattr(DataFolder, "batch", None)
    with pytest.raises(kit.KitError, match=r"batch_662.*damaged"):
        kit.submit(copy, "linefit", tmp_path / "s.csv")


def test_a_full_disk_leaves_the_earlier_file_whole(data, tmp_path, monkeypatch):
    def full(table, file, options):
        file.write(b"1,2")
        raise OSError(28, "No space left on device")

    (tmp_path / "s.csv").write_text("earlier")
    monkeypatch.setattr("pyarrow.csv.write_csv", full)
    with pytest.raises(OSError, match="No space"):
        kit.submit(data, "linefit", tmp_path / "s.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("change", "index", "cause"),
    [
        (lambda t: t, True, "index column"),
        (lambda t: t[1:], False, "no row for 1 events"),
        (lambda t: pd.concat([t, t[:1]]), False, "more than once"),
        (lambda t: t.assign(zenith=t.zenith.shift()), False, "NaN"),
        (lambda t: t.assign(zenith=np.inf), False, "infinite"),
        (lambda t: t.assign(azimuth=np.degrees(t.azimuth)), False, "degrees"),
    ],
)
def test_check_names_what_is_wrong(data, tmp_path, change, index, cause):
    path = Path(kit.submit(data, "linefit", tmp_path / "s.csv").path)
    change(pd.read_csv(path)).to_csv(path, index=index)
    with pytest.raises(kit.KitError, match=cause):
        kit.check(path, data)


def test_simulating_is_announced_and_never_replaces_named_data(tmp_path, monkeypatch, capsys):
    assert kit.open_data(None, 20).simulated and "SIMULATED" in capsys.readouterr().out
    with pytest.raises(kit.KitError, match="does not exist"):
        kit.open_data(tmp_path / "typo")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setenv("KIT_INPUT", str(tmp_path))
    for data in (None, kit.open_data(None, 20)):
        with pytest.raises(kit.KitError, match="No competition data is attached"):
            kit.submit(data, "linefit", tmp_path / "s.csv")


@pytest.mark.parametrize("mount", ["", "competitions"])
def test_attached_data_is_found_under_both_layouts(copy, tmp_path, monkeypatch, mount):
    place = tmp_path / "input" / mount / "icecube-neutrinos-in-deep-ice"
    place.parent.mkdir(parents=True)
    (copy.rename(place) / "simulation.json").unlink()
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KIT_INPUT", str(tmp_path / "input"))
    assert kit.open_data(submitting=True).path == place


def test_the_command_line_gives_json_or_one_plain_message(data, tmp_path):
    good = run_kit(
        "submit", "--data", data.path, "--weights", "linefit", "--out", tmp_path / "s.csv", "--json"
    )
    assert json.loads(good.stdout)["line_fit_rows"] == 1000
    bad = run_kit("submit", "--data", tmp_path / "nowhere")
    assert bad.returncode == 1 and bad.stderr.startswith("error: ") and bad.stderr.count("\n") == 1


def test_the_line_fit_and_the_help_do_not_import_torch(data, tmp_path):
    code = "import sys, kit.cli; kit.submit(sys.argv[1], 'linefit', sys.argv[2])"
    code += "; kit.evaluate(sys.argv[1], 'linefit')"
    command = [
        sys.executable,
        "-c",
        code + "; sys.exit('torch' in sys.modules)",
        data.path,
        tmp_path / "s.csv",
    ]
    assert subprocess.run(command).returncode == 0


def test_the_shipped_ensemble_beats_the_line_fit_and_ignores_a_time_shift(tmp_path):
    data = kit.simulate(tmp_path / "fresh", 3000, 0, seed=99, file_events=3000)
    result = kit.evaluate(data, radius=True)
    assert result.score < result.table["mean"]["plain line fit"] - 0.15
    assert 0.65 < (result.events.error <= result.events.radius).mean() < 0.71
    events = data.batch("train", 1)[:50]
    for member in kit.load_ensemble().members:
        shifted = kit.predict(member.model, replace(events, time=events.time + 7000))
        np.testing.assert_array_equal(shifted, kit.predict(member.model, events))


def test_the_shipped_ensemble_works_on_icecube_events(reference, tmp_path):
    result = kit.evaluate(reference / "deepcore-simulation")
    assert len(result.events) == 1482 and result.score < 0.92
    tracks = pd.read_csv(reference / "detector-alerts/event_info.csv", index_col=0).is_track
    assert kit.evaluate(reference / "detector-alerts").events.error[tracks].median() < 0.035
    kit.submit(reference / "competition-sample", out=tmp_path / "s.csv")
    files = tmp_path / "s.csv", reference / "competition-sample/published_consensus.csv"
    ours, theirs = (kit.to_vectors(*pd.read_csv(file, index_col=0).loc[9482]) for file in files)
    assert np.degrees(kit.angular_error(ours, theirs)) < 8
