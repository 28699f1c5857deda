"""Find the weights that earlier notebooks, a bundle or attached checkpoints provide."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.data.inputs import MAX_CAP
from kit.ensemble.blend import blend
from kit.ensemble.file import Weights, shipped_weights
from kit.ensemble.folder import INDEX
from kit.ensemble.lab import load_candidates
from kit.ensemble.mix import average
from kit.errors import KitError
from kit.files import PathLike, as_path, cache_folder
from kit.models.convert import convert
from kit.models.own_code import import_code
from kit.platform import attached, find_in_runs
from kit.sources import Data

CALIBRATION_EVENTS = 20_000

Checkpoints = Mapping[PathLike, dict[str, Any]] | Iterable[PathLike]


def import_own_models() -> None:
    """Import the modules that the user's notebooks left in their runs, and those in a bundle."""
    bundled = [module for folder in _bundles() for module in sorted(folder.glob("*.py"))]
    for module in [*bundled, *find_in_runs("*.py")]:
        print(f"Importing your module {module}")
        import_code(module)


def trained_models() -> list[Path]:
    """The models that earlier notebooks trained, here, on Drive or in an attached output."""
    import_own_models()
    return find_in_runs("*.safetensors")


def gather_weights(
    data: Data = None, weights: Weights = None, checkpoints: Checkpoints = ()
) -> Weights:
    """The first that there is of these, saying which: the weights named; published checkpoints; an
    earlier notebook's ensemble; earlier notebooks' models; a bundle's ensemble; the shipped one.
    """
    models, ensembles = trained_models(), find_in_runs(f"ensemble/{INDEX}")
    if weights and checkpoints:
        raise KitError("Give weights or checkpoints, not both; `kit blend` mixes the two.")
    if checkpoints:
        return _from_checkpoints(data, checkpoints)
    if models and not (weights or ensembles):
        print(f"Weights: the plain average of {', '.join(map(str, models))}.")
        return average(load_candidates(models, [MAX_CAP]))
    bundled = [folder for folder in _bundles() if (folder / INDEX).exists()]
    found = ensembles or bundled or [shipped_weights()]
    if not weights and len(found) > 1:
        raise KitError(f"Several ensembles are attached; name one of {', '.join(map(str, found))}.")
    print(f"Weights: {weights or found[0]}")
    return weights or found[0]


def _bundles() -> list[Path]:
    """The nearest only: a deeper one is a copy inside some notebook's output."""
    wheels = attached("icecube_kit-*.whl")
    return [wheel.parent for wheel in wheels if len(wheel.parts) == len(wheels[0].parts)]


def _from_checkpoints(data: Data, checkpoints: Checkpoints) -> Weights:
    options = (
        checkpoints if isinstance(checkpoints, Mapping) else {name: {} for name in checkpoints}
    )
    folder, files = cache_folder() / "converted", []
    for number, (name, given) in enumerate(options.items(), 1):
        matches = [as_path(name)] if as_path(name).is_file() else attached(Path(name).name)
        if len(matches) != 1:
            raise KitError(f"{len(matches)} attached files are named {name}; give its full path.")
        files.append(folder / f"{number}-{matches[0].stem}.safetensors")
        print(f"Weights: {matches[0]}, {convert(matches[0], files[-1], **given).card['source']}")
    if len(files) == 1:
        return files[0]
    result = blend(files, data, out=folder / "ensemble", caps=[MAX_CAP], events=CALIBRATION_EVENTS)
    print(result)
    return result.ensemble
