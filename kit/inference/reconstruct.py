"""From a table of pulses to a table of directions, and how sure each is."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from kit.data.events import Events, checked
from kit.data.locate import Layout
from kit.data.pulses import from_file, from_frame
from kit.data.tables import is_parquet
from kit.directions import to_angles
from kit.ensemble.ensemble import Ensemble, Weights, load_ensemble, shipped_weights
from kit.errors import KitError, announce
from kit.files import PathLike, as_path, output_file, writing
from kit.inference.evaluate import uncertainty
from kit.inference.predict import Predictor

COLUMNS = ["azimuth", "zenith", "radius_68", "radius_90", "background"]
NO_SKY = (
    "These weights say nothing of their errors. `kit blend` calibrates that on labelled events, "
    'and the head "sky-mixture" learns it.'
)

Pulses: TypeAlias = pd.DataFrame | Events | PathLike | list[PathLike]


def reconstruct(
    pulses: Pulses,
    weights: Weights = None,
    geometry: Layout = None,
    *,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
    seed: int = 0,
) -> pd.DataFrame:
    """By event_id: azimuth, zenith, radius_68 and radius_90 in radians, and background.

    `pulses` is a DataFrame, CSV or parquet files, or `Events`; see `Events.from_frame`. The radii
    hold the true direction with those chances if the light is the neutrino's, and `background` is
    the chance that it is not. `out` gets the table, and `plot` a picture of the first event.
    """
    ensemble = load_once(weights)
    files = pulses if isinstance(pulses, list) else [pulses]
    given = [path for path in (*files, geometry, weights) if isinstance(path, str | Path)]
    inputs = [*given, *ensemble.files]
    table_file, plot_file = (output_file(path, *inputs) if path else None for path in (out, plot))
    if plot_file and plot_file.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise KitError(f"{plot_file} must end in .png, .pdf, .svg or .jpg.")
    if plot_file and plot_file == table_file:
        raise KitError("The table and the plot need different names.")
    options: dict[str, Any] = {"precision": precision, "device": device}
    predictor = Predictor(ensemble, seed, ensemble.alone, sky=True, **options)
    if plot_file and not ensemble.has_sky:
        raise KitError(NO_SKY)

    tables, notes, firsts = [], [], list[Events]()
    for part in read_pulses(pulses, geometry):
        events, note = checked(part, however_few=True)
        answer = predictor.answer(events)
        columns = dict(zip(COLUMNS, to_angles(answer.vectors), strict=False))
        columns |= uncertainty(answer.sky, answer.vectors) if answer.sky else {}
        index = pd.Index(events.event_id, name="event_id")
        tables.append(pd.DataFrame(columns, index, COLUMNS, float))
        notes += [note, None if answer.sky else NO_SKY]
        if plot_file:
            firsts = [pick_event([*firsts, events])]
    if not tables:
        raise KitError(f"There are no pulses in {', '.join(map(str, files))}.")
    table = pd.concat(tables).sort_index() if len(tables) > 1 else tables[0]
    if len(files) > 1 and len(repeated := table.index[table.index.duplicated()]):
        raise KitError(f"Event {repeated[0]} is in several of the files; give each its own ids.")
    for note in filter(None, dict.fromkeys([*notes, *predictor.problems, *predictor.stand_ins])):
        announce(note)
    if table_file:
        _save_table(table_file, table)
    if plot_file:
        _save_plot(plot_file, firsts[0], ensemble, seed=seed, **options)
    return table


def read_pulses(pulses: Pulses, geometry: Layout) -> Iterator[Events]:
    """The events, in parts that fit into memory."""
    if isinstance(pulses, Events):
        if geometry is not None:
            raise KitError("Events carry their own geometry; leave out the other.")
        yield pulses
    elif isinstance(pulses, pd.DataFrame):
        yield from_frame(pulses, geometry)
    else:
        for path in pulses if isinstance(pulses, list) else [pulses]:
            yield from from_file(as_path(path), geometry)


def pick_event(parts: Iterable[Events], event_id: int | None = None) -> Events:
    """The one with that id, or else with the lowest."""
    found = None
    for part in filter(len, parts):
        one = part[part.event_id.argmin() if event_id is None else part.event_id == event_id]
        if len(one) and (found is None or one.event_id[0] < found.event_id[0]):
            found = one[0]
    if found is None:
        raise KitError(f"There is no event {'to draw' if event_id is None else event_id}.")
    return found


def load_once(weights: Weights) -> Ensemble:
    """As `load_ensemble`. Weights on disk stay loaded until one of their files changes."""
    if weights == "linefit" or not isinstance(weights, str | Path | None):
        return load_ensemble(weights)
    path = as_path(shipped_weights() if weights is None else weights)
    folder = path.parent if path.suffix.lower() == ".json" else path
    files = sorted(folder.iterdir()) if folder.is_dir() else [path]
    states = [file.stat() for file in files if file.is_file()]
    return _loaded(path, tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in states))


@lru_cache(maxsize=1)
def _loaded(path: Path, state: tuple) -> Ensemble:
    return load_ensemble(path)


def _save_table(path: Path, table: pd.DataFrame) -> None:
    packing: Any = {".gz": "gzip", ".bz2": "bz2"}.get(path.suffix.lower())
    if path.suffix.lower() == ".zip":
        packing = {"method": "zip", "archive_name": path.stem}
    with writing(path, keep_old=True) as temporary:
        if is_parquet(path):
            table.reset_index().to_parquet(temporary, index=False)
        else:
            table.to_csv(temporary, float_format="%.7g", compression=packing)


def _save_plot(path: Path, event: Events, ensemble: Ensemble, **options: Any) -> None:
    import matplotlib.pyplot as plt

    from kit.plots import sky_map

    sky_map(event, ensemble, **options)
    with writing(path, keep_old=True) as temporary:
        plt.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
    plt.close()
