"""The command line. Each command is one call into the library, which is imported only then."""

import gc
import json
import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import kit
from kit.errors import KitError

Data = Annotated[Path | None, Option(help="The competition's folder. Default: found or simulated.")]
Weights = Annotated[str | None, Option(help="A model, an ensemble or 'linefit'. Default: shipped.")]
Code = Annotated[list[Path] | None, Option(help="A module that registers your model or features.")]
Layout = Annotated[Path | None, Option(help="A table of the sensors' positions.")]
Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[int, Option(help="Seeds the random choices.")]
Limit = Annotated[int | None, Option(help="Use at most this many events.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ModelOut = Annotated[Path, Option(help="The model file. Checkpoints go beside it, in NAME.run.")]
Minutes = Annotated[float | None, Option(help="Bounds this run; alone, the schedule.")]
Steps = Annotated[int | None, Option(help="The schedule's length.")]
Init = Annotated[Path | None, Option(help="Start from this model's weights.")]
Resume = Annotated[Path | None, Option(help="Go on from the checkpoint in this folder.")]
Changes = Annotated[list[str] | None, Option("--set", help="Such as width=96; repeatable.")]
Members = Annotated[list[Path], Argument(help="Model files, or folders of them.")]
EnsembleOut = Annotated[Path, Option(help="The ensemble's folder.")]


app = typer.Typer(
    help="Neutrino directions for Kaggle's IceCube competition: parquet in, directions out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def parse_changes(texts: list[str] | None) -> dict[str, Any]:
    return dict(map(_change, texts or []))


def _change(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.strip().replace("-", "_")
    if not equals or name in ("recipe", "data", "files", "out"):
        raise KitError(f"--set takes a recipe's NAME=VALUE, such as layers=5, not {text!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _passed_on(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options have the names of the library call's arguments, but for these three."""
    for file in options.get("code") or []:
        kit.import_code(file)
    return {k: v for k, v in options.items() if k not in ("code", "as_json", "changes")}


def _show(call: Callable[[], Any], as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = call()
    print(json.dumps(result.to_json(), indent=1) if as_json else result)


@app.command()
def submit(
    data: Data = None,
    weights: Weights = None,
    out: Annotated[Path | None, Option(help="Default: submission/submission.csv.")] = None,
    time_limit: Annotated[float, Option(help="Seconds from the command's start.")] = 8.5 * 3600,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
    as_json: Json = False,
) -> None:
    """Answer the test events and write a checked submission, within the time limit."""
    _show(partial(kit.submit, started=kit.IMPORTED_AT, **_passed_on(locals())), as_json)


@app.command()
def evaluate(
    data: Data = None,
    weights: Weights = None,
    batches: Annotated[str | None, Option(help="Such as 601-602. Default: held out.")] = None,
    split: Annotated[str, Option(help="train, or test if that has labels.")] = "train",
    events: Limit = None,
    time_noise: Annotated[float | None, Option(help="Also score with this many ns.")] = None,
    per_event: Annotated[Path | None, Option(help="Write a CSV row for each event.")] = None,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
    as_json: Json = False,
) -> None:
    """Score each member, the ensemble and the line fit on labelled events."""
    _show(partial(kit.evaluate, **_passed_on(locals())), as_json)


@app.command()
def reconstruct(
    pulses: Annotated[list[Path], Argument(help="CSV or parquet: time, and sensor_id or x, y, z.")],
    geometry: Layout = None,
    weights: Weights = None,
    out: Annotated[Path | None, Option(help="A CSV or parquet file. Default: print CSV.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the first event and its sky map.")] = None,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
) -> None:
    """Give each event in a table of pulses a direction, error radii and a chance of background."""
    table = kit.reconstruct(**_passed_on(locals()))
    if out:
        print(f"Wrote {out}: {len(table):,} events.")
    else:
        table.to_csv(sys.stdout, float_format="%.7g")


@app.command("import")
def import_data(
    source: Annotated[Path, Argument(help="GraphNeT's SQLite or parquet, or Prometheus's output.")],
    folder: Path,
    geometry: Layout = None,
    labels: Annotated[str | None, Option(help="The angles point: from or towards.")] = None,
    pulses: Annotated[str | None, Option(help="The table of pulses, if there are several.")] = None,
) -> None:
    """Turn another program's events into a data folder."""
    print(kit.import_data(source, folder, geometry, labels, pulses))


@app.command()
def check(submission: Path, data: Data = None) -> None:
    """Check a submission against the data folder's test events."""
    print(f"{submission} is a valid submission of {kit.check(submission, data):,} rows.")


@app.command()
def simulate(
    folder: Path,
    train_events: int = 100_000,
    test_events: int = 2_000,
    seed: Seed = 0,
    geometry: Layout = None,
    file_events: Annotated[int | None, Option(help="Events in each batch file.")] = None,
    varied: Annotated[bool, Option("--varied", help="Vary mix and detector, to train on.")] = False,
) -> None:
    """Write simulated events in the competition's layout."""
    data = kit.simulate(folder, train_events, test_events, seed, geometry, file_events, varied)
    print(f"Wrote {train_events:,} train and {test_events:,} test {data} to {data.path}")


@app.command()
def recipes() -> None:
    """List the recipes that `kit train` takes."""
    for name, recipe in kit.RECIPES.items():
        size = sum(parameter.numel() for parameter in recipe.build().parameters())
        loss = recipe.settings.loss
        print(f"{name:<24}{size:>12,} weights {recipe.inputs.pulses:>5} pulses {loss}")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="See `kit recipes`; or finetune, or your own model.")],
    out: ModelOut,
    data: Data = None,
    minutes: Minutes = None,
    steps: Steps = None,
    init: Init = None,
    resume: Resume = None,
    batches: Annotated[str | None, Option(help="Such as 1-100. Default: all not held out.")] = None,
    validate_on: Annotated[str | None, Option(help="The batches to validate on.")] = None,
    augment: Annotated[str | None, Option(help="rotate, or resplit the pulses.")] = None,
    teacher: Annotated[str | None, Option(help="Learn this model's or ensemble's answers.")] = None,
    changes: Changes = None,
    processes: Annotated[int, Option(help="Train on this many GPUs (or CPU ranks).")] = 1,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
) -> None:
    """Train a recipe, and save the model that scores best on held-out events."""
    kit.train(**_passed_on(locals()) | parse_changes(changes))


@app.command()
def blend(
    files: Annotated[list[Path], Argument(help="Model files, folders of them, or tables.")],
    out: EnsembleOut,
    data: Data = None,
    keep: Annotated[int, Option(help="The most members to keep.")] = 6,
    method: Annotated[str, Option(help="powell, mean, least-squares, vote or stack.")] = "powell",
    seconds_per_million: Annotated[float, Option(help="Inference time to fit into.")] = math.inf,
    caps: Annotated[list[int] | None, Option("--cap", help="A pulse cap; repeatable.")] = None,
    draws: Annotated[int, Option(help="Pulse samples for an event over the cap.")] = 4,
    rotations: Annotated[bool, Option("--rotations", help="Average over six turns.")] = False,
    batches: Annotated[str | None, Option(help="The last reports; the others fit.")] = None,
    events: Limit = None,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
) -> None:
    """Choose and weigh members on held-out events, and write the ensemble."""
    print(kit.blend(**_passed_on(locals())))


@app.command()
def convert(
    checkpoint: Path,
    out: Annotated[Path, Option(help="The model file, or the ensemble's folder, to write.")],
    relative_blocks: Annotated[int | None, Option(help="IceMix: blocks with pair code.")] = None,
    activation: Annotated[str | None, Option(help="DynEdge: relu or leaky_relu.")] = None,
    graph: Annotated[str | None, Option(help="1st place, IceMix's stem: xyz or xyzt.")] = None,
) -> None:
    """Turn a published checkpoint into a model file, or a team's folder into its ensemble."""
    model = kit.convert(checkpoint, out, relative_blocks, activation, graph)
    if not isinstance(model, kit.Model):
        print(f"Wrote {out}: {model}{', with its stack' if model.stack else ''}.")
        return
    told = ", ".join(f"{name} {model.arguments[name]}" for name in model.inherited)
    print(f"Wrote {out}: {model.card['source']} ({told}), trained on {model.trained_on[0]}.")


@app.command()
def bundle(
    folder: Path,
    owner: Annotated[str, Option(help="Your Kaggle user name.")],
    weights: Weights = None,
    lessons: Annotated[bool, Option("--lessons", help="Make a handout for a class.")] = False,
    attach: Annotated[list[str] | None, Option(help="A data set's OWNER/SLUG; repeatable.")] = None,
    code: Code = None,
) -> None:
    """Pack the kit, the weights and the offline notebook for upload to Kaggle."""
    attach = attach or []
    print(kit.bundle(**_passed_on(locals()), code=code or []))


def main() -> None:
    from kit.rna.cli import app as rna

    gc.set_threshold(100_000)  # imports and compiling make millions of objects, and little garbage
    app.add_typer(rna, name="rna")
    try:
        app(prog_name="kit")
    except (KitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        _leave(1)
    except SystemExit as done:
        _leave(done.code if isinstance(done.code, int) else 1)


def _leave(status: int) -> None:
    """Python cannot shut down cleanly beside a stalled member, gloo, or a read that has failed."""
    if status or threading.active_count() > 1 or "WORLD_SIZE" in os.environ:
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
