"""Turn a published checkpoint into an ordinary model file, and a team's set into an ensemble.

Only this module knows how those checkpoints name and shape their weights.
"""

import pickle
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kit.data.features import Inputs
from kit.data.folder import COMPETITION
from kit.data.geometry import ICECUBE
from kit.data.splits import Selection
from kit.ensemble.ensemble import (
    UNIT_LENGTH,
    Ensemble,
    Member,
    StackNetwork,
    load_ensemble,
    save_ensemble,
)
from kit.errors import KitError, require_one_of
from kit.files import LITTER, PathLike, as_path, cache_folder, output_file, output_folder
from kit.models.base import Model, create
from kit.models.files import save
from kit.published.tito import StackInputs, Tito, TitoStack

State = dict[str, Tensor]

ALL_BUT_VALIDATION = tuple(batch for batch in range(1, 661) if not 655 <= batch <= 659)
FIRST_650, ALL_BATCHES = tuple(range(1, 651)), tuple(range(1, 661))
SUFFIXES = (".pth", ".ckpt", ".pt")


class Team(NamedTuple):
    """A published ensemble."""

    name: str
    members: dict[str, dict[str, Any]]  # by file name, without suffix: what its weights cannot tell
    weights: Sequence[float]
    stack: str | None = None
    clip: float | None = None

    @property
    def files(self) -> list[str]:
        return [*self.members, self.stack] if self.stack else [*self.members]


FIRST_PLACE = Team(
    "the 1st place's six networks and their stack",
    {  # in the order in which the stack reads them
        "base1-4l-lr2-batch1000-splitModel2-650x14-retryFromStart2-last": {"graph": "xyz"},
        "base1-4l-splitModel2-650x2-theta10-retryFromStart3-last": {"graph": "xyz"},
        "base1-3l300p500b-noPP-650x2-retryFromStart2-epoch1299-val_tloss0.999595": {"graph": "xyz"},
        "base1-3l250p4n-batch1000-650x8-retryFromStart1-avg": {"graph": "xyzt"},
        "base1-4l-splitModel2-650x12-retryFromStart4-retry1-last": {"graph": "xyz"},
        "base1-4l4D500p-batch500-splitModel2-650x20-retry4-last": {"graph": "xyzt"},
    },
    weights=[1] * 6,
    stack="base5-ens32-6model-3layer-659batch-last",
)
SECOND_PLACE = Team(
    "the 2nd place's five networks with their weights",
    {  # the heaviest first, so that a deadline cuts the lightest
        "V23FT5_6": {"relative_blocks": 4, "graph": "xyzt"},
        "V22FT6_1": {"relative_blocks": 1, "graph": "xyz"},
        "VFTV3_4RELFT_7": {"relative_blocks": 4},
        "baselineV3_BE_globalrel_d64_0_3emaFT_2": {"relative_blocks": 1},
        "baselineV3_BE_globalrel_d32_0_6ema": {"relative_blocks": 1},
    },
    weights=[0.3342965, 0.23597202, 0.19367443, 0.15350807, 0.08254897],
    clip=1_000,
)
TEAMS = (FIRST_PLACE, SECOND_PLACE)
KNOWN_FILES = FIRST_PLACE.members | SECOND_PLACE.members


class Published(NamedTuple):
    """A recognised checkpoint: the model to build, and its weights under the kit's names."""

    source: str
    architecture: str
    arguments: dict[str, Any]
    inputs: Any
    batches: tuple[int, ...]  # that it was trained on
    state: State


def convert(
    checkpoint: PathLike,
    out: PathLike,
    relative_blocks: int | None = None,
    activation: str | None = None,
    graph: str | None = None,
) -> Model | Ensemble:
    """A checkpoint becomes a model file, and a folder with a team's whole set becomes its ensemble.

    The options say what the weights cannot tell; a published file's name says it too.
    """
    path = as_path(checkpoint)
    options: dict[str, Any] = {
        "relative_blocks": relative_blocks,
        "activation": activation,
        "graph": graph,
    }
    team, files = find_set(path, options) if path.is_dir() else (None, [path])
    if not team:
        return convert_file(files[0], out, **options)
    out = output_folder(out, "blend", *files)
    with TemporaryDirectory(dir=cache_folder()) as folder:
        save_ensemble(convert_set(team, files, Path(folder)), out)
    return load_ensemble(out)


