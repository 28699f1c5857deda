"""The layout of the light tables, which scripts/trace_photons.py fills.

A cell is (kind, radius, angle, turn). The radius is in scattering lengths. Angle and turn are
cosines, in even steps from -1 to 1:

    kind      angle                          turn
    cascade   sensor's bearing to its axis   sensor's bearing to the vertical
    track     its axis to the vertical       around the axis, from its upper side to the sensor
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

FILE = Path(__file__).with_name("light_tables.npz")
RADII = np.geomspace(0.05, 16, 28)
ANGLES, TURNS = 17, 5
LOGITS = np.linspace(-8, 6, 22)
CHANCES = 1 / (1 + np.exp(-LOGITS))  # at which the delays' quantiles are stored

COS_CONE = 1 / 1.32  # the Cherenkov angle, from the phase index
SIN_CONE = np.sqrt(1 - COS_CONE**2)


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
