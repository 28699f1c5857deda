"""Write simulated events in the competition's layout and types."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kit.data.events import Events
from kit.data.folder import GEOMETRY_FILE, SIMULATION_FILE, UNRELATED_FILE, DataFolder
from kit.data.geometry import built_in_geometry, read_geometry
from kit.directions import to_angles
from kit.errors import KitError
from kit.files import PathLike, writing_folder
from kit.simulation.events import simulate_events

VERSION = 2  # part of a data set's name: raise it when a seed stops giving the same events
FILE_EVENTS = 200_000
FIRST_TEST_BATCH = 661


def simulate(
    folder: PathLike,
    train_events: int = 100_000,
    test_events: int = 2_000,
    seed: int = 0,
    geometry: PathLike | None = None,
    file_events: int | None = None,
    varied: bool = False,
) -> DataFolder:
    """Write a data folder and open it.

    Files hold up to 200,000 events, like the real ones. A smaller train set is cut into ten files,
    so that holding two out leaves most of it; `file_events` sets another size. `varied` makes
    events for training, as in `simulate_events`.
    """
    if min(train_events, test_events, seed) < 0 or (file_events is not None and file_events < 1):
        raise KitError("Event counts and the seed cannot be negative, nor files empty.")
    detector = read_geometry(geometry) if geometry else built_in_geometry()
    train_size = file_events or min(FILE_EVENTS, max(-(-train_events // 10), 1))
    splits = [
        ("train", 1, train_events, train_size),
        ("test", FIRST_TEST_BATCH, test_events, file_events or FILE_EVENTS),
    ]
    with writing_folder(folder, "simulate") as out:
        next_id, unrelated = 0, [np.empty(0, np.int64)]
        for split, first_batch, total, size in splits:
            (out / split).mkdir()
            meta = []
            for batch_id, start in enumerate(range(0, total, size), first_batch):
                count, key = min(size, total - start), [seed, first_batch, batch_id]
                events = simulate_events(count, key, detector, next_id, varied)
                write_batch(events, out / split / f"batch_{batch_id}.parquet")
                meta.append(_meta(events, batch_id, split))
                if split == "train":
                    unrelated.append(events.event_id[events.unrelated])
                next_id += count
            table = pd.concat(meta or [_meta(simulate_events(0), 0, split)], ignore_index=True)
            table.to_parquet(out / f"{split}_meta.parquet")
        sample = table[["event_id"]].assign(azimuth=1, zenith=1)
        sample.to_parquet(out / "sample_submission.parquet")
        pq.write_table(pa.table({"event_id": np.concatenate(unrelated)}), out / UNRELATED_FILE)
        positions = pd.DataFrame(detector.xyz, columns=list("xyz"))
        positions.to_csv(out / GEOMETRY_FILE, index_label="sensor_id")
        layout = hashlib.sha256(detector.xyz.tobytes()).hexdigest()[:6]
        name = f"simulator {VERSION}, seed {seed}, geometry {layout}" + ", varied" * varied
        (out / SIMULATION_FILE).write_text(json.dumps({"name": name}))
    return DataFolder(folder)


def write_batch(events: Events, path: Path) -> None:
    """A million pulses at a time, since the file's wide types triple their size."""
    step = 1 << 20
    ids = events.event_id.repeat(events.counts)

    def table(rows: slice) -> pa.Table:
        columns = {
            "sensor_id": events.sensor[rows],
            "time": events.time[rows].astype(np.int64),
            "charge": events.charge[rows].astype(float).round(3),
            "auxiliary": events.auxiliary[rows],
        }
        return pa.Table.from_pandas(pd.DataFrame(columns, pd.Index(ids[rows], name="event_id")))

    with pq.ParquetWriter(path, table(slice(0)).schema) as writer:
        for start in range(0, len(ids), step):
            writer.write_table(table(slice(start, start + step)))


def _meta(events: Events, batch_id: int, split: str) -> pd.DataFrame:
    columns = {
        "batch_id": np.full(len(events), batch_id),
        "event_id": events.event_id,
        "first_pulse_index": events.offsets[:-1],
        "last_pulse_index": events.offsets[1:] - 1,
    }
    if split == "train":
        columns["azimuth"], columns["zenith"] = to_angles(events.truth)
    return pd.DataFrame(columns)
