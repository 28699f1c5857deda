"""Find the weights that a bundle, earlier notebooks or attached checkpoints provide."""

import importlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.data.events import MAX_PULSES
from kit.data.features import FEATURES
from kit.data.folder import Data
from kit.ensemble.ensemble import INDEX, Weights, average, is_member, is_table, shipped_weights
from kit.environment import attached, find_in_runs
from kit.errors import KitError, announce
from kit.files import PathLike, as_path
from kit.inference.blend import load_candidates
from kit.inference.submit import TIME_LIMIT
from kit.models.base import ARCHITECTURES, BUILT_IN, import_code
from kit.models.files import load, read_header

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

    A checkpoint may be a team's whole folder. Several are blended in a tenth of `time_limit`.
    """
    if weights is not None and checkpoints:
        raise KitError("Give weights or checkpoints, not both; `kit blend` mixes the two.")
    if checkpoints:
        published = importlib.import_module("kit.published.gather")
        return published.from_checkpoints(data, checkpoints, CALIBRATION_SHARE * time_limit)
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
            return average(load_candidates(models, [MAX_PULSES]))
        weights = found[0] if found else shipped_weights()
    print(f"Weights: {weights}")
    if isinstance(weights, str | Path) and weights != "linefit" and not is_table(Path(weights)):
        path = as_path(weights)
        folder = path.parent if path.suffix == ".json" else path
        inside = (file for file in folder.glob("*.safetensors") if is_member(file, quiet=True))
        for member in inside if folder.is_dir() else [path]:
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
