"""Predict each candidate once, and keep its vectors on disk for the next experiment."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kit
from kit.data.events import Events
from kit.directions import score
from kit.ensemble.mix import Member
from kit.errors import KitError
from kit.files import cache_folder, writing
from kit.inference.predict import Average, Runner, View, views
from kit.models.own_code import own_code


class Prediction(NamedTuple):
    vectors: np.ndarray  # averaged over all views; zero where the model gave none
    draw_scores: np.ndarray  # of each draw by itself
    seconds_per_million: float


@dataclass
class Predictor:
    events: Events
    rotations: bool
    options: dict[str, Any]  # for the `Runner`

    def __post_init__(self) -> None:
        events, self._digest = self.events, hashlib.sha256()
        pulses = events.offsets, events.sensor, events.time, events.charge, events.auxiliary
        for array in (events.event_id, events.truth, events.geometry.xyz, *pulses):
            self._digest.update(np.ascontiguousarray(array).data)

    def __call__(self, member: Member) -> Prediction:
        runner = Runner(member.model, member.pulses, **self.options)
        digest = self._digest.copy()
        digest.update(member.path.read_bytes())
        try:
            for file in own_code(member.model.architecture):
                digest.update(Path(file).read_bytes())
        except KitError:  # a class in a notebook cell can change unseen, so it is never cached
            return self._predict(runner, member.draws)
        devices = [device for _, device in runner.replicas]
        how = member.pulses, member.draws, self.rotations, runner.dtype, runner.seed, devices
        digest.update(repr((kit.__version__, how)).encode())
        path = cache_folder() / "vectors" / f"{digest.hexdigest()[:24]}.npz"
        if not path.exists():
            prediction = self._predict(runner, member.draws)
            path.parent.mkdir(parents=True, exist_ok=True)
            with writing(path) as temporary, temporary.open("wb") as out:
                np.savez(out, **prediction._asdict())
        with np.load(path) as saved:
            return Prediction(*(saved[name][()] for name in Prediction._fields))

    def _predict(self, runner: Runner, draws: int) -> Prediction:
        events = runner.inputs.candidates(self.events)
        runner.run(events, View(), runner.rows(events, View())[:8])  # start-up is not its pace
        average, alone = Average(len(events)), np.zeros((len(events), 3))
        scores, started = [], time.monotonic()
        for view in views(draws, self.rotations):
            rows, vectors = runner.run(events, view, runner.rows(events, view))
            average.add(rows, vectors)
            if not view.sixths:
                alone[rows] = vectors
                scores.append(score(alone, events.truth))
        pace = (time.monotonic() - started) / len(events) * 1e6
        return Prediction(np.nan_to_num(average.vectors), np.array(scores), pace)
