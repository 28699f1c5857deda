"""A run on disk: the checkpoint from which it resumes, its result, and several runs compared."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from kit.data.folder import COMPETITION
from kit.environment import attached
from kit.errors import KitError
from kit.files import PathLike, as_path, contents, one_or_many, output_file, run_folder, writing
from kit.models.files import load, read_header, read_tensors, write_tensors

CHECKPOINT, BEST, HISTORY = "last.checkpoint", "best.safetensors", "history.csv"
COLUMNS = ["step", "events", "minutes", "learning_rate", "loss", "score"]

Groups = dict[str, dict[str, Tensor]]  # named tensors of the model, its average, each optimiser...


@dataclass
class Progress:
    """A run's place in its schedule."""

    identity: dict[str, Any]  # all that must stay the same for a run to be the same run
    resolved: dict[str, int]  # settings that were left open, as the run has fixed them
    step: int = 0
    events: int = 0
    seconds: float = 0.0
    share: float = 0.0  # of the schedule
    position: tuple[int, int] = (0, 0)  # in the stream
    losses: tuple[float, int] = (0.0, 0)  # their sum and number since the last validation
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best validation

    @property
    def scores(self) -> list[float]:
        return [row["score"] for row in self.history]

    @property
    def loss(self) -> float:
        return self.losses[0] / self.losses[1] if self.losses[1] else math.nan


def save_checkpoint(
    folder: Path, progress: Progress, values: dict[str, Any], groups: Groups
) -> None:
    plain = {name: value for name, value in vars(progress).items() if name != "best"}
    groups = groups | {"best": progress.best}
    flat = {f"{group}/{name}": t for group, own in groups.items() for name, t in own.items()}
    folder.mkdir(exist_ok=True)
    write_tensors(
        folder / CHECKPOINT, {"kind": "checkpoint", "progress": plain, "learner": values}, flat
    )
    with writing(folder / HISTORY) as temporary:
        pd.DataFrame(progress.history, columns=COLUMNS).to_csv(temporary, index=False)


def load_checkpoint(
    folder: Path, identity: dict[str, Any]
) -> tuple[Progress, dict[str, Any], Groups]:
    """The saved state, unless the run's settings or its data have changed."""
    header = read_header(folder / CHECKPOINT, "checkpoint")
    saved = {
        "content": identity.get("content"),
        **header["progress"]["identity"],
    }  # not all have it
    changes = [
        f"{name} was {saved.get(name)} and is now {identity.get(name)}"
        for name in sorted(saved.keys() | identity.keys())
        if saved.get(name) != identity.get(name)
    ]
    if changes:
        raise KitError(
            f"Cannot resume {folder}, as its settings differ: {'; '.join(changes)}. New "
            "settings make a new run: give it another name (--init starts it from this model)."
        )
    groups: Groups = defaultdict(dict)
    for key, tensor in read_tensors(folder / CHECKPOINT).items():
        group, name = key.split("/", 1)
        groups[group][name] = tensor
    progress = Progress(**header["progress"] | {"identity": identity}, best=groups["best"])
    return progress, header["learner"], groups


def output_model(out: PathLike, init: PathLike | None, *inputs: PathLike | None) -> Path:
    """The file to write, unless that would replace what the run needs, or what is no model."""
    out, start = as_path(out), as_path(init).resolve() if init else None
    if start and (out.resolve() == start or start == run_folder(out.resolve()) / BEST):
        raise KitError(f"This run would overwrite its own start, {init}; choose another --out.")
    if output_file(out, *inputs).exists():
        try:
            read_header(out)
        except KitError as error:
            raise KitError(f"{out} exists and is no model file; choose another --out.") from error
    return out


def find_checkpoint(out: Path, resume: PathLike | bool | None) -> Path | None:
    """The folder to resume from, if any. Refuses to train over work that would be lost."""
    own, found = run_folder(out), None
    ours = (CHECKPOINT, BEST, HISTORY, "previous", ".")
    foreign = not all(name.startswith(ours) for name in contents(own))
    if own.is_file() or (foreign and not (own / CHECKPOINT).exists()):
        raise KitError(f"{own} was not written by `kit train`; choose another --out.")
    if resume is True:
        places = [own, *(path.parent for path in attached(f"runs/{own.name}/{CHECKPOINT}"))]
        found = next((place for place in places if (place / CHECKPOINT).exists()), None)
    elif resume:
        places = [as_path(resume), as_path(resume) / own.name]
        found = next((place for place in places if (place / CHECKPOINT).exists()), None)
        if not found:
            raise KitError(f"{places[0]} holds no {CHECKPOINT} to resume; that is in {own.name}.")
    if (own / CHECKPOINT).exists() and not (found and found.samefile(own)):
        share = read_header(own / CHECKPOINT, "checkpoint")["progress"]["share"]
        if share < 1:
            raise KitError(
                f"{own} holds a run that is {share:.0%} done. Go on with --resume {own}, choose "
                "another --out, or delete that folder to start afresh."
            )
    return found


class Run:
    """A trained `model`, with its held-out `score` and `history`. It can stand for its `path`."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.model = load(self.path, None)
        card = self.model.card
        if "history" not in card:
            raise KitError(f"{self.path} was not trained by the kit, so it has no history.")
        self.history = pd.DataFrame(card["history"], columns=COLUMNS)
        self.score: float = card["validation"]["score"]
        self.simulated: bool = card["validation"].get("data", COMPETITION) != COMPETITION
        self.finished: bool = card["finished"]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        record = {"unit": "rad", "items": "events"} | self.model.card["validation"]
        held = f"{record['events']:,} held-out {'SIMULATED ' * self.simulated}{record['items']}"
        text = f"{self.path.name}: {self.score:.4f} {record['unit']} on {held}."
        if "line_fit" in record:
            text += f" The line fit has {record['line_fit']:.4f}."
            if self.score >= record["line_fit"]:
                text += " WARNING: the model is no better than the line fit; train it for longer."
        if not self.finished:
            text += f" Stopped at step {self.model.card['step']:,}; to go on, repeat the command"
            text += f" with --resume {run_folder(self.path)}"
        return text


def compare(runs: Iterable[Run | PathLike]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row per run and the settings that differ, and all their curves."""
    opened = [run if isinstance(run, Run) else Run(run) for run in one_or_many(runs)]
    if not opened:
        raise KitError("There are no runs to compare.")
    stems = [run.path.stem for run in opened]
    names = stems if len(set(stems)) == len(stems) else [str(run.path) for run in opened]
    results, settings = [], []
    for run in opened:
        model, validation = run.model, run.model.card["validation"]
        events = "simulated events" if run.simulated else "real events"
        results.append({
            "score": run.score,
            "scored on": validation.get("items", events),
            "weights": sum(parameter.numel() for parameter in model.parameters()),
            "training minutes": run.history.minutes.max(),
            "events seen": run.history.events.max(),
        })  # fmt: skip
        values = {"architecture": model.architecture, **vars(model.inputs), **model.arguments}
        values |= model.card["settings"]
        values |= {f"validation {k}": validation.get(k) for k in ("data", "batches", "events")}
        settings.append({k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()})
    differing = pd.DataFrame(settings, names).fillna("").loc[:, lambda table: table.nunique() > 1]
    curves = pd.concat([run.history for run in opened], keys=names, names=["run", None])
    table = pd.DataFrame(results, names).join(differing)
    return table.sort_values("score"), curves.reset_index("run").reset_index(drop=True)
