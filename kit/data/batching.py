"""Cut items of any kind into batches of similar length, so that little work goes into padding."""

import numpy as np

MOST_PADDING = 0.1  # of the budget; beyond it, starting another batch costs less


def length_sorted_batches(lengths: np.ndarray, tokens: int) -> list[np.ndarray]:
    """Positions for each batch, shortest items first.

    Padded to its longest item, a batch holds at most `tokens` elements; an item longer than that
    gets a batch to itself. Items of equal length keep their order.
    """
    order = np.argsort(lengths, kind="stable")
    ordered = np.maximum(lengths[order], 1)
    batches, start = [], 0
    while start < len(order):
        candidates = ordered[start : start + tokens // ordered[start]]
        padded = candidates * np.arange(1, len(candidates) + 1)
        fits = (padded <= tokens) & (padded - candidates.cumsum() <= tokens * MOST_PADDING)
        size = max(int(fits.sum()), 1)
        batches.append(order[start : start + size])
        start += size
    return batches


def coarse(lengths: np.ndarray | int) -> np.ndarray:
    """Round up by at most an eighth. Libraries tune and keep a kernel for every shape that they
    meet, so shuffled batches are far cheaper in a few dozen shapes than in hundreds."""
    step = 2 ** np.maximum(np.frexp(lengths)[1] - 4, 0)
    return -(-np.asarray(lengths, np.int64) // step) * step
