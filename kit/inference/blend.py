"""Compare candidates and ways of mixing them on held-out events, and write the chosen ensemble."""

import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kit.data.events import Events
from kit.data.fits import line_fit
from kit.data.folder import COMPETITION, Data, open_data
from kit.data.splits import BatchIds, leaks, select, split
from kit.directions import angular_error, score, to_angles
from kit.ensemble.ensemble import (
    DRAWS,
    Ensemble,
    Member,
    average,
    equal_weights,
    is_table,
    model_files,
    save_ensemble,
    table_member,
)
from kit.ensemble.sky import calibrate
from kit.ensemble.stacker import angular_metric, fit_lengths, fit_stack, fit_vote
from kit.ensemble.weights import Stage, blended, eliminate, least_squares
from kit.environment import choose_devices, choose_precision, find_data
from kit.errors import KitError, announce, require_one_of, require_positive
from kit.files import PACKAGE, PathLike, cache_folder, digest, output_folder, writing
from kit.inference.evaluate import interval
from kit.inference.predict import Predictor
from kit.models.base import IMPORTED, own_code
from kit.models.files import load

METHODS = ("mean", "least-squares", "powell", "vote", "stack")
KEEP = 6
FEWEST_EVENTS = 200  # to fit weights on

Files = PathLike | Iterable[PathLike]


def load_candidates(
    files: Files, caps: Iterable[int] | None = None, draws: int = DRAWS
) -> list[Member]:
    """Each model at each cap that it can take; by default at its training cap and its largest.

    A CSV or parquet file is a table of answers.
    """
    wanted, candidates = [int(cap) for cap in (() if caps is None else caps)], []
    require_positive(draws=draws, caps=min(wanted, default=None))
    for path in model_files(files):
        if is_table(path):
            candidates.append(table_member(path))
            continue
        model = load(path)
        largest = model.inputs.max_pulses
        own = {min(cap, largest) for cap in wanted or (model.inputs.pulses, largest)}
        candidates += [Member(path, model, cap, int(draws)) for cap in sorted(own)]
    return candidates


class Prediction(NamedTuple):
    vectors: np.ndarray  # averaged over all views; zero where the model gave none
    draw_scores: np.ndarray  # of each draw by itself
    seconds_per_million: float


def _predict(
    member: Member, events: Events, rotations: bool, options: dict[str, Any]
) -> Prediction:
    predictor = Predictor(Ensemble([member], [[1.0]], rotations=rotations), strict=True, **options)
    predictor.answer(events[:8])  # start-up is not its pace
    started, answer = time.monotonic(), predictor.answer(events)
    pace = (time.monotonic() - started) / len(events) * 1e6
    first = answer.draws[0, 0]  # an event under the cap has no other
    scores = [
        score(np.where(np.isnan(draw), first, draw), events.truth) for draw in answer.draws[:, 0]
    ]
    return Prediction(np.nan_to_num(answer.members[0]), np.array(scores), pace)


def _look_up(member: Member, events: Events) -> Prediction:
    vectors = member.model.look_up(events.event_id)
    if (missing := np.isnan(vectors[:, 0]).sum()) == len(events):
        raise KitError(
            f"{member.path} holds none of the held-out events, such as {events.event_id[0]}, so it "
            "cannot be weighed. Add its answers to them, or choose others with --batches."
        )
    if np.median(angular_error(vectors, events.truth)[~np.isnan(vectors[:, 0])]) < 1e-3 / 2:
        raise KitError(f"{member.path} holds the labels themselves, and not answers.")
    if missing:
        announce(f"{member.name} has no answer for {missing:,} of {len(events):,} events.")
    return Prediction(np.nan_to_num(vectors), np.array([score(vectors, events.truth)]), 1e-3)


