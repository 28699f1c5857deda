"""How the published checkpoints name and shape their weights. The networks know nothing of this."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kit.data.inputs import Inputs
from kit.errors import KitError

State = dict[str, Tensor]

ALL_BUT_VALIDATION = tuple(batch for batch in range(1, 661) if not 655 <= batch <= 659)
RELATIVE_BLOCKS = {  # by the published files' names
    "baselineV3_BE_globalrel_d32_0_6ema": 1,
    "baselineV3_BE_globalrel_d64_0_3emaFT_2": 1,
    "VFTV3_4RELFT_7": 4,
}


class Published(NamedTuple):
    source: str
    architecture: str
    arguments: dict[str, Any]
    inputs: Inputs
    batches: tuple[int, ...]  # that it was trained on
    state: State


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


def dynedge(state: State, activation: str | None) -> Published:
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


def iseecube(state: State) -> Published:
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


def icemix(state: State, relative_blocks: int | None, file_name: str) -> Published:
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
