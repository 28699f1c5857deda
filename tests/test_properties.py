"""What must hold for any events, tried on a few random sets; and the stated limits."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_events

import kit
from kit.simulation.events import write_batch


@pytest.mark.parametrize("seed", range(3))
def test_a_submission_does_not_depend_on_order_or_on_how_files_are_split(copy, tmp_path, seed):
    def answers():
        kit.submit(copy, out=tmp_path / "s.csv", precision="float32")
        table = pd.read_csv(tmp_path / "s.csv", index_col=0).sort_index()
        return kit.to_vectors(table.azimuth, table.zenith)

    def rewrite(parts):
        for batch, part in enumerate(parts, 661):
            write_batch(part, copy / f"test/batch_{batch}.parquet")
        tables = [pd.DataFrame({"event_id": part.event_id}) for part in parts]
        meta = pd.concat(tables, keys=range(661, 661 + len(parts)), names=["batch_id"])
        meta.reset_index("batch_id").to_parquet(copy / "test_meta.parquet", index=False)

    rng, events = np.random.default_rng(seed), kit.simulate_events(120, seed)
    (copy / "sample_submission.parquet").unlink()
    rewrite([events])
    expected, cuts = answers(), np.sort(rng.choice(np.arange(1, 120), 3, replace=False))
    rewrite([events[rows] for rows in np.split(rng.permutation(120), cuts)])
    assert kit.angular_error(answers(), expected).max() < 2e-3


def test_an_event_of_two_million_pulses_gets_its_answer():
    rng, count = np.random.default_rng(0), 2_000_000
    columns = [rng.integers(0, 5160, count), np.sort(rng.integers(0, 80_000, count))]
    huge = make_events(np.stack([*columns, np.ones(count), rng.integers(0, 2, count)], 1))
    models = [kit.build("lstm-small"), kit.load_ensemble().members[0].model]
    assert np.isfinite([kit.line_fit(huge), *(kit.predict(m, huge, 2) for m in models)]).all()


def test_an_event_past_the_limit_is_named(data, events, monkeypatch):
    monkeypatch.setattr("kit.data.events.MAX_PULSES", events.counts.max() - 1)
    with pytest.raises(kit.KitError, match=f"batch_1.*event {events.counts.argmax()} has"):
        data.batch("train", 1)


@pytest.mark.parametrize("changes", [{"width": 10**8}, {"positions": 10**9}, {"width": 10**30}])
def test_a_model_past_the_limit_is_refused_before_it_is_built(changes):
    with pytest.raises(kit.KitError, match="larger model"):
        kit.build("iseecube-small", **changes)


def test_a_home_path_and_a_read_only_data_folder_work(copy, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(copy.parent))
    contents = sorted(copy.rglob("*"))
    for path in (copy, *contents):
        path.chmod(0o555)
    inputs = {"selection": "first-light", "features": "fitted", "quiet": True}
    kit.train("lstm-small", "~/copy", out="~/m.safetensors", steps=2, **inputs)
    kit.blend(["~/m.safetensors"], "~/copy", out="~/blend")
    kit.submit("~/copy", "~/blend", "~/s.csv")
    assert kit.check(tmp_path / "s.csv", copy) == 1000 and sorted(copy.rglob("*")) == contents
