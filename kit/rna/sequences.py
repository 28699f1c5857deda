"""Many RNAs in a few flat arrays, and the files that they come from."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kit.data.events import gather_ranges, to_offsets
from kit.data.tables import (
    WHOLE,
    find_header,
    is_parquet,
    numbers,
    open_text,
    reading,
    table_chunks,
)
from kit.environment import attached
from kit.errors import KitError
from kit.files import PathLike, as_path, cache_folder, writing_folder

LETTERS = "ACGU"
REAGENTS = ("DMS_MaP", "2A3_MaP")
MAX_LENGTH = 2_048  # attention grows with the square of this, and folding with the cube

TRAIN, TEST = "train_data.csv", "test_sequences.csv"
TEXT = {"sequence_id": pa.string(), "sequence": pa.string()}
QUALITY = ["reads", "signal_to_noise", "sn_filter"]
LARGEST = np.finfo(np.float16).max
FASTA_RECORDS = 20_000  # read at a time

UNPAIRED = np.array([[0.8, 0.5, 0.08, 0.08], [0.75, 0.3, 0.45, 0.55]])  # by reagent and letter
UNMEASURED = 3  # bases at each end of a synthetic sequence

_CODES = np.full(256, len(LETTERS), np.uint8)
_CODES[list(b"ACGUTacgut")] = [0, 1, 2, 3, 3] * 2


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """Sequence i owns the bases from `offsets[i]` up to `offsets[i + 1]`."""

    ids: np.ndarray
    offsets: np.ndarray
    bases: np.ndarray  # places in LETTERS
    reactivity: np.ndarray | None = None  # (bases, reagents), unclipped; NaN where not measured
    error: np.ndarray | None = None  # its standard error; 0 where not known
    clean: np.ndarray | None = None  # (sequences,) both measurements pass the hosts' filter

    @classmethod
    def of(
        cls,
        texts: "str | Iterable[str] | Sequences",
        ids: np.ndarray | None = None,
        where: Callable[[int], str] = lambda i: f"Sequence {i + 1}",
    ) -> "Sequences":
        """From letters in either case, with T for U. `where` names a bad one's place."""
        if isinstance(texts, Sequences):
            return texts
        if isinstance(texts, pd.DataFrame) or not isinstance(texts, Iterable):
            raise KitError(
                f"Give an RNA's letters or a list of them, not a {type(texts).__name__}. "
                "Of a table, give the sequence column; `rna.submit` answers a file."
            )
        given = [texts] if isinstance(texts, str) else texts
        texts = [text.strip() if isinstance(text, str) else "" for text in given]
        lengths = np.array([len(text) for text in texts], np.int64)
        if (i := _first((lengths == 0) | (lengths > MAX_LENGTH))) is not None:
            raise KitError(
                f"{where(i)} has {lengths[i]:,} bases; the kit takes 1 to {MAX_LENGTH:,}."
            )
        offsets, joined = to_offsets(lengths), "".join(texts)
        bases = _CODES[np.frombuffer(joined.encode("ascii", "replace"), np.uint8)]
        if (base := _first(bases == len(LETTERS))) is not None:
            i = int(np.searchsorted(offsets, base, "right")) - 1
            raise KitError(
                f"{where(i)} has {joined[base]!r} at base {base - offsets[i] + 1}; "
                "only A, C, G and U (or T) are known."
            )
        return cls(np.arange(len(texts)).astype(str) if ids is None else ids, offsets, bases)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Sequences({len(self):,} sequences, {len(self.bases):,} bases)"

    def __getitem__(self, index: int | slice | np.ndarray | list[int]) -> "Sequences":
        rows = np.atleast_1d(np.arange(len(self))[index])
        offsets, own = gather_ranges(self.offsets[rows], self.lengths[rows])
        reactivity, error = (None if x is None else x[own] for x in (self.reactivity, self.error))
        clean = None if self.clean is None else self.clean[rows]
        return Sequences(self.ids[rows], offsets, self.bases[own], reactivity, error, clean)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def texts(self) -> list[str]:
        joined = np.frombuffer(LETTERS.encode(), np.uint8)[self.bases].tobytes().decode()
        return [joined[a:b] for a, b in zip(self.offsets, self.offsets[1:], strict=False)]

    @property
    def scored(self) -> np.ndarray:
        """(bases,) those that the metric counts: measured with both reagents, and clean."""
        self.require_measurements()
        measured = np.isfinite(np.asarray(self.reactivity)).all(axis=1)
        return measured & np.repeat(np.asarray(self.clean), self.lengths)

    @property
    def passing(self) -> "Sequences":
        """Those whose measurements pass the hosts' filter."""
        self.require_measurements()
        return self[np.asarray(self.clean)]

    def require_measurements(self) -> None:
        if self.reactivity is None or self.clean is None:
            raise KitError("These sequences have no measurements; read a train file.")

    def padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows, longest): each base's position in the flat arrays, and whether it is real."""
        starts, ends = self.offsets[rows, None], self.offsets[rows + 1, None]
        places = starts + np.arange((ends - starts).max())
        return np.minimum(places, ends - 1), places < ends


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


