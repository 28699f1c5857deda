"""Score an ensemble, its members and the line fit on labelled events, and look past the mean."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kit.data import splits
from kit.data.events import Events
from kit.data.fits import line_fit
from kit.data.folder import QUICK_EVENTS, Data, DataFolder, open_data
from kit.data.splits import BatchIds, Selection, leaks, select
from kit.directions import angular_error, length, to_angles
from kit.ensemble.ensemble import Weights, load_ensemble
from kit.ensemble.sky import Calibration, Sky, calibrate
from kit.errors import require_one_of, require_positive
from kit.files import PathLike, output_file, writing
from kit.inference.predict import Predictor

GROUPINGS = {"zenith": "true_zenith", "pulses": "pulses", "confidence": "confidence"}
GROUPINGS |= {"energy": "energy"}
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
        """The error in equally full groups of "zenith", "pulses", "confidence" or "energy"."""
        require_one_of("grouping", what, [k for k, v in GROUPINGS.items() if v in self.events])
        values = self.events[GROUPINGS[what]]
        group = np.ceil(values.rank(pct=True) * groups)
        table = self.events.error.groupby(group).agg(["mean", "median", "sem", "size"])
        return table.set_index(values.groupby(group).median().rename(what))

    def by_energy(self) -> pd.DataFrame | None:
        """The median error in degrees in each factor of ten, if the meta file has an energy."""
        if "energy" not in self.events or not (known := self.events.energy > 0).any():
            return None
        decade = 10 ** np.floor(np.log10(self.events.energy[known].astype(float)))
        errors = np.degrees(self.events.error[known]).groupby(decade.rename("energy from"))
        return errors.agg(["median", "size"]).set_axis(["median degrees", "events"], axis=1)

    def to_json(self) -> dict[str, Any]:
        energies = self.by_energy()
        return {
            "data": str(self.data),
            "simulated": self.data.simulated,
            "selection": str(self.selection),
            "events": len(self.events),
            "score": self.score,
            "methods": self.table.to_dict("index"),
            "overlap": self.overlap(),
            "by_energy": None if energies is None else energies.reset_index().to_dict("records"),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        title = f"Error in radians on {len(self.events):,} {self.data}, {self.selection}:"
        overlap = ", ".join(f"{angle} {ratio:.3f}" for angle, ratio in self.overlap().items())
        shown = self.table.rename(columns={"95% within": "± (95%)"})
        table = shown.to_string(float_format="{:.4f}".format)
        if (energies := self.by_energy()) is not None:
            table += "\n" + energies.reset_index().to_string(
                index=False, float_format="{:g}".format
            )
        return "\n".join([title, table, f"Overlap ratio: {overlap}.", *self.notes])


def evaluate(
    data: Data = None,
    weights: Weights = None,
    batches: BatchIds | None = None,
    *,
    split: str = "train",
    events: int | None = None,
    time_noise: float | None = None,
    radius: bool = False,
    per_event: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
    seed: int = 0,
) -> Evaluation:
    """By default on the held-out report batch, or on up to `events` of it.

    With `split="test"`, on all test events, if they have labels. `time_noise` adds a score with
    that many ns of noise on every pulse time. `radius` adds each event's error radii and
    background; so does `per_event`, which also writes the events' table as CSV.
    """
    require_positive(events=events, time_noise=time_noise)
    data, ensemble = open_data(data, QUICK_EVENTS), load_ensemble(weights)
    target = output_file(per_event, data.path, *ensemble.files) if per_event else None
    require_one_of("split", split, ("train", "test"))
    data = DataFolder(data.path, labelled="test") if split == "test" else data
    data.notes.clear()
    held = splits.split(data, [seen for m in ensemble.members for seen in m.model.trained_on])
    selection = select(data, data.batch_ids("train") if batches is None else batches)
    # Of only one or two files, all events are scored, unless any were learnt from.
    learnt: Any = {name: [*filter(None, seen)] for name, seen in ensemble.learners.items()}
    unnamed = batches is None and split == "train"
    if unnamed and (len(selection.batches) > 2 or leaks(data, selection, learnt)):
        selection = held.report
    options: dict[str, Any] = {"precision": precision, "device": device, "seed": seed}
    spare, origin, related = Predictor(ensemble, **options), "", []
    if radius or target:
        calibration, origin = _calibration(spare, data, held.fit, selection, events)
        ensemble = replace(ensemble, calibration=calibration)
    predictor = Predictor(ensemble, sky=bool(origin), **options)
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
        frame["pulses"] = part.counts
        if "energy" in part.meta:
            frame["energy"] = part.meta["energy"]
        if answer.sky:
            frame["radius"] = answer.sky.with_background().radii(answer.vectors, 0.68)[:, 0]
            frame = frame.assign(**uncertainty(answer.sky, answer.vectors))
        related += [] if part.unrelated is None else [~part.unrelated]
        frames.append(frame)

    scored, frame = pd.concat(errors), pd.concat(frames)
    rows = [(*interval(scored[method].to_numpy()), scored[method].median()) for method in scored]
    table = pd.DataFrame(rows, list(scored), ["mean", "95% within", "median"])
    table["median degrees"] = np.degrees(table["median"])
    notes = [*leaks(data, selection, ensemble.learners), *data.notes, *predictor.problems]
    notes += predictor.stand_ins
    if origin:
        notes.append(f"The error radii {origin}.")
    if "radius" in frame:
        notes += _coverage(frame, np.concatenate(related) if related else None)
    if target:
        with writing(target, keep_old=True) as temporary:
            frame.to_csv(temporary, float_format="%.6g")
    return Evaluation(data, selection, table, frame, notes)


def uncertainty(sky: Sky, vectors: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that say how sure each answer is."""
    radius_68, radius_90 = sky.radii(vectors, [0.68, 0.9]).T
    return {"radius_68": radius_68, "radius_90": radius_90, "background": sky.background}


def _calibration(
    predictor: Predictor, data: DataFolder, fit: Selection, scored: Selection, limit: int | None
) -> tuple[Calibration | None, str]:
    """The calibration that suits this data best, if one is needed, and where radii come from."""
    stored, origin = predictor.ensemble.calibration, predictor.ensemble.fitted_on
    if predictor.ensemble.has_own_sky:
        return None, "are the weights' own"
    if stored and stored.background and origin and fit.shares_events(data, origin):
        return stored, f"were calibrated on {fit}"
    if not fit.overlaps(scored):
        events = fit.read(data, limit)
        vectors = predictor.answer(events).vectors
        return calibrate(vectors, events.truth), f"were calibrated on {fit}"
    if stored:
        return stored, "were calibrated on OTHER DATA, as no further labelled events are here"
    return None, "are left out: no other labelled events are here to calibrate them on"


def _coverage(frame: pd.DataFrame, related: np.ndarray | None) -> list[str]:
    """How often the radii hold the truth. Only a simulation knows which events are background."""
    whole = (frame.error <= frame.radius).mean()
    some, which = frame, "all events, any background among them"
    if related is not None and related.any():
        some, which = frame[related], "the events that are not background"
    held = [(some.error <= some[name]).mean() for name in ("radius_68", "radius_90")]
    return [
        f"radius_68 and radius_90 hold {held[0]:.1%} and {held[1]:.1%} of {which}.",
        f"radius, which allows for background, holds {whole:.1%} of all events.",
    ]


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
