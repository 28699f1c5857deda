"""Simulate triggered events, in memory or as a folder in the competition's layout and types."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import random, uniform

from kit.data.events import Events, join, to_offsets
from kit.data.features import TRIGGER_TIME
from kit.data.folder import GEOMETRY_FILE, SIMULATION_FILE, UNRELATED_FILE, DataFolder
from kit.data.geometry import Geometry, Rule, built_in_geometry, make_rule, read_geometry
from kit.directions import to_angles
from kit.environment import in_threads, jit, progress_bar
from kit.errors import KitError
from kit.files import PathLike, writing_folder
from kit.simulation import particles, readout
from kit.simulation.light import Detector, add_light, light_tables, random_ice

VERSION = 3  # part of a data set's name: raise it when a seed stops giving the same events
FILE_EVENTS = 200_000
FIRST_TEST_BATCH = 661
BLOCK = 500  # events that share one random ice and detector, and one seed
MAX_HITS = 150_000
MAX_TRIES = 20_000
NOISE_RATE = 2.7e-3 / 5160  # flashes per ns and sensor


def simulate_events(
    count: int,
    seed: int | list[int] = 0,
    geometry: Geometry | None = None,
    first_id: int = 0,
    varied: bool = False,
) -> Events:
    """Labelled events in memory. The same seed gives the same events on any number of cores.

    `varied` is for training: it doubles the doubt about ice and detector, and varies the mix.
    """
    detector = _in_order(geometry or built_in_geometry())
    starts = range(0, max(count, 1), BLOCK)
    seeds = dict(zip(starts, np.random.SeedSequence(seed).spawn(len(starts)), strict=True))

    def block(start: int) -> Events:
        event_id = first_id + np.arange(start, min(start + BLOCK, count))
        return _simulate_block(event_id, detector, np.random.default_rng(seeds[start]), varied)

    return join(in_threads(block, starts))


def _in_order(geometry: Geometry) -> Geometry:
    """With the sensors numbered along each string, as the search for lit ones needs.

    Particles are aimed at the origin, so a detector that lies far from it is moved there.
    """
    xyz, centre = geometry.xyz[geometry.order], geometry.xyz.mean(axis=0, dtype=float).round(2)
    return Geometry((xyz - centre).round(3).astype("f4") if np.linalg.norm(centre) > 100 else xyz)


def _random_detector(geometry: Geometry, rng: np.random.Generator, doubt: float) -> Detector:
    """The detector as it might really be. The files hold only its nominal geometry."""
    strings = rng.normal(0, 0.5 * doubt, (len(geometry.string_starts), 3)).astype(np.float32)
    efficiency = np.where(geometry.deepcore, 1.3, 1) * rng.lognormal(0, 0.1, len(geometry))
    efficiency *= rng.lognormal(0, 0.06 * doubt) * (rng.random(len(geometry)) > 0.015)  # some dead
    xyz, ice = geometry.xyz + strings[geometry.string], random_ice(rng, doubt)
    return Detector(xyz, geometry.string_starts, efficiency, ice, *light_tables())


class World(NamedTuple):
    """What a block's events have in common."""

    detector: Detector
    rule: Rule
    strings: tuple  # what `readout.trigger` needs to know of them
    core_centre: particles.Vector
    noise_rate: float
    mix: particles.Mix


def _simulate_block(
    event_id: np.ndarray, geometry: Geometry, rng: np.random.Generator, varied: bool
) -> Events:
    core = geometry.deepcore & (geometry.xyz[:, 2] < -100)
    centre = geometry.xyz[core if core.any() else slice(None)].mean(axis=0, dtype=float)
    doubt, mix = (2, particles.random_mix(rng)) if varied else (1, particles.Mix())
    detector = _random_detector(geometry, rng, doubt)
    kinds = rng.choice(4, len(event_id), p=mix.kinds)
    rule = make_rule(geometry, places=2, window=1000)
    noise_rate = NOISE_RATE * len(geometry) * rng.lognormal(0, 0.07 * doubt)
    direction, counts = np.empty((len(kinds), 3), np.float32), np.zeros(len(kinds), np.int64)
    strings = geometry.string, core, np.zeros(len(geometry.outline), np.int64)
    world = World(detector, rule, strings, tuple(centre), noise_rate, mix)
    scratch = np.empty((particles.MAX_SOURCES, 9)), np.empty((MAX_HITS, 3))
    record, rows = readout.empty_record(MAX_HITS, len(geometry)), [np.empty((0, 4))]
    done, seed = 0, int(rng.integers(2**32))
    while done < len(kinds):  # until the block's pulses have fitted into their arrays
        pulses = np.empty((2 * MAX_HITS, 4))
        done, n = _simulate(kinds, done, seed, world, scratch, record, (direction, counts, pulses))
        if not n:
            raise KitError(
                "Nothing triggers in this geometry. The simulator needs strings of sensors within "
                "about 600 m of the origin, with positions in metres."
            )
        rows.append(pulses[:n])
    time, sensor, charge, launched = np.concatenate(rows).T
    return Events(
        event_id=event_id,
        offsets=to_offsets(counts),
        sensor=sensor.astype(np.int16),
        time=time.astype(np.float32),
        charge=(0.025 + 0.05 * np.floor(charge / 0.05)).astype(np.float32),
        auxiliary=time - launched > readout.WAVEFORM,
        geometry=geometry,
        direction=direction,
        unrelated=kinds == particles.MUON,
    )


