"""What crosses the detector, as a list of light sources.

A source is a row of numbers: a straight track that glows evenly, or, with length 0, a cascade.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import exponential, normal, poisson, random, uniform

from kit.data.events import SPEED
from kit.environment import jitable

X, Y, Z, TIME, DX, DY, DZ, LENGTH, GLOW = range(9)  # GLOW is in metres of bare muon track (per m)
MAX_SOURCES = 96

MUON, ARRIVING_TRACK, STARTING_TRACK, CASCADE = range(4)
COINCIDENT_SHARE = 0.1
FROM_ABOVE = 0.22  # of arriving tracks, the excess that comes from the upper half of the sky

TRACK_PER_GEV = 5.0  # a cascade shines like this many metres of muon track
IONISATION, RADIATION = 0.24, 3.3e-4  # a muon loses IONISATION + RADIATION * energy, in GeV/m
REACH = 800.0  # light from farther out than this does not arrive

Vector = tuple[float, float, float]


class Mix(NamedTuple):
    """What kinds of event there are."""

    kinds: tuple[float, ...] = (0.50, 0.19, 0.19, 0.12)  # shares after the trigger
    in_core: float = 0.12  # of the neutrinos that interact inside, those of low energy in DeepCore
    cosmic: float = 0.007  # of the other neutrinos, those with a much harder spectrum


def random_mix(rng: np.random.Generator) -> Mix:
    """More of what a network learns from: neutrinos, and among them the dimmest and brightest."""
    kinds = tuple(map(float, rng.dirichlet([6, 4.5, 5, 4.5])))
    return Mix(kinds, rng.uniform(0.1, 0.5), rng.uniform(0.005, 0.035))


@jitable
def random_direction(lowest: float, highest: float) -> Vector:
    """Even over the part of the sphere between two heights."""
    z, azimuth = uniform(lowest, highest), uniform(0.0, 2 * np.pi)
    across = np.sqrt(1 - z * z)
    return across * np.cos(azimuth), across * np.sin(azimuth), z


@jitable
def _power_law(lowest: float, highest: float, index: float) -> float:
    """An energy whose chance of exceeding E falls as E^-index."""
    return lowest * uniform((lowest / highest) ** index, 1.0) ** (-1 / index)


@jitable
def _along(point: Vector, heading: Vector, distance: float) -> Vector:
    (x, y, z), (dx, dy, dz) = point, heading
    return x + distance * dx, y + distance * dy, z + distance * dz


@jitable
def _deflect(heading: Vector, angle: float) -> Vector:
    x, y, z = _along(
        heading, (normal(0.0, 1.0), normal(0.0, 1.0), normal(0.0, 1.0)), angle / np.sqrt(2)
    )
    length = np.sqrt(x * x + y * y + z * z)
    return x / length, y / length, z / length


@jitable
def _point(centre: Vector, radius: float, half_height: float) -> Vector:
    """Even over an upright cylinder."""
    r, azimuth = radius * np.sqrt(random()), uniform(0.0, 2 * np.pi)
    offset = (r * np.cos(azimuth), r * np.sin(azimuth), uniform(-half_height, half_height))
    return _along(centre, offset, 1.0)


@jitable
def _add(
    sources: np.ndarray, n: int, at: Vector, time: float, way: Vector, length: float, glow: float
) -> int:
    if n == len(sources):
        return n
    row = (*at, time, *way, length, glow)
    for column in range(len(row)):
        sources[n, column] = row[column]
    return n + 1


@jitable
def _add_muons(
    sources: np.ndarray, n: int, at: Vector, time: float, way: Vector, energy: float, count: float
) -> int:
    """A bundle of muons: an even glow, with its largest random losses as cascades."""
    length = min(np.log1p(energy * RADIATION / IONISATION) / RADIATION, 2 * REACH)
    radiated = count * RADIATION * energy * np.exp(-RADIATION * length / 2)  # GeV/m
    n = _add(sources, n, at, time, way, length, 1.25 * count + 0.3 * TRACK_PER_GEV * radiated)
    losses = min(length * radiated / 12, length / 110)
    for _ in range(poisson(losses)):
        distance = uniform(0.0, length)
        loss = 0.7 * radiated * length / losses * np.exp(normal(0.0, 1.3) - 1.3**2 / 2)
        place = _along(at, way, distance)
        n = _add(sources, n, place, time + distance / SPEED, way, 0.0, TRACK_PER_GEV * loss)
    return n


@jitable
def _entry(way: Vector) -> Vector:
    """Where a particle from outside comes within reach, on a path at random across the array."""
    (x, y, z), (dx, dy, dz) = random_direction(-1.0, 1.0), way
    x, y, z = _along((x, y, z), way, -(x * dx + y * dy + z * dz))
    miss = 0.82 * REACH * np.sqrt(random())
    closest = _along((0.0, 0.0, 0.0), (x, y, z), miss / np.sqrt(x * x + y * y + z * z))
    return _along(closest, way, -np.sqrt(REACH**2 - miss**2))


@jitable
def add_atmospheric_muon(sources: np.ndarray, n: int, time: float) -> int:
    """Muons from an air shower: always down-going, mostly steep, sometimes several at once."""
    steepness = max(random() ** (1 / 3.3), 0.1)
    way = random_direction(-steepness, -steepness)
    count = np.floor(_power_law(1.0, 300.0, 2.9))
    energy = exponential(130.0) * _power_law(1.0, 1e3, 2.6) + 10
    return _add_muons(sources, n, _entry(way), time, way, energy, count)


@jitable
def add_neutrino(
    sources: np.ndarray, n: int, kind: int, origin: Vector, core: Vector, mix: Mix
) -> int:
    """The products of a neutrino from the direction `origin`. `core` is DeepCore's centre."""
    way = (-origin[0], -origin[1], -origin[2])
    arriving = kind == ARRIVING_TRACK
    in_core = not arriving and random() < mix.in_core
    energy = _power_law(6.0, 500.0, 0.7) if in_core else _power_law(30.0, 1e7, 0.7)
    if not in_core and random() < mix.cosmic:
        energy = _power_law(3e3, 5e7, 0.22)
    if random() > np.exp(-max(way[2], 0.0) * (energy / 100) ** 0.2):
        return n  # lost in the Earth; this law is fitted to the real up-going shares
    inelasticity = 1.0 if kind == CASCADE else random() ** 1.5
    muon_energy = (1 - inelasticity) * energy
    # The products recoil from one another, the less so the higher their energy.
    muon_way = _deflect(way, min(1.0, 0.9 * np.sqrt(inelasticity / (muon_energy + 0.1))))
    if arriving:
        return _add_muons(sources, n, _entry(muon_way), 0.0, muon_way, muon_energy, 1.0)
    vertex = _point(core, 170.0, 220.0) if in_core else _point((0.0, 0.0, 0.0), 620.0, 580.0)
    shower = inelasticity * energy * uniform(0.6, 1.0)
    shower_way = _deflect(way, min(1.0, 0.7 / np.sqrt(shower + 0.1)))
    depth = 0.4 * np.log(2 + shower / 0.08)  # to the shower's brightest point
    parts = 2 if shower > 1e3 else 1  # a bright one is seen to be some metres long
    for part in range(parts):
        at = depth * (1 + 0.7 * (part - (parts - 1) / 2))
        place, glow = _along(vertex, shower_way, at), TRACK_PER_GEV * shower / parts
        n = _add(sources, n, place, at / SPEED, shower_way, 0.0, glow)
    if kind == CASCADE:
        return n
    return _add_muons(sources, n, vertex, 0.0, muon_way, muon_energy, 1.0)
