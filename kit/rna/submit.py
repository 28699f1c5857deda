"""Write a row for every test base, a few thousand sequences at a time."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from kit.data.events import gather_ranges
from kit.errors import KitError
from kit.files import PathLike, as_path, output_file, writing
from kit.platform import progress_bar
from kit.rna.ensemble import Weights, load_ensemble
from kit.rna.files import read_test
from kit.rna.pairs import find_pairs
from kit.rna.prediction import predict
from kit.rna.sequences import REAGENTS

SCHEMA = pa.schema({"id": pa.int64()} | {f"reactivity_{name}": pa.float32() for name in REAGENTS})


def submit(test: PathLike, out: PathLike, weights: Weights = None, **options: Any) -> int:
    """Write a .csv, .csv.gz or .parquet, and return its rows. `options` are as in `predict`."""
    ensemble, out = load_ensemble(weights), output_file(out)
    if not out.name.lower().endswith((".csv", ".csv.gz", ".parquet")):
        raise KitError(f"{out.name} must end in .csv, .csv.gz or .parquet.")
    if out.resolve() == as_path(test).resolve():
        raise KitError(f"The submission would overwrite {test}; choose another --out.")
    for model in ensemble.models:
        model.inputs.require(options.get("pair_files"))
    reads_pairs = any(model.inputs.pairs == "files" for model in ensemble.models)
    rows = _count_rows(as_path(test), as_path(options["pair_files"]) if reads_pairs else None)
    with writing(out) as temporary, ExitStack() as stack:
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
    for start in starts[1:][starts[1:] < ends[:-1]][:1]:
        raise KitError(f"{test}: id {start} belongs to more than one sequence.")
    return int((ends - starts).sum())


def _writer(path: Path, suffix: str, stack: ExitStack) -> Any:
    if suffix == ".parquet":
        return stack.enter_context(pq.ParquetWriter(path, SCHEMA))
    file = stack.enter_context(pa.output_stream(path, "gzip" if suffix == ".gz" else None))
    file.write(",".join(SCHEMA.names).encode() + b"\n")
    options = pa.csv.WriteOptions(include_header=False)
    return stack.enter_context(pa.csv.CSVWriter(file, SCHEMA, write_options=options))
