"""Turn a published checkpoint into an ordinary model file.

Only this module knows how those checkpoints name and shape their weights.
"""

import pickle
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kit.data.features import Inputs
from kit.data.folder import COMPETITION
from kit.data.geometry import ICECUBE
from kit.data.splits import Selection
from kit.errors import KitError, require_one_of
from kit.files import PathLike, as_path, output_file
from kit.models.base import Model, create
from kit.models.files import save

State = dict[str, Tensor]

ALL_BUT_VALIDATION = tuple(batch for batch in range(1, 661) if not 655 <= batch <= 659)
RELATIVE_BLOCKS = {  # by the published files' names
    "baselineV3_BE_globalrel_d32_0_6ema": 1,
    "baselineV3_BE_globalrel_d64_0_3emaFT_2": 1,
    "VFTV3_4RELFT_7": 4,
}


class Published(NamedTuple):
    """A recognised checkpoint: the model to build, and its weights under the kit's names."""

    source: str
    architecture: str
    arguments: dict[str, Any]
    inputs: Inputs
    batches: tuple[int, ...]  # that it was trained on
    state: State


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
    model.card_checksum, model.detector = model.checksum(), ICECUBE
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
            return _icemix(state, relative_blocks, path.stem)
        if stems & {"icecube_embedding", "register_tokens"}:
            return _iseecube(state)
        if any("._conv_layers." in key for key in state):
            return _dynedge(state, activation)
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


def _renamed(state: State, rules: dict[str, str]) -> State:
    """Apply each rule in turn, and stack separate query, key and value weights into one."""
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".qkv:q." in key]:
        parts = [renamed.pop(key.replace(":q", f":{part}")) for part in "qkv"]
        renamed[key.replace(":q", "")] = torch.cat(parts)
    return renamed


def _count(state: State, prefix: str) -> int:
    """The number of layers that the keys imply, whether or not all are there."""
    matches = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", key) for key in state)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def _embedding(prefix: str) -> dict[str, str]:
    names = {"aux_emb": "auxiliary", "proj.0": "first", "proj.1": "norm", "proj.3": "second"}
    return {rf"^{prefix}\.{old}": f"embed.{new}" for old, new in names.items()}


def _dynedge(state: State, activation: str | None) -> Published:
    if activation is None and not any(key.startswith("_gnn.") for key in state):
        raise KitError(
            "its keys do not tell which activation it was trained with. Give --activation: relu "
            "(GraphNeT's default since March 2024) or leaky_relu (before)."
        )
    state = _renamed(state, {
        r"^(_gnn|backbone)\.": "",
        r"^_conv_layers\.(\d+)\.nn\.0": r"layers.\1.first",
        r"^_conv_layers\.(\d+)\.nn\.2": r"layers.\1.second",
        r"^_post_processing\.0": "post.0",
        r"^_post_processing\.2": "post.1",
        r"^_readout\.0": "head.hidden.0",
        r"^_tasks\.0\._affine": "head.out",
    })  # fmt: skip
    arguments = {"activation": activation or "leaky_relu"}
    inputs = Inputs(1024, 1024, "uniform", "published")
    return Published("GraphNeT DynEdge", "dynedge", arguments, inputs, tuple(range(1, 51)), state)


def _iseecube(state: State) -> Published:
    state = _renamed(state, _embedding("icecube_embedding") | {
        r"^encoder\.layers": "encoders.0",
        r"self_attn\.([qkv])_proj": r"qkv:\1",
        r"self_attn\.out_proj": "project",
        r"self_attn_layer_norm": "norm1",
        r"final_layer_norm": "norm2",
        r"ffn\.fc1": "up",
        r"ffn\.fc2": "down",
        r"^encoder\.relative_position\..*": "bias",
        r"^proj\.": "head.out.",
    })  # fmt: skip
    state["positions"] = state.pop("pos_embedding")[0]
    state["tokens"] = torch.cat([state.pop("class_token")[0], state.pop("register_tokens")[0]])
    arguments = {"norm": "post", "attend_to_padding": True}
    inputs = Inputs(256, 256, "uniform", "published")
    return Published("ISeeCube S-RegA", "iseecube", arguments, inputs, ALL_BUT_VALIDATION, state)


def _icemix(state: State, relative_blocks: int | None, file_name: str) -> Published:
    if any(key.startswith("local_root.") for key in state):
        raise KitError("it is an IceMix with a GNN stem; only the pure transformers convert.")
    if relative_blocks is None:
        relative_blocks = RELATIVE_BLOCKS.get(file_name)
    if relative_blocks is None:
        raise KitError(
            "its weights do not tell how many blocks use the pair code, and its name is not a "
            "published one. Give --relative-blocks (usually 1)."
        )
    state = _renamed(state, _embedding("extractor") | {
        r"^rel_pos\.proj": "pair",
        r"^sandwich": "pulse_blocks",
        r"^cls_token\.weight": "token",
        r"attn\.proj_([qkv])": r"qkv:\1",
        r"attn\.in_proj_": "qkv.",
        r"attn\.(out_)?proj": "project",
        r"mlp\.fc1": "up",
        r"mlp\.fc2": "down",
        r"gamma_": "scale",
        r"^proj_out": "head.out",
    })  # fmt: skip
    for key in ("head.out.weight", "head.out.bias"):  # it was trained with x and y swapped
        state[key] = state[key][[1, 0, *range(2, len(state[key]))]]
    arguments = {
        "width": state["token"].shape[1],
        "head_size": len(state["pair.weight"]),
        "fourier": 2 * state["embed.auxiliary.weight"].shape[1],
        "relative_blocks": relative_blocks,
        "blocks": max(_count(state, "blocks"), 12),
    }
    inputs = Inputs(192, 768, "uniform", "published")
    return Published("IceMix (2nd place)", "icemix", arguments, inputs, ALL_BUT_VALIDATION, state)
