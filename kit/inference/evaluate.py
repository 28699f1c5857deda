"""Score an ensemble, its members and the line fit on labelled events, and look past the mean."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kit.data.events import Events
from kit.data.fits import line_fit
from kit.data.folder import QUICK_EVENTS, Data, DataFolder, open_data
from kit.data.splits import BatchIds, Selection, leaks, select, split
from kit.directions import angular_error, length, to_angles
from kit.ensemble.ensemble import Curve, Weights, load_ensemble
from kit.errors import require_one_of, require_positive
from kit.files import PathLike, output_file, writing
from kit.inference.predict import Predictor

GROUPINGS = {"zenith": "true_zenith", "pulses": "pulses", "confidence": "confidence"}
ANGLE_RANGES = {"azimuth": (0, 2 * np.pi), "zenith": (0, np.pi)}
OVERLAP_BINS = 50


@dataclass
class Evaluation:
    """`table` has a row per method. `events` has a row per event, for the ensemble."""

    data: DataFolder
    selection: Selection
    table: pd.DataFrame
    events: pd.DataFrame
    notes: list[str]

    @property
    def score(self) -> float:
        """The ensemble's mean angular error, in radians."""
        return float(self.events.error.mean())

    def overlap(self) -> dict[str, float]:
        """For each angle, how much of the true histogram the predicted one covers."""
        return {a: overlap_ratio(self.events[a], self.events[f"true_{a}"], a) for a in ANGLE_RANGES}

    def by(self, what: str, groups: int = 10) -> pd.DataFrame:
        """The error in equally full groups of "zenith", "pulses" or "confidence"."""
        require_one_of("grouping", what, GROUPINGS)
        values = self.events[GROUPINGS[what]]
        group = np.ceil(values.rank(pct=True) * groups)
        table = self.events.error.groupby(group).agg(["mean", "median", "sem", "size"])
        return table.set_index(values.groupby(group).median().rename(what))

    def to_json(self) -> dict[str, Any]:
        return {
            "data": str(self.data),
            "simulated": self.data.simulated,
            "selection": str(self.selection),
            "events": len(self.events),
            "score": self.score,
            "methods": self.table.to_dict("index"),
            "overlap": self.overlap(),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        title = f"Error in radians on {len(self.events):,} {self.data}, {self.selection}:"
        overlap = ", ".join(f"{angle} {ratio:.3f}" for angle, ratio in self.overlap().items())
        table = self.table.to_string(float_format="{:.4f}".format)
        return "\n".join([title, table, f"Overlap ratio: {overlap}.", *self.notes])


def evaluate(
    data: Data = None,
    weights: Weights = None,
    batches: BatchIds | None = None,
    *,
    events: int | None = None,
    time_noise: float | None = None,
    radius: bool = False,
    per_event: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
    seed: int = 0,
) -> Evaluation:
    """By default on the held-out report batch, or on up to `events` of it.

    `time_noise` adds a score with that many ns of noise on every pulse time. `radius` adds each
    event's 68% error radius; so does `per_event`, which also writes the events' table as CSV.
    """
    require_positive(events=events, time_noise=time_noise)
    data, ensemble = open_data(data, QUICK_EVENTS), load_ensemble(weights)
    target = output_file(per_event, data.path, *ensemble.files) if per_event else None
    data.notes.clear()
    held = split(data, [seen for member in ensemble.members for seen in member.model.trained_on])
    selection = select(data, data.batch_ids("train") if batches is None else batches)
    # Of only one or two files, all events are scored, unless any were learnt from.
    learnt: Any = {name: [*filter(None, seen)] for name, seen in ensemble.learners.items()}
    if batches is None and (len(selection.batches) > 2 or leaks(data, selection, learnt)):
        selection = held.report
    options: dict[str, Any] = {"precision": precision, "device": device, "seed": seed}
    predictor, spare = Predictor(ensemble, **options), Predictor(ensemble, **options)
    names = [member.name for member in ensemble.members]
    names = [n if names.count(n) == 1 else f"{n} ({i})" for i, n in enumerate(names, 1)]
    name, errors, frames = "ensemble" if names else "line fit", [], []
    for part in selection.read_each(data, events):
        answer = predictor.answer(part)
        found = dict(zip(names, answer.members, strict=True)) | {name: answer.vectors}
        if time_noise:
            noisy = spare.answer(with_time_noise(part, time_noise, seed))
            found[f"{name}, {time_noise:g} ns of noise"] = noisy.vectors
        if names:
            found["line fit"] = line_fit(part)
        found["plain line fit"] = line_fit(part, neighbours=False)
        errors.append(pd.DataFrame({m: angular_error(v, part.truth) for m, v in found.items()}))
        frame = pd.DataFrame(index=pd.Index(part.event_id, name="event_id"))
        frame["azimuth"], frame["zenith"] = to_angles(answer.vectors)
        frame["true_azimuth"], frame["true_zenith"] = to_angles(part.truth)
        frame["error"], frame["confidence"] = errors[-1][name].to_numpy(), length(answer.vectors)
        frames.append(frame.assign(pulses=part.counts))

    scored, frame = pd.concat(errors), pd.concat(frames)
    rows = [(*interval(scored[method].to_numpy()), scored[method].median()) for method in scored]
    table = pd.DataFrame(rows, list(scored), ["mean", "95% within", "median"])
    notes = [*leaks(data, selection, ensemble.learners), *data.notes, *predictor.problems]
    if names and (fallbacks := predictor.line_fit_rows + predictor.guessed_rows):
        notes.append(f"No member answered {fallbacks:,} events; the line fit or a guess stood in.")
    if radius or target:
        curve, source = _radius(spare, data, held.fit, selection, events)
        if curve:
            frame["radius"] = np.interp(frame.confidence, *curve)
            source += f", and holds {(frame.error <= frame.radius).mean():.1%} of these events"
        notes.append(f"The 68% error radius {source}.")
    if target:
        with writing(target, keep_old=True) as temporary:
            frame.to_csv(temporary, float_format="%.6g")
    return Evaluation(data, selection, table, frame, notes)


def _radius(
    predictor: Predictor, data: DataFolder, fit: Selection, scored: Selection, limit: int | None
) -> tuple[Curve | None, str]:
    """The calibration that suits this data best, and where it comes from."""
    from kit.ensemble.stacker import fit_radius

    stored, origin = predictor.ensemble.radius, predictor.ensemble.fitted_on
    if stored and origin and fit.shares_events(data, origin):
        return stored, f"was calibrated on {fit}"
    if not fit.overlaps(scored):
        events = fit.read(data, limit)
        return fit_radius(
            predictor.answer(events).vectors, events.truth
        ), f"was calibrated on {fit}"
    if stored:
        return stored, "was calibrated on OTHER DATA, as no further labelled events are here"
    return None, "is left out: no other labelled events are here to calibrate it on"


def interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and the half-width of its 95% confidence interval."""
    return float(values.mean()), float(1.96 * values.std() / np.sqrt(max(len(values) - 1, 1)))


def overlap_ratio(predicted: np.ndarray, true: np.ndarray, angle: str) -> float:
    """The share of the true angles' histogram that the predicted angles' histogram covers."""
    ours, _ = np.histogram(predicted, OVERLAP_BINS, ANGLE_RANGES[angle])
    theirs, _ = np.histogram(true, OVERLAP_BINS, ANGLE_RANGES[angle])
    return float(np.minimum(ours, theirs).sum() / theirs.sum())


def with_time_noise(events: Events, nanoseconds: float, seed: int = 0) -> Events:
    """Every pulse's time moved at random, as the hosts did to test the winners' robustness."""
    noise = np.random.default_rng(abs(seed)).standard_normal(len(events.time), np.float32)
    return replace(events, time=events.time + np.float32(nanoseconds) * noise)
