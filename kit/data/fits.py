"""Fits that need no training: the line fit, and a track and a point fitted to arrival times.

The line fit answers where no network does. The other two go into a network's features: told each
pulse's delay against a first guess, it has only a correction to learn. In those two, times are in
metres: the distance that a muon covers in them.
"""

import numpy as np

from kit.data.events import SPEED, Events
from kit.data.geometry import ICECUBE, Rule, make_rule, mark_coincident
from kit.data.order import tasks
from kit.directions import unit
from kit.environment import in_threads, inline, jit, jitable
from kit.errors import KitError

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
TRACK_COLUMNS, FITTED_COLUMNS = len(TRACK), len(FITTED)
HIT = ("hit_x", "hit_y", "hit_z", "hit_time")  # from the fitted track's middle, in units of 500 m

Triple = tuple[float, float, float]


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
    selecting = neighbours, geometry.detector == ICECUBE

    def fit(offsets: np.ndarray) -> np.ndarray:
        vectors, longest = np.zeros((len(offsets) - 1, 3)), np.diff(offsets).max(initial=0)
        scratch = np.full(len(geometry), -np.inf), np.empty(longest, bool)
        _fit_events(offsets, events.pulses, geometry.xyz, rule, selecting, scratch, vectors)
        return vectors

    return np.concatenate(in_threads(fit, tasks(events.offsets)))


@jit
def _fit_events(
    offsets: np.ndarray,
    pulses: tuple,
    xyz: np.ndarray,
    rule: Rule,
    selecting: tuple[bool, bool],
    scratch: tuple,
    out: np.ndarray,
) -> None:
    (sensors, times, charges, auxiliary), (fired, keep) = pulses, scratch
    neighbours, in_icecube = selecting
    for event in range(len(offsets) - 1):
        start, end, near = offsets[event], offsets[event + 1], neighbours and in_icecube
        sensor, time, charge = sensors[start:end], times[start:end], charges[start:end]
        if neighbours and not near:
            for pulse in range(start, end):
                near |= auxiliary[pulse]
        # Selections from strict to loose: with a neighbour, not auxiliary, all.
        for selection in range(0 if near else 1, 3):
            if selection == 0:
                mark_coincident(sensor, time, rule, fired, keep)
            else:
                for i in range(end - start):
                    keep[i] = selection == 2 or not auxiliary[start + i]
            plain, weighted = _lines(sensor, time, charge, keep, xyz)
            if plain[0] or plain[1] or plain[2]:
                share = CHARGE_WEIGHTED_SHARE if near else 0.0
                for axis in range(3):
                    out[event, axis] = (1 - share) * plain[axis] + share * weighted[axis]
                break


@inline
def _lines(
    sensor: np.ndarray, time: np.ndarray, charge: np.ndarray, keep: np.ndarray, xyz: np.ndarray
) -> tuple[Triple, Triple]:
    """The kept pulses' unit vector, or zero: unweighted, and weighted by charge."""
    plain = weighted = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    t0 = x0 = y0 = z0 = 0.0
    for pulse in range(len(sensor)):
        i = np.uint32(pulse)
        if keep[i]:
            here = np.uint16(sensor[i])
            # Measuring from the first pulse makes "no movement" exactly zero, not rounding noise.
            if not plain[0]:
                t0, x0, y0, z0 = time[i], xyz[here, 0], xyz[here, 1], xyz[here, 2]
            t, x, y, z = time[i] - t0, xyz[here, 0] - x0, xyz[here, 1] - y0, xyz[here, 2] - z0
            plain = _summed(plain, 1.0, t, x, y, z)
            weighted = _summed(weighted, np.float64(charge[i]), t, x, y, z)
    return _against_slope(plain), _against_slope(weighted)


@jitable
def _summed(sums: tuple, weight: float, t: float, x: float, y: float, z: float) -> tuple:
    """Add a pulse to the weighted sums of 1, t, x, y, z, xt, yt and zt."""
    x, y, z = weight * x, weight * y, weight * z
    return (
        sums[0] + weight, sums[1] + weight * t, sums[2] + x, sums[3] + y, sums[4] + z,
        sums[5] + x * t, sums[6] + y * t, sums[7] + z * t,
    )  # fmt: skip


