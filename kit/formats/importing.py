"""Turn another program's events into a data folder, without ever holding many of them."""

import math
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kit.data import tables
from kit.data.events import LATEST, Events, checked
from kit.data.fits import line_fit_or_zero
from kit.data.folder import BOOKKEEPING, GEOMETRY_FILE, DataFolder
from kit.data.geometry import ICECUBE, Geometry, align, describe_detector
from kit.data.locate import Layout, decoded, locate, open_geometry, position_codes
from kit.data.pulses import SHELF_PULSES, Shelves, find_columns, holds_photons, to_events
from kit.directions import has_direction, to_vectors, unit
from kit.environment import progress_bar
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path, output_folder, writing_folder
from kit.formats.sources import EVENT, Prometheus, Source, open_source

# What the truth's angles and energy begin with, and where the angles point if that is known.
TRUTHS = {"": "from", "injection_": "from", "initial_state_": None}
NUBENCH = {"train": "merged_photons", "test": "pulses_no_noise"}  # each split's table of pulses
SOURCE_FILE = "imported_from.txt"
CERTAIN = 4  # standard errors, from which the line fit tells which way the labels point
FILE_EVENTS = 200_000


@dataclass
class Imported:
    """What `import_data` wrote, and what it decided on the way."""

    data: DataFolder
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([*self.notes, f"Wrote {self.data.path}"])

    def __fspath__(self) -> str:
        return str(self.data.path)


def import_data(
    source: PathLike,
    folder: PathLike,
    geometry: Layout = None,
    labels: str | None = None,
    pulses: str | None = None,
) -> Imported:
    """Write GraphNeT's SQLite or parquet, or Prometheus's output, as a folder for every command.

    `geometry` lists all the sensors; without it, those that were lit make up the detector. `labels`
    says whether the angles point where the particle came "from" or "towards" where it went.
    `pulses` names the table of pulses, if there are several.
    """
    if labels is not None:
        require_one_of("labels", labels, ("from", "towards"))
    path, layout = as_path(source), open_geometry(geometry)
    opened, geometry_file = (
        open_source(path),
        geometry if isinstance(geometry, str | Path) else None,
    )
    folder = output_folder(folder, "import", path, geometry_file)
    if (folder / SOURCE_FILE).exists() and (folder / SOURCE_FILE).read_bytes() != bytes(path):
        raise KitError(f"{folder} holds the import of another source; choose another folder.")
    with writing_folder(folder, "import") as out, TemporaryDirectory(dir=out) as scratch:
        (out / SOURCE_FILE).write_bytes(bytes(path))
        try:
            importer = Importer(opened, _selections(path), pulses, Path(scratch), out)
            notes = importer.run(layout, labels)
        except KitError as error:
            raise KitError(f"Cannot import {path}: {error}") from error
    return Imported(DataFolder(folder), notes)


def _selections(path: Path) -> dict[str, Path]:
    """NuBench's lists of events, which lie beside its folder `merged`."""
    top = path if path.is_dir() else path.parent
    top = top.parent if top.name == "merged" else top
    files = {split: top / "selections" / f"{split}_selection.parquet" for split in NUBENCH}
    return {split: file for split, file in files.items() if file.exists()}