class DataFiles(NamedTuple):
    """The competition's two files, or synthetic ones in their layout."""

    train: Path
    test: Path
    synthetic: bool


Files = PathLike | Iterable[PathLike] | DataFiles | Sequences


def read_train(files: Files) -> Sequences:
    """A sequence's DMS row and its 2A3 row become one item. Replicates become further items."""
    if isinstance(files, Sequences):
        return files
    if isinstance(files, Iterable) and not isinstance(files, str | DataFiles | pd.DataFrame):
        paths = [named_file(file, TRAIN) for file in files]
    else:
        paths = [named_file(files, TRAIN)]
    paths = [path for path in paths if not path.name.startswith("._")]  # macOS's sidecars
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
    present, width = set(find_header(path, [*TEXT, "experiment_type"])[0]), 1
    while f"reactivity_{width + 1:04}" in present:
        width += 1
    values = [f"reactivity_{base + 1:04}" for base in range(width)]
    errors = [name.replace("_", "_error_") for name in values]
    errors = errors if present & set(errors) else []
    quality = sorted(present & set(QUALITY))
    types = dict.fromkeys([*values, *errors, *quality], pa.float32())
    types |= dict.fromkeys(["experiment_type", *present & {"dataset_name"}], pa.string())
    for line, chunk in table_chunks(path, TEXT | types):
        sequences = _sequences(path, line, chunk)
        if (row := _first(sequences.lengths > width)) is not None:
            raise KitError(
                f"{path}, row {line[row]}, is longer than the {width} reactivity columns."
            )
        names = pd.Series(chunk["experiment_type"].fill_null("")).str.strip()
        reagent = pd.Index(REAGENTS).str.upper().get_indexer(names.str.upper())
        if (row := _first(reagent < 0)) is not None:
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
            "library": library.str.strip().str.replace("DMS|2A3", "", case=False, regex=True),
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
    """Some thousands of sequences at a time, with the submission id of each one's first base.

    The file is a table like the competition's, or FASTA, whose bases are numbered from 0.
    """
    path = named_file(path, TEST)
    if _is_fasta(path):
        yield from _fasta_chunks(path)
        return
    for line, chunk in table_chunks(path, TEXT | {"id_min": WHOLE, "id_max": WHOLE}):
        sequences = _sequences(path, line, chunk)
        first, last = (numbers(path, name, chunk[name], np.int64) for name in ("id_min", "id_max"))
        if (row := _first(last - first + 1 != sequences.lengths)) is not None:
            raise KitError(
                f"{path}, row {line[row]}: ids {first[row]} to {last[row]} do not number its "
                f"{sequences.lengths[row]} bases."
            )
        yield sequences, first


def named_file(path: object, usual_name: str) -> Path:
    """A folder stands for the competition's file in it."""
    if isinstance(path, DataFiles):
        return path.train if usual_name == TRAIN else path.test
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise KitError(f"Name a file like {usual_name}, not {repr(path)[:60]}.")
    if as_path(path).suffix == ".safetensors":
        raise KitError(f"{path} is a model; name a file like {usual_name} first, then the weights.")
    return as_path(path) / usual_name if os.path.isdir(as_path(path)) else as_path(path)


def _is_fasta(path: Path) -> bool:
    if is_parquet(path):
        return False
    with reading(path), open_text(path) as file:
        return next((line for line in file if line.strip()[:1] not in "#;"), "").startswith(">")