def _predict_all(
    candidates: list[Member], events: Events, rotations: bool, options: dict[str, Any]
) -> list[Prediction]:
    """Each candidate is predicted once, and kept on disk under a key of all that went into it."""
    arrays = events.event_id, events.truth, events.geometry.xyz, events.offsets, *events.pulses
    code = [path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))]
    common = digest(*code, *(np.ascontiguousarray(array).data for array in arrays))
    devices, found = choose_devices(options["device"]), []
    how = (
        common,
        rotations,
        options["seed"],
        devices,
        choose_precision(options["precision"], devices[0]),
    )
    for number, member in enumerate(candidates, 1):
        if member.is_table:
            found.append(_look_up(member, events))
            continue
        path = None
        # Code in a notebook cell can change unseen, so it is never cached.
        with suppress(KitError, OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            own = {*own_code(member.model), *IMPORTED}
            beside = sorted({py for file in own for py in Path(file).parent.glob("*.py")})
            files = (file.read_bytes() for file in [member.path, *beside])
            key = digest(repr((how, member.pulses, member.draws)).encode(), *files)
            with np.load(path := cache_folder() / f"vectors-{key}.npz") as saved:
                found.append(Prediction(*(saved[name][()] for name in Prediction._fields)))
                continue
        announce(f"Predicting {len(events):,} events, {number} of {len(candidates)}: {member.name}")
        found.append(_predict(replace(member, lengths=None), events, rotations, options))
        with suppress(OSError):
            if path:
                with writing(path) as temporary, temporary.open("wb") as out:
                    np.savez(out, **found[-1]._asdict())
    return found


class Lab:
    """Candidates' vectors on two held-out batches: `fit` decides, and `report` gives the scores.

    `vectors[part]` is (candidates, events, 3) and `truth[part]` is (events, 3). Of named `batches`,
    the last reports and the others fit.
    """

    def __init__(
        self,
        files: Files | list[Member],
        data: Data = None,
        *,
        caps: Iterable[int] | None = None,
        draws: int = DRAWS,
        rotations: bool = False,
        batches: BatchIds | None = None,
        events: int | None = None,
        precision: str = "auto",
        device: str = "auto",
        seed: int = 0,
    ) -> None:
        require_positive(events=events)
        given: Any = files
        ready = isinstance(files, list) and files and isinstance(files[0], Member)
        self.candidates: list[Member] = (
            list(given) if ready else load_candidates(given, caps, draws)
        )
        self.data, self.rotations = open_data(data), rotations
        _, fit, report = split(self.data, [s for c in self.candidates for s in c.model.trained_on])
        if batches is not None:
            *others, last = select(self.data, batches).batches
            if not others:
                raise KitError("Name two or more batches: the last reports, the others fit.")
            fit, report = select(self.data, others), select(self.data, last)
        self.parts, learners = {"fit": fit, "report": report}, Ensemble(self.candidates).learners
        self.warnings = leaks(self.data, fit, learners)
        self.warnings += leaks(
            self.data, report, learners | {"The blend": [fit.sampled(self.data)]}
        )
        for warning in self.warnings:
            print(warning)

        options = {"precision": precision, "device": device, "seed": seed}
        self.truth, self._lines, self._predictions = {}, {}, {}
        for name, part in self.parts.items():
            held = part.read(self.data, events)
            self.truth[name], self._lines[name] = held.truth, line_fit(held)
            self._predictions[name] = _predict_all(self.candidates, held, rotations, options)
        self.line_fit = score(self._lines["report"], self.truth["report"])
        for i, candidate in enumerate(self.candidates):
            if candidate.model.card.get("own_scale"):
                curve = fit_lengths(self._predictions["fit"][i].vectors, self.truth["fit"])
                self.candidates[i] = replace(candidate, lengths=curve)
        self.vectors = {
            name: np.stack([self.candidates[i].scaled(p.vectors) for i, p in enumerate(found)])
            for name, found in self._predictions.items()
        }
        self.names = [candidate.name for candidate in self.candidates]
        self.seconds = np.array([p.seconds_per_million for p in self._predictions["fit"]])
        self._stages: dict[float, list[Stage]] = {}

    def __repr__(self) -> str:
        fit, report = (f"{p} ({len(self.truth[name]):,} events)" for name, p in self.parts.items())
        return (
            f"{len(self.names)} candidates on {self.data}: fitting on {fit}, reporting on {report}."
        )

    def table(self) -> pd.DataFrame:
        """Each candidate on the report batch. Spread is that of single draws' scores."""
        rows, truth = [], self.truth["report"]
        for vectors, draws, _ in self._predictions["report"]:
            result = score(vectors, truth)
            gain = {"gain from averaging": draws.mean() - result, "spread": draws.std()}
            azimuth, zenith = np.abs(np.subtract(to_angles(vectors), to_angles(truth)))
            around = np.minimum(azimuth, 2 * np.pi - azimuth)
            angles = {"azimuth error": around.mean(), "zenith error": zenith.mean()}
            rows.append({"score": result, **gain, **angles})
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
                raise KitError(f"The fastest candidate needs {min(self.seconds):.0f} s a million.")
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
        for (members, weights, _), leaving in zip(stages, _eliminated(stages), strict=True):
            rows[len(members)] = {
                part: score(blended(weights, vectors[members]), self.truth[part])
                for part, vectors in self.vectors.items()
            } | {"least valuable": self.names[leaving]}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("members")

    def ensemble(
        self, method: str = "powell", keep: int = KEEP, seconds_per_million: float = np.inf
    ) -> Ensemble:
        """The best `keep` candidates that fit into the time, mixed by `method`.

        Where the evidence is too thin for weights, it is their plain mean; and where the blend
        loses to a single candidate on the report batch, it is that one. Either is announced.
        """
        ensemble = self._fit(method, keep, seconds_per_million)
        if method != "mean" and len(ensemble.members) > 1:
            plain = self._fit("mean", keep, seconds_per_million)
            gain, within = interval(self._errors(plain, "fit") - self._errors(ensemble, "fit"))
            extreme = max(np.abs(row).sum() for row in ensemble.weights) > 2
            if len(self.truth["fit"]) < FEWEST_EVENTS or (extreme and gain < 2 * within):
                print("The events are too few to tell these members' weights: taking the mean.")
                ensemble = plain
        usable = [
            c
            for c, s in zip(self.candidates, self.seconds, strict=True)
            if s <= seconds_per_million
        ]
        alone = [Ensemble([member], [[1.0]], rotations=self.rotations) for member in usable]
        best = min(alone, key=lambda single: self._errors(single).mean())
        if self._errors(ensemble).mean() > self._errors(best).mean():
            print(f"The blend loses to its best member: taking {best.members[0].name} alone.")
            ensemble = best
        networks = [single for single in alone if single.networks]
        if networks and not ensemble.networks:  # for the events that the tables lack
            ensemble.members += min(networks, key=lambda one: self._errors(one).mean()).members
            ensemble.weights = [*ensemble.weights, [*ensemble.weights[-1], 0.0]]
            ensemble.combiner = None
        ensemble.fitted_on = self.parts["fit"].sampled(self.data, 256)
        if len(self.truth["fit"]) >= FEWEST_EVENTS and not ensemble.has_own_sky:
            ensemble.calibration = calibrate(self.mixed(ensemble, "fit"), self.truth["fit"])
        return ensemble

    def _fit(self, method: str, keep: int, seconds_per_million: float = np.inf) -> Ensemble:
        require_one_of("method", method, METHODS)
        require_positive(keep=keep, seconds_per_million=seconds_per_million)
        stages = [
            stage
            for stage in self.stages(seconds_per_million)
            if len(stage.members) <= keep
            and self.seconds[stage.members].sum() <= seconds_per_million
        ]
        order = _eliminated(stages)[::-1]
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
        return ensemble

    def mixed(self, ensemble: Ensemble, part: str = "report") -> np.ndarray:
        """The ensemble's vectors on the "fit" or the "report" batch."""
        rows = [self.candidates.index(member) for member in ensemble.members]
        vectors = self.vectors[part][rows]
        mixed = ensemble.mix(np.where(vectors.any(axis=2, keepdims=True), vectors, np.nan))
        return np.where(mixed.any(axis=1, keepdims=True), mixed, 1e-6 * self._lines[part])

    def _errors(self, ensemble: Ensemble, part: str = "report") -> np.ndarray:
        return angular_error(self.mixed(ensemble, part), self.truth[part])

    def methods(self, keep: int = KEEP) -> pd.DataFrame:
        """Every way of mixing on the report batch, against Powell's weights event by event.

        Pairing matters: two scores each uncertain by 0.01 can differ by a certain 0.001.
        """
        ensembles = {method: self._fit(method, keep) for method in METHODS}
        ensembles["best single"] = self._fit("powell", keep=1)
        errors = {name: self._errors(ensemble) for name, ensemble in ensembles.items()}
        rows = [(e.mean(), *interval(e - errors["powell"])) for e in errors.values()]
        return pd.DataFrame(rows, list(errors), ["score", "minus powell", "95% within"])


def _eliminated(stages: list[Stage]) -> list[int]:
    """The member that is dropped after each stage; the last stage's one member closes the list."""
    sets = [*(set(stage.members) for stage in stages), set()]
    return [(before - after).pop() for before, after in pairwise(sets)]


@dataclass
class Blend:
    """What `blend` wrote, and the lab in which it chose."""

    folder: Path
    ensemble: Ensemble
    lab: Lab | None  # None where there were no events to fit on

    def __repr__(self) -> str:
        members, lab = self.ensemble.members, self.lab
        weighted = zip(members, self.ensemble.weights[-1], strict=True)
        lines = [f"  {member.name:<36} weight {weight:6.3f}" for member, weight in weighted]
        if lab is None:
            head = (
                "There are no labelled real events to calibrate these members' lengths on, so "
                "their UNIT vectors are averaged, unfitted and unscored."
            )
        else:
            for i, member in enumerate(members):
                vectors = lab.vectors["report"][lab.candidates.index(member)]
                lines[i] += f"   alone {score(vectors, lab.truth['report']):.4f}"
            result = score(lab.mixed(self.ensemble), lab.truth["report"])
            held = "Score" if lab.warnings else "Held-out score"
            lines.append(f"{held} of the blend: {result:.4f} rad on {lab.data}.")
            lines[-1] += f" The line fit has {lab.line_fit:.4f}."
            if result >= lab.line_fit:
                lines.append("WARNING: the blend is no better than the line fit.")
            head = str(lab)
        return "\n".join([head, *lines, f"Wrote {self.folder}"])


def blend(
    files: Files,
    data: Data = None,
    *,
    out: PathLike,
    keep: int = KEEP,
    method: str = "powell",
    seconds_per_million: float = np.inf,
    **options: Any,
) -> Blend:
    """Choose and weigh members on one held-out batch, and score them on another.

    `options` go to the `Lab`: caps, draws, rotations, batches, events, precision, device, seed.
    """
    require_one_of("method", method, METHODS)
    require_positive(keep=keep, seconds_per_million=seconds_per_million)
    caps = options.pop("caps", None)
    candidates = load_candidates(files, caps, options.pop("draws", DRAWS))
    largest = {c.path: c for c in candidates}  # each file's caps come in rising order
    models = candidates if caps is not None else list(largest.values())
    folder = open_data(data) if data is not None or find_data() else None
    out = output_folder(
        out, "blend", folder.path if folder else None, *(c.path for c in candidates)
    )
    # A model that learnt from real events cannot be calibrated or weighed on simulated ones.
    learnt = [s.data for m in models if m.model.card.get("own_scale") for s in m.model.trained_on]
    if COMPETITION in learnt and not (folder and not folder.simulated and folder.has_labels):
        if len(models) > keep:
            raise KitError(f"With no real labels to choose by, name at most {keep} models.")
        lab, ensemble = None, average(models, options.get("rotations", False))
    else:
        lab = Lab(candidates, folder, **options)
        ensemble = lab.ensemble(method, keep, seconds_per_million)
    return Blend(save_ensemble(ensemble, out), ensemble, lab)
