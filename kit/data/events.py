"""Many events in a few flat arrays."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kit.data.geometry import Geometry
from kit.errors import KitError

if TYPE_CHECKING:
    import pandas as pd

PULSE_FIELDS = ("sensor", "time", "charge", "auxiliary")


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """Event i owns the pulses from `offsets[i]` up to `offsets[i + 1]`, in time order.

    Indexing by a number, a slice, a mask or a list of positions gives `Events` again.
    """

    event_id: np.ndarray
    offsets: np.ndarray
    sensor: np.ndarray
    time: np.ndarray  # ns
    charge: np.ndarray  # photoelectrons
    auxiliary: np.ndarray
    geometry: Geometry
    direction: np.ndarray | None = None  # the labels, as unit vectors
    unrelated: np.ndarray | None = None  # simulation only: the label's neutrino left no light
    one_per_sensor: bool = False  # see kit/data/first_light.py

    def __len__(self) -> int:
        return len(self.event_id)

    def __repr__(self) -> str:
        return f"Events({len(self):,} events, {len(self.time):,} pulses)"

    @property
    def counts(self) -> np.ndarray:
        """The number of pulses in each event."""
        return np.diff(self.offsets)

    @property
    def truth(self) -> np.ndarray:
        """The labels, for code that cannot go on without them."""
        if self.direction is None:
            raise KitError("These events have no labels; use a batch of the train split.")
        return self.direction

    def __getitem__(self, index: int | slice | np.ndarray | list[int]) -> "Events":
        rows = np.atleast_1d(np.arange(len(self))[index])
        offsets, pulses = gather_ranges(self.offsets[rows], self.counts[rows])
        return replace(
            self,
            event_id=self.event_id[rows],
            offsets=offsets,
            direction=None if self.direction is None else self.direction[rows],
            unrelated=None if self.unrelated is None else self.unrelated[rows],
            **{name: getattr(self, name)[pulses] for name in PULSE_FIELDS},
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row per pulse, with its sensor's position: for looking at a few events."""
        import pandas as pd

        x, y, z = self.geometry.xyz[self.sensor].astype(float).T
        columns = {
            "sensor_id": self.sensor,
            "x": x,
            "y": y,
            "z": z,
            "time": self.time.astype(float),
            "charge": self.charge.astype(float),
            "auxiliary": self.auxiliary,
        }
        return pd.DataFrame(columns, pd.Index(self.event_id.repeat(self.counts), name="event_id"))


def to_offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def gather_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Lay ranges end to end: their new offsets, and the index that gathers them."""
    offsets = to_offsets(counts)
    shifts = starts - offsets[:-1]
    moved = shifts[counts > 0]
    if len(moved) and moved.min() == moved.max():  # already end to end, so a view will do
        return offsets, slice(moved[0], moved[0] + offsets[-1])
    return offsets, np.repeat(shifts, counts) + np.arange(offsets[-1])


def positions(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of `ids` stands in `among`, or -1."""
    if not len(among):
        return np.full(len(ids), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.searchsorted(among, ids, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == ids, found, -1)


def join(parts: list[Events]) -> Events:
    """Several sets of events from one folder as one."""
    if len(parts) == 1:
        return parts[0]
    names = ["event_id", *PULSE_FIELDS, "direction", "unrelated"]
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in names
        if getattr(parts[0], name) is not None
    }
    return replace(parts[0], offsets=to_offsets(np.hstack([p.counts for p in parts])), **joined)