def _fasta_records(path: Path) -> Iterator[tuple[str, str]]:
    name, letters = None, list[str]()
    with reading(path), open_text(path) as file:
        for line in file:
            if line.startswith(">"):
                if name is not None:
                    yield name, "".join(letters)
                name, letters = (line[1:].split() or [""])[0], []
            elif not line.startswith(("#", ";")):
                letters += line.split()
    if name is not None:
        yield name, "".join(letters)


def _fasta_chunks(path: Path) -> Iterator[tuple[Sequences, np.ndarray]]:
    records, rows, bases = _fasta_records(path), 0, 0
    while chunk := list(islice(records, FASTA_RECORDS)):
        table = pa.table(list(zip(*chunk, strict=True)), names=list(TEXT))
        sequences = _sequences(path, rows + 1 + np.arange(len(chunk)), table)
        yield sequences, bases + sequences.offsets[:-1]
        rows, bases = rows + len(chunk), bases + len(sequences.bases)


def find_files(folder: PathLike | None = None) -> DataFiles:
    """In the folder named, else attached on Kaggle, else synthetic ones, which it announces."""
    found = [as_path(folder)] if folder else [path.parent for path in attached(TRAIN)]
    if found:
        return DataFiles(found[0] / TRAIN, found[0] / TEST, False)
    print("No Ribonanza data was named or found: using SYNTHETIC hairpins.")
    try:  # they take a second, so they are written afresh and a damaged copy does no harm
        write_hairpins(place := cache_folder() / "rna-synthetic-1")
    except (OSError, KitError):
        write_hairpins(place := Path(tempfile.mkdtemp(prefix="rna-synthetic-")))
    return DataFiles(place / TRAIN, place / TEST, True)


def hairpins(length: int, rng: np.random.Generator) -> tuple[str, np.ndarray]:
    """A chain of hairpins, and which of its bases are paired."""
    bases, paired = rng.choice(4, length, p=[0.55, 0.17, 0.11, 0.17]), np.zeros(length, bool)
    start = rng.integers(2, 8)
    while start + 2 * (stem := rng.integers(5, 10)) + (loop := rng.integers(4, 8)) <= length:
        left = start + np.arange(stem)
        right = left[::-1] + stem + loop
        bases[left] = rng.choice(4, stem, p=[0.2, 0.3, 0.3, 0.2])
        bases[right] = 3 - bases[left]  # A with U, C with G
        paired[left] = paired[right] = True
        start = right[0] + rng.integers(3, 10)
    return "".join(LETTERS[base] for base in bases), paired


def write_hairpins(folder: PathLike, train: int = 2_000, test: int = 40, seed: int = 0) -> None:
    """Unpaired bases react. Some sequences are measured well, and others very badly."""
    rng, rows, values = np.random.default_rng(seed), [], []
    for number, length in enumerate(rng.choice([64, 96], train, p=[0.85, 0.15])):
        text, paired = hairpins(length, rng)
        for reagent, by_letter in zip(REAGENTS, UNPAIRED, strict=True):
            truth = np.where(paired, 0.04, by_letter[[LETTERS.index(letter) for letter in text]])
            error = rng.lognormal(-2, 0.9) * rng.uniform(0.7, 1.3, length)
            columns = np.full((2, 96), np.nan)
            inner = slice(UNMEASURED, length - UNMEASURED)
            columns[:, inner] = rng.normal(truth, error)[inner], error[inner]
            rows.append((f"s{number}", text, reagent, int(truth.mean() > error.mean())))
            values.append(columns.ravel())
    names = [f"reactivity{kind}_{base + 1:04}" for kind in ("", "_error") for base in range(96)]
    table = pd.DataFrame(rows, columns=["sequence_id", "sequence", "experiment_type", "SN_filter"])
    ends = np.cumsum(lengths := rng.choice([96, 160], test))
    tests = {
        "id_min": ends - lengths,
        "id_max": ends - 1,
        "sequence_id": [f"t{number}" for number in range(test)],
        "sequence": [hairpins(length, rng)[0] for length in lengths],
    }
    with writing_folder(folder, "rna") as out:
        table.join(pd.DataFrame(values, columns=names).round(3)).to_csv(out / TRAIN, index=False)
        pd.DataFrame(tests).to_csv(out / TEST, index=False)
