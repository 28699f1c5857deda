"""An ensemble: how it turns its members' answers into one vector per event, and its folder.

On disk, an ensemble of either track is a flat folder of model files, listed by ensemble.json.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kit.data.splits import Selection
from kit.directions import length, unit
from kit.errors import KitError, announce, require_positive
from kit.files import (
    LITTER,
    PathLike,
    as_path,
    free_name,
    one_or_many,
    output_folder,
    packaged,
    writing_folder,
)

if TYPE_CHECKING:  # the line fit is an ensemble too, and needs neither torch nor scipy
    from kit.ensemble.sky import Calibration, Sky
    from kit.ensemble.stacker import Stack, Vote
    from kit.models.base import Model

FORMAT = 1
INDEX = "ensemble.json"
DRAWS = 4

Parsed = TypeVar("Parsed")
Weights: TypeAlias = "Ensemble | Model | PathLike | None"


class Curve(NamedTuple):
    """A value for each vector length, linear between the points and level beyond them."""

    lengths: list[float]
    values: list[float]

    def at(self, vectors: np.ndarray) -> np.ndarray:
        return np.interp(length(vectors), self.lengths, self.values)

    def rescale(self, vectors: np.ndarray) -> np.ndarray:
        """The same directions, with the curve's values as their lengths. Zero and NaN stay."""
        lengths = self.at(vectors) * np.sign(length(vectors))
        return (unit(vectors) * lengths[..., None]).astype(np.float32)


UNIT_LENGTH = Curve([1.0], [1.0])


@dataclass(frozen=True, repr=False)
class Member:
    """A model at a pulse cap, or a table of answers. `lengths` brings it to the common scale."""

    path: Path
    model: Any  # a `Model` or a `Table`
    pulses: int  # 0 for a table
    draws: int = DRAWS
    lengths: Curve | None = None

    def __repr__(self) -> str:
        return f"Member({self.name})"

    @property
    def name(self) -> str:
        return self.path.name if self.is_table else f"{self.path.stem} @ {self.pulses}"

    @property
    def is_table(self) -> bool:
        return not self.pulses

    @property
    def has_sky(self) -> bool:
        """Has it learnt a distribution over the sky?"""
        return bool(getattr(self.model, "has_sky", False))

    def scaled(self, vectors: np.ndarray) -> np.ndarray:
        return self.lengths.rescale(vectors) if self.lengths else vectors


class StackNetwork(NamedTuple):
    """A model from (events, members, width) of the first members' `evidence` to vectors."""

    path: Path
    model: Any


