"""From a data folder to a checked submission.csv, within a time limit."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kit.data.events import Events, positions, to_offsets
from kit.data.fits import line_fit
from kit.data.folder import QUICK_EVENTS, Data, DataFolder, open_data
from kit.data.geometry import Geometry
from kit.data.tables import read_csv, reading, refuse_degrees, refuse_duplicates
from kit.directions import GUESS, length, to_angles
from kit.ensemble.ensemble import Ensemble, Weights, load_ensemble
from kit.environment import on_kaggle, progress_bar
from kit.errors import KitError, announce, require_positive
from kit.files import PathLike, as_path, output_file, writing
from kit.inference.predict import STALL_SECONDS, Predictor, Tally

TIME_LIMIT = 8.5 * 3600
COMPILING_SECONDS = 30  # more than the line fit takes to compile on the slowest machine
HEADER = "event_id,azimuth,zenith"
SMALL_TEST_SET = 100  # events; with fewer, as before Kaggle's scoring run, members get a trial
# The share of the competition's events that have up to so many pulses.
SHARES = (0, 0.1, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
PULSES = (25, 40, 63, 89, 144, 219, 1_130, 9_000)


@dataclass
class Report:
    """What went wrong, what ran, what was dropped, and where the time went."""

    path: str
    data: str
    simulated: bool
    events: int
    files: int
    problems: list[str]
    members: list[Tally]
    line_fit_rows: int
    guessed_rows: int
    reading_seconds: float
    seconds: float
    time_limit: float
    seconds_per_million: float | None = None  # estimated in the trial of a small test set

    @property
    def network_seconds(self) -> float:
        return sum(tally.seconds for tally in self.members)

    @property
    def dropped(self) -> bool:
        return any(tally.dropped or tally.extra_views_dropped for tally in self.members)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"network_seconds": self.network_seconds, "dropped": self.dropped}

    def __repr__(self) -> str:
        lines = [f"WARNING: {problem}" for problem in self.problems]
        lines.append(f"Wrote and checked {self.path}: {self.events:,} rows for {self.data}.")
        if self.members:
            width = max(len(tally.member) for tally in self.members)
            titles = ["answered", "dropped", "failed", "extra views", "dropped", "seconds"]
            lines.append(" " * width + "".join(f"{title:>12}" for title in titles))
            for t in self.members:
                counts = t.answered, t.dropped, t.failed + t.not_finite, t.extra_views
                cells = "".join(f"{n:>12,}" for n in (*counts, t.extra_views_dropped))
                lines.append(f"{t.member:<{width}}{cells}{t.seconds:>12.1f}")
            lines.append(
                "Work was dropped to keep the time limit."
                if self.dropped
                else "Nothing was dropped."
            )
        lines.append(
            f"The line fit answered {self.line_fit_rows:,} events; "
            f"{self.guessed_rows:,} had no line either, and got a fixed guess."
        )
        lines.append(
            f"Took {self.seconds:,.1f} s of {self.time_limit:,.0f}: {self.network_seconds:,.1f} in "
            f"networks, {self.reading_seconds:,.1f} reading {self.files} file(s)."
        )
        if self.seconds_per_million:
            minutes = f"{self.seconds_per_million / 60:,.1f} minutes"
            fit = "within" if self.seconds_per_million < self.time_limit else "MORE than"
            lines.append("Each member passed a trial on full-size batches.")
            lines.append(f"A million events would take about {minutes} here: {fit} the limit.")
        if self.seconds > self.time_limit:
            lines.append("WARNING: the limit was too short even to start up, read and write.")
        return "\n".join(lines)


def submit(
    data: Data = None,
    weights: Weights = None,
    out: PathLike | None = None,
    time_limit: float = TIME_LIMIT,
    *,
    started: float | None = None,
    precision: str = "auto",
    device: str = "auto",
    seed: int = 0,
) -> Report:
    """Answer every test event within `time_limit` seconds of `started`, a `time.time()` (or now).

    A bad pulse, file or member costs only its own answers. On a test set of under 100 events, each
    member also gets a trial at full size; if one fails, the file is written and an error is raised.
    """
    require_positive(time_limit=time_limit)
    began = time.monotonic() - (0 if started is None else time.time() - started)
    data, ensemble = open_data(data, QUICK_EVENTS, submitting=True), load_ensemble(weights)
    default = "submission.csv" if on_kaggle() else "submission/submission.csv"
    out = output_file(default if out is None else out, data.path, *ensemble.files)
    ids = data.submission_ids()
    sizes = {batch: len(data.meta("test", batch)) for batch in data.listed("test")}
    options: dict[str, Any] = {"precision": precision, "device": device, "seed": seed}
    predictor, vectors = Predictor(ensemble, triage=True, **options), np.tile(GUESS, (len(ids), 1))

    # What is kept back for writing the file and leaving: generous, and capped for long limits.
    spare = min(0.01 * time_limit, 120)
    end = began + time_limit - (1.5 + 3e-6 * len(ids) + spare)
    later, reading_seconds, unreadable, sample = sum(sizes.values()), 0.0, {}, None
    data.notes.clear()
    # The largest file goes first, so that start-up does not use up a small file's share.
    for batch in progress_bar(sorted(sizes, key=lambda batch: -sizes[batch]), unit="file"):
        before, later = time.monotonic(), later - sizes[batch]
        try:
            events = _read(data, batch)
        except KitError as error:
            unreadable[str(error)] = sizes[batch]
            predictor.guessed_rows += sizes[batch]
            continue
        reading_seconds += (taken := time.monotonic() - before)
        if sample is None:
            if spare < COMPILING_SECONDS:
                line_fit(events[:1])  # if it has to be compiled, then now and not at the deadline
            sample = events if len(ids) < SMALL_TEST_SET else events[[]]
        # Every file still to come must be read, and may have to be line-fitted.
        found = predictor.answer(events, end - taken * (2 * later / len(events) + 0.3), later)
        rows = positions(events.event_id, ids)
        vectors[rows[rows >= 0]] = found.vectors[rows >= 0]
        del events, found
    if unreadable and sample is None:
        raise KitError(f"No test file can be read. {next(iter(unreadable))}")
    write_submission(out, ids, vectors)

    failures, untried, pace = list[str](), list[str](), None
    if ensemble.networks and sample:
        if any(t.error or t.not_finite or t.stalled >= STALL_SECONDS for t in predictor.tallies):
            failures = predictor.problems
        elif not any(tally.dropped for tally in predictor.tallies):
            failures, untried = _trial(ensemble, sample, end, options)
            if not (failures or untried):
                pace = seconds_per_million(ensemble, data.geometry, end, **options)
    lost = [f"{error} Its {n:,} events got a fixed guess." for error, n in unreadable.items()]
    report = Report(
        path=str(out), data=str(data), simulated=data.simulated, events=len(ids), files=len(sizes),
        problems=[*lost, *data.notes, *predictor.problems, *untried], members=predictor.tallies,
        line_fit_rows=predictor.line_fit_rows, guessed_rows=predictor.guessed_rows,
        reading_seconds=reading_seconds, seconds=time.monotonic() - began, time_limit=time_limit,
        seconds_per_million=pace,
    )  # fmt: skip
    if failures:
        announce(str(report))
        raise KitError(f"{out} is written, but a member has failed. {' '.join(failures)}")
    return report


def _read(data: DataFolder, batch: int) -> Events:
    try:
        return data.batch("test", batch)
    except KitError:
        with suppress(KitError):  # if this fails too, the first error names the cause
            return data.batch("test", batch, skip_bad=True)
        raise


def _trial(
    ensemble: Ensemble, sample: Events, end: float, options: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Failures on full batches or against a CPU in float32; and members that ran out of time."""
    failures, untried = [], []
    for member in ensemble.networks:
        alone = Ensemble([replace(member, draws=1, lengths=None)], [[1.0]])
        predictor = Predictor(alone, **options)
        for pulses in (member.pulses, min(member.pulses, 16)):  # the longest events, and the most
            counts = np.full(max(predictor.tokens // pulses, 1), pulses)
            predictor.answer(_made_up(counts, sample.geometry, noise=0), end)
        (tally,) = predictor.tallies
        if tally.error or tally.not_finite or tally.stalled >= STALL_SECONDS:
            failures += [f"On full-size batches, {problem}" for problem in predictor.problems]
            continue
        if tally.dropped:
            untried.append(f"{member.name} did not finish its trial within the time limit.")
            continue
        reference = Predictor(alone, options["seed"], precision="float32", device="cpu")
        found, expected = (p.answer(sample, end).members[0] for p in (predictor, reference))
        apart = length(found - expected) / (length(expected) + 0.1)
        if np.isfinite(apart).any() and (typical := np.nanmedian(apart)) > 0.1:
            failures.append(f"{member.name}'s answers differ by {typical:.0%} from a CPU's.")
    return failures, untried


def seconds_per_million(
    ensemble: Ensemble, geometry: Geometry, deadline: float = np.inf, **options: Any
) -> float | None:
    """The ensemble's time for events of the competition's sizes; None if time ran out."""
    predictor, count = Predictor(ensemble, **options), 50
    predictor.answer(_made_up(np.array(PULSES[-1:]), geometry, noise=35), deadline)  # to compile
    while True:
        shares = (np.arange(count) + 0.5) / count
        sizes = np.exp(np.interp(shares, SHARES, np.log(PULSES)))
        events, began = _made_up(sizes.astype(int), geometry, noise=35), time.monotonic()
        predictor.answer(events, deadline)
        if any(t.dropped or t.extra_views_dropped for t in predictor.tallies):
            return None
        if (taken := time.monotonic() - began) > 0.5 or count > predictor.tokens / 8:
            return taken / count * 1e6
        count *= 4


def _made_up(counts: np.ndarray, geometry: Geometry, noise: int) -> Events:
    """Events of these sizes: light on neighbouring sensors, and `noise` pulses anywhere."""
    rng, offsets = np.random.default_rng(0), to_offsets(counts)
    place = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
    auxiliary = place >= np.maximum(counts - noise, 8).repeat(counts)
    first = rng.integers(len(geometry), size=len(counts)).repeat(counts)
    lit = first + (place**0.72 if noise else place)  # a real event has several pulses to a sensor
    sensor = np.where(auxiliary, rng.integers(len(geometry), size=len(place)), lit.astype(int))
    times = np.where(auxiliary, rng.integers(6_000, 16_000, len(place)), 9_875 + 30 * place**0.7)
    sensor, times = sensor % len(geometry), times.astype(np.float32)
    order = np.lexsort((sensor, times, offsets[1:].repeat(counts)))  # so that no sort is compiled
    pulses = sensor[order], times[order], rng.uniform(0.5, 2, len(place)), auxiliary[order]
    return Events(np.arange(len(counts)), offsets, *pulses, geometry)


def write_submission(path: Path, event_id: np.ndarray, vectors: np.ndarray) -> None:
    """The file takes its name only once it has been read back and checked."""
    angles = (np.floor(angle * 1e7) / 1e7 for angle in to_angles(vectors))  # down, to stay in range
    table = pa.table([event_id, *angles], HEADER.split(","))
    with writing(path, keep_old=True) as temporary:
        with temporary.open("wb") as file:
            file.write(f"{HEADER}\n".encode())
            pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=False))
        _check(temporary, event_id)


