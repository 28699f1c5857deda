"""Average each family's models, and weigh the two families on held-out sequences."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kit.ensemble.folder import copy_members, model_files, write_index
from kit.ensemble.weights import blended, powell
from kit.errors import KitError
from kit.files import PathLike, as_path, output_folder, writing_folder
from kit.rna import splits
from kit.rna.evaluate import FAMILIES, family
from kit.rna.files import Files, read_train
from kit.rna.metric import mean_error, scored_truth
from kit.rna.network import load
from kit.rna.prediction import predict_each


@dataclass
class Blend:
    """Scores on the held-out sequences that also set the weights."""

    path: Path
    weights: pd.Series
    score: float
    by_size: pd.DataFrame  # of each family's first n models
    by_share: pd.Series  # of the sequence-only family; empty unless there are both
    notes: list[str]

    def __repr__(self) -> str:
        title = f"Wrote {self.path}: {self.score:.4f} on the sequences that set its weights."
        return "\n".join([title, self.weights.to_string(float_format="{:.3f}".format), *self.notes])


def blend(
    models: Iterable[PathLike],
    files: Files,
    *,
    out: PathLike,
    fold: int = 0,
    families: PathLike | None = None,
    sequences: int = 20_000,
    **options: Any,
) -> Blend:
    """On up to `sequences` of the fold that the models held out. `options` are as in `predict`."""
    output_folder(out, "blend")
    paths = model_files(models)
    members = [load(path) for path in paths]
    held = splits.sample(splits.split(read_train(files), "fold", fold, families)[1], sequences)
    scored, truth = scored_truth(held)
    each = predict_each(members, held, **options)[:, scored]
    metric = partial(mean_error, truth=truth)
    if not np.isfinite(each).all():
        raise KitError(
            f"{paths[np.isfinite(each).all(axis=(1, 2)).argmin()]} gives NaN; leave it out."
        )
    names = np.array([family(member) for member in members])
    groups = {name: each[names == name] for name in FAMILIES if name in names}
    means = np.stack([group.mean(axis=0) for group in groups.values()])
    shares = powell(means, metric).weights.clip(0, 1)
    weights = sum(s * (names == n) / len(groups[n]) for s, n in zip(shares, groups, strict=True))
    with writing_folder(out, "blend") as folder:
        copied = zip(copy_members(paths, folder).values(), np.ravel(weights), strict=True)
        write_index(folder, "rna", {"members": [{"file": f, "weight": w} for f, w in copied]})

    sizes = {
        name: {n: metric(group[:n].mean(axis=0)) for n in range(1, len(group) + 1)}
        for name, group in groups.items()
    }
    steps = np.linspace(0, 1, 17 if len(groups) == 2 else 0)
    by_share = pd.Series({s: metric(blended(np.array([s, 1 - s]), means)) for s in steps})
    same = splits.describe("fold", fold, families)
    notes = [
        f"WARNING: {path.name} held out other sequences, so it may have learnt these."
        for path, member in zip(paths, members, strict=True)
        if member.card.get("splits", [same]) != [same]
    ]
    table, result = pd.Series(weights, [p.stem for p in paths]), metric(blended(shares, means))
    return Blend(as_path(out), table, result, pd.DataFrame(sizes), by_share, notes)
