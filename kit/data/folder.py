"""A folder in the competition's layout, and which one to use."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kit.data import tables
from kit.data.events import LATEST, MAX_PULSES, Events, checked, gather_ranges, positions
from kit.data.geometry import Geometry, read_geometry
from kit.data.tables import read_parquet, refuse_duplicates
from kit.directions import to_vectors
from kit.environment import COMPETITION_SLUG, find_data, in_threads, on_kaggle
from kit.errors import KitError, announce, require_one_of
from kit.files import PathLike, as_path, cache_folder, cached_folder, digest

GEOMETRY_FILE = "sensor_geometry.csv"
SIMULATION_FILE = "simulation.json"
UNRELATED_FILE = "unrelated_labels.parquet"
COMPETITION = "competition"  # the name of any data that is not simulated
TRAINING_EVENTS, QUICK_EVENTS = 300_000, 50_000  # how many to simulate where there is no data

PULSE_COLUMNS: dict[str, Any] = {"sensor_id": np.int16, "time": np.float32}
PULSE_COLUMNS |= {"charge": np.float32, "auxiliary": np.bool_}
STORED_TYPES = dict(zip(PULSE_COLUMNS, ["int16", "int64", "double", "bool"], strict=True))
LABELS: tables.Types = {"event_id": np.int64, "azimuth": np.float32, "zenith": np.float32}
BOOKKEEPING = re.compile(r"batch_id|(first|last)_pulse_index|__index_level_\d+__")
SMALL_ROWS = 4_000_000  # up to here, reading a meta file again is quicker than keeping a cache


class DataFolder:
    """Reads batches on request and never writes. `notes` lists what it has mended or left out.

    With `labelled="test"`, the test files and their labels stand in for the train split.
    """

    def __init__(self, folder: PathLike, labelled: str = "train") -> None:
        self.path, self._names = as_path(folder), {"train": labelled, "test": "test"}
        if self.path.is_file():
            raise KitError(f"{self.path} is a file; name the folder that holds {GEOMETRY_FILE}.")
        if not self.path.is_dir():
            raise KitError(f"The data folder {self.path} does not exist.")
        self.geometry = read_geometry(self.path / GEOMETRY_FILE)
        marker = self.path / SIMULATION_FILE
        self.simulated = marker.exists()
        self.name: str = json.loads(marker.read_bytes())["name"] if self.simulated else COMPETITION
        self.notes: list[str] = []
        self._meta: dict[str, dict[int, Callable[[], np.ndarray]]] = {}

    def __repr__(self) -> str:
        return f"SIMULATED events ({self.name})" if self.simulated else f"events in {self.path}"

    def note(self, text: str) -> None:
        """Announce something about this data, once."""
        if text not in self.notes:
            self.notes.append(text)
            announce(text)

    def file(self, split: str, batch_id: int) -> Path:
        return self.path / self._names.get(split, split) / f"batch_{batch_id}.parquet"

    def _meta_file(self, split: str) -> Path:
        return self.path / f"{self._names.get(split, split)}_meta.parquet"

    def _files(self, split: str) -> list[int]:
        names = (path.name for path in self.file(split, 0).parent.glob("batch_*"))
        matches = (re.fullmatch(r"batch_(\d+)\.parquet(\.zip)?", name) for name in names)
        return sorted({int(match[1]) for match in matches if match})

    def listed(self, split: str) -> dict[int, Callable[[], np.ndarray]]:
        """A reader of meta rows for each test batch, or for each train batch that is here."""
        require_one_of("split", split, ("train", "test"))
        if split not in self._meta:
            present = self._files(split) if split == "train" else None
            self._meta[split] = _read_meta(self._meta_file(split), present)
        return self._meta[split]

    @property
    def has_labels(self) -> bool:
        return bool(self._files("train"))

    def batch_ids(self, split: str) -> list[int]:
        """The train batches that were downloaded, or all test batches, none of which may lack."""
        if split == "train" and not self.has_labels:
            raise KitError(f"{self.path} has no labelled events: train/batch_N.parquet is missing.")
        for batch_id in self.listed(split):
            with tables.reading(self.file(split, batch_id)):
                pass
        return list(self.listed(split))

    def meta(self, split: str, batch_id: int) -> np.ndarray:
        """One batch's rows of the meta file, as records."""
        path, file = self._meta_file(split), self.file(split, batch_id)
        if batch_id not in self.listed(split):
            raise KitError(f"{file} is {f'not in {path.name}' if file.exists() else 'missing'}.")
        records = self.listed(split)[batch_id]()
        refuse_duplicates(path, "event_id", records["event_id"])
        return records

    def batch(self, split: str, batch_id: int, skip_bad: bool = False) -> Events:
        """One file's events, in the meta file's order. One that the file lacks has no pulses.

        `skip_bad` leaves out pulses with impossible values, where they would be refused.
        """
        meta, path = self.meta(split, batch_id), self.file(split, batch_id)
        event_id, labels = np.ascontiguousarray(meta["event_id"]), dict[str, Any]()
        if split == "train":
            labels["direction"] = to_vectors(meta["azimuth"], meta["zenith"]).astype(np.float32)
            if self._unrelated is not None:
                labels["unrelated"] = np.isin(event_id, self._unrelated)
            labels["meta"] = {name: meta[name] for name in list(meta.dtype.names or [])[3:]}
        if skip_bad:
            columns, bad = _read_good_pulses(path, self.geometry)
        else:
            columns = _read_pulses(path)
        try:
            events, note = checked(_assemble(event_id, columns, self.geometry, labels))
        except KitError as error:
            raise KitError(f"{path}: {error}") from error
        if skip_bad:
            self.note(f"{path} has {bad}. They were left out.")
        if note:
            self.note(note)
        return events

    @cached_property
    def _unrelated(self) -> np.ndarray | None:
        path = self.path / UNRELATED_FILE
        if not path.exists():
            return None
        return read_parquet(path, {"event_id": np.int64})["event_id"]

    def submission_ids(self) -> np.ndarray:
        """The test events, in the order that a submission lists them."""
        meta, sample = self.path / "test_meta.parquet", self.path / "sample_submission.parquet"
        listed = read_parquet(meta, {"event_id": np.int64})["event_id"]
        refuse_duplicates(meta, "event_id", listed)
        if not sample.exists():
            return listed
        wanted = read_parquet(sample, {"event_id": np.int64})["event_id"]
        refuse_duplicates(sample, "event_id", wanted)
        unknown = wanted[positions(wanted, listed) < 0]
        if len(unknown):
            raise KitError(f"{sample} asks for event {unknown[0]}, which {meta.name} lacks.")
        return wanted


