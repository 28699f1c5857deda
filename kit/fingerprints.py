"""Tell whether settings have changed, where some of them are the user's own code."""

import dis
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pickle import PicklingError
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from kit.files import PACKAGE, digest


def fingerprint(value: Any) -> str:
    """The same in every kernel, until the value changes, or the user's code that it reaches."""
    return digest(*_pieces(value, set()))


def _pieces(value: Any, seen: set[int]) -> Iterator[bytes]:
    if value is None or isinstance(value, str | bytes | int | float | Path):
        yield repr(value).encode()
        return
    parts: Any
    if isinstance(value, FunctionType | type | ModuleType):
        own = id(value) not in seen and _is_users(value)
        seen.add(id(value))
        parts = _code_in(value) if own else [value.__name__]
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names
    elif isinstance(value, property | staticmethod | classmethod):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, dict):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, np.ndarray) and value.dtype != object:
        parts = value.shape, digest(value.tobytes())
    else:
        parts = type(value), vars(value) if _is_users(type(value)) else _pickled(value)
    yield b"("
    for part in parts:
        yield from _pieces(part, seen)
    yield b")"


def _is_users(code: Any) -> bool:
    """Is it from a cell or a module of the user's, and not from Python, a library or the kit?"""
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__ or "__main__"
    if name == "__main__":
        return True
    file = Path(getattr(sys.modules.get(name), "__file__", None) or PACKAGE)
    library = "site-packages" in file.parts or "dist-packages" in file.parts
    return not (
        library or file.is_relative_to(PACKAGE) or name.split(".")[0] in sys.stdlib_module_names
    )


def _code_in(code: Any) -> list[Any]:
    """A function's instructions and the variables that it reads; a class's or module's contents."""
    if not isinstance(code, FunctionType):
        held = {n: v for n, v in vars(code).items() if callable(v) or not n.startswith("_")}
        return [held, getattr(code, "__bases__", ())]
    if hasattr(code, "__wrapped__"):  # such as a registered model's constructor
        return [code.__code__, code.__wrapped__]
    closure = [cell.cell_contents for cell in code.__closure__ or ()]
    read = {name: code.__globals__.get(name) for name in _globals_in(code.__code__)}
    return [code.__code__, code.__defaults__, code.__kwdefaults__, closure, read]


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner)


def _pickled(value: Any) -> bytes | None:
    try:
        return cloudpickle.dumps(value)
    except (TypeError, PicklingError):  # such as an open file, which is no setting
        return None
