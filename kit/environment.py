"""Where the kit runs: the platform and its folders, the cores, the devices and their precision.

torch is imported where it is used, so that reading data or fitting a line never waits for it.
"""

import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numba
from llvmlite.binding import get_host_cpu_features
from numba.core.caching import FunctionCache
from numba.extending import register_jitable
from tqdm import tqdm

from kit.errors import KitError, require_one_of
from kit.files import LITTER, PACKAGE, as_path

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str"
Item = TypeVar("Item")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable)

COMPETITION_SLUG = "icecube-neutrinos-in-deep-ice"
SEARCH_DEPTH = 5
DRIVE = Path("/content/drive/MyDrive")
CPU_TOKENS, GPU_TOKENS = 4_096, 32_768
LARGE = 700_000  # weights, from which a model's matrix products take most of a CPU's time
PRECISIONS = ("auto", "float32", "bfloat16", "float16")


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    return not on_kaggle() and "COLAB_RELEASE_TAG" in os.environ  # Kaggle sets this too


def attached(pattern: str) -> list[Path]:
    """Files among a Kaggle notebook's inputs, nearest first, under the old or the new layout."""
    root = Path(os.environ.get("KIT_INPUT", "/kaggle/input"))
    depths = range(1, SEARCH_DEPTH + 1) if on_kaggle() else []
    return [path for depth in depths for path in sorted(root.glob("*/" * depth + pattern))]


def _home() -> Path:
    """The kit's checkout, if it runs from one; else the working directory."""
    return PACKAGE.parent if (PACKAGE.parent / "notebooks/01_line_fit.py").exists() else Path.cwd()


def find_data() -> Path | None:
    """The competition's folder: named by KIT_DATA, attached on Kaggle, or in a usual place."""
    if os.environ.get("KIT_DATA"):
        return as_path(os.environ["KIT_DATA"])
    if on_kaggle():
        found = [path.parent for path in attached("sensor_geometry.csv")]
        # Some notebook's simulated output, attached as an input, must not pass for the competition.
        folders = [folder for folder in found if folder.name == COMPETITION_SLUG]
        folders += [folder for folder in found if not (folder / "simulation.json").exists()]
    else:
        homes = [Path.cwd(), Path("/content"), DRIVE] if on_colab() else [Path.cwd(), _home()]
        folders = [home / name for home in homes for name in (COMPETITION_SLUG, "data")]
    return next((folder for folder in folders if any(folder.glob("*_meta.parquet*"))), None)


def runs_folder() -> Path:
    """Where notebooks keep their models, so that each finds the others' without being told."""
    home = DRIVE / "icecube-kit" if on_colab() and DRIVE.exists() else _home()
    return as_path(os.environ.get("KIT_RUNS") or home / "runs")


def find_in_runs(pattern: str) -> list[Path]:
    """Files in the runs folder and in attached notebooks' outputs. Ours hide attached namesakes."""
    ours = sorted(runs_folder().glob(pattern))
    names = {path.name for path in ours}
    found = ours + [path for path in attached(f"runs/{pattern}") if path.name not in names]
    return [path for path in found if not LITTER.fullmatch(path.name)]


def progress_bar(*items: Any, hidden: bool = False, **options: Any) -> tqdm:
    """A bar where someone is watching. In a log it would only be clutter."""
    unattended = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch" or "CI" in os.environ
    watched = sys.stderr.isatty() or ("ipykernel" in sys.modules and not unattended)
    return Bar(*items, disable=hidden or not watched, leave=False, mininterval=1, **options)


