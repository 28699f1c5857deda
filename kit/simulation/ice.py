"""The ice: layers of dust, which tilt, and a flow along which light travels farther."""

from typing import NamedTuple

import numpy as np

from kit.data.first_guess import inline
from kit.simulation.particles import Vector

# IceCube's measurements (arXiv 1301.5361) in metres, averaged over 50 m from z = -500 upwards.
SCATTERING = [74, 47, 35, 77, 55, 32, 42, 25, 6, 12, 26, 39, 26, 37, 23, 29, 31, 19, 15, 33, 17]
TOP = 1500  # the table has a row per metre from -TOP to TOP
FLOW = np.cos(np.radians(130)), np.sin(np.radians(130))


class Ice(NamedTuple):
    scatterings: np.ndarray  # summed from the bottom up to each height
    tilt: tuple[float, float]  # the layers' slope along x and y
    anisotropy: float  # the share by which lengths are longer along the flow, and shorter across
    lateness: float  # a factor on all scattering delays


def random_ice(rng: np.random.Generator, doubt: float) -> Ice:
    """The measured layers with random errors, so that a model cannot learn one exact ice."""
    heights, layers = np.arange(-TOP, TOP + 1), np.arange(-TOP, TOP + 1, 15)
    measured = np.linspace(-500, 500, len(SCATTERING)) + rng.normal(0, 8)
    rate = np.interp(heights, measured, rng.lognormal(0, 0.1, len(measured)) / SCATTERING)
    rate *= np.interp(heights, layers, rng.lognormal(0, 0.25, len(layers)))  # finer than measured
    rate *= rng.lognormal(-0.03, 0.05 * doubt)
    tilt = rng.normal(0, 0.02), rng.normal(0, 0.02)
    return Ice(np.cumsum(rate), tilt, rng.uniform(0.02, 0.1), rng.lognormal(0, 0.07 * doubt))


@inline
def scattering_length(ice: Ice, start: Vector, end: Vector) -> float:
    """The mean over a path, which wanders 8 m up and down."""
    slope_x, slope_y = ice.tilt
    z, other_z = (
        start[2] + slope_x * start[0] + slope_y * start[1],
        end[2] + slope_x * end[0] + slope_y * end[1],
    )
    low = min(max(int(min(z, other_z)) - 8 + TOP, 0), 2 * TOP - 1)
    high = max(min(int(max(z, other_z)) + 8 + TOP, 2 * TOP), low + 1)
    x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
    along = x * FLOW[0] + y * FLOW[1]
    lean = (2 * along * along - x * x - y * y) / (x * x + y * y + z * z + 1)
    rate = ice.scatterings[high] - ice.scatterings[low]
    return (high - low) / rate * (1 + ice.anisotropy * lean)
