"""Start a model from a trained one, which may be smaller."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError
from kit.models.base import Model
from kit.models.dynedge import DynEdge
from kit.training.recipes import FINE_TUNING, Recipe, find_recipe


@dataclass
class Growth:
    """What a model took from its parent. `fresh` marks each parameter's new entries."""

    loaded: int = 0
    new: list[str] = field(default_factory=list)
    widened: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    fresh: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        added = sum(int(mask.sum()) for mask in self.fresh.values())
        lines = [f"Loaded {self.loaded:,} weights; {added:,} are new."]
        for kind in ("changed", "new", "widened", "unused"):
            layers = dict.fromkeys(
                name.removesuffix(".weight").removesuffix(".bias") for name in getattr(self, kind)
            )
            if layers:
                lines.append(f"  {kind}: {', '.join(layers)}")
        return "\n".join(lines)


def recipe_after(parent: Model, name: str) -> Recipe:
    """The named recipe, made to suit the parent's weights; "finetune" keeps its whole network."""
    if name == "finetune":
        usual = "von-mises-fisher" if parent.card.get("own_scale") else FINE_TUNING.loss
        loss = parent.card.get("settings", {}).get("loss", usual)
        recipe = Recipe(parent.architecture, parent.arguments, parent.inputs, FINE_TUNING)
        return recipe.changed(loss=loss)
    recipe = find_recipe(name)
    if recipe.architecture != parent.architecture:
        raise KitError(
            f"The recipe {name} cannot start from a model of type {parent.architecture}."
        )
    kept = {key: parent.arguments[key] for key in parent.inherited}
    if parent.inputs.selection == "first-light":  # its weights have never met other pulses
        kept["selection"] = parent.inputs.selection
    return recipe.changed(features=parent.inputs.features, **kept)


def grow(parent: Model, **changes: Any) -> tuple[Model, Growth]:
    """The parent with some arguments changed, such as `layers=5`, and its weights that fit."""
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
    if (
        sum(tensor.numel() for name, tensor in old.items() if not name.startswith("head."))
        > growth.loaded
    ):
        raise KitError(
            f"Most of the starting model does not fit this network ({', '.join(growth.changed)}). "
            "The recipe finetune keeps its sizes."
        )
    if isinstance(child, DynEdge) and isinstance(parent, DynEdge):
        # Messages are summed, so with more neighbours each must count for less.
        for layer in child.layers[: len(parent.layers)]:
            for parameter in layer.get_submodule("second").parameters():
                parameter.mul_(parent.neighbours / child.neighbours)
    child.card = dict(parent.card)
    return growth


def _fits(source: Tensor, target: Tensor) -> bool:
    sizes = zip(source.shape, target.shape, strict=False)
    return source.ndim == target.ndim and all(old <= new for old, new in sizes)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
