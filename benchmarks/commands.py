"""Whole commands, by the wall clock, each in a new process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Any

import numpy as np

import kit
from benchmarks.timing import seconds, sized_like_real
from kit.ensemble.ensemble import average
from kit.inference.blend import load_candidates
from kit.inference.predict import Predictor

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "2086716"  # version 0.2.0


def _python(*arguments: object, home: Path = ROOT, **variables: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(home)} | variables
    command = [sys.executable, *map(str, arguments)]
    options: dict[str, Any] = {"cwd": home, "env": environment, "capture_output": True}
    return seconds(lambda: subprocess.run(command, check=True, **options), 1)


def _release(folder: Path) -> Path:
    (earlier := folder / "earlier").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "kit", "weights"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
    return earlier


FEEDING = """
import sys, time, torch, kit
ensemble = kit.load_ensemble()
for member in ensemble.members:
    member.model.forward = lambda batch: torch.ones(len(batch), 3)
    member.model.distribution = lambda batch: torch.ones(len(batch), 19)
for _ in range(2):  # the first time compiles
    began = time.process_time()
    events = kit.submit(sys.argv[1], ensemble, sys.argv[2]).events
open(sys.argv[2], "w").write(str(events / (time.process_time() - began)))
"""


def feeding() -> Iterator[dict[str, Any]]:
    """All that a submission asks of the host, with each shipped network replaced by a constant."""
    with TemporaryDirectory() as temporary:
        folder, rates = Path(temporary), {}
        data = kit.simulate(folder / "data", 0, 50_000, seed=32).path
        for side, home in [("kit", ROOT), ("baseline", _release(folder))]:
            _python("-c", FEEDING, data, folder / side, home=home)
            rates[side] = float((folder / side).read_text())
        yield {
            "work": "feed the shipped ensemble",
            **rates,
            "unit": "events/s a core",
            "note": "0.2.0",
        }


def first_run() -> Iterator[dict[str, Any]]:
    """With nothing compiled yet, as on Kaggle and Colab. The baseline comes from git."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        earlier = _release(folder)
        three = kit.simulate(folder / "three", 0, 3).path
        commands: dict[str, list[object]] = {
            "submit, 3 events": ["submit", "--data", three, "--out"],
            "simulate, 100 events": ["simulate", "--train-events", 100, "--test-events", 0],
        }
        for work, command in commands.items():
            rates = {}
            for side, home in [("kit", ROOT), ("baseline", earlier)]:
                out = folder / f"{side}-{command[0]}"
                cache = f"{out}-cache"
                rates[side] = 60 / _python(
                    "-m", "kit", *command, out, home=home, NUMBA_CACHE_DIR=cache
                )
            yield {"work": f"a first {work}", **rates, "unit": "runs a minute", "note": "0.2.0"}


def every_command() -> Iterator[dict[str, Any]]:
    """On a small folder and a large one. A first pass, which is not reported, compiles."""
    for events, reported in [(30, False), (30, True), (20_000, True)]:
        with TemporaryDirectory() as temporary:
            data, out, model = (Path(temporary, name) for name in ("data", "out", "m.safetensors"))
            sizes = ["--train-events", 10 * events, "--test-events", events, "--seed", 31]
            commands: dict[str, list[object]] = {
                "simulate (11 times as many)": [data, *sizes],
                "submit --weights linefit": ["--data", data, "--out", out / "s.csv"],
                "check": [out / "s.csv", "--data", data],
                "submit": ["--data", data, "--out", out / "s.csv"],
                "evaluate": ["--data", data],
                "reconstruct": [data / "test/batch_661.parquet", "--out", out / "r.csv"],
                "train sensor-transformer-small": [
                    "--data",
                    data,
                    "--out",
                    model,
                    "--steps",
                    events // 128 + 1,
                ],
                "blend": [model, "--data", data, "--out", out / "blend"],
                "bundle": [out / "bundle", "--owner", "someone"],
            }
            for work, options in commands.items():
                taken = _python("-m", "kit", *work.split(" (")[0].split(), *options)
                if reported:
                    yield {"work": f"kit {work}, {events:,} events", "kit": taken, "unit": "s"}


def triage() -> Iterator[dict[str, Any]]:
    """With time for only some of the second member's work, which events get it?"""
    count, names = 16_000, ["transformer.safetensors", "dynedge.safetensors"]
    events = replace(sized_like_real(count), event_id=np.arange(count))
    members = load_candidates([kit.shipped_weights() / name for name in names], [192], draws=1)
    Predictor(average(members)).answer(events[events.counts.argsort()[-20:]])  # to compile
    whole = Predictor(average(members))
    whole.answer(events)
    first, second = (tally.seconds for tally in whole.tallies)
    answered = {}
    for side in ("kit", "baseline"):
        predictor = Predictor(average(members), triage=side == "kit")
        found = predictor.answer(events, monotonic() + first + second / 2).members[1, :, 0]
        while any(replicas.busy for replicas in predictor.replicas.values()):
            sleep(0.1)  # the batch that the deadline cut off
        answered[side] = 100 * np.isfinite(found[~np.asarray(events.unrelated)]).mean()
    yield {"work": "second opinions under a tight limit", **answered, "unit": "% of neutrinos"}
