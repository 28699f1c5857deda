"""The one loop from `Events` to vectors, for a model or an ensemble, with or without a deadline.

Events go through in chunks. Threads build a chunk's batches, once for all members that share their
inputs, while the devices work. The members take their turns in order of worth: one draw of the most
valuable, of the next, and so on, then further draws and rotations. Wherever a deadline falls, what
is cut is what mattered least. Once that has happened, the events that the first member takes for
background go to the back of the others' queues. The line fit answers those that no member reached.

torch is imported where it is used, since the line fit alone needs none.
"""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kit import environment
from kit.data.events import Events, checked
from kit.data.fits import line_fit_or_zero
from kit.directions import GUESS, has_direction, turn
from kit.ensemble.ensemble import Ensemble, Weights, load_ensemble
from kit.environment import Device, ahead
from kit.errors import KitError, announce, require_positive
from kit.inference.replicas import Queue, Replicas, Stall

if TYPE_CHECKING:
    from kit.ensemble.sky import Sky
    from kit.models.base import Model

STALL_SECONDS = 300  # under a deadline, no batch is waited for longer than this
BACKGROUND = 0.7  # the chance above which a second opinion is worth least
TRIAL_SHARE = 0.04  # of a chunk's time, to measure one member's pace; its answers are kept


@dataclass
class Tally:
    """What one member did, counted in events."""

    member: str
    answered: int = 0
    dropped: int = 0  # for want of time, or because it stalled
    not_finite: int = 0
    failed: int = 0  # in batches that raised an error
    missing: int = 0  # from a table
    extra_views: int = 0
    extra_views_dropped: int = 0
    seconds: float = 0.0
    error: str | None = None  # the first
    stalled: float = 0.0  # the most seconds for which one of its batches was awaited in vain


class Answer(NamedTuple):
    vectors: np.ndarray  # (events, 3); a fallback row has next to no length
    members: np.ndarray  # (members, events, 3); NaN where one gave no answer
    draws: np.ndarray  # (draws, members, events, 3), unturned and as the models gave them
    sky: "Sky | None" = None  # if it was asked for, and the weights have one


class SomeRows(NamedTuple):
    """Stands in a queue for part of a batch."""

    whole: Future
    rows: np.ndarray

    def result(self) -> Any:
        return self.whole.result()[self.rows]

    def cancel(self) -> None:
        self.whole.cancel()


