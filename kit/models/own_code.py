"""The modules in which users define models of their own."""

import importlib.util
import sys

from kit.errors import KitError
from kit.files import PathLike, as_path
from kit.models.base import Model, architecture


def import_code(path: PathLike) -> None:
    """Run a user's module, so that it registers its models. No model file can ask for this."""
    path = as_path(path)
    spec = importlib.util.spec_from_file_location(f"kit_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise KitError(f"{path} is not a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, the modules beside it can be imported
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def own_code(name: str) -> list[str]:
    """The files of the user's own classes behind an architecture, base classes first."""
    files = []
    for cls in reversed(architecture(name).__mro__):
        if issubclass(cls, Model) and not cls.__module__.startswith("kit."):
            file = getattr(sys.modules[cls.__module__], "__file__", None)
            if not file:
                raise KitError(
                    f"{cls.__name__} is defined in a notebook cell. Put it in a module with "
                    "%%writefile, and load that with kit.import_code."
                )
            files.append(file)
    return list(dict.fromkeys(files))
