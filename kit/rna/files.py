"""Read the competition's train and test files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from kit.data.csv_files import csv_chunks, csv_names
from kit.data.events import gather_ranges, to_offsets
from kit.data.tables import numbers
from kit.errors import KitError
from kit.files import PathLike, as_path
from kit.rna.sequences import REAGENTS, Sequences

Files = PathLike | Iterable[PathLike] | Sequences
TEXT = {"sequence_id": pa.string(), "sequence": pa.string()}
QUALITY = ["reads", "signal_to_noise", "sn_filter"]
LARGEST = np.finfo(np.float16).max


def read_train(files: Files) -> Sequences:
    """A sequence's DMS row and its 2A3 row become one item. Replicates become further items."""
    if isinstance(files, Sequences):
        return files
    paths = [as_path(f) for f in ([files] if isinstance(files, str | os.PathLike) else files)]
    chunks = [chunk for path in dict.fromkeys(paths) for chunk in _train_chunks(path)]
    if not chunks:
        raise KitError(f"There are no measurements in {', '.join(map(str, paths)) or 'no file'}.")
    rows = pd.concat([table for table, *_ in chunks], ignore_index=True)
    # In their libraries' order, the nth row of one reagent belongs with the nth of the other.
    rows["replicate"] = (
        rows.sort_values("library", kind="stable")
        .groupby(["id", "checksum", "reagent"], sort=False)
        .cumcount()
    )
    item = rows.groupby(["id", "checksum", "replicate"], sort=False).ngroup().to_numpy()
    first = np.unique(item, return_index=True)[1]
    offsets, passed = to_offsets(rows.length.to_numpy()[first]), np.zeros((len(first), 2), bool)
    passed[item, rows.reagent] = rows.passed

    bases = np.empty(offsets[-1], np.uint8)
    reactivity, error = (np.full((offsets[-1], 2), x, np.float16) for x in (np.nan, 0))
    while chunks:  # each is let go as soon as it is copied
        table, own_bases, own_reactivity, own_error = chunks.pop()
        item, own = item[: -len(table)], item[-len(table) :]
        places = np.r_[gather_ranges(offsets[own], table.length.to_numpy())[1]]
        reagent = table.reagent.to_numpy().repeat(table.length)
        bases[places] = own_bases
        reactivity[places, reagent], error[places, reagent] = own_reactivity, own_error
    clean = passed[:, 0] & passed[:, 1]
    return Sequences(rows.id.to_numpy()[first], offsets, bases, reactivity, error, clean)


def _train_chunks(path: Path) -> Iterator[tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]]:
    """A table with a row for each of the file's, and their bases, values and errors end to end."""
    present, width = set(csv_names(path)), 1
    while f"reactivity_{width + 1:04}" in present:
        width += 1
    values = [f"reactivity_{base + 1:04}" for base in range(width)]
    errors = [name.replace("_", "_error_") for name in values]
    errors = errors if present & set(errors) else []
    quality = sorted(present & set(QUALITY))
    types = dict.fromkeys([*values, *errors, *quality], pa.float32())
    types |= dict.fromkeys(["experiment_type", *present & {"dataset_name"}], pa.string())
    for line, chunk in csv_chunks(path, TEXT | types):
        sequences = _sequences(path, line, chunk)
        for row in np.flatnonzero(sequences.lengths > width)[:1]:
            raise KitError(
                f"{path}, row {line[row]}, is longer than the {width} reactivity columns."
            )
        names = pd.Series(chunk["experiment_type"].fill_null("")).str.strip()
        reagent = pd.Index(REAGENTS).str.upper().get_indexer(names.str.upper())
        for row in np.flatnonzero(reagent < 0)[:1]:
            raise KitError(
                f"{path}, row {line[row]}: experiment_type is {names[row]!r}, "
                f"not {' or '.join(REAGENTS)}."
            )
        value = _block(chunk, values)
        error = np.nan_to_num(abs(_block(chunk, errors))) if errors else np.zeros_like(value)
        library = pd.Series(
            chunk["dataset_name"].fill_null("") if "dataset_name" in types else names
        )
        table = pd.DataFrame({
            "library": library.str.replace("DMS|2A3", "", case=False, regex=True),
            "id": sequences.ids,
            "checksum": pd.util.hash_array(np.array(sequences.texts, object), categorize=False),
            "reagent": reagent,
            "length": sequences.lengths,
            "passed": _passes(chunk.select(quality).to_pandas(), value, error),
        })  # fmt: skip
        real = np.arange(width) < sequences.lengths[:, None]
        yield table, sequences.bases, value[real].astype("f2"), error[real].astype("f2")


def _block(chunk: pa.Table, names: list[str]) -> np.ndarray:
    return np.stack([chunk[name].to_numpy() for name in names]).T.clip(-LARGEST, LARGEST)


def _passes(quality: pd.DataFrame, value: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The hosts' SN_filter. Where it is missing, it is worked out as they did."""
    quality = quality.reindex(columns=QUALITY)
    # Mean value over mean error, without the first and the last base that has an error.
    known = (error > 0) & np.isfinite(value)
    seen = known.cumsum(axis=1)
    inner = known & (seen > 1) & (seen < seen[:, -1:])
    strong = (np.sum(value - error, axis=1, where=inner) > 0) | ~known.any(axis=1)
    strong = np.where(quality.signal_to_noise.isna(), strong, quality.signal_to_noise > 1)
    worked_out = strong & ~(quality.reads <= 100)
    return np.where(quality.sn_filter.isna(), worked_out, quality.sn_filter > 0)


def _sequences(path: Path, line: np.ndarray, chunk: pa.Table) -> Sequences:
    ids, texts = (chunk[name].fill_null("").to_pylist() for name in TEXT)
    names = np.array([name.strip() for name in ids], object)
    return Sequences.of(texts, names, lambda i: f"{path}, row {line[i]} ({names[i][:40]}),")


def read_test(path: PathLike) -> Iterator[tuple[Sequences, np.ndarray]]:
    """Some thousands of sequences at a time, with the submission id of each one's first base."""
    path = as_path(path)
    for line, chunk in csv_chunks(path, TEXT | {"id_min": pa.float64(), "id_max": pa.float64()}):
        sequences = _sequences(path, line, chunk)
        first, last = (numbers(path, name, chunk[name], np.int64) for name in ("id_min", "id_max"))
        for row in np.flatnonzero(last - first + 1 != sequences.lengths)[:1]:
            raise KitError(
                f"{path}, row {line[row]}: ids {first[row]} to {last[row]} do not number its "
                f"{sequences.lengths[row]} bases."
            )
        yield sequences, first