def find_set(folder: Path, options: dict[str, Any]) -> tuple[Team | None, list[Path]]:
    """The team whose set lies under a folder, and its files in order; or a lone checkpoint."""
    inside = (path for path in sorted(folder.rglob("*")) if not LITTER.fullmatch(path.name))
    found = [path for path in inside if path.suffix in SUFFIXES and path.is_file()]
    names = [path.stem for path in found]
    teams = [team for team in TEAMS if set(team.files) & set(names)]
    if len(found) == 1:
        return None, found
    if not teams:
        raise KitError(f"{folder} holds no team's set, and {len(found)} checkpoints; name one.")
    if len(teams) > 1:
        raise KitError(f"{folder} holds files of several teams; name a folder for each.")
    for name in teams[0].files:
        if (count := names.count(name)) != 1:
            raise KitError(
                f"{folder} should hold {teams[0].name}, but has {count} files named {name}. "
                "Complete the set, or name its files one by one."
            )
    if given := [name for name, value in options.items() if value is not None]:
        raise KitError(f"A team's set needs no options; leave out {given[0]}.")
    return teams[0], [found[names.index(name)] for name in teams[0].files]


def convert_set(team: Team, files: list[Path], folder: Path, prefix: str = "") -> Ensemble:
    """The team's own ensemble, with its model files in `folder`."""
    ensemble = Ensemble([], prefix_weights(team.weights), clip=team.clip)
    for path in files:
        out = folder / f"{prefix}{path.stem}.safetensors"
        model = convert_file(path, out, in_set=True)
        if path.stem == team.stack:
            widths = [getattr(member.model, "evidence_width", 0) for member in ensemble.members]
            if not isinstance(model, TitoStack) or widths != [model.inputs.width] * len(widths):
                raise KitError(f"{path} is not a stack over the networks beside it.")
            ensemble.stack = StackNetwork(out, model)
        else:
            # Where a stack cannot answer, unit vectors are averaged: these lengths mean nothing.
            lengths = UNIT_LENGTH if team.stack else None
            ensemble.members.append(Member(out, model, model.inputs.max_pulses, lengths=lengths))
    return ensemble


def prefix_weights(shares: Sequence[float]) -> list[list[float]]:
    """`Ensemble.weights` that keep these proportions among the first member, the first two, ..."""
    rows = (shares[:count] for count in range(1, len(shares) + 1))
    return [[share / sum(row) for share in row] for row in rows]


def convert_file(
    checkpoint: PathLike,
    out: PathLike,
    relative_blocks: int | None = None,
    activation: str | None = None,
    graph: str | None = None,
    in_set: bool = False,
) -> Model:
    """Recognise a published network by its keys and shapes."""
    path, out = as_path(checkpoint), output_file(out)
    if activation is not None:
        require_one_of("activation", activation, ("relu", "leaky_relu"))
    if not path.is_file():
        raise KitError(f"{path} is missing.")
    if out.exists() and out.samefile(path):
        raise KitError(f"{out} is the checkpoint itself; give --out another name.")
    given = {"relative_blocks": relative_blocks, "activation": activation, "graph": graph}
    told = KNOWN_FILES.get(path.stem, {}) | {k: v for k, v in given.items() if v is not None}
    try:
        published = _recognise(_read(path), told)
        if published.architecture == "tito-stack" and not in_set:
            raise KitError("it is the 1st place's stack. Name the folder with its six networks.")
        with torch.random.fork_rng([]):
            model = create(published.architecture, published.inputs, published.arguments)
        _fill(model, published)
    except KitError as error:
        raise KitError(f"Cannot convert {path}: {error}") from error
    trained_on = [asdict(Selection(COMPETITION, published.batches))]
    model.card = {"source": published.source, "trained_on": trained_on, "own_scale": True}
    if published.architecture == "tito":
        model.card["settings"] = {"loss": "own"}  # with which fine-tuning goes on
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


