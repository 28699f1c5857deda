"""Files of format 1, which every later release must still open and agree with."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_events

import kit
from kit.inference.predict import Predictor
from kit.simulation.events import write_batch

FOLDER = Path(__file__).with_name("format-1")
EVENTS = make_events(
    *(
        [(i * i * 7 % 5160, 9_900 + 37 * i, 0.5 + i % 5, i % 3 == 0) for i in range(n)]
        for n in (5, 30, 90)
    )
)
TRACKS = make_events(
    *(
        [(2000 + i % 4 + i // 4 * 60, 9_900 + 90 * i, 1 + i % 5, i % 7 == 0) for i in range(n)]
        for n in (9, 20)
    )
)
EXACT = {"precision": "float32", "device": "cpu"}
RUN = {"steps": 4, "width": 4, "embedding": 4, "layers": 1, "head_widths": [16, 16], "quiet": True}


def expected(name):
    return np.loadtxt(FOLDER / name, delimiter=",")


def test_stored_models_and_their_ensemble_predict_as_they_did():
    answer = Predictor(kit.load_ensemble(FOLDER), **EXACT).answer(EVENTS)
    found = np.hstack([*answer.members, answer.vectors])
    np.testing.assert_allclose(found, expected("expected.csv"), atol=1e-4)


def test_a_stored_model_of_fitted_features_predicts_as_it_did():
    found = kit.predict(kit.load(FOLDER / "fitted/model.safetensors"), TRACKS, **EXACT)
    np.testing.assert_allclose(found, expected("fitted/expected.csv"), atol=1e-4)


@pytest.mark.parametrize("name", ["icemix", "pointnet"])
def test_the_other_stored_networks_predict_as_they_did(name):
    found = kit.predict(FOLDER / f"others/{name}.safetensors", EVENTS, **EXACT)
    np.testing.assert_allclose(found, expected(f"others/{name}.csv"), atol=1e-4)


def test_a_stored_rna_ensemble_predicts_as_it_did():
    found = kit.rna.predict(FOLDER / "rna", "GGGGAAAACCCCU", **EXACT)
    np.testing.assert_allclose(found, expected("rna/expected.csv"), atol=1e-4)


def labelled_folder(folder):
    """Three train files of `EVENTS`, which no change to the simulator can alter."""
    (folder / "train").mkdir(parents=True)
    positions = pd.DataFrame(EVENTS.geometry.xyz, columns=list("xyz"))
    positions.to_csv(folder / "sensor_geometry.csv", index_label="sensor_id")
    for batch in (1, 2, 3):
        write_batch(EVENTS[batch - 1], folder / f"train/batch_{batch}.parquet")
    meta = {"batch_id": [1, 2, 3], "event_id": EVENTS.event_id, "azimuth": 1.0, "zenith": 2.0}
    pd.DataFrame(meta).to_parquet(folder / "train_meta.parquet")
    return folder


def test_a_stored_checkpoint_goes_on_to_the_same_model(tmp_path):
    data, options = labelled_folder(tmp_path / "data"), {"step_events": 2, **RUN, **EXACT}
    run = kit.train("lstm-small", data, out=tmp_path / "m", resume=FOLDER / "run", **options)
    found = kit.predict(run.model, EVENTS, **EXACT)
    np.testing.assert_allclose(found, expected("run/expected.csv"), atol=1e-3)
