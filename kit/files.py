"""Write files and folders so that a crash or a slip loses nothing."""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from kit.errors import KitError, announce

PathLike = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parent
OWNER_LIST = ".made-by-kit"
# What operating systems, Jupyter and interrupted writes leave in folders.
LITTER = re.compile(
    r"\._.*|\..*\.partial|\.DS_Store|\.directory|\.ipynb_checkpoints|__MACOSX|__pycache__"
    r"|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        remedy = " `kit.save(model, path)` writes one." if hasattr(path, "state_dict") else ""
        raise KitError(f"Give the path of a file or folder, not {path!r:.80}.{remedy}")
    return Path(path).expanduser().absolute()


def one_or_many(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]


def packaged(name: str) -> Path:
    """A folder that travels with the code: inside an installed package, beside a checkout's."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def run_folder(model_file: Path) -> Path:
    """The checkpoints and earlier versions of `name.safetensors` are in `name.run`, beside it."""
    return model_file.with_name(model_file.name.removesuffix(".safetensors") + ".run")


def _refuse_inputs(out: Path, inputs: tuple[PathLike | None, ...]) -> None:
    target = out.resolve()
    if target.is_relative_to(packaged("weights").resolve()):
        raise KitError(f"{out} is among the shipped weights, which the kit never writes to.")
    for source in (as_path(path).resolve() for path in inputs if path):
        if source.is_dir() and target.is_relative_to(source):
            raise KitError(f"{out} is inside the data folder, which the kit never writes to.")
        if source.is_relative_to(target):
            raise KitError(f"Writing {out} would replace the input {source}; choose another --out.")


def output_file(path: PathLike, *inputs: PathLike | None) -> Path:
    """Check that `path` may and can be written, before hours go into computing it."""
    path = as_path(path)
    if path.is_dir():
        raise KitError(f"{path} is a folder; give the name of a file.")
    _refuse_inputs(path, inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise KitError(f"{path.parent} is read-only; choose another place for the output.")
    return path


def output_folder(folder: PathLike, kind: str, *inputs: PathLike | None) -> Path:
    """Check that `folder` is new, empty, or an earlier `kind` of output and nothing else."""
    folder = as_path(folder).resolve()
    _refuse_inputs(folder, inputs)
    if folder.is_file():
        raise KitError(f"{folder} is a file; give the name of a folder.")
    listing = folder / OWNER_LIST
    made_as, *ours = listing.read_text("utf-8").split("\n") if listing.exists() else [kind]
    foreign = sorted(set(contents(folder)) - set(ours if made_as == kind else []))
    if foreign:
        raise KitError(
            f"{folder} holds files that `kit {kind}` did not write, such as {foreign[0]}; "
            "choose a new or empty folder."
        )
    return folder


def contents(folder: Path) -> list[str]:
    """All that lies under a folder, apart from litter."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.name != OWNER_LIST)
    return sorted(path.as_posix() for path in paths if not any(map(LITTER.fullmatch, path.parts)))


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def free_name(folder: Path, stem: str, suffix: str) -> Path:
    names = (stem + suffix if number == 1 else f"{stem}-{number}{suffix}" for number in count(1))
    return next(folder / name for name in names if not (folder / name).exists())


def keep_copy(path: Path, folder: Path | None = None) -> None:
    """Copy a file that is about to be replaced: a model to its run's folder, any other nearby."""
    if folder:
        folder.mkdir(exist_ok=True)
        kept = free_name(folder, "previous", ".safetensors")
    else:
        kept = free_name(path.parent, f"{path.stem}.previous", path.suffix)
    with writing(kept) as temporary:
        shutil.copyfile(path, temporary)
    announce(f"The earlier {path.name} is kept as {kept}.")


@contextmanager
def writing(path: Path, keep_old: bool | Path = False) -> Iterator[Path]:
    """Yield a temporary name, which replaces `path` only if the block finishes.

    `keep_old` keeps a copy of a file that differs from the new one; it may name a folder for that.
    """
    temporary = temporary_name(path)
    try:
        temporary.touch()
        mode = temporary.stat().st_mode  # some writers replace the file by a private one
        yield temporary
        if temporary.stat().st_mode != mode:
            temporary.chmod(mode)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if keep_old and path.exists() and not filecmp.cmp(path, temporary, shallow=False):
            keep_copy(path, keep_old if isinstance(keep_old, Path) else None)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing_folder(folder: PathLike, kind: str) -> Iterator[Path]:
    """Like `writing`, for a whole folder. The old one is kept if it has a model that would go."""
    folder = output_folder(folder, kind)
    new, old = temporary_name(folder), free_name(folder.parent, f"{folder.name}.previous", "")
    new.mkdir(parents=True)
    try:
        yield new
        (new / OWNER_LIST).write_text("\n".join([kind, *contents(new)]), "utf-8", newline="\n")
        if output_folder(folder, kind).exists():
            folder.rename(old)
        new.rename(folder)
        if old.exists() and _models(old) - _models(folder) - _models(packaged("weights")):
            announce(f"The earlier {folder.name} has other models, and is kept as {old}.")
        else:
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _models(folder: Path) -> set[str]:
    """Of model files, and of the tables of answers beside them in an ensemble."""
    endings = (".safetensors", ".parquet") if any(folder.rglob("ensemble.json")) else ".safetensors"
    names = [name for name in contents(folder) if name.endswith(endings)]
    return {digest((folder / name).read_bytes()) for name in names}


def digest(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:24]


def lock(path: Path, timeout: float = -1) -> FileLock:
    """Lets one process of this machine at a time work on `path`. A kill releases it."""
    name = f"icecube-kit-{digest(os.fsencode(path.resolve()))}.lock"
    return FileLock(Path(tempfile.gettempdir()) / name, timeout, mode=0o666)


def cache_folder() -> Path:
    """The user's cache or, where that cannot be written, one that lasts for this process."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    with suppress(OSError, RuntimeError):
        folder = as_path(os.environ.get("KIT_CACHE") or Path(home) / "icecube-kit")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_temporary_cache().name)


@cache
def _temporary_cache() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="icecube-kit-")


def cached_folder(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder of the cache. `fill` writes it, unless it is there with every file at its size."""
    folder, record = cache_folder() / name, cache_folder() / f"{name}.sizes"

    def sizes() -> bytes:
        return repr([(n, (folder / n).stat().st_size) for n in contents(folder)]).encode()

    with lock(folder):
        if not (record.exists() and record.read_bytes() == sizes()):
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            record.write_bytes(sizes())
    return folder
