"""Real kills and full disks: nothing earlier is lost, and nothing partial looks whole."""

import multiprocessing
import random
import time

import pytest
import torch
from conftest import TINY

import kit

resource = pytest.importorskip("resource")

# Each child says when it is ready, so that a kill falls in the work and not in the imports.
TRAIN = """
import kit, kit.training.trainer as trainer
trainer.CHECKPOINT_SECONDS = trainer.CHECKPOINT_PATIENCE = 0
save = trainer.Trainer.save
trainer.Trainer.save = lambda *args: (save(*args), said.send("ready"))[0]
kit.train("dynedge-small", {data!r}, out={out!r}, resume=True, **{options!r})
"""
SUBMIT = """
import kit
while True:
    kit.submit({data!r}, "linefit", {out!r})
    said.send("ready")
"""


def kill_at_random(code, rng):
    """Children are forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kit.training.train", "kit.inference.submit", "torch._dynamo"])
    ready, said = context.Pipe(duplex=False)
    child = context.Process(target=exec, args=(code, {"said": said}))
    child.start()
    said.close()
    assert ready.recv() == "ready"
    time.sleep(rng.uniform(0, 0.15))
    child.kill()
    child.join()


def test_training_killed_at_random_moments_ends_as_an_unbroken_run(data, tmp_path):
    options = {"steps": 120, "step_events": 16, "validation_events": 20, "quiet": True, **TINY}
    out, rng = tmp_path / "cut.safetensors", random.Random(0)
    for _ in range(3):
        kill_at_random(TRAIN.format(data=str(data.path), out=str(out), options=options), rng)
        assert not out.exists()
    runs = [
        kit.train("dynedge-small", data, out=path, resume=True, **options)
        for path in (out, tmp_path / "whole.safetensors")
    ]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), atol=0, rtol=0)


def test_submitting_killed_at_random_moments_leaves_a_whole_file(data, tmp_path):
    out, rng = tmp_path / "s.csv", random.Random(0)
    for _ in range(5):
        kill_at_random(SUBMIT.format(data=str(data.path), out=str(out)), rng)
        assert kit.check(out, data) == 1000 and list(tmp_path.glob("*.csv")) == [out]


WRITERS = {
    "submit": lambda f, out: kit.submit(f("data"), "linefit", out / "s.csv"),
    "simulate": lambda f, out: kit.simulate(out / "data", 50, 50),
    "save": lambda f, out: kit.save(kit.build("lstm-small"), out / "m.safetensors"),
    "blend": lambda f, out: kit.save_ensemble(kit.load_ensemble(f("ensemble")), out / "blend"),
    "rna": lambda f, out: kit.rna.submit(f("hairpins").test, out / "s.parquet", kit.rna.build()),
    "train": lambda f, out: kit.train(
        "dynedge-small", f("data"), out=out / "m.safetensors", steps=2, quiet=True, **TINY
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_changes_nothing(write, request, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    write(request.getfixturevalue, tmp_path)
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises((OSError, kit.KitError), match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4_000, limits[1]))
        try:
            write(request.getfixturevalue, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == before
