"""Several processes that train one model. Alone, a process is rank 0 of 1, at no cost."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kit.data.features import FEATURES
from kit.environment import Device, choose_devices
from kit.errors import KitError
from kit.models.base import ARCHITECTURES, IMPORTED, Model, import_code

# A notebook's sys.path does not reach a subprocess by itself.
SCRIPT = """import sys
sys.path[:] = {path!r}
from kit.training.distributed import run_rank
run_rank({modules!r}, {call!r})
"""


@dataclass(frozen=True)
class Ranks:
    """This process among those that train together."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The first rank keeps the clock, validates and writes the files."""
        return self.rank == 0

    def follow(self, value: float) -> float:
        """The leader's value, so that every rank decides alike and none is left waiting."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        dist.broadcast(shared, 0)
        return shared.item()

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            totals = flat.split([tensor.numel() for tensor in tensors])
            for tensor, total in zip(tensors, totals, strict=True):
                tensor.copy_(total.view_as(tensor))


def is_rank() -> bool:
    """Did torchrun start this process, as one of several?"""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def leave() -> None:
    """End a finished rank at once: gloo's threads sometimes abort while Python shuts down."""
    if is_rank():
        sys.stdout.flush()
        os._exit(0)


def own_device(device: Device) -> torch.device:
    """The one on which this process trains."""
    if not is_rank():
        return choose_devices(device)[0]
    if str(device) not in ("auto", "cuda", "cpu"):
        raise KitError("Each process takes its own GPU; choose them with CUDA_VISIBLE_DEVICES.")
    local, gpus = (
        int(os.environ["LOCAL_RANK"]),
        0 if str(device) == "cpu" else torch.cuda.device_count(),
    )
    if 0 < gpus <= local:
        raise KitError(f"There are more processes than GPUs, of which this machine has {gpus}.")
    return choose_devices(f"cuda:{local}" if gpus or str(device) == "cuda" else "cpu")[0]


@contextmanager
def joined(own: torch.device) -> Iterator[Ranks]:
    """Join the other ranks with this process's device, if torchrun started it."""
    backend = "gloo"
    if not is_rank():
        yield Ranks(own)
        return
    if own.type == "cuda":
        torch.cuda.set_device(own)
        backend = "cpu:gloo,cuda:nccl"  # the clock travels by CPU, so no step waits for the GPU
    dist.init_process_group(backend, timeout=timedelta(hours=1))
    try:
        dist.all_reduce(torch.zeros(1, device=own))  # NCCL takes its memory before batches fill it
        yield Ranks(own, dist.get_rank(), dist.get_world_size())
        dist.barrier()  # no rank hangs up on one that is still listening
    finally:
        dist.destroy_process_group()


def launch(processes: int, train: Callable, models: list[Model], callback: Callable | None) -> None:
    """Call `train` on each rank of a torchrun subprocess: forking fails once CUDA has been used.

    The user's functions and classes travel by value, even from a notebook's cells. The history
    comes back row by row, so that the callback runs here.
    """
    import cloudpickle

    architectures = {m.architecture: type(m) for m in models if hasattr(m, "architecture")}
    features = {m.inputs.features: FEATURES[m.inputs.features] for m in models}
    with tempfile.TemporaryDirectory() as folder:
        call, script = Path(folder, "call"), Path(folder, "rank.py")
        try:
            call.write_bytes(cloudpickle.dumps((train, architectures, features)))
        except (TypeError, pickle.PicklingError) as error:
            raise KitError(
                f"The run's functions cannot be sent to other processes: {error}."
            ) from error
        paths = [os.path.abspath(path) for path in sys.path]
        script.write_text(SCRIPT.format(path=paths, modules=IMPORTED, call=str(call)), "utf-8")
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONUNBUFFERED": "1"}
        pipes: dict[str, Any] = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }
        errors = []
        with subprocess.Popen([*command, str(script)], env=environment, **pipes) as torchrun:
            try:
                for line in torchrun.stdout or []:
                    kind, _, text = line.partition(": ")
                    if kind == "kit error":
                        errors.append(text.strip())
                    elif kind == "kit record" and callback:
                        callback(json.loads(text))
                    elif kind != "kit record" and not errors:  # torchrun would bury the error
                        print(line, end="", flush=True)
            except BaseException:
                torchrun.terminate()
                raise
    if torchrun.returncode:
        raise KitError(
            errors[0] if errors else f"torchrun ended with status {torchrun.returncode}."
        )


def run_rank(modules: list[str], call: str) -> None:
    import cloudpickle

    for module in filter(os.path.exists, dict.fromkeys(modules)):
        import_code(module)
    train, architectures, features = cloudpickle.loads(Path(call).read_bytes())
    ARCHITECTURES.update(architectures)
    FEATURES.update(features)
    try:
        train(callback=lambda record: print(f"kit record: {json.dumps(record)}"))
    except (KitError, OSError) as error:
        sys.exit(f"kit error: {error}")
    leave()
