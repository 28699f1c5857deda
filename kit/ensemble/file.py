"""What ensemble.json says of an ensemble for directions."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from kit.data.splits import Selection
from kit.ensemble.calibration import Curve
from kit.ensemble.folder import copy_members, member_file, read_index, write_index
from kit.ensemble.mix import Ensemble, Member
from kit.errors import KitError
from kit.files import PathLike, as_path, packaged, writing_folder

Weights = Ensemble | PathLike | None


def shipped_weights() -> Path:
    return packaged("weights")


def load_ensemble(weights: Weights = None) -> Ensemble:
    """A folder or its ensemble.json, one model file, "linefit", or by default the shipped one."""
    if isinstance(weights, Ensemble):
        return weights
    if str(weights) == "linefit":
        return Ensemble()
    from kit.models.files import load

    path = as_path(weights or shipped_weights())
    if not path.is_dir() and path.suffix.lower() != ".json":
        model = load(path)
        return Ensemble([Member(path, model, model.inputs.max_pulses)], [[1.0]])
    return read_index(path, "icecube", _parse)


def _parse(record: dict[str, Any], folder: Path) -> Ensemble:
    members = [_member(entry, folder) for entry in record["members"]]
    weights = [[float(weight) for weight in row] for row in record["weights"]]
    if not members or [len(row) for row in weights] != list(range(1, len(members) + 1)):
        raise KitError(
            "weights must hold a list for the first member, for the first two, and so on."
        )
    if not all(np.isfinite(row).all() and sum(row) > 0 for row in weights):
        raise KitError("each list of weights must be finite and add up to more than 0.")
    if not isinstance(record.get("rotations", False), bool):
        raise KitError("rotations must be true or false, without quotes.")
    ensemble = Ensemble(members, weights, rotations=record.get("rotations", False))
    ensemble.radius = _curve(record.get("radius"))
    if record.get("fitted_on"):
        ensemble.fitted_on = Selection.from_json(record["fitted_on"])
    if record.get("combiner"):
        from kit.ensemble.combiners import COMBINERS

        ((kind, values),) = record["combiner"].items()
        ensemble.combiner = COMBINERS[kind](**values)
    ensemble.mix(np.ones((len(members), 1, 3), np.float32))  # fail now, not after hours of work
    return ensemble


def _member(entry: dict[str, Any], folder: Path) -> Member:
    from kit.models.files import load

    path = member_file(folder, entry["file"])
    model = load(path)
    pulses, draws = int(entry["pulses"]), int(entry["draws"])
    if not (1 <= pulses <= model.inputs.max_pulses and 1 <= draws <= 1_000):
        raise KitError(
            f"{path.name} takes 1 to {model.inputs.max_pulses} pulses and 1 to 1,000 draws."
        )
    return Member(path, model, pulses, draws, _curve(entry.get("lengths")))


def _curve(record: dict[str, Any] | None) -> Curve | None:
    if record is None:
        return None
    lengths, values = np.array([record["lengths"], record["values"]], float)
    if not (len(values) and np.isfinite([lengths, values]).all()):
        raise KitError("a calibration needs finite lengths and values.")
    return Curve(lengths.tolist(), values.tolist())


def save_ensemble(ensemble: Ensemble, folder: PathLike) -> Path:
    with writing_folder(folder, "blend") as out:
        write_into(ensemble, out)
    return as_path(folder)


def write_into(ensemble: Ensemble, folder: Path) -> None:
    names = copy_members([member.path for member in ensemble.members], folder)
    combiner = ensemble.combiner
    record = {
        "members": [
            {
                "file": names[member.path],
                "pulses": member.pulses,
                "draws": member.draws,
                "lengths": member.lengths and member.lengths._asdict(),
            }
            for member in ensemble.members
        ],
        "weights": ensemble.weights,
        "rotations": ensemble.rotations,
        "fitted_on": ensemble.fitted_on and asdict(ensemble.fitted_on),
        "radius": ensemble.radius and ensemble.radius._asdict(),
        "combiner": combiner and {type(combiner).__name__.lower(): asdict(combiner)},
    }
    write_index(folder, "icecube", record)
