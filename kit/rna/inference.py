"""From sequences to reactivities: predict, submit, score and blend."""

import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from kit.data.batches import length_sorted_batches
from kit.data.events import gather_ranges
from kit.ensemble.ensemble import copy_members, member_file, model_files, read_index, write_index
from kit.ensemble.weights import blended, powell
from kit.environment import progress_bar
from kit.errors import KitError, require_positive
from kit.files import (
    PathLike,
    as_path,
    output_file,
    output_folder,
    packaged,
    writing,
    writing_folder,
)
from kit.inference.replicas import Replicas
from kit.rna import splits
from kit.rna.features import find_pairs, has_vienna, structure_features
from kit.rna.network import Network, load, make_batch
from kit.rna.sequences import (
    LETTERS,
    REAGENTS,
    TEST,
    Files,
    Sequences,
    named_file,
    read_test,
    read_train,
)

SCHEMA = pa.schema({"id": pa.int64()} | {f"reactivity_{name}": pa.float32() for name in REAGENTS})
FAMILIES = ("sequence only", "with features")
WEIGHTS = "an RNA model, its file, an ensemble's folder, or None for the shipped models"
BATCHES_AHEAD = 64
FEWEST_TO_FIT = 50  # on fewer sequences, a blend's weights would follow the noise


@dataclass
class Ensemble:
    """Models, and the weight of each one's answer."""

    models: list[Network]
    weights: list[float]

    def __repr__(self) -> str:
        return f"Ensemble(weights {', '.join(f'{weight:.3f}' for weight in self.weights)})"

    def mix(self, each: np.ndarray) -> np.ndarray:
        """(models, bases, reagents) -> (bases, reagents). Where one gave NaN, the others answer."""
        finite = np.isfinite(each)
        if not finite.any(axis=0).all():
            raise KitError("No model gave a finite answer; try the precision float32.")
        if not finite.all():
            print(f"{(~finite).any(axis=(0, 2)).sum():,} bases lacked a model's finite answer.")
        weights = finite * (np.array(self.weights, np.float32) + 1e-9)[:, None, None]
        return ((np.where(finite, each, 0) * weights).sum(axis=0) / weights.sum(axis=0)).clip(0, 1)


Weights: TypeAlias = "Ensemble | Network | Blend | PathLike | list[Any] | None"


def shipped_weights() -> Path:
    """The folder of the ensemble that comes with the kit."""
    return packaged("weights") / "rna"


def load_ensemble(weights: Weights = None) -> Ensemble:
    """An ensemble's folder or file, a model or its file, a list of models, or the shipped one."""
    if isinstance(weights, Ensemble):
        return weights
    if isinstance(weights, Network):
        return Ensemble([weights], [1.0])
    if isinstance(weights, list | tuple) and weights:
        parts = [load_ensemble(part) for part in weights]
        shares = [w / sum(part.weights) / len(parts) for part in parts for w in part.weights]
        return Ensemble([model for part in parts for model in part.models], shares)
    if isinstance(weights, Blend):
        weights = weights.path
    if weights is None:
        path = shipped_weights()
    elif not isinstance(weights, str | os.PathLike) or not os.fspath(weights).strip():
        raise KitError(f"The weights must be {WEIGHTS}, not {repr(weights)[:60]}.")
    elif not os.path.exists(path := as_path(weights)):
        raise KitError(f"{path} is missing. The weights must be {WEIGHTS}.")
    if not path.is_dir() and path.suffix.lower() != ".json":
        return Ensemble([load(path)], [1.0])
    ensemble = read_index(path, "rna", _parse)
    if weights is not None or has_vienna():
        return ensemble
    print("Using the shipped sequence-only models. The better blend needs: pip install ViennaRNA")
    plain = [model for model in ensemble.models if not model.inputs.folds]
    return Ensemble(plain, [1.0] * len(plain))


def _parse(record: dict[str, Any], folder: Path) -> Ensemble:
    weights = [float(member["weight"]) for member in record["members"]]
    if not (np.isfinite(weights).all() and sum(weights) > 0):
        raise KitError("the weights must be finite and add up to more than 0.")
    return Ensemble([load(member_file(folder, m["file"])) for m in record["members"]], weights)


def run(model: Network, sequences: Sequences, structure: np.ndarray, **options: Any) -> np.ndarray:
    """One model's (bases, reagents)."""
    out = np.empty((len(sequences.bases), len(REAGENTS)), np.float32)
    replicas = Replicas(model, **options)
    cut = length_sorted_batches(sequences.lengths, replicas.tokens)
    build = partial(make_batch, sequences, structure)
    with ThreadPoolExecutor(1) as pool:
        for first in range(0, len(cut), BATCHES_AHEAD):
            queue = deque(
                (rows, pool.submit(build, rows)) for rows in cut[first : first + BATCHES_AHEAD]
            )
            for rows, output in replicas.run(queue):
                if isinstance(output, BaseException):
                    raise output
                places, real = sequences.padded(rows)
                out[places[real]] = output[real]
    return out


