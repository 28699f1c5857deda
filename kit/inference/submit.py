"""From a data folder to submission.csv, within a time limit."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kit.data.batch_file import check_batch
from kit.data.events import positions
from kit.ensemble.file import Weights, load_ensemble
from kit.errors import require_positive
from kit.files import PathLike, output_file
from kit.inference.budget import Tally, Team
from kit.inference.submission import write_submission
from kit.platform import on_kaggle, progress_bar
from kit.sources import QUICK_EVENTS, Data, open_data

TIME_LIMIT = 8.5 * 3600


@dataclass
class Report:
    """What ran, what was dropped, and where the time went."""

    path: str
    data: str
    simulated: bool
    events: int
    files: int
    members: list[Tally]
    line_fit_rows: int
    guessed_rows: int
    reading_seconds: float
    seconds: float
    time_limit: float

    @property
    def network_seconds(self) -> float:
        return sum(tally.seconds for tally in self.members)

    @property
    def dropped(self) -> bool:
        return any(tally.dropped or tally.extra_views_dropped for tally in self.members)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"network_seconds": self.network_seconds, "dropped": self.dropped}

    def __repr__(self) -> str:
        lines = [f"Wrote and checked {self.path}: {self.events:,} rows for {self.data}."]
        if self.members:
            width = max(len(tally.member) for tally in self.members)
            titles = ["answered", "dropped", "not finite", "extra views", "dropped", "seconds"]
            lines.append(" ".join([" " * width, *(f"{title:>11}" for title in titles)]))
            for name, *counts, seconds in (asdict(tally).values() for tally in self.members):
                cells = [f"{name:<{width}}", *(f"{n:>11,}" for n in counts), f"{seconds:>11.1f}"]
                lines.append(" ".join(cells))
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

    Each file is read once and held in memory for all members and draws.
    """
    require_positive(time_limit=time_limit)
    began = time.monotonic() - (0 if started is None else time.time() - started)
    data = open_data(data, QUICK_EVENTS, submitting=True)
    out = output_file(
        out or ("submission.csv" if on_kaggle() else "submission/submission.csv"), data.path
    )
    sizes = {batch: len(data.meta("test", batch)) for batch in data.batch_ids("test")}
    for batch in sizes:
        check_batch(data.file("test", batch))  # now, not after hours of work on the others
    ids = data.submission_ids()
    team = Team(load_ensemble(weights), precision=precision, device=device, seed=seed)

    # What is kept back for writing the file and leaving: generous, and capped for long limits.
    end = began + time_limit - (1.5 + 3e-6 * len(ids) + min(0.01 * time_limit, 120))
    answered, vectors = [np.empty(0, np.int64)], [np.empty((0, 3), np.float32)]
    left, reading = sum(sizes.values()), 0.0
    # The largest file goes first, so that start-up does not use up a small file's share.
    for batch in progress_bar(sorted(sizes, key=lambda batch: -sizes[batch]), unit="file"):
        before = time.monotonic()
        events = data.batch("test", batch)
        now = time.monotonic()
        reading += now - before
        # This file's share of what remains once every file still to come is read and line-fitted.
        spare = end - now - (now - before) * (2 * (left - len(events)) / len(events) + 0.3)
        answered.append(events.event_id)
        vectors.append(team.answer(events, now + spare * len(events) / left).vectors)
        left -= len(events)
        del events

    write_submission(out, ids, np.concatenate(vectors)[positions(ids, np.concatenate(answered))])
    counts = len(ids), len(sizes), team.tallies, team.line_fit_rows, team.guessed_rows
    times = reading, time.monotonic() - began, time_limit
    return Report(str(out), str(data), data.simulated, *counts, *times)
