"""The command line. Each command is one call into the library, which is imported only then."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import kit
from kit import cli_rna
from kit.cli_options import (
    Changes,
    Code,
    Data,
    Device,
    EnsembleOut,
    Init,
    Json,
    Limit,
    Members,
    Minutes,
    ModelOut,
    Precision,
    Resume,
    Seed,
    Steps,
    Weights,
    parse_changes,
)
from kit.errors import KitError

app = typer.Typer(
    help="Neutrino directions for Kaggle's IceCube competition: parquet in, directions out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(cli_rna.app, name="rna")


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
    options = {"started": kit.IMPORTED_AT, "precision": precision, "device": device, "seed": seed}
    _show(lambda: kit.submit(data, weights, out, time_limit, **options), as_json)


@app.command()
def evaluate(
    data: Data = None,
    weights: Weights = None,
    batches: Annotated[str | None, Option(help="Such as 601-602. Default: held out.")] = None,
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
    extras = {"events": events, "time_noise": time_noise, "per_event": per_event}
    options = {"precision": precision, "device": device, "seed": seed}
    _show(lambda: kit.evaluate(data, weights, batches, **extras, **options), as_json)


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
    geometry: Annotated[Path | None, Option(help="A sensor_geometry.csv.")] = None,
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
        print(
            f"{name:<24}{size:>12,} weights {recipe.inputs.pulses:>5} pulses", recipe.settings.loss
        )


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
    changes: Changes = None,
    processes: Annotated[int, Option(help="Train on this many GPUs (or CPU ranks).")] = 1,
    precision: Precision = "auto",
    device: Device = "auto",
    seed: Seed = 0,
    code: Code = None,
) -> None:
    """Train a recipe, and save the model that scores best on held-out events."""
    given = {"minutes": minutes, "steps": steps, "init": init, "resume": resume, "batches": batches}
    given |= {"processes": processes, "precision": precision, "device": device, "seed": seed}
    from kit.training.ranks import leave

    kit.train(recipe, data, out=out, **given | parse_changes(changes))
    leave()


@app.command()
def blend(
    files: Members,
    out: EnsembleOut,
    data: Data = None,
    keep: Annotated[int, Option(help="The most members to keep.")] = 6,
    method: Annotated[str, Option(help="powell, mean, least-squares, vote or stack.")] = "powell",
    seconds_per_million: Annotated[float, Option(help="Inference time to fit into.")] = float(
        "inf"
    ),
    cap: Annotated[list[int] | None, Option(help="A pulse cap to try; repeatable.")] = None,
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
    choice = {"keep": keep, "method": method, "seconds_per_million": seconds_per_million}
    views = {
        "caps": cap,
        "draws": draws,
        "rotations": rotations,
        "batches": batches,
        "events": events,
    }
    options = {"precision": precision, "device": device, "seed": seed}
    print(kit.blend(files, data, out=out, **choice, **views, **options))


@app.command()
def convert(
    checkpoint: Path,
    out: Annotated[Path, Option(help="The model file to write.")],
    relative_blocks: Annotated[
        int | None, Option(help="IceMix: blocks with the pair code.")
    ] = None,
    activation: Annotated[str | None, Option(help="DynEdge: relu or leaky_relu.")] = None,
) -> None:
    """Turn a published checkpoint into a model file."""
    model = kit.convert(checkpoint, out, relative_blocks, activation)
    told = ", ".join(f"{name} {model.arguments[name]}" for name in model.inherited)
    print(f"Wrote {out}: {model.card['source']} ({told}), trained on {model.trained_on[0]}.")


@app.command()
def bundle(
    folder: Path,
    owner: Annotated[str, Option(help="Your Kaggle user name.")],
    weights: Weights = None,
    lessons: Annotated[bool, Option("--lessons", help="Also pack every lesson.")] = False,
    attach: Annotated[
        list[str] | None, Option("--attach", help="Another data set, as OWNER/SLUG; repeatable.")
    ] = None,
    code: Code = None,
) -> None:
    """Pack the kit, the weights and the offline notebook for upload to Kaggle."""
    print(kit.bundle(folder, owner, weights, lessons=lessons, attach=attach or [], code=code or []))


def main() -> None:
    try:
        app(prog_name="kit")
    except (KitError, OSError) as error:
        sys.exit(f"error: {error}")
