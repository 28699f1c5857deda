"""What the lessons share: runs that name themselves, fair comparisons, and checks on exercises."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import kit
from kit.data.features import FEATURES
from kit.data.folder import DataFolder
from kit.environment import runs_folder
from kit.files import PACKAGE, digest
from kit.inference.evaluate import interval

EXPERIMENTS = "experiments"  # in the runs folder, where no later lesson looks for models
SAME_RESULT = ("quiet", "callback", "processes", "device", "precision")  # a run may resume without


def experiment(recipe: Any, data: DataFolder, share: bool = False, **options: Any) -> Any:
    """`kit.train`, into a file that is named after all that goes into the run.

    The same call again resumes the run, or returns it if it is finished. Any change makes a new
    one, and the earlier one stays. With `share`, lessons 6 and 7 find the model.
    """
    from kit.models.base import ARCHITECTURES, BUILT_IN
    from kit.models.files import describe, load

    name = recipe if isinstance(recipe, str) else recipe.architecture
    start = load(options["init"]) if options.get("init") else recipe
    own = None if name in BUILT_IN else ARCHITECTURES.get(name)
    features = FEATURES.get(options.get("features", ""))
    ignored = {*SAME_RESULT, "init", *(["minutes"] if options.get("steps") else [])}
    out = run_file(
        name,
        share,
        start=start if isinstance(start, str) else (describe(start), start.checksum()),
        code=[own, features and features.function],
        data=[data.name, *(data.file("train", n).stat().st_size for n in data.batch_ids("train"))],
        **{key: value for key, value in options.items() if key not in ignored},
    )
    defaults = {"resume": True, "quiet": not share}
    return kit.train(recipe, data, out=out, **defaults | options)


def run_file(name: str, share: bool = False, **settings: Any) -> Path:
    """A model file in the runs folder, whose name changes with any of the settings."""
    key = digest(kit.__version__.encode(), *map(_fingerprint, sorted(settings.items())))
    return runs_folder() / ("" if share else EXPERIMENTS) / f"{name}-{key[:8]}.safetensors"


def _fingerprint(value: Any) -> bytes:
    if isinstance(value, list | tuple):
        return b"(%b)" % b",".join(map(_fingerprint, value))
    if value is None or isinstance(value, str | int | float | dict | Path):
        return repr(value).encode()
    # Code in a cell is pickled with the variables that it uses, but code in a module only by name.
    with suppress(TypeError, OSError):
        if not (file := Path(inspect.getfile(value))).is_relative_to(PACKAGE):
            return cloudpickle.dumps(value) + file.read_bytes()
    return cloudpickle.dumps(value)


def paired(errors: Mapping[str, np.ndarray], data: DataFolder | str) -> pd.DataFrame:
    """Each method's errors against the first one's, the control's, on the same events.

    The interval allows for the luck of those events, but not for that of the training runs.
    """
    control, rows = next(iter(errors.values())), {}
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
        got, needed = found[~right].flat[0], wanted[~right].flat[0]
        print(f"Not yet: it has {got} where it should have {needed}. {hint}")
        return False
    print("Correct.")
    return True
