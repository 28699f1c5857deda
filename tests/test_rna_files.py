"""Reading Ribonanza's files, and the structure features."""

import gzip
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import kit
from kit import rna
from kit.rna import splits


def same(found, expected):
    for name in ("offsets", "bases", "reactivity", "error", "clean"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)


def test_the_two_reagents_rows_become_one_item(hairpins, monkeypatch):
    monkeypatch.setattr("kit.data.tables.CHUNK_BYTES", 50_000)
    table, read = pd.read_csv(hairpins.train), rna.read_train(hairpins.train)
    assert len(read) == len(table) / 2
    for item in (0, 77, len(read) - 1):
        rows, one = table[table.sequence_id == read.ids[item]], read[item]
        values = rows.filter(regex=r"reactivity_\d").to_numpy()[:, : one.lengths[0]]
        np.testing.assert_array_equal(one.reactivity.T, values.astype("f4").astype("f2"))
        assert one.texts == [rows.sequence.iloc[0]] and one.clean[0] == rows.SN_filter.all()


RESAVED = {
    "lower case": lambda t: t.assign(sequence=t.sequence.str.lower()).to_csv(index=False),
    "T for U": lambda t: t.assign(sequence=t.sequence.str.replace("U", "T")).to_csv(index=False),
    "an index column": lambda t: t.to_csv(),
    "columns reversed": lambda t: t.iloc[:, ::-1].to_csv(index=False),
    "Windows": lambda t: "\ufeff" + t.to_csv(index=False, lineterminator="\r\n"),
    "semicolons, empty rows": lambda t: t.to_csv(index=False, sep=";") + ";" * (t.shape[1] - 1),
    "decimal commas": lambda t: t.to_csv(sep=";", decimal=","),
    "a title": lambda t: "My export,,,\n\n" + t.to_csv(index=False),
    "one reagent first": lambda t: t.sort_values("experiment_type", kind="stable").to_csv(),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_resaved_and_gzipped_file_reads_the_same(hairpins, tmp_path, resave):
    path = tmp_path / "train.csv.gz"
    path.write_bytes(gzip.compress(resave(pd.read_csv(hairpins.train)).encode()))
    same(rna.read_train(path), rna.read_train(hairpins.train))


@pytest.mark.parametrize("missing", [["SN_filter"], ["SN_filter", "signal_to_noise"]])
def test_a_missing_quality_column_is_worked_out(reference, tmp_path, missing):
    table = pd.read_csv(reference / "rna/train_PK90_Twist.csv.gz")
    table = table[table.sequence_id.isin(table.sequence_id[:300])]
    table.to_csv(tmp_path / "a.csv", index=False)
    table.drop(columns=missing).to_csv(tmp_path / "b.csv", index=False)
    same(rna.read_train(tmp_path / "b.csv"), rna.read_train(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("sequence", "ACGNU", r"row 8 \(s3\), has 'N' at base 4"),
        ("sequence", "ACGÜ", "row 8.*'Ü'"),
        ("sequence", "", "row 8.*0 bases"),
        ("sequence", "A" * 5000, "row 8.*5,000 bases"),
        ("sequence", "A" * 100, "row 8.*96 reactivity columns"),
        ("experiment_type", "1M7", "row 8.*1M7"),
        ("reactivity_0009", "high", "high"),
    ],
)
def test_a_bad_row_is_named(hairpins, tmp_path, column, value, cause):
    table = pd.read_csv(hairpins.train, dtype=object)
    table.loc[7, column] = value
    table.to_csv(tmp_path / "bad.csv", index=False)
    with pytest.raises(kit.KitError, match=f"bad.csv.*{cause}"):
        rna.read_train(tmp_path / "bad.csv")


def test_the_metric_equals_its_definition(hairpins):
    measured, table = rna.read_train(hairpins.train), pd.read_csv(hairpins.train)
    passing = table[table.groupby("sequence_id").SN_filter.transform("min") == 1]
    expected = np.nanmean(abs(passing.filter(regex=r"reactivity_\d").clip(0, 1) - 0.3))
    found = rna.score(np.full((len(measured.bases), 2), 0.3), measured)
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_split_by_length_shares_no_measurement(hairpins):
    measured = rna.read_train(hairpins.train)
    training, held = splits.split(measured, "lengths")
    counts = [np.isfinite(part.reactivity).sum() for part in (training, held, measured)]
    assert counts[0] + counts[1] == counts[2] and training.lengths.max() < held.lengths.max()
    assert np.flatnonzero(np.isfinite(training[0].reactivity[:, 0]))[[0, -1]].tolist() == [13, 50]


def test_a_family_is_held_out_whole(hairpins, tmp_path):
    measured = rna.read_train(hairpins.train)
    family = pd.Series(np.arange(len(measured)) % 23, measured.ids, name="family")
    family.to_csv(tmp_path / "families.csv", index_label="sequence_id")
    training, held = splits.split(measured, families=tmp_path / "families.csv")
    assert len(held) and not set(family[training.ids]) & set(family[held.ids])
    (tmp_path / "families.csv").write_text("sequence_id,family\nunknown,a")
    with pytest.raises(kit.KitError, match="names none"):
        splits.split(measured, families=tmp_path / "families.csv")


@pytest.mark.parametrize(("way", "tolerance"), [("exact", 1e-3), ("sampled", 0.07)])
def test_profiles_match_capr(reference, way, tolerance):
    pytest.importorskip("RNA")
    texts = (reference / "rna/capr/sequences.fasta").read_text().split()[1::2]
    blocks = (reference / "rna/capr/capr_span512.txt").read_text().split(">")[1:]
    expected = np.hstack([[row.split()[1:] for row in b.strip().splitlines()[1:]] for b in blocks])
    found = rna.structure_features(texts, rna.Features(way, "vienna"))
    np.testing.assert_allclose(found[:, :6], expected.T.astype(float), atol=tolerance)
    np.testing.assert_allclose(found[:, 6], found[:, 5], atol=1e-3)


def test_features_are_folded_once_and_survive_extreme_sequences(monkeypatch):
    pytest.importorskip("RNA")
    texts = ["A", "GGGGAAAACCCC", "G" * 200 + "AAAA" + "C" * 200]
    first = rna.structure_features(texts)
    np.testing.assert_allclose(first[:, :6].sum(axis=1), 1, atol=2e-3)
    assert first[5:9, 2].min() > 0.9 and first[100, 5] > 0.99
    monkeypatch.setattr("kit.rna.features._fold", None)
    np.testing.assert_array_equal(rna.structure_features(texts[::-1])[-1], first[0])


def test_pair_files_are_found_anywhere_under_a_folder(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/0.txt").write_bytes(b"1 5 0.5\r\n1 4 0.25\r\n")
    read = rna.structure_features("GAACC", rna.Features(pairs="files"), tmp_path)
    assert read.tolist() == [[0.75, 0.5], [0, 0], [0, 0], [0.25, 0.25], [0.5, 0.5]]
    for texts, cause in [(["GAA"], "must be 1 to 3"), (["GAACC", "A"], r"no 1\.txt")]:
        with pytest.raises(kit.KitError, match=cause):
            rna.structure_features(texts, rna.Features(pairs="files"), tmp_path)


def test_replicates_pair_up_by_library_in_any_row_order(reference, tmp_path):
    table = pd.concat(pd.read_csv(path) for path in (reference / "rna").glob("train_PK90_*"))
    table, found = table[table.sequence_id.isin(table.sequence_id[:100])], []
    for rows in (table, table.sample(frac=1, random_state=0)):
        rows.to_csv(tmp_path / "a.csv", index=False)
        read = rna.read_train(tmp_path / "a.csv")
        found.append(rna.score(np.zeros((len(read.bases), 2)), read))
    assert found[0] == pytest.approx(found[1], abs=1e-9)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv.zip"])
def test_parquet_and_zipped_tables_read_the_same(hairpins, tmp_path, name):
    def resaved(path):
        table = pd.read_csv(path)
        (table.to_parquet if "parquet" in name else table.to_csv)(tmp_path / name)
        return tmp_path / name

    same(rna.read_train(resaved(hairpins.train)), rna.read_train(hairpins.train))
    ((sequences, first),) = rna.read_test(resaved(hairpins.test))
    table = pd.read_csv(hairpins.test)
    assert sequences.texts == table.sequence.tolist() and first.tolist() == table.id_min.tolist()


def test_fasta_is_a_test_file(tmp_path, monkeypatch):
    monkeypatch.setattr("kit.rna.sequences.FASTA_RECORDS", 2)
    path, model = tmp_path / "a.fa.gz", rna.build()
    path.write_bytes(gzip.compress(b"\n>a one, two\r\nGGGG\r\naaaa\r\n\r\n>b\nACGT\n>c\nCC"))
    assert [s.ids.tolist() for s, _ in rna.read_test(path)] == [["a", "b"], ["c"]]
    assert rna.submit(path, tmp_path / "s.csv", model, precision="float32") == 14
    table = pd.read_csv(tmp_path / "s.csv", index_col="id")
    expected = rna.predict(model, ["GGGGAAAA", "ACGU", "CC"], precision="float32")
    np.testing.assert_allclose(table.loc[range(14)], expected, atol=1e-4)


def test_a_folder_stands_for_its_file_and_sidecars_are_ignored(hairpins, tmp_path):
    shutil.copy(hairpins.train, tmp_path)
    (tmp_path / "._train_data.csv").write_bytes(b"\0\5\26\7")
    for files in (tmp_path, tmp_path.glob("*.csv"), hairpins):
        same(rna.read_train(files), rna.read_train(hairpins.train))


def test_no_cache_stops_folding(tmp_path, monkeypatch):
    pytest.importorskip("RNA")
    monkeypatch.setenv("KIT_CACHE", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    expected, path = rna.structure_features("GGGGAAAACCCC"), tmp_path / "rna-exact-1.sqlite"

    def check():
        np.testing.assert_array_equal(rna.structure_features("GGGGAAAACCCC"), expected)

    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE folded SET features = zeroblob(length(features))")
    check()
    path.write_bytes(b"damaged" * 1000)
    check()
    with monkeypatch.context() as patch:  # it has been mended
        patch.setattr("kit.rna.features._fold", None)
        check()
    monkeypatch.setenv("KIT_CACHE", str(path / "under a file"))
    compiled = list((tmp_path / "numba").rglob("*.nb?"))
    assert compiled
    for file in compiled:
        file.write_bytes(b"")
    check()


def test_synthetic_files_need_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KIT_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len(rna.read_train(rna.find_files())) == 2_000
