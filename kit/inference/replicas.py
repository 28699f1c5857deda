"""Run one model on batches of any kind, on every device at once, and survive what it does."""

import copy
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from kit import environment
from kit.environment import Device, autocast, choose_devices, choose_precision
from kit.errors import require_positive

if TYPE_CHECKING:
    import torch

    from kit.data.batches import Batch
    from kit.models.base import Model

Queue = deque[tuple[np.ndarray, Any]]  # the rows of each batch, and the future that builds it


class Stall(Exception):
    """A batch was given up on, after this many seconds."""


class Replicas:
    """A model with a copy on each device, and a thread for each GPU or core, to answer batches."""

    errors = 0  # that any model has raised; a CUDA error spoils its device for all of them

    def __init__(
        self,
        model: "Model",
        precision: str = "auto",
        device: Device = "auto",
        tokens: int | None = None,
    ) -> None:
        require_positive(tokens=tokens)
        self.model, self.precision = model, precision
        self.devices = environment.workers(choose_devices(device))
        choose_precision(precision, self.devices[0])
        shared = 2 if self.devices.count(self.devices[0]) > 1 else 1  # cores also share a cache
        self.tokens = tokens or environment.token_budget(self.devices[0], model) // shared
        self.method = "__call__"  # of the model, which is given each batch
        self.paces: deque[float] = deque(maxlen=25)  # recent batches' seconds per token
        self._copies: dict[torch.device, Model] = {}
        self._threads: list[threading.Thread] = []
        self._errors_seen = Replicas.errors
        self.lost: dict[torch.device, str] = {}  # devices that have stopped working, and how

    @property
    def busy(self) -> bool:
        """Is a batch that was given up on still running?"""
        return any(thread.is_alive() for thread in self._threads)

    def run(
        self,
        queue: Queue,
        until: float = np.inf,
        deadline: float = np.inf,
        patience: float = np.inf,
    ) -> list[tuple[np.ndarray, np.ndarray | BaseException]]:
        """Take batches from the queue; return each one's rows, with its output or its error.

        None starts after `until`, and none is waited for after `deadline`, both `time.monotonic()`
        times, or for more than `patience` seconds. A thread cannot be killed, only left behind.
        """
        results: list[tuple[np.ndarray, np.ndarray | BaseException]] = []
        running: dict[int, tuple[np.ndarray, float]] = {}  # by device: the rows, and since when
        stop = threading.Event()

        def serve(number: int, device: "torch.device") -> None:
            while not stop.is_set() and (start := time.monotonic()) < until:
                try:
                    rows, batch = queue.popleft()
                except IndexError:
                    return
                running[number] = rows, start
                try:
                    built, start = batch.result(), time.monotonic()
                    results.append((rows, self._forward(built, device)))
                    self.paces.append((time.monotonic() - start) / int(built.lengths.sum()))
                except BaseException as error:  # even SystemExit, from a user's model
                    results.append((rows, error))
                    Replicas.errors += 1
                del running[number]

        if Replicas.errors > self._errors_seen:
            self._leave_spoilt_devices()
        self._threads = [
            threading.Thread(target=serve, args=pair, daemon=True)
            for pair in enumerate(self.devices)
        ]
        try:
            with environment.torch_settings(self.devices):
                for thread in self._threads:
                    thread.start()
                while alive := [thread for thread in self._threads if thread.is_alive()]:
                    now, current = time.monotonic(), list(running.values())
                    waited = max((now - since for _, since in current), default=0)
                    if now >= deadline or waited > patience:
                        done = list(results)  # one may have finished this very moment
                        finished, error = {id(rows) for rows, _ in done}, Stall(waited)
                        return done + [(r, error) for r, _ in current if id(r) not in finished]
                    alive[0].join(0.05)
        finally:
            stop.set()
        return results

    def _leave_spoilt_devices(self) -> None:
        self._errors_seen = Replicas.errors
        for device in set(self.devices):
            if (fault := environment.device_fault(device)) and "out of memory" not in fault:
                self.lost[device] = fault
        self.devices = [device for device in self.devices if device not in self.lost]
        if not self.devices:
            self.devices = environment.workers(choose_devices("cpu"))
            self.tokens = environment.token_budget(self.devices[0], self.model)

    def _forward(self, batch: "Batch", device: "torch.device", exact: bool = False) -> np.ndarray:
        """Too large a batch is halved, and an item that overflows is tried again in float32."""
        import torch

        if device not in self._copies:  # the caller's model stays as it was
            here = all(parameter.device == device for parameter in self.model.parameters())
            usable = here and not any(module.training for module in self.model.modules())
            self._copies[device] = (
                self.model if usable else copy.deepcopy(self.model).to(device).eval()
            )
        dtype = torch.float32 if exact else choose_precision(self.precision, device)
        size, output = len(batch) * batch.features.shape[1], None
        if size <= self.tokens or len(batch) == 1:
            try:
                with torch.no_grad(), autocast(device, dtype):
                    call = getattr(self._copies[device], self.method)
                    output = call(batch.to(device)).float().cpu().numpy()
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.tokens = size * 2 // 3  # so that later batches need not fail first
            if output is None:
                torch.cuda.empty_cache()  # out here, the failed try's tensors are free
        if output is None:
            halves = np.array_split(np.arange(len(batch)), 2)
            return np.concatenate([self._forward(batch[half], device, exact) for half in halves])
        overflowed = np.flatnonzero(~np.isfinite(output.reshape(len(output), -1)).all(axis=1))
        if len(overflowed) and dtype != torch.float32 and len(output) == len(batch):
            output = output.copy()
            output[overflowed] = self._forward(batch[overflowed], device, exact=True)
        return output
