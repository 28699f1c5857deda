"""Simulate triggered events."""

import numba
import numpy as np
from numpy.random import random, uniform

from kit.data.coincidence import Rule, make_rule
from kit.data.events import Events, join, to_offsets
from kit.data.geometry import Geometry, built_in_geometry
from kit.errors import KitError
from kit.simulation import particles, readout
from kit.simulation.ice import random_ice
from kit.simulation.light import Detector, add_light
from kit.simulation.tables import light_tables
from kit.threads import in_threads

BLOCK = 500  # events that share one random ice and detector, and one seed
MAX_HITS = 150_000
MAX_TRIES = 20_000
NOISE_RATE = 2.7e-3 / 5160  # flashes per ns and sensor


def simulate_events(
    count: int,
    seed: int | list[int] = 0,
    geometry: Geometry | None = None,
    first_id: int = 0,
    varied: bool = False,
) -> Events:
    """Labelled events in memory. The same seed gives the same events on any number of cores.

    `varied` is for training: it doubles the doubt about ice and detector, and varies the mix.
    """
    detector = geometry or built_in_geometry()
    starts = range(0, max(count, 1), BLOCK)
    seeds = dict(zip(starts, np.random.SeedSequence(seed).spawn(len(starts)), strict=True))

    def block(start: int) -> Events:
        event_id = first_id + np.arange(start, min(start + BLOCK, count))
        return _simulate_block(event_id, detector, np.random.default_rng(seeds[start]), varied)

    return join(in_threads(block, starts))


def _random_detector(geometry: Geometry, rng: np.random.Generator, doubt: float) -> Detector:
    """The detector as it might really be. The files hold only its nominal geometry."""
    strings = rng.normal(0, 0.5 * doubt, (len(geometry.string_starts), 3)).astype(np.float32)
    efficiency = np.where(geometry.deepcore, 1.3, 1) * rng.lognormal(0, 0.1, len(geometry))
    efficiency *= rng.lognormal(0, 0.06 * doubt) * (rng.random(len(geometry)) > 0.015)  # some dead
    xyz, ice = geometry.xyz + strings[geometry.string], random_ice(rng, doubt)
    return Detector(xyz, geometry.string_starts, efficiency, ice, *light_tables())


def _simulate_block(
    event_id: np.ndarray, geometry: Geometry, rng: np.random.Generator, varied: bool
) -> Events:
    core = geometry.deepcore & (geometry.xyz[:, 2] < -100)
    centre = geometry.xyz[core if core.any() else slice(None)].mean(axis=0, dtype=float)
    doubt, mix = (2, particles.random_mix(rng)) if varied else (1, particles.Mix())
    detector = _random_detector(geometry, rng, doubt)
    kinds = rng.choice(4, len(event_id), p=mix.kinds)
    rule = make_rule(geometry, places=2, window=1000)
    noise_rate = NOISE_RATE * len(geometry) * rng.lognormal(0, 0.07 * doubt)
    direction = np.empty((len(kinds), 3), np.float32)
    rows, fired = [np.empty((0, 4))], np.full(len(geometry), -np.inf)
    rows += _simulate(
        kinds, mix, detector, rule, fired, geometry.string, core, tuple(centre), noise_rate,
        int(rng.integers(2**32)), direction,
    )  # fmt: skip
    if len(rows) <= len(kinds):
        raise KitError(
            "Nothing triggers in this geometry. The simulator needs strings of sensors within "
            "about 600 m of the origin, with positions in metres."
        )
    time, sensor, charge, auxiliary = np.concatenate(rows).T
    return Events(
        event_id=event_id,
        offsets=to_offsets(np.array([len(pulses) for pulses in rows[1:]])),
        sensor=sensor.astype(np.int16),
        time=time.astype(np.float32),
        charge=(0.025 + 0.05 * np.floor(charge / 0.05)).astype(np.float32),
        auxiliary=auxiliary.astype(bool),
        geometry=geometry,
        direction=direction,
        unrelated=kinds == particles.MUON,
    )


@numba.njit(cache=True, nogil=True)
def _simulate(
    kinds: np.ndarray,
    mix: particles.Mix,
    detector: Detector,
    rule: Rule,
    fired: np.ndarray,
    string: np.ndarray,
    core: np.ndarray,
    core_centre: particles.Vector,
    noise_rate: float,
    seed: int,
    direction: np.ndarray,
) -> list[np.ndarray]:
    """Each event's pulses. Kind and label are drawn first, so the trigger cannot bias them."""
    np.random.seed(seed)
    sources, hits = np.empty((particles.MAX_SOURCES, 9)), np.empty((MAX_HITS, 3))
    events, none = [], len(kinds[:0])  # with a literal 0, numba would compile the callees twice
    for event, kind in enumerate(kinds):
        origin = particles.random_direction(-1.0, 1.0)
        direction[event, 0], direction[event, 1], direction[event, 2] = origin
        for _ in range(MAX_TRIES):
            if kind == particles.MUON:  # its label is a neutrino that passed unseen
                count = particles.add_atmospheric_muon(sources, none, 0.0)
            else:
                count = particles.add_neutrino(sources, none, kind, origin, core_centre, mix)
            n = none
            for source in sources[:count]:
                n = add_light(hits, n, source, detector)
            first, last = readout.trigger(hits[:n], rule, fired, string, core)
            if first <= last:
                break
        else:
            break
        if random() < particles.COINCIDENT_SHARE * 2.5:  # most of these miss the sensors
            count = particles.add_atmospheric_muon(sources, none, first + uniform(-9e3, 6e3))
            for source in sources[:count]:
                n = add_light(hits, n, source, detector)
            first, last = readout.trigger(hits[:n], rule, fired, string, core)
        window = first - readout.BEFORE, last + readout.AFTER
        n = readout.add_noise(hits, n, *window, noise_rate, len(fired))
        events.append(readout.read_out(hits[:n], first, last, rule, fired))
    return events
