"""Turn a published checkpoint into an ordinary model file."""

import pickle
from dataclasses import asdict
from pathlib import Path

import torch

from kit.data.folder import COMPETITION
from kit.data.splits import Selection
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path, output_file
from kit.models import key_maps
from kit.models.base import Model, create
from kit.models.files import save
from kit.models.key_maps import Published, State


def convert(
    checkpoint: PathLike,
    out: PathLike,
    relative_blocks: int | None = None,
    activation: str | None = None,
) -> Model:
    """Recognise GraphNeT's DynEdge, ISeeCube's S-RegA or a pure IceMix by its keys and shapes."""
    path, out = as_path(checkpoint), output_file(out)
    if activation is not None:
        require_one_of("activation", activation, ("relu", "leaky_relu"))
    if not path.is_file():
        raise KitError(f"{path} is missing.")
    if out.exists() and out.samefile(path):
        raise KitError(f"{out} is the checkpoint itself; give --out another name.")
    try:
        published = _recognise(_read(path), path, relative_blocks, activation)
        model = create(published.architecture, published.inputs, published.arguments)
        _fill(model, published)
    except KitError as error:
        raise KitError(f"Cannot convert {path}: {error}") from error
    trained_on = [asdict(Selection(COMPETITION, published.batches))]
    model.card = {"source": published.source, "trained_on": trained_on, "own_scale": True}
    save(model, out)
    return model.eval()


def _read(path: Path) -> State:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise KitError(
            "it holds Python objects, which could run code, or is no checkpoint at all. Only a "
            "plain state dict is read: torch.save(model.state_dict(), FILE)."
        ) from error
    except Exception as error:  # the unpickler fails in many ways on bytes that are not its own
        raise KitError("it is not a PyTorch checkpoint, or is cut short.") from error
    for wrapper in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise KitError("it is not a state dict: a dictionary of tensors.")
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}


def _recognise(
    state: State, path: Path, relative_blocks: int | None, activation: str | None
) -> Published:
    stems = {key.split(".")[0] for key in state}
    try:
        if stems & {"sandwich", "rel_pos"}:
            return key_maps.icemix(state, relative_blocks, path.stem)
        if stems & {"icecube_embedding", "register_tokens"}:
            return key_maps.iseecube(state)
        if any("._conv_layers." in key for key in state):
            return key_maps.dynedge(state, activation)
    except KeyError as error:
        raise KitError(f"it is incomplete; the weight for {error} is missing.") from error
    except (IndexError, RuntimeError) as error:
        raise KitError(f"a weight has an unexpected shape ({error}).") from error
    raise KitError(
        "it is none of GraphNeT's DynEdge, ISeeCube's S-RegA and IceMix. "
        f"Its keys start with: {', '.join(sorted(stems)[:6])}."
    )


def _fill(model: Model, published: Published) -> None:
    ours, theirs = model.state_dict(), published.state
    shared = [key for key in ours if key in theirs]
    faults = {
        "are missing": [key for key in ours if key not in theirs],
        "are unexpected": [key for key in theirs if key not in ours],
        "have another shape": [key for key in shared if ours[key].shape != theirs[key].shape],
        "are not finite": [key for key in shared if not theirs[key].isfinite().all()],
    }
    for fault, keys in faults.items():
        if keys:
            raise KitError(
                f"it looks like {published.source}, but {len(keys)} of its weights {fault}, "
                f"such as that for {keys[0]}."
            )
    model.load_state_dict(theirs)
