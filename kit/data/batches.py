"""From ragged events to padded tensors: sample the pulses, sort by length, cut by a budget."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import InitVar, dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kit.data.events import Events, checked, pick
from kit.data.features import Inputs, pulse_features
from kit.data.folder import Data, open_data
from kit.data.sensors import first_light, resplit
from kit.data.splits import BatchIds, select, split
from kit.environment import CPU_TOKENS, GPU_TOKENS, Device, ahead, builders, jit, jitable
from kit.errors import KitError, announce, require_one_of, require_positive

MOST_PADDING = 0.1  # of the budget; beyond it, starting another batch costs less
AHEAD = 8  # batches or steps built in advance, so that a slow one does not hold up the device
MOST_REPEATS = 1_000  # of one item in a pass over the data

Augment = Callable[[Any, np.random.Generator], Any]


class Batch:
    """Padded items of any kind. Subclasses are dataclasses of tensors with a row for each item."""

    features: Tensor
    lengths: Tensor
    shortest: int  # no length is less, which is known without waiting for a GPU

    def __len__(self) -> int:
        return self.features.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({tuple(self.features.shape)} on {self.features.device})"

    @property
    def padded(self) -> bool:
        return self.shortest < self.features.shape[1]

    @property
    def mask(self) -> Tensor:
        """(items, length), true where there is no padding."""
        places = torch.arange(self.features.shape[1], device=self.features.device)
        return places < self.lengths[:, None]

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: Device) -> Self:
        """A copy on the device. The host does not wait for it to reach a GPU."""
        if torch.device(device).type == "cuda" and self.features.is_cpu:
            return self._map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
        return self._map(lambda tensor: tensor.to(device, copy=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(changed, name, change(value))
            elif isinstance(value, dict):
                setattr(changed, name, {key: change(tensor) for key, tensor in value.items()})
        return changed


@dataclass(repr=False)
class PulseBatch(Batch):
    """A few events' pulses in time order, then zeros. An event without pulses gets one, of zeros.

    The last three fields are labels: a loss has them, but a model that predicts does not.
    """

    features: Tensor  # (events, pulses, features), named by `Inputs.columns`
    lengths: Tensor  # (events,) pulses shown
    counts: Tensor  # (events,) pulses before sampling
    shortest: InitVar[int] = 0  # not a field, so that an exported program does not depend on it
    direction: Tensor | None = None  # (events, 3)
    unrelated: Tensor | None = None  # (events,) see `Events.unrelated`
    meta: dict[str, Tensor] = field(default_factory=dict)  # (events,) each; see `Events.meta`
    sensor: Tensor | None = field(default=None, kw_only=True)  # (events, pulses) ids

    def __post_init__(self, shortest: int) -> None:
        self.shortest = shortest


torch.export.register_dataclass(PulseBatch, serialized_type_name="kit.PulseBatch")


def make_batch(
    events: Events,
    inputs: Inputs,
    rows: ArrayLike | slice | None = None,
    cap: int | None = None,
    seed: int = 0,
    draw: int = 0,
    device: Device = "cpu",
    labels: bool = True,
) -> PulseBatch:
    """The events `rows` (default: all) with at most `cap` pulses each (default: as in training)."""
    require_positive(cap=cap)
    if not (isinstance(events, Events) and isinstance(inputs, Inputs)):
        raise KitError("make_batch takes Events, and then a model's settings: model.inputs.")
    try:
        rows = pick(len(events), slice(None) if rows is None else rows)
    except IndexError as error:
        raise KitError(f"rows must be positions among {len(events):,} events: {error}.") from error
    if not rows.size or rows.ndim > 1:
        raise KitError("A batch needs a flat list of one event or more.")
    if inputs.selection == "first-light" and not events.one_per_sensor:
        events, rows = inputs.candidates(events[rows]), np.arange(len(rows))
    chosen = sample_pulses(events, rows, cap or inputs.pulses, inputs.selection, seed, draw)
    counts = np.maximum(events.offsets[rows + 1] - events.offsets[rows], 1)
    lengths, sensor = np.minimum(counts, chosen.shape[1]), np.zeros_like(chosen)
    sensor[chosen >= 0] = events.sensor[chosen[chosen >= 0]]
    features, tensor = pulse_features(events, rows, chosen, inputs.features), torch.from_numpy
    batch = PulseBatch(
        tensor(features), tensor(lengths), tensor(counts), int(lengths.min()), sensor=tensor(sensor)
    )
    if labels and events.direction is not None:
        batch.direction = tensor(events.direction[rows].astype(np.float32))
        batch.unrelated = None if events.unrelated is None else tensor(events.unrelated[rows])
        batch.meta = {name: tensor(column[rows]) for name, column in events.meta.items()}
    return batch if device == "cpu" else batch.to(device)


def sample_pulses(
    events: Events,
    rows: np.ndarray,
    cap: int,
    selection: str = "uniform",
    seed: int = 0,
    draw: int = 0,
) -> np.ndarray:
    """A row of pulse positions for each of the events `rows`, in time order, padded with -1.

    The draw is keyed by the seed, the event's id and the draw's number, so an event gets the same
    pulses whichever events stand beside it.
    """
    starts, ends = events.offsets[rows], events.offsets[rows + 1]
    chosen = starts[:, None] + np.arange(min(cap, (ends - starts).max(initial=1)))
    chosen[chosen >= ends[:, None]] = -1
    if selection != "earliest" and (ends - starts > cap).any():
        key = np.uint64((int(seed) * 0x9E3779B97F4A7C15 + int(draw) * 0xD1B54A32D192ED03) % 2**64)
        ranked = selection != "uniform"
        _sample(starts, ends, events.auxiliary, events.event_id[rows], ranked, key, chosen)
    return chosen


@jitable
def _scramble(x: np.uint64) -> np.uint64:
    """SplitMix64: consecutive numbers in, random-looking ones out."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@jit
