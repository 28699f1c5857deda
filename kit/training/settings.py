"""How a run trains."""

from dataclasses import dataclass

from kit.errors import KitError, require_one_of, require_positive

SCHEDULES = ("linear", "one-cycle", "plateau", "constant")


@dataclass(frozen=True)
class Settings:
    steps: int | None = None  # the schedule's length in optimiser steps...
    minutes: float | None = None  # ...or, without steps, in training time
    loss: str = "vector-norm"
    step_events: int = 512  # batches accumulate until a step has at least this many events
    tokens: int | None = None  # pulses per batch; by default, what suits the device
    optimizer: str = "adamw"
    learning_rate: float = 1e-3
    schedule: str = "linear"
    weight_decay: float = 0.01
    clip: float = 3.0
    ema: float = 0.99  # decay of the averaged weights, which are the ones validated and saved
    validations: int = 10
    validation_events: int | None = None  # by default, as many as the device can afford
    frozen: float = 0.3  # of a grown model's schedule, the share that trains only its new part...
    thawed_rate: float = 0.3  # ...and the factor on the learning rate from then on
    seed: int = 0

    def __post_init__(self) -> None:
        names = ["steps", "minutes", "step_events", "tokens", "learning_rate", "clip"]
        names += ["validations", "validation_events", "thawed_rate"]
        require_positive(**{name: getattr(self, name) for name in names})
        require_one_of("optimizer", self.optimizer, ("adamw", "muon"))
        require_one_of("schedule", self.schedule, SCHEDULES)
        if not (0 <= self.ema < 1 and 0 <= self.frozen <= 1):
            raise KitError("ema must be from 0 to below 1, and frozen from 0 to 1.")
        if min(self.seed, self.weight_decay) < 0:
            raise KitError("seed and weight_decay cannot be negative.")