def check(path: PathLike, data: Data = None) -> int:
    """The number of rows, if the file is a valid submission for this data; else a `KitError`."""
    return _check(as_path(path), open_data(data, QUICK_EVENTS, submitting=True).submission_ids())


def _check(path: Path, wanted: np.ndarray) -> int:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        header = file.readline(200).rstrip("\r\n").replace('"', "")
    if header != HEADER:
        hint = " It has an index column; save with index=False." if header.endswith(HEADER) else ""
        raise KitError(f"{path}: the first line must be {HEADER}, not {header!r}.{hint}")
    types: dict[str, Any] = {"event_id": np.int64, "azimuth": np.float64, "zenith": np.float64}
    table = read_csv(path, types, skip_empty_rows=False)
    ids = table["event_id"]
    refuse_degrees(path, table["azimuth"], table["zenith"])
    if not np.array_equal(ids, wanted):
        refuse_duplicates(path, "event_id", ids)
        lost, stray = wanted[positions(wanted, ids) < 0], ids[positions(ids, wanted) < 0]
        if len(lost):
            raise KitError(f"{path} has no row for {len(lost):,} events, such as {lost[0]}.")
        if len(stray):
            raise KitError(f"{path} has a row for event {stray[0]}, which is not a test event.")
    return len(ids)
