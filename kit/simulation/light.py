"""How much of a source's light reaches each sensor through layered ice, and when."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.random import exponential, gamma, normal, poisson, random

from kit.simulation.particles import DX, DY, DZ, GLOW, LENGTH, SPEED, TIME, Vector, X, Y, Z

# IceCube's measurements (arXiv 1301.5361) in metres, averaged over 50 m from z = -500 upwards.
SCATTERING = [74, 47, 35, 77, 55, 32, 42, 25, 6, 12, 26, 39, 26, 37, 23, 29, 31, 19, 15, 33, 17]
ABSORPTION = [232, 162, 122, 237, 170, 104, 138, 90, 24, 40, 97]
ABSORPTION += [133, 89, 124, 80, 106, 110, 65, 53, 113, 60]
TOP = 1500  # the ice table has a row per metre from -TOP to TOP

COS_CONE = 1 / 1.32  # the Cherenkov angle, from the phase index
SIN_CONE = np.sqrt(1 - COS_CONE**2)
LIGHT_SPEED = SPEED / 1.356  # from the group index
YIELD = 54.0  # photons per metre of track, times a sensor's effective area in square metres
FAINTEST = 0.004  # expected photons below which a sensor is not worth a look


class Detector(NamedTuple):
    xyz: np.ndarray
    string_starts: np.ndarray
    efficiency: np.ndarray
    ice: np.ndarray  # scatterings and absorptions, summed from the bottom up to each height


def vary_ice(rng: np.random.Generator) -> np.ndarray:
    """The measured layers with random errors, so that a model cannot learn one exact ice."""
    heights = np.linspace(-500, 500, len(SCATTERING)) + rng.normal(0, 8)
    dust = rng.lognormal(0, 0.1, len(heights))
    rates = [
        np.interp(np.arange(-TOP, TOP + 1), heights, dust * rng.lognormal(0, 0.08) / lengths)
        for lengths in (SCATTERING, ABSORPTION)
    ]
    return np.cumsum(np.stack(rates, axis=1), axis=0)


@numba.njit(cache=True, fastmath=True, error_model="numpy", inline="always")
def _ice_between(ice: np.ndarray, z: float, other_z: float) -> tuple[float, float]:
    """The mean scattering and absorption length on a path, which wanders 8 m up and down."""
    low = min(max(int(min(z, other_z)) - 8 + TOP, 0), 2 * TOP - 1)
    high = max(min(int(max(z, other_z)) + 8 + TOP, 2 * TOP), low + 1)
    return (high - low) / (ice[high, 0] - ice[low, 0]), (high - low) / (ice[high, 1] - ice[low, 1])


@numba.njit(cache=True, fastmath=True, error_model="numpy", inline="always")
def _arrival(source: np.ndarray, xyz: Vector, ice: np.ndarray) -> tuple[float, ...]:
    """At one sensor: expected photons, the unscattered time, and the delay's shape and scale."""
    x, y, z = xyz[0] - source[X], xyz[1] - source[Y], xyz[2] - source[Z]
    ahead = x * source[DX] + y * source[DY] + z * source[DZ]
    aside = np.sqrt(max(x * x + y * y + z * z - ahead * ahead, 0.25))
    on_cone = ahead - aside * COS_CONE / SIN_CONE
    emitted = min(max(on_cone, 0.0), source[LENGTH])
    path = np.sqrt(aside * aside + (ahead - emitted) ** 2)
    emitted_z = source[Z] + emitted * source[DZ]
    scattering, absorption = _ice_between(ice, emitted_z, xyz[2])
    fading = np.sqrt(scattering * absorption / 3)
    near = scattering / 2.3  # closer than this, light still flies straight
    memory = 1 / (1 + path / (0.8 * scattering)) ** 2  # of the direction that it set out in
    forward = (ahead - emitted) / path

    if source[LENGTH] > 0:
        # Scattering is mostly forwards, so the light seems to come from a little farther on.
        middle = ahead - 0.5 * min(aside, scattering)
        spread = np.sqrt(aside * (aside + 2 * fading)) * 0.6
        before, after = middle / spread, (source[LENGTH] - middle) / spread
        share = (before / np.sqrt(1 + before**2) + after / np.sqrt(1 + after**2)) / 2
        past_end = max(0.0, -middle, middle - source[LENGTH])
        r = np.sqrt(aside * aside + past_end * past_end)
        blur = 2 * (near / SIN_CONE) ** 2 / (np.pi * fading)
        width = np.sqrt(r * blur * r / (r + blur))  # r close by, sqrt(r * blur) far away
        photons = share * np.exp(-r / fading) / (2 * np.pi * SIN_CONE * width)
    else:
        off_cone = forward - COS_CONE
        cone = 0.1 + 1.6 / (0.19 + 9 * abs(off_cone) + 8 * off_cone**2)  # averages about 1
        lean = 0.7 * scattering * (1 / fading + 1 / (path + scattering))
        diffuse = np.exp(lean * forward - path / fading) / (1 + lean**2 / 5.5)
        photons = memory * cone * np.exp(-path / fading) + (1 - memory) * diffuse
        photons *= np.sqrt(1 / near**2 + 1 / path**2) / (4 * np.pi * path)

    # A sensor looks down. Light that must turn to enter it, or to leave the cone, is also late.
    from_below = (xyz[2] - emitted_z) / path
    photons *= YIELD * source[GLOW] * (1 + from_below * (0.25 + 0.7 * np.sqrt(memory)))
    turning = max(COS_CONE - forward, 0.0)
    shape = path / (1.45 * scattering) * (0.55 + 0.2 * turning) + 0.03
    shape += (0.45 * turning + 0.12 * (1 - from_below) ** 2) * path / (path + 15)
    time = source[TIME] + emitted / SPEED + path / LIGHT_SPEED
    return photons, time, shape, 1 / (1 / 450 + LIGHT_SPEED / absorption)


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _add_photons(
    hits: np.ndarray, n: int, sensor: int, count: int, time: float, shape: float, scale: float
) -> int:
    """Append rows of (time, sensor, charge). A bright sensor cannot tell its photons apart."""
    pulses = count if count < 8 else int(38 * np.log1p(count / 30))
    start, total = n, 0.0
    for pulse in range(min(pulses, len(hits) - n)):
        delay, charge = gamma(shape, scale), max(normal(1.0, 0.33), 0.15)
        if pulses < count:
            if pulse == 0:  # the earliest of all the photons, not just of those drawn
                delay = min(delay, scale * (exponential(1 + shape**2) / count) ** (1 / shape))
            charge *= 1 + (count / pulses - 1) * 3 * np.exp(-delay / (0.5 * shape * scale))
        total += charge
        luck = random()
        if luck < 0.03 and pulse:  # a late pulse
            delay += 30 + exponential(40)
        elif luck < 0.07 and pulse:  # an afterpulse, from ions in the tube
            delay += (600, 2000, 7500)[int(random() * 2.9)] * normal(1, 0.15)
        hits[n, 0], hits[n, 1], hits[n, 2] = time + delay + normal(0, 3), sensor, charge
        n += 1
    for row in range(start, n if pulses < count else start):
        hits[row, 2] *= count / total / (1 + count / 15_000)  # the tube saturates
    return n


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def add_light(hits: np.ndarray, n: int, source: np.ndarray, detector: Detector) -> int:
    """Append the hits that one source causes, looking only at sensors within its reach."""
    xyz, string_starts, efficiency, ice = detector
    x, y, z = source[X], source[Y], source[Z]
    dx, dy, dz, length = source[DX], source[DY], source[DZ], source[LENGTH]
    brightness = YIELD * source[GLOW] * (min(length, 150) / 150 / 200 if length else 1 / 25_000)
    reach = min(max(42 * np.log(1 + brightness / FAINTEST), 50), 550)
    for string in range(len(string_starts) - 1):
        first = string_starts[string]
        east, north = xyz[first, 0] - x, xyz[first, 1] - y
        closest = min(max((east * dx + north * dy) / (dx * dx + dy * dy + 1e-9), 0), length)
        if (east - closest * dx) ** 2 + (north - closest * dy) ** 2 > reach**2:
            continue
        for sensor in range(first, string_starts[string + 1]):
            up = xyz[sensor, 2] - z
            ahead = east * dx + north * dy + up * dz
            closest = min(max(ahead, 0), length)
            squared = east**2 + north**2 + up**2 - closest * (2 * ahead - closest)
            # Most sensors in reach are far and nearly dark: one in three stands for the rest.
            stands_for = 3 if squared > (0.6 * reach) ** 2 else 1
            if squared > reach**2 or (stands_for > 1 and random() * stands_for > 1):
                continue
            place = (xyz[sensor, 0], xyz[sensor, 1], xyz[sensor, 2])
            expected, time, shape, scale = _arrival(source, place, ice)
            expected *= efficiency[sensor] * stands_for
            if expected < 0.02:  # nearly always none, and hardly ever two
                count = int(random() < expected)
            else:
                count = poisson(min(expected, 1e6))
            if count:
                n = _add_photons(hits, n, sensor, count, time, shape, scale)
    return n