def _sample(
    starts: np.ndarray,
    ends: np.ndarray,
    auxiliary: np.ndarray,
    event_id: np.ndarray,
    ranked: bool,
    key: np.uint64,
    chosen: np.ndarray,
) -> None:
    """Walk each event over the cap, taking a pulse with chance (still wanted) / (still to come).

    If `ranked`, the auxiliary pulses are spare: they get only the places that the others leave.
    """
    cap = chosen.shape[1]
    for row in range(len(chosen)):
        start, end, spare_left = starts[row], ends[row], 0
        if end - start <= cap:
            continue
        if ranked:
            for pulse in range(start, end):
                spare_left += auxiliary[pulse]
        left = end - start - spare_left
        wanted, spare_wanted = (cap, 0) if left > cap else (left, cap - left)
        state, taken = _scramble(_scramble(np.uint64(event_id[row])) + key), 0
        for pulse in range(start, end):
            state += np.uint64(0x9E3779B97F4A7C15)
            luck = np.int64(_scramble(state) >> np.uint64(32))
            if ranked and auxiliary[pulse]:
                take = luck * spare_left < spare_wanted << 32
                spare_left, spare_wanted = spare_left - 1, spare_wanted - take
            else:
                take = luck * left < wanted << 32
                left, wanted = left - 1, wanted - take
            if take:
                chosen[row, taken] = pulse
                taken += 1


