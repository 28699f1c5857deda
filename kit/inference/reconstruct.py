"""From a table of pulses to a table of directions, and how sure each is."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from kit.data.events import Events, checked
from kit.data.pulses import Layout, from_file, from_frame
from kit.data.tables import is_parquet
from kit.directions import to_angles
from kit.ensemble.ensemble import Ensemble, Weights, load_ensemble, shipped_weights
from kit.environment import progress_bar
from kit.errors import KitError, announce
from kit.files import PathLike, as_path, output_file, writing
from kit.inference.evaluate import uncertainty
from kit.inference.predict import Predictor

COLUMNS = ["azimuth", "zenith", "radius_68", "radius_90", "background"]
NO_SKY = (
    "These weights say nothing of their errors. `kit blend` calibrates that on labelled events, "
    'and the head "sky-mixture" learns it.'
)

Pulses: TypeAlias = pd.DataFrame | Events | PathLike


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

    `pulses` is a DataFrame, a CSV or parquet file, or `Events`; see `Events.from_frame`. The radii
    hold the true direction with those chances if the light is the neutrino's, and `background` is
    the chance that it is not. `out` gets the table, and `plot` a picture of the first event.
    """
    ensemble = load_once(weights)
    given = [path for path in (pulses, geometry, weights) if isinstance(path, str | Path)]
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

    tables, notes, first = [], [], None
    for part in read_pulses(pulses, geometry):
        events, note = checked(part)
        answer = predictor.answer(events)
        columns = dict(zip(COLUMNS, to_angles(answer.vectors), strict=False))
        if answer.sky:
            columns |= uncertainty(answer.sky, answer.vectors)
        tables.append(
            pd.DataFrame(columns, pd.Index(events.event_id, name="event_id"), COLUMNS, float)
        )
        notes += [note, None if answer.sky else NO_SKY]
        if plot_file and len(events) and (first is None or events.event_id[0] < first.event_id[0]):
            first = events[0]
    if not tables:
        raise KitError(f"{pulses} has no pulses.")
    notes += predictor.problems
    if ensemble.members and (fallbacks := predictor.line_fit_rows + predictor.guessed_rows):
        notes.append(f"No member answered {fallbacks:,} events; the line fit or a guess stood in.")
    for note in filter(None, dict.fromkeys(notes)):
        announce(note)

    table = pd.concat(tables).sort_index() if len(tables) > 1 else tables[0]
    if table_file:
        with writing(table_file, keep_old=True) as temporary:
            if is_parquet(table_file):
                table.reset_index().to_parquet(temporary, index=False)
            else:
                table.to_csv(temporary, float_format="%.7g")
    if plot_file and first:
        _save_plot(plot_file, first, ensemble, seed=seed, **options)
    return table


def read_pulses(pulses: Pulses, geometry: Layout) -> Iterable[Events]:
    """The events, in parts that fit into memory."""
    if isinstance(pulses, Events):
        if geometry is not None:
            raise KitError("Events carry their own geometry; leave out the other.")
        return [pulses]
    if isinstance(pulses, pd.DataFrame):
        return [from_frame(pulses, geometry)]
    count, parts = from_file(as_path(pulses), geometry)
    return progress_bar(parts, total=count, unit="part", hidden=count == 1)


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


def _save_plot(path: Path, event: Events, ensemble: Ensemble, **options: Any) -> None:
    import matplotlib.pyplot as plt

    from kit.plots import sky_map

    sky_map(event, ensemble, **options)
    with writing(path, keep_old=True) as temporary:
        plt.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
    plt.close()