@jitable
def _against_slope(sums: tuple) -> Triple:
    total, t, x, y, z, xt, yt, zt = sums
    x, y, z = x * t - total * xt, y * t - total * yt, z * t - total * zt
    length = np.sqrt(x * x + y * y + z * z)
    return (x / length, y / length, z / length) if length else (0.0, 0.0, 0.0)


@jitable
def _against(guess: tuple, x: float, y: float, z: float, time: float, dimness: float) -> tuple:
    """A hit's delay; the usual delay of a sensor's first photon there, and its spread; the hit's
    distance along and from the source; and its unit bearing from there.

    A guess is (x, y, z, time, heading, slowness); a point's heading is zero.
    """
    x, y, z = x - guess[0], y - guess[1], z - guess[2]
    ahead = x * guess[4] + y * guess[5] + z * guess[6]
    x, y, z = x - ahead * guess[4], y - ahead * guess[5], z - ahead * guess[6]
    aside = np.sqrt(x * x + y * y + z * z + 4)
    delay = time - guess[3] - ahead - aside * guess[7]
    usual = 0.014 * aside * (aside if aside < 130 else 130) * dimness
    return delay, usual, 4 + 0.7 * usual, ahead, aside, (x / aside, y / aside, z / aside)


@jitable
def _guess(x: float, y: float, z: float, t: float, heading: Triple, track: bool) -> tuple:
    dx, dy, dz = heading
    scale = 1 / np.sqrt(dx * dx + dy * dy + dz * dz + 1e-30) if track else 0.0
    return x, y, z, t, dx * scale, dy * scale, dz * scale, CONE_DELAY if track else GROUP_INDEX


@jitable
def _start(hits: np.ndarray, count: int, track: bool) -> tuple:
    """A line fit that is repeated with less weight on its outliers; or the centre of the charge."""
    x0 = y0 = z0 = t0 = vx = vy = vz = 0.0
    for repeat in range(3 if track else 1):
        sums, tt = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0), 0.0
        for i in range(count):
            x, y, z, t, charge = hits[i, 0], hits[i, 1], hits[i, 2], hits[i, 3], hits[i, 4]
            weight = 0.1 + ((charge if charge < 4 else 4) if track else charge * charge)
            if repeat:
                dx, dy, dz = x - x0 - (t - t0) * vx, y - y0 - (t - t0) * vy, z - z0 - (t - t0) * vz
                weight /= 80 * 80 + dx * dx + dy * dy + dz * dz
            sums, tt = _summed(sums, weight, t, x, y, z), tt + weight * t * t
        total, t, x, y, z, xt, yt, zt = sums
        x0, y0, z0, t0 = x / total, y / total, z / total, t / total
        spread = tt - t * t0 + total
        vx, vy, vz = (xt - x * t0) / spread, (yt - y * t0) / spread, (zt - z * t0) / spread
    # A fit to one string starts on it, where no side is better; a nudge picks one the same way.
    return _guess(x0 + 3, y0, z0, t0 - 30, (vx + 1e-3, vy, vz), track)


@jitable
def _fit(hits: np.ndarray, count: int, track: bool, system: np.ndarray) -> tuple[tuple, float]:
    """Damped Gauss-Newton steps, in which outliers count for little: a guess, and its misfit."""
    guess, leeway, misfit = _start(hits, count, track), 40.0, 0.0  # forgiving at first
    for _ in range(STEPS):
        for row in range(7):
            for column in range(8):
                system[row, column] = STIFFNESS[row] if row == column else 0.0
        misfit, slowness = 0.0, guess[7]
        for i in range(count):
            found = _against(guess, hits[i, 0], hits[i, 1], hits[i, 2], hits[i, 3], hits[i, 5])
            delay, usual, spread, ahead, aside, (x, y, z) = found
            miss, spread, lever = delay - usual, spread + leeway, aside - slowness * ahead
            weight = 1 / (spread * spread + miss * miss)
            misfit += weight * miss * miss
            slope = (  # of the expected time, by each number of the guess
                -guess[4] - slowness * x, -guess[5] - slowness * y, -guess[6] - slowness * z, 1.0,
                lever * x, lever * y, lever * z,
            )  # fmt: skip
            for row in range(7):  # the lower half of a symmetric matrix, and the right-hand side
                if track or row < 4:
                    system[row, 7] += weight * slope[row] * miss
                    for column in range(row + 1):
                        system[row, column] += weight * slope[row] * slope[column]
        _solve(system, 7 if track else 4)
        x, y, z = guess[0] + system[0, 7], guess[1] + system[1, 7], guess[2] + system[2, 7]
        heading = guess[4] + system[4, 7], guess[5] + system[5, 7], guess[6] + system[6, 7]
        guess, leeway = _guess(x, y, z, guess[3] + system[3, 7], heading, track), 0.4 * leeway
    return guess, misfit / count


