"""The work around the networks: reading, the line fit, batches, the simulator and blending."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from scipy.optimize import minimize

import kit
from benchmarks.timing import seconds, sized_like_real
from kit.data.batches import length_sorted_batches
from kit.data.events import checked
from kit.ensemble.stacker import angular_metric
from kit.ensemble.weights import eliminate
from kit.simulation.events import write_batch

EVENTS = 200_000


def line_fit() -> Iterator[dict[str, Any]]:
    events = replace(sized_like_real(EVENTS), event_id=np.arange(EVENTS))
    with tempfile.TemporaryDirectory() as folder:
        data = kit.simulate(folder, 0, 1)
        write_batch(events, path := data.file("test", 661))
        meta = pd.DataFrame({"batch_id": 661, "event_id": events.event_id})
        meta.to_parquet(data.path / "test_meta.parquet")
        table = pq.read_table(path)
        by_sensor = table.sort_by([("event_id", "ascending"), ("sensor_id", "ascending")])
        for layout, stored, rows in [
            ("sorted by sensor", by_sensor, len(table)),
            ("many row groups", table, 1 << 20),
            ("one row group", table, len(table)),
        ]:
            pq.write_table(stored.combine_chunks(), path, row_group_size=rows)
            ours = seconds(lambda: kit.line_fit(data.batch("test", 661)), 3)
            theirs = seconds(lambda: pd.read_parquet(path), 3)
            row = {"kit": EVENTS / ours, "baseline": EVENTS / theirs, "unit": "events/s"}
            yield {"work": f"read and line-fit, {layout}", **row, "note": "pandas only reads"}
        reading = {"kit": EVENTS / seconds(lambda: data.batch("test", 661), 3), "unit": "events/s"}
        yield {"work": "read only", **reading, "baseline": EVENTS / theirs}
        share = seconds(lambda: checked(events), 3) / seconds(lambda: data.batch("test", 661), 3)
        rates = {"kit": EVENTS / seconds(lambda: checked(events), 3), "unit": "events/s"}
        yield {"work": "check units and flags", **rates, "note": f"{share:.1%} of reading"}


def pipeline() -> Iterator[dict[str, Any]]:
    events = sized_like_real(50_000)
    shipped = kit.load_ensemble().members[0].model.inputs
    for inputs in (kit.RECIPES["dynedge"].inputs, kit.RECIPES["dynedge-small"].inputs, shipped):

        def batches(inputs: Any = inputs) -> None:
            shown = inputs.candidates(events)
            for rows in length_sorted_batches(np.minimum(shown.counts, inputs.pulses), 32_768):
                kit.make_batch(shown, inputs, rows)

        work = f"batches of {inputs.features} features, {inputs.pulses} pulses"
        yield {"work": work, "kit": len(events) / seconds(batches), "unit": "events/s a core"}
    started = time.process_time()
    kit.simulate_events(40_000, seed=12)
    yield {
        "work": "simulator",
        "kit": 40_000 / (time.process_time() - started),
        "unit": "events/s a core",
    }


def _candidates(count: int, events: int) -> tuple[np.ndarray, np.ndarray]:
    """Made-up members in three families whose errors agree. Half the events are hopeless."""
    rng = np.random.default_rng(0)
    truth, sureness = kit.unit(rng.normal(size=(events, 3))), rng.random((events, 1)) ** 2
    seen = np.where(rng.random((events, 1)) < sureness + 0.2, truth, rng.permutation(truth))
    families = 0.25 * rng.normal(size=(3, events, 3))
    own = rng.uniform(0.1, 0.3, (count, 1, 1)) * rng.normal(size=(count, events, 3))
    vectors = (sureness + 0.05) * (seen + families[np.arange(count) % 3] + own)
    return vectors.astype(np.float32), truth


def _plain_refit(vectors: np.ndarray, truth: np.ndarray, start: np.ndarray) -> Any:
    def score(weights: np.ndarray) -> float:
        blend = np.tensordot(weights.astype(np.float32), vectors, 1)
        cosine = (blend * truth).sum(1) / np.linalg.norm(blend, axis=1)
        return np.arccos(cosine.clip(-1, 1)).mean(dtype=float)

    return minimize(score, start, method="Powell")


def blending() -> Iterator[dict[str, Any]]:
    """The plain way refits 683 times. It runs whole on a small case, and is priced on the large."""
    vectors, truth = _candidates(12, 10_000)
    started = time.perf_counter()
    members, fit = list(range(12)), _plain_refit(vectors, truth, np.ones(12))
    while len(members) > 6:
        trials = [
            _plain_refit(vectors[np.delete(members, i)], truth, np.delete(fit.x, i))
            for i in range(len(members))
        ]
        fit = min(trials, key=lambda trial: trial.fun)
        members.pop([trial is fit for trial in trials].index(True))
    theirs, (ours, score) = time.perf_counter() - started, _eliminate(vectors, truth)
    row = {"kit": 1 / ours, "baseline": 1 / theirs, "unit": "runs/s"}
    yield {
        "work": "12 candidates to 6, 10,000 events",
        **row,
        "note": f"score {score - fit.fun:+.5f}",
    }

    vectors, truth = _candidates(37, EVENTS)
    ours, _ = _eliminate(vectors, truth)
    start = _plain_refit(vectors[:7], truth, np.ones(7)).x[:6]
    cheapest = seconds(lambda: _plain_refit(vectors[:6], truth, start), 1)
    row = {"kit": 1 / ours, "baseline": 1 / (683 * cheapest), "unit": "runs/s"}
    yield {
        "work": "37 candidates to 6, 200,000 events",
        **row,
        "note": "baseline: 683 x its smallest refit",
    }


def _eliminate(vectors: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    started = time.perf_counter()
    stages = eliminate(np.ascontiguousarray(vectors.transpose(0, 2, 1)), angular_metric(truth))
    return time.perf_counter() - started, stages[-6].score
