"""What every model has in common, and the register of architectures, the user's own included."""

import importlib
import importlib.util
import inspect
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.data.features import FEATURES, MAX_CAP, Inputs
from kit.data.geometry import ICECUBE
from kit.data.splits import Selection
from kit.errors import KitError
from kit.files import PathLike, as_path

BUILT_IN = {name: f"kit.models.{name}" for name in ("dynedge", "graph", "lstm", "iseecube")}
BUILT_IN |= {"icemix": "kit.published.icemix", "rna-reactivity": "kit.rna.network"}
BUILT_IN |= {"icemix-stem": "kit.published.icemix"}
BUILT_IN |= {"sensor-transformer": "kit.models.sensor_transformer"}
BUILT_IN |= dict.fromkeys(("tito", "tito-stack"), "kit.published.tito")
ARCHITECTURES: dict[str, type["Model"]] = {}
IMPORTED: list[str] = []  # the files that `import_code` has run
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
    batch_scale: float = 1  # its best batch size on a CPU, relative to the usual one
    input_type: ClassVar[type] = Inputs  # the dataclass of its input settings
    max_cap: ClassVar[int] = MAX_CAP  # the most pulses of an event that it may be shown

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        if (cap := getattr(inputs, "max_pulses", 0)) > self.max_cap:
            raise KitError(f"max_pulses must be at most {self.max_cap} for this model; got {cap}.")
        self.inputs = inputs
        self.card: dict[str, Any] = {}  # its history: training data, settings and score
        self.card_checksum: int | None = None  # of the weights that the card describes
        self.detector: str | None = None  # the `Geometry.detector` that it learnt on, if known
        self.saved_as: PathLike | None = None  # by `kit.save`, the last time
        self.settings: Any = None  # how the recipe that built it would train it

    def __repr__(self) -> str:
        weights = sum(p.numel() for p in self.parameters() if not nn.parameter.is_lazy(p))
        return f"{type(self).__name__}({weights:,} weights, {self.inputs})"

    def __str__(self) -> str:
        return super().__repr__()  # printing it lists the layers

    @property
    def trained_on(self) -> list[Selection]:
        """The events from which the kit knows it to have learnt."""
        return [Selection.from_json(record) for record in self.card.get("trained_on", [])]

    @property
    def history_known(self) -> bool:
        """False once its weights have changed outside `kit.train`, as in a loop of your own."""
        return self.card_checksum == self.checksum() and not self.card.get("history_unknown")

    @property
    def learnt(self) -> list[Selection | None]:
        """`trained_on`, and then None if it may have learnt from other events too."""
        return [*self.trained_on] if self.history_known else [*self.trained_on, None]

    @property
    def learnt_on(self) -> str | None:
        """Its detector. Without a record that is IceCube, unless the model is untrained."""
        return self.detector or (ICECUBE if self.learnt else None)

    def checksum(self) -> int:
        """Of the first few numbers of each parameter, which any training changes."""
        held = (p.detach() for p in self.parameters() if not (p.is_meta or nn.parameter.is_lazy(p)))
        return zlib.crc32(repr([p.flatten()[:16].tolist() for p in held]).encode())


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
        if name in BUILT_IN and cls.__module__ != BUILT_IN[name]:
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
            self.card_checksum = self.checksum()

        cls.__init__ = record  # type: ignore[method-assign]
        cls.architecture = name
        ARCHITECTURES[name] = cls
        return cls

    return decorate


def architecture(name: str) -> type[Model]:
    if name in BUILT_IN:
        importlib.import_module(BUILT_IN[name])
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
    except (TypeError, ValueError, RuntimeError, IndexError, ArithmeticError) as error:
        raise KitError(f"Cannot build {name} from {arguments}: {error}") from error


def import_code(path: PathLike) -> None:
    """Run a user's module, so that it registers its models and features. No model file can."""
    path = as_path(path)
    spec = importlib.util.spec_from_file_location(f"kit_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise KitError(f"{path} is not a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, the modules beside it can be imported
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    IMPORTED.append(str(path))


def own_code(model: Model) -> list[str]:
    """The files that hold the user's own features and classes behind a model."""
    function = FEATURES[model.inputs.features].function
    classes = [cls for cls in reversed(type(model).__mro__) if issubclass(cls, Model)]
    files = []
    pieces: list[Any] = [function, *classes] if function else classes
    for piece in pieces:
        if not piece.__module__.startswith("kit."):
            if not (file := getattr(sys.modules[piece.__module__], "__file__", None)):
                raise KitError(
                    f"{piece.__name__} is defined in a notebook cell. Put it in a module with "
                    "%%writefile, and load that with kit.import_code."
                )
            files.append(file)
    return list(dict.fromkeys(files))
