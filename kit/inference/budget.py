"""Run an ensemble on one file's events, for as long as the time allows.

The work is done in order of worth: one draw of the most valuable member, of the next, and so on,
then further draws and rotations. Wherever the deadline falls, what is cut is what mattered least,
and no guess about the pace can drop something that would have fitted. The line fit does the rest.
"""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kit.data.events import Events
from kit.directions import GUESS, has_direction
from kit.ensemble.mix import Ensemble
from kit.models.linefit import line_fit_or_zero

if TYPE_CHECKING:
    from kit.inference.predict import View

TRIAL_SHARE = 0.04  # of a file's time, to measure one member's pace; its answers are kept


@dataclass
class Tally:
    """What one member did, counted in events."""

    member: str
    answered: int = 0
    dropped: int = 0
    not_finite: int = 0
    extra_views: int = 0
    extra_views_dropped: int = 0
    seconds: float = 0.0


class Answer(NamedTuple):
    vectors: np.ndarray  # (events, 3); a fallback row has next to no length
    members: np.ndarray  # (members, events, 3); NaN where one gave no answer


class Team:
    """An ensemble that is ready to run, with its counts over all files so far."""

    def __init__(self, ensemble: Ensemble, **options: Any) -> None:
        self.ensemble, self.runners = ensemble, []
        self.tallies = [Tally(member.name) for member in ensemble.members]
        self.line_fit_rows = self.guessed_rows = 0
        for member in ensemble.members:
            from kit.inference.predict import Runner  # the line fit alone needs no torch

            self.runners.append(Runner(member.model, member.pulses, **options))

    def answer(self, events: Events, deadline: float = np.inf) -> Answer:
        """A direction for every event, by the `time.monotonic()` deadline."""
        fallback = line_fit_or_zero(events)
        members = np.zeros((0, len(events), 3), np.float32)
        if self.runners:
            members = _Work(self, events, deadline).do()
        vectors = self.ensemble.mix(members)
        unanswered, has_line = ~has_direction(vectors), has_direction(fallback)
        vectors[unanswered] = 1e-6 * np.where(has_line[:, None], fallback, GUESS)[unanswered]
        self.line_fit_rows += int((unanswered & has_line).sum())
        self.guessed_rows += int((unanswered & ~has_line).sum())
        return Answer(vectors, members)


class _Work:
    """One file's passes, each a member and a view, with the rows that it has yet to answer."""

    def __init__(self, team: Team, events: Events, deadline: float) -> None:
        from kit.inference.predict import Average, View, views

        self.team, self.deadline, self.first = team, deadline, View()
        kinds = {runner.inputs.selection: runner.inputs for runner in team.runners}
        late = time.monotonic() >= deadline  # then nothing will run, and nothing need be prepared
        candidates = {
            k: events if late else inputs.candidates(events) for k, inputs in kinds.items()
        }
        self.events = [candidates[runner.inputs.selection] for runner in team.runners]
        self.averages = [Average(len(events)) for _ in team.runners]
        self.waiting = {
            (index, view): team.runners[index].rows(self.events[index], view)
            for index, member in enumerate(team.ensemble.members)
            for view in views(member.draws, team.ensemble.rotations)
        }

    def do(self) -> np.ndarray:
        leader = self._leader()
        for index, view in sorted(self.waiting, key=lambda p: (p[1], p[0] != leader, p[0])):
            self._run(index, view, self.deadline)
            if len(self.waiting[index, view]):
                break
        for (index, view), rows in self.waiting.items():
            if view == self.first:
                self.team.tallies[index].dropped += len(rows)
            else:
                self.team.tallies[index].extra_views_dropped += len(rows)
        pairs = zip(self.team.ensemble.members, self.averages, strict=True)
        return np.stack([member.scaled(average.vectors) for member, average in pairs])

    def _leader(self) -> int:
        """The most valuable member whose pace can cover the file, or else the fastest.

        Any network on every event beats a better one on a few events and the line fit on the rest.
        """
        needs = []
        for index, runner in enumerate(self.team.runners if self.deadline < np.inf else []):
            lengths = np.minimum(self.events[index].counts, runner.pulses)
            began = time.monotonic()
            self._run(index, self.first, began + TRIAL_SHARE * (self.deadline - began))
            needs.append(lengths[self.waiting[index, self.first]].sum() * runner.seconds_per_token)
            if needs[-1] < self.deadline - time.monotonic():
                return index
        return int(np.argmin(needs)) if needs else 0

    def _run(self, index: int, view: "View", until: float) -> None:
        tally, began = self.team.tallies[index], time.monotonic()
        waiting = self.waiting[index, view]
        rows, vectors = self.team.runners[index].run(
            self.events[index], view, waiting, until, self.deadline
        )
        self.averages[index].add(rows, vectors)
        self.waiting[index, view] = np.setdiff1d(waiting, rows, assume_unique=True)
        if view == self.first:
            finite = int(np.isfinite(vectors).all(axis=1).sum())
            tally.answered += finite
            tally.not_finite += len(rows) - finite
        else:
            tally.extra_views += len(rows)
        tally.seconds += time.monotonic() - began
