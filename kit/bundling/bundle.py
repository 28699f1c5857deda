"""A data set and a notebook, ready for Kaggle's command line."""

import json
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.bundling.rules import validate
from kit.bundling.wheels import kit_wheel, torch_geometric_wheel
from kit.ensemble.file import Weights, load_ensemble, write_into
from kit.errors import KitError
from kit.files import PathLike, as_path, packaged, writing_folder
from kit.models.own_code import own_code
from kit.platform import COMPETITION_SLUG


@dataclass
class Bundle:
    folder: Path
    kernel_id: str

    def __repr__(self) -> str:
        dataset, kernel = (shlex.quote(str(self.folder / name)) for name in ("dataset", "kernel"))
        return "\n".join([
            f"Wrote and validated {self.folder}. Next:",
            f"  kaggle datasets create -p {dataset}",
            f"    (later uploads: kaggle datasets version -m update -p {dataset})",
            f"  kaggle kernels push -p {kernel}",
            f"  kaggle kernels status {self.kernel_id}",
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
    """
    ensemble = load_ensemble(weights)
    if not ensemble.members:
        raise KitError('The line fit needs no weights: set WEIGHTS = "linefit" in the notebook.')
    own = [file for member in ensemble.members for file in own_code(member.model.architecture)]
    modules = {as_path(file).resolve() for file in [*own, *code]}
    if len({module.name for module in modules}) < len(modules):
        raise KitError("Two of your modules have the same file name, and a bundle is flat.")
    about, run = (_template(name, owner) for name in ("dataset", "kernel"))
    run["dataset_sources"] = [about["id"], *run["dataset_sources"], *attach]

    with writing_folder(folder, "bundle") as out:
        dataset, kernel = out / "dataset", out / "kernel"
        for place, record in [(dataset, about), (kernel, run)]:
            place.mkdir()
            (place / f"{place.name}-metadata.json").write_text(json.dumps(record, indent=1) + "\n")
        kit_wheel(dataset)
        torch_geometric_wheel(dataset)
        write_into(ensemble, dataset)
        for file in [*modules, *(packaged("notebooks").glob("*.ipynb") if lessons else [])]:
            shutil.copyfile(file, dataset / file.name)
        notebook = json.loads((packaged("notebooks") / run["code_file"]).read_bytes())
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)
        (kernel / run["code_file"]).write_text(json.dumps(notebook, indent=1) + "\n")
        validate(dataset, kernel)
    return Bundle(as_path(folder), run["id"])


def _template(name: str, owner: str) -> dict[str, Any]:
    record = json.loads((packaged("submission") / f"{name}-metadata.json").read_bytes())
    return record | {"id": f"{owner}/{record['id'].split('/')[-1]}"}