Data = DataFolder | PathLike | None


def open_data(
    folder: Data = None, simulated_events: int = TRAINING_EVENTS, submitting: bool = False
) -> DataFolder:
    """Open the folder named, else one that is found, else simulate events and say so."""
    refusing = submitting and on_kaggle()
    if isinstance(folder, Events):
        raise KitError(
            "This call takes a data folder. For events in memory, use kit.predict and kit.score."
        )
    if isinstance(folder, DataFolder):
        if not (refusing and folder.simulated and folder.path.is_relative_to(cache_folder())):
            return folder
        folder = None  # it is what an earlier call fell back on
    if folder is not None:
        return DataFolder(folder)
    if found := find_data():
        print(f"Using the data found in {found}.")
        return DataFolder(found)
    if refusing:
        raise KitError(
            f"No competition data is attached. Add {COMPETITION_SLUG} as an input of this "
            "notebook; the kit never submits simulated events on Kaggle."
        )
    from kit.simulation.events import VERSION, simulate

    print("No competition data was named or found: using SIMULATED events, built-in geometry.")
    name = f"simulated-{VERSION}-{simulated_events}"  # of seed 0, which no shipped model has seen
    sizes = simulated_events, min(simulated_events, 2_000)
    return DataFolder(cached_folder(name, lambda folder: simulate(folder, *sizes)))


def _read_pulses(path: Path) -> list[np.ndarray]:
    """The four pulse columns; then the id and the length of each run of one event's rows."""

    def read(name: str) -> np.ndarray:
        if name == "event_id":  # it is never held whole
            return _runs(chunk[name] for chunk in tables.parquet_chunks(path, {name: np.int64}))
        column, done = np.empty(tables.parquet_rows(path), PULSE_COLUMNS[name]), 0
        for chunk in tables.parquet_batches(path, [name], tables.CHUNK_ROWS):
            if chunk[name].type == STORED_TYPES[name] and not chunk[name].null_count:
                values = chunk[name].to_numpy(zero_copy_only=False)
            else:
                values = tables.numbers(path, name, chunk[name], PULSE_COLUMNS[name])
            own, done = column[done : done + len(values)], done + len(values)
            with np.errstate(over="ignore"):  # `Events` refuses what is not finite
                own[:] = values
            if name == "time" and max(own.max(initial=0), -own.min(initial=0)) > LATEST:
                return pq.read_table(path, columns=[name])[name].to_numpy()  # in its exact type
        return column

    tables.require_columns(path, [*PULSE_COLUMNS, "event_id"])
    slowest_first = ["charge", "time", "event_id", "auxiliary", "sensor_id"]
    columns = dict(zip(slowest_first, in_threads(read, slowest_first), strict=True))
    return [columns[name] for name in [*PULSE_COLUMNS, "event_id"]]


