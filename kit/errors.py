"""The one exception that means "your input, not our bug"."""

import sys
from collections.abc import Collection
from numbers import Real


class KitError(ValueError):
    """Bad input. The message names the cause; the command line prints it without a traceback."""


def announce(text: str) -> None:
    """Say that something was mended or left out. It goes to stderr, apart from any result."""
    print(text, file=sys.stderr)


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise KitError(f"Unknown {what} {value!r}; choose from: {', '.join(choices)}.")


def require_positive(**numbers: float | None) -> None:
    """None passes: it stands for a default."""
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, Real) and float(number) > 0):
            raise KitError(f"{name} must be a number above 0, not {number!r}.")
