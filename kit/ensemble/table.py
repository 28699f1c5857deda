"""A member that is no model, but a table of answers that someone has already worked out."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kit.data import tables
from kit.data.events import positions
from kit.data.splits import Selection
from kit.directions import length, to_vectors
from kit.errors import KitError

# GraphNeT's names for predictions come first: beside those, azimuth and zenith are the labels.
PREDICTED: list[tuple[str, ...]] = [(f"azimuth{end}", f"zenith{end}") for end in ("_pred", "_reco")]
PREDICTED += [
    tuple(f"{start}{axis}{end}" for axis in "xyz")
    for start in ("direction_", "dir_")
    for end in ("_pred", "")
]
PLAIN = [("azimuth", "zenith"), ("x", "y", "z")]
RADIUS_OF_A_GUESS = np.arccos(1 - 2 * 0.68)


class Table:
    """Vectors by event id, from a CSV or parquet file of angles or of vectors."""

    def __init__(self, path: Path) -> None:
        names = set(tables.find_header(path, ["event_id", "event_no"])[0])
        predicted, plain = ([c for c in group if {*c} <= names] for group in (PREDICTED, PLAIN))
        if not predicted and len(plain) != 1:
            raise KitError(f"{path} needs the columns azimuth and zenith, or x, y and z; not both.")
        found, key = (predicted or plain)[0], "event_id" if "event_id" in names else "event_no"
        doubts = [name for name in ("radius_68", "background") if name in names]
        types: dict[str, Any] = {key: tables.WHOLE} | dict.fromkeys([*found, *doubts], pa.float64())
        chunks = [chunk for _, chunk in tables.table_chunks(path, types)]
        if not chunks:
            raise KitError(f"{path} has no rows.")
        table = pa.concat_tables(chunks)
        event_id = tables.numbers(path, key, table[key].combine_chunks(), np.int64)
        tables.refuse_duplicates(path, key, event_id)
        columns = {name: table[name].to_numpy() for name in types if name != key}
        vectors = np.stack([columns[name] for name in found], axis=1)
        if len(found) == 2:
            azimuth, zenith = vectors.T
            tables.refuse_degrees(path, np.abs(azimuth), zenith)  # it may run from -pi to pi
            vectors = to_vectors(azimuth, zenith) * _confidence(columns, len(zenith))[:, None]
        order = np.argsort(event_id)
        order = order[np.isfinite(vectors[order]).all(axis=1)]  # an empty cell is no answer
        self.event_id, self.vectors = event_id[order], vectors[order].astype(np.float32)
        self.card: dict[str, Any] = {"own_scale": length(self.vectors).max(initial=0) > 1.2}
        self.trained_on: list[Selection] = []
        self.learnt: list[Selection | None] = [None]  # the kit cannot know

    def __repr__(self) -> str:
        return f"Table({len(self.event_id):,} answers)"

    def look_up(self, event_id: np.ndarray) -> np.ndarray:
        """(events, 3); NaN for an event that the table lacks."""
        rows = positions(event_id, self.event_id)
        vectors = np.full((len(rows), 3), np.nan, np.float32)
        vectors[rows >= 0] = self.vectors[rows[rows >= 0]]
        return vectors

    def write(self, path: Path) -> None:
        pq.write_table(pa.table([self.event_id, *self.vectors.T], ["event_id", *"xyz"]), path)


def _confidence(columns: tables.Columns, rows: int) -> np.ndarray:
    """About the mean cosine of the error, where the table has `kit reconstruct`'s columns."""
    unknown, guess = np.zeros(rows), np.cos(RADIUS_OF_A_GUESS)
    radius, background = (
        np.nan_to_num(columns.get(n, unknown)) for n in ("radius_68", "background")
    )
    return ((1 - background) * (np.cos(radius) - guess) / (1 - guess)).clip(0.01, 1)
