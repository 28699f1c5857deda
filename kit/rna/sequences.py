"""Many RNAs in a few flat arrays, with their measurements if there are any."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from kit.data.events import gather_ranges, to_offsets
from kit.errors import KitError

LETTERS = "ACGU"
REAGENTS = ("DMS_MaP", "2A3_MaP")
MAX_LENGTH = 2_048  # attention grows with the square of this, and folding with the cube

_CODES = np.full(256, len(LETTERS), np.uint8)
_CODES[list(b"ACGUTacgut")] = [0, 1, 2, 3, 3] * 2


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """Sequence i owns the bases from `offsets[i]` up to `offsets[i + 1]`."""

    ids: np.ndarray
    offsets: np.ndarray
    bases: np.ndarray  # places in LETTERS
    reactivity: np.ndarray | None = None  # (bases, reagents), unclipped; NaN where not measured
    error: np.ndarray | None = None  # its standard error; 0 where not known
    clean: np.ndarray | None = None  # (sequences,) both measurements pass the hosts' filter

    @classmethod
    def of(
        cls,
        texts: "str | Iterable[str] | Sequences",
        ids: np.ndarray | None = None,
        where: Callable[[int], str] = lambda i: f"Sequence {i + 1}",
    ) -> "Sequences":
        """From letters in either case, with T for U. `where` names a bad one's place."""
        if isinstance(texts, Sequences):
            return texts
        given = [texts] if isinstance(texts, str) else texts
        texts = [text.strip() if isinstance(text, str) else "" for text in given]
        lengths = np.array([len(text) for text in texts], np.int64)
        for i in np.flatnonzero((lengths == 0) | (lengths > MAX_LENGTH))[:1]:
            raise KitError(
                f"{where(i)} has {lengths[i]:,} bases; the kit takes 1 to {MAX_LENGTH:,}."
            )
        offsets, joined = to_offsets(lengths), "".join(texts)
        bases = _CODES[np.frombuffer(joined.encode("ascii", "replace"), np.uint8)]
        for base in np.flatnonzero(bases == len(LETTERS))[:1]:
            i = np.searchsorted(offsets, base, "right") - 1
            raise KitError(
                f"{where(i)} has {joined[base]!r} at base {base - offsets[i] + 1}; "
                "only A, C, G and U (or T) are known."
            )
        return cls(np.arange(len(texts)).astype(str) if ids is None else ids, offsets, bases)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Sequences({len(self):,} sequences, {len(self.bases):,} bases)"

    def __getitem__(self, index: int | slice | np.ndarray | list[int]) -> "Sequences":
        rows = np.atleast_1d(np.arange(len(self))[index])
        offsets, own = gather_ranges(self.offsets[rows], self.lengths[rows])
        reactivity, error = (None if x is None else x[own] for x in (self.reactivity, self.error))
        clean = None if self.clean is None else self.clean[rows]
        return Sequences(self.ids[rows], offsets, self.bases[own], reactivity, error, clean)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def texts(self) -> list[str]:
        joined = np.frombuffer(LETTERS.encode(), np.uint8)[self.bases].tobytes().decode()
        return [joined[a:b] for a, b in zip(self.offsets, self.offsets[1:], strict=False)]

    @property
    def scored(self) -> np.ndarray:
        """(bases,) those that the metric counts: measured with both reagents, and clean."""
        if self.reactivity is None or self.clean is None:
            raise KitError("These sequences have no measurements; read a train file.")
        return np.isfinite(self.reactivity).all(axis=1) & self.clean.repeat(self.lengths)

    def padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows, longest): each base's position in the flat arrays, and whether it is real."""
        starts, ends = self.offsets[rows, None], self.offsets[rows + 1, None]
        places = starts + np.arange((ends - starts).max())
        return np.minimum(places, ends - 1), places < ends