def _read_good_pulses(path: Path, geometry: Geometry) -> tuple[list[np.ndarray], str]:
    """As `_read_pulses`, slowly, without the rows that cannot be used; and how many those are."""
    import pandas as pd

    names = [*PULSE_COLUMNS, "event_id"]
    tables.require_columns(path, names)
    with tables.reading(path):
        frame = pq.read_table(path, columns=names).to_pandas(ignore_metadata=True)
    frame = frame.apply(pd.to_numeric, errors="coerce")
    known = range(len(geometry)) if geometry.file_ids is None else geometry.file_ids
    good = frame.sensor_id.isin(known) & frame.auxiliary.isin([0, 1])
    good &= (frame.time - frame.time.groupby(frame.event_id).transform("median")).abs() < LATEST
    good &= frame.charge.between(0, np.finfo(np.float32).max)
    good &= frame.event_id.map(frame.event_id.value_counts()) <= MAX_PULSES
    if not good.any():
        raise KitError(f"{path} has no usable pulse.")
    *pulses, ids = (frame[name].to_numpy()[good] for name in names)
    bad = f"{(~good).sum():,} unusable pulses, in {frame.event_id[~good].nunique():,} events"
    return [*pulses, _runs(iter([ids.astype(np.int64)]))], bad


def _runs(chunks: Iterator[np.ndarray]) -> np.ndarray:
    runs, rows, previous = [np.empty((2, 0), np.int64)], 0, None
    for ids in chunks:
        starts = np.flatnonzero(np.concatenate([[ids[0] != previous], ids[1:] != ids[:-1]]))
        runs.append(np.stack([ids[starts], rows + starts]))
        rows, previous = rows + len(ids), ids[-1]
    ids, starts = np.concatenate(runs, axis=1)
    return np.stack([ids, np.diff(starts, append=rows)])


def _assemble(
    event_id: np.ndarray, columns: list[np.ndarray], geometry: Geometry, labels: dict[str, Any]
) -> Events:
    """Pulses are found by their event id: the meta file's indices go stale in a filtered file."""
    *pulses, (ids, counts) = columns
    if np.diff(np.sort(ids)).min(initial=1) == 0:  # an event's pulses are scattered
        owner = np.repeat(ids, counts)
        order = np.argsort(owner, kind="stable")
        pulses = [column[order] for column in pulses]
        ids, counts = np.unique(owner, return_counts=True)
    run = positions(event_id, ids)
    if len(ids) and len(event_id) and (run < 0).all():
        raise KitError("it holds none of the events that the meta file lists for it.")
    counts = np.append(counts, 0)  # position -1: an event without pulses
    offsets, index = gather_ranges((np.cumsum(counts) - counts)[run], counts[run])
    sensor, time, charge, auxiliary = (column[index] for column in pulses)
    sensor = geometry.rows(sensor)
    return Events(event_id, offsets, sensor, time, charge, auxiliary, geometry, **labels)


def _read_meta(path: Path, present: list[int] | None) -> dict[int, Callable[[], np.ndarray]]:
    """A reader of records for each test batch, or of labelled ones for the train batches present.

    The competition's train file has 132 million rows, so it is split once into a file per batch.
    """
    types: dict[str, Any] = {"event_id": np.int64} if present is None else dict(LABELS)
    tables.require_columns(path, ["batch_id", *types])
    for column in pq.read_schema(path) if present else []:
        if column.name not in types and not BOOKKEEPING.fullmatch(column.name):
            if pa.types.is_floating(column.type):
                types[column.name] = np.float32
            elif pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
                types[column.name] = np.int64
    record = np.dtype(list(types.items()))

    def split_into(folder: Path) -> None:
        folder.mkdir()
        for batch_id, records in _scan_meta(path, record, present):
            with (folder / str(batch_id)).open("ab") as file:
                file.write(records.tobytes())

    if present and tables.parquet_rows(path) > SMALL_ROWS:
        key = repr((path.resolve(), path.stat().st_size, path.stat().st_mtime_ns, present))
        with suppress(OSError):  # if the cache is full, they are held in memory after all
            folder = cached_folder(f"labels-{digest(key.encode())}", split_into)
            files = {batch_id: folder / str(batch_id) for batch_id in present}
            return {i: partial(np.fromfile, f, record) for i, f in files.items() if f.exists()}
    pieces = defaultdict(list)
    for batch_id, records in _scan_meta(path, record, present):
        pieces[batch_id].append(records)
    return {batch_id: partial(np.concatenate, pieces[batch_id]) for batch_id in sorted(pieces)}


def _scan_meta(
    path: Path, record: np.dtype, present: list[int] | None
) -> Iterator[tuple[int, np.ndarray]]:
    """One streaming pass, yielding each chunk's rows grouped by batch."""
    names = list(record.names or [])
    with tables.reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for chunk in file.iter_batches(tables.CHUNK_ROWS, columns=["batch_id", *names]):
            batch_ids = tables.numbers(path, "batch_id", chunk["batch_id"], np.int32)
            records = np.empty(len(chunk), record)
            for name in names:
                if name in LABELS:
                    records[name] = tables.numbers(path, name, chunk[name], LABELS[name])
                else:  # a further column may have gaps
                    column = chunk[name].cast(pa.from_numpy_dtype(record[name]), safe=False)
                    records[name] = column.fill_null(np.nan if record[name].kind == "f" else -1)
            order = np.argsort(batch_ids, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(batch_ids[order])) + 1):
                if present is None or batch_ids[rows[0]] in present:
                    if present:
                        tables.refuse_degrees(path, *(records[n][rows] for n in names[1:3]))
                    yield int(batch_ids[rows[0]]), records[rows]
