"""How much of a source's light reaches each sensor through the ice, and when.

The ice has layers of dust, which tilt, and a flow along which light travels farther. The light
comes from tables that scripts/trace_photons.py fills.

A cell is (kind, radius, angle, turn). The radius is in scattering lengths. Angle and turn are
cosines, in even steps from -1 to 1:

    kind      angle                          turn
    cascade   sensor's bearing to its axis   sensor's bearing to the vertical
    track     its axis to the vertical       around the axis, from its upper side to the sensor
"""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import exponential, normal, poisson, random

from kit.data.events import SPEED
from kit.data.fits import GROUP_INDEX
from kit.data.ice import ICE, SURFACE
from kit.environment import jitable
from kit.simulation.particles import DX, DY, DZ, GLOW, LENGTH, TIME, Vector, X, Y, Z

FILE = Path(__file__).with_name("light_tables.npz")
RADII = np.geomspace(0.05, 16, 28)
ANGLES, TURNS = 17, 5
LOGITS = np.linspace(-8, 6, 22)
CHANCES = 1 / (1 + np.exp(-LOGITS))  # at which the delays' quantiles are stored

COS_CONE = 1 / 1.32  # the Cherenkov angle, from the phase index
SIN_CONE = np.sqrt(1 - COS_CONE**2)

LIGHT_SPEED = SPEED / GROUP_INDEX
YIELD = 49.0  # photons per metre of track, times a sensor's effective area in square metres
FAINTEST = 0.004  # expected photons below which a sensor is not worth a look
FARTHEST = 550.0  # metres
NEAREST, RADIUS_STEP = RADII[0], np.log(RADII[1] / RADII[0])
EARLIEST, LOGIT_STEP = LOGITS[0], LOGITS[1] - LOGITS[0]

TOP = 1500  # the table has a row per metre from -TOP to TOP
FLOW = np.cos(np.radians(130)), np.sin(np.radians(130))


@jitable
def fading(r: Any, track: bool) -> Any:
    """Roughly how light falls with distance. The tables hold the smooth factor that remains."""
    squared = (r + 0.3) / r**2 if track else (r + 0.3) ** 2 / r**4
    return np.exp(-0.86 * r) * np.sqrt(squared) / 8


