"""Trace photons through even ice, and tabulate their arrival: python scripts/trace_photons.py

The simulator reads the result, kit/simulation/light_tables.npz. Lengths are in effective scattering
lengths. Absorption is nearly the same multiple of that at every depth, so one table serves all.
"""

import numba
import numpy as np
from numpy.random import exponential, randint, random, uniform

from kit.data.fits import GROUP_INDEX
from kit.simulation import light as tables
from kit.simulation.light import ANGLES, COS_CONE, RADII, SIN_CONE, TURNS

PHOTONS = 600_000  # per table; each splits into many on its way out
ABSORPTION = 3.4
MEAN_COSINE = 0.9  # of one scattering
SPLIT_EVERY = 0.9  # a photon becomes two of half the weight each time it gets this much farther
DELAYS = np.geomspace(1e-4, 100, 121)  # the histogram's upper edges, as extra path


@numba.njit(fastmath=True, inline="always")
def turn(x: float, y: float, z: float, cosine: float) -> tuple[float, float, float]:
    """A unit vector at this angle to (x, y, z), in a random direction around it."""
    sine, around = np.sqrt(max(1 - cosine**2, 0)), uniform(0, 2 * np.pi)
    a, b, flat = sine * np.cos(around), sine * np.sin(around), np.hypot(x, y)
    if flat < 1e-6:
        return a, b, cosine * z
    east, north = (a * x * z - b * y) / flat, (a * y * z + b * x) / flat
    return cosine * x + east, cosine * y + north, cosine * z - a * flat


@numba.njit(fastmath=True)
def acceptance(rising: float) -> float:
    """A sensor looks down, so it likes rising light. The mean over all directions is 1."""
    return 1 + 1.5 * rising - 0.5 * rising**3 + 0.88 * rising * (rising**2 - 1) ** 3


@numba.njit(fastmath=True)
def cascade_cosine() -> float:
    """A shower's particles fan out, which blurs the cone (Raedel and Wiebusch, arXiv 1210.5140)."""
    while True:
        cosine = uniform(-1, 1)
        if random() < np.exp(-6.03 * abs(cosine - COS_CONE) ** 0.3):
            return cosine


@numba.njit(fastmath=True)
def record(counts: np.ndarray, track: bool, r: float, photon: np.ndarray, weight: float) -> None:
    """Count a photon that crosses the sphere (or for a track, the cylinder) of radius r."""
    x, y, z, dx, dy, dz, path = photon[:7]
    outwards = (x * dx + y * dy + (0 if track else z * dz)) / r
    if track:
        delay = path - r / SIN_CONE - (z - r * COS_CONE / SIN_CONE) / GROUP_INDEX
        angle, area = randint(0, ANGLES), 2 * np.pi * r / ANGLES
    else:
        delay, angle = path - r, int((z / r + 1) / 2 * (ANGLES - 1) + 0.5)
        area = 4 * np.pi * r * r / (ANGLES - 1) / (2 if angle in (0, ANGLES - 1) else 1)
    late = min(np.searchsorted(DELAYS, delay), len(DELAYS) - 1)
    sideways = np.sqrt(max(1 - outwards**2 - (dz * dz if track else 0), 0))
    sideways *= np.sign(random() - 0.5) if track else np.cos(uniform(0, np.pi))
    for place in range(TURNS):
        b = 2 * place / (TURNS - 1) - 1
        rising = b * outwards + np.sqrt(1 - b * b) * sideways
        if track:
            a = 2 * angle / (ANGLES - 1) - 1
            rising = a * dz + np.sqrt(1 - a * a) * rising
        counts[angle, place, late] += weight * acceptance(rising) / area / max(abs(outwards), 0.02)


@numba.njit(fastmath=True)
def trace(track: bool, photons: int) -> np.ndarray:
    """Light per unit area and emitted photon, by radius, angle, turn and delay. The source lies
    at the origin and points along z."""
    np.random.seed(int(track))
    counts = np.zeros((len(RADII), ANGLES, TURNS, len(DELAYS)))
    waiting, crossing = np.empty((10_000, 8)), np.empty(8)  # position, heading, path, splits
    g, depth = MEAN_COSINE, 0.0 if track else 1.0
    for _ in range(photons):
        heading = turn(0.0, 0.0, 1.0, COS_CONE if track else cascade_cosine())
        waiting[0], n = (0.0, 0.0, 0.0, *heading, 0.0, 0.0), 1
        while n:
            n -= 1
            x, y, z, dx, dy, dz, path, splits = waiting[n]
            end = path + exponential(ABSORPTION)
            while path < end:
                step = min(exponential(1 - g), end - path + 1e-9)
                a = dx * dx + dy * dy + depth * dz * dz
                b, c = x * dx + y * dy + depth * z * dz, x * x + y * y + depth * z * z
                for r in RADII[np.searchsorted(RADII, np.sqrt(c) - step) :]:
                    if r > np.sqrt(c) + step:
                        break
                    root = b * b - a * (c - r * r)
                    for sign in (-1, 1):
                        s = (sign * np.sqrt(root) - b) / a if root > 0 else -1.0
                        if 0 <= s < step:
                            crossing[:7] = x + s * dx, y + s * dy, z + s * dz, dx, dy, dz, path + s
                            shell = counts[np.searchsorted(RADII, r)]
                            record(shell, track, r, crossing, 0.5**splits / photons)
                x, y, z, path = x + step * dx, y + step * dy, z + step * dz, path + step
                bend = (1 - g * g) / (1 + g * uniform(-1, 1))  # Henyey and Greenstein's formula
                dx, dy, dz = turn(dx, dy, dz, (1 + g * g - bend * bend) / (2 * g))
                reached = np.sqrt(x * x + y * y + depth * z * z)
                if 1 + (splits + 1) * SPLIT_EVERY < reached < RADII[-1] and n < len(waiting):
                    splits += 1
                    waiting[n], n = (x, y, z, dx, dy, dz, path, splits), n + 1
    return counts


def main() -> None:
    counts = np.stack([trace(track, PHOTONS) for track in (False, True)])
    light = counts.sum(-1)
    shares = counts.cumsum(-1) / light[..., None]
    delays = np.apply_along_axis(
        lambda share: np.exp(np.interp(tables.CHANCES, share, np.log(DELAYS))), -1, shares
    )
    radii = RADII[:, None, None]
    light /= np.stack([tables.fading(radii, track) for track in (False, True)])
    delays /= radii[..., None]
    np.savez_compressed(tables.FILE, light=light.astype("f2"), delays=delays.astype("f2"))


if __name__ == "__main__":
    main()
