"""Files as people re-save them give the clean result; broken ones get a message."""

import numpy as np
import pandas as pd
import pytest
from conftest import edit

import kit
from kit.data import folder
from kit.data.geometry import built_in_geometry, read_geometry
from kit.data.splits import Selection, format_batches, parse_batches
from kit.files import cache_folder


def assert_same(a, b):
    for name in ("event_id", "offsets", "sensor", "time", "charge", "auxiliary", "direction"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), name)


def test_a_batch_equals_what_pandas_reads(data, events):
    frame = pd.read_parquet(data.file("train", 1))
    ours = events.to_frame()
    np.testing.assert_array_equal(ours.index, frame.index)
    for name in frame:
        np.testing.assert_allclose(ours[name], frame[name], rtol=1e-6)


RESAVED = {
    "id as a column": lambda f: f.reset_index(),
    "other widths": lambda f: f.astype(
        {"sensor_id": "int64", "time": "float64", "charge": "float32"}
    ),
    "nullable": lambda f: f.astype({"sensor_id": "Int32", "time": "Int64", "auxiliary": "boolean"}),
    "auxiliary as 0 and 1": lambda f: f.astype({"auxiliary": "uint8"}),
    "extra and reordered columns": lambda f: f.assign(note="x").iloc[:, ::-1],
    "shuffled pulses": lambda f: f.sample(frac=1, random_state=0),
    "reversed": lambda f: f.iloc[::-1],
}


@pytest.mark.parametrize("change", RESAVED.values(), ids=RESAVED)
def test_a_resaved_batch_reads_the_same(copy, events, change):
    edit(copy / "train/batch_1.parquet", change, compression="gzip", row_group_size=999)
    assert_same(kit.open_data(copy).batch("train", 1), events)


def test_stale_pulse_indices_and_shuffled_meta_rows_do_no_harm(copy, events):
    edit(copy / "train/batch_1.parquet", lambda f: f[f.index % 3 == 0])
    edit(
        copy / "train_meta.parquet", lambda f: f[f.event_id % 3 == 0].sample(frac=1, random_state=0)
    )
    found = kit.open_data(copy).batch("train", 1)
    assert_same(found[np.argsort(found.event_id)], events[events.event_id % 3 == 0])


def test_a_zipped_batch_is_named_as_such(copy):
    (copy / "train/batch_1.parquet").rename(copy / "train/batch_1.parquet.zip")
    with pytest.raises(kit.KitError, match="unzip"):
        kit.evaluate(copy, "linefit")


def test_huge_ids_and_times_stay_exact(copy, events):
    edit(
        copy / "train/batch_1.parquet",
        lambda f: f.set_axis(f.index + 2**60).assign(time=lambda g: g.time + 1_700_000_000 * 10**9),
    )
    edit(copy / "train_meta.parquet", lambda f: f.assign(event_id=f.event_id + 2**60))
    found = kit.open_data(copy).batch("train", 1)
    np.testing.assert_array_equal(found.event_id - 2**60, events.event_id)
    np.testing.assert_allclose(kit.line_fit(found), kit.line_fit(events), atol=1e-6)


def test_only_downloaded_batches_count_in_numeric_order(copy):
    (copy / "train/batch_1.parquet").unlink()
    (copy / "train/batch_3.parquet").rename(copy / "train/batch_10.parquet")
    edit(copy / "train_meta.parquet", lambda f: f.replace({"batch_id": {3: 10}}))
    assert kit.open_data(copy).batch_ids("train") == [2, 4, 10]


def test_a_large_meta_file_is_streamed_once_into_a_cache_elsewhere(copy, events, monkeypatch):
    monkeypatch.setattr(folder, "SMALL_ROWS", 0)
    monkeypatch.setattr("kit.data.tables.CHUNK_ROWS", 300)
    before = sorted(copy.rglob("*"))
    assert_same(kit.open_data(copy).batch("train", 1), events)
    next(cache_folder().glob("labels-*/1")).write_bytes(b"")  # a damaged cache is made again
    assert_same(kit.open_data(copy).batch("train", 1), events)
    monkeypatch.setattr(folder, "_scan_meta", None)
    assert len(kit.open_data(copy).batch("train", 4)) == 500
    assert sorted(copy.rglob("*")) == before


