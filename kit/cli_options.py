"""The options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kit
from kit.errors import KitError


def _import_code(files: list[Path] | None) -> list[Path] | None:
    for file in files or []:
        kit.import_code(file)
    return files


Data = Annotated[
    Path | None, Option(help="A folder in the competition's layout. Default: found, or simulated.")
]
Weights = Annotated[
    str | None, Option(help="A model file, an ensemble's folder or 'linefit'. Default: shipped.")
]
Code = Annotated[
    list[Path] | None, Option(help="A module that registers your model.", callback=_import_code)
]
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
Changes = Annotated[
    list[str] | None, Option("--set", help="NAME=VALUE, such as width=96; repeatable.")
]
Members = Annotated[list[Path], Argument(help="Model files, or folders of them.")]
EnsembleOut = Annotated[Path, Option(help="The ensemble's folder.")]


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