class Bar(tqdm):
    monitor_interval = 0  # or tqdm would start a thread that outlives the call
    _lock = threading.RLock()  # tqdm's own holds a semaphore, which a rank's exit would leak


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def builders() -> int:
    """How many threads build batches, while one more feeds the device."""
    return min(max(cores() - 1, 1), 4)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` on all cores. Our numba loops and pyarrow release the GIL, so threads suffice."""
    if len(items := list(items)) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, items))


def ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 1, depth: int = 1
) -> Generator[Result, None, None]:
    """`map`, with the next `depth` results being computed while the caller uses this one."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _ForgivingCache(FunctionCache):
    """A cache that is damaged or cannot be written only means compiling again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling fails in many ways
            with suppress(OSError):
                self.flush()

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


# Every Kaggle and Colab run compiles afresh, so the loops are written to compile quickly. They all
# have these options, or numba would compile `max` and the like once for each set. And their callers
# allocate their arrays, since each kind of `np.zeros` would be compiled too.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp"}, "error_model": "numpy"}
_OPTIONS["no_cfunc_wrapper"] = True


def jit(function: Function) -> Function:
    """`numba.njit` without the GIL, and cached on disk wherever that is possible."""
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # there is no folder to write to
        compiled._cache = _ForgivingCache(function)
    return compiled


def jitable(function: Function) -> Function:
    """For a function that is compiled only when a `jit` function calls it."""
    return register_jitable(**_OPTIONS)(function)


def inline(function: Function) -> Function:
    """For a few lines that numba pastes into their caller."""
    pasted: Any = numba.njit(inline="always")(function)
    return pasted


def choose_devices(device: Device = "auto") -> "list[torch.device]":
    """Every GPU that works, or else the CPU; or the one device that was named."""
    import torch

    if device != "auto":
        if fault := device_fault(device):
            raise KitError(f"The device {device!r} cannot be used here: {fault}")
        return [torch.empty(0, device=device).device]  # "cuda" gets its number
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    faults = {gpu: device_fault(gpu) for gpu in gpus}
    for gpu in filter(faults.get, gpus):  # Kaggle's P100 looks available, and runs nothing
        warnings.warn(f"{gpu} cannot be used ({faults[gpu]}); on Kaggle, choose T4.", stacklevel=2)
    return [gpu for gpu in gpus if not faults[gpu]] or [torch.device("cpu")]


def device_fault(device: Device) -> str | None:
    import torch

    try:
        torch.ones(1, device=device).add(1).cpu()
    except (RuntimeError, AssertionError) as error:
        return str(error).splitlines()[0]
    return None


def choose_precision(precision: str, device: "torch.device") -> "torch.dtype":
    """Half precision only where the hardware has it: emulated bfloat16 is slower than float32."""
    import torch

    require_one_of("precision", precision, PRECISIONS)
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if wide and get_host_cpu_features().get("avx512bf16") else torch.float32


def autocast(device: "torch.device", dtype: "torch.dtype") -> "torch.autocast":
    import torch

    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def workers(devices: "list[torch.device]") -> "list[torch.device]":
    """Each GPU once, or the CPU once for each core: cores with a batch each never wait in turn."""
    import torch

    return (
        devices * min(torch.get_num_threads(), cores(), 4) if devices[0].type == "cpu" else devices
    )


@contextmanager
def torch_settings(devices: "list[torch.device]") -> Iterator[None]:
    """Within this block, workers divide the CPU's threads, and cuDNN keeps all bits of float32."""
    import torch

    threads, tf32 = torch.get_num_threads(), False
    torch.set_num_threads(max(threads // len(devices), 1))
    with suppress(RuntimeError):  # the user has chosen through torch's newer flags
        if tf32 := devices[0].type == "cuda" and torch.backends.cudnn.allow_tf32:
            torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if tf32:
            torch.backends.cudnn.allow_tf32 = True


def token_budget(device: "torch.device", model: Any) -> int:
    """Pulses per batch: a GPU wants to be kept busy, and a CPU wants them to stay in its cache."""
    large = sum(parameter.numel() for parameter in model.parameters()) >= LARGE
    on_cpu = int(CPU_TOKENS * model.batch_scale / (4 if large else 1))
    return on_cpu if device.type == "cpu" else GPU_TOKENS


def device_memory(device: "torch.device") -> int | None:
    """The bytes that a GPU lets this process use."""
    import torch

    if device.type != "cuda":
        return None
    share = torch.cuda.get_per_process_memory_fraction(device)
    return int(share * torch.cuda.get_device_properties(device).total_memory)
