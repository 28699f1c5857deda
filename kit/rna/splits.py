"""Which measurements train, and which are held out."""

import zlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kit.data.csv_files import csv_chunks
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path
from kit.rna.sequences import Sequences

FOLDS = 10
LANDMARKS = 20
MARGIN = 10  # measured bases at each end that the split by length keeps for validation


def folds(sequences: Sequences, families: PathLike | None = None) -> np.ndarray:
    """Each sequence's fold, by its letters, or by its family in a CSV of sequence_id and family.

    Replicates share a fold. Without families, a held-out mutant may have its parent in training.
    """
    family: dict[str, str] = {}
    types = {"sequence_id": pa.string(), "family": pa.string()}
    for _, chunk in csv_chunks(as_path(families), types) if families else []:
        ids, names = (pc.utf8_trim_whitespace(chunk[name]).to_pylist() for name in types)
        family.update(zip(ids, names, strict=True))
    if families and family.keys().isdisjoint(sequences.ids):
        raise KitError(f"{families} names none of these sequences, such as {sequences.ids[0]}.")
    keys = (family.get(i) or text for i, text in zip(sequences.ids, sequences.texts, strict=True))
    return np.array([zlib.crc32(key.encode()) % FOLDS for key in keys])


def split(
    sequences: Sequences, how: str = "fold", fold: int = 0, families: PathLike | None = None
) -> tuple[Sequences, Sequences]:
    """Training and held-out measurements.

    "fold" holds out a tenth of the sequences. "lengths" asks what the competition's test asked:
    it trains on the middles of all but the longest sequences, and holds out their ends and those.
    """
    require_one_of("split", how, ("fold", "lengths"))
    if fold not in range(FOLDS):
        raise KitError(f"fold must be 0 to {FOLDS - 1}, not {fold!r}.")
    if how == "fold":
        own = folds(sequences, families)
        scorable = own[np.asarray(sequences.clean)]
        if not len(scorable) or len(set(own)) < 2:
            raise KitError(
                f"These {len(own)} sequences, of which {len(scorable)} pass SN_filter for both "
                "reagents, are too few to hold some out."
            )
        held = own == scorable[np.argmin((scorable - fold) % FOLDS)]  # if it is empty, the next
        return sequences[~held], sequences[held]
    short = sequences.lengths < sequences.lengths.max()
    short |= not short.any()
    reactivity = np.asarray(sequences.reactivity)
    middle = np.zeros((len(reactivity), 1), bool)
    for start, end in zip(sequences.offsets[:-1][short], sequences.offsets[1:][short], strict=True):
        measured = np.flatnonzero(np.isfinite(reactivity[start:end]).any(axis=1))
        middle[start + measured[MARGIN:-MARGIN]] = True
    held_out = replace(sequences, reactivity=np.where(middle, np.float16("nan"), reactivity))
    inner = replace(sequences, reactivity=np.where(middle, reactivity, np.float16("nan")))
    return inner[short], held_out


def describe(how: str, fold: int, families: PathLike | None) -> str:
    return "by length" if how == "lengths" else f"fold {fold}" + " of families" * bool(families)


def sample(sequences: Sequences, count: int) -> Sequences:
    """Up to `count` of the sequences that the metric scores, spread over all of them."""
    clean = np.flatnonzero(np.asarray(sequences.clean))
    return sequences[clean[:: max(-(-len(clean) // count), 1)]]


def landmarks(sequences: Sequences) -> list[int]:
    """The lowest checksums of each length. A model records its training set's: a few numbers by
    which any large share of that set is recognised later."""
    sums = np.array([zlib.crc32(text.encode()) for text in sequences.texts]) // FOLDS
    by_length = (np.unique(sums[sequences.lengths == n]) for n in np.unique(sequences.lengths))
    return [int(checksum) for own in by_length for checksum in own[:LANDMARKS]]