@dataclass(repr=False)
class Ensemble:
    """Members come most valuable first, and `weights[k]` blends the first k + 1 of them.

    With no members at all, it is the line fit.
    """

    members: list[Member] = field(default_factory=list)
    weights: list[list[float]] = field(default_factory=list)
    combiner: "Vote | Stack | None" = None
    rotations: bool = False
    calibration: "Calibration | None" = None  # stands in for the members' distributions
    fitted_on: Selection | None = None
    alone: bool = False  # it only stands for one model that was named
    stack: StackNetwork | None = None  # where all of its members answer, it answers in their place
    clip: float | None = None  # the largest component that a member's vector may bring to the sum

    def __repr__(self) -> str:
        return f"Ensemble({', '.join(member.name for member in self.members) or 'the line fit'})"

    @property
    def has_sky(self) -> bool:
        """Can it say how sure it is?"""
        return bool(self.calibration) or any(member.has_sky for member in self.members)

    @property
    def has_own_sky(self) -> bool:
        """Do the members with a distribution carry so much weight that it describes the blend?"""
        weighted = zip(self.members, self.weights[-1], strict=True) if self.members else []
        return sum(weight for member, weight in weighted if member.has_sky) > 0.75

    @property
    def networks(self) -> list[Member]:
        return [member for member in self.members if not member.is_table]

    @property
    def parts(self) -> list[Member | StackNetwork]:
        return [*self.members, self.stack] if self.stack else [*self.members]

    @property
    def files(self) -> list[Path]:
        """Those that it may have been read from."""
        paths = [part.path for part in self.parts if part.path.is_absolute()]
        return [file for path in paths for file in (path, path.with_name(INDEX))]

    @property
    def learners(self) -> dict[str, list[Selection | None]]:
        """What each member, and the blend, has learnt from; see `Model.learnt`."""
        found = {str(part.path): part.model.learnt for part in self.parts}
        return found | ({"The blend": [self.fitted_on]} if self.fitted_on else {})

    def mix(self, vectors: np.ndarray) -> np.ndarray:
        """(members, events, 3), NaN where a member gave no answer -> (events, 3), 0 where none did.

        Vectors are added as they are: an unsure member's short vector counts for little.
        """
        if not self.members:
            return np.zeros(vectors.shape[1:], np.float32)
        answered = np.isfinite(vectors).all(axis=2)
        vectors = np.where(answered[..., None], vectors, 0)
        vectors = vectors.clip(-self.clip, self.clip) if self.clip else vectors
        count = len(self.members)
        table = np.array([[*row, *[0] * (count - len(row))] for row in [[], *self.weights]])
        # Any other set than the first k has no fit of its own: its members all count positively.
        others = np.maximum(table[-1], 0.01)[:, None] * answered
        others /= others.sum(axis=0).clip(min=1e-9)
        first_k = (answered[:-1] >= answered[1:]).all(axis=0)
        weights = np.where(first_k, table[answered.sum(axis=0)].T, others)
        mixed = np.einsum("me,mei->ei", weights.astype(np.float32), vectors)
        if self.combiner:
            complete = answered.all(axis=0)
            mixed[complete] = self.combiner(vectors[:, complete], table[-1])
        return mixed

    def sky(self, vectors: np.ndarray, distributions: dict[int, np.ndarray]) -> "Sky | None":
        """The members' own distributions, by their positions, as one; or else a calibrated one."""
        from kit.ensemble.sky import pooled

        if distributions:
            shares = [max(self.weights[-1][index], 0.01) for index in distributions]
            return pooled(list(distributions.values()), shares)
        return self.calibration.at(vectors) if self.calibration else None


def average(members: list[Member], rotations: bool = False) -> Ensemble:
    """Equal weights, fitted on nothing. If any lengths are on their own scale, of unit vectors."""
    if any(member.model.card.get("own_scale") for member in members):
        members = [replace(member, lengths=UNIT_LENGTH) for member in members]
    return Ensemble(members, equal_weights(len(members)), rotations=rotations)


def equal_weights(count: int) -> list[list[float]]:
    return [[1 / size] * size for size in range(1, count + 1)]


def shipped_weights() -> Path:
    """The folder of the ensemble that comes with the kit."""
    return packaged("weights")


def load_ensemble(weights: Weights = None) -> Ensemble:
    """An ensemble's folder, a model or its file, a table, "linefit", or else the shipped one."""
    if isinstance(weights, Ensemble):
        return weights
    if weights == "linefit":
        return Ensemble()
    from kit.models.base import Model
    from kit.models.files import load

    if isinstance(weights, Model):
        path, model = Path(getattr(weights, "architecture", "model")), weights
    else:
        path = as_path(shipped_weights() if weights is None else weights)
        if path.is_dir() or path.suffix.lower() == ".json":
            return read_index(path, "icecube", _parse)
        if is_table(path):
            return Ensemble([table_member(path)], [[1.0]])
        model = load(path)
    if not hasattr(model.inputs, "max_pulses"):
        raise KitError(f"{path} is a model for other data than pulses.")
    return Ensemble([Member(path, model, model.inputs.max_pulses)], [[1.0]], alone=True)


def is_table(path: Path) -> bool:
    return bool({suffix.lower() for suffix in path.suffixes[-2:]} & {".csv", ".parquet", ".pq"})


