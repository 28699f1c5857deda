"""The commands of the Ribonanza track."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from kit import rna
from kit.cli import (
    Changes,
    Device,
    EnsembleOut,
    Init,
    Members,
    Minutes,
    ModelOut,
    Precision,
    Resume,
    Seed,
    Steps,
    parse_changes,
)

app = typer.Typer(help="RNA reactivity, for Kaggle's Ribonanza competition.", no_args_is_help=True)

Measured = Annotated[
    list[Path], Argument(metavar="TRAIN_CSV...", help="CSV (may be zipped) or parquet.")
]
Weights = Annotated[str | None, Option(help="A model file or an ensemble. Default: shipped.")]
PairFiles = Annotated[Path | None, Option(help="The folder of supplied pair probabilities.")]
Fold = Annotated[int, Option(help="Which tenth of the clusters is held out, 0 to 9.")]
Families = Annotated[Path | None, Option(help="A CSV of sequence_id and family, to split by.")]
Sampled = Annotated[bool, Option("--sampled", help="Sample the profiles, even if trained exact.")]


@app.command()
def train(
    files: Measured,
    out: ModelOut,
    minutes: Minutes = None,
    steps: Steps = None,
    recipe: Annotated[str, Option(help="small, or full for a GPU.")] = "small",
    profiles: Annotated[str | None, Option(help="Loop profiles: exact or sampled.")] = None,
    pairs: Annotated[str | None, Option(help="Pair probabilities: vienna or files.")] = None,
    pair_files: PairFiles = None,
    split: Annotated[str, Option(help="fold, or lengths to test longer sequences.")] = "fold",
    fold: Fold = 0,
    families: Families = None,
    vary_errors: Annotated[bool, Option("--vary-errors", help="By the seed.")] = False,
    init: Init = None,
    resume: Resume = None,
    changes: Changes = None,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train a model: on the sequence alone, or with --profiles and --pairs."""
    given: dict[str, Any] = {
        "minutes": minutes,
        "steps": steps,
        "init": init,
        "resume": resume,
        "seed": seed,
    }
    given |= {"split": split, "fold": fold, "families": families, "vary_errors": vary_errors}
    given |= {"pair_files": pair_files, "precision": precision, "device": device}
    given |= {name: way for name, way in [("profiles", profiles), ("pairs", pairs)] if way}
    rna.train(files, out=out, recipe=recipe, **given | parse_changes(changes))


@app.command()
def predict(
    test_csv: Annotated[Path, Argument(help="A table like test_sequences.csv, or FASTA.")],
    out: Annotated[Path, Option(help="A .csv, .csv.gz or .parquet file.")],
    weights: Weights = None,
    pair_files: PairFiles = None,
    sampled: Sampled = False,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Write the submission for a test file."""
    options: dict[str, Any] = {"pair_files": pair_files, "precision": precision, "device": device}
    rows = rna.submit(test_csv, out, weights, sampled=sampled, **options)
    print(f"Wrote {rows:,} rows to {out}.")


@app.command()
def evaluate(
    files: Measured,
    weights: Weights = None,
    pair_files: PairFiles = None,
    sampled: Sampled = False,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Score each family and the blend on measured sequences."""
    options: dict[str, Any] = {"pair_files": pair_files, "precision": precision, "device": device}
    table = rna.evaluate(files, weights, sampled=sampled, **options)
    print(table.to_string(float_format="{:.4f}".format))


@app.command()
def blend(
    models: Members,
    data: Annotated[list[Path], Option(help="A train file; repeatable.")],
    out: EnsembleOut,
    fold: Fold = 0,
    families: Families = None,
    pair_files: PairFiles = None,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Average each family of models, and weigh the families on the fold that they held out."""
    options: dict[str, Any] = {"pair_files": pair_files, "precision": precision, "device": device}
    print(rna.blend(models, data, out=out, fold=fold, families=families, **options))
