"""AdamW, alone or with Muon for the hidden weight matrices."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all pushed towards 1 (Keller Jordan and others, 2024).

    Rare directions then learn as fast as common ones. Updates are scaled to AdamW's typical size,
    so the two share a learning rate. torch has its own from 2.9, later than Colab's oldest.
    """

    def __init__(self, matrices: list[nn.Parameter], weight_decay: float) -> None:
        by_shape = defaultdict(list)  # matrices of one shape are handled as one batch
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
            if not matrices:
                continue
            ahead = []
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - group["momentum"])
                ahead.append(matrix.grad.lerp(momentum, group["momentum"]))
            updates = _orthogonalise(torch.stack(ahead))
            size = 0.2 * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-group["lr"] * size)


def _orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps on a stack of matrices."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def make_optimizers(
    model: nn.Module, kind: str, weight_decay: float
) -> list[torch.optim.Optimizer]:
    """The loop sets their learning rate. Biases, norms and other vectors do not decay."""
    hidden, matrices, vectors = (list[nn.Parameter]() for _ in range(3))
    for name, parameter in model.named_parameters():
        is_hidden = parameter.ndim == 2 and min(parameter.shape) >= 16 and "weight" in name
        if kind == "muon" and is_hidden:
            hidden.append(parameter)
        else:
            (matrices if parameter.ndim > 1 else vectors).append(parameter)
    decaying: dict[str, Any] = {"params": matrices, "weight_decay": weight_decay}
    adamw = torch.optim.AdamW(
        [decaying, {"params": vectors}], betas=(0.9, 0.98), weight_decay=0, fused=True
    )
    return [adamw, Muon(hidden, weight_decay)] if hidden else [adamw]
