"""What every model has in common, and the register of architectures."""

import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.data.inputs import Inputs
from kit.data.splits import Selection
from kit.errors import KitError

BUILT_IN = ("dynedge", "graph", "lstm", "iseecube", "icemix")  # modules of kit.models
ARCHITECTURES: dict[str, type["Model"]] = {}
MAX_WEIGHTS = 1_000_000_000  # eight times the largest published model
LEAST_CHARGE = 2**15  # what a tiny tensor counts for, so that endless layers are refused as well


class Model(nn.Module):
    """A `PulseBatch` in, one 3-vector per event out; the longer the vector, the surer the model."""

    architecture: str
    arguments: dict[str, Any]
    # Arguments that change what the weights mean, so that a run started from a file keeps them.
    inherited: tuple[str, ...] = ()
    # Sizes of tensors that are laid out in blocks, which growing would put in the wrong places.
    rigid: tuple[str, ...] = ("width",)
    batch_scale: float = 1  # its best batch size, relative to the device's usual one
    input_type: ClassVar[type] = Inputs  # the dataclass of its input settings
    # True if it draws no random numbers and keeps no running statistics. Each class must say so.
    threadsafe: ClassVar[bool] = False

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs
        self.card: dict[str, Any] = {}  # its history: training data, settings and score

    @property
    def trained_on(self) -> list[Selection]:
        return [Selection.from_json(record) for record in self.card.get("trained_on", [])]


ModelClass = TypeVar("ModelClass", bound=type[Model])


def register(name: str) -> Callable[[ModelClass], ModelClass]:
    """Name a model class, so that its files can be saved and loaded.

    Its constructor takes `inputs` and then arguments that JSON can hold. All of them are recorded,
    defaults too, so a default that changes later cannot change a saved model.
    """

    def decorate(cls: ModelClass) -> ModelClass:
        original = cls.__init__
        signature = inspect.signature(original)
        if not issubclass(cls, Model) or "inputs" not in signature.parameters:
            raise KitError(f"{cls.__name__} must extend kit.Model and take `inputs` first.")
        if name in BUILT_IN and cls.__module__ != f"kit.models.{name}":
            raise KitError(f"{name!r} is one of the kit's architectures; choose another name.")

        @wraps(original)
        def record(self: Model, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            self.arguments = {}
            for key, value in list(bound.arguments.items())[1:]:
                spread = signature.parameters[key].kind == inspect.Parameter.VAR_KEYWORD
                self.arguments |= value if spread else {key: value}
            del self.arguments["inputs"]

        cls.__init__ = record  # type: ignore[method-assign]
        cls.architecture = name
        ARCHITECTURES[name] = cls
        return cls

    return decorate


def architecture(name: str) -> type[Model]:
    if name in BUILT_IN:
        importlib.import_module(f"kit.models.{name}")
    if name not in ARCHITECTURES:
        raise KitError(
            f"The architecture {name!r} is not registered. If it is your own, name its module "
            "with --code FILE, or import that module first."
        )
    return ARCHITECTURES[name]


class _Allowance(TorchFunctionMode):
    """Refuses the tensor that would take a model past a size, before any memory goes into it."""

    def __init__(self, weights: int) -> None:
        self.most = self.left = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            self.left -= max(math.prod(shape), LEAST_CHARGE)
            if self.left < 0:
                raise ValueError(f"that is a larger model than the {self.most:,} weights allowed")
        return func(*args, **(kwargs or {}))


def create(name: str, inputs: Inputs, arguments: dict[str, Any], most: int = MAX_WEIGHTS) -> Model:
    cls = architecture(name)
    try:
        with _Allowance(min(most, MAX_WEIGHTS)):
            return cls(inputs, **arguments)
    except KitError:
        raise
    except (
        TypeError,
        ValueError,
        RuntimeError,
        IndexError,
        OverflowError,
        ZeroDivisionError,
    ) as error:
        raise KitError(f"Cannot build {name} from {arguments}: {error}") from error
