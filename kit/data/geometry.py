"""Where the sensors are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kit.data.csv_files import read_csv
from kit.data.tables import refuse_duplicates
from kit.errors import KitError
from kit.files import PathLike, as_path

MAX_SENSORS = 32_767  # sensor ids are int16


@dataclass(frozen=True, eq=False)
class Geometry:
    """Sensor positions in metres, a row per sensor id. Ids run along each string in turn."""

    xyz: np.ndarray

    def __len__(self) -> int:
        return len(self.xyz)

    @cached_property
    def string(self) -> np.ndarray:
        """Each sensor's string: a new one starts wherever the next id is off to the side."""
        sideways = np.hypot(*np.diff(self.xyz[:, :2], axis=0).T)
        return np.concatenate([[0], np.cumsum(sideways > 5)])

    @cached_property
    def string_starts(self) -> np.ndarray:
        """String s holds the ids from `string_starts[s]` up to `string_starts[s + 1]`."""
        return np.searchsorted(self.string, np.arange(self.string[-1] + 2))

    @cached_property
    def deepcore(self) -> np.ndarray:
        """True for sensors on the closely spaced strings."""
        heights = np.split(self.xyz[:, 2], self.string_starts[1:-1])
        close = [len(z) > 1 and np.median(np.abs(np.diff(z))) < 12 for z in heights]
        return np.array(close)[self.string]


def read_geometry(path: PathLike) -> Geometry:
    path = as_path(path)
    table = read_csv(path, {"sensor_id": np.int64} | dict.fromkeys("xyz", np.float32))
    ids = table["sensor_id"]
    refuse_duplicates(path, "sensor_id", ids)
    if not 0 < len(ids) <= MAX_SENSORS:
        raise KitError(f"{path} lists {len(ids):,} sensors; the kit takes 1 to {MAX_SENSORS:,}.")
    missing = np.setdiff1d(np.arange(len(ids)), ids)
    if len(missing):
        raise KitError(f"{path}: sensor ids must count up from 0, but {missing[0]} is missing.")
    return Geometry(np.stack([table[axis] for axis in "xyz"], axis=1)[np.argsort(ids)])


def built_in_geometry() -> Geometry:
    """IceCube from its design figures: 78 strings on a hexagonal lattice, and 8 in DeepCore."""
    row_sizes = [6, 7, 8, 9, 10, 10, 9, 8, 7, 4]
    lattice = [(i - min(j, 4), j) for j, size in enumerate(row_sizes) for i in range(size)]
    main = np.array([-255.2, -520.8]) + np.array(lattice) @ [[123.3, 19.8], [44.4, 116.8]]
    core = [(31, -73), (72, -67), (42, 35), (107, 27), (113, -60), (57, -106), (-10, -80), (-11, 7)]
    main_heights = np.linspace(501, -503, 60)
    core_heights = np.concatenate([188 - 10 * np.arange(10), -160 - 7 * np.arange(50)])
    sensors = [(x, y, z) for x, y in main for z in main_heights]
    sensors += [(x, y, z) for x, y in core for z in core_heights]
    return Geometry(np.round(sensors, 2).astype(np.float32))
