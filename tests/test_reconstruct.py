"""Anyone's table of pulses, and anyone's table of answers."""

import io
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from conftest import run_kit, vectors_in

import kit
from kit.data.events import join
from kit.inference.reconstruct import read_pulses

EXACT = {"precision": "float32"}


@pytest.fixture(scope="module")
def few(events):
    return events[:40]


@pytest.fixture(scope="module")
def expected(few):
    return kit.reconstruct(few, **EXACT)


def shuffled(events):
    return events.to_frame().reset_index().sample(frac=1, random_state=0)


def assert_same(found, expected):
    assert found.index.tolist() == expected.index.tolist()
    vectors = [kit.to_vectors(table.azimuth, table.zenith) for table in (found, expected)]
    assert kit.angular_error(*vectors).max() < 1e-3
    np.testing.assert_allclose(found.iloc[:, 2:], expected.iloc[:, 2:], rtol=5e-3, atol=1e-4)


def test_the_table_is_what_predict_says_and_how_sure_that_is(few, expected):
    assert list(expected) == ["azimuth", "zenith", "radius_68", "radius_90", "background"]
    vectors = kit.to_vectors(expected.azimuth, expected.zenith)
    assert kit.angular_error(vectors, kit.predict(None, few, **EXACT)).max() < 1e-3
    assert (expected.radius_68 < expected.radius_90).all() and expected.background.between(
        0, 1
    ).all()


def test_rows_in_any_order_by_id_or_by_position_give_the_same(few, expected, data):
    frame = shuffled(few)
    by_id, by_place = frame.drop(columns=[*"xyz"]), frame.drop(columns="sensor_id")
    graphnet = by_place.assign(
        hlc=1.0 - frame.auxiliary, z=frame.z - 1_948.07, time=frame.time + 1e9
    )
    graphnet = graphnet.drop(columns="auxiliary").rename(
        columns={
            "x": "dom_x",
            "y": "dom_y",
            "z": "dom_z",
            "time": "dom_time",
            "event_id": "event_no",
        }
    )
    for pulses in (by_id, by_id.set_index("event_id"), by_place, graphnet):
        for geometry in (None, data.path):
            assert_same(kit.reconstruct(pulses, geometry=geometry, **EXACT), expected)


def test_surveyed_positions_need_no_geometry(reference):
    events = kit.open_data(reference / "competition-sample").batch("train", 1)
    pulses = shuffled(events).drop(columns="sensor_id")
    assert_same(kit.reconstruct(pulses, **EXACT), kit.reconstruct(events, **EXACT))


