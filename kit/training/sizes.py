"""What the settings leave open: how large a batch is, and how much a run validates."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kit import environment
from kit.data.batches import Part
from kit.models.base import Model
from kit.training.recipes import Settings

MOST_VALIDATION_ITEMS, FEWEST_VALIDATION_ITEMS = 50_000, 200


def fitting_tokens(
    model: Model, loss: Callable, part: Part, memory: int, device: torch.device
) -> int:
    """How many tokens of the longest items can be trained on at once, in this much memory."""
    model, kept, totals = copy.deepcopy(model).to(device), {}, []

    def count(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # or it would refer to its own graph, and never be freed

    # What the backward pass keeps for two more items. The weights' share cancels.
    for copies in (2, 4):
        batch = part.build(np.full(copies, part.lengths.argmax()), 0, np.random.default_rng(0))
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss(model, batch.to(device))
        totals.append(sum(kept.values()))
        kept.clear()
        torch.clear_autocast_cache()
    per_token = max(totals[1] - totals[0], 1) / 2 / batch.features.shape[1]
    # Gradients, the optimiser's state and the average take four times the weights again. Half of
    # the rest goes to what the backward pass keeps, and half is for what it makes.
    free = memory - 5 * sum(parameter.nbytes for parameter in model.parameters())
    return max(min(int(free / 2 / per_token), environment.GPU_TOKENS), 1)


def validation_sizes(
    settings: Settings, usual: int, available: int, trained: float, fixed_count: bool
) -> dict[str, int]:
    """How many items to validate on, and how often, in a run that trains on so many.

    Validating on an item costs less than half as much as training on it, so a fifth as many take
    under a tenth of the time. Settings that the user gave stand.
    """
    allowance = int(trained / 5)
    each = allowance // settings.validations if fixed_count else allowance
    items = settings.validation_events or min(usual, max(each, FEWEST_VALIDATION_ITEMS))
    items = min(items, available)
    count = settings.validations if fixed_count else max(allowance // items, 1)
    return {"validation": items, "validations": min(count, settings.validations)}