def first(frame, name, value):
    column = frame[name].to_numpy().astype(type(value))
    column[0] = value
    return frame.assign(**{name: column})


BROKEN = [
    ("train/batch_1.parquet", lambda f: f.drop(columns="charge"), "column named charge"),
    ("train/batch_1.parquet", lambda f: first(f, "sensor_id", 5160), "sensor_id 5160"),
    ("train/batch_1.parquet", lambda f: first(f, "sensor_id", 70_000), "sensor_id"),
    ("train/batch_1.parquet", lambda f: first(f, "time", np.nan), "time has .*NaN"),
    ("train/batch_1.parquet", lambda f: f.set_axis(f.index + 10**6), "none of the events"),
    ("train_meta.parquet", lambda f: first(f, "event_id", 1), "event_id 1 appears more than once"),
    ("train_meta.parquet", lambda f: f.assign(zenith=np.degrees(f.zenith)), "not degrees"),
]


@pytest.mark.parametrize(("name", "change", "cause"), BROKEN, ids=[row[2] for row in BROKEN])
def test_a_broken_file_is_named_with_the_cause(copy, name, change, cause):
    edit(copy / name, change)
    with pytest.raises(kit.KitError, match=f"{name}.*{cause}"):
        kit.open_data(copy).batch("train", 1)


def test_missing_and_truncated_files_are_named(copy):
    (copy / "test/batch_662.parquet").unlink()
    with pytest.raises(kit.KitError, match=r"batch_662.*missing"):
        kit.open_data(copy).batch_ids("test")
    path = copy / "train/batch_1.parquet"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(kit.KitError, match=r"batch_1.*cut short"):
        kit.open_data(copy).batch("train", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": ";", "index": False},
        {"sep": "\t"},
        {"sep": ";", "decimal": ","},
        {"float_format": "%.9e"},
    ],
)
def test_geometry_as_spreadsheets_save_it(copy, data, options):
    path = copy / "sensor_geometry.csv"
    pd.read_csv(path).sample(frac=1, random_state=0).to_csv(path, **options)
    np.testing.assert_array_equal(read_geometry(path).xyz, data.geometry.xyz)


def test_built_in_geometry_is_close_to_the_survey(reference):
    survey, ours = (
        read_geometry(reference / "competition-sample/sensor_geometry.csv"),
        built_in_geometry(),
    )
    assert np.median(np.hypot(*(survey.xyz - ours.xyz)[:, :2].T)) < 1.5
    for geometry in (survey, ours):
        np.testing.assert_array_equal(geometry.string, np.arange(5160) // 60)
        np.testing.assert_array_equal(geometry.deepcore, np.arange(5160) >= 4680)


class Listing(folder.DataFolder):
    name = "competition"

    def __init__(self, batches):
        self.batch_ids = lambda split: list(batches)


def test_held_out_batches():
    def held(batches, seen=()):
        train, fit, report = kit.split(Listing(batches), [Selection("competition", tuple(seen))])
        assert not (train.overlaps(fit) or train.overlaps(report) or fit.overlaps(report))
        return (*fit.batches, *report.batches)

    assert held(range(1, 661)) == (601, 602)
    assert held([1, 2, 10]) == (2, 10)
    assert held([1, 2, 10], seen=[2, 10]) == (1, 1)  # its two halves
    assert held(range(1, 661), seen=set(range(1, 661)) - set(range(655, 660))) == (658, 659)


def test_fewer_than_three_files_are_split_by_event_id(copy):
    for batch in (2, 3, 4):
        (copy / f"train/batch_{batch}.parquet").unlink()
    data = kit.open_data(copy)
    parts = [set(part.read(data).event_id) for part in kit.split(data)]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 500
    assert 35 < len(parts[1]) < 65 and 35 < len(parts[2]) < 65


def test_batch_ranges():
    assert format_batches(parse_batches("7, 1-3,4")) == "1-4,7"
    with pytest.raises(kit.KitError, match="1-100"):
        parse_batches("5-2")
