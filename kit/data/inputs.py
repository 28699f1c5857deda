"""What a network is shown of an event."""

from dataclasses import dataclass

from kit.data.events import Events
from kit.data.first_light import first_light
from kit.errors import KitError, require_one_of

FEATURE_COUNTS = {"published": 6, "centred": 22, "fitted": 40}
SELECTIONS = ("uniform", "non-auxiliary-first", "first-light")
MAX_CAP = 4_096  # attention and neighbour search grow with the square of this


@dataclass(frozen=True)
class Inputs:
    """A model's input settings, which travel with it in its file."""

    pulses: int = 128  # the cap in training
    max_pulses: int = 256  # the largest cap, and the one at which it predicts by default
    selection: str = "uniform"
    features: str = "centred"  # see kit/data/features.py

    def __post_init__(self) -> None:
        if not 1 <= self.pulses <= self.max_pulses <= MAX_CAP:
            raise KitError(
                f"Pulse caps must satisfy 1 <= pulses <= max_pulses <= {MAX_CAP}; "
                f"got {self.pulses} and {self.max_pulses}."
            )
        require_one_of("selection", self.selection, SELECTIONS)
        require_one_of("features", self.features, FEATURE_COUNTS)

    @property
    def width(self) -> int:
        """The number of features per pulse."""
        return FEATURE_COUNTS[self.features]

    def candidates(self, events: Events) -> Events:
        """The events with just the pulses from which a sample is drawn."""
        return first_light(events) if self.selection == "first-light" else events
