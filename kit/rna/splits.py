"""Which measurements train, which are held out, and which a model has already learnt."""

import base64
import hashlib
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kit.data.tables import table_chunks
from kit.environment import jit
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path
from kit.rna.sequences import Sequences

FOLDS = 10
MARGIN = 10  # measured bases at each end that the split by length keeps for validation

EDITS = 0.12  # of a sequence's length: enough for another barcode and a few mutations
FEWEST_EDITS = 4
MIN_HASHES = 8
NEIGHBOURS = (1, 2, 5)  # the places apart, in sorted order, at which sequences are aligned
COMMON = 64  # a k-mer in more clusters than this belongs to a flank or a motif
SHARED = 1 / 4  # of its other k-mers, which a window has in common with one that overlaps it
MOST_KMERS = 40_000_000  # of a larger library, a sample is compared
LONGEST_CHAIN = 200  # of overlapping windows in a cluster, or a quarter of a fold if that is more

HASH = np.dtype("S6")  # a million sequences against 100,000 give a false match once in 2,800 tries

Cards = list[tuple[str, dict[str, Any]]]  # models' names and cards


def split(
    sequences: Sequences,
    how: str = "fold",
    fold: int = 0,
    families: PathLike | None = None,
    by_letters: bool = False,
) -> tuple[Sequences, Sequences]:
    """Training and held-out measurements.

    "fold" holds out a tenth of the `clusters`, or of the families in a table of sequence_id and
    family. `by_letters` makes each sequence its own cluster, which is how 0.2.0 split.

    "lengths" asks what the competition's test asked: it trains on the middles of all but the
    longest sequences, and holds out their ends and those.
    """
    require_one_of("split", how, ("fold", "lengths"))
    sequences.require_measurements()
    if fold not in range(FOLDS):
        raise KitError(f"fold must be 0 to {FOLDS - 1}, not {fold!r}.")
    if how == "lengths":
        return _split_by_length(sequences)
    own = _folds(sequences, families, by_letters)
    scorable = own[np.asarray(sequences.clean) & (own >= 0)]
    if not len(scorable) or len(set(own)) < 2:
        raise KitError(
            f"These {len(own)} sequences, of which {np.sum(np.asarray(sequences.clean))} pass "
            "SN_filter for both reagents, are too few to hold some out."
        )
    held = own == scorable[np.argmin((scorable - fold) % FOLDS)]  # if it is empty, the next
    return sequences[~held], sequences[held]


def _folds(sequences: Sequences, families: PathLike | None, by_letters: bool) -> np.ndarray:
    """Each sequence's fold, or -1 for one that always trains."""
    named = _read_families(families, sequences) if families else [""] * len(sequences)
    texts = sequences.texts
    if by_letters:
        return _hashed_folds([name or text for name, text in zip(named, texts, strict=True)])
    named = [" ".join(name.split()) for name in named]  # any kind of space is the same
    if all(named):
        return _hashed_folds(named)
    cluster = clusters(sequences).tolist()
    # A cluster goes by a family that one of its members has, or else by one member's letters.
    label = dict(sorted(zip(cluster, texts, strict=True)))
    label |= sorted((number, name) for number, name in zip(cluster, named, strict=True) if name)
    labels = [name or label[number] for name, number in zip(named, cluster, strict=True)]
    group, distinct = pd.factorize(np.array(labels, object), sort=True)
    if len(distinct) == 1 and len(set(texts)) > 1:
        print(
            "WARNING: all of these sequences are near-duplicates of one another, so the held-out "
            "score says nothing of other RNAs."
        )
        return _hashed_folds(texts)
    folds, sizes = _hashed_folds(distinct.tolist()), np.bincount(group)
    # A hash keeps a small cluster's fold when data is added. Large ones would make the folds
    # uneven, so each in turn goes to the lightest.
    large = sizes > max(len(group) / FOLDS**2, 1)
    loads = np.bincount(folds[~large], sizes[~large], FOLDS)
    for number in np.argsort(-sizes, kind="stable")[: large.sum()]:
        folds[number] = loads.argmin()
        loads[folds[number]] += sizes[number]
    # Holding out a huge cluster would cost much of the training set, and score a single RNA.
    huge, clean = sizes > 2 * len(group) / FOLDS, np.asarray(sequences.clean)
    if clean[~huge[group]].sum() > clean.sum() / 4:
        folds[huge] = -1
    return folds[group]


