"""What the numba loops share: bfloat16, which numpy lacks, and an `exp` that vectorises."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from kit.hardware import native_bfloat16

ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()

# Sums may be reordered, but a NaN must stay one.
FAST = {"reassoc", "contract", "arcp", "nsz"}
loop: Any = numba.njit(cache=True, nogil=True, fastmath=FAST, error_model="numpy")
inline = numba.njit(inline="always", fastmath=FAST, error_model="numpy")

f32 = np.float32  # one float64 constant would halve a loop's speed
ZERO, ONE = f32(0), f32(1)


def working_type(x: Tensor) -> torch.dtype:
    """The type in which a matrix product on this CPU tensor would run."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def suits(x: Tensor) -> bool:
    """Can the fast way take this tensor?"""
    types = (torch.float32, torch.bfloat16) if ONEDNN and native_bfloat16() else (torch.float32,)
    return ONEDNN and x.is_cpu and x.numel() > 0 and x.dtype in types and working_type(x) in types


def array(x: Tensor) -> np.ndarray:
    """The same memory. A bfloat16 number, the upper half of a float32, appears as an integer."""
    return (x.detach().view(torch.uint16) if x.dtype == torch.bfloat16 else x.detach()).numpy()


def read(number: Any) -> Any:
    """Inside a loop: an element of an `array` as a float32."""


def stored(value: Any, dtype: Any) -> Any:
    """Inside a loop: a float32 as an element of an `array` of this type."""


@overload(read)
def _read(number: Any) -> Any:
    def widened(number: Any) -> Any:
        return np.uint32(np.uint32(number) << 16).view(np.float32)

    def plain(number: Any) -> Any:
        return number

    return widened if number == numba.uint16 else plain


@overload(stored)
def _stored(value: Any, dtype: Any) -> Any:
    def rounded(value: Any, dtype: Any) -> Any:
        return np.uint16(np.uint32(np.float32(value).view(np.uint32) + 0x8000) >> 16)

    def plain(value: Any, dtype: Any) -> Any:
        return value

    return rounded if dtype.dtype == numba.uint16 else plain


@inline
def exp(x: Any) -> Any:
    """2^n e^r with a small r, for which a short series is exact to float32's precision."""
    x = f32(-60) if x < f32(-60) else f32(60) if x > f32(60) else x  # products stay normal numbers
    n = np.rint(x * f32(1.442695041))
    r = x - n * f32(0.6931471806)
    series = f32(0.04166701) + r * (f32(0.008369148) + r * f32(0.001388252))
    series = ONE + r * (ONE + r * (f32(0.5) + r * (f32(0.1666652) + r * series)))
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)
