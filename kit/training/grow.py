"""Where a run starts: from a recipe, a built model, or a trained one, which may be smaller."""

import copy
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kit.errors import KitError
from kit.files import PathLike
from kit.models.base import Model
from kit.models.dynedge import DynEdge
from kit.models.files import describe, load
from kit.training.recipes import FINE_TUNING, SMALL, Recipe, Settings, find_recipe


@dataclass(repr=False)
class Growth:
    """What a model took from its parent. `fresh` marks each parameter's new entries."""

    loaded: int = 0
    new: list[str] = field(default_factory=list)
    widened: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    fresh: dict[str, Tensor] = field(default_factory=dict)

    def __repr__(self) -> str:
        added = sum(int(mask.sum()) for mask in self.fresh.values())
        lines = [f"Loaded {self.loaded:,} weights; {added:,} are new."]
        for kind in ("changed", "new", "widened", "unused"):
            layers = [n.removesuffix(".weight").removesuffix(".bias") for n in getattr(self, kind)]
            if layers:
                lines.append(f"  {kind}: {', '.join(dict.fromkeys(layers))}")
        return "\n".join(lines)


class Start(NamedTuple):
    name: str
    model: Model
    settings: Settings
    growth: Growth | None = None
    origin: str | None = None  # tells one parent from another


def start_from(name: str, recipe: Recipe, parent: Model | None) -> Start:
    model = recipe.build()
    if not parent:
        return Start(name, model, recipe.settings)
    weights = b"".join(p.detach().numpy().tobytes() for p in parent.parameters())
    origin = f"a model with checksum {zlib.crc32(weights)}"
    return Start(name, model, recipe.settings, inherit(model, parent), origin)


def recipe_of(model: Model) -> Recipe:
    """A built model's own recipe; for a trained one, that of fine-tuning."""
    describe(model)  # one that could not be saved is refused before it is trained
    if model.trained_on:
        return recipe_after(model, "finetune")
    return Recipe(model.architecture, model.arguments, model.inputs, model.settings or SMALL)


def start_with(model: Model, recipe: Recipe) -> Start:
    """A run trains a copy of a built model, so the caller's stays as it was."""
    if (recipe.arguments, recipe.inputs) != (model.arguments, model.inputs):
        raise KitError(
            "A built model keeps its network and inputs; change them in kit.build or kit.grow."
        )
    try:
        recipe.build().load_state_dict(model.state_dict())
    except RuntimeError as error:
        raise KitError(
            "This model's layers were changed after it was built, so its file could not be loaded. "
            "Make the change in the constructor of a registered class."
        ) from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise KitError("All of this model's parameters are frozen, so it cannot learn.")
    origin = f"a model with checksum {model.checksum()}" if model.learnt else None
    return Start(model.architecture, copy.deepcopy(model), recipe.settings, None, origin)


def recipe_after(parent: Model, name: str) -> Recipe:
    """The named recipe, made to suit the parent's weights; "finetune" keeps its whole network."""
    if name == "finetune":
        usual = "von-mises-fisher" if parent.card.get("own_scale") else FINE_TUNING.loss
        loss = parent.card.get("settings", {}).get("loss", usual)
        recipe = Recipe(parent.architecture, parent.arguments, parent.inputs, FINE_TUNING)
        return recipe.changed(loss=usual if loss.startswith("function") else loss)
    recipe = find_recipe(name)
    if recipe.architecture != parent.architecture:
        raise KitError(f"The recipe {name} cannot start from a {parent.architecture} model.")
    kept = {key: parent.arguments[key] for key in parent.inherited}
    if parent.inputs.selection == "first-light":  # its weights have never met other pulses
        kept["selection"] = parent.inputs.selection
    return recipe.changed(features=parent.inputs.features, **kept)


def grow(parent: Model | PathLike, **changes: Any) -> tuple[Model, Growth]:
    """The parent with some arguments changed, such as `layers=5`, and its weights that fit."""
    parent = parent if isinstance(parent, Model) else load(parent)
    child = recipe_after(parent, "finetune").changed(**changes).build()
    return child.eval(), inherit(child, parent)


@torch.no_grad()
def inherit(child: Model, parent: Model) -> Growth:
    """Copy the parent's weights into the child.

    A tensor that has grown takes the old one in its leading corner. There the old units get zero
    weight from the new ones, so that a deeper DynEdge or a wider MLP predicts as before.
    """
    if child.inputs.width != parent.inputs.width:
        raise KitError(f"The starting model reads other features; keep its {parent.inputs}.")
    old, growth = parent.state_dict(), Growth()
    growth.changed = [
        f"{name} {before} -> {child.arguments[name]}"
        for name, before in parent.arguments.items()
        if _plain(child.arguments.get(name, before)) != _plain(before)
    ]
    if rigid := [change for change in growth.changed if change.split()[0] in parent.rigid]:
        raise KitError(
            f"The starting model does not fit a network with {', '.join(rigid)}. "
            "The recipe finetune keeps its sizes."
        )
    swapped = child.arguments.get("head") != parent.arguments.get("head")
    learned = dict(child.named_parameters())
    for name, tensor in child.state_dict().items():
        source = old.get(name)
        fresh = torch.ones_like(tensor, dtype=torch.bool)
        if source is None or not _fits(source, tensor) or (swapped and name.startswith("head.out")):
            growth.new.append(name)
        else:
            corner = tuple(slice(size) for size in source.shape)
            tensor[corner[:1]] = 0
            tensor[corner], fresh[corner] = old.pop(name).to(tensor), False
            growth.loaded += source.numel()
            if source.shape != tensor.shape:
                growth.widened.append(name)
        if name in learned and fresh.any():
            growth.fresh[name] = fresh
    growth.unused = [name for name in old if name not in growth.new]
    left = sum(tensor.numel() for name, tensor in old.items() if not name.startswith("head."))
    if left > growth.loaded:
        raise KitError(
            f"Most of the starting model does not fit this network ({', '.join(growth.changed)}). "
            "The recipe finetune keeps its sizes."
        )
    if isinstance(child, DynEdge) and isinstance(parent, DynEdge):
        # Messages are summed, so with more neighbours each must count for less.
        for layer in child.layers[: len(parent.layers)]:
            for parameter in layer.get_submodule("second").parameters():
                parameter.mul_(parent.neighbours / child.neighbours)
    child.card, child.detector = dict(parent.card), parent.detector
    child.card_checksum = child.checksum() if parent.history_known else None
    return growth


def _fits(source: Tensor, target: Tensor) -> bool:
    sizes = zip(source.shape, target.shape, strict=False)
    return source.ndim == target.ndim and all(old <= new for old, new in sizes)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
