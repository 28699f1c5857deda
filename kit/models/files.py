"""Model files: safetensors with a JSON header. Opening one runs nothing that it holds."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kit.data.inputs import Inputs
from kit.errors import KitError
from kit.files import PathLike, as_path, output_file, writing
from kit.models.base import LEAST_CHARGE, Model, architecture, create

FORMAT = 1


def write_tensors(
    path: Path, kind: str, header: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    text = json.dumps({"format": FORMAT, "kind": kind, **header})
    plain, seen = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        memory = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.detach().to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    with writing(path) as temporary:
        try:
            safetensors.torch.save_file(plain, temporary, {"kit": text})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise KitError(f"{path} is missing." if not path.exists() else f"{path} is not a file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["kit"])
            version, found = int(header["format"]), header["kind"]
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise KitError(
            f"{path} is not a kit {kind} file, or is cut short ({error}). "
            "A published PyTorch checkpoint needs `kit convert` first."
        ) from error
    if version > FORMAT:
        raise KitError(f"{path} has format {version} and this kit reads {FORMAT}; upgrade the kit.")
    if found != kind:
        raise KitError(f"{path} is a {found} file, not a {kind} file.")
    return header, tensors


def describe(model: Model) -> dict[str, Any]:
    """All that it takes to build the model again, as it will read back from JSON."""
    if "architecture" not in vars(type(model)):
        raise KitError(f'{type(model).__name__} needs @kit.register("a-name") before it is saved.')
    description = {
        "architecture": model.architecture,
        "arguments": model.arguments,
        "inputs": asdict(model.inputs),
    }
    try:
        return json.loads(json.dumps(description))
    except TypeError as error:
        raise KitError(f"A model's arguments must be numbers, text or lists: {error}.") from error


def save(model: Model, path: PathLike) -> Path:
    path = output_file(path)
    write_tensors(path, "model", {**describe(model), "card": model.card}, model.state_dict())
    return path


def load(path: PathLike, input_type: type | None = Inputs) -> Model:
    """The model on the CPU, ready to predict. One for another kind of input is refused."""
    path = as_path(path)
    header, tensors = read_tensors(path, "model")
    try:
        fields = getattr(input_type, "__dataclass_fields__", header["inputs"])
        if not fields.keys() & header["inputs"].keys():
            raise KitError(f"it holds a model for other data ({header['architecture']}).")
        inputs = architecture(header["architecture"]).input_type(**header["inputs"])
        # Building stops as soon as the header asks for far more weights than the file holds.
        most = 2**28 + 2 * sum(max(tensor.numel(), LEAST_CHARGE) for tensor in tensors.values())
        with torch.random.fork_rng([]):
            model = create(header["architecture"], inputs, header["arguments"], most)
        model.load_state_dict(tensors)
        model.card = dict(header["card"])
        model.trained_on  # noqa: B018 (a damaged record should fail here, by the file's name)
    except KitError as error:
        raise KitError(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise KitError(f"{path}: its header and its weights do not agree ({reason}).") from error
    return model.eval()
