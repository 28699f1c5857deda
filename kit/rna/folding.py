"""Structure features from ViennaRNA. It runs as a program of its own, a sequence to a line in and
float16 out, because loading an energy table changes ViennaRNA for its whole process.
"""

import re
import sys
from typing import Any

import numba
import numpy as np
import RNA

BULGE, EXTERIOR, HAIRPIN, INTERIOR, MULTIBRANCH, STEM = range(6)  # CapR's order
RARE = 1e-5  # pairs less likely than this close no loop worth counting
LONGEST_LOOP = 30
SAMPLES = 1_000
CACHE = "--no-cache" not in sys.argv


def use_capr_energies() -> None:
    """Turner's energies of 1999, without their bonuses for special hairpins."""
    special = r"(# (?:Tri|Tetra|Hexa)loops\n)[^#]*"
    RNA.params_load_from_string(re.sub(special, r"\1\n", RNA.parameter_set_rna_turner1999))


def describe(sequence: str, sampled: bool) -> np.ndarray:
    """(bases, 8): the chance of lying in each kind of place; the sum and most of pair chances."""
    details = RNA.md(pf_smooth=0, uniq_ML=int(sampled), compute_bpp=int(not sampled))
    fold = RNA.fold_compound(sequence, details)
    if len(sequence) > 250:  # or a very stable structure's weight could overflow
        fold.exp_params_rescale(fold.mfe()[1])
    fold.pf()
    profiles, pairs = (_sample if sampled else _exact)(fold, len(sequence))
    pairs = pairs + pairs.T
    return np.column_stack([profiles, pairs.sum(axis=1), pairs.max(axis=1)]).clip(0, 1)


def _exact(fold: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """A loop's chance is that of its closing pair, times its share of that pair's weight."""
    tables, pairs = fold.exp_matrices, np.array(fold.bpp())  # bases count from 1 here
    i, j = np.nonzero(pairs > RARE)
    places = (n + 1 - i) * (n - i) // 2 + n + 1 - j
    weight = np.array([tables.qb[place] for place in places.tolist()])
    per_weight = pairs[i, j] / weight
    profiles = np.zeros((n + 2, 6))

    def cover(kind: Any, after: np.ndarray, before: np.ndarray, chance: np.ndarray) -> None:
        np.add.at(profiles, (after + 1, kind), chance)  # as steps, which are summed below
        np.add.at(profiles, (before, kind), -chance)

    hairpins = list(map(fold.exp_E_hp_loop, i.tolist(), j.tolist()))
    cover(HAIRPIN, i, j, per_weight * hairpins)
    outer, inner = _nested(i, j).T
    ends = i[outer], j[outer], i[inner], j[inner]
    loops = list(map(fold.exp_E_interior_loop, *(end.tolist() for end in ends)))
    kind = np.where((i[inner] == i[outer] + 1) | (j[inner] == j[outer] - 1), BULGE, INTERIOR)
    chance = per_weight[outer] * weight[inner] * loops
    cover(kind, i[outer], i[inner], chance)
    cover(kind, j[inner], j[outer], chance)

    profiles, pairs = profiles.cumsum(axis=0)[1:-1], pairs[1:, 1:]
    left = np.array([1, *(tables.q1k[k] for k in range(1, n + 1))])
    right = np.array([*(tables.qln[k] for k in range(2, n + 1)), 1])
    profiles[:, EXTERIOR] = left[:-1] * right * tables.scale[1] / left[-1]
    profiles[:, STEM] = pairs.sum(axis=0) + pairs.sum(axis=1)
    profiles[:, MULTIBRANCH] = 1 - profiles.sum(axis=1)
    return profiles, pairs


@numba.njit(cache=CACHE)
def _nested(i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Rows of (outer pair, inner pair) that could bound a bulge or an interior loop."""
    found = [
        (outer, inner)
        for outer in range(len(i))
        for inner in range(outer, np.searchsorted(i, i[outer] + LONGEST_LOOP + 2))
        if i[outer] < i[inner]
        and j[inner] < j[outer]
        and 0 < i[inner] - i[outer] + j[outer] - j[inner] - 2 <= LONGEST_LOOP
    ]
    return np.array(found) if found else np.empty((0, 2), np.int64)


def _sample(fold: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    RNA.init_rand(1)  # so that a sequence always gets the same features
    text = "".join(fold.pbacktrack(SAMPLES)).encode()
    return _count(np.frombuffer(text, np.uint8).reshape(-1, n))


@numba.njit(cache=CACHE)
def _count(structures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of dot-bracket structures with each base in each kind of place, and each pair."""
    count, n = structures.shape
    profiles, pairs = np.zeros((n, 6)), np.zeros((n, n))
    owner, branches, kind = np.empty(n, np.int64), np.empty(n + 1), np.full(n + 1, EXTERIOR)
    for structure in structures:
        inside = n  # the start of the innermost open pair; n stands for none
        for base in range(n):
            owner[base] = inside
            if structure[base] == ord("("):
                branches[inside] += 1
                inside, branches[base] = base, 0
            elif structure[base] == ord(")"):
                pairs[inside, base] += 1
                one_sided = structure[inside + 1] != ord(".") or structure[base - 1] != ord(".")
                kind[inside] = MULTIBRANCH if branches[inside] else HAIRPIN
                if branches[inside] == 1:
                    kind[inside] = BULGE if one_sided else INTERIOR
                inside = owner[inside]
        for base in range(n):
            profiles[base, kind[owner[base]] if structure[base] == ord(".") else STEM] += 1
    return profiles / count, pairs / count


if __name__ == "__main__":
    use_capr_energies()
    for line in sys.stdin:
        features = describe(line.strip(), sampled=sys.argv[1] == "sampled")
        sys.stdout.buffer.write(features.astype(np.float16).tobytes())
