"""Model files: safetensors with a JSON header. Opening one runs nothing that it holds."""

import json
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from kit.data.inputs import Inputs
from kit.errors import KitError
from kit.files import PathLike, as_path, output_file, writing
from kit.models.base import Model, create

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


def load(path: PathLike) -> Model:
    """The model on the CPU, ready to predict."""
    path = as_path(path)
    header, tensors = read_tensors(path, "model")
    try:
        model = _create_within(header, sum(tensor.numel() for tensor in tensors.values()))
        model.load_state_dict(tensors)
        model.card = dict(header["card"])
        model.trained_on  # noqa: B018 (a damaged record should fail here, by the file's name)
    except KitError as error:
        raise KitError(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise KitError(f"{path}: its header and its weights do not agree ({reason}).") from error
    return model.eval()


def _create_within(header: dict[str, Any], size: int) -> Model:
    """Stop building as soon as the header asks for far more weights than the file holds."""
    allowed, thread = 2 * size + 1_000, threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal allowed
        allowed -= parameter.numel() if threading.get_ident() == thread else 0
        if allowed < 0:
            raise KitError("its header describes a larger model than the file holds.")

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    with hook, torch.random.fork_rng([]):
        return create(header["architecture"], Inputs(**header["inputs"]), header["arguments"])
