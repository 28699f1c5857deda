"""What the lessons share: runs that name themselves, fair comparisons, and checks on exercises."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import kit
from kit.data.features import FEATURES
from kit.data.folder import UNRELATED_FILE, Data, DataFolder, open_data
from kit.environment import runs_folder
from kit.fingerprints import fingerprint
from kit.inference.evaluate import interval

EXPERIMENTS = "experiments"  # in the runs folder, where no later lesson looks for models
SAME_RUN = ("quiet", "callback", "processes", "device", "resume")  # whatever these are


def experiment(recipe: Any, data: Data, share: bool = False, **options: Any) -> Any:
    """`kit.train`, into a file that is named after all that goes into the run.

    The same call again resumes the run, or returns it if it is finished. Any change makes a new
    one, and the earlier one stays. With `share`, lessons 6 and 7 find the model.
    """
    from kit.models.base import ARCHITECTURES

    data, teacher = open_data(data), options.get("teacher")
    ignored = {*SAME_RUN, "init", "teacher", *(["minutes"] if options.get("steps") else [])}
    key = {name: value for name, value in options.items() if name not in ignored}
    start = kit.load(options["init"]) if options.get("init") else recipe
    if isinstance(start, kit.Model):
        key["start"] = _model_key(start)
    if isinstance(recipe, str):
        plan = kit.RECIPES.get(recipe)
        key["recipe"] = (
            (plan.arguments, repr(plan), repr(plan.settings)) if plan else ARCHITECTURES.get(recipe)
        )
    if teacher is not None:
        taught = kit.load_ensemble(teacher)
        key["teacher"] = taught.weights, [(_model_key(m.model), m.pulses) for m in taught.networks]
    key |= {"columns": FEATURES.get(options.get("features", "")), "data": _data_key(data)}
    out = run_file(recipe if isinstance(recipe, str) else recipe.architecture, share, **key)
    defaults: dict[str, Any] = {"resume": True, "quiet": not share}
    return kit.train(recipe, data, out=out, **defaults | options)


def _model_key(model: Any) -> tuple:
    learning = [parameter.requires_grad for parameter in model.parameters()]
    settings = model.settings and vars(model.settings)
    code = type(model), FEATURES[model.inputs.features]
    return model.checksum(), model.arguments, vars(model.inputs), learning, settings, code


def _data_key(data: DataFolder) -> tuple:
    batches = data.batch_ids("train")
    sizes = [data.file("train", batch).stat().st_size for batch in batches]
    labels, flagged = data.meta("train", batches[0]), (data.path / UNRELATED_FILE).exists()
    return data.name, batches, sizes, labels, flagged, data.geometry.xyz


def run_file(name: str, share: bool = False, /, **settings: Any) -> Path:
    """A model file in the runs folder, whose name changes with any of the settings."""
    key = fingerprint(settings)
    return runs_folder() / ("" if share else EXPERIMENTS) / f"{name}-{key[:8]}.safetensors"


def paired(errors: Mapping[str, np.ndarray], data: DataFolder | str) -> pd.DataFrame:
    """Each method's errors against the first one's, the control's, on the same events.

    The interval allows for the luck of those events, but not for that of the training runs.
    """
    control, rows = next(iter(errors.values())), dict[str, list[str]]()
    for name, own in errors.items():
        change, half_width = interval(own - control)
        verdict = "tie" if abs(change) <= half_width else "better" if change < 0 else "worse"
        against = [f"{change:+.4f} ± {half_width:.4f}", verdict] if rows else ["", "control"]
        rows[name] = [f"{own.mean():.4f}", *against]
    if not isinstance(data, str):
        data = "simulated events" if data.simulated else "events"
    titles = pd.Index(["mean error", "minus control", "verdict"], name=f"{len(control):,} {data}")
    return pd.DataFrame(rows.values(), list(rows), titles)


def expect(found: Any, wanted: ArrayLike, hint: str = "", tolerance: float = 1e-4) -> bool:
    """Say whether an exercise's result is right. A starter cell's result is None."""
    if found is None or found is ...:
        print("Not done yet.")
        return False
    found, wanted = (np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (found, wanted))
    if found.shape != wanted.shape:
        print(f"Not yet: the shape is {found.shape}, and should be {wanted.shape}. {hint}")
        return False
    numbers = found.dtype.kind in "biuf" and wanted.dtype.kind in "biuf"
    right = np.isclose(found, wanted, atol=tolerance) if numbers else found == wanted
    if not np.all(right):
        place = np.unravel_index(np.argmin(right), found.shape)
        got, needed = (f"{x[place]:.5g}" if numbers else f"'{x[place]}'" for x in (found, wanted))
        subject = f"the entry {list(map(int, place))}" if place else "the result"
        print(f"Not yet: {subject} is {got}, and should be {needed}. {hint}")
        return False
    print("Correct.")
    return True