def _hashed_folds(labels: list[str]) -> np.ndarray:
    return np.array([zlib.crc32(label.encode()) % FOLDS for label in labels], int)


def _read_families(path: PathLike, sequences: Sequences) -> list[str]:
    """Each sequence's family, or "" where the table names none."""
    family: dict[str, str] = {}
    types = {"sequence_id": pa.string(), "family": pa.string()}
    for _, chunk in table_chunks(as_path(path), types):
        columns = (chunk[name].fill_null("").to_pylist() for name in types)
        for sequence_id, name in zip(*columns, strict=True):
            family[sequence_id.strip()] = name.strip()
    if family.keys().isdisjoint(sequences.ids):
        raise KitError(f"{path} names none of these sequences, such as {sequences.ids[0]}.")
    return [family.get(sequence_id, "") for sequence_id in sequences.ids]


def _split_by_length(sequences: Sequences) -> tuple[Sequences, Sequences]:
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


def describe(how: str, fold: int, families: PathLike | None, by_letters: bool) -> str:
    if how == "lengths":
        return "by length"
    if families:
        return f"fold {fold} of families"
    return f"fold {fold}" if by_letters else f"fold {fold} of clusters"


def held_out_by_letters(card: dict[str, Any]) -> bool:
    """Whether a model's last run was split as 0.2.0 split."""
    return "measurements" in card and "split" not in card["measurements"]