class Importer:
    """One pass shelves every table by event. A second makes a batch of each shelf."""

    def __init__(
        self,
        source: Source,
        selections: dict[str, Path],
        pulses: str | None,
        scratch: Path,
        out: Path,
    ) -> None:
        self.source, self.selections, self.scratch, self.out = source, selections, scratch, out
        self.series = _pulse_tables(source, pulses, bool(selections))
        self.truth, self.prefix = _truth_table(source)
        self.rows = {name: source.rows(name) for name in {*self.series.values()}}
        events = source.rows(self.truth) if self.truth else 0
        needed = max(max(self.rows.values()) / SHELF_PULSES, events / FILE_EVENTS)
        # Ten files at least, so that holding two out leaves most; unless there is next to nothing.
        self.count = max(math.ceil(needed), 10 if events > 1_000 else 1)
        self.notes = (
            [] if self.truth else ["No table `truth` or `mc_truth` has angles to learn from."]
        )
        self.codes = np.empty(0, np.int64)  # of the positions that have a pulse
        self.written: dict[str, list[int]] = {"train": [], "test": []}
        self.tally: Counter[str] = Counter()
        self.agreement = np.zeros(3)  # of line fit and label: the cosines' count, sum and squares

    def run(self, layout: Geometry | None, labels: str | None) -> list[str]:
        self.shelves = {name: self._shelve_pulses(name) for name in self.rows}
        self.labels = self._shelve_truth()
        self.chosen = {split: self._new_shelves() for split in self.selections}
        for split, file in self.selections.items():
            for chunk in tables.parquet_chunks(file, {EVENT: np.int64}):
                self.chosen[split].add({"event_id": chunk[EVENT]})
        if not len(self.codes):
            raise KitError("it has no pulses.")
        notes = self.notes
        notes.append(self._place_sensors(layout))
        for split in self.written:
            (self.out / split).mkdir()
        for number in progress_bar(range(self.count), desc="writing", unit="file"):
            self._write_shelf(number)
        if not any(self.written.values()):
            raise KitError("none of its selected events has pulses.")

        flip = False
        if self.agreement[0] or self.written["train"]:
            labels, why = self._direction_of_labels(labels)
            flip = labels == "towards"
            way = "went, so they were turned round" if flip else "came from"
            notes.append(f"The angles point where the particle {way} ({why}).")
        notes.append(f"{self.tally['train']:,} train and {self.tally['test']:,} test events.")
        if not self.written["test"]:
            last = self.written["test"] = self.written["train"][-1:]
            for place, name in [(self.out, "{}/batch_{}.parquet"), (self.scratch, "{}_{}.parquet")]:
                train, test = (place / name.format(split, *last) for split in self.written)
                shutil.copyfile(train, test)
            notes.append(f"So that `kit submit` runs, train batch {last[0]} is also the test set.")
        for split in self.written:
            self._write_meta(split, flip)
        left_out = {what: n for what, n in self.tally.items() if what not in self.written and n}
        return [
            *dict.fromkeys(notes),
            *(f"Left out: {n:,} {what}." for what, n in left_out.items()),
        ]

    def _new_shelves(self) -> Shelves:
        return Shelves(self.scratch / f"shelves-{len(list(self.scratch.iterdir()))}", self.count)

    def _shelve_pulses(self, table: str) -> Shelves:
        names, shelves = find_columns(self.source.columns[table], table), self._new_shelves()
        del names["event_id"]
        with progress_bar(total=self.rows[table], desc="reading", unit_scale=True) as bar:
            for chunk in self.source.chunks(table, list(names.values())):
                columns = {name: chunk[own] for name, own in names.items()}
                if gaps := [own for own in names.values() if not np.isfinite(chunk[own]).all()]:
                    raise KitError(f"the column {gaps[0]} of {table} has empty or NaN values.")
                _refuse_rounded(columns["time"])
                codes = position_codes(columns)
                self.codes = np.union1d(self.codes, pd.unique(codes))
                decoded(self.codes)  # too many are refused now, and not after hours
                kept = {"event_id": chunk[EVENT], "code": codes, "time": columns["time"]}
                for name in sorted(names.keys() & {"charge", "auxiliary", "hlc"}):
                    kept[name] = columns[name].astype(np.float32)
                shelves.add(kept)
                bar.update(len(codes))
        return shelves

    def _shelve_truth(self) -> Shelves:
        """Also finds the columns' new names, and which of them hold whole numbers."""
        shelves, present = self._new_shelves(), self.source.columns.get(self.truth, [])
        usual = {self.prefix + name: name for name in ("azimuth", "zenith", "energy")}
        taken = {"event_id", *(new for old, new in usual.items() if old in present)}
        names = {
            name: usual.get(
                name, f"source_{name}" if name in taken or BOOKKEEPING.fullmatch(name) else name
            )
            for name in present
            if name != EVENT
        }
        self.truth_columns, self.whole = list(names.values()), {*names.values()} - {*usual.values()}
        for chunk in self.source.chunks(self.truth, list(names)) if names else []:
            columns = {new: chunk[old] for old, new in names.items()}
            self.whole = {
                n
                for n in self.whole
                if (columns[n].round().clip(-(2**53), 2**53) == columns[n]).all()
            }
            shelves.add({"event_id": chunk[EVENT]} | columns)
        return shelves

    def _place_sensors(self, layout: Geometry | None) -> str:
        """Settle the geometry, and each position's id in it."""
        xyz = decoded(self.codes)
        found, ids = locate(xyz, layout)
        if aligned := align(found, ICECUBE):
            self.geometry, renumbered = aligned
            note = "The detector is IceCube, so the shipped weights serve here."
        else:
            centred = found.xyz[found.order] - found.xyz.mean(axis=0, dtype=float).round(2)
            self.geometry = Geometry(centred.round(3).astype(np.float32))
            renumbered = found.order.argsort()
            note = f"This is {describe_detector(self.geometry.detector)}. It was centred."
            note += "" if layout else " Only lit sensors are known; --geometry can list them all."
        self.ids = renumbered[ids]
        origin = (xyz - self.geometry.xyz[self.ids]).mean(axis=0).round(2)
        table = pd.DataFrame(self.geometry.xyz, columns=list("xyz"))
        table[["origin_x", "origin_y", "origin_z"]] = origin
        table.to_csv(self.out / GEOMETRY_FILE, index_label="sensor_id")
        return note

    def _write_shelf(self, number: int) -> None:
        series = {name: self._events(name, number) for name in self.shelves}
        truth = pd.DataFrame(self.labels.take(number), columns=["event_id", *self.truth_columns])
        truth = truth.astype({"event_id": np.int64} | dict.fromkeys(self.truth_columns, float))
        tables.refuse_duplicates(Path(self.truth), EVENT, truth.event_id.to_numpy())
        lit = np.concatenate([np.empty(0, np.int64), *(e.event_id for e in series.values() if e)])
        self.tally["events without pulses"] += int((~truth.event_id.isin(lit)).sum())
        chosen: dict[str, Any] = {
            split: s.take(number).get("event_id", []) for split, s in self.chosen.items()
        }
        used = []
        for split, name in self.series.items():
            if not (events := series[name]):
                continue
            meta = truth.set_index("event_id").reindex(events.event_id)
            labelled = np.zeros(len(meta), bool)
            if self.truth:  # GraphNeT writes -1 for what it does not know
                labelled = ((meta.zenith >= 0) & np.isfinite(meta.azimuth)).to_numpy()
                meta.loc[~labelled, ["azimuth", "zenith"]] = np.nan
                angles = meta[["azimuth", "zenith"]].abs().to_numpy().T
                tables.refuse_degrees(Path(self.truth), *angles)
            if split == "train":
                wanted = labelled & ~meta.index.isin(chosen.get("test", []))
                wanted &= meta.index.isin(chosen.get("train", meta.index))
            else:
                wanted = meta.index.isin(chosen["test"]) if "test" in chosen else ~labelled
            if wanted.any():
                batch_id = len(self.written[split]) + 1 + self.count * (split == "test")
                self._write_batch(split, batch_id, events[wanted], meta[wanted])
                used += list(events.event_id[wanted])
        self.tally["events in no selection, or without a label"] += len({*lit} - {*used})

    def _events(self, table: str, number: int) -> Events | None:
        if not (columns := self.shelves[table].take(number)):
            return None
        columns["sensor_id"] = self.ids[np.searchsorted(self.codes, columns.pop("code"))]
        times = pd.Series(columns["time"])
        columns["time"] = (times - times.groupby(columns["event_id"]).transform("min")).to_numpy()
        if late := int((columns["time"] > LATEST).sum()):  # the glow of slow decays
            self.tally["pulses that came over a millisecond after their event's first"] += late
            columns = {name: column[columns["time"] <= LATEST] for name, column in columns.items()}
        photons = holds_photons(find_columns(self.source.columns[table], table))
        events, note = checked(to_events(columns, self.geometry, photons))
        self.notes += [note] if note else []
        return events

    def _write_batch(self, split: str, batch_id: int, events: Events, meta: pd.DataFrame) -> None:
        names = ["event_id", "sensor_id", "time", "charge", "auxiliary"]
        pulses = pa.table([events.event_id.repeat(events.counts), *events.pulses], names)
        pq.write_table(pulses, self.out / split / f"batch_{batch_id}.parquet")
        first, last = events.offsets[:-1], events.offsets[1:] - 1
        book = {"batch_id": batch_id, "event_id": events.event_id}
        book |= {"first_pulse_index": first, "last_pulse_index": last}
        meta = meta.fillna(dict.fromkeys(self.whole, -1)).astype(
            dict.fromkeys(self.whole, np.int64)
        )
        meta = pd.concat([pd.DataFrame(book), meta.reset_index(drop=True)], axis=1)
        meta.to_parquet(self.scratch / f"{split}_{batch_id}.parquet")
        self.written[split].append(batch_id)
        self.tally[split] += len(events)
        if self.truth and self.agreement[0] < FILE_EVENTS:
            lines, angles = line_fit_or_zero(events), to_vectors(meta.azimuth, meta.zenith)
            usable = has_direction(lines) & has_direction(angles)
            cosines = (unit(lines) * angles).sum(axis=1)[usable]
            self.agreement += len(cosines), cosines.sum(), np.square(cosines).sum()

    def _direction_of_labels(self, given: str | None) -> tuple[str, str]:
        """Which way they point, and the grounds."""
        count, total, squares = self.agreement
        errors = total / np.sqrt(max(squares, 1e-9))  # were the labels at random, about 0 ± 1
        shown = "from" if errors > CERTAIN else "towards" if errors < -CERTAIN else None
        evidence = f"on {count:,.0f} events, their mean cosine to the line fit is "
        evidence += f"{total / max(count, 1):.2f}"
        known = "towards" if isinstance(self.source, Prometheus) else TRUTHS[self.prefix]
        if given:
            doubt = (
                f"; WARNING: {evidence}, which says the opposite"
                if shown not in (None, given)
                else ""
            )
            return given, f"as you said{doubt}"
        if known and shown in (None, known):
            return known, "as always in this format"
        if shown and not known:
            return shown, evidence
        trouble = "though this format usually has the opposite" if shown else "which does not tell"
        raise KitError(
            f"which way do its angles point ({evidence}, {trouble})? Give --labels from if it is "
            "where the particle came from, or --labels towards if it is where it went."
        )

    def _write_meta(self, split: str, flip: bool) -> None:
        files = [self.scratch / f"{split}_{batch_id}.parquet" for batch_id in self.written[split]]
        if not files:
            return
        with pq.ParquetWriter(
            self.out / f"{split}_meta.parquet", pq.read_schema(files[0])
        ) as writer:
            for file in files:
                meta = pd.read_parquet(file)
                if self.truth:
                    meta["azimuth"] = (meta.azimuth + np.pi * flip) % (2 * np.pi)
                    meta["zenith"] = np.pi - meta.zenith if flip else meta.zenith
                writer.write_table(pa.Table.from_pandas(meta, writer.schema))


