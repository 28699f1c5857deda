"""Files of format 1, which every later release must still open and agree with."""

from pathlib import Path

import numpy as np
from conftest import make_events

import kit
from kit.inference.budget import Team

FOLDER = Path(__file__).with_name("format-1")
EVENTS = make_events(
    *(
        [(i * i * 7 % 5160, 9_900 + 37 * i, 0.5 + i % 5, i % 3 == 0) for i in range(n)]
        for n in (5, 30, 90)
    )
)


def answers():
    answer = Team(kit.load_ensemble(FOLDER), precision="float32", device="cpu").answer(EVENTS)
    return np.hstack([*answer.members, answer.vectors])


def test_stored_models_and_their_ensemble_predict_as_they_did():
    np.testing.assert_allclose(
        answers(), np.loadtxt(FOLDER / "expected.csv", delimiter=","), atol=1e-4
    )
