"""Any ensemble on disk: a flat folder of model files, and ensemble.json to list them."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from kit.errors import KitError
from kit.files import PathLike, as_path

FORMAT = 1
INDEX = "ensemble.json"

Parsed = TypeVar("Parsed")


def model_files(paths: Iterable[PathLike]) -> list[Path]:
    """These files, and those in these folders, each once."""
    found = [
        file
        for path in map(as_path, paths)
        for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
    ]
    if not found:
        raise KitError("There are no model files to blend.")
    return list(dict.fromkeys(found))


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
    """Copy the files in, under names that an upload to Kaggle leaves alone."""
    names: dict[Path, str] = {}
    for path in dict.fromkeys(paths):
        stem = "".join(c if c.isascii() and (c.isalnum() or c in "-_") else "_" for c in path.stem)
        while (folder / f"{stem}.safetensors").exists():
            stem += f"-{len(names) + 1}"
        names[path] = f"{stem}.safetensors"
        shutil.copyfile(path, folder / names[path])
    return names
