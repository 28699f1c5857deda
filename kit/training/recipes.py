"""Named starting points: a network, its inputs and how to train it."""

import dis
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kit.data.batches import AUGMENTATIONS
from kit.data.features import Inputs
from kit.errors import KitError, require_one_of, require_positive
from kit.models.base import ARCHITECTURES, BUILT_IN, Model, architecture, create
from kit.training.optimizers import OPTIMIZERS, SCHEDULES


@dataclass(frozen=True, repr=False)
class Settings:
    """How a run trains. docs/ideas.md shows the functions that can stand for names."""

    steps: int | None = None  # the schedule's length in optimiser steps...
    minutes: float | None = None  # ...or, without steps, in training time
    loss: str | Callable = "vector-norm"
    step_events: int = 512  # batches accumulate until a step has at least this many events
    tokens: int | None = None  # pulses per batch; by default, what suits the device
    optimizer: str | Callable = "adamw"
    learning_rate: float = 1e-3
    schedule: str | Callable = "linear"
    weight_decay: float = 0.01
    clip: float = 3.0
    ema: float = 0.99  # decay of the averaged weights, which are the ones validated and saved
    validations: int = 10
    validation_events: int | None = None  # by default, as many as the device can afford
    frozen: float = 0.3  # of a grown model's schedule, the share that trains only its new part...
    thawed_rate: float = 0.3  # ...and the factor on the learning rate from then on
    seed: int = 0
    augment: str | Callable | None = None
    event_weight: Callable | None = None

    def __post_init__(self) -> None:
        names = ["steps", "minutes", "step_events", "tokens", "learning_rate", "clip"]
        names += ["validations", "validation_events", "thawed_rate"]
        require_positive(**{name: getattr(self, name) for name in names})
        for name, choices in [
            ("optimizer", OPTIMIZERS),
            ("schedule", SCHEDULES),
            ("augment", AUGMENTATIONS),
        ]:
            if isinstance(getattr(self, name), str):
                require_one_of(name, getattr(self, name), choices)
        if isinstance(self.optimizer, type) or "torch.nn" in getattr(self.loss, "__module__", ""):
            raise KitError(
                "Give a function: optimizer=lambda model: torch.optim.Adam(model.parameters()), "
                "or loss=lambda model, batch: (model(batch) - batch.direction).norm(dim=1)."
            )
        if not (0 <= self.ema < 1 and 0 <= self.frozen <= 1):
            raise KitError("ema must be from 0 to below 1, and frozen from 0 to 1.")
        if min(self.seed, self.weight_decay) < 0:
            raise KitError("seed and weight_decay cannot be negative.")

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Settings({', '.join(f'{name}={self.record()[name]!r}' for name in changed)})"

    def record(self) -> dict[str, Any]:
        """As JSON can hold them."""
        return {k: _name_function(v) if callable(v) else v for k, v in vars(self).items()}


def _name_function(function: Callable) -> str:
    """With a checksum of the names and numbers in it, so that most edits make it another one."""
    used: list[Any] = []
    while isinstance(function, partial):
        used += [*function.args, *function.keywords.values()]
        function = function.func
    if code := getattr(function, "__code__", None):
        # `co_consts` would not do: from Python 3.14 on, it lacks the small integers.
        loads = [op for op in dis.Bytecode(code) if "CONST" in op.opname or "SMALL" in op.opname]
        used += [*code.co_names, *(op.argval for op in loads if not isinstance(op.argval, str))]
    plain = [x for x in used if isinstance(x, int | float | str)]
    name = getattr(function, "__name__", type(function).__name__)
    return f"function {name} ({zlib.crc32(repr(plain).encode()):08x})"


@dataclass(frozen=True, repr=False)
class Recipe:
    """All that it takes to build a model and train it."""

    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    inputs: Any = field(default_factory=Inputs)  # of the architecture's `input_type`
    settings: Settings = field(default_factory=Settings)

    def __repr__(self) -> str:
        return f"Recipe({self.architecture}, {self.inputs})"

    def changed(self, **changes: Any) -> "Recipe":
        """Each change goes to the inputs, the settings or the network, by its name."""
        changes = {k: v.item() if isinstance(v, np.generic) else v for k, v in changes.items()}
        inputs = _take(changes, self.inputs)
        if "pulses" in inputs:
            inputs.setdefault("max_pulses", max(inputs["pulses"], self.inputs.max_pulses))
        if "max_pulses" in inputs:
            inputs.setdefault("pulses", min(inputs["max_pulses"], self.inputs.pulses))
        settings = replace(self.settings, **_take(changes, self.settings))
        arguments = self.arguments | changes
        return Recipe(self.architecture, arguments, replace(self.inputs, **inputs), settings)

    def lasting(self, steps: int | None, minutes: float | None) -> "Recipe":
        """With a schedule of these steps, or else these minutes, or else its own."""
        require_positive(steps=steps, minutes=minutes)
        length = {"steps": steps, "minutes": None if steps else minutes}
        return self.changed(**length) if steps or minutes else self

    def build(self) -> Model:
        """An untrained model, whose weights depend on the seed alone."""
        known = inspect.signature(architecture(self.architecture)).parameters
        unknown = sorted(self.arguments.keys() - known.keys())
        if unknown and not any(p.kind == p.VAR_KEYWORD for p in known.values()):
            names = [*list(known)[1:], *(f.name for f in (*fields(self.inputs), *fields(Settings)))]
            raise KitError(f"Unknown setting {unknown[0]!r}; choose from: {', '.join(names)}.")
        for name in self.arguments.keys() & known.keys():
            if known[name].annotation in (int, bool, str):
                _require_type(name, self.arguments[name], known[name].annotation)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            model = create(self.architecture, self.inputs, self.arguments)
        model.settings = self.settings
        return model