@jitable
def _solve(system: np.ndarray, size: int) -> None:
    """Gaussian elimination on the lower half. The solution replaces the last column."""
    for pivot in range(size - 1, 0, -1):
        for row in range(pivot):
            factor = system[pivot, row] / system[pivot, pivot]
            system[row, 7] -= factor * system[pivot, 7]
            for column in range(row + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(size):
        for column in range(row):
            system[row, 7] -= system[row, column] * system[column, 7]
        system[row, 7] /= system[row, row]


def fitted_features(
    events: Events, spans: np.ndarray, chosen: np.ndarray, out: np.ndarray, first: int
) -> None:
    """From the column `first` on, fill in `FITTED` and, if `out` has room for them, `HIT`."""
    hits = np.empty((MOST_SENSORS + chosen.shape[1], 6))
    _fitted(events.pulses, events.geometry.xyz, spans, chosen, hits, np.empty((7, 8)), out, first)


@jitable
def _hit(hits: np.ndarray, i: int, pulses: tuple, xyz: np.ndarray, pulse: int, start: int) -> None:
    """A row of x, y, z, time, charge and dimness."""
    sensor, time, charge, _ = pulses
    for axis in range(3):
        hits[i, axis] = xyz[sensor[pulse], axis]
    hits[i, 3], hits[i, 4] = (time[pulse] - time[start]) * SPEED, charge[pulse]
    hits[i, 5] = 1 / np.sqrt(hits[i, 4]) if charge[pulse] > 1 else 1


@jit
def _fitted(
    pulses: tuple,
    xyz: np.ndarray,
    spans: np.ndarray,
    chosen: np.ndarray,
    hits: np.ndarray,
    system: np.ndarray,
    out: np.ndarray,
    first: int,
) -> None:
    auxiliary = pulses[3]
    for event in range(len(chosen)):
        # `hits` gets an even sample of the signal, and then the pulses that are shown.
        start, end = spans[event, 0], spans[event, 1]
        signal = count = seen = 0
        for pulse in range(start, end):
            signal += not auxiliary[pulse]
        for pulse in range(start, end):
            if not signal or not auxiliary[pulse]:
                if seen * MOST_SENSORS >= count * (signal or end - start) and count < MOST_SENSORS:
                    _hit(hits, count, pulses, xyz, pulse, start)
                    count += 1
                seen += 1
        shown = end - start if end - start < chosen.shape[1] else chosen.shape[1]
        for place in range(shown):
            _hit(hits, count + place, pulses, xyz, chosen[event, place], start)

        for fit in range(2 if count else 0):
            track, column = fit == 0, first + fit * TRACK_COLUMNS
            guess, misfit = _fit(hits, count, track, system)
            for place in range(shown):
                i, row = count + place, out[event, place, column:]
                found = _against(guess, hits[i, 0], hits[i, 1], hits[i, 2], hits[i, 3], hits[i, 5])
                delay, usual, spread, ahead, aside, bearing = found
                row[RESIDUAL] = (delay - usual) / (abs(delay - usual) / 2 + spread)
                row[DELAY] = delay / (abs(delay) / 2 + 60)
                row[DISTANCE] = 4 * aside / (aside + 60) - 2
                row[MISFIT] = 5 * misfit - 2
                for axis in range(3):
                    row[BEARING + axis] = bearing[axis]
                if track:
                    for axis in range(3):
                        row[SOURCE + axis] = -2 * guess[4 + axis]
                    row[ALONG] = ahead / (abs(ahead) / 3 + 100)
                    for axis in range(4 if len(row) > FITTED_COLUMNS else 0):
                        row[FITTED_COLUMNS + axis] = (hits[i, axis] - guess[axis]) / 500
