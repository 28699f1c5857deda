"""A folder in the competition's layout."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from kit.data.batch_file import read_batch
from kit.data.events import Events, positions
from kit.data.geometry import read_geometry
from kit.data.meta import read_meta
from kit.data.tables import read_parquet, refuse_duplicates
from kit.directions import to_vectors
from kit.errors import KitError
from kit.files import PathLike, as_path

GEOMETRY_FILE = "sensor_geometry.csv"
SIMULATION_FILE = "simulation.json"
UNRELATED_FILE = "unrelated_labels.parquet"
COMPETITION = "competition"


class DataFolder:
    """Reads batches on request and never writes. `name` tells one data set from another."""

    def __init__(self, folder: PathLike) -> None:
        self.path = as_path(folder)
        if not self.path.is_dir():
            raise KitError(f"The data folder {self.path} does not exist.")
        self.geometry = read_geometry(self.path / GEOMETRY_FILE)
        marker = self.path / SIMULATION_FILE
        self.simulated = marker.exists()
        self.name: str = json.loads(marker.read_bytes())["name"] if self.simulated else COMPETITION
        self._meta: dict[str, dict[int, Callable[[], np.ndarray]]] = {}

    def __repr__(self) -> str:
        return f"SIMULATED events ({self.name})" if self.simulated else f"events in {self.path}"

    def file(self, split: str, batch_id: int) -> Path:
        return self.path / split / f"batch_{batch_id}.parquet"

    def _files(self, split: str) -> list[int]:
        names = (path.name for path in (self.path / split).glob("batch_*.parquet"))
        matches = (re.fullmatch(r"batch_(\d+)\.parquet", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def _loaders(self, split: str) -> dict[int, Callable[[], np.ndarray]]:
        if split not in ("train", "test"):
            raise KitError(f"The split is 'train' or 'test', not {split!r}.")
        if split not in self._meta:
            path = self.path / f"{split}_meta.parquet"
            self._meta[split] = read_meta(path, split, self._files(split))
        return self._meta[split]

    @property
    def has_labels(self) -> bool:
        return bool(self._files("train"))

    def batch_ids(self, split: str) -> list[int]:
        """The train batches that were downloaded, or all test batches, none of which may lack."""
        if split == "train" and not self.has_labels:
            raise KitError(f"{self.path} has no labelled events: train/batch_N.parquet is missing.")
        listed = list(self._loaders(split))
        for batch_id in listed:
            if not self.file(split, batch_id).exists():
                raise KitError(f"{self.file(split, batch_id)} is in the meta file, but missing.")
        return listed

    def meta(self, split: str, batch_id: int) -> np.ndarray:
        """One batch's rows of the meta file, as records."""
        path = self.path / f"{split}_meta.parquet"
        if batch_id not in self._loaders(split):
            file = self.file(split, batch_id)
            raise KitError(
                f"{file} is " + (f"not in {path.name}." if file.exists() else "missing.")
            )
        records = self._loaders(split)[batch_id]()
        refuse_duplicates(path, "event_id", records["event_id"])
        return records

    def batch(self, split: str, batch_id: int) -> Events:
        """One file's events, in the meta file's order."""
        meta = self.meta(split, batch_id)
        event_id = np.ascontiguousarray(meta["event_id"])
        events = read_batch(self.file(split, batch_id), event_id, self.geometry)
        if split == "test":
            return events
        direction = to_vectors(meta["azimuth"], meta["zenith"]).astype(np.float32)
        return replace(events, direction=direction, unrelated=np.isin(event_id, self._unrelated))

    @cached_property
    def _unrelated(self) -> np.ndarray:
        path = self.path / UNRELATED_FILE
        if not path.exists():
            return np.empty(0, np.int64)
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
