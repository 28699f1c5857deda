"""One optimiser step, and the state that steps change."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kit.data.stream import Plan
from kit.hardware import autocast
from kit.training.optimizers import make_optimizers
from kit.training.ranks import Ranks
from kit.training.settings import Settings
from kit.workers import workers

Loss = Callable[[nn.Module, Plan], Tensor]  # builds the planned batch, and sums its items' losses


class Learner:
    """`fresh` marks, by parameter name, the entries that a grown model's parent did not have.

    With several `hands`, threads share each batch as ranks do. That suits a CPU, and a model that
    neither draws random numbers nor keeps running statistics.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        settings: Settings,
        ranks: Ranks,
        dtype: torch.dtype,
        fresh: dict[str, Tensor] | None = None,
        hands: int = 1,
    ) -> None:
        self.model = model.to(ranks.device).train()
        self.average = copy.deepcopy(model).to(ranks.device).eval().requires_grad_(False)
        self.loss, self.settings, self.ranks, self.dtype = loss, settings, ranks, dtype
        self.optimizers = make_optimizers(model, settings.optimizer, settings.weight_decay)
        # Under any autocast, cuDNN runs an LSTM in float16, where unscaled gradients vanish.
        half = dtype != torch.float32 if ranks.device.type == "cuda" else dtype == torch.float16
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=half)
        self.fresh = {name: mask.to(ranks.device) for name, mask in (fresh or {}).items()}
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.pieces = 1  # how many parts each batch is cut into; doubles when memory runs out
        self.twins = [model, *(_twin(model) for _ in range(hands - 1))]

    def step(self, plans: list[Plan], number: int, rate: float, frozen: bool) -> Tensor:
        """Learn from these batches. Returns their mean loss, still on the device."""
        for twin in self.twins:
            for name, parameter in twin.named_parameters():
                parameter.requires_grad_(name in (self.fresh if frozen else self.parameters))
        # Seeding each step makes dropout the same in a resumed run as in an unbroken one.
        torch.manual_seed(hash((self.settings.seed, number, self.ranks.rank)))
        while (loss := self._gradients(plans)) is None:
            self.pieces *= 2

        learning = [p for p in self.parameters.values() if p.requires_grad]
        if self.ranks.size > 1:
            for parameter in learning:  # this rank's share may have been empty
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self.ranks.add_up([loss, *(p.grad for p in learning if p.grad is not None)])
        partly = [(self.parameters[name], mask) for name, mask in self.fresh.items() if frozen]
        before = [parameter.detach().clone() for parameter, _ in partly]
        for parameter, mask in partly:
            if parameter.grad is not None:
                parameter.grad.mul_(mask)
        self._descend(learning, rate)

        with torch.no_grad():
            for (parameter, mask), old in zip(partly, before, strict=True):
                parameter.copy_(parameter.where(mask, old))  # undo weight decay on the old entries
            decay = min(self.settings.ema, number / (number + 9))  # forget the random start quickly
            averaged = tuple(self.average.parameters())
            torch._foreach_lerp_(averaged, tuple(self.model.parameters()), 1 - decay)
            for kept, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
                kept.copy_(buffer)
        return loss

    def _gradients(self, plans: list[Plan]) -> Tensor | None:
        """Accumulate this rank's share of every batch; None if memory ran out."""
        if (hands := len(self.twins)) == 1:
            return self._accumulate(plans, 0)
        pool = workers(hands, torch.get_num_threads())
        losses = list(pool.map(lambda hand: self._accumulate(plans, hand), range(hands)))
        for twin in self.twins[1:]:
            for own, other in zip(self.model.parameters(), twin.parameters(), strict=True):
                if other.grad is not None:
                    own.grad = other.grad if own.grad is None else own.grad.add_(other.grad)
        done = [loss for loss in losses if loss is not None]
        return torch.stack(done).sum() if len(done) == hands else None

    def _accumulate(self, plans: list[Plan], hand: int) -> Tensor | None:
        # Dividing by the whole step's items, not each batch's, weighs a long item like a short one.
        items = sum(len(plan.rows) for plan in plans)
        model, total = self.twins[hand], torch.zeros((), device=self.ranks.device)
        model.zero_grad()
        for plan in plans:
            share = plan.rows[self.ranks.rank :: self.ranks.size][hand :: len(self.twins)]
            for rows in np.array_split(share, min(self.pieces, len(share))) if len(share) else []:
                try:
                    with autocast(self.ranks.device, self.dtype):
                        loss = self.loss(model, plan._replace(rows=rows)) / items
                    self.scaler.scale(loss).backward()
                except torch.OutOfMemoryError:
                    if len(rows) == 1:
                        raise
                    return None
                total += loss.detach()
        return total

    def _descend(self, learning: list[nn.Parameter], rate: float) -> None:
        self.scaler.scale(torch.zeros((), device=self.ranks.device))  # an idle rank's starts here
        active = [
            optimizer
            for optimizer in self.optimizers
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        ]
        for optimizer in active:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in learning if p.grad is not None])
        # In float16 an overflow is routine: the scaler skips the optimiser that met it.
        nn.utils.clip_grads_with_norm_(learning, self.settings.clip, norm.nan_to_num(torch.inf))
        for optimizer in active:
            for group in optimizer.param_groups:
                group["lr"] = rate
            self.scaler.step(optimizer)
        self.scaler.update()

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm(self.parameters.values()).isfinite())

    def state(self) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
        """Everything that the next step depends on: plain values, and groups of named tensors."""
        groups = {
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "fresh": self.fresh,
        }
        for number, optimizer in enumerate(self.optimizers):
            groups[f"optimizer{number}"] = {
                f"{index}.{name}": value
                for index, values in optimizer.state_dict()["state"].items()
                for name, value in values.items()
            }
        return {"scaler": self.scaler.state_dict(), "pieces": self.pieces}, groups

    def restore(self, values: dict[str, Any], groups: dict[str, dict[str, Tensor]]) -> None:
        self.model.load_state_dict(groups["model"])
        self.average.load_state_dict(groups["average"])
        self.fresh = {name: m.to(self.ranks.device) for name, m in groups.get("fresh", {}).items()}
        for number, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in groups.get(f"optimizer{number}", {}).items():
                index, name = key.split(".")
                state[int(index)][name] = value
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        self.pieces = values["pieces"]


def _twin(model: nn.Module) -> nn.Module:
    """The same weights in the same memory, with gradients of its own."""
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shared)
