"""Tables as people and spreadsheets save them."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from kit import KitError
from kit.data.geometry import read_geometry
from kit.data.tables import read_csv, read_parquet

TABLE = "sensor_id,x,y,z\n0,1.5,2,3\n1,4,5,-6\n"
XYZ = [[1.5, 2, 3], [4, 5, -6]]
FORMS = {
    "a title": "My export,,,\n\n" + TABLE,
    "a title that names columns": '# x,y,z of each 10" sensor\r\n\r\n' + TABLE,
    "a title of two lines": '"My\nexport",,,\n' + TABLE,
    "Excel's sep": "\ufeffsep=;\n" + TABLE.replace(",", ";").replace(".", ","),
    "bars": "sep=|\n" + TABLE.replace(",", "|"),
    "numpy's header": "# " + TABLE.replace("\n1,", "\n1.000000000000000000e+00,"),
    "names as words": TABLE.replace("sensor_id,x", "Sensor ID, X"),
    "old line ends": "title\r\r" + TABLE.replace("\n", "\r"),
    "empty rows": TABLE + ",,,\n \n,,\n",
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_ordinary_forms_read_the_same(tmp_path, text):
    (tmp_path / "g.csv").write_bytes(text.encode())
    assert read_geometry(tmp_path / "g.csv").xyz.tolist() == XYZ


def test_packed_tables_read_the_same(tmp_path):
    (tmp_path / "g.CSV.GZ").write_bytes(gzip.compress(("Détecteur\n" + TABLE).encode("cp1252")))
    with zipfile.ZipFile(tmp_path / "g.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/data/._g.csv", "sidecar")
        archive.writestr("data/", "")
        archive.writestr("data/g.csv", TABLE)
    for name in ("g.CSV.GZ", "g.zip"):
        assert read_geometry(tmp_path / name).xyz.tolist() == XYZ
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
        with pytest.raises(KitError, match="cut short"):
            read_geometry(tmp_path / name)


def test_quoted_line_breaks_may_cross_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("kit.data.tables.CHUNK_BYTES", 1_000)
    pd.DataFrame({"id": range(500), "note": "a\n" + "b" * 80}).to_csv(tmp_path / "t.csv")
    assert read_csv(tmp_path / "t.csv", {"id": np.int64})["id"].tolist() == list(range(500))


def test_whole_numbers_stay_exact(tmp_path):
    path, big = tmp_path / "t.csv", 2**63 - 1
    path.write_text(f"id\n{big}\n{big - 1}.0\n 7 \n1e3\n")
    assert read_csv(path, {"id": np.int64})["id"].tolist() == [big, big - 1, 7, 1000]
    for value in ("7.5", big + 1, "seven"):
        path.write_text(f"id\n{value}\n")
        with pytest.raises(KitError, match="column id"):
            read_csv(path, {"id": np.int64})


def test_empty_rows_can_be_refused(tmp_path):
    (tmp_path / "t.csv").write_text("id,x\n1,2\n,\n")
    with pytest.raises(KitError, match="empty"):
        read_csv(tmp_path / "t.csv", {"id": np.int64, "x": np.float32}, skip_empty_rows=False)


def test_a_zipped_parquet_file_is_named_as_the_cause(tmp_path):
    path, zipped = tmp_path / "batch_1.parquet", tmp_path / "batch_1.parquet.zip"
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr(path.name, pd.DataFrame({"x": [1]}).to_parquet())
    with pytest.raises(KitError, match=r"parquet\.zip is there; unzip it"):
        read_parquet(path, {"x": np.int64})
    zipped.rename(path)
    with pytest.raises(KitError, match="is a zip archive; unzip it"):
        read_parquet(path, {"x": np.int64})


@pytest.mark.parametrize("flags", [[False, True], [0, 1], [0.0, 1.0], ["false", "TRUE"]])
def test_flags_may_be_numbers_or_words(tmp_path, flags):
    pd.DataFrame({"auxiliary": flags}).to_parquet(tmp_path / "t.parquet")
    found = read_parquet(tmp_path / "t.parquet", {"auxiliary": np.bool_})
    assert found["auxiliary"].tolist() == [False, True]


@pytest.mark.parametrize("flags", [[-0.5, 0.5], [2, 1], [-1, 1], ["maybe", "true"], [np.inf, 0]])
def test_other_flags_are_refused(tmp_path, flags):
    pd.DataFrame({"auxiliary": flags}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(KitError, match=f"auxiliary.*{flags[0]}"):
        read_parquet(tmp_path / "t.parquet", {"auxiliary": np.bool_})
