import json
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import edit, run_kit, vectors_in

import kit
from kit.data.folder import DataFolder
from kit.ensemble.ensemble import Ensemble, Member, average, equal_weights
from kit.inference.blend import load_candidates
from kit.simulation.events import write_batch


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
    monkeypatch.setattr("kit.environment.token_budget", lambda *_: 64)
    monkeypatch.setattr("kit.environment.cores", lambda: 1)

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


class TellsBackground(Paced):
    """It takes the events of an odd number of pulses for background."""

    has_sky, head = True, SimpleNamespace(size=4)

    def distribution(self, batch):
        return torch.cat([self(batch), batch.counts[:, None] % 2], dim=1)


@pytest.mark.parametrize(("limit", "background_answered"), [(1500, False), (1800, True)])
def test_once_time_is_short_background_gets_its_second_opinion_last(
    paced, data, tmp_path, limit, background_answered
):
    ensemble = team(TellsBackground([1, 0, 0], 1), Paced([0, 1, 0], 1))
    ensemble.members = [replace(member, draws=1) for member in ensemble.members]
    report = kit.submit(data, ensemble, tmp_path / "s.csv", limit, device="cpu")
    assert report.members[1].answered + report.members[1].dropped == 1000
    second_opinion = vectors_in(tmp_path / "s.csv")[500:, 1] > 0.5
    background = data.batch("test", 662).counts % 2 == 1
    assert second_opinion[~background].mean() > 0.9
    assert (second_opinion[background].mean() > 0.3) == background_answered


STALLING = """
import threading, torch, kit

@kit.register("stalls")
class Stalls(kit.Model):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, batch):
        threading.Event().wait()
"""


def test_a_member_that_never_returns_costs_only_its_own_answers(data, members, tmp_path):
    (code := tmp_path / "stalls.py").write_text(STALLING)
    kit.import_code(code)
    files = [kit.save(kit.build("stalls"), tmp_path / "stalls.safetensors"), members[0]]
    folder = kit.save_ensemble(average(load_candidates(files, [64], 1)), tmp_path / "both")
    program = "import kit.inference.predict as p; p.STALL_SECONDS = 2; import kit.__main__"
    options = [
        "--data",
        data.path,
        "--weights",
        folder,
        "--code",
        code,
        "--out",
        tmp_path / "s.csv",
    ]
    done = subprocess.run(
        [sys.executable, "-c", program, "submit", *options, "--json"],
        capture_output=True,
        timeout=200,
    )
    report = json.loads(done.stdout)
    assert done.returncode == 0 and "stalls @ 64 stalled" in report["problems"][0]
    assert [member["answered"] for member in report["members"]] == [0, 1000]


def test_a_member_that_raises_costs_only_that_batch(data, tmp_path):
    calls = iter(range(10**6))

    class Flaky(Paced):
        def forward(self, batch):
            if next(calls) == 1:
                raise RuntimeError("an illegal memory access")
            return super().forward(batch)

    report = kit.submit(data, team(Flaky([1, 0, 0]), Paced([0, 1, 0])), tmp_path / "s.csv")
    flaky, sound = report.members
    assert 0 < flaky.failed == 1000 - flaky.answered < 500 and sound.answered == 1000
    assert "m0 @ 32 failed" in str(report).splitlines()[0] and "illegal memory" in str(report)
    assert (vectors_in(tmp_path / "s.csv")[:, 1] > 0.7).all()


def test_features_that_stall_hold_up_no_other_member(data, tmp_path, monkeypatch):
    release = threading.Event()
    kit.register_features("stalls", ["x"])(lambda events: events.charge * release.wait(100))
    stuck, sound = Paced([1, 0, 0]), Paced([0, 1, 0])
    stuck.inputs = kit.Inputs(32, 32, features="stalls")
    kit.predict(sound, data.batch("test", 661))  # compiled before the watch starts
    monkeypatch.setattr("kit.inference.predict.STALL_SECONDS", 2)
    try:
        report = kit.submit(data, team(stuck, sound), tmp_path / "s.csv")
    finally:
        release.set()
    assert [member.answered for member in report.members] == [0, 1000]


def test_a_device_that_an_error_has_spoilt_is_left_and_named(data, tmp_path, monkeypatch):
    faults = []

    class Spoils(Paced):
        def forward(self, batch):
            faults[:] = ["a device-side assert"]
            raise RuntimeError(faults[0])

    ensemble = team(Spoils([1, 0, 0]), Paced([0, 1, 0]))
    monkeypatch.setattr("kit.environment.device_fault", lambda device: faults and faults.pop())
    report = kit.submit(data, ensemble, tmp_path / "s.csv", device="cpu")
    assert "had to leave cpu: a device-side assert" in str(report)
    assert report.members[1].answered == 1000


