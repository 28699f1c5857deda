"""Wheels of the code as it is on disk, edits included, made with no network and no build tools."""

import base64
import hashlib
import importlib.metadata
import tomllib
import zipfile
from pathlib import Path

import kit
from kit.errors import KitError
from kit.files import PACKAGE, packaged

TRAVELLING = {
    "weights": ("*.safetensors", "ensemble.json", "*.md"),
    "weights/rna": ("*.safetensors", "ensemble.json", "*.md"),
    "notebooks": ("*.ipynb",),
    "submission": ("*-metadata.json",),
}


def kit_wheel(folder: Path) -> None:
    code = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.npz")]
    files = {f"kit/{path.relative_to(PACKAGE).as_posix()}": path.read_bytes() for path in code}
    for name, patterns in TRAVELLING.items():
        found = (path for pattern in patterns for path in packaged(name).glob(pattern))
        files |= {f"kit/{name}/{path.name}": path.read_bytes() for path in found}
    if packaged("weights").parent == PACKAGE:
        requires = importlib.metadata.requires("icecube-kit") or []
    else:
        project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
        requires = project["dependencies"]
    metadata = ["Metadata-Version: 2.1", "Name: icecube-kit", f"Version: {kit.__version__}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    info = {
        "METADATA": "\n".join([*metadata, ""]).encode(),
        "entry_points.txt": b"[console_scripts]\nkit = kit.cli:main\n",
    }
    _write(folder, f"icecube_kit-{kit.__version__}", files, info)


def torch_geometric_wheel(folder: Path) -> None:
    """It is pure Python, so the installed files are all that its own wheel held."""
    try:
        installed = importlib.metadata.distribution("torch-geometric")
    except importlib.metadata.PackageNotFoundError as error:
        raise KitError("The bundle needs torch-geometric: pip install torch-geometric.") from error
    files, info = {}, {}
    for file in installed.files or []:
        top, *rest = file.parts
        if top == "torch_geometric" and file.suffix != ".pyc":
            files[file.as_posix()] = file.read_binary()
        elif top.endswith(".dist-info") and (file.name == "METADATA" or "LICENSE" in file.name):
            info["/".join(rest)] = file.read_binary()
    _write(folder, f"torch_geometric-{installed.version}", files, info)


def _write(folder: Path, name: str, files: dict[str, bytes], info: dict[str, bytes]) -> None:
    tags = b"Wheel-Version: 1.0\nGenerator: icecube-kit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files = files | {
        f"{name}.dist-info/{key}": data for key, data in (info | {"WHEEL": tags}).items()
    }
    record = []
    with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{path},sha256={digest},{len(data)}\n")
        wheel.writestr(
            f"{name}.dist-info/RECORD", "".join([*record, f"{name}.dist-info/RECORD,,\n"])
        )
