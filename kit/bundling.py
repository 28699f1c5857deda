"""Pack the kit for a Kaggle notebook that has no internet: a data set of wheels, and a notebook.

The wheels hold the code as it is on disk, edits included, and need no network and no build tools.
"""

import base64
import hashlib
import importlib.metadata
import json
import math
import re
import shlex
import shutil
import tomllib
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kit
from kit.ensemble.ensemble import Weights, load_ensemble, write_into
from kit.environment import COMPETITION_SLUG
from kit.errors import KitError
from kit.files import PACKAGE, PathLike, as_path, output_folder, packaged, writing_folder
from kit.models.base import own_code

NOTEBOOK_BYTES = 1_000_000
ID = r"[A-Za-z0-9][A-Za-z0-9_-]*/([a-z0-9][a-z0-9-]*)"
TRAVELLING = {
    "weights": ("*.safetensors", "ensemble.json", "*.md"),
    "weights/rna": ("*.safetensors", "ensemble.json", "*.md"),
    "notebooks": ("*.ipynb", "README.md"),
    "docs": ("glossary.md",),
    "submission": ("*-metadata.json",),
}


@dataclass
class Bundle:
    """A bundle's folder. It prints the next steps: to submit it, or to hand it out."""

    folder: Path
    dataset_id: str
    kernel_id: str
    warnings: list[str]
    lessons: bool = False

    def __repr__(self) -> str:
        dataset, kernel = (shlex.quote(str(self.folder / name)) for name in ("dataset", "kernel"))
        if self.lessons:
            return "\n".join([
                *self.warnings,
                f"Wrote {self.folder}. Its README.md tells students how to start. Next:",
                "  1. Run lesson 1 yourself, where your class will.",
                "  2. For Colab or their own computers, give students the whole folder.",
                f"  3. For Kaggle, also upload the kit: kaggle datasets create -p {dataset}",
                f"     Then share the data set {self.dataset_id} with them.",
                "The solutions are not in it. They are in the kit's notebooks/solutions.",
            ])  # fmt: skip
        # A notebook pushed before its data is processed runs on the previous version, or on none.
        ready = f"kaggle datasets status {self.dataset_id} | grep -qi ready"
        running = f"kaggle kernels status {self.kernel_id} | grep -qiE 'queued|running'"
        return "\n".join([
            *self.warnings,
            f"Wrote and validated {self.folder}. Next:",
            f"  kaggle datasets create -p {dataset}",
            f"    (later uploads: kaggle datasets version -m update -p {dataset})",
            f"  sleep 30; until {ready}; do sleep 10; done",
            f"  kaggle kernels push -p {kernel}",
            f"  while {running}; do sleep 30; done",
            f"  kaggle competitions submit {COMPETITION_SLUG} -k {self.kernel_id} -v VERSION"
            " -f submission.csv -m icecube-kit",
            "`kernels push` prints the VERSION. Read its output: it exits with 0 after errors.",
        ])  # fmt: skip


def bundle(
    folder: PathLike,
    owner: str,
    weights: Weights = None,
    *,
    lessons: bool = False,
    attach: Iterable[str] = (),
    code: Iterable[PathLike] = (),
) -> Bundle:
    """Write `folder/dataset` and `folder/kernel`. `attach` names more data sets to attach.

    The modules that hold the members' own classes are found; `code` adds any that they import.
    `lessons` makes it a handout for a class, with `folder/lessons` and a README.
    """
    ensemble = load_ensemble(weights)
    if not ensemble.members:
        raise KitError('The line fit needs no weights: set WEIGHTS = "linefit" in the notebook.')
    own = [file for member in ensemble.networks for file in own_code(member.model)]
    modules = {as_path(file).resolve() for file in [*own, *code]}
    if len({module.name for module in modules}) < len(modules):
        raise KitError("Two of your modules have the same file name, and a bundle is flat.")
    about, run = (_template(name, owner) for name in ("dataset", "kernel"))
    run["dataset_sources"] = [about["id"], *run["dataset_sources"], *attach]

    with writing_folder(
        output_folder(folder, "bundle", *ensemble.files, *modules), "bundle"
    ) as out:
        dataset, kernel = out / "dataset", out / "kernel"
        for place, record in [(dataset, about), (kernel, run)]:
            place.mkdir()
            (place / f"{place.name}-metadata.json").write_text(json.dumps(record, indent=1) + "\n")
        kit_wheel(dataset)
        torch_geometric_wheel(dataset)
        write_into(ensemble, dataset, default=weights is None)  # then an attached one may win
        for file in modules:
            shutil.copyfile(file, dataset / file.name)
        if lessons:
            _add_lessons(out)
        notebook = json.loads((packaged("notebooks") / run["code_file"]).read_bytes())
        notebook["cells"] = [
            c for c in notebook["cells"] if "lesson" not in c["metadata"].get("tags", [])
        ]
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)
        (kernel / run["code_file"]).write_text(json.dumps(notebook, indent=1) + "\n")
        validate(dataset, kernel)
    records = {m.name: m.model.card.get("validation", {}) for m in ensemble.members}
    weak = [name for name, r in records.items() if r.get("score", 0) >= r.get("line_fit", math.inf)]
    warnings = [f"WARNING: {name} was no better than the line fit in training." for name in weak]
    return Bundle(as_path(folder), about["id"], run["id"], warnings, lessons)


