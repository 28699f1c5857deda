"""Fits that need no training: the line fit, and a track and a point fitted to arrival times.

The line fit answers where no network does. The other two go into a network's features: told each
pulse's delay against a first guess, it has only a correction to learn. In those two, times are in
metres: the distance that a muon covers in them.
"""

import numpy as np

from kit.data.events import SPEED, Events
from kit.data.geometry import ICECUBE, Rule, coincident, make_rule
from kit.directions import unit
from kit.environment import in_threads, jit
from kit.errors import KitError

EVENTS_PER_TASK = 5_000
CHARGE_WEIGHTED_SHARE = 0.58

GROUP_INDEX = 1.356  # light in ice is this much slower than a muon
CONE_DELAY = 0.917  # of Cherenkov light behind the muon, per metre from its track
MOST_SENSORS = 256  # in a fit
STEPS = 6
STIFFNESS = np.array([60.0, 60, 60, 100, 0.3, 0.3, 0.3]) ** -2  # from a step's plausible sizes

POINT = ("residual", "delay", "distance", "misfit", "bearing_x", "bearing_y", "bearing_z")
TRACK = (*POINT, "source_x", "source_y", "source_z", "along")
FITTED = (*(f"track_{name}" for name in TRACK), *(f"point_{name}" for name in POINT))
RESIDUAL, DELAY, DISTANCE, MISFIT, BEARING, _, _, SOURCE, _, _, ALONG = range(len(TRACK))
FITTED_COLUMNS, POINT_COLUMNS = len(FITTED), len(POINT)

Triple = tuple[float, float, float]
fast = jit(fastmath=True, error_model="numpy")
inline = jit(fastmath=True, error_model="numpy", inline="always")


def line_fit(events: Events, neighbours: bool = True) -> np.ndarray:
    """A unit vector per event: minus the covariance of position with time.

    The plain fit uses the non-auxiliary pulses. With `neighbours` (Robert Hatch's selection) it
    uses any pulse that has a close neighbour in space and time, and blends a charge-weighted fit
    with an unweighted one. Where a selection gives no line, the next looser one is tried. The
    selection is made for IceCube's noise, so elsewhere an event with none gets the plain fit.
    """
    if not isinstance(events, Events):
        raise KitError('The line fit takes Events, such as open_data(folder).batch("test", 661).')
    return unit(line_fit_or_zero(events, neighbours)).astype(np.float32)


def line_fit_or_zero(events: Events, neighbours: bool = True) -> np.ndarray:
    """As `line_fit`, but zero for an event through which no line can be drawn."""
    geometry, core = events.geometry, events.geometry.deepcore
    rule = make_rule(geometry, places=np.where(core, 1, 3), window=np.where(core, 180, 350))
    vectors, selecting = np.zeros((len(events), 3)), (neighbours, geometry.detector == ICECUBE)

    def fit_from(start: int) -> None:
        offsets = events.offsets[start : start + EVENTS_PER_TASK + 1]
        _fit_events(offsets, events.pulses, geometry.xyz, rule, selecting, vectors[start:])

    in_threads(fit_from, range(0, len(events), EVENTS_PER_TASK))
    return vectors


@jit()
def _fit_events(
    offsets: np.ndarray,
    pulses: tuple,
    xyz: np.ndarray,
    rule: Rule,
    selecting: tuple[bool, bool],
    out: np.ndarray,
) -> None:
    sensors, times, charges, auxiliary = pulses
    fired, (neighbours, in_icecube) = np.full(len(xyz), -np.inf), selecting
    for event in range(len(offsets) - 1):
        own = slice(offsets[event], offsets[event + 1])
        sensor, time, charge = sensors[own], times[own], charges[own]
        near = neighbours and (in_icecube or auxiliary[own].any())
        # Selections from strict to loose: with a neighbour, not auxiliary, all.
        for selection in range(0 if near else 1, 3):
            if selection == 0:
                keep = coincident(sensor, time, rule, fired)
            else:
                keep = auxiliary[own].copy()
                for i in range(len(keep)):
                    keep[i] = selection == 2 or not keep[i]
            if not _add_line((sensor, time, charge), keep, xyz, False, out[event]):
                continue
            if near:
                for axis in range(3):
                    out[event, axis] *= 1 / CHARGE_WEIGHTED_SHARE - 1
                _add_line((sensor, time, charge), keep, xyz, near, out[event])
            break


