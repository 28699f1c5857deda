"""Read one batch file's pulses."""

from pathlib import Path

import numba
import numpy as np

from kit.data.events import Events, gather_ranges, positions
from kit.data.geometry import Geometry
from kit.data.tables import Types, parquet_chunks, read_parquet, require_columns
from kit.errors import KitError
from kit.threads import in_threads

TYPES: Types = {
    "time": np.float32,
    "charge": np.float32,
    "sensor_id": np.int16,
    "auxiliary": np.bool_,
}
EXACT_IN_FLOAT32 = 2**24
MAX_PULSES = 5_000_000  # in one event; 45 times the most in the competition's first batch


def check_batch(path: Path) -> None:
    """Find a damaged file or a missing column from the file's footer alone."""
    require_columns(path, [*TYPES, "event_id"])


def read_batch(path: Path, event_id: np.ndarray, geometry: Geometry) -> Events:
    """The events `event_id`, in that order. One that the file lacks has no pulses.

    Pulses are found by their event id, not by the meta file's pulse indices, which go stale as
    soon as anyone filters the files.
    """
    *columns, runs = in_threads(lambda name: _read(path, name), [*TYPES, "event_id"])
    time, charge, sensor, auxiliary = columns
    if max(time.max(initial=0), -time.min(initial=0)) >= EXACT_IN_FLOAT32:
        time = read_parquet(path, {"time": np.float64})["time"]
    if sensor.min(initial=0) < 0 or sensor.max(initial=0) >= len(geometry):
        stray = sensor[(sensor < 0) | (sensor >= len(geometry))][0]
        raise KitError(f"{path}: sensor_id {stray} is not among the geometry's {len(geometry):,}.")
    if charge.min(initial=0) < 0:
        raise KitError(f"{path}: the column charge has negative values.")

    ids, counts = runs
    pulses = [sensor, time, charge, auxiliary]
    if np.diff(np.sort(ids)).min(initial=1) == 0:  # an event's pulses are scattered
        owner = np.repeat(ids, counts)
        order = np.argsort(owner, kind="stable")
        pulses = [column[order] for column in pulses]
        ids, counts = np.unique(owner, return_counts=True)

    if counts.max(initial=0) > MAX_PULSES:
        raise KitError(
            f"{path}: event {ids[counts.argmax()]} has {counts.max():,} pulses, and the kit takes "
            f"at most {MAX_PULSES:,}. Is the column event_id right?"
        )
    run = positions(event_id, ids)
    if len(ids) and len(event_id) and (run < 0).all():
        raise KitError(f"{path} holds none of the events that the meta file lists for it.")
    counts = np.append(counts, 0)  # position -1: an event without pulses
    offsets, index = gather_ranges((np.cumsum(counts) - counts)[run], counts[run])
    sensor, time, charge, auxiliary = (column[index] for column in pulses)
    for event in np.flatnonzero(_disordered(time, sensor, offsets)):
        own = slice(offsets[event], offsets[event + 1])
        order = np.lexsort((sensor[own], time[own]))
        for column in (sensor, time, charge, auxiliary):
            column[own] = column[own][order]
    return Events(event_id, offsets, sensor, time, charge, auxiliary, geometry)


def _read(path: Path, name: str) -> np.ndarray:
    """A pulse column; or for event_id, which is never held whole, each run's id and length."""
    if name in TYPES:
        return read_parquet(path, {name: TYPES[name]})[name]
    runs, rows, previous = [np.empty((2, 0), np.int64)], 0, None
    for chunk in parquet_chunks(path, {name: np.int64}):
        ids = chunk[name]
        starts = np.flatnonzero(np.concatenate([[ids[0] != previous], ids[1:] != ids[:-1]]))
        runs.append(np.stack([ids[starts], rows + starts]))
        rows, previous = rows + len(ids), ids[-1]
    ids, starts = np.concatenate(runs, axis=1)
    return np.stack([ids, np.diff(starts, append=rows)])


@numba.njit(cache=True, nogil=True)
def _disordered(time: np.ndarray, sensor: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Which events break the competition's order: by time, then by sensor."""
    found = np.zeros(len(offsets) - 1, np.bool_)
    for event in range(len(found)):
        t, s = time[offsets[event] : offsets[event + 1]], sensor[offsets[event] :]
        backwards = 0
        for i in range(len(t) - 1):
            backwards += (t[i + 1] < t[i]) | ((t[i + 1] == t[i]) & (s[i + 1] < s[i]))
        found[event] = backwards > 0
    return found
