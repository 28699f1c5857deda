"""Other programs' files, written here as they write them, and their own samples."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import run_kit

import kit
from kit.data.events import join
from kit.data.pulses import merge_photons

PLACE = {axis: f"sensor_pos_{axis}" for axis in "xyz"}


def graphnet_tables(events, prefix="", towards=False):
    pulses = events.to_frame().reset_index().sample(frac=1, random_state=0)
    pulses = pulses.assign(hlc=1.0 - pulses.auxiliary, sensor_id=0).drop(columns="auxiliary")
    azimuth, zenith = kit.to_angles(-events.truth if towards else events.truth)
    truth = pd.DataFrame({"azimuth": azimuth, "zenith": zenith, "energy": events.counts * 1.0})
    truth = truth.add_prefix(prefix).assign(event_no=events.event_id, kind="genie", run=130_000_001)
    return pulses.rename(columns=PLACE | {"time": "t", "event_id": "event_no"}), truth


def database(path, tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False)
    return path


def everything(data, split="train"):
    events = join([data.batch(split, batch) for batch in data.batch_ids(split)])
    return events[events.event_id.argsort()]


def test_icecube_comes_back_whole_from_a_database_that_stays_untouched(
    events, tmp_path, monkeypatch
):
    monkeypatch.setattr("kit.formats.importing.SHELF_PULSES", len(events.time) // 3)
    pulses, truth = graphnet_tables(events)
    odd = 'x"; DROP TABLE truth; --'
    tables = {odd: pulses, "truth": truth.assign(**{odd: 7.0}), "retro": truth.assign(zenith=1)}
    source = database(tmp_path / "a b?#%/events.db", tables)
    before = source.read_bytes()
    result = kit.import_data(source, tmp_path / "out")
    assert source.read_bytes() == before and list(source.parent.iterdir()) == [source]
    assert "is IceCube" in str(result) and len(result.data.batch_ids("train")) >= 3
    found = everything(result.data)
    np.testing.assert_allclose(found.truth, events.truth, atol=1e-5)
    assert (found.meta["energy"] == events.counts).all() and (found.meta[odd] == 7).all()
    assert (found.meta["run"] == 130_000_001).all()
    with pytest.raises(kit.KitError, match="import of another source"):
        kit.import_data(shutil.copy(source, tmp_path / "other.db"), tmp_path / "out")
    same = [kit.predict(None, some[:50], precision="float32") for some in (found, events)]
    np.testing.assert_allclose(*same, atol=1e-4)
    assert kit.submit(result, "linefit", tmp_path / "s.csv").events > 50
    evaluation = kit.evaluate(result, "linefit")
    table = evaluation.events.query("10 <= energy < 100")
    assert evaluation.by_energy()["median degrees"][10] == pytest.approx(
        np.degrees(table.error.median())
    )
    assert "energy from" in str(evaluation)


@pytest.mark.parametrize("towards", [False, True])
def test_nubench_keeps_its_selections_and_the_line_fit_turns_its_labels(towards, events, tmp_path):
    pulses, truth = graphnet_tables(events, "initial_state_", towards)
    tables = {
        "merged_photons": pulses,
        "pulses_no_noise": pulses.query("hlc == 1"),
        "mc_truth": truth,
    }
    for name, table in tables.items():
        (folder := tmp_path / "source/merged" / name).mkdir(parents=True)
        for number in (0, 1):
            table[number::2].set_index("event_no").to_parquet(folder / f"{name}_{number}.parquet")
    (selections := tmp_path / "source/selections").mkdir()
    for split, rows in [("train", slice(300)), ("test", slice(300, 490))]:
        truth[rows][["event_no"]].to_parquet(selections / f"{split}_selection.parquet")
    result = kit.import_data(tmp_path / "source", tmp_path / "out")
    assert "mean cosine to the line fit" in str(result) and "Left out: 10 events" in str(result)
    np.testing.assert_allclose(everything(result.data).truth, events.truth[:300], atol=1e-5)
    test = everything(result.data, "test")
    assert test.event_id.tolist() == events.event_id[300:490].tolist()
    assert len(test.time) == (~events[300:490].auxiliary).sum()
    scored = kit.evaluate(result, "linefit", split="test").events
    np.testing.assert_allclose(
        scored.true_zenith, kit.to_angles(events.truth[300:490])[1], atol=1e-5
    )


def test_labels_that_the_events_cannot_tell_must_be_named(events, tmp_path):
    pulses, truth = graphnet_tables(events[:5], "initial_state_")
    source = database(tmp_path / "a.db", {"total": pulses, "mc_truth": truth})
    result = run_kit("import", source, tmp_path / "out")
    assert result.returncode and "--labels" in result.stderr and not (tmp_path / "out").exists()
    data = kit.import_data(source, tmp_path / "out", labels="towards").data
    np.testing.assert_allclose(everything(data).truth, -events.truth[:5], atol=1e-5)


def test_events_without_labels_become_the_test_set(events, tmp_path):
    pulses, truth = graphnet_tables(events[:30])
    for name, tables in [("a", {}), ("b", {"truth": truth.assign(azimuth=-1, zenith=-1)})]:
        source = database(tmp_path / f"{name}.db", {"pulses": pulses} | tables)
        data = kit.import_data(source, tmp_path / name).data
        assert (
            not data.has_labels and sorted(data.submission_ids()) == events.event_id[:30].tolist()
        )


def test_prometheus_is_centred_and_its_labels_turned(events, tmp_path):
    some, shift = events[:60], np.array([100, 0, -3_000])
    geometry = pd.DataFrame(some.geometry.xyz[:3_000] + shift, columns=list(PLACE.values()))
    geometry.to_parquet(tmp_path / "geometry.parquet")
    rows = []
    for i, (azimuth, zenith) in enumerate(zip(*kit.to_angles(-some.truth), strict=True)):
        pulses = some[i].to_frame().query("sensor_id < 3000")[: 1_000 if i else 0]
        photons = geometry.iloc[pulses.sensor_id].assign(t=pulses.time.to_numpy())
        truth = {"initial_state_azimuth": azimuth, "initial_state_zenith": zenith, "final": [1.0]}
        rows.append({"mc_truth": truth, "photons": photons.to_dict("list")})
    pq.write_table(pa.Table.from_pylist(rows), source := tmp_path / "photons.parquet")
    result = kit.import_data(source, tmp_path / "out", tmp_path / "geometry.parquet")
    found = everything(result.data)
    assert "Left out: 1 events without pulses" in str(result)
    assert np.abs(found.geometry.xyz.mean(axis=0)).max() < 0.1 and len(found.geometry.outline) == 50
    np.testing.assert_allclose(found.truth, some.truth[1:], atol=1e-5)
    assert found.charge.sum() == sum(len(row["photons"]["t"]) for row in rows)
    again = kit.Events.from_frame(pd.DataFrame(rows[1]["photons"]), result)  # as it was not centred
    assert again.sensor.tolist() == found[0].sensor.tolist()
    with pytest.raises(kit.KitError, match="another: a detector of 3,000 sensors on 50 strings"):
        kit.evaluate(result)


def test_photons_merge_into_pulses_by_sensor_and_time():
    rows = [(1, 5, 112), (1, 5, 100), (1, 6, 101), (2, 6, 102), (1, 5, 109), (1, 5, 119)]
    merged = merge_photons(
        dict(zip(["event_id", "sensor_id", "time"], np.transpose(rows), strict=True))
    )
    assert np.transpose(list(merged.values())).tolist() == [
        [1, 5, 100, 2], [1, 5, 112, 2], [1, 6, 101, 1], [2, 6, 102, 1]
    ]  # fmt: skip


def test_what_cannot_be_imported_is_refused_with_the_cause(events, tmp_path):
    pulses, truth = graphnet_tables(events[:30])
    for number, (tables, cause) in enumerate([
        ({"a": pulses, "b": pulses, "truth": truth}, "--pulses"),
        ({"truth": truth}, "no table has event_no, a time and positions"),
        ({"a": pulses.assign(t=pulses.t.shift(-1)), "truth": truth}, "column t of a"),
        ({"a": pulses, "truth": pd.concat([truth, truth])}, "more than once"),
        ({"a": pulses, "truth": truth.assign(zenith=np.degrees(truth.zenith))}, "not degrees"),
    ]):  # fmt: skip
        with pytest.raises(kit.KitError, match=cause):
            kit.import_data(database(tmp_path / f"{number}.db", tables), tmp_path / "out")
    (tmp_path / "text.db").write_text("not a database")
    with pytest.raises(kit.KitError, match="cannot be read as a SQLite database"):
        kit.import_data(tmp_path / "text.db", tmp_path / "out")
    with pytest.raises(kit.KitError, match="would replace the input"):
        kit.import_data(tmp_path / "0.db", tmp_path, pulses="a")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "geometry", "count", "worst"),
    [
        ("graphnet-orca.db", "geometry-orca_150.parquet", 50, 1.5),
        ("graphnet-parquet", None, 50, 1.5),
        ("prometheus-arca.parquet", "geometry-arca.parquet", 9, 1.5),
        ("graphnet-deepcore.db", "geometry-hexagon.parquet", 5, np.pi),
        ("graphnet-deepcore.db", None, 5, np.pi),
    ],
)
def test_each_programs_own_sample_imports(name, geometry, count, worst, reference, tmp_path):
    folder = reference / "other-formats"
    result = kit.import_data(folder / name, tmp_path / "out", geometry and folder / geometry)
    evaluation = kit.evaluate(result, None if "deepcore" in name else "linefit")
    # So few events cannot rank fits. But labels that pointed the wrong way would score above 1.6.
    assert len(evaluation.events) == count and evaluation.score < worst
    assert evaluation.events.energy.gt(0).all() and not result.data.notes