@jit(fastmath={"reassoc"})
def _add_line(
    pulses: tuple, keep: np.ndarray, xyz: np.ndarray, weighted: bool, out: np.ndarray
) -> bool:
    """Add the kept pulses' unit vector to `out`, if they have one."""
    (sensor, time, charge), first = pulses, 0
    while first < len(keep) and not keep[first]:
        first += 1
    if first == len(keep):
        return False
    # Measuring from the first pulse makes "no movement" exactly zero, not rounding noise.
    t0, (x0, y0, z0) = float(time[first]), xyz[sensor[first]]
    total = t = x = y = z = xt = yt = zt = 0.0
    for i in range(len(keep)):
        weight, here = keep[i] * (float(charge[i]) if weighted else 1.0), np.uint16(sensor[i])
        dt, dx = time[i] - t0, weight * (xyz[here, 0] - x0)
        dy, dz = weight * (xyz[here, 1] - y0), weight * (xyz[here, 2] - z0)
        total, t = total + weight, t + weight * dt
        x, y, z = x + dx, y + dy, z + dz
        xt, yt, zt = xt + dx * dt, yt + dy * dt, zt + dz * dt
    x, y, z = x * t - total * xt, y * t - total * yt, z * t - total * zt
    length = np.sqrt(x * x + y * y + z * z)
    if length == 0:
        return False
    out[0] += x / length
    out[1] += y / length
    out[2] += z / length
    return True


@inline
def _against(guess: np.ndarray, hits: np.ndarray, i: int) -> tuple[float, float, float, Triple]:
    """A hit's delay, its distance along and from the source, and its unit bearing from there.

    A guess is (x, y, z, time, heading); a point's heading is zero. A hit ends in its charge.
    """
    x, y, z = hits[i, 0] - guess[0], hits[i, 1] - guess[1], hits[i, 2] - guess[2]
    ahead = x * guess[4] + y * guess[5] + z * guess[6]
    x, y, z = x - ahead * guess[4], y - ahead * guess[5], z - ahead * guess[6]
    aside = np.sqrt(x * x + y * y + z * z + 4)
    delay = hits[i, 3] - guess[3] - ahead - aside * _slowness(guess)
    return delay, ahead, aside, (x / aside, y / aside, z / aside)


@inline
def _slowness(guess: np.ndarray) -> float:
    return CONE_DELAY if guess[4] or guess[5] or guess[6] else GROUP_INDEX


@inline
def _scattering(aside: float, charge: float) -> tuple[float, float]:
    """The usual delay of a sensor's first photon at this distance, and its spread."""
    usual = 0.014 * aside * min(aside, 130) / np.sqrt(max(charge, 1))
    return usual, 4 + 0.7 * usual


@fast
def _start(hits: np.ndarray, guess: np.ndarray, track: bool) -> None:
    """A line fit that is repeated with less weight on its outliers; or the centre of the charge."""
    guess[:] = 0
    for repeat in range(3 if track else 1):
        total = x = y = z = t = xt = yt = zt = tt = 0.0
        for i in range(len(hits)):
            hx, hy, hz, ht = hits[i, 0], hits[i, 1], hits[i, 2], hits[i, 3]
            weight = min(hits[i, 4], 4) + 0.1 if track else hits[i, 4] ** 2 + 0.1
            if repeat:
                since = ht - guess[3]
                miss = (hx - guess[0] - since * guess[4]) ** 2
                miss += (hy - guess[1] - since * guess[5]) ** 2
                weight /= 80**2 + miss + (hz - guess[2] - since * guess[6]) ** 2
            total, t, tt = total + weight, t + weight * ht, tt + weight * ht * ht
            x, y, z = x + weight * hx, y + weight * hy, z + weight * hz
            xt, yt, zt = xt + weight * hx * ht, yt + weight * hy * ht, zt + weight * hz * ht
        guess[0], guess[1], guess[2], guess[3] = x / total, y / total, z / total, t / total
        if track:
            spread = tt - t * t / total + total
            guess[4], guess[5] = (xt - x * t / total) / spread, (yt - y * t / total) / spread
            guess[6] = (zt - z * t / total) / spread
    # A fit to one string starts on it, where no side is better; a nudge picks one the same way.
    guess[0], guess[3] = guess[0] + 3, guess[3] - 30
    if track:
        guess[4] += 1e-3
        _normalise(guess)


