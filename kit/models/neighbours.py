"""Each pulse's nearest neighbours within its event, with nothing to compile at install time."""

import numba
import numpy as np
import torch
from torch import Tensor

FAR = 2**62


def nearest_neighbours(points: Tensor, lengths: Tensor, k: int) -> Tensor:
    """(events, pulses, 3) -> (k, events, pulses): rows of the flattened batch, nearest first.

    A pulse is not its own neighbour, and ties go to the earlier pulse. Where an event has too few
    pulses, the spare places point at the pulse itself.

    A distance's float32 bits sort as the distance does. With the pulse's place appended, each
    candidate is one integer, no two are equal, and the k least are the answer.
    """
    points = points.detach().float()
    if not points.is_cpu:
        return _in_torch(points, lengths, k)
    return torch.from_numpy(_in_numba(points.mT.contiguous().numpy(), lengths.numpy(), k))


def _in_torch(points: Tensor, lengths: Tensor, k: int) -> Tensor:
    events, pulses, _ = points.shape
    x, y, z = ((axis[:, :, None] - axis[:, None]).square() for axis in points.unbind(-1))
    place = torch.arange(pulses, device=points.device)
    keys = (x + y + z).view(torch.int32).long() << 16 | place
    real = place < lengths[:, None]
    keys.masked_fill_(~(real[:, :, None] & real[:, None]) | (place[:, None] == place), FAR)
    least = keys.topk(k, largest=False).values.permute(2, 0, 1)
    first_row = torch.arange(events, device=points.device)[:, None] * pulses
    return (first_row + torch.where(least < FAR, least & 0xFFFF, place)).contiguous()


@numba.njit(cache=True, nogil=True)
def _in_numba(points: np.ndarray, lengths: np.ndarray, k: int) -> np.ndarray:
    """k passes without a branch, which the compiler vectorises: far quicker than `topk`."""
    events, _, pulses = points.shape
    found = np.empty((k, events, pulses), np.int64)
    distances, keys = np.empty(pulses, np.float32), np.empty(pulses, np.int64)
    bits = distances.view(np.int32)
    for event, length in enumerate(lengths):
        x, y, z = points[event, 0], points[event, 1], points[event, 2]
        for i in range(pulses):
            count = length if i < length else 0
            xi, yi, zi = x[i], y[i], z[i]
            for j in range(count):
                dx, dy, dz = x[j] - xi, y[j] - yi, z[j] - zi
                distances[j] = dx * dx + dy * dy + dz * dz
            for j in range(count):
                keys[j] = np.int64(bits[j]) << 16 | j
            keys[i], previous = FAR, -1
            for rank in range(k):
                least = FAR
                for j in range(count):
                    least = min(least, keys[j] if keys[j] > previous else FAR)
                found[rank, event, i] = event * pulses + (least & 0xFFFF if least < FAR else i)
                previous = least
    return found
