"""AdamW, alone or with Muon for the hidden weight matrices; and the learning rate's schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.errors import KitError

OPTIMIZERS = ("adamw", "muon")
SCHEDULES = ("linear", "one-cycle", "plateau", "constant")
WARM_UP = 0.03
PATIENCE, DROP = 2, 0.5


class Muon(Optimizer):
    """Momentum whose singular values are all pushed towards 1 (Keller Jordan and others, 2024).

    Rare directions then learn as fast as common ones. Updates are scaled to AdamW's typical size,
    so the two share a learning rate. torch has its own from 2.9, later than Colab's oldest.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)  # checkpoints number the matrices in this order
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Matrices with the same shorter side are handled as one batch, to launch few kernels."""
        by_side = defaultdict(list)
        for matrix in (matrix for group in self.param_groups for matrix in group["params"]):
            if matrix.grad is not None:
                by_side[min(matrix.shape)].append(matrix)
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        rate, decay, beta = (
            self.param_groups[0][key] for key in ("lr", "weight_decay", "momentum")
        )
        for matrices in by_side.values():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - beta)
            updates = _orthogonalise(torch._foreach_lerp(gradients, momenta, beta))
            torch._foreach_mul_(matrices, 1 - rate * decay)
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.add_(update, alpha=-rate * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Five Newton-Schulz steps. Columns of zeros, which change nothing, make all one shape."""
    x = matrices[0].new_zeros(
        len(matrices), min(matrices[0].shape), max(max(m.shape) for m in matrices)
    )
    for place, matrix in zip(x, matrices, strict=True):
        _corner(place, matrix).copy_(matrix)
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x.bmm(x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return [_corner(place, matrix) for place, matrix in zip(x, matrices, strict=True)]


def _corner(padded: Tensor, matrix: Tensor) -> Tensor:
    """The view of a wide, padded matrix in which `matrix` lies: on its side, if it is tall."""
    rows, columns = matrix.shape
    return padded[:, :rows].T if rows > columns else padded[:, :columns]


def make_optimizers(
    model: nn.Module, kind: str | Callable, lr: float, weight_decay: float
) -> list[Optimizer]:
    """A function makes one optimiser or several. In the kit's own, vectors do not decay."""
    if callable(kind):
        made = kind(model)
        optimizers = list(made) if isinstance(made, list | tuple) else [made]
        groups = [group for o in optimizers for group in getattr(o, "param_groups", [])]
        given = {parameter for group in groups for parameter in group["params"]}
        if given.isdisjoint(model.parameters()):
            raise KitError("optimizer must return an optimiser for the model that it is given.")
        return optimizers
    hidden, matrices, vectors = (list[nn.Parameter]() for _ in range(3))
    for name, parameter in model.named_parameters():
        is_hidden = parameter.ndim == 2 and min(parameter.shape) >= 16 and "weight" in name
        if kind == "muon" and is_hidden:
            hidden.append(parameter)
        else:
            (matrices if parameter.ndim > 1 else vectors).append(parameter)
    decaying: dict[str, Any] = {"params": matrices, "weight_decay": weight_decay}
    both = [decaying, {"params": vectors}]
    adamw = torch.optim.AdamW(both, lr, betas=(0.9, 0.98), weight_decay=0, fused=True)
    return [adamw, Muon(hidden, lr, weight_decay)] if hidden else [adamw]


def save_state(optimizers: list[Optimizer]) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Any optimisers' state as plain values, and as a group of named tensors for each."""
    values, groups = {}, {}
    for number, optimizer in enumerate(optimizers):
        name, state = f"optimizer{number}", optimizer.state_dict()["state"]
        flat = {f"{i}.{key}": value for i in state for key, value in state[i].items()}
        groups[name] = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
        scalars = [{k: v for k, v in g.items() if np.isscalar(v)} for g in optimizer.param_groups]
        values[name] = {key: flat[key] for key in flat.keys() - groups[name].keys()}, scalars
    return values, groups


def load_state(optimizers: list[Optimizer], values: dict[str, Any], groups: dict[str, Any]) -> None:
    for number, optimizer in enumerate(optimizers):
        plain, scalars = values.get(f"optimizer{number}", ({}, []))
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, value in (groups[f"optimizer{number}"] | plain).items():
            index, name = key.split(".", 1)
            state[int(index)][name] = value
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for group, saved in zip(optimizer.param_groups, scalars, strict=False):
            group.update(saved)


def rate_factor(schedule: str | Callable, progress: float, scores: Sequence[float] = ()) -> float:
    """The share of the peak rate at `progress` from 0 to 1, given the validation scores so far."""
    if callable(schedule):
        if not 0 <= (factor := float(schedule(progress))) < math.inf:
            raise KitError(f"schedule must return a factor of 0 or more, not {factor}.")
        return factor
    if schedule == "one-cycle":
        rising = progress < 0.1
        phase, floor = (1 - progress / 0.1, 0.04) if rising else ((progress - 0.1) / 0.9, 1e-4)
        return floor + (1 - floor) * (1 + math.cos(math.pi * phase)) / 2
    warm = min(1.0, 0.1 + 0.9 * progress / WARM_UP)
    if schedule == "linear":
        return warm * (1 - progress)
    return warm * DROP ** (_plateaus(scores) if schedule == "plateau" else 0)


def _plateaus(scores: Sequence[float]) -> int:
    """How often the score has failed to improve `PATIENCE` times running."""
    best, waited, plateaus = math.inf, 0, 0
    for score in scores:
        best, waited = (score, 0) if score < best else (best, waited + 1)
        if waited == PATIENCE:
            waited, plateaus = 0, plateaus + 1
    return plateaus