def _pulse_tables(source: Source, named: str | None, selected: bool) -> dict[str, str]:
    """The table of pulses for each split."""
    found = []
    for name, columns in source.columns.items():
        with suppress(KitError):
            if EVENT in columns and "x" in find_columns(columns, name):
                found.append(name)
    if named is not None:
        require_one_of("table of pulses", named, found)
        found = [named]
    if selected and {*NUBENCH.values()} <= {*found}:
        return NUBENCH
    if not found:
        raise KitError(
            f"no table has {EVENT}, a time and positions. Its tables: {list(source.columns)}."
        )
    if len(found) > 1:
        raise KitError(f"it has several tables of pulses; choose from {found} with --pulses.")
    return dict.fromkeys(NUBENCH, found[0])


def _truth_table(source: Source) -> tuple[str, str]:
    """Its name and what its angles' names begin with; or empty, for events without labels.

    Other tables with such columns hold a fit's answers, which must not pass for labels.
    """
    for name, columns in source.columns.items():
        for prefix in TRUTHS if name.lower() in ("truth", "mc_truth") else []:
            if {f"{prefix}azimuth", f"{prefix}zenith"} <= {*columns}:
                if EVENT not in columns:
                    raise KitError(f"its table {name} has no column {EVENT}.")
                return name, prefix
    return "", ""


def _refuse_rounded(time: np.ndarray) -> None:
    """They are float64 by now, but may have been stored with fewer digits."""
    latest = np.abs(time).max(initial=0)
    if latest > 2**54 or (latest > 2**25 and (time.astype(np.float32) == time).all()):
        raise KitError(
            f"times near {latest:.3g} are too coarse; count them from each event's start."
        )