def sample(sequences: Sequences, count: int) -> Sequences:
    """Up to `count` of the sequences that the metric scores, spread over all of them."""
    clean = np.flatnonzero(np.asarray(sequences.clean))
    return sequences[clean[:: max(-(-len(clean) // count), 1)]]


def clusters(sequences: Sequences) -> np.ndarray:
    """A number for each sequence, which its near-duplicates share, whatever the rows' order.

    Mutants are a few edits apart. Overlapping windows are not, but they share many k-mers that
    are rare in the library. A constant flank is not rare, and so joins nothing.
    """
    rows, texts = pd.factorize(np.array(sequences.texts, object), sort=True)
    distinct = Sequences.of(texts)
    return _join_overlapping(distinct, _join_mutants(distinct))[rows]


def _join_mutants(sequences: Sequences) -> np.ndarray:
    """Sorting by MinHash puts similar sequences side by side, so only neighbours are aligned."""
    bases, offsets, cluster = sequences.bases, sequences.offsets, np.arange(len(sequences))
    hashes = _min_hashes(bases, offsets)
    for turn in range(MIN_HASHES):
        order = np.lexsort(np.roll(hashes, -turn, axis=0)[3::-1])
        for step in NEIGHBOURS:
            a, b = order[:-step], order[step:]
            apart = (cluster[a] != cluster[b]) & (hashes[turn, a] == hashes[turn, b])
            a, b = a[apart], b[apart]
            close = _few_edits_apart(bases, offsets, a, b)
            cluster = _join(cluster, cluster[a[close]], cluster[b[close]])
    return cluster


def _join_overlapping(sequences: Sequences, cluster: np.ndarray) -> np.ndarray:
    """A k-mer counts once in a cluster, so a parent of many mutants is not taken for a flank."""
    count = int(cluster.max(initial=0)) + 1
    stride = len(sequences.bases) // MOST_KMERS + 1
    pairs = _sampled_kmers(sequences.bases, sequences.offsets, cluster, stride)
    pairs.sort()
    pairs = pairs[_run_starts(pairs)]
    owner, new_kmer = pairs.astype(np.int32), _run_starts(pairs >> 32)
    kmer = new_kmer.cumsum(dtype=np.int32) - 1
    spread = np.bincount(kmer).astype(np.int32)[kmer]
    rare = spread <= np.clip(count // 2, 2, COMMON)
    sizes = np.bincount(owner[rare], minlength=count)
    links = rare & (spread > 1)
    ones = np.ones(links.sum(), np.int32)
    holds = sparse.csr_array((ones, (owner[links], kmer[links])), (count, len(kmer) + 1))
    shared = sparse.triu(holds @ holds.T, 1, "csr").sorted_indices().tocoo()
    smaller = np.minimum(sizes[shared.row], sizes[shared.col])
    share = shared.data / smaller.clip(min=max(32 // stride, 8))  # a few k-mers prove nothing
    order = np.argsort(-share, kind="stable")[: np.sum(share >= SHARED)]
    most = max(count // (4 * FOLDS), LONGEST_CHAIN)
    roots = _join_up_to(most, count, *np.array(shared.coords, np.int64)[:, order])
    return np.unique(roots, return_inverse=True)[1][cluster]


@jit
def _join_up_to(most: int, count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each item's root, after joining pairs in turn unless a group would outgrow `most`.

    Windows that tile a genome overlap in one long chain. This cuts it at its weakest links.
    """
    parent, size = np.arange(count), np.ones(count, np.int64)

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for pair in range(len(first)):
        a, b = root(first[pair]), root(second[pair])
        if a != b and size[a] + size[b] <= most:
            parent[b] = a
            size[a] += size[b]
    for item in range(count):
        parent[item] = root(item)
    return parent


def _run_starts(values: np.ndarray) -> np.ndarray:
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def _join(cluster: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Merge the clusters numbered a[i] and b[i], and number the results from 0."""
    count = cluster.max(initial=0) + 1
    graph = sparse.coo_array((np.ones(len(a), bool), (a, b)), (count, count))
    return connected_components(graph, directed=False)[1][cluster].astype(np.int64)


@jit
def _scramble(value: int) -> int:
    """A hash from 32 bits to 32 bits."""
    value = (value * 0x45D9F3B + 1) & 0xFFFFFFFF
    value = ((value ^ (value >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return value ^ (value >> 16)


@jit
def _min_hashes(bases: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(MIN_HASHES, sequences): the lowest hash of a sequence's 10-mers, in each range of hashes."""
    lowest = np.full((MIN_HASHES, len(offsets) - 1), 1 << 32)
    for row in range(len(offsets) - 1):
        kmer = 0
        for base in bases[offsets[row] : offsets[row + 1]]:
            kmer = (4 * kmer + base) % 4**10
            value = _scramble(kmer)
            lowest[value % MIN_HASHES, row] = min(lowest[value % MIN_HASHES, row], value)
    return lowest


@jit
def _sampled_kmers(
    bases: np.ndarray, offsets: np.ndarray, cluster: np.ndarray, stride: int
) -> np.ndarray:
    """One in `stride` 16-mers, chosen by hash: each in 32 bits, above its cluster's number."""
    found, count = np.empty(len(bases), np.int64), 0  # memory that is never touched costs nothing
    for row in range(len(offsets) - 1):
        kmer = 0
        for place in range(offsets[row], offsets[row + 1]):
            kmer = (4 * kmer + bases[place]) % 4**16
            if place - offsets[row] >= 15 and _scramble(kmer) % stride == 0:
                found[count] = (kmer << 32) | cluster[row]
                count += 1
    return found[:count]


@jit
def _few_edits_apart(
    bases: np.ndarray, offsets: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """For each pair of rows, whether their edit distance is small (Ukkonen's algorithm)."""
    close = np.zeros(len(first), np.bool_)
    for pair in range(len(first)):
        a = bases[offsets[first[pair]] : offsets[first[pair] + 1]]
        b = bases[offsets[second[pair]] : offsets[second[pair] + 1]]
        length, gap = min(len(a), len(b)), len(b) - len(a)
        most = min(max(int(EDITS * length), FEWEST_EDITS), length // 6)
        if abs(gap) > most:
            continue
        # For each shift of b against a: how far into a the edits so far can carry an alignment.
        reach, middle = np.full(2 * most + 3, -1), most + 1
        for edits in range(most + 1):
            spare = most - edits  # a shift further than this from the gap cannot get back to it
            low, high = max(-edits, gap - spare), min(edits, gap + spare)
            left = reach[middle + low - 1]
            for shift in range(low, high + 1):
                i = max(left, reach[middle + shift] + 1, reach[middle + shift + 1] + 1)
                i = min(i, len(a), len(b) - shift)
                while i < len(a) and i + shift < len(b) and a[i] == b[i + shift]:
                    i += 1
                left, reach[middle + shift] = reach[middle + shift], i
        close[pair] = reach[middle + gap] == len(a)
    return close


def record(training: Sequences, parent: dict[str, Any] | None = None) -> dict[str, Any]:
    """For a model's card: a hash of each sequence that it, or the model before it, has learnt."""
    earlier, complete = (np.empty(0, HASH), True) if parent is None else _recorded(parent)
    hashes = np.union1d(_hashes(training), earlier)
    return {"hashes": base64.b64encode(hashes.tobytes()).decode(), "complete": complete}


def _hashes(sequences: Sequences) -> np.ndarray:
    digests = (hashlib.sha256(text.encode()).digest()[: HASH.itemsize] for text in sequences.texts)
    return np.frombuffer(b"".join(digests), HASH)


def _recorded(card: dict[str, Any]) -> tuple[np.ndarray, bool]:
    """The hashes in a card, and whether they cover all that the model has learnt."""
    try:
        own = card["training_sequences"]
        complete = own["complete"] and not card.get("history_unknown")
        return np.frombuffer(base64.b64decode(own["hashes"]), HASH), bool(complete)
    except (KeyError, TypeError, ValueError):
        return np.empty(0, HASH), False


def _learnt(sequences: Sequences, cards: Cards) -> tuple[np.ndarray, list[str]]:
    """Which sequences some model is known to have learnt, and a warning if there may be more."""
    hashes, learnt, unknown = _hashes(sequences), np.zeros(len(sequences), bool), []
    for name, card in cards:
        recorded, complete = _recorded(card)
        learnt |= np.isin(hashes, recorded)
        if not complete:
            unknown.append(name)
            # 0.2.0 recorded a few dozen checksums of its training set.
            checksums = [zlib.crc32(text.encode()) // 10 for text in sequences.texts]
            learnt |= np.isin(checksums, card.get("landmarks", []))
    if not unknown:
        return learnt, []
    return learnt, [
        f"WARNING: there is no full record of what {', '.join(unknown)} learnt, so the kit cannot "
        "know whether this score is held out."
    ]


def overlap_warnings(scored: Sequences, cards: Cards) -> list[str]:
    """What to say of a score on these sequences."""
    learnt, warnings = _learnt(scored, cards)
    if learnt.any():
        warnings.insert(0, f"WARNING: {_overlap(learnt, cards)}, so the score is too good.")
    return warnings


def leave_out_learnt(held: Sequences, cards: Cards) -> tuple[Sequences, list[str]]:
    """Those that no model has learnt, or all if none would be left; and what to say of that."""
    learnt, notes = _learnt(held, cards)
    if learnt.all():
        return held, overlap_warnings(held, cards)
    if learnt.any():
        notes.insert(0, f"WARNING: {_overlap(learnt, cards)}; only the others are scored.")
    return held[~learnt], notes


def _overlap(learnt: np.ndarray, cards: Cards) -> str:
    who = cards[0][0] if len(cards) == 1 else "a model"
    count = f"{learnt.sum():,}"
    if not all(_recorded(card)[1] for _, card in cards):
        count = f"at least {count}"
    return f"{who} was trained on {count} of these {len(learnt):,} sequences"
