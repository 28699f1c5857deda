"""No output replaces what cannot be made again, and no cache or stray file stops a command."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TINY

import kit
from kit.training import trainer

QUICK = {"steps": 2, "step_events": 16, "validations": 1, "quiet": True, **TINY}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_command_replaces_its_own_input(ensemble, data, tmp_path):
    folder = shutil.copytree(ensemble, tmp_path / "e")
    member, before = folder / "lstm-small.safetensors", contents(folder)
    (tmp_path / "link").symlink_to(member)
    for call in (
        lambda: kit.submit(data, member, member),
        lambda: kit.submit(data, tmp_path / "link", member),
        lambda: kit.submit(data, folder, folder / "ensemble.json"),
        lambda: kit.evaluate(data, folder, per_event=member),
        lambda: kit.blend(folder, data, out=folder),
        lambda: kit.bundle(folder, "someone", folder),
        lambda: kit.train("dynedge-small", data, out=member, teacher=folder, **QUICK),
        lambda: kit.train("dynedge-small", data, out=folder / "ensemble.json", **QUICK),
    ):
        with pytest.raises(kit.KitError, match="choose another"):
            call()
    assert contents(folder) == before


def test_a_submission_that_differs_is_kept(data, tmp_path, capsys):
    out, other = tmp_path / "s.csv", kit.simulate(tmp_path / "other", 0, 5)
    kit.submit(data, "linefit", out)
    first = out.read_bytes()
    for _ in range(2):
        kit.submit(other, "linefit", out)
    assert [path.read_bytes() for path in tmp_path.glob("s.*.csv")] == [first]
    assert "s.previous.csv" in capsys.readouterr().err


def test_the_only_copy_of_a_trained_model_is_kept(members, data, tmp_path):
    path, trained = shutil.copy(members[0], tmp_path / "m.safetensors"), members[0].read_bytes()
    kit.blend(path, data, out=tmp_path / "blend", caps=[16], draws=1)
    for seed in range(3):
        kit.save(kit.build("lstm-small", seed=seed), path)
    assert list(contents(tmp_path / "m.run").values()) == [trained]
    kit.blend(members[1], data, out=tmp_path / "blend", caps=[16], draws=1)
    assert (tmp_path / "blend.previous/m.safetensors").read_bytes() == trained


def test_a_loop_saves_over_its_own_epochs_but_no_other_model_does(tmp_path):
    model, path = kit.build("lstm-small"), tmp_path / "m.safetensors"
    for _ in range(3):
        model.head.out.bias.data += 1
        last = kit.save(model, path).read_bytes()
    assert not (tmp_path / "m.run").exists()
    kit.save(kit.build("lstm-small"), path)
    assert list(contents(tmp_path / "m.run").values()) == [last]


def test_two_runs_cannot_share_one_output(data, tmp_path):
    def second_run(record):
        with pytest.raises(kit.KitError, match="Another run is training"):
            kit.train("dynedge-small", data, out=tmp_path / "m", resume=True, **QUICK)
        tried.append(record)

    tried = []
    assert kit.train(
        "dynedge-small", data, out=tmp_path / "m", callback=second_run, **QUICK
    ).finished
    assert len(tried) == 1


def test_a_days_training_writes_a_bounded_amount_to_drive(data, tmp_path, monkeypatch):
    now, written, save = [0.0], [], trainer.Trainer.save

    def loss(model, batch):  # each step takes half an hour
        now[0] += 1800
        return model(batch).norm(dim=1)

    def counted(self, *options):
        seconds = save(self, *options)
        written.append(sum(map(len, contents(tmp_path).values())))
        return seconds

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("kit.environment.DRIVE", tmp_path / "MyDrive")
    monkeypatch.setattr(trainer, "DRIVE_BYTES_PER_DAY", 1e6)
    monkeypatch.setattr(trainer.Trainer, "save", counted)
    options = QUICK | {"steps": 48, "step_events": 1, "validations": 24, "validation_events": 5}
    kit.train("dynedge-small", data, out=tmp_path / "MyDrive/m", loss=loss, **options)
    assert len(written) > 3 and sum(written[:-2]) < 1e6


def test_files_that_systems_leave_are_ignored(members, data, tmp_path):
    (runs := tmp_path / "runs").mkdir()
    shutil.copy(members[0], runs)
    shutil.copy(kit.shipped_weights() / "rna/sequence.safetensors", runs)
    (runs / "._dynedge-small.safetensors").write_bytes(bytes(4096))
    for _ in range(2):
        blend = kit.blend(runs, data, out=tmp_path / "blend", caps=[16], draws=1)
        assert blend.lab.names == ["dynedge-small @ 16"]
        (blend.folder / ".DS_Store").touch()
        (blend.folder / ".ipynb_checkpoints").mkdir()
        (blend.folder / ".ipynb_checkpoints/ensemble-checkpoint.json").touch()


def test_the_cache_of_simulated_events_may_be_damaged_or_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_CACHE", str(tmp_path))
    expected = kit.open_data(None, 20).batch("test", 661).time.tolist()
    kit.open_data(None, 20).file("test", 661).write_bytes(b"")
    assert kit.open_data(None, 20).batch("test", 661).time.tolist() == expected
    monkeypatch.setenv("KIT_CACHE", os.devnull)
    assert kit.open_data(None, 20).batch("test", 661).time.tolist() == expected


def test_numbas_cache_may_be_damaged_or_out_of_reach(tmp_path):
    loop = "@jit\ndef double(x):\n    return 2 * x\nprint(double(21))"
    (tmp_path / "loop.py").write_text(f"from kit.environment import jit\n{loop}")

    def run():
        nowhere = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
        environment = os.environ | nowhere | {"PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, tmp_path / "loop.py"], env=environment)

    assert run() == b"42\n"
    for pattern in ("*.nbc", "*.nbi"):
        next(tmp_path.rglob(pattern)).write_bytes(b"")
        assert run() == b"42\n"
    shutil.rmtree(tmp_path / "__pycache__")
    (tmp_path / "__pycache__").touch()  # a folder of this name cannot be made, even by root
    assert run() == b"42\n"