def predict_each(
    models: list[Network],
    sequences: Sequences,
    pair_files: PathLike | None = None,
    sampled: bool = False,
    **options: Any,
) -> np.ndarray:
    """(models, bases, reagents). `sampled` stands sampled profiles in for exact ones."""
    structures, found = {}, []
    for model in models:
        inputs = model.inputs
        if sampled and inputs.profiles == "exact":
            inputs = replace(inputs, profiles="sampled")
        if inputs not in structures:
            structures[inputs] = structure_features(sequences, inputs, pair_files)
        found.append(run(model, sequences, structures[inputs], **options))
    return np.stack(found)


def predict(weights: Weights, sequences: Sequences | str | list[str], **options: Any) -> np.ndarray:
    """(bases, 2): every sequence's reactivity to DMS and to 2A3, end to end.

    `options` are `pair_files`, `sampled`, `precision`, `device` and `tokens`.
    """
    ensemble = load_ensemble(weights)
    return ensemble.mix(predict_each(ensemble.models, Sequences.of(sequences), **options))


def mutate_and_map(weights: Weights, sequence: str, **options: Any) -> np.ndarray:
    """(mutated base, base, 2): the change in reactivity, averaged over the three mutations.

    Breaking a pair frees its partner too, so stems show as lines across the diagonal.
    """
    wild, *others = Sequences.of(sequence).texts or [""]
    if others:
        raise KitError("mutate_and_map takes one sequence; call it for each in turn.")
    mutants = [
        wild[:i] + other + wild[i + 1 :]
        for i, letter in enumerate(wild)
        for other in LETTERS.replace(letter, "")
    ]
    found = predict(weights, [wild, *mutants], **options).reshape(-1, len(wild), 2)
    return found[1:].reshape(len(wild), 3, len(wild), 2).mean(axis=1) - found[0]


def submit(test: PathLike, out: PathLike, weights: Weights = None, **options: Any) -> int:
    """Write a .csv, .csv.gz or .parquet, and return its rows. `options` are as in `predict`."""
    test = named_file(test, TEST)
    ensemble, out = load_ensemble(weights), output_file(out, test)
    if not out.name.lower().endswith((".csv", ".csv.gz", ".parquet")):
        raise KitError(f"{out.name} must end in .csv, .csv.gz or .parquet.")
    for model in ensemble.models:
        model.inputs.require(options.get("pair_files"))
    reads_pairs = any(model.inputs.pairs == "files" for model in ensemble.models)
    rows = _count_rows(test, as_path(options["pair_files"]) if reads_pairs else None)
    with writing(out, keep_old=True) as temporary, ExitStack() as stack:
        writer = _writer(temporary, out.suffix.lower(), stack)
        bar = stack.enter_context(progress_bar(total=rows, unit="base", unit_scale=True))
        for sequences, first in read_test(test):
            found = predict(ensemble, sequences, **options).round(4)
            ids = np.r_[gather_ranges(first, sequences.lengths)[1]]
            writer.write_table(pa.table([ids, *found.T], schema=SCHEMA))
            bar.update(len(ids))
    return rows


def _count_rows(test: Path, pair_files: Path | None) -> int:
    """Read the whole file once, so that a bad last row is found now and not after hours."""
    spans = []
    for sequences, first in read_test(test):
        spans.append(np.stack([first, first + sequences.lengths]))
        if pair_files:
            for sequence_id in sequences.ids:
                find_pairs(pair_files, sequence_id)
    if not spans:
        raise KitError(f"{test} lists no sequences.")
    starts, ends = np.sort(np.concatenate(spans, axis=1))
    shared = starts[1:][starts[1:] < ends[:-1]]
    if len(shared):
        raise KitError(f"{test}: id {shared[0]} belongs to more than one sequence.")
    return int((ends - starts).sum())


def _writer(path: Path, suffix: str, stack: ExitStack) -> Any:
    if suffix == ".parquet":
        return stack.enter_context(pq.ParquetWriter(path, SCHEMA))
    file = stack.enter_context(pa.output_stream(path, "gzip" if suffix == ".gz" else None))
    file.write(",".join(SCHEMA.names).encode() + b"\n")
    options = pa.csv.WriteOptions(include_header=False)
    return stack.enter_context(pa.csv.CSVWriter(file, SCHEMA, write_options=options))


def score(predicted: np.ndarray, measured: Files) -> float:
    """Mean absolute error of (bases, reagents) against measurements clipped to 0..1."""
    scored, truth = scored_truth(read_train(measured))
    if (shape := np.shape(predicted)) != (len(scored), len(REAGENTS)):
        raise KitError(f"Give a prediction of shape ({len(scored)}, 2), not {shape}.")
    return mean_error(np.asarray(predicted)[scored], truth)