class Predictor:
    """An ensemble that is ready to run, with its counts so far. `strict` raises members' errors.

    With `triage`, members that can tell background are asked to, in case time runs short.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        seed: int = 0,
        strict: bool = False,
        sky: bool = False,
        triage: bool = False,
        **options: Any,
    ) -> None:
        self.ensemble, self.seed, self.strict, self.wants_sky = ensemble, seed, strict, sky
        self.tallies = [Tally(member.name) for member in ensemble.members]
        self.line_fit_rows = self.guessed_rows = self.unstacked_rows = 0
        self.stacked = ensemble.stack.model.inputs.members if ensemble.stack else 0
        self.replicas: dict[int, Replicas] = {}  # of each member that is a network, by its position
        self.further: dict[int, int] = {}  # how many columns some give after their vectors
        for index, member in enumerate(ensemble.members):
            if member.is_table:
                continue
            self.replicas[index] = replicas = Replicas(member.model, **options)
            if index < self.stacked:
                replicas.method, self.further[index] = "evidence", member.model.evidence_width
            elif member.has_sky and (triage or (sky and not ensemble.calibration)):
                replicas.method, self.further[index] = "distribution", member.model.head.size - 3
        self.hurried = False  # the latest chunk could not be finished
        self.turns = 6 if ensemble.rotations else 1
        self.draws = max((member.draws for member in ensemble.members), default=1)

    @property
    def tokens(self) -> int:
        """Batches are built for the member that takes the largest; the others split them."""
        return max(replicas.tokens for replicas in self.replicas.values())

    def answer(self, events: Events, deadline: float = np.inf, later: int = 0) -> Answer:
        """A direction for every event, leaving `later` events their share of the time that there
        is until the `time.monotonic()` deadline."""
        shape = (len(self.tallies), len(events), 3)
        members = np.full(shape, np.nan, np.float32)
        draws = np.full((self.draws, *shape), np.nan, np.float32)
        skies = {
            index: np.full((len(events), width), np.nan, np.float32)
            for index, width in self.further.items()
            if index >= self.stacked
        }
        if self.replicas:
            self._fill(members, draws, skies, events, deadline, later)
        for index, member in enumerate(self.ensemble.members):
            if member.is_table:
                draws[0, index] = member.model.look_up(events.event_id)
                members[index] = member.scaled(draws[0, index])
                held = int(np.isfinite(draws[0, index, :, 0]).sum())
                self.tallies[index].answered += held
                self.tallies[index].missing += len(events) - held
        vectors = self.ensemble.mix(members)
        if len(unanswered := np.flatnonzero(~has_direction(vectors))):
            lines = line_fit_or_zero(events[unanswered])
            has_line = has_direction(lines)
            vectors[unanswered] = 1e-6 * np.where(has_line[:, None], lines, GUESS)
            self.line_fit_rows += int(has_line.sum())
            self.guessed_rows += int((~has_line).sum())
        sky = self.ensemble.sky(vectors, skies) if self.wants_sky else None
        return Answer(vectors, members, draws, sky)

    def _fill(
        self,
        members: np.ndarray,
        draws: np.ndarray,
        skies: dict[int, np.ndarray],
        events: Events,
        deadline: float,
        later: int,
    ) -> None:
        aligned = {}
        for model in (member.model for member in self.ensemble.networks):
            if _reading(model) not in aligned:
                aligned[_reading(model)] = model.inputs.aligned(events, model.learnt_on)
        # Enough events for some dozens of batches, and so a bounded amount of memory.
        workers = max(len(replicas.devices) for replicas in self.replicas.values())
        size = max(self.tokens * workers // self.turns, 500)
        chunks = [slice(start, start + size) for start in range(0, len(events), size)]
        # Each feature set has threads of its own, so that one that stalls holds up no other.
        names = {member.model.inputs.features for member in self.ensemble.networks}
        pools = {name: ThreadPoolExecutor(environment.builders()) for name in names}
        try:
            with closing(ahead(partial(self._plan, aligned, pools, deadline), chunks)) as plans:
                bar = environment.progress_bar(chunks, unit_scale=size, unit="event", delay=2)
                for chunk, plan in zip(bar, plans, strict=True):
                    count = len(events.event_id[chunk])
                    share = count / (len(events) - chunk.start + later)
                    views, further = self._run(plan, count, share, deadline)
                    for index, columns in skies.items():
                        columns[chunk] = further[index][0]
                    draws[:, :, chunk], seen = views[0], np.isfinite(views[..., :1]).sum((0, 1))
                    means = np.nansum(views, axis=(0, 1)) / np.where(seen, seen, np.nan)
                    for index, member in enumerate(self.ensemble.members):
                        members[index, chunk] = member.scaled(means[index])
        finally:
            stalled = any(replicas.busy for replicas in self.replicas.values())
            for pool in pools.values():
                pool.shutdown(wait=not stalled, cancel_futures=True)

    def _plan(
        self, aligned: dict[Any, Events], pools: dict[str, Any], deadline: float, chunk: slice
    ) -> dict[tuple[int, int, int], tuple[Queue, np.ndarray]]:
        """Start building a chunk's batches: for each turn, draw and member, a queue and lengths."""
        from kit.data.batches import length_sorted_batches, make_batch

        shown, queues, plan = {}, {}, {}
        late = time.monotonic() >= deadline  # then nothing will run, and nothing need be built
        for sixths, draw, index in product(range(self.turns), range(self.draws), self.replicas):
            member = self.ensemble.members[index]
            inputs, cap = member.model.inputs, member.pulses
            if draw >= (1 if inputs.selection == "earliest" else member.draws):
                continue
            reading = _reading(member.model), inputs.selection
            if (reading, 0) not in shown:
                events = aligned[reading[0]][chunk]
                shown[reading, 0] = events if late else inputs.candidates(events)
            if (reading, sixths) not in shown:
                shown[reading, sixths] = shown[reading, 0].turned(sixths)
            events, key = shown[reading, sixths], (reading, sixths, draw, inputs.features, cap)
            lengths = np.minimum(events.counts, cap)
            if key not in queues:
                # A further draw is news only for the events over the cap.
                rows = np.flatnonzero(events.counts > (cap if draw else 0))
                build = partial(make_batch, events, inputs, cap=cap, seed=self.seed, draw=draw)
                cut = [rows[batch] for batch in length_sorted_batches(lengths[rows], self.tokens)]
                if deadline == np.inf:  # longest first, so that no worker is left alone with it
                    cut.reverse()
                start = partial(pools[inputs.features].submit, build, labels=False)
                queues[key] = [(rows, Future() if late else start(rows)) for rows in cut]
            plan[sixths, draw, index] = deque(queues[key]), lengths
        return plan

    def _run(
        self,
        plan: dict[tuple[int, int, int], tuple[Queue, np.ndarray]],
        count: int,
        share: float,
        deadline: float,
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """One chunk, in its share of the time left: (turns, draws, members, events, 3) vectors,
        and the first draw's (turns, events, columns) of each member that gives further columns."""
        views = np.full((self.turns, self.draws, len(self.tallies), count, 3), np.nan, np.float32)
        further = {
            index: np.full((self.turns, count, width), np.nan, np.float32)
            for index, width in self.further.items()
        }
        until = time.monotonic() + share * (deadline - time.monotonic())

        def take_turn(sixths: int, draw: int, index: int, time_share: float = 1) -> None:
            nonlocal until
            replicas, tally, began = self.replicas[index], self.tallies[index], time.monotonic()
            queue = plan[sixths, draw, index][0]
            if replicas.busy or began >= until or not queue:
                return
            patience = (deadline - began) / sum(not other.busy for other in self.replicas.values())
            patience = min(patience, STALL_SECONDS) if deadline < np.inf else np.inf
            for rows, output in replicas.run(
                queue, began + time_share * (until - began), deadline, patience
            ):
                if index in further and isinstance(output, np.ndarray):
                    if not draw:
                        further[index][sixths, rows] = output[:, 3:]
                    output = output[:, :3]
                vectors = self._count(tally, len(rows), output, extra=sixths + draw > 0)
                views[sixths, draw, index, rows] = turn(vectors, -60 * sixths)
            tally.seconds += time.monotonic() - began
            if replicas.busy:  # the time that it wasted is taken from all chunks, not from this one
                until = time.monotonic() + share * (deadline - time.monotonic())

        # Any network on every event beats a better one on a few, and the line fit on the rest. So
        # the first is the most valuable member whose pace can cover the chunk, or else the fastest.
        needs = {}
        for index, replicas in self.replicas.items() if deadline < np.inf else []:
            if len(replicas.paces) < 3:
                take_turn(0, 0, index, TRIAL_SHARE)
            queue, lengths = plan[0, 0, index]
            if replicas.paces and not replicas.busy:
                tokens = sum(lengths[rows].sum() for rows, _ in queue)
                needs[index] = tokens * np.median(replicas.paces) / len(replicas.devices)
                if needs[index] < until - time.monotonic():
                    needs[index] = 0
                    break
        first = min(needs, key=needs.__getitem__, default=min(self.replicas))
        turns = sorted(plan, key=lambda key: (key[:2], key[2] != first))
        take_turn(*turns[0])
        if self.hurried and first in further and first >= self.stacked:
            background = further[first][0, :, -1] > BACKGROUND
            put_off = [_take_out(plan[key][0], background) for key in turns[1:]]
            for key, batches in zip(turns[1:], put_off, strict=True):
                take_turn(*key)
                plan[key][0].extend(batches)
        for key in turns[1:]:
            take_turn(*key)
        self.hurried = time.monotonic() >= until

        for (sixths, draw, index), (queue, _) in plan.items():
            for rows, batch in queue:
                batch.cancel()
                if sixths + draw:
                    self.tallies[index].extra_views_dropped += len(rows)
                else:
                    self.tallies[index].dropped += len(rows)
        if self.ensemble.stack:
            evidence = np.stack([further[index] for index in range(self.stacked)], axis=2)
            self._stack(self.ensemble.stack.model, evidence, views)
        return views, further

    def _stack(self, model: "Model", evidence: np.ndarray, views: np.ndarray) -> None:
        """Put the stack's answer in the place of its members', wherever all of them gave one."""
        import torch

        for sixths, values in enumerate(evidence):
            rows = np.flatnonzero(np.isfinite(values).all(axis=(1, 2)))
            with torch.no_grad():
                vectors = model(torch.from_numpy(values[rows])).numpy()
            rows, vectors = rows[good := has_direction(vectors)], vectors[good]
            views[sixths, 0][: self.stacked, rows] = turn(vectors, -60 * sixths)
            self.unstacked_rows += 0 if sixths else len(values) - len(rows)

    def _count(
        self, tally: Tally, events: int, output: np.ndarray | BaseException, extra: bool
    ) -> np.ndarray:
        """Enter one batch in a member's tally. Returns its vectors, NaN where they are no use."""
        if isinstance(output, np.ndarray) and output.shape != (events, 3):
            output = KitError(f"A model must return (events, 3), not {output.shape}.")
        if isinstance(output, np.ndarray):
            finite = np.isfinite(output).all(axis=1)
            if extra:
                tally.extra_views += events
            else:
                tally.answered += int(finite.sum())
                tally.not_finite += int((~finite).sum())
            return np.where(finite[:, None], output, np.nan)
        if self.strict:
            raise output
        if isinstance(output, Stall):
            tally.stalled = max(tally.stalled, *output.args)
            tally.extra_views_dropped += events if extra else 0
            tally.dropped += 0 if extra else events
        else:
            tally.error = tally.error or f"{type(output).__name__}: {output}".splitlines()[0]
            tally.failed += 0 if extra else events
        return np.full((events, 3), np.nan)

    @property
    def stand_ins(self) -> list[str]:
        """A sentence on the events that no member answered, if there are any."""
        count = self.line_fit_rows + self.guessed_rows if self.tallies else 0
        note = f"No member answered {count:,} events; the line fit or a guess stood in."
        return [note] if count else []

    @property
    def problems(self) -> list[str]:
        """A sentence for each way in which a member has let events down."""
        found = []
        for index, tally in enumerate(self.tallies):
            if tally.missing:
                found.append(f"{tally.member} has no answer for {tally.missing:,} events.")
            if not (replicas := self.replicas.get(index)):
                continue
            found += [f"{tally.member} had to leave {d}: {why}" for d, why in replicas.lost.items()]
            if tally.error:
                found.append(f"{tally.member} failed on {tally.failed:,} events: {tally.error}")
            if tally.not_finite:
                found.append(
                    f"{tally.member} gave no finite answer to {tally.not_finite:,} events."
                )
            if tally.stalled > 1 or (tally.stalled and replicas.busy and not replicas.paces):
                found.append(
                    f"{tally.member} stalled: a batch was given up after {tally.stalled:.1f} s."
                )
        if count := self.unstacked_rows:
            found.append(f"The stack left {count:,} events to the mean of those that answered.")
        return found


def _take_out(queue: Queue, unwanted: np.ndarray) -> Queue:
    """Remove these events from a queue's batches, and return a queue of them."""
    batches, taken = list(queue), Queue()
    queue.clear()
    for rows, batch in batches:
        for target, wanted in [(queue, ~unwanted[rows]), (taken, unwanted[rows])]:
            if wanted.any():
                target.append((rows[wanted], SomeRows(batch, np.flatnonzero(wanted))))
    return taken


def _reading(model: "Model") -> tuple[str | None, bool, bool]:
    """Models that agree in this are given the same aligned events."""
    return model.detector, model.inputs.base == "published", model.inputs.base == "sensor"


def predict(
    model: Weights,
    events: Events,
    draws: int | None = None,
    precision: str = "auto",
    *,
    pulses: int | None = None,
    rotations: bool = False,
    device: Device = "auto",
    seed: int = 0,
    tokens: int | None = None,
) -> np.ndarray:
    """(events, 3) in the events' order, not normalised; zero for an event without pulses.

    `model` is a model, an ensemble, or the path of either. An event over the cap `pulses` (default:
    the model's largest) is averaged over `draws` random samples (default: one, or as an ensemble
    says). With `rotations`, all are averaged over six turns of the hexagonal detector.
    """
    require_positive(draws=draws, pulses=pulses)
    if not isinstance(events, Events):
        raise KitError(
            f"kit.predict takes a model and then Events, not {type(events).__name__}. "
            'Read some with kit.open_data(folder).batch("test", 661).'
        )
    ensemble = load_ensemble(model)
    alone = ensemble.alone and ensemble is not model
    members = [
        m
        if m.is_table
        else replace(m, pulses=pulses or m.pulses, draws=draws or (1 if alone else m.draws))
        for m in ensemble.members
    ]
    for member in members:
        if not member.is_table and member.pulses > (most := member.model.inputs.max_pulses):
            raise KitError(f"{member.path.stem} takes at most {most} pulses, not {pulses}.")
    events, note = checked(events)
    ensemble = replace(ensemble, members=members, rotations=rotations or ensemble.rotations)
    predictor = Predictor(ensemble, seed, alone, precision=precision, device=device, tokens=tokens)
    answer = predictor.answer(events)
    for text in filter(None, [note, *predictor.problems]):
        announce(text)
    return np.where(events.counts[:, None] > 0, answer.members[0] if alone else answer.vectors, 0)
