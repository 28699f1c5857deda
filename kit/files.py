"""Write files and folders so that a crash or a slip loses nothing."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kit.errors import KitError

PathLike = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parent
OWNER_LIST = ".made-by-kit"


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def packaged(name: str) -> Path:
    """A folder that travels with the code: inside an installed package, beside a checkout's."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return as_path(os.environ.get("KIT_CACHE") or Path(home) / "icecube-kit")


def _refuse_protected(path: Path, data: Path | None) -> None:
    for name, folder in [("shipped weights", packaged("weights")), ("data folder", data)]:
        if folder and path.resolve().is_relative_to(folder.resolve()):
            raise KitError(f"{path} is inside the {name}, which the kit never writes to.")


def output_file(path: PathLike, data: Path | None = None) -> Path:
    """Check that `path` may and can be written, before hours go into computing it."""
    path = as_path(path)
    _refuse_protected(path, data)
    if path.is_dir():
        raise KitError(f"{path} is a folder; give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise KitError(f"{path.parent} is read-only; choose another place for the output.")
    return path


def output_folder(folder: PathLike, kind: str, data: Path | None = None) -> Path:
    """Check that `folder` is new, empty, or an earlier `kind` of output and nothing else."""
    folder = as_path(folder).resolve()
    _refuse_protected(folder, data)
    if folder.is_file():
        raise KitError(f"{folder} is a file; give the name of a folder.")
    listing = folder / OWNER_LIST
    made_as, *ours = listing.read_text("utf-8").splitlines() if listing.exists() else [kind]
    foreign = sorted(set(_contents(folder)) - set(ours if made_as == kind else []))
    if foreign:
        raise KitError(
            f"{folder} holds files that `kit {kind}` did not write, such as {foreign[0]}; "
            "choose a new or empty folder."
        )
    return folder


def _contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name != OWNER_LIST)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which replaces `path` only if the block finishes."""
    temporary = temporary_name(path)
    try:
        temporary.touch()
        mode = temporary.stat().st_mode  # some writers replace the file by a private one
        yield temporary
        if temporary.stat().st_mode != mode:
            temporary.chmod(mode)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing_folder(folder: PathLike, kind: str) -> Iterator[Path]:
    """Like `writing`, for a whole folder."""
    folder = output_folder(folder, kind)
    new = temporary_name(folder)
    old = folder.with_name(f"{folder.name}.replaced{new.suffixes[-2]}")  # in sight, after a kill
    new.mkdir(parents=True)
    try:
        yield new
        (new / OWNER_LIST).write_text("\n".join([kind, *_contents(new)]), "utf-8")
        if output_folder(folder, kind).exists():
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)