@cache
def light_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each cell: the light relative to `fading`, and quantiles of extra path per radius."""
    with np.load(FILE) as file:
        light, delays = (file[name].astype(np.float32) for name in ("light", "delays"))
    return light.ravel(), delays.reshape(light.size, -1)


class Ice(NamedTuple):
    scatterings: np.ndarray  # summed from the bottom up to each height
    tilt: tuple[float, float]  # the layers' slope along x and y
    anisotropy: float  # the share by which lengths are longer along the flow, and shorter across
    lateness: float  # a factor on all scattering delays


def random_ice(rng: np.random.Generator, doubt: float) -> Ice:
    """The measured layers with random errors, so that a model cannot learn one exact ice."""
    depth, scattering, _ = np.array(ICE[::-1]).T
    layers = SURFACE - depth + rng.normal(0, 4 * doubt)
    rate = np.interp(np.arange(-TOP, TOP + 1), layers, rng.lognormal(0, 0.1, len(ICE)) / scattering)
    rate *= rng.lognormal(0, 0.05 * doubt)
    tilt = rng.normal(0, 0.02 * doubt), rng.normal(0, 0.02 * doubt)
    return Ice(np.cumsum(rate), tilt, rng.uniform(0.02, 0.1), rng.lognormal(0, 0.07 * doubt))


@jitable
def scattering_length(ice: Ice, start: Vector, end: Vector) -> float:
    """The mean over a path, which wanders up and down: the more so, the longer it is."""
    slope_x, slope_y = ice.tilt
    z, other_z = (
        start[2] + slope_x * start[0] + slope_y * start[1],
        end[2] + slope_x * end[0] + slope_y * end[1],
    )
    wander = 6 + 0.07 * (abs(end[0] - start[0]) + abs(end[1] - start[1]))
    low = min(max(int(min(z, other_z) - wander + TOP), 0), 2 * TOP - 1)
    high = max(min(int(max(z, other_z) + wander + TOP), 2 * TOP), low + 1)
    x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
    along = x * FLOW[0] + y * FLOW[1]
    lean = (2 * along * along - x * x - y * y) / (x * x + y * y + z * z + 1)
    rate = ice.scatterings[high] - ice.scatterings[low]
    return (high - low) / rate * (1 + ice.anisotropy * lean)


class Detector(NamedTuple):
    xyz: np.ndarray
    string_starts: np.ndarray
    efficiency: np.ndarray
    ice: Ice
    light: np.ndarray  # the two light tables, with a row per cell
    delays: np.ndarray


@jitable
def _fraction(x: float) -> float:
    return x - np.floor(x)


@jitable
def _cell(track: bool, radius: float, angle: float, turn: float, luck: float) -> int:
    """Rounding at random interpolates between cells on average, for the price of one look-up."""
    shell = min(int(np.log(radius / NEAREST) / RADIUS_STEP + luck), len(RADII) - 1)
    row = min(int((angle + 1) / 2 * (ANGLES - 1) + _fraction(luck * 64)), ANGLES - 1)
    place = min(int((turn + 1) / 2 * (TURNS - 1) + _fraction(luck * 4096)), TURNS - 1)
    return ((track * len(RADII) + shell) * ANGLES + row) * TURNS + place


@jitable
def _arrival(
    source: tuple[float, ...], place: Vector, ice: Ice, light: np.ndarray, luck: float
) -> tuple[float, float, int, float]:
    """At one sensor: expected photons, the unscattered time, and the delays' cell and scale."""
    dx, dy, dz, length = source[DX], source[DY], source[DZ], source[LENGTH]
    x, y, z = place[0] - source[X], place[1] - source[Y], place[2] - source[Z]
    ahead = x * dx + y * dy + z * dz
    aside = np.sqrt(max(x * x + y * y + z * z - ahead * ahead, 0.25))
    on_cone = ahead - aside * COS_CONE / SIN_CONE
    emitted = min(max(on_cone, 0.0), length)
    path = np.sqrt(aside * aside + (ahead - emitted) ** 2)
    origin = source[X] + emitted * dx, source[Y] + emitted * dy, source[Z] + emitted * dz
    scattering = scattering_length(ice, origin, place)
    time = source[TIME] + emitted / SPEED + path / LIGHT_SPEED
    turn = (z - ahead * dz) / aside / np.sqrt(1.0001 - dz * dz)

    # Seen from beyond either end, a track's light is timed like a point's.
    beside = length > 0 and emitted == on_cone
    distance = aside if beside else path
    radius = max(distance / scattering, NEAREST)
    if beside:
        cell = _cell(True, radius, dz, turn, luck)
    else:
        cell = _cell(False, radius, (ahead - emitted) / path, (place[2] - origin[2]) / path, luck)
    if length == 0:
        photons = light[cell] * fading(radius, False) / scattering**2
    else:
        # The share of an endless track's light that comes from this stretch of it.
        middle = ahead - min(
            aside * COS_CONE / SIN_CONE, 0.5 * aside + 0.3 * scattering, scattering
        )
        spread = aside * np.sqrt((aside + 3 * scattering) / (aside + scattering)) * 0.45
        before, after = middle / spread, (length - middle) / spread
        share = (before / np.sqrt(1 + before**2) + after / np.sqrt(1 + after**2)) / 2
        past_end = max(0.0, -middle, middle - length)
        radius = max(np.sqrt(aside * aside + past_end * past_end) / scattering, NEAREST)
        lit = light[cell if beside else _cell(True, radius, dz, turn, luck)]
        photons = share * lit * fading(radius, True) / scattering
    return photons * YIELD * source[GLOW], time, cell, distance / LIGHT_SPEED * ice.lateness


