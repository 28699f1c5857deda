"""Where on the sky each neutrino may have come from: distributions, and their error radii."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kit.directions import angular_error, length, unit

FLAT = 1e-3  # the kappa of a part that is as good as even over the sky
POINTS = 64  # that stand for each part when a radius is worked out
QUANTILES = (np.arange(POINTS) + 0.5) / POINTS
BEARINGS = np.cos(np.pi * (3 - np.sqrt(5)) * np.arange(POINTS))  # the golden angle spreads them
EVENTS_AT_ONCE = 2_000

KAPPAS = np.geomspace(1.5, 30_000, 9)  # of a calibration's parts
MOST_BINS, LEAST_PER_BIN = 25, 400


class Sky(NamedTuple):
    """For each event, von Mises-Fisher parts: bells, each about 1 / sqrt(kappa) radians wide.

    They hold if the light is the labelled particle's. `background` is the chance that it is not,
    and then any direction is as likely as any other.
    """

    means: np.ndarray  # (events, parts, 3) unit vectors
    kappas: np.ndarray  # (events, parts)
    weights: np.ndarray  # (events, parts); each event's sum to 1
    background: np.ndarray  # (events,)

    def density(self, row: int, directions: np.ndarray) -> np.ndarray:
        """Of one event, per steradian, at (..., 3) unit vectors."""
        cosines = directions @ unit(self.means[row]).T
        return bell(cosines, self.kappas[row].astype(float)) @ self.weights[row]

    def radii(self, centres: np.ndarray, shares: ArrayLike) -> np.ndarray:
        """(events, shares): the angles around `centres` that hold the truth with these chances."""
        radii = np.empty((len(centres), np.size(shares)))
        for start in range(0, len(centres), EVENTS_AT_ONCE):
            rows = slice(start, start + EVENTS_AT_ONCE)
            # Each part becomes points on a spiral around its mean, all of equal chance.
            apart = angular_error(self.means[rows], centres[rows, None])[..., None]
            cosine = quantile_cosine(QUANTILES, self.kappas[rows, :, None].astype(float))
            cosine = np.cos(apart) * cosine + np.sin(apart) * np.sqrt(1 - cosine**2) * BEARINGS
            distances = (1 - cosine).reshape(len(cosine), -1)
            order = distances.argsort(axis=1)
            distances = np.take_along_axis(distances, order, axis=1)
            chances = np.take_along_axis(self.weights[rows], order // POINTS, axis=1) / POINTS
            held = chances.cumsum(axis=1) - chances / 2
            for row, points in enumerate(zip(held, distances, strict=True), start):
                radii[row] = np.interp(np.asarray(shares, float), *points)
        return np.arccos((1 - radii).clip(-1, 1))

    def with_background(self) -> "Sky":
        """The distribution of the label, whoever's the light is."""
        share = np.nan_to_num(self.background)[:, None]
        return Sky(
            np.concatenate([self.means, self.means[:, :1]], axis=1),
            np.hstack([self.kappas, np.full_like(share, FLAT)]),
            np.hstack([self.weights * (1 - share), share]),
            np.zeros_like(self.background),
        )


def bell(cosines: np.ndarray, kappas: np.ndarray) -> np.ndarray:
    """The von Mises-Fisher density, at these cosines to its mean."""
    return kappas * np.exp(kappas * (cosines - 1)) / (-2 * np.pi * np.expm1(-2 * kappas))


def quantile_cosine(share: ArrayLike, kappas: np.ndarray) -> np.ndarray:
    """The cosine of the angle around its mean within which a part has this share."""
    return (1 + np.log1p(np.multiply(share, np.expm1(-2 * kappas))) / kappas).clip(-1, 1)


def pooled(columns: list[np.ndarray], shares: list[float]) -> Sky:
    """One distribution from several members' `Network.distribution`, NaN where they gave none.

    An event that none has answered is all background, and could have come from anywhere.
    """
    parts, totals, related = [], np.zeros(1), np.zeros(1)
    for member, share in zip(columns, shares, strict=True):
        votes = share * np.isfinite(member).all(axis=1)
        member = np.where(votes[:, None] > 0, member, 0).astype(float)
        own = member[:, :-1].reshape(len(member), member.shape[1] // 5, 5)  # mean, kappa, weight
        chance = votes * (1 - member[:, -1]).clip(min=1e-9)
        own[..., 4] *= chance[:, None]
        parts.append(own)
        totals, related = totals + votes, related + chance
    joined = np.concatenate(parts, axis=1)
    weights = joined[..., 4] + 1e-30
    weights /= weights.sum(axis=1, keepdims=True)
    background = 1 - related / np.maximum(totals, 1e-30)
    return Sky(unit(joined[..., :3]), joined[..., 3].clip(min=FLAT), weights, background)


@dataclass(frozen=True)
class Calibration:
    """For weights with no distribution of their own: one around the answer, by its length.

    Each field has a row for each of the `lengths`; between those it is interpolated.
    """

    lengths: list[float]
    kappas: list[list[float]]
    weights: list[list[float]]
    background: list[float] | None  # None if it is not known, and the parts hold it too

    def at(self, vectors: np.ndarray) -> Sky:
        lengths = length(vectors)

        def read(rows: ArrayLike) -> np.ndarray:
            columns = np.transpose(rows)
            return np.stack([np.interp(lengths, self.lengths, column) for column in columns], 1)

        kappas, background = np.exp(read(np.log(self.kappas))), np.full(len(vectors), np.nan)
        if self.background:
            background = np.interp(lengths, self.lengths, self.background)
        means = unit(vectors)[:, None].repeat(kappas.shape[1], axis=1)
        return Sky(means, kappas, read(self.weights), background)


def calibrate(vectors: np.ndarray, truth: np.ndarray) -> Calibration:
    """In groups of similar length, split the errors into bells and an even, unrelated share."""
    lengths, cosines = np.nan_to_num(length(vectors)), np.cos(angular_error(vectors, truth))
    groups = np.array_split(lengths.argsort(), np.clip(len(lengths) // LEAST_PER_BIN, 1, MOST_BINS))
    middles, weights, background = [], [], []
    for rows in groups:
        densities = bell(cosines[rows, None], np.append(FLAT, KAPPAS))
        shares = np.append(0.5, np.full(len(KAPPAS), 0.5 / len(KAPPAS)))
        for _ in range(200):  # expectation-maximisation
            shares *= (densities / (densities @ shares)[:, None]).mean(axis=0)
        middles.append(float(np.median(lengths[rows])))
        weights.append((shares[1:] / shares[1:].sum()).round(6).tolist())
        background.append(float(shares[0]))
    return Calibration(middles, [KAPPAS.round(2).tolist()] * len(groups), weights, background)


def from_radii(lengths: list[float], radii: list[float]) -> Calibration:
    """From an ensemble file that has only 68% radii: for each length, one bell of that radius."""
    kappas = np.geomspace(1e7, FLAT, 2_000)
    found = np.interp(radii, np.arccos(quantile_cosine(0.68, kappas)), kappas)
    return Calibration(lengths, found[:, None].tolist(), [[1.0]] * len(lengths), None)