@pytest.mark.parametrize("name", ["pulses.csv", "pulses.parquet", "pulses.csv.gz"])
def test_a_file_too_large_for_memory_is_read_in_parts(name, few, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("kit.data.pulses.SHELF_PULSES", len(few.time) // 3)
    frame, path = shuffled(few).drop(columns=[*"xyz"]), tmp_path / name
    frame.to_parquet(path) if "parquet" in name else frame.to_csv(path, index=False)
    sizes = [len(part) for part in read_pulses(path, None)]
    assert max(sizes) < 25 and sum(sizes) == len(few)
    assert_same(kit.reconstruct(path, **EXACT), expected)


def test_only_time_and_place_are_needed(few):
    one = few[few.counts.argmax()]
    events = kit.Events.from_frame(one.to_frame()[["sensor_id", "time"]].reset_index(drop=True))
    assert len(events) == 1 and (events.charge == 1).all()
    assert (events.auxiliary == one.auxiliary).mean() > 0.95


def test_columns_as_people_store_them_give_the_same(few, expected, tmp_path):
    frame = shuffled(few).drop(columns=[*"xyz"])
    since_1970 = frame.assign(time=frame.time.astype(int) + 1_700_000_000_000_000_000)
    hlc = frame.assign(hlc=~frame.auxiliary, auxiliary=-1)
    for number, pulses in enumerate([since_1970, hlc, frame.astype(float), frame.convert_dtypes()]):
        pulses.to_csv(tmp_path / f"{number}.csv")
        pulses.to_parquet(tmp_path / f"{number}.parquet")
        for given in (pulses, *tmp_path.glob(f"{number}.*")):
            assert_same(kit.reconstruct(given, **EXACT), expected)


def test_a_wrong_flag_is_mended_even_for_one_event(few):
    frame = few[0].to_frame()
    right = kit.reconstruct(frame.drop(columns="auxiliary"))
    assert_same(kit.reconstruct(frame.assign(auxiliary=~frame.auxiliary)), right)


def test_a_geometrys_ids_count_and_not_the_order_of_its_rows(few, expected):
    geometry = pd.DataFrame(few.geometry.xyz, columns=[f"sensor_pos_{axis}" for axis in "xyz"])
    geometry = geometry.rename_axis("sensor_id").sample(frac=1, random_state=0)
    pulses = shuffled(few).drop(columns=[*"xyz"])
    assert_same(kit.reconstruct(pulses, geometry=geometry, **EXACT), expected)


def test_files_of_a_data_folder_take_its_geometry(data, tmp_path):
    pd.read_csv(data.path / "sensor_geometry.csv")[:2400].to_csv(tmp_path / "half.csv")
    half = kit.simulate(tmp_path / "half", 20, 0, geometry=tmp_path / "half.csv", file_events=10)
    files = [half.file("train", batch) for batch in (1, 2)]
    with pytest.raises(kit.KitError, match="learnt on IceCube"):
        kit.reconstruct(files)
    kit.reconstruct(files, "linefit", out=tmp_path / "a.csv.gz")
    assert pd.read_csv(tmp_path / "a.csv.gz").event_id.tolist() == list(range(20))


def test_bad_tables_are_refused_with_the_cause(few, data):
    frame = shuffled(few)
    by_id = frame.drop(columns=[*"xyz"])
    for pulses, cause in [
        (frame.drop(columns="time"), "needs the columns time"),
        (frame[:0], "no pulses"),
        (frame.assign(time=frame.time / 1e3), "nanoseconds"),
        (frame.assign(charge=frame.charge.shift()), "charge has empty or NaN"),
        (frame.assign(event_id="first"), "event_id has an unusable value"),
        (by_id.assign(sensor_id=6_000), "6000 is not among"),
        (frame.assign(x=frame.x * 0.3, y=frame.y * 0.3), "learnt on IceCube"),
        ([1, 2], "path of a file"),
        (frame.rename(columns={"event_id": "EventID"}), "rename it event_id"),
        (frame.assign(event_id=frame.event_id + 2e9).astype("float32"), "event_id was rounded"),
        (by_id.assign(string=by_id.sensor_id // 60, sensor_id=by_id.sensor_id % 60), "along each"),
    ]:
        with pytest.raises(kit.KitError, match=cause):
            kit.reconstruct(pulses)
    with pytest.raises(kit.KitError, match="has no sensor at"):
        kit.reconstruct(frame.assign(x=frame.x + 5), geometry=data.path)


def test_weights_without_a_distribution_say_so_until_they_are_blended(
    few, members, data, tmp_path, capsys
):
    assert kit.reconstruct(few, members[0]).radius_68.isna().all()
    assert "say nothing of their errors" in capsys.readouterr().err
    blend = kit.blend(members[0], data, out=tmp_path / "b", caps=[64], draws=1)
    assert kit.reconstruct(few, blend.folder).notna().all(axis=None)


def test_replaced_weights_are_loaded_again(few, members, tmp_path):
    for member in members:
        found = kit.reconstruct(few, shutil.copy(member, tmp_path / "m.safetensors"), **EXACT)
        np.testing.assert_allclose(
            found.zenith, kit.to_angles(kit.predict(member, few, 4, **EXACT))[1], atol=1e-4
        )


def test_the_command_prints_or_writes_and_draws(few, expected, tmp_path):
    shuffled(few).to_csv(pulses := tmp_path / "pulses.csv")
    result = run_kit("reconstruct", pulses, "--plot", tmp_path / "a.png", "--precision", "float32")
    assert_same(pd.read_csv(io.StringIO(result.stdout), index_col=0), expected)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(kit.KitError, match="would replace the input"):
        kit.reconstruct(pulses, out=pulses)


def test_the_sky_map_is_zoomed_to_regions_of_the_right_size(events):
    table = kit.reconstruct(events[events.counts > 200])
    kit.plots.sky_map(events, event_id=table.radius_90.idxmin())
    ax, radius = plt.gcf().axes[1], np.degrees(table.radius_90.min())
    outline = np.hypot(*ax.collections[0].get_paths()[0].vertices.T)
    assert (
        outline.max() == pytest.approx(radius, rel=0.3) and radius < ax.get_xlim()[1] < 2 * radius
    )
    plt.close()


def answers(events, vectors):
    azimuth, zenith = kit.to_angles(vectors)
    return pd.DataFrame({"event_id": events.event_id, "azimuth": azimuth, "zenith": zenith})


def test_a_table_answers_its_events_and_the_report_counts_the_rest(data, tmp_path):
    test = data.batch("test", 661)
    answers(test, np.tile([0, 1, 0], (len(test), 1)))[::-2].to_csv(tmp_path / "t.csv")
    report = kit.submit(data, tmp_path / "t.csv", tmp_path / "s.csv")
    assert (report.members[0].answered, report.members[0].missing) == (250, 750)
    assert "t.csv has no answer for 750 events" in str(report)
    found = vectors_in(tmp_path / "s.csv")[:500]
    assert kit.angular_error(found[1::2], [0, 1, 0]).max() < 1e-3
    assert kit.angular_error(found[::2], kit.line_fit(test)[::2]).max() < 1e-3


def test_a_teammates_table_is_weighed_saved_and_submitted(data, members, tmp_path):
    rng, test = np.random.default_rng(0), data.batch("test", 661)
    held = [data.batch("train", batch) for batch in (3, 4)]
    ids = np.concatenate([part.event_id for part in [*held, test]])
    vectors = np.vstack([*(part.truth for part in held), np.tile([0, 0, 1], (len(test), 1))])
    vectors = 50 * (vectors + 0.1 * rng.normal(size=vectors.shape))  # on a scale of its own
    table = pd.DataFrame(vectors, pd.Index(ids, name="event_id"), ["dir_x", "dir_y", "dir_z"])
    table.to_parquet(path := tmp_path / "mate.parquet")
    blend = kit.blend([members[0], path], data, out=tmp_path / "b", caps=[64], draws=1)
    assert blend.ensemble.members[0].name == "mate.parquet" and blend.ensemble.weights[-1][0] > 0.8
    assert "is unknown" in blend.lab.warnings[0]
    assert blend.lab.mixed(blend.ensemble) == pytest.approx(
        kit.predict(blend.folder, held[1]), abs=0.02
    )
    path.unlink()
    kit.bundle(tmp_path / "bundle", "someone", blend.folder)
    report = kit.submit(data, tmp_path / "bundle/dataset", tmp_path / "s.csv")
    assert report.members[0].missing == 500 and report.line_fit_rows == 0
    assert np.median(kit.angular_error(vectors_in(tmp_path / "s.csv")[:500], [0, 0, 1])) < 0.2


def test_a_table_that_cannot_serve_is_refused(data, members, events, tmp_path):
    good, path = answers(events, events.truth), tmp_path / "t.csv"
    for table, cause in [
        (good, "holds none of the held-out events"),
        (answers(held := join([data.batch("train", n) for n in (3, 4)]), held.truth), "the labels"),
        (good.assign(x=1, y=0, z=0), "not both"),
        (good.assign(zenith=np.degrees(good.zenith)), "not degrees"),
        (pd.concat([good, good]), "more than once"),
        (good.drop(columns="zenith"), "needs the columns azimuth and zenith"),
    ]:
        table.to_csv(path)
        with pytest.raises(kit.KitError, match=cause):
            kit.Lab([path, members[0]], data)