@inline
def _normalise(guess: np.ndarray) -> None:
    length = np.sqrt(guess[4] ** 2 + guess[5] ** 2 + guess[6] ** 2 + 1e-30)
    guess[4], guess[5], guess[6] = guess[4] / length, guess[5] / length, guess[6] / length


@fast
def _fit(hits: np.ndarray, guess: np.ndarray, track: bool, system: np.ndarray) -> float:
    """Damped Gauss-Newton steps, in which outliers count for little. Returns the misfit, 0 to 1."""
    _start(hits, guess, track)
    slowness, size, slope = _slowness(guess), 7 if track else 4, system[7]
    for step in range(STEPS):
        system[:], misfit = 0, 0.0
        for i in range(len(hits)):
            delay, ahead, aside, bearing = _against(guess, hits, i)
            usual, spread = _scattering(aside, hits[i, 4])
            miss, spread = delay - usual, spread + 40 * 0.4**step  # forgiving at first
            weight = 1 / (spread**2 + miss**2)
            misfit += weight * miss**2
            for axis in range(3):  # of the expected time, by each number of the guess
                slope[axis] = -guess[4 + axis] - slowness * bearing[axis]
                slope[4 + axis] = (aside - slowness * ahead) * bearing[axis]
            slope[3], slope[7] = 1, miss
            for row in range(size):
                weighted = weight * slope[row]
                for column in range(8):
                    system[row, column] += weighted * slope[column]
        for row in range(size):  # Gauss-Jordan elimination
            system[row, row] += STIFFNESS[row]
            for other in range(size):
                factor = system[other, row] / system[row, row] if other != row else 0.0
                for column in range(8):
                    system[other, column] -= factor * system[row, column]
        for row in range(size):
            guess[row] += system[row, 7] / system[row, row]
        _normalise(guess)
    return misfit / len(hits)


@fast
def fitted_features(
    pulses: tuple, xyz: np.ndarray, spans: np.ndarray, chosen: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Fill the last columns of `out`, those named in `FITTED`, for the pulses `chosen`.

    Returns each track's middle: its x, y, z, and its time since the event's first pulse.
    """
    sensor, time, charge, auxiliary = pulses
    hits, guess, system = np.empty((MOST_SENSORS, 5)), np.empty(7), np.empty((8, 8))
    shown, middles = np.empty((chosen.shape[1], 5)), np.zeros((len(chosen), 4))

    def fill(table: np.ndarray, i: int, pulse: int, zero: float) -> None:
        for axis in range(3):
            table[i, axis] = xyz[sensor[pulse], axis]
        table[i, 3], table[i, 4] = (float(time[pulse]) - zero) * SPEED, charge[pulse]

    for event in range(len(chosen)):
        start, end = spans[event, 0], spans[event, 1]
        if start == end:
            continue
        signal, n, seen = end - start - auxiliary[start:end].sum(), 0, 0
        for pulse in range(start, end):
            if not signal or not auxiliary[pulse]:
                if seen * MOST_SENSORS >= n * (signal or end - start) and n < MOST_SENSORS:
                    fill(hits, n, pulse, time[start])
                    n += 1
                seen += 1
        length = min(end - start, len(shown))
        for i in range(length):
            fill(shown, i, chosen[event, i], time[start])

        for track in (True, False):
            misfit = _fit(hits[:n], guess, track, system)
            for axis in range(4 if track else 0):
                middles[event, axis] = guess[axis]
            first = out.shape[2] - (FITTED_COLUMNS if track else POINT_COLUMNS)
            for i in range(length):
                delay, ahead, aside, bearing = _against(guess, shown, i)
                usual, spread = _scattering(aside, shown[i, 4])
                out[event, i, first + RESIDUAL] = (delay - usual) / (
                    abs(delay - usual) / 2 + spread
                )
                out[event, i, first + DELAY] = delay / (abs(delay) / 2 + 60)
                out[event, i, first + DISTANCE] = 4 * aside / (aside + 60) - 2
                out[event, i, first + MISFIT] = 5 * misfit - 2
                for axis in range(3):
                    out[event, i, first + BEARING + axis] = bearing[axis]
                    if track:
                        out[event, i, first + SOURCE + axis] = -2 * guess[4 + axis]
                if track:
                    out[event, i, first + ALONG] = ahead / (abs(ahead) / 3 + 100)
    return middles
