"""Which sensor is at a position, in the geometry that was named or else in IceCube."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from kit.data import tables
from kit.data.folder import GEOMETRY_FILE, DataFolder
from kit.data.geometry import ICECUBE, MAX_SENSORS, Geometry, built_in_geometry, read_geometry
from kit.environment import find_data
from kit.errors import KitError, announce
from kit.files import PathLike, as_path

CENTRE_DEPTH = 1_948.07  # of IceCube; some programs count z from the surface

Layout: TypeAlias = Geometry | DataFolder | pd.DataFrame | PathLike | None


def open_geometry(geometry: Layout) -> Geometry | None:
    """From a geometry, its table or file, or a data folder."""
    if geometry is None or isinstance(geometry, Geometry):
        return geometry
    if isinstance(geometry, DataFolder):
        return geometry.geometry
    if isinstance(geometry, pd.DataFrame):
        with TemporaryDirectory() as folder:
            geometry.to_csv(Path(folder, "geometry.csv"))
            return read_geometry(Path(folder, "geometry.csv"))
    path = as_path(geometry)
    path = path / GEOMETRY_FILE if path.is_dir() else path
    return _read_once(path, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=4)
def _read_once(path: Path, changed: int) -> Geometry:
    return read_geometry(path)


def default_geometry() -> Geometry:
    """What sensor ids mean if nothing else is said: the competition's numbering."""
    found = open_geometry(find_data())
    return found if found and found.detector == ICECUBE else _design_geometry()


@lru_cache(maxsize=1)
def _design_geometry() -> Geometry:
    announce(
        "No geometry was given: using IceCube's design figures, which are up to 31 m off for a few "
        "strings. For the sharpest answers, name the competition's sensor_geometry.csv."
    )
    return built_in_geometry()


def position_codes(columns: tables.Columns) -> np.ndarray:
    """One whole number for each position, to the centimetre."""
    codes = np.zeros(len(columns["x"]), np.int64)
    for axis in "xyz":
        if not np.abs(columns[axis]).max(initial=0) < 10_000:
            raise KitError(f"{axis} must be a number of metres, within 10 km of the origin.")
        codes = (codes << 21) + np.rint(100 * columns[axis]).astype(np.int64) + 2**20
    return codes


def decoded(codes: np.ndarray) -> np.ndarray:
    if len(codes) > MAX_SENSORS:
        raise KitError(f"The pulses have more than {MAX_SENSORS:,} positions, the most sensors.")
    return ((codes[:, None] >> np.array([42, 21, 0])) % 2**21 - 2**20) / 100


def locate(xyz: np.ndarray, geometry: Geometry | None) -> tuple[Geometry, np.ndarray]:
    """The id of each position. Without a geometry, it is IceCube's, or else just these sensors."""
    if geometry is None:
        from_surface = xyz + np.array([0, 0, CENTRE_DEPTH * (xyz[:, 2].max() < -1_000)])
        if found := _in_icecube(from_surface):
            return found
        order = Geometry(xyz).order
        return Geometry(xyz[order].astype(np.float32)), order.argsort()
    tree, surface = _tree(geometry), np.array([0, 0, CENTRE_DEPTH])
    for origin in (np.zeros(3), geometry.origin, surface, -surface):
        distances, ids = tree.query(xyz - origin)
        if distances.max() < 0.5:
            return geometry, ids
    distances = tree.query(xyz)[0]
    raise KitError(
        f"The geometry has no sensor at {xyz[distances.argmax()].tolist()}; the nearest is "
        f"{distances.max():,.1f} m away. Are both in metres, and of the same detector?"
    )


@lru_cache(maxsize=4)
def _tree(geometry: Geometry) -> KDTree:
    return KDTree(geometry.xyz)


def _in_icecube(xyz: np.ndarray) -> tuple[Geometry, np.ndarray] | None:
    """The design geometry with its strings moved to these positions, if they are close enough."""
    design = built_in_geometry()
    strings = design.xyz.reshape(len(design.outline), -1, 3).astype(float)
    gaps, string = KDTree(strings[:, 0, :2]).query(xyz[:, :2])
    gaps = gaps[np.unique(string, return_index=True)[1]]
    if gaps.max() > 35 or np.median(gaps) > (15 if len(gaps) > 2 else 5):  # few may match by chance
        return None
    lifts, ids = np.array(sorted(np.arange(-26, 26.1, 0.5), key=abs)), np.zeros(len(xyz), np.int64)
    for number in np.unique(string):
        own, sensors = xyz[string == number], strings[number]
        heights = own[:, 2] - lifts[:, None]  # (lifts, positions)
        places = np.searchsorted(-(sensors[1:, 2] + sensors[:-1, 2]) / 2, -heights)
        fits = np.abs(heights - sensors[places, 2]).max(axis=1) < 2.3
        if not fits.any() or np.abs(own[:, :2] - own[0, :2]).max() > 2:
            return None
        sensors += np.append(own[0, :2] - sensors[0, :2], lifts[fits.argmax()])
        ids[string == number] = number * len(sensors) + places[fits.argmax()]
    if len(np.unique(ids)) < len(ids):
        return None
    moved = strings.reshape(-1, 3)
    moved[ids] = xyz
    geometry = Geometry(moved.round(2).astype(np.float32))
    vars(geometry).update(string=design.string, deepcore=design.deepcore)  # slow to find anew
    return geometry, ids
