"""From model files to a saved ensemble, in one call."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kit.data.folder import COMPETITION, DataFolder
from kit.directions import score
from kit.ensemble.file import save_ensemble
from kit.ensemble.lab import KEEP, METHODS, Lab, load_candidates
from kit.ensemble.mix import DRAWS, Ensemble, Member, average
from kit.errors import KitError, require_one_of, require_positive
from kit.files import PathLike, output_folder
from kit.platform import find_data
from kit.sources import Data, open_data


@dataclass
class Blend:
    folder: Path
    ensemble: Ensemble
    lab: Lab | None  # None where there were no events to fit on

    def __repr__(self) -> str:
        members, lab = self.ensemble.members, self.lab
        weighted = zip(members, self.ensemble.weights[-1], strict=True)
        lines = [f"  {member.name:<36} weight {weight:6.3f}" for member, weight in weighted]
        if lab is None:
            head = (
                "There are no labelled real events to calibrate these members' lengths on, so "
                "their UNIT vectors are averaged, unfitted and unscored."
            )
        else:
            for i, member in enumerate(members):
                vectors = lab.vectors["report"][lab.candidates.index(member)]
                lines[i] += f"   alone {score(vectors, lab.truth['report']):.4f}"
            result = score(lab.mixed(self.ensemble), lab.truth["report"])
            lines.append(f"Held-out score of the blend: {result:.4f} rad on {lab.data}.")
            head = str(lab)
        return "\n".join([head, *lines, f"Wrote {self.folder}"])


def blend(
    files: Iterable[PathLike],
    data: Data = None,
    *,
    out: PathLike,
    keep: int = KEEP,
    method: str = "powell",
    seconds_per_million: float = np.inf,
    **options: Any,
) -> Blend:
    """Choose and weigh members on one held-out batch, and score them on another.

    `options` go to the `Lab`: caps, draws, rotations, batches, events, precision, device, seed.
    """
    require_one_of("method", method, METHODS)
    require_positive(keep=keep, seconds_per_million=seconds_per_million)
    caps = options.pop("caps", None)
    candidates = load_candidates(files, caps, options.pop("draws", DRAWS))
    models = [c for c in candidates if caps is not None or c.pulses == c.model.inputs.max_pulses]
    folder = open_data(data) if data is not None or find_data() else None
    out = output_folder(out, "blend", folder.path if folder else None)
    if _needs_real_labels(models) and not _has_real_labels(folder):
        if len(models) > keep:
            raise KitError(
                f"Without labelled real events to choose by, name at most {keep} models."
            )
        lab, ensemble = None, average(models, options.get("rotations", False))
    else:
        lab = Lab(candidates, folder, **options)
        ensemble = lab.ensemble(method, keep, seconds_per_million)
    return Blend(save_ensemble(ensemble, out), ensemble, lab)


def _needs_real_labels(members: list[Member]) -> bool:
    """A model that learnt from real events cannot be calibrated or weighed on simulated ones."""
    return any(
        member.model.card.get("own_scale")
        and any(seen.data == COMPETITION for seen in member.model.trained_on)
        for member in members
    )


def _has_real_labels(data: DataFolder | None) -> bool:
    return data is not None and not data.simulated and data.has_labels
