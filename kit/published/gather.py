"""From the checkpoints and data sets that a notebook names to the weights that it submits."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kit.data.folder import QUICK_EVENTS, Data, DataFolder, open_data
from kit.data.splits import split
from kit.ensemble.ensemble import UNIT_LENGTH, Ensemble, Weights, load_ensemble
from kit.environment import attached
from kit.errors import KitError
from kit.files import PathLike, as_path, cache_folder
from kit.inference.blend import FEWEST_EVENTS, blend
from kit.inference.gather import Checkpoints
from kit.inference.submit import seconds_per_million
from kit.published.convert import convert_file, convert_set, find_set, prefix_weights

CALIBRATION_EVENTS = 20_000


def from_checkpoints(data: Data, checkpoints: Checkpoints, seconds: float) -> Weights:
    """Convert each named file or folder. Several are blended within `seconds`, or else averaged."""
    deadline = time.monotonic() + seconds
    names = [checkpoints] if isinstance(checkpoints, str | Path) else list(checkpoints)
    folder, teams = cache_folder() / "converted", []
    for earlier in folder.glob("*.safetensors"):
        earlier.unlink()
    for number, name in enumerate(names, 1):
        path = _find(name)
        options = checkpoints[name] if isinstance(checkpoints, Mapping) else {}
        team, files = find_set(path, options) if path.is_dir() else (None, [path])
        if team:
            teams.append(convert_set(team, files, folder, prefix=f"{number}-"))
            print(f"Weights: {path}, {team.name}.")
        else:
            out = folder / f"{number}-{files[0].stem}.safetensors"
            print(f"Weights: {files[0]}, {convert_file(files[0], out, **options).card['source']}")
            if len(names) == 1:
                return out
            teams.append(load_ensemble(out))
    if len(teams) == 1:
        return teams[0]

    plain, data = _mean_of(teams), open_data(data, QUICK_EVENTS)
    if data.simulated or not data.has_labels:
        reason = "There are no labelled real events to weigh these models on"
    elif not _has_unseen_batches(data, plain):
        reason = "There is no train batch that none of these models has seen"
    else:
        pace = seconds_per_million(plain, data.geometry, deadline)
        events = int(1e6 * (deadline - time.monotonic()) / 2 / pace) if pace else 0  # of 2 batches
        if events >= FEWEST_EVENTS:
            paths, caps = [m.path for m in plain.members], [max(m.pulses for m in plain.members)]
            events = min(events, CALIBRATION_EVENTS)
            print(result := blend(paths, data, out=folder / "ensemble", caps=caps, events=events))
            return result.ensemble
        reason = "There is no time to calibrate these models"
    print(f"{reason}, so this is the plain mean of their UNIT vectors. Each name counts equally.")
    return plain


def _find(name: PathLike) -> Path:
    """A path, or the name of an attached file or data set; the latter also as OWNER/SLUG."""
    if as_path(name).exists():
        return as_path(name)
    matches = attached(Path(name).name)
    matches = [path for path in matches if not set(path.parents) & set(matches)]
    matches = [path for path in matches if path.match(str(name))] or matches
    if len(matches) != 1:
        raise KitError(
            f"{len(matches)} attached files or folders are named {name}; give its full path."
        )
    return matches[0]


def _mean_of(teams: list[Ensemble]) -> Ensemble:
    """Each has an equal share, which it divides among its members as it would by itself."""
    teams = sorted(teams, key=lambda team: team.stack is None)  # a stack reads the first members
    members = [replace(m, lengths=UNIT_LENGTH) for team in teams for m in team.members]
    shares = [weight for team in teams for weight in team.weights[-1]]
    return Ensemble(members, prefix_weights(shares), stack=teams[0].stack)


def _has_unseen_batches(data: DataFolder, ensemble: Ensemble) -> bool:
    seen = [selection for learnt in ensemble.learners.values() for selection in learnt if selection]
    _, *held_out = split(data, seen)
    return all(part.shares_events(data, other) is False for part in held_out for other in seen)