def table_member(path: Path, lengths: Curve | None = None) -> Member:
    from kit.ensemble.table import Table

    return Member(path, Table(path), pulses=0, draws=1, lengths=lengths)


def _parse(record: dict[str, Any], folder: Path) -> Ensemble:
    members = [_member(entry, folder) for entry in record["members"]]
    weights = [[float(weight) for weight in row] for row in record["weights"]]
    if not members or [len(row) for row in weights] != list(range(1, len(members) + 1)):
        raise KitError("weights must hold a list for the first member, the first two, and so on.")
    if not all(np.isfinite(row).all() and sum(row) > 0 for row in weights):
        raise KitError("each list of weights must be finite and add up to more than 0.")
    if not isinstance(record.get("rotations", False), bool):
        raise KitError("rotations must be true or false, without quotes.")
    ensemble = Ensemble(members, weights, rotations=record.get("rotations", False))
    if record.get("calibration") or record.get("radius"):
        ensemble.calibration = _calibration(record)
    if record.get("fitted_on"):
        ensemble.fitted_on = Selection.from_json(record["fitted_on"])
    if record.get("combiner"):
        from kit.ensemble.stacker import COMBINERS

        ((kind, values),) = record["combiner"].items()
        ensemble.combiner = COMBINERS[kind](**values)
    ensemble.clip = record.get("clip")
    require_positive(clip=ensemble.clip)
    if record.get("stack"):
        ensemble.stack = _stack(member_file(folder, record["stack"]), members)
    ensemble.mix(np.ones((len(members), 1, 3), np.float32))  # fail now, not after hours of work
    return ensemble


def _member(entry: dict[str, Any], folder: Path) -> Member:
    from kit.models.files import load

    path = member_file(folder, entry["file"])
    if is_table(path):
        return table_member(path, _curve(entry.get("lengths")))
    model = load(path)
    pulses, draws = int(entry["pulses"]), int(entry["draws"])
    if not (1 <= pulses <= (most := model.inputs.max_pulses) and 1 <= draws <= 1_000):
        raise KitError(f"{path.name} takes 1 to {most} pulses and 1 to 1,000 draws.")
    return Member(path, model, pulses, draws, _curve(entry.get("lengths")))


def _stack(path: Path, members: list[Member]) -> StackNetwork:
    from kit.models.files import load

    stack = StackNetwork(path, load(path, input_type=None))
    count = getattr(stack.model.inputs, "members", 0)
    widths = [getattr(member.model, "evidence_width", 0) for member in members[:count]]
    if not count or widths != [stack.model.inputs.width] * count:
        raise KitError(f"{path.name} is not a stack over this ensemble's first members.")
    return stack


def _calibration(record: dict[str, Any]) -> "Calibration":
    from kit.ensemble.sky import Calibration, from_radii

    radii = _curve(record.get("radius"))
    calibration = from_radii(*radii) if radii else Calibration(**record["calibration"])
    if not np.isfinite(calibration.at(np.ones((1, 3))).radii(np.ones((1, 3)), 0.68)).all():
        raise KitError("a calibration needs finite lengths and values.")
    return calibration


def _curve(record: dict[str, Any] | None) -> Curve | None:
    if record is None:
        return None
    lengths, values = np.array([record["lengths"], record["values"]], float)
    if not (len(values) and np.isfinite([lengths, values]).all()):
        raise KitError("a calibration needs finite lengths and values.")
    return Curve(lengths.tolist(), values.tolist())


def save_ensemble(ensemble: Ensemble, folder: PathLike) -> Path:
    """Write ensemble.json and a copy of each member's file into a folder."""
    with writing_folder(output_folder(folder, "blend"), "blend") as out:
        write_into(ensemble, out)
    return as_path(folder)