def _recognise(state: State, told: dict[str, Any]) -> Published:
    stems = {key.split(".")[0] for key in state}
    try:
        if stems & {"sandwich", "rel_pos"}:
            return _icemix(state, told)
        if stems & {"icecube_embedding", "register_tokens"}:
            return _iseecube(state)
        if "_mlp" in stems:
            return _tito_stack(state)
        if any("._transformer_encoder." in key for key in state):
            return _tito(state, told)
        if any("._conv_layers." in key for key in state):
            return _dynedge(state, told.get("activation"))
    except KeyError as error:
        raise KitError(f"it is incomplete; the weight for {error} is missing.") from error
    except (IndexError, RuntimeError) as error:
        raise KitError(f"a weight has an unexpected shape ({error}).") from error
    raise KitError(
        "it is none of GraphNeT's DynEdge, ISeeCube's S-RegA, IceMix and the 1st place's. "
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


def _told(told: dict[str, Any], option: str, what: str, hint: str) -> Any:
    if option not in told:
        raise KitError(
            f"its weights do not tell {what}, and its name is not a published one. "
            f"Give --{option.replace('_', '-')} ({hint})."
        )
    return told[option]


def _graph(told: dict[str, Any]) -> str:
    return _told(told, "graph", "whether its graph uses time", "xyz or xyzt")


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


def _icemix(state: State, told: dict[str, Any]) -> Published:
    relative_blocks = _told(
        told, "relative_blocks", "how many blocks use the pair code", "usually 1"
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
    found = Published("IceMix (2nd place)", "icemix", arguments, inputs, ALL_BUT_VALIDATION, state)
    return _with_stem(found, told) if any(key.startswith("local_root.") for key in state) else found


def _with_stem(icemix: Published, told: dict[str, Any]) -> Published:
    graph = _graph(told)
    used = {k: v for k, v in icemix.state.items() if not k.startswith("local_root._readout.")}
    state = _renamed(used, {
        r"^local_root\._conv_layers": "layers",
        r"^local_root\._post_processing": "post",
        r"\.nn\.0": ".first",
        r"\.nn\.1": ".norm1",
        r"\.nn\.3": ".second",
        r"\.nn\.4": ".norm2",
    })  # fmt: skip
    # A learned scalar on each code is the same as that scalar on its columns of the next layer.
    size, names = icemix.arguments["fourier"], ("pos", "emb_charge", "time", "emb2")
    xyz, charge, time, count = (state.pop(f"extractor.{name}.scale").float() for name in names)
    scales = [xyz.expand(3 * size), charge.expand(size), time.expand(size)]
    scales += [torch.ones(size // 2), count.expand(size // 2)]  # the auxiliary vector has none
    state["embed.first.weight"] = state["embed.first.weight"] * torch.cat(scales)
    arguments = icemix.arguments | {
        "blocks": max(_count(state, "blocks"), 8),
        "graph": graph,
        "stem_width": len(state["layers.0.second.weight"]),
        "first_hidden": len(state["layers.0.first.weight"]),
        "hidden": len(state["post.0.weight"]),
    }
    source = "IceMix with the DynEdge stem (2nd place)"
    return Published(source, "icemix-stem", arguments, icemix.inputs, icemix.batches, state)


def _join_heads(state: State) -> None:
    """The 1st place's two output layers become one, of six rows."""
    for part in ("weight", "bias"):
        both = [state.pop(f"_tasks.{task}._affine.{part}") for task in (0, 1)]
        state[f"head.out.{part}"] = torch.cat(both)


def _tito(state: State, told: dict[str, Any]) -> Published:
    graph = _graph(told)
    state = _renamed(state, {
        r"^_gnn\.": "",
        r"^_conv_layers\.(\d+)\.nn\.0": r"convs.\1.first",
        r"^_conv_layers\.(\d+)\.nn\.2": r"convs.\1.second",
        r"^_conv_layers\.(\d+)\.norm1": r"norms.\1",
        r"^_conv_layers\.(\d+)\._transformer_encoder\.layers\.0": r"blocks.\1",
        r"self_attn\.in_proj_": "qkv.",
        r"self_attn\.out_proj": "project",
        r"linear1": "up",
        r"linear2": "down",
        r"^_post_processing\.0": "post.0",
        r"^_post_processing\.2": "post.1",
        r"^_readout\.0": "head.hidden.0",
        r"^_readout\.2": "head.hidden.1",
    })  # fmt: skip
    _join_heads(state)
    arguments = {
        "blocks": max(_count(state, "blocks"), 3),
        "graph": graph,
        "bare": not _count(state, "post"),
        "width": len(state["norms.0.weight"]),
        "hidden": len(state["blocks.0.up.weight"]),
        "head_widths": [len(state[f"head.hidden.{layer}.weight"]) for layer in (0, 1)],
    }
    if not arguments["bare"]:
        arguments["post_hidden"] = len(state["post.0.weight"])
    inputs = Inputs(300, Tito.max_cap, "earliest", "published")
    return Published("tito (1st place)", "tito", arguments, inputs, FIRST_650, state)


def _tito_stack(state: State) -> Published:
    state = _renamed(state, {rf"^_mlp\.{3 * n}\.": f"head.hidden.{n}." for n in range(3)})
    _join_heads(state)
    arguments = {"widths": [len(state[f"head.hidden.{n}.weight"]) for n in range(3)]}
    inputs = StackInputs(6, state["head.hidden.0.weight"].shape[1] // 6)
    # Its name speaks of 659 batches, but not of which one was left out.
    return Published(
        "tito's stack (1st place)", "tito-stack", arguments, inputs, ALL_BATCHES, state
    )