def length_sorted_batches(lengths: np.ndarray, tokens: int) -> list[np.ndarray]:
    """Positions for each batch, shortest items first.

    Padded to its longest item, a batch holds at most `tokens` elements; an item longer than that
    gets a batch to itself. Items of equal length keep their order.
    """
    order = np.argsort(lengths, kind="stable")
    ordered = np.maximum(lengths[order], 1)
    batches, start = [], 0
    while start < len(order):
        candidates = ordered[start : start + tokens // ordered[start]]
        padded = candidates * np.arange(1, len(candidates) + 1)
        fits = (padded <= tokens) & (padded - candidates.cumsum() <= tokens * MOST_PADDING)
        size = max(int(fits.sum()), 1)
        batches.append(order[start : start + size])
        start += size
    return batches


class Part(NamedTuple):
    """One file's items, of any kind, ready to be drawn for training."""

    lengths: np.ndarray  # an item of length 0 is never drawn
    weights: ArrayLike | None  # how often each is drawn in a pass, on average; by default once
    build: Callable[[np.ndarray, int, np.random.Generator], Batch]  # of rows, in a numbered pass


class Plan(NamedTuple):
    """A batch that is not built yet."""

    build: Callable[[], Any]
    items: int
    after: tuple[int, int]  # where the stream goes on: (parts finished, batches done of the next)


def shuffled(
    parts: Sequence[Callable[[], Part]],
    tokens: int,
    seed: int,
    start: tuple[int, int] = (0, 0),
    stop: int | None = None,
) -> Generator[Plan, None, None]:
    """Pass after pass over the parts, until `stop` parts are done. The next loads meanwhile.

    The order depends only on the seed, so a position is all that resuming needs.
    """
    loaders = parts if len(parts) > 1 else [cache(parts[0])]

    def load(visit: int) -> tuple[int, Part]:
        epoch, place = divmod(visit, len(parts))
        return visit, loaders[
            np.random.default_rng([seed, 0, epoch]).permutation(len(parts))[place]
        ]()

    (first, skip), empty = start, 0
    with closing(ahead(load, count(first) if stop is None else range(first, stop))) as loaded:
        for visit, part in loaded:
            cut = _draw(part, tokens, np.random.default_rng([seed, 1, visit]))
            empty = 0 if cut else empty + 1
            if empty > 20 + 2 * len(parts):
                raise KitError("The training data holds nothing to learn from.")
            for done, rows in enumerate(cut[skip:], skip + 1):
                rng = np.random.default_rng([seed, 2, visit, done])
                yield Plan(
                    partial(part.build, rows, visit // len(parts), rng), len(rows), (visit, done)
                )
            skip = 0


def _draw(part: Part, tokens: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A part's items in shuffled batches of similar length."""
    repeats = (part.lengths > 0).astype(int)
    if part.weights is not None:
        weights = np.asarray(part.weights, float)
        if weights.shape != repeats.shape or not ((weights >= 0) & (weights <= MOST_REPEATS)).all():
            raise KitError(
                f"event_weight must give each event a number from 0 to {MOST_REPEATS:,}."
            )
        repeats *= weights.astype(int) + (rng.random(len(weights)) < weights % 1)
    rows = rng.permutation(np.arange(len(repeats)).repeat(repeats))
    # Lengths are rounded up by at most an eighth, so that an item meets others in each pass.
    step = 2 ** np.maximum(np.frexp(part.lengths[rows])[1] - 4, 0)
    cut = length_sorted_batches(-(-part.lengths[rows] // step) * step, tokens)
    return [rows[cut[i]] for i in rng.permutation(len(cut))]


def rotate(events: Events, rng: np.random.Generator) -> Events:
    """Turn the detector and the labels by a random multiple of 60°, the hexagon's symmetry."""
    return events.turned(int(rng.integers(6)))


AUGMENTATIONS = {"rotate": rotate, "resplit": resplit}


def events_part(
    events: Events,
    inputs: Inputs,
    seed: int,
    augment: str | Augment | None,
    weights: ArrayLike | None,
) -> Part:
    """`augment` changes each batch's events before their pulses are selected and sampled."""
    if isinstance(augment, str):
        require_one_of("augmentation", augment, AUGMENTATIONS)
    change = AUGMENTATIONS[augment] if isinstance(augment, str) else augment
    source = events if change else inputs.candidates(events)
    counts = (first_light(source) if inputs.selection == "first-light" else source).counts

    def build(rows: np.ndarray, epoch: int, rng: np.random.Generator) -> PulseBatch:
        if not change:
            return make_batch(source, inputs, rows, seed=seed, draw=epoch)
        changed = change(copy.deepcopy(source[rows], {id(source.geometry): source.geometry}), rng)
        if not isinstance(changed, Events):
            raise KitError(f"augment must return Events, not {type(changed).__name__}.")
        return make_batch(changed, inputs, seed=seed, draw=epoch)

    return Part(np.minimum(counts, inputs.pulses), weights, build)


class Batches:
    """A training set as `PulseBatch`es, shuffled and sorted by length, for a loop of your own.

    `data` is `Events`, or a folder, of which `batches` are used (default: all not held out). Each
    iteration is one pass, in a new order; `seed` makes the orders repeatable. Batches have up to
    `tokens` pulses, and are built ahead. `augment` and `event_weight` are as in `kit.train`.
    """

    def __init__(
        self,
        data: Data | Events,
        inputs: Inputs,
        *,
        batches: BatchIds | None = None,
        tokens: int | None = None,
        augment: str | Augment | None = None,
        event_weight: Callable[[Events], ArrayLike] | None = None,
        seed: int | None = None,
        device: Device = "cpu",
    ) -> None:
        require_positive(tokens=tokens)
        if not isinstance(inputs, Inputs):
            raise KitError("kit.batches needs a model's input settings: pass model.inputs.")
        self.tokens = tokens or (GPU_TOKENS if torch.cuda.is_available() else CPU_TOKENS)
        self.device, self.passes = device, 0
        self.seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed

        def part(read: Callable[[], Events]) -> Part:
            events = inputs.aligned(read())
            weights = event_weight(events) if event_weight else None
            return events_part(events, inputs, self.seed, augment, weights)

        if isinstance(data, Events):
            events, note = checked(data)
            if note:
                announce(note)
            self.parts = [partial(part, lambda: events)]
        else:
            folder = open_data(data)
            chosen = split(folder).train if batches is None else select(folder, batches)
            self.parts = [
                partial(part, partial(chosen.read_batch, folder, n)) for n in chosen.batches
            ]

    def __repr__(self) -> str:
        return f"Batches(from {len(self.parts)} files, of up to {self.tokens:,} pulses)"

    def __iter__(self) -> Iterator[PulseBatch]:
        first, self.passes = self.passes * len(self.parts), self.passes + 1
        plans = shuffled(self.parts, self.tokens, self.seed, (first, 0), first + len(self.parts))
        with (
            closing(plans),
            closing(ahead(lambda plan: plan.build(), plans, builders(), AHEAD)) as built,
        ):
            yield from (batch.to(self.device) for batch in built)


batches = Batches