@jit
def _simulate(
    kinds: np.ndarray,
    start: int,
    seed: int,
    world: World,
    scratch: tuple,
    record: readout.Record,
    results: tuple,
) -> tuple[int, int]:
    """Events from `start` on, while there is room: the next one's number, and the pulses written.

    Kind and label are drawn first, so the trigger cannot bias them.
    """
    detector, rule, (string, core, on_string), core_centre, noise_rate, mix = world
    (sources, hits), (direction, counts, pulses), written = scratch, results, 0
    if not start:
        np.random.seed(seed)
    for event in range(start, len(kinds)):
        if written > len(pulses) - len(hits):
            return event, written
        kind = kinds[event]
        above = kind == particles.ARRIVING_TRACK and random() < particles.FROM_ABOVE
        origin = particles.random_direction(0.0 if above else -1.0, 1.0)
        direction[event, 0], direction[event, 1], direction[event, 2] = origin
        for _ in range(MAX_TRIES):
            if kind == particles.MUON:  # its label is a neutrino that passed unseen
                count = particles.add_atmospheric_muon(sources, 0, 0.0)
            else:
                count = particles.add_neutrino(sources, 0, kind, origin, core_centre, mix)
            n = 0
            for source in range(count):
                n = add_light(hits, n, sources[source], detector)
            readout.record_hits(hits, n, rule, record)
            first, last = readout.trigger(record, n, string, core, on_string)
            if first <= last:
                break
        else:
            return event, 0
        if random() < particles.COINCIDENT_SHARE * 2.5:  # most of these miss the sensors
            count = particles.add_atmospheric_muon(sources, 0, first + uniform(-9e3, 6e3))
            for source in range(count):
                n = add_light(hits, n, sources[source], detector)
            readout.record_hits(hits, n, rule, record)
            first, last = readout.trigger(record, n, string, core, on_string)
        begin, end = first - readout.BEFORE, last + readout.AFTER
        n = readout.add_noise(hits, n, begin, end, noise_rate, len(string))
        shift = TRIGGER_TIME + uniform(-20.0, 20.0) - first
        for row in range(n):
            hits[row, 0] = np.rint(hits[row, 0] + shift)
        readout.record_hits(hits, n, rule, record)
        before = written
        written = readout.read_out(hits, n, record, begin + shift, end + shift, pulses, written)
        counts[event] = written - before
    return len(kinds), written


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
    detector = _in_order(read_geometry(geometry) if geometry else built_in_geometry())
    train_size = file_events or min(FILE_EVENTS, max(-(-train_events // 10), 1))
    splits = [
        ("train", 1, train_events, train_size),
        ("test", FIRST_TEST_BATCH, test_events, file_events or FILE_EVENTS),
    ]
    bar = progress_bar(total=train_events + test_events, desc="simulating", unit="event")
    with bar, writing_folder(folder, "simulate") as out:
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
                bar.update(count)
            table = pd.concat(meta or [_meta(simulate_events(0), 0, split)], ignore_index=True)
            table.to_parquet(out / f"{split}_meta.parquet")
        sample = table[["event_id"]].assign(azimuth=1, zenith=1)
        sample.to_parquet(out / "sample_submission.parquet")
        pq.write_table(pa.table({"event_id": np.concatenate(unrelated)}), out / UNRELATED_FILE)
        positions = pd.DataFrame(detector.xyz, columns=list("xyz"))
        positions.to_csv(out / GEOMETRY_FILE, index_label="sensor_id")
        layout = hashlib.sha256(detector.xyz.tobytes()).hexdigest()[:6]
        name = f"simulator {VERSION}, seed {seed}, geometry {layout}"
        name = f"{name}, varied" if varied else name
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