def write_into(ensemble: Ensemble, folder: Path, **further: Any) -> None:
    if unsaved := [member.name for member in ensemble.members if not member.path.is_absolute()]:
        raise KitError(f"{unsaved[0]} has no file; write one with kit.save, and name that.")
    tables = {member.path: member.model for member in ensemble.members if member.is_table}
    names = copy_members([part.path for part in ensemble.parts if part.path not in tables], folder)
    for path, table in tables.items():
        names[path] = _upload_name(folder, path.name.split(".")[0], ".parquet")
        table.write(folder / names[path])
    members = [
        {"file": names[m.path], "pulses": m.pulses, "draws": m.draws}
        | {"lengths": m.lengths and m.lengths._asdict()}
        for m in ensemble.members
    ]
    combiner = ensemble.combiner
    record = {
        "members": members,
        "weights": ensemble.weights,
        "rotations": ensemble.rotations,
        "calibration": ensemble.calibration and asdict(ensemble.calibration),
        "combiner": combiner and {type(combiner).__name__.lower(): asdict(combiner)},
        "fitted_on": ensemble.fitted_on and asdict(ensemble.fitted_on),
        "stack": ensemble.stack and names[ensemble.stack.path],
        "clip": ensemble.clip,
    }
    write_index(folder, "icecube", record | further)


def model_files(paths: PathLike | Iterable[PathLike], setting: str = "max_pulses") -> list[Path]:
    """These files, and in these folders the models whose inputs have that `setting`; each once."""
    found = []
    for path in map(as_path, one_or_many(paths)):
        inside = sorted(path.glob("*.safetensors"))
        found += [file for file in inside if is_member(file, setting)] if path.is_dir() else [path]
        found += sorted(path.glob("*.parquet")) if (path / INDEX).exists() else []  # its tables
    if not found:
        raise KitError("There are no model files to blend.")
    return list(dict.fromkeys(found))


def is_member(path: Path, setting: str = "max_pulses", quiet: bool = False) -> bool:
    """Is a file that was found, not named, a model of this track? If not, say so."""
    from kit.models.files import read_header

    if LITTER.fullmatch(path.name):
        return False
    try:
        if setting not in read_header(path).get("inputs", ()):
            raise KitError(f"{path} is a model for other data.")
    except KitError as error:
        if not quiet:
            announce(f"Passed over: {error}")
        return False
    return True


def read_index(path: Path, kind: str, parse: Callable[[dict[str, Any], Path], Parsed]) -> Parsed:
    """Parse a folder's index. Whatever goes wrong becomes a message that names the file."""
    path = path / INDEX if path.is_dir() else path
    if not path.is_file():
        raise KitError(f"{path} is missing. Name one model file, or blend several first.")
    try:
        record = json.loads(path.read_bytes())
        if (version := int(record["format"])) > FORMAT:
            raise KitError(f"its format is {version} and this kit reads {FORMAT}; upgrade the kit.")
        if (found := record.get("kind", "icecube")) != kind:
            raise KitError(f"it lists {found} models, and this command needs {kind} ones.")
        return parse(record, path.parent)
    except KitError as error:
        raise KitError(f"{path}: {error}") from error
    except KeyError as error:
        raise KitError(f"{path} lacks the entry {error}.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise KitError(f"{path} is not a valid ensemble file: {error}.") from error


def write_index(folder: Path, kind: str, record: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "kind": kind, **record}, indent=1)
    (folder / INDEX).write_text(text + "\n")


def member_file(folder: Path, name: str) -> Path:
    if Path(name).name != name or "\\" in name:
        raise KitError(f"the member {name!r} must be a file in the ensemble's own folder.")
    return folder / name


def copy_members(paths: Iterable[Path], folder: Path) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for path in dict.fromkeys(paths):
        names[path] = _upload_name(folder, path.stem, ".safetensors")
        shutil.copyfile(path, folder / names[path])
    return names


def _upload_name(folder: Path, stem: str, suffix: str) -> str:
    """One that an upload to Kaggle leaves alone."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "-_") else "_" for c in stem)
    return free_name(folder, plain, suffix).name