def mean_error(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(abs(predicted.clip(0, 1) - truth).mean(dtype=float))


def scored_truth(measured: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """Which bases count, and their clipped measurements."""
    if not (scored := measured.scored).any():
        raise KitError("No sequence here passes SN_filter for both reagents, so none is scored.")
    return scored, np.asarray(measured.reactivity)[scored].astype(np.float32).clip(0, 1)


def family(model: Network) -> str:
    return FAMILIES[1] if model.inputs.width else FAMILIES[0]


def evaluate(files: Files, weights: Weights = None, **options: Any) -> pd.DataFrame:
    """The score of each family and of the blend, with 95% intervals over sequences."""
    measured, ensemble = read_train(files), load_ensemble(weights)
    measured = measured.passing
    cards = [(f"model {n}", model.card) for n, model in enumerate(ensemble.models, start=1)]
    for warning in splits.overlap_warnings(measured, cards):
        print(warning)
    scored, truth = scored_truth(measured)
    each = predict_each(ensemble.models, measured, **options)
    names = np.array([family(model) for model in ensemble.models])
    found = {name: each[names == name].mean(axis=0) for name in dict.fromkeys(names.tolist())}
    if len(each) > 1:
        found["blend"] = ensemble.mix(each)
    owner, rows = np.arange(len(measured)).repeat(measured.lengths)[scored], {}
    for name, predicted in found.items():
        mean = mean_error(predicted[scored], truth)
        excess = np.bincount(owner, abs(predicted[scored] - truth).mean(axis=1) - mean)
        rows[name] = mean, 1.96 * np.linalg.norm(excess) / len(owner)
    return pd.DataFrame.from_dict(rows, "index", columns=["mean absolute error", "95% within"])


@dataclass
class Blend:
    """Scores on the held-out sequences that also set the weights."""

    path: Path
    weights: pd.Series
    score: float
    by_size: pd.DataFrame  # of each family's first n models
    by_share: pd.Series  # of the sequence-only family; empty unless there are both
    notes: list[str]

    def __repr__(self) -> str:
        title = f"Wrote {self.path}: {self.score:.4f} on the sequences that set its weights."
        return "\n".join([title, self.weights.to_string(float_format="{:.3f}".format), *self.notes])


def blend(
    models: PathLike | Iterable[PathLike],
    files: Files,
    *,
    out: PathLike,
    fold: int = 0,
    families: PathLike | None = None,
    sequences: int = 20_000,
    **options: Any,
) -> Blend:
    """Average each family's models, and weigh the two families on held-out sequences.

    It uses up to `sequences` of the fold that the models held out. `options` are as in `predict`.
    """
    require_positive(sequences=sequences)
    paths = model_files(models, "profiles")
    output_folder(out, "blend", *paths)
    members = [load(path) for path in paths]
    cards = [(path.name, member.card) for path, member in zip(paths, members, strict=True)]
    by_letters = all(splits.held_out_by_letters(member.card) for member in members)
    held = splits.split(read_train(files), "fold", fold, families, by_letters)[1]
    held, notes = splits.leave_out_learnt(held.passing, cards)
    held = splits.sample(held, sequences)
    scored, truth = scored_truth(held)
    each = predict_each(members, held, **options)[:, scored]
    metric = partial(mean_error, truth=truth)
    finite = np.isfinite(each).all(axis=(1, 2))
    if not finite.all():
        raise KitError(f"{paths[finite.argmin()]} gives NaN; leave it out.")

    names = np.array([family(member) for member in members])
    groups = {name: each[names == name] for name in FAMILIES if name in names}
    means = np.stack([group.mean(axis=0) for group in groups.values()])
    weights = np.full(len(members), 1 / len(members))
    if len(groups) > 1 and (count := len(set(held.texts))) < FEWEST_TO_FIT:
        notes.append(f"{count} sequences are too few to fit weights on; tried the plain mean.")
    else:
        for name, share in zip(groups, powell(means, metric).weights.clip(0, 1), strict=True):
            weights[names == name] = share / len(groups[name])
    result, alone = metric(blended(weights, each)), [metric(own) for own in each]
    best = int(np.argmin(alone))
    if result > alone[best] + 1e-6:
        notes.append(
            f"The blend scores {result:.4f} and loses to its best member, {paths[best].name}, "
            "so that is written alone."
        )
        weights, result = np.eye(len(members))[best], alone[best]
    used = {path: weight for path, weight in zip(paths, weights, strict=True) if weight > 0}
    with writing_folder(out, "blend") as folder:
        copies = copy_members(used, folder)
        entries = [{"file": copies[path], "weight": weight} for path, weight in used.items()]
        write_index(folder, "rna", {"members": entries})

    by_size = {
        name: {n: metric(group[:n].mean(axis=0)) for n in range(1, len(group) + 1)}
        for name, group in groups.items()
    }
    shares = np.linspace(0, 1, 17 if len(groups) == 2 else 0)
    by_share = pd.Series({s: metric(blended(np.array([s, 1 - s]), means)) for s in shares})
    table = pd.Series(weights, [path.stem for path in paths])
    return Blend(as_path(out), table, result, pd.DataFrame(by_size), by_share, notes)
