"""Which labelled events train, which fit the blend, and which give the reported score."""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kit.data.events import Events, join
from kit.data.folder import DataFolder
from kit.errors import KitError

PREFERRED_HELD_OUT = [601, 602]
ALL_TENTHS = tuple(range(10))


@dataclass(frozen=True)
class Selection:
    """Some train batches of one data set, or only some tenths of their events, cut by event id."""

    data: str
    batches: tuple[int, ...]
    tenths: tuple[int, ...] = ALL_TENTHS

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Selection":
        return cls(record["data"], tuple(record["batches"]), tuple(record["tenths"]))

    def __str__(self) -> str:
        share = "" if self.tenths == ALL_TENTHS else f"{10 * len(self.tenths)}% of "
        return f"{share}batch{'es' * (len(self.batches) > 1)} {format_batches(self.batches)}"

    def overlaps(self, other: "Selection") -> bool:
        shared = set(self.batches) & set(other.batches) and set(self.tenths) & set(other.tenths)
        return self.data == other.data and bool(shared)

    def read_batch(self, data: DataFolder, batch_id: int) -> Events:
        events = data.batch("train", batch_id)
        if self.tenths == ALL_TENTHS:
            return events
        # A multiplicative hash, so that ids in regular steps still spread over all ten.
        hashed = events.event_id.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return events[np.isin((hashed >> np.uint64(32)) * 10 >> np.uint64(32), self.tenths)]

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


class Split(NamedTuple):
    train: Selection
    fit: Selection  # validates training, and fits and selects the blend
    report: Selection


def split(data: DataFolder, seen: Iterable[Selection] = ()) -> Split:
    """Hold out batches 601 and 602, else the last two, avoiding any that a model has `seen`.

    With fewer than three files, hold out two tenths of the events instead.
    """
    present = data.batch_ids("train")
    whole = Selection(data.name, tuple(present))
    if len(present) < 3:
        return Split(*(replace(whole, tenths=tenths) for tenths in [ALL_TENTHS[:8], (8,), (9,)]))
    used = {
        batch for selection in seen if selection.data == data.name for batch in selection.batches
    }
    unseen = [batch for batch in present if batch not in used]
    choices = unseen if len(unseen) >= 2 else present
    held = PREFERRED_HELD_OUT if set(PREFERRED_HELD_OUT) <= set(choices) else choices[-2:]
    rest = tuple(batch for batch in present if batch not in held)
    return Split(*(replace(whole, batches=batches) for batches in [rest, (held[0],), (held[1],)]))


def select(data: DataFolder, batches: int | str | Iterable[int]) -> Selection:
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
    return ",".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)
