"""Find the weights that a bundle, earlier notebooks or attached checkpoints provide."""

import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import kit
from kit.data.features import FEATURES, MAX_CAP
from kit.data.folder import QUICK_EVENTS, Data, open_data
from kit.ensemble.ensemble import INDEX, Weights, average, is_member, shipped_weights
from kit.environment import attached, find_in_runs
from kit.errors import KitError, announce
from kit.files import PathLike, as_path, cache_folder
from kit.inference.blend import FEWEST_EVENTS, blend, load_candidates
from kit.inference.submit import TIME_LIMIT, seconds_per_million
from kit.models.base import ARCHITECTURES, BUILT_IN, import_code
from kit.models.files import load, read_header

CALIBRATION_EVENTS = 20_000
CALIBRATION_SHARE = 0.1  # of the time limit

Checkpoints = Mapping[PathLike, dict[str, Any]] | Iterable[PathLike]


def trained_models() -> list[Path]:
    """The models that earlier notebooks trained, here, on Drive or in an attached output."""
    return _loadable(filter(is_member, find_in_runs("*.safetensors")))


def _loadable(paths: Iterable[Path]) -> list[Path]:
    found = []
    for path in paths:
        try:
            _import_code_for(path)
            load(path)
            found.append(path)
        except Exception as error:  # a module that somebody attached can fail in any way
            announce(f"Passed over {path}: {error}")
    return found


def gather_weights(
    data: Data = None,
    weights: Weights = None,
    checkpoints: Checkpoints = (),
    time_limit: float = TIME_LIMIT,
) -> Weights:
    """The first that there is of these, saying which: the weights named; published checkpoints;
    weights that were bundled; an earlier notebook's ensemble; its models; the shipped ensemble.

    Several checkpoints are blended in a tenth of `time_limit`.
    """
    if weights is not None and checkpoints:
        raise KitError("Give weights or checkpoints, not both; `kit blend` mixes the two.")
    if checkpoints:
        return _from_checkpoints(data, checkpoints, CALIBRATION_SHARE * time_limit)
    if weights is None:
        bundled = [folder / INDEX for folder in _bundles()]
        found = [path.parent for path in bundled if _is_chosen(path)]
        found = found or [path for path in find_in_runs(f"ensemble/{INDEX}") if _is_chosen(path)]
        if len(found) > 1:
            raise KitError(
                f"Several ensembles are attached; name one of {', '.join(map(str, found))}."
            )
        files = filter(is_member, [] if found else find_in_runs("*.safetensors"))
        if models := _loadable(filter(_has_learnt, files)):
            print(f"Weights: the plain average of {', '.join(map(str, models))}.")
            return average(load_candidates(models, [MAX_CAP]))
        weights = found[0] if found else shipped_weights()
    print(f"Weights: {weights}")
    if isinstance(weights, str | Path) and weights != "linefit":
        path = as_path(weights)
        folder = path.parent if path.suffix == ".json" else path
        for member in (
            filter(is_member, folder.glob("*.safetensors")) if folder.is_dir() else [path]
        ):
            _import_code_for(member)
    return weights


def _bundles() -> list[Path]:
    """The nearest only: a deeper one is a copy inside some notebook's output."""
    wheels = attached("icecube_kit-*.whl")
    return [wheel.parent for wheel in wheels if len(wheel.parts) == len(wheels[0].parts)]


def _is_chosen(index: Path) -> bool:
    """Is this an ensemble for directions that somebody chose, and not a bundle's default?"""
    try:
        record = json.loads(index.read_bytes())
        ours = "format" in record and record.get("kind", "icecube") == "icecube"
        return ours and not record.get("default")
    except ValueError:
        return any(index.parent.glob("*.safetensors"))  # then loading it will name the damage
    except (OSError, AttributeError, TypeError):
        return False


def _has_learnt(path: Path) -> bool:
    card = read_header(path)["card"]
    record = card.get("validation", {})
    if card.get("trained_on") and record.get("score", 0) < record.get("line_fit", 1.4):
        return True
    announce(f"Passed over {path}, which is not known to beat the line fit. Name it to use it.")
    return False


def _import_code_for(member: Path) -> None:
    """Import the user's modules that register what this model needs, and no others."""
    header = read_header(member)
    bundled = [module for folder in _bundles() for module in sorted(folder.glob("*.py"))]
    modules = [*sorted(member.parent.glob("[!.]*.py")), *bundled, *find_in_runs("*.py")]
    needs: list[Any] = [
        (header["inputs"]["features"], FEATURES),
        (header["architecture"], ARCHITECTURES),
    ]
    for name, register in needs:
        for module in modules:
            text = (
                "" if name in register or name in BUILT_IN else module.read_text("utf-8", "replace")
            )
            if "register" in text and (f'"{name}"' in text or f"'{name}'" in text):
                print(f"Importing your module {module}")
                import_code(module)


def _from_checkpoints(data: Data, checkpoints: Checkpoints, seconds: float) -> Weights:
    deadline = time.monotonic() + seconds
    names = [checkpoints] if isinstance(checkpoints, str | Path) else list(checkpoints)
    folder, files = cache_folder() / "converted", []
    for number, name in enumerate(names, 1):
        matches = [as_path(name)] if as_path(name).is_file() else attached(Path(name).name)
        if len(matches) != 1:
            raise KitError(f"{len(matches)} attached files are named {name}; give its full path.")
        files.append(folder / f"{number}-{matches[0].stem}.safetensors")
        files[-1].unlink(missing_ok=True)
        options = checkpoints[name] if isinstance(checkpoints, Mapping) else {}
        print(
            f"Weights: {matches[0]}, {kit.convert(matches[0], files[-1], **options).card['source']}"
        )
    if len(files) == 1:
        return files[0]
    plain, data = average(load_candidates(files, [MAX_CAP])), open_data(data, QUICK_EVENTS)
    pace = seconds_per_million(plain, data.geometry, deadline)
    events = int(1e6 * (deadline - time.monotonic()) / 2 / pace) if pace else 0  # of two batches
    if events < FEWEST_EVENTS:
        print("There is no time to calibrate these members, so their UNIT vectors are averaged.")
        return plain
    events = min(events, CALIBRATION_EVENTS)
    print(result := blend(files, data, out=folder / "ensemble", caps=[MAX_CAP], events=events))
    return result.ensemble
