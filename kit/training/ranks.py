"""Several processes that train one model. Alone, a process is rank 0 of 1, at no cost."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from kit.errors import KitError
from kit.hardware import Device, choose_devices


@dataclass(frozen=True)
class Ranks:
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
            for tensor, total in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(total.view_as(tensor))


def is_rank() -> bool:
    """Did torchrun start this process, as one of several?"""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def leave() -> None:
    """End a finished rank at once: gloo's threads sometimes abort while Python shuts down."""
    if is_rank():
        sys.stdout.flush()
        os._exit(0)


@contextmanager
def joined(device: Device) -> Iterator[Ranks]:
    """Join the other ranks, if torchrun started this process."""
    if not is_rank():
        yield Ranks(choose_devices(device)[0])
        return
    backend, local = "gloo", int(os.environ["LOCAL_RANK"])
    if str(device) not in ("auto", "cuda", "cpu"):
        raise KitError("Each process takes its own GPU; choose them with CUDA_VISIBLE_DEVICES.")
    gpus = 0 if str(device) == "cpu" else torch.cuda.device_count()
    if 0 < gpus <= local:
        raise KitError(f"There are more processes than GPUs, of which this machine has {gpus}.")
    (own,) = choose_devices(f"cuda:{local}" if gpus or str(device) == "cuda" else "cpu")
    if own.type == "cuda":
        torch.cuda.set_device(own)
        backend = "cpu:gloo,cuda:nccl"  # the clock travels by CPU, so no step waits for the GPU
    dist.init_process_group(backend, timeout=timedelta(hours=1))
    try:
        yield Ranks(own, dist.get_rank(), dist.get_world_size())
        dist.barrier()  # no rank hangs up on one that is still listening
    finally:
        dist.destroy_process_group()
