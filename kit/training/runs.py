"""Training runs on disk: find one to resume, read its result, compare several."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from kit.data.folder import COMPETITION
from kit.errors import KitError
from kit.files import PathLike, as_path, writing
from kit.models.files import load, read_tensors
from kit.platform import attached
from kit.training.checkpoint import BEST, CHECKPOINT, COLUMNS, HISTORY

PREVIOUS = "previous.safetensors"


def run_folder(out: Path) -> Path:
    """The checkpoints of `name.safetensors` are in `name.run`, beside it."""
    return out.with_name(out.name.removesuffix(".safetensors") + ".run")


def find_checkpoint(out: Path, resume: PathLike | bool | None) -> Path | None:
    """The folder to resume from, if any. Refuses to train over work that would be lost."""
    own, found = run_folder(out), None
    ours = (CHECKPOINT, BEST, HISTORY, PREVIOUS)
    if own.is_file() or any(p.name not in ours and p.name[0] != "." for p in own.glob("*")):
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
        share = read_tensors(own / CHECKPOINT, "checkpoint")[0]["progress"]["share"]
        if share < 1:
            raise KitError(
                f"{own} holds a run that is {share:.0%} done. Go on with --resume {own}, choose "
                "another --out, or delete that folder to start afresh."
            )
    return found


def keep_previous(out: Path) -> Path:
    """Copy the model that a new run is about to replace into the run's folder."""
    run_folder(out).mkdir(exist_ok=True)
    with writing(run_folder(out) / PREVIOUS) as temporary:
        shutil.copyfile(out, temporary)
    return run_folder(out) / PREVIOUS


class Run:
    """A trained model's file, with the record that it carries."""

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

    def __repr__(self) -> str:
        record = {"unit": "rad", "items": "events"} | self.model.card["validation"]
        held = f"{record['events']:,} held-out {'SIMULATED ' * self.simulated}{record['items']}"
        text = f"{self.path.name}: {self.score:.4f} {record['unit']} on {held}."
        if not self.finished:
            text += f" Stopped at step {self.model.card['step']:,}; to go on, repeat the command"
            text += f" with --resume {run_folder(self.path)}"
        return text


def compare(runs: Iterable[Run | PathLike]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row per run and the settings that differ, and all their curves."""
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    if not opened:
        raise KitError("There are no runs to compare.")
    stems = [run.path.stem for run in opened]
    names = stems if len(set(stems)) == len(stems) else [str(run.path) for run in opened]
    results, settings = [], []
    for run in opened:
        model, validation = run.model, run.model.card["validation"]
        events = "simulated events" if run.simulated else "competition events"
        results.append({
            "score": run.score,
            "scored on": validation.get("items", events),
            "weights": sum(parameter.numel() for parameter in model.parameters()),
            "training minutes": run.history.minutes.max(),
            "events seen": run.history.events.max(),
        })  # fmt: skip
        values = {"architecture": model.architecture, **vars(model.inputs), **model.arguments}
        values |= model.card["settings"] | {
            f"validation {k}": validation.get(k) for k in ("data", "batches")
        }
        settings.append({k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()})
    differing = pd.DataFrame(settings, names).fillna("").loc[:, lambda table: table.nunique() > 1]
    curves = pd.concat([run.history for run in opened], keys=names, names=["run", None])
    table = pd.DataFrame(results, names).join(differing)
    return table.sort_values("score"), curves.reset_index("run").reset_index(drop=True)