def _add_lessons(out: Path) -> None:
    (out / "lessons").mkdir()
    for file in [*packaged("notebooks").glob("*.ipynb"), packaged("docs") / "glossary.md"]:
        shutil.copyfile(file, out / "lessons" / file.name)
    shutil.copyfile(packaged("notebooks") / "README.md", out / "README.md")


def _template(name: str, owner: str) -> dict[str, Any]:
    record = json.loads((packaged("submission") / f"{name}-metadata.json").read_bytes())
    return record | {"id": f"{owner}/{record['id'].split('/')[-1]}"}


def validate(dataset: Path, kernel: Path) -> None:
    """Kaggle's rules for an upload. Its own client reports many breaches as success."""
    about = json.loads((dataset / "dataset-metadata.json").read_bytes())
    run = json.loads((kernel / "kernel-metadata.json").read_bytes())
    notebook = (kernel / run["code_file"]).read_bytes()
    ids = [about["id"], run["id"], *run["dataset_sources"]]
    if bad := [name for name in ids if not re.fullmatch(ID, name)]:
        raise KitError(f"{bad[0]!r} is not a Kaggle id: OWNER/SLUG, in letters, digits and dashes.")
    slug, kernel_slug = (name.split("/")[1] for name in ids[:2])
    odd = [path.name for path in dataset.iterdir() if not re.fullmatch(r"(?a)[\w.-]+", path.name)]
    rules = {
        f"it would rename {odd}": not odd,
        "a data set's slug and title have 6 to 50 characters": all(
            6 <= len(text) <= 50 for text in (slug, about["title"])
        ),
        "a data set has exactly one licence": [list(x) for x in about["licenses"]] == [["name"]],
        "a notebook's title has 5 to 50 characters and matches its slug": (
            5 <= len(run["title"]) <= 50 and run["title"].lower().replace(" ", "-") == kernel_slug
        ),
        "a submitting notebook has the internet switched off": run.get("enable_internet") is False,
        "a notebook is smaller than 1,000,000 bytes": len(notebook) < NOTEBOOK_BYTES,
        "a notebook has a kernelspec": "kernelspec" in json.loads(notebook)["metadata"],
    }
    if broken := [rule for rule, kept in rules.items() if not kept]:
        raise KitError(f"Kaggle would refuse this bundle: {'; '.join(broken)}.")


def kit_wheel(folder: Path) -> None:
    code = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.npz"), PACKAGE / "py.typed"]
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
    _write_wheel(folder, f"icecube_kit-{kit.__version__}", files, info)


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
    _write_wheel(folder, f"torch_geometric-{installed.version}", files, info)


def _write_wheel(folder: Path, name: str, files: dict[str, bytes], info: dict[str, bytes]) -> None:
    tags = b"Wheel-Version: 1.0\nGenerator: icecube-kit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    about = f"{name}.dist-info"
    files = files | {f"{about}/{key}": data for key, data in (info | {"WHEEL": tags}).items()}
    record = []
    with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{path},sha256={digest},{len(data)}\n")
        wheel.writestr(f"{about}/RECORD", "".join([*record, f"{about}/RECORD,,\n"]))