def test_an_overflow_is_tried_again_in_float32(events):
    class Overflows(kit.Model):
        def forward(self, batch):
            large = batch.lengths[:, None] * 10.0
            return (large @ large.new_full((1, 3), 100)).float()

    found = kit.predict(Overflows(kit.Inputs()), events[:50], precision="float16")
    np.testing.assert_allclose(found[:, 0], events[:50].counts.clip(max=256) * 1000, rtol=1e-3)


def test_members_that_share_inputs_share_their_batches(data, tmp_path, monkeypatch):
    built, make_batch = [], kit.make_batch

    def counted(events, inputs, rows, **options):
        built.append(len(rows) * (options["draw"] == 0))
        return make_batch(events, inputs, rows, **options)

    class Vandal(Paced):
        def forward(self, batch):
            batch.features.fill_(np.nan)
            return super().forward(batch)

    class Reader(Paced):
        def forward(self, batch):
            return batch.features[:, 0, :3]

    monkeypatch.setattr("kit.data.batches.make_batch", counted)
    report = kit.submit(data, team(Vandal([1, 0, 0]), Reader([0])), tmp_path / "s.csv")
    assert sum(built) == 1000 and report.members[1].answered == 1000


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return kit.simulate(tmp_path_factory.mktemp("three"), 0, 3)


def test_a_small_test_set_gives_the_time_for_a_million(three, members, tmp_path):
    report = kit.submit(three, members[0], tmp_path / "s.csv")
    assert report.seconds_per_million > 0 and "A million events would take" in str(report)
    assert report.members[0].answered == 3


class FailsAtFullSize(Paced):
    def forward(self, batch):
        return super().forward(batch) if len(batch) < 20 else batch.features[0, 0, 99]


class DependsOnPrecision(Paced):
    def forward(self, batch):
        return super().forward(batch) * (
            -1 if torch.is_autocast_enabled(batch.features.device.type) else 1
        )


@pytest.mark.parametrize(
    ("cls", "cause"), [(FailsAtFullSize, "full-size.*IndexError"), (DependsOnPrecision, "differ")]
)
def test_a_member_that_fails_its_trial_is_an_error_once_the_file_is_written(
    three, tmp_path, cls, cause
):
    with pytest.raises(kit.KitError, match=cause):
        kit.submit(three, team(cls([1, 0, 0])), tmp_path / "s.csv", precision="float16")
    assert kit.check(tmp_path / "s.csv", three) == 3


def test_the_limit_counts_from_a_given_start(data, tmp_path):
    report = kit.submit(
        data, team(Paced([1, 0, 0])), tmp_path / "s.csv", 100, started=time.time() - 100
    )
    assert report.line_fit_rows == 1000 and "WARNING" in str(report)


def test_when_a_member_returns_nan_the_others_answer(data, tmp_path):
    report = kit.submit(data, team(Paced([np.nan, 0, 0]), Paced([0, 1, 0])), tmp_path / "s.csv")
    assert report.members[0].not_finite == 1000 and report.line_fit_rows == 0
    np.testing.assert_allclose(vectors_in(tmp_path / "s.csv")[:, 1], 1)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("charge", np.nan),
        ("charge", -1),
        ("time", np.inf),
        ("time", 2**62),
        ("time", 1e30),
        ("sensor_id", 9999),
    ],
)
def test_a_bad_pulse_costs_only_itself(copy, tmp_path, column, value):
    def with_bad_pulse(frame):
        return pd.concat([frame[:1].assign(**{column: value}), frame])

    kit.submit(copy, "linefit", tmp_path / "clean.csv")
    edit(copy / "test/batch_662.parquet", with_bad_pulse)
    folder = kit.open_data(copy)
    for _ in range(2):
        report = kit.submit(folder, "linefit", tmp_path / "s.csv")
    assert "batch_662.parquet has 1 unusable pulses" in str(report).splitlines()[0]
    assert (tmp_path / "s.csv").read_bytes() == (tmp_path / "clean.csv").read_bytes()


def test_an_unreadable_file_costs_only_its_events_unless_it_is_the_last(copy, tmp_path):
    kit.submit(copy, "linefit", tmp_path / "clean.csv")
    (copy / "test/batch_661.parquet").write_bytes(b"PAR1")
    report = kit.submit(copy, "linefit", tmp_path / "s.csv")
    assert "damaged" in str(report).splitlines()[0] and report.guessed_rows == 500
    found, clean = vectors_in(tmp_path / "s.csv"), vectors_in(tmp_path / "clean.csv")
    np.testing.assert_array_equal(found[500:], clean[500:])
    (copy / "test/batch_662.parquet").unlink()
    with pytest.raises(kit.KitError, match=r"No test file can be read.*damaged"):
        kit.submit(copy, "linefit", tmp_path / "none.csv")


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
