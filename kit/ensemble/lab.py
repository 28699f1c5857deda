"""The ensemble lab: compare candidates and ways of mixing them, on held-out events."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from kit.data.splits import select, split
from kit.directions import angular_error, score
from kit.ensemble.calibration import fit_lengths, fit_radius
from kit.ensemble.candidates import Predictor
from kit.ensemble.combiners import fit_stack, fit_vote
from kit.ensemble.folder import model_files
from kit.ensemble.mix import DRAWS, Ensemble, Member, equal_weights
from kit.ensemble.weights import Metric, Stage, blended, eliminate, least_squares
from kit.errors import KitError, require_one_of, require_positive
from kit.files import PathLike
from kit.inference.diagnostics import angle_errors, interval
from kit.models.files import load
from kit.sources import Data, open_data

METHODS = ("mean", "least-squares", "powell", "vote", "stack")
KEEP = 6


def load_candidates(
    files: Iterable[PathLike], caps: Iterable[int] | None = None, draws: int = DRAWS
) -> list[Member]:
    """Each model at each cap that it can take; by default at its training cap and its largest."""
    wanted, candidates = [int(cap) for cap in (() if caps is None else caps)], []
    require_positive(draws=draws, caps=min(wanted, default=None))
    for path in model_files(files):
        model = load(path)
        largest = model.inputs.max_pulses
        own = {min(cap, largest) for cap in wanted or (model.inputs.pulses, largest)}
        candidates += [Member(path, model, cap, int(draws)) for cap in sorted(own)]
    return candidates


def angular_metric(truth: np.ndarray) -> Metric:
    """`kit.score` for a (3, events) float32 blend: the layout in which it is quickest."""
    target = np.ascontiguousarray(truth.T, np.float32)

    def metric(blend: np.ndarray) -> float:
        cosine = np.einsum("ie,ie->e", blend, target)
        cosine /= np.sqrt(np.einsum("ie,ie->e", blend, blend) + np.float32(1e-30))
        return float(np.arccos(cosine.clip(-1, 1, out=cosine), out=cosine).mean(dtype=float))

    return metric


class Lab:
    """Candidates' vectors on two held-out batches: `fit` decides everything, `report` only scores.

    `vectors[part]` is (candidates, events, 3) and `truth[part]` is (events, 3).
    """

    def __init__(
        self,
        files: Iterable[Any],  # model files and folders of them, or else ready candidates
        data: Data = None,
        *,
        caps: Iterable[int] | None = None,
        draws: int = DRAWS,
        rotations: bool = False,
        batches: str | Iterable[int] | None = None,
        events: int | None = None,
        precision: str = "auto",
        device: str = "auto",
        seed: int = 0,
    ) -> None:
        require_positive(events=events)
        given, self.rotations = list(files), rotations
        ready = given and all(isinstance(candidate, Member) for candidate in given)
        self.candidates: list[Member] = given if ready else load_candidates(given, caps, draws)
        self.data = open_data(data)
        _, fit, report = split(self.data, [s for c in self.candidates for s in c.model.trained_on])
        if batches is not None:
            chosen = select(self.data, batches)
            if len(chosen.batches) < 2:
                raise KitError("Name two or more batches: the last reports, the others fit.")
            fit, report = (
                replace(chosen, batches=b) for b in (chosen.batches[:-1], chosen.batches[-1:])
            )
        self.parts = {"fit": fit, "report": report}
        self.warnings = [
            w for part in (fit, report) for w in Ensemble(self.candidates).has_seen(part)
        ]
        for warning in self.warnings:
            print(warning)

        options = {"precision": precision, "device": device, "seed": seed}
        self.truth, self._predictions = {}, {}
        for name, part in self.parts.items():
            predictor = Predictor(part.read(self.data, events), rotations, options)
            self.truth[name] = predictor.events.truth
            self._predictions[name] = [predictor(candidate) for candidate in self.candidates]
        for i, candidate in enumerate(self.candidates):
            if candidate.model.card.get("own_scale"):
                curve = fit_lengths(self._predictions["fit"][i].vectors, self.truth["fit"])
                self.candidates[i] = replace(candidate, lengths=curve)
        self.vectors = {
            name: np.stack(
                [c.scaled(p.vectors) for c, p in zip(self.candidates, found, strict=True)]
            )
            for name, found in self._predictions.items()
        }
        self.names = [candidate.name for candidate in self.candidates]
        self.seconds = np.array([p.seconds_per_million for p in self._predictions["fit"]])
        self._stages: dict[float, list[Stage]] = {}

    def __repr__(self) -> str:
        sizes = {
            name: f"{part} ({len(self.truth[name]):,} events)" for name, part in self.parts.items()
        }
        return (
            f"{len(self.candidates)} candidates on {self.data}: fitting on {sizes['fit']}, "
            f"reporting on {sizes['report']}."
        )

    def table(self) -> pd.DataFrame:
        """Each candidate on the report batch. Spread is that of single draws' scores."""
        rows, truth = [], self.truth["report"]
        for vectors, draws, _ in self._predictions["report"]:
            result = score(vectors, truth)
            gain = {"gain from averaging": draws.mean() - result, "spread": draws.std()}
            rows.append({"score": result, **gain, **angle_errors(vectors, truth)})
        table = pd.DataFrame(rows, self.names)
        return table.assign(**{"seconds per million": self.seconds.round()}).sort_values("score")

    def correlations(self) -> pd.DataFrame:
        """Of the candidates' per-event errors. Members that err differently blend best."""
        errors = angular_error(self.vectors["report"], self.truth["report"][None])
        return pd.DataFrame(errors.T, columns=self.names).corr()

    def stages(self, seconds_per_million: float = np.inf) -> list[Stage]:
        """Backward elimination on the fitting batch, from all candidates down to one."""
        if seconds_per_million not in self._stages:
            usable = np.flatnonzero(self.seconds <= seconds_per_million)
            if not len(usable):
                raise KitError(
                    f"The fastest candidate needs {self.seconds.min():.0f} s per million."
                )
            predictions = np.ascontiguousarray(self.vectors["fit"][usable].transpose(0, 2, 1))
            metric = angular_metric(self.truth["fit"])
            stages = eliminate(predictions, metric, self.seconds[usable], seconds_per_million)
            self._stages[seconds_per_million] = [
                stage._replace(members=usable[stage.members].tolist()) for stage in stages
            ]
        return self._stages[seconds_per_million]

    def elimination(self) -> pd.DataFrame:
        """The score of each size of blend on both batches, and who is dropped to reach the next."""
        rows, stages = {}, self.stages()
        for (members, weights, _), leaving in zip(stages, _leavers(stages), strict=True):
            rows[len(members)] = {
                part: score(blended(weights, vectors[members]), self.truth[part])
                for part, vectors in self.vectors.items()
            } | {"least valuable": self.names[leaving]}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("members")

    def ensemble(
        self, method: str = "powell", keep: int = KEEP, seconds_per_million: float = np.inf
    ) -> Ensemble:
        """The best `keep` candidates that fit into the time, mixed by `method`."""
        require_one_of("method", method, METHODS)
        require_positive(keep=keep, seconds_per_million=seconds_per_million)
        stages = [
            stage
            for stage in self.stages(seconds_per_million)
            if len(stage.members) <= keep
            and self.seconds[stage.members].sum() <= seconds_per_million
        ]
        order = _leavers(stages)[::-1]
        vectors, truth = self.vectors["fit"][order], self.truth["fit"]
        weights = [
            [float(stage.weights[stage.members.index(i)]) for i in order[: len(stage.members)]]
            for stage in reversed(stages)
        ]
        if method == "mean":
            weights = equal_weights(len(order))
        elif method == "least-squares":
            fits = [least_squares(vectors[: len(row)], truth) for row in weights]
            weights = [
                (w / w.sum()).tolist() if w.sum() > 0 else row
                for w, row in zip(fits, weights, strict=True)
            ]
        ensemble = Ensemble([self.candidates[i] for i in order], weights, None, self.rotations)
        if method in ("vote", "stack"):
            fit_combiner = fit_vote if method == "vote" else fit_stack
            ensemble.combiner = fit_combiner(vectors, np.array(weights[-1]), truth)
        ensemble.radius, ensemble.fitted_on = (
            fit_radius(ensemble.mix(vectors), truth),
            self.parts["fit"],
        )
        return ensemble

    def mixed(self, ensemble: Ensemble, part: str = "report") -> np.ndarray:
        rows = [self.candidates.index(member) for member in ensemble.members]
        return ensemble.mix(self.vectors[part][rows])

    def methods(self, keep: int = KEEP) -> pd.DataFrame:
        """Every way of mixing on the report batch, against Powell's weights event by event.

        Pairing matters: two scores each uncertain by 0.01 can differ by a certain 0.001.
        """
        ensembles = {method: self.ensemble(method, keep) for method in METHODS}
        ensembles["best single"] = self.ensemble(keep=1)
        errors = {
            name: angular_error(self.mixed(ensemble), self.truth["report"])
            for name, ensemble in ensembles.items()
        }
        rows = [(e.mean(), *interval(e - errors["powell"])) for e in errors.values()]
        return pd.DataFrame(rows, list(errors), ["score", "minus powell", "95% within"])


def _leavers(stages: list[Stage]) -> list[int]:
    """Who leaves after each stage; the last stage's one member closes the list."""
    sets = [*(set(stage.members) for stage in stages), set()]
    return [(before - after).pop() for before, after in pairwise(sets)]
