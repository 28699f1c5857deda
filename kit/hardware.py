"""Choose the device, the precision and the batch size for this machine."""

import ctypes
import os
import platform
import warnings
from functools import cache

import torch

from kit.errors import KitError, require_one_of

PRECISIONS = ("auto", "float32", "bfloat16", "float16")

Device = torch.device | str


def choose_devices(device: Device = "auto") -> list[torch.device]:
    """Every GPU that works, or else the CPU; or the one device that was named."""
    if device == "auto":
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return [gpu for gpu in gpus if _works(gpu)] or choose_devices("cpu")
    try:
        chosen = torch.device(device)
        torch.ones(1, device=chosen).add(1).cpu()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise KitError(f"The device {device!r} cannot be used here: {reason}") from error
    if chosen.type == "cpu":
        _tune_cpu()
    return [chosen]


@cache
def _works(gpu: torch.device) -> bool:
    """Kaggle's P100 looks available to today's torch, and runs nothing."""
    try:
        choose_devices(gpu)
    except KitError as error:
        warnings.warn(f"{error} On Kaggle, choose the T4 accelerator.", stacklevel=2)
        return False
    return True


@cache
def _tune_cpu() -> None:
    # oneDNN compiles a product for each shape, and a run has more than it keeps by default.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "2048")
    # glibc returns large blocks to the system, and each batch then pays to fault them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
        ctypes.CDLL(None).mallopt(top_pad, 65 << 20)  # more than a thread's heap, so that stays too
        ctypes.CDLL(None).mallopt(mmap_threshold, 64 << 20)


def choose_precision(precision: str, device: torch.device) -> torch.dtype:
    """Half precision only where the hardware has it: emulated bfloat16 is slower than float32."""
    require_one_of("precision", precision, PRECISIONS)
    if precision == "float32" and device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # or else an LSTM would keep only 10 bits
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and native_bfloat16() else torch.float32


@cache
def native_bfloat16() -> bool:
    """Has this CPU the instructions?"""
    return torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def full_precision(tensor: torch.Tensor) -> torch.autocast:
    """A block that autocast leaves alone."""
    return autocast(tensor.device, torch.float32)


def token_budget(device: torch.device, scale: float = 1) -> int:
    """Pulses per batch: a CPU wants them to stay in its cache, a GPU wants to be kept busy."""
    return int(scale * (2_048 if device.type == "cpu" else 32_768))