def _take(changes: dict[str, Any], record: Any) -> dict[str, Any]:
    """Remove and return the changes that are fields of `record`."""
    own = [item for item in fields(record) if item.name in changes]
    for item in own:
        _require_type(item.name, changes[item.name], item.type)
    return {item.name: changes.pop(item.name) for item in own}


def _require_type(name: str, value: Any, kind: Any) -> None:
    if not (isinstance(value, kind) or (type(value) is int and isinstance(0.0, kind))):
        raise KitError(f"{name} must be {getattr(kind, '__name__', kind)}, not {value!r}.")


# Small recipes: centred features and Muon, which learn the most in a few minutes on a CPU.
SMALL_INPUTS = Inputs(pulses=64, max_pulses=128, selection="non-auxiliary-first")
SMALL = Settings(steps=3_000, step_events=128, optimizer="muon", learning_rate=1e-2)
# Published sizes: the authors' features, and about five passes over 100 batches.
FULL = Settings(steps=200_000, ema=0.999, validations=50)
TRANSFORMER = replace(
    FULL, steps=25_000, step_events=4096, learning_rate=5e-4, schedule="one-cycle", loss="mse"
)
FINE_TUNING = Settings(steps=3_000, learning_rate=2e-4)


def _published(pulses: int, max_pulses: int, selection: str = "uniform") -> Inputs:
    return Inputs(pulses, max_pulses, selection, "published")


def _small(architecture: str, **arguments: Any) -> Recipe:
    return Recipe(architecture, arguments, SMALL_INPUTS, SMALL)


_DYNEDGE = Recipe("dynedge", {}, _published(256, 384), FULL)
_DEEP_HEAD = (384, 256, 128, 64)
_LSTM = Recipe("lstm", {}, _published(128, 384), FULL)
_ISEECUBE = Recipe("iseecube", {}, _published(256, 256, "non-auxiliary-first"), TRANSFORMER)
_TWO_ENCODERS = _ISEECUBE.changed(depths=(6, 12), pulses=196, max_pulses=196, positions=196)
_ICEMIX = Recipe("icemix", {}, _published(192, 512), replace(TRANSFORMER, loss="von-mises-fisher"))

# Sized for one Kaggle run on two T4s.
_SENSOR = Recipe(
    "sensor-transformer",
    inputs=Inputs(128, 384, "first-light", "sensor"),
    settings=replace(FULL, steps=50_000, step_events=2_048, optimizer="muon", learning_rate=2e-3),
)

RECIPES = {
    "sensor-transformer": _SENSOR,
    "sensor-transformer-small": replace(_SENSOR, settings=SMALL).changed(
        blocks=2, width=48, heads=2, hidden=96, embedding_hidden=64, fit_steps=0,
        head_widths=(128,), pulses=32, max_pulses=192, learning_rate=5e-3,
    ),
    "dynedge": _DYNEDGE,
    **{f"dynedge-{n}": _DYNEDGE.changed(layers=n, head_widths=_DEEP_HEAD) for n in (4, 5, 6)},
    "dynedge-qudata": _DYNEDGE.changed(
        layers=5, neighbours=16, post_hidden=2048, head="sky-bins", head_widths=(512,),
        loss="cross-entropy", schedule="plateau",
    ),
    "dynedge-small": _small(
        "dynedge", layers=2, neighbours=4, width=48, first_hidden=48, hidden=48, post_hidden=96,
        activation="relu",
    ),
    "pointnet": Recipe(
        "graph", {"layers": 4, "width": 256, "head_widths": _DEEP_HEAD}, _published(256, 384), FULL
    ),
    "pointnet-small": _small("graph", layers=2, width=32),
    "lstm": _LSTM,
    "lstm-attention": _LSTM.changed(attention=True),
    "lstm-small": _small("lstm", layers=2, width=48, embedding=48, head_widths=(128, 64)),
    "iseecube": _ISEECUBE,
    "iseecube-two-encoders": _TWO_ENCODERS,
    "iseecube-classifier": _TWO_ENCODERS.changed(head="angle-bins", loss="cross-entropy"),
    "iseecube-small": _small(
        "iseecube", depths=(3,), width=48, heads=2, hidden=96, fourier=0, embedding_hidden=64,
        positions=0, relative_bias=False, norm="post", head_widths=(128,),
    ),
    "icemix": _ICEMIX,
    "icemix-base": _ICEMIX.changed(width=768, fourier=192),
    "icemix-small": _small(
        "icemix", width=48, head_size=16, fourier=0, pulse_blocks=1, blocks=3, head_widths=(128,)
    ),
    "tito": Recipe(
        "tito", {}, _published(300, 6_001, "earliest"), replace(FULL, step_events=2_000, loss="own")
    ),
}  # fmt: skip


def find_recipe(name: str) -> Recipe:
    """A recipe of the kit, or a user's registered architecture with the small recipes' settings."""
    if not isinstance(name, str):
        raise KitError(f"Give a recipe's name or a kit.Model, not {type(name).__name__}.")
    if name in RECIPES:
        return RECIPES[name]
    if (name in ARCHITECTURES or name in BUILT_IN) and architecture(name).input_type is Inputs:
        return _small(name)
    raise KitError(
        f"Unknown recipe {name!r}; choose from: {', '.join(RECIPES)}, finetune (with --init), or "
        "the name of your own model (with --code FILE)."
    )


def build(recipe: str, **changes: Any) -> Model:
    """An untrained model, for instance `build("lstm", width=256, pulses=64)`."""
    return find_recipe(recipe).changed(**changes).build()
