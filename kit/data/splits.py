"""Which labelled events train, fit the blend and give the score; and which a model has seen."""

import base64
import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kit.data.events import Events, join
from kit.data.folder import COMPETITION, Data, DataFolder, open_data
from kit.errors import KitError

PREFERRED_HELD_OUT = [601, 602]
ALL_TENTHS = tuple(range(10))
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # a factor that spreads numbers in regular steps evenly

BatchIds = int | str | Iterable[int]


@dataclass(frozen=True)
class Selection:
    """Some train batches of one data set, or only some tenths of their events, cut by event id.

    A `sample` of the events' fingerprints lets them be recognised later, under any name.
    """

    data: str
    batches: tuple[int, ...]
    tenths: tuple[int, ...] = ALL_TENTHS
    sample: str = field(default="", repr=False)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Selection":
        batches, tenths = tuple(record["batches"]), tuple(record["tenths"])
        return cls(record["data"], batches, tenths, record.get("sample", ""))

    def __str__(self) -> str:
        share = "" if self.tenths == ALL_TENTHS else f"{10 * len(self.tenths)}% of "
        noun = "batches" if len(self.batches) > 1 else "batch"
        return f"{share}{noun} {format_batches(self.batches)}"

    def overlaps(self, other: "Selection") -> bool:
        """By name and number alone."""
        shared = set(self.batches) & set(other.batches) and set(self.tenths) & set(other.tenths)
        return self.data == other.data and bool(shared)

    def holds(self, event_id: np.ndarray) -> np.ndarray:
        tenth = (event_id.astype(np.uint64) * SCRAMBLE >> np.uint64(32)) * 10 >> np.uint64(32)
        return np.isin(tenth, self.tenths)

    def sampled(self, data: DataFolder, size: int = 4_096) -> "Selection":
        """With a sample of about `size` fingerprints: the lowest, 16 at least, of each batch."""
        lowest = []
        for batch_id in self.batches:
            meta = data.meta("train", batch_id)
            own = _fingerprints(meta)[self.holds(meta["event_id"])]
            lowest.append(np.sort(own)[: max(size // len(self.batches), 16)].astype("<u8"))
        return replace(self, sample=base64.b64encode(np.concatenate(lowest).data).decode())

    def shares_events(self, data: DataFolder, learnt: "Selection") -> bool | None:
        """Is any of these events among those `learnt`? None if that cannot be known."""
        if not learnt.sample:  # the name of simulated data says what it holds; no other's does
            same_numbers = self.overlaps(learnt)
            return None if same_numbers and data.name == COMPETITION else same_numbers
        sample = np.frombuffer(base64.b64decode(learnt.sample), "<u8")
        for batch_id in self.batches:
            meta = data.meta("train", batch_id)
            found = meta["event_id"][np.isin(_fingerprints(meta), sample, kind="sort")]
            if self.holds(found).any() or (len(found) and set(self.tenths) & set(learnt.tenths)):
                return True
        return False

    def read_batch(self, data: DataFolder, batch_id: int) -> Events:
        """Events that the file lacks are left out, and counted."""
        events = data.batch("train", batch_id)
        wanted = self.holds(events.event_id)
        if missing := (events.counts == 0).sum():
            path = data.file("train", batch_id)
            data.note(f"{path} has no pulses for {missing:,} of its events. They are left out.")
        return events[wanted & (events.counts > 0)] if missing or not wanted.all() else events

    def read_each(self, data: DataFolder, limit: int | None = None) -> Iterator[Events]:
        """A batch at a time, up to `limit` events in all."""
        total = 0
        for batch_id in self.batches:
            if limit is None or total < limit:
                events = self.read_batch(data, batch_id)
                if limit is not None and total + len(events) > limit:
                    events = copy.deepcopy(events[: limit - total])  # a view would keep it all
                total += len(events)
                yield events
        if not total:
            raise KitError(f"{data.path} has too few labelled events: {self} is empty.")

    def read(self, data: DataFolder, limit: int | None = None) -> Events:
        return join(list(self.read_each(data, limit)))


def _fingerprints(meta: np.ndarray) -> np.ndarray:
    """An event is known by its label, whose 64 bits no other shares and no renaming alters."""
    labels = np.stack([meta["azimuth"], meta["zenith"]], axis=1).view("<u8")[:, 0]
    if len(np.unique(labels[:100])) < 0.9 * len(labels[:100]):  # as from a source in a fixed place
        labels ^= meta["event_id"].astype(np.uint64)
    return labels * SCRAMBLE


def leaks(
    data: DataFolder, scored: Selection, learners: Mapping[str, list[Selection | None]]
) -> list[str]:
    """A warning for each learner whose score on these events is not held out, or may not be."""
    warnings = []
    for name, learnt in learners.items():
        found = [scored.shares_events(data, seen) if seen else None for seen in learnt]
        if any(found):
            warnings.append(f"{name} was trained on these events ({scored}): its score is too good")
        elif None in found:
            why = "is unknown" if None in learnt else "is known only by batch number"
            warnings.append(f"what {name} was trained on {why}, so {scored} may not be held out")
    return [f"WARNING: {warning}." for warning in warnings]


class Split(NamedTuple):
    """Three selections of a folder's labelled events."""

    train: Selection
    fit: Selection  # validates training, and fits and selects the blend
    report: Selection

    def __repr__(self) -> str:
        return f"Split(train: {self.train}; fit: {self.fit}; report: {self.report})"


def split(data: Data, seen: Iterable[Selection] = ()) -> Split:
    """Hold out batches 601 and 602, else the last two, passing over any that a model has `seen`.

    With fewer than three files, hold out two tenths of the events instead.
    """
    data, learnt = open_data(data), list(seen)
    present = data.batch_ids("train")
    whole = Selection(data.name, tuple(present))
    if len(present) < 3:
        return Split(*(replace(whole, tenths=tenths) for tenths in [ALL_TENTHS[:8], (8,), (9,)]))

    def is_unseen(batch_id: int) -> bool:
        batch = replace(whole, batches=(batch_id,))
        return all(batch.shares_events(data, selection) is False for selection in learnt)

    usual = PREFERRED_HELD_OUT if set(PREFERRED_HELD_OUT) <= set(present) else present[-2:]
    held = usual
    if not all(map(is_unseen, usual)):
        held = sorted(islice(filter(is_unseen, reversed(present)), 2)) or usual
    train = replace(whole, batches=tuple(batch for batch in present if batch not in held))
    if len(held) == 1:
        halves = ALL_TENTHS[:5], ALL_TENTHS[5:]
        return Split(train, *(Selection(data.name, tuple(held), half) for half in halves))
    return Split(train, *(replace(whole, batches=(batch,)) for batch in held))


def select(data: DataFolder, batches: BatchIds) -> Selection:
    """Batches given as numbers, or as text such as "1-100,105"."""
    if isinstance(batches, Iterable) and not isinstance(batches, str):
        batches = ",".join(map(str, batches))
    wanted = parse_batches(str(batches))
    missing = sorted(set(wanted) - set(data.batch_ids("train")))
    if missing:
        raise KitError(f"{data.path} lacks train batch {format_batches(missing)}.")
    return Selection(data.name, tuple(wanted))


def parse_batches(text: str) -> list[int]:
    batches: set[int] = set()
    for piece in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise KitError(f"Cannot read the batches {text!r}; write them like 601 or 1-100,105.")
        batches.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(batches)


def format_batches(batches: Iterable[int]) -> str:
    ids = np.array(sorted(batches))
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if len(ids) else []
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
