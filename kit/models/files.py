"""Model files: safetensors with a JSON header. Opening one runs nothing that it holds."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kit.data.features import Inputs
from kit.data.geometry import ICECUBE, describe_detector
from kit.errors import KitError
from kit.files import PathLike, as_path, output_file, run_folder, writing
from kit.models.base import LEAST_CHARGE, Model, architecture, create

FORMAT = 1


def write_tensors(
    path: Path, header: dict[str, Any], tensors: dict[str, Tensor], keep_old: bool = False
) -> None:
    text, plain, seen = json.dumps({"format": FORMAT, **header}), {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        memory = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.detach().to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    with writing(path, keep_old and run_folder(path)) as temporary:
        try:
            safetensors.torch.save_file(plain, temporary, {"kit": text})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def read_header(path: Path, kind: str = "model") -> dict[str, Any]:
    if not path.is_file():
        raise KitError(f"{path} is missing." if not path.exists() else f"{path} is not a file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["kit"])
        version, found = int(header["format"]), header["kind"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise KitError(
            f"{path} is not a kit {kind} file, or is cut short ({error}). "
            "A published PyTorch checkpoint needs `kit convert` first."
        ) from error
    if version > FORMAT:
        raise KitError(f"{path} has format {version} and this kit reads {FORMAT}; upgrade the kit.")
    if found != kind:
        raise KitError(f"{path} is a {found} file, not a {kind} file.")
    return header


def read_tensors(path: Path) -> dict[str, Tensor]:
    """As copies: a file that is still mapped into memory cannot be replaced on Windows."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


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


def write_model(
    path: Path, model: Model, card: dict[str, Any], keep_old: bool, weights: dict[str, Tensor]
) -> None:
    header = {"kind": "model", **describe(model), "detector": model.detector, "card": card}
    write_tensors(path, header, weights, keep_old)


def save(model: Model, path: PathLike) -> Path:
    """Write a model file. If it replaces another trained model, a copy of that is kept."""
    if not isinstance(model, Model):
        raise KitError(f"kit.save takes a kit.Model and then a path, not {type(model).__name__}.")
    path, card, keep_old = output_file(path), {"trained_on": [], **model.card}, True
    if not model.history_known:
        card["history_unknown"] = True
    with suppress(KitError):  # a loop of your own may save over its last epoch, again and again
        earlier = read_header(path)["card"]
        own_epoch = earlier.get("history_unknown") and model.saved_as == path
        keep_old = earlier != {"trained_on": []} and not own_epoch
    write_model(path, model, card, keep_old, model.state_dict())
    model.saved_as = path
    return path


def load(path: PathLike, input_type: type | None = Inputs) -> Model:
    """The model on the CPU, ready to predict. One for another kind of input is refused."""
    path = as_path(path)
    header, tensors = read_header(path), read_tensors(path)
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
        model.card, model.card_checksum = dict(header["card"]), model.checksum()
        if not (model.trained_on or model.card):
            model.card["history_unknown"] = True
        model.detector = header.get("detector", ICECUBE)
        if model.detector not in (None, ICECUBE):
            describe_detector(model.detector)  # a damaged record should fail by the file's name
    except KitError as error:
        raise KitError(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, IndexError) as error:
        reason = " ".join(str(error).split())[:300]
        raise KitError(f"{path}: its header and its weights do not agree ({reason}).") from error
    return model.eval()
