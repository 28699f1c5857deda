"""An endless, shuffled, resumable stream of training batches, for items of any kind."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from kit.data.batching import coarse, length_sorted_batches
from kit.errors import KitError


class Plan(NamedTuple):
    """A batch that is not built yet, so that ranks can share it and a small GPU can halve it."""

    part: Any
    rows: np.ndarray
    epoch: int
    after: tuple[int, int]  # where the stream goes on: (parts finished, batches done of the next)


@dataclass
class Stream:
    """Holds two parts (files) in memory: the one in use and the next, loading meanwhile."""

    parts: int
    load: Callable[[int], Any]
    lengths: Callable[[Any, np.random.Generator], np.ndarray]  # an item of length 0 sits out
    tokens: int
    seed: int = 0
    coarsely: bool = True

    def plans(self, start: tuple[int, int] = (0, 0)) -> Iterator[Plan]:
        """The order depends only on the seed, so a position is all that resuming needs."""
        first_visit, skip = start
        barren = 0
        with ThreadPoolExecutor(1) as background:
            loading = background.submit(self.load, self._part_at(first_visit))
            for visit in count(first_visit):
                part = loading.result()
                if self._part_at(visit + 1) != self._part_at(visit):
                    loading = background.submit(self.load, self._part_at(visit + 1))
                batches = self._batches(part, np.random.default_rng([self.seed, 1, visit]))
                barren = 0 if batches else barren + 1
                if barren > 20 + 2 * self.parts:
                    raise KitError("The training data holds nothing to learn from.")
                for done, rows in enumerate(batches[skip:], skip + 1):
                    yield Plan(part, rows, visit // self.parts, (visit, done))
                skip = 0

    def _part_at(self, visit: int) -> int:
        epoch, place = divmod(visit, self.parts)
        return int(np.random.default_rng([self.seed, 0, epoch]).permutation(self.parts)[place])

    def _batches(self, part: Any, rng: np.random.Generator) -> list[np.ndarray]:
        lengths = self.lengths(part, rng)
        rows = rng.permutation(np.flatnonzero(lengths))
        lengths = coarse(lengths) if self.coarsely else lengths
        batches = length_sorted_batches(lengths[rows], self.tokens)
        return [rows[batches[i]] for i in rng.permutation(len(batches))]
