"""Threads that each run whole batches: one to a GPU, or one to a CPU core."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
import torch
from torch import nn

from kit.data.batching import length_sorted_batches
from kit.errors import require_positive
from kit.hardware import Device, autocast, choose_devices, choose_precision, token_budget
from kit.kernels.linear import constant_weights
from kit.models.base import Model

CPU_WORKERS = 4  # more would queue for the GIL

Forward = Callable[
    [nn.Module, torch.device, np.ndarray], None
]  # answers these items, and keeps that


def cpu_workers(device: torch.device) -> int:
    """Cores that each take whole batches never wait for one another."""
    return min(torch.get_num_threads(), CPU_WORKERS) if device.type == "cpu" else 1


@cache
def workers(count: int, threads: int) -> ThreadPoolExecutor:
    """Workers that divide torch's CPU threads among them. The caller's own setting stays."""
    pool, all_started = ThreadPoolExecutor(count), threading.Barrier(count)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would otherwise undo the next line
        torch.set_num_threads(max(threads // count, 1))
        all_started.wait()

    list(pool.map(take_share, range(count)))
    torch.set_num_threads(threads)
    return pool


class Crew:
    """A model placed on the devices, to answer items of any kind. The caller's stays as it was."""

    def __init__(
        self,
        model: Model,
        precision: str = "auto",
        device: Device = "auto",
        tokens: int | None = None,
    ) -> None:
        require_positive(tokens=tokens)
        devices = choose_devices(device)
        self.dtype = choose_precision(precision, devices[0])
        self.tokens = tokens or token_budget(devices[0], model.batch_scale)
        self.replicas = [(_placed(model, device), device) for device in devices]
        self.replicas *= cpu_workers(devices[0])
        self._threads = workers(len(self.replicas), torch.get_num_threads())
        self._paces: deque[float] = deque(maxlen=25)

    def work(
        self, lengths: np.ndarray, forward: Forward, until: float = np.inf, deadline: float = np.inf
    ) -> np.ndarray:
        """The items that were reached, shortest first.

        No batch starts after `until`, and none is waited for after `deadline`, so that not even one
        very slow batch can make a submission late. Both are `time.monotonic()` times.
        """
        queue = deque(length_sorted_batches(lengths, self.tokens))
        if until == np.inf:  # all will run, and with the costliest first the workers end together
            queue.reverse()
        reached = np.zeros(len(lengths), bool)

        def attempt(model: nn.Module, device: torch.device, items: np.ndarray) -> None:
            size = len(items) * int(lengths[items].max())
            try:
                if size <= self.tokens or len(items) == 1:
                    return forward(model, device, items)
            except torch.OutOfMemoryError:
                if len(items) == 1:
                    raise
                self.tokens = size * 2 // 3  # so that later batches need not fail first
            for half in np.array_split(items, 2):  # out here, the failed try's tensors are free
                attempt(model, device, half)

        def serve(model: nn.Module, device: torch.device) -> None:
            with torch.no_grad(), autocast(device, self.dtype), constant_weights():
                while (start := time.monotonic()) < until:
                    try:
                        items = queue.popleft()
                    except IndexError:
                        return
                    attempt(model, device, items)
                    reached[items] = True
                    self._paces.append((time.monotonic() - start) / lengths[items].sum())

        tasks = [self._threads.submit(serve, *replica) for replica in self.replicas]
        try:
            patience = None if deadline == np.inf else max(deadline - time.monotonic(), 0)
            for task in wait(tasks, patience).done:
                task.result()
        finally:
            queue.clear()
        return np.flatnonzero(reached)

    @property
    def seconds_per_token(self) -> float:
        """From the median of recent batches, which a slow first one does not sway."""
        return float(np.median(list(self._paces) or [0])) / len(self.replicas)


def _placed(model: Model, device: torch.device) -> Model:
    here = all(parameter.device == device for parameter in model.parameters())
    return model if here and not model.training else copy.deepcopy(model).to(device).eval()
