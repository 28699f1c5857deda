"""Score an ensemble, its members and the line fit on labelled events."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kit.data.folder import DataFolder
from kit.data.splits import Selection, Split, select, split
from kit.directions import angular_error, length, to_angles
from kit.ensemble.calibration import Curve, fit_radius
from kit.ensemble.file import Weights, load_ensemble
from kit.ensemble.mix import Ensemble
from kit.errors import require_one_of, require_positive
from kit.files import PathLike, output_file, writing
from kit.inference.budget import Team
from kit.inference.diagnostics import ANGLE_RANGES, interval, overlap_ratio, with_time_noise
from kit.models.linefit import line_fit
from kit.sources import QUICK_EVENTS, Data, open_data

GROUPINGS = {"zenith": "true_zenith", "pulses": "pulses", "confidence": "confidence"}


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
        return float(self.events.error.mean())

    def overlap(self) -> dict[str, float]:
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
    batches: str | Iterable[int] | None = None,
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
    ensemble, data = load_ensemble(weights), open_data(data, QUICK_EVENTS)
    target = output_file(per_event, data.path) if per_event else None
    held = split(data, [seen for member in ensemble.members for seen in member.model.trained_on])
    selection = select(data, batches) if batches is not None else _default(data, ensemble, held)
    options = {"precision": precision, "device": device, "seed": seed}
    team, notes = Team(ensemble, **options), ensemble.has_seen(selection)
    name = "ensemble" if ensemble.members else "line fit"
    errors, columns = defaultdict(list), defaultdict(list)
    for part in selection.read_each(data, events):
        answer = team.answer(part)
        names = _distinct([member.name for member in ensemble.members])
        found = dict(zip(names, answer.members, strict=True)) | {name: answer.vectors}
        if time_noise:
            noisy = Team(ensemble, **options).answer(with_time_noise(part, time_noise, seed))
            found[f"{name}, {time_noise:g} ns of noise"] = noisy.vectors
        if ensemble.members:
            found["line fit"] = line_fit(part)
        for method, vectors in (
            found | {"plain line fit": line_fit(part, neighbours=False)}
        ).items():
            errors[method].append(angular_error(vectors, part.truth))
        values = {
            "id": part.event_id,
            "vector": answer.vectors,
            "truth": part.truth,
            "pulses": part.counts,
        }
        for column, value in values.items():
            columns[column].append(value)

    scored = {method: np.concatenate(parts) for method, parts in errors.items()}
    rows = [(*interval(error), np.median(error)) for error in scored.values()]
    table = pd.DataFrame(rows, list(scored), ["mean", "95% within", "median"])
    ids, vectors, truth, pulses = (np.concatenate(parts) for parts in columns.values())
    names = ["azimuth", "zenith", "true_azimuth", "true_zenith"]
    frame = pd.DataFrame(
        dict(zip(names, [*to_angles(vectors), *to_angles(truth)], strict=True)), ids
    )
    frame = frame.assign(error=scored[name], confidence=length(vectors), pulses=pulses)
    if ensemble.members and (fallbacks := team.line_fit_rows + team.guessed_rows):
        notes.append(f"No member answered {fallbacks:,} events; the line fit or a guess stood in.")
    if radius or target:
        curve, source = _radius(Team(ensemble, **options), data, held.fit, selection, events)
        if curve:
            frame["radius"] = curve.at(vectors)
            source += f", and holds {(frame.error <= frame.radius).mean():.1%} of these events"
        notes.append(f"The 68% error radius {source}.")
    frame.index.name = "event_id"
    if target:
        with writing(target) as temporary:
            frame.to_csv(temporary, float_format="%.6g")
    return Evaluation(data, selection, table, frame, notes)


def _default(data: DataFolder, ensemble: Ensemble, held: Split) -> Selection:
    """The report batch. Of only one or two files, all events, unless any were learnt from."""
    everything = select(data, data.batch_ids("train"))
    return (
        everything
        if len(everything.batches) < 3 and not ensemble.has_seen(everything)
        else held.report
    )


def _distinct(names: list[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name} ({i + 1})" for i, name in enumerate(names)]


def _radius(
    team: Team, data: DataFolder, fit: Selection, scored: Selection, limit: int | None
) -> tuple[Curve | None, str]:
    """The calibration that suits this data best, and where it comes from."""
    stored, origin = team.ensemble.radius, team.ensemble.fitted_on
    if stored and origin and (origin.data == data.name or fit.overlaps(scored)):
        return stored, f"was calibrated on {origin} of {origin.data}"
    if fit.overlaps(scored):
        return None, "is left out: no other labelled events are here to calibrate it on"
    events = fit.read(data, limit)
    return fit_radius(team.answer(events).vectors, events.truth), f"was calibrated on {fit}"