@jitable
def _delay(delays: np.ndarray, cell: int, chance: float) -> float:
    """The delay that this share of the cell's photons beats."""
    at = (np.log((chance + 1e-12) / (1 - chance)) - EARLIEST) / LOGIT_STEP
    at = min(max(at, 0.0), len(LOGITS) - 1.001)
    below = delays[cell, int(at)]
    return below + (delays[cell, int(at) + 1] - below) * _fraction(at)


@jitable
def _add_photons(
    hits: np.ndarray,
    n: int,
    sensor: int,
    count: int,
    time: float,
    delays: np.ndarray,
    cell: int,
    scale: float,
) -> int:
    """Append rows of (time, sensor, charge). A bright sensor cannot tell its photons apart."""
    pulses = count if count < 8 else int(38 * np.log1p(count / 30))
    start, total = n, 0.0
    for pulse in range(min(pulses, len(hits) - n)):
        chance, charge = random(), max(normal(1.0, 0.33), 0.15)
        if pulses < count:
            if pulse == 0:  # the earliest of all the photons, not just of those drawn
                chance = min(chance, exponential(1 / count))
            charge *= 1 + (count / pulses - 1) * 3 * (1 - chance) ** 3
        delay, luck, total = _delay(delays, cell, chance) * scale, random(), total + charge
        if luck < 0.035 and (pulse or count == 1):  # a late pulse
            delay += 25 + exponential(25.0)
        elif luck < 0.1 and pulse:  # an afterpulse, from ions in the tube
            delay += (600, 2000, 7500)[int(random() * 2.9)] * normal(1.0, 0.15)
        hits[n, 0], hits[n, 1], hits[n, 2] = time + delay + normal(0.0, 3.0), sensor, charge
        n += 1
    for row in range(start, n if pulses < count else start):
        hits[row, 2] *= count / total / (1 + count / 15_000)  # the tube saturates
    return n


@jitable
def add_light(hits: np.ndarray, n: int, source: np.ndarray, detector: Detector) -> int:
    """Append the hits that one source causes, looking only at sensors within its reach."""
    xyz, string_starts, efficiency, ice, light, delays = detector
    x, y, z = source[X], source[Y], source[Z]
    dx, dy, dz, length = source[DX], source[DY], source[DZ], source[LENGTH]
    numbers = (x, y, z, source[TIME], dx, dy, dz, length, source[GLOW])
    brightness = YIELD * source[GLOW] * (min(length, 150.0) / 150 / 200 if length else 1 / 25_000)
    reach = min(max(42 * np.log(1 + brightness / FAINTEST), 50.0), FARTHEST)
    far, state = (0.6 * reach) ** 2 if reach < FARTHEST else np.inf, int(random() * 2**32)
    for string in range(len(string_starts) - 1):
        first = string_starts[string]
        east, north = xyz[first, 0] - x, xyz[first, 1] - y
        closest = min(max((east * dx + north * dy) / (dx * dx + dy * dy + 1e-9), 0.0), length)
        if (east - closest * dx) ** 2 + (north - closest * dy) ** 2 > reach**2:
            continue
        for sensor in range(first, string_starts[string + 1]):
            up = xyz[sensor, 2] - z
            ahead = east * dx + north * dy + up * dz
            closest = min(max(ahead, 0.0), length)
            squared = east**2 + north**2 + up**2 - closest * (2 * ahead - closest)
            # Most sensors in reach are far and nearly dark: one in three stands for the rest.
            stands_for = 3 if squared > far else 1
            state = (state * 1_664_525 + 1_013_904_223) % 2**32  # far cheaper than random()
            luck = state / 2**32
            if squared > reach**2 or luck * stands_for > 1:
                continue
            place = (xyz[sensor, 0], xyz[sensor, 1], xyz[sensor, 2])
            expected, time, cell, scale = _arrival(numbers, place, ice, light, _fraction(luck * 3))
            expected *= efficiency[sensor] * stands_for
            if expected < 0.02:  # nearly always none, and hardly ever two
                count = int(random() < expected)
            else:
                count = poisson(min(expected, 1e6))
            if count:
                n = _add_photons(hits, n, sensor, count, time, delays, cell, scale)
    return n
