"""Meshes, scans, Parquet, workbooks and gzip, and several files read together."""

import decimal
import gzip
import io
import struct
import sys
import warnings

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pypcd4
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import measureformer as mf
from measureformer.io import read_matched, read_text

# The last vertex repeats the first and is in no face, so a reader that tidies meshes loses it.
POINTS = np.array([[0.5, 1.5, 2.5], [1.25, 0, -3.5], [2.5, 2, 0.75], [4, 5, 6], [0.5, 1.5, 2.5]])
WEIGHTS = np.array([2.0, 1, 1, 3, 1])
JOINED = np.column_stack([POINTS, WEIGHTS])
FACES = "3 0 1 2\n4 0 1 2 3\n"


def lines(table=POINTS, before="", after=""):
    return "".join(before + " ".join(map(str, row)) + after + "\n" for row in table)


def ply(form="ascii", table=POINTS, names="x y z", count=5):
    header = f"ply\nformat {form} 1.0\ncomment Höhe\nelement vertex {count}\n"
    header += "".join(f"property float {name}\n" for name in names.split())
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    if form == "ascii":
        return (header + lines(table) + FACES).encode()
    order = ">" if "big" in form else "<"
    faces = struct.pack(f"{order}B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 3)
    return header.encode() + table.astype(f"{order}f4").tobytes() + faces


def pcd(encoding, table=POINTS, names="x y z"):
    names = names.split()
    cloud = pypcd4.PointCloud.from_points(table, names, [np.float32] * len(names))
    cloud.save(buffer := io.BytesIO(), pypcd4.Encoding(encoding))
    return b"# .PCD v0.7\n" + buffer.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def xlsx(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="cloud", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            mu = mf.read(tmp_path / name, **options)
        notices = " ".join(str(w.message) for w in caught if w.category is UserWarning)
        return np.asarray(mu.points), np.asarray(mu.weights), notices

    return read


XYZ = dict(zip("xyz", POINTS.T, strict=True))
SHEET = [["x", "y", "z"], *POINTS.tolist()]
OBJ = "mtllib a.mtl\no thing\n" + lines(before="v ") + "vt 0 0\nvt 1 1\nvn 0 0 1\n"
OBJ += "f 1/1/1 2/1/1 3/1/1\nusemtl other\nf 1/2/1 2/2/1 3/2/1 4/2/1\n"
MISSED = np.insert(POINTS, 2, np.nan, axis=0)
UNIFORM = {
    "PLY": (ply(), ""),
    "PLY from Notepad": (ply().decode().replace("\n", "\r\n").encode("utf-16"), ""),
    "PLY little-endian": (ply("binary_little_endian"), ""),
    "PLY big-endian": (ply("binary_big_endian"), ""),
    "PLY with more": (ply("binary_big_endian", JOINED, "x y z red"), "'red', which is not x"),
    "PLY gzipped": (gzip.compress(ply("binary_little_endian")), ""),
    "OBJ": (OBJ, ""),
    "OBJ with colours": (lines(before=" v\t", after=" 1 0 0") + "f 1 2 3\n", "colours"),
    "OFF": ("OFF\n# a comment\n5 2 0\n" + lines() + FACES, ""),
    "OFF of ModelNet": ("OFF5 2 0\n" + lines() + FACES, ""),
    "OFF with no faces": ("OFF\n5 0 0\n" + lines(), ""),
    "COFF": ("COFF\n5 2 0\n" + lines(after=" 255 0 0 255") + FACES, "colours"),
    "PCD": (pcd("ascii"), ""),
    "PCD from Windows": (pcd("ascii").replace(b"\n", b" \r\n"), ""),
    "PCD binary": (pcd("binary"), ""),
    "PCD compressed": (pcd("binary_compressed"), ""),
    "PCD with more": (pcd("binary", JOINED, "x y z intensity"), "'intensity'"),
    "PCD with missed rays": (pcd("binary", MISSED), "left out 1 of 6 points"),
    "PTS": ("5\n" + lines(), ""),
    "PTS of two scans": (
        f"2\n{lines(POINTS[:2], after=' -90 1 2 3')}3\n{lines(POINTS[2:], after=' -9 1 2 3')}",
        "'intensity'",
    ),
    "Parquet": (parquet(**XYZ), ""),
    "Parquet of lists": (parquet(name=[*"abcde"], vector=POINTS.tolist()), "'name'"),
    "Parquet of decimals": (parquet(**XYZ | {"x": [*map(decimal.Decimal, POINTS[:, 0])]}), ""),
    "Parquet with an index": (parquet(**XYZ, __index_level_0__=[7, 2, 4, 1, 9]), "is an index"),
    "xlsx": (xlsx(data=SHEET), ""),
    "xlsx with a title": (xlsx(data=[["Survey"], [], *([None, *row] for row in SHEET)]), "title"),
    "xlsx with totals": (xlsx(data=[*SHEET, ["Total", "=SUM(B2:B6)"]]), "totals"),
    "xlsx among sheets": (
        xlsx(hidden=[[1], [2]], notes=[["Version", 2]], data=SHEET, more=[[1], [2]]),
        "read the sheet 'data', and left out 'hidden', 'notes', 'more'",
    ),
    "gzip": (gzip.compress(lines().encode()), ""),
}
WEIGHTED = {
    "PLY": (ply("binary_little_endian", JOINED, "x y z weight"), ""),
    "PCD": (pcd("ascii", JOINED, "x y z weight"), ""),
    "Parquet": (parquet(Weight=WEIGHTS, **XYZ), ""),
    "xlsx": (xlsx(data=[["x", "y", "z", "Weight"], *JOINED.tolist()]), ""),
}


@pytest.mark.parametrize(
    ("content", "notice", "expected"),
    [(*case, np.full(5, 0.2)) for case in UNIFORM.values()]
    + [(*case, WEIGHTS / 8) for case in WEIGHTED.values()],
    ids=[*UNIFORM, *(f"weighted {name}" for name in WEIGHTED)],
)
def test_every_format_gives_the_same_measure(read, content, notice, expected):
    points, weights, notices = read(content)
    np.testing.assert_array_equal(points, POINTS)
    np.testing.assert_allclose(weights, expected, rtol=1e-6)
    assert notice in notices if notice else not notices


FAULTS = [
    (ply()[:-30], "cut short"),
    (ply("binary_little_endian")[:-42], "cut short"),
    (ply("binary_little_endian") + b"\1" * 12, "more than its header declares"),
    (ply() + b"3 0 1 2\n", "more than its header declares"),
    (ply(count=10**9), "past the limit"),
    (pcd("binary")[:-12], "declares 5 points, but has 4"),
    (pcd("ascii") + b"1 2 3\n", "declares 5 points, but has 6"),
    (pcd("binary", POINTS * [1, np.nan, 1]), "column 'y': nan is not a finite"),
    ("OFF\n5 2 0\n" + lines(POINTS[:4]) + FACES, "declares 5 vertices and 2 faces, but has 6 rows"),
    ("4OFF\n5 0 0\n" + lines(JOINED), "only three-dimensional"),
    (lines(before="v ") + "v 1 2", "vertex 5 .* fewer than three"),
    ("6\n" + lines(), "declares 6 points, but has 5"),
    (parquet(x=[1.5, None]), r"row 1 \(counting from 0\), column 'x': nan"),
    (parquet(x=[[1.5], [1.5, 2]]), "differ in length"),
    (parquet(**XYZ)[:-9], "cut short"),
    (xlsx(data=[*SHEET, [1, "#DIV/0!", 2]]), "row 7, column 'y': '#DIV/0!'"),
    (xlsx(data=[*SHEET, [1, 2]]), "row 7, column 'z': the cell is empty"),
    (xlsx(data=SHEET)[:-30], "cut short"),
    (gzip.compress(lines().encode())[:-9], "cut short"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_no_file_is_half_read(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@settings(max_examples=150)
@given(
    original=st.sampled_from([content for content, _ in UNIFORM.values()]),
    place=st.floats(0, 1),
    length=st.integers(0, 4),
    patch=st.binary(max_size=4),
)
def test_any_damage_gives_a_measure_or_a_clear_error(read, original, place, length, patch):
    original = original.encode() if isinstance(original, str) else original
    start = int(place * len(original))
    try:
        points, _, _ = read(original[:start] + patch + original[start + length :])
    except ValueError as error:
        assert "cloud: " in str(error) and str(error).endswith("."), error
    else:
        assert np.isfinite(points).all()


def test_other_properties_of_a_vertex_can_be_chosen(read):
    content = ply("binary_little_endian", JOINED, "x y z mass")
    points, weights, notices = read(content, columns=["z", "x"], weights="mass")
    np.testing.assert_array_equal(points, POINTS[:, [2, 0]])
    np.testing.assert_allclose(weights, WEIGHTS / 8, rtol=1e-6)
    assert not notices


@pytest.mark.parametrize("content", [ply(), pcd("ascii")], ids=["PLY", "PCD"])
def test_text_keeps_the_digits_that_its_declared_type_lacks(read, x64, content):
    assert read(content.replace(b"\n0.5", b"\n5000000.01", 1))[0][0, 0] == 5000000.01


def test_a_table_of_words_is_no_mesh(read):
    assert read("v 1.5 2 3\nf 2.5 1 3\nw 0.5 1 2\n")[0].shape == (3, 3)


def test_a_scan_without_a_header_warns_of_its_colours(read):
    assert "after the third" in read(lines(after=" 255 0 9"), "scan.xyz")[2]


def test_the_decimal_option_leaves_a_workbooks_own_numbers_alone(read):
    assert read(xlsx(data=[[1.125, "2,5"]]), decimal=",")[0].tolist() == [[1.125, 2.5]]


def test_gzip_is_measured_unpacked(read, monkeypatch):
    monkeypatch.setattr("measureformer.io._arrays.MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="unpacks to more than the limit of 1 MiB"):
        read(gzip.compress(b"1\n" * 2**20))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("PLY", "plyfile"),
        ("OBJ", "trimesh.exchange.obj"),
        ("OFF", "trimesh.exchange.off"),
        ("PCD", "pypcd4"),
        ("Parquet", "pyarrow"),
        ("xlsx", "openpyxl"),
    ],
)
def test_a_missing_library_names_the_command_that_installs_it(read, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "measureformer\[files\]"'):
        read(UNIFORM[name][0])


@pytest.mark.parametrize(
    ("header", "options", "notice", "expected"),
    [
        ("Z,x,y", {}, "matched by name", [2.5, 3.5, 1.5]),
        ("z,x,y", {"columns": [0, 1, 2]}, "paired in this order", [1.5, 2.5, 3.5]),
        ("y,x,h", {}, "paired in this order", [1.5, 2.5, 3.5]),
    ],
)
def test_columns_are_matched_across_files(tmp_path, header, options, notice, expected):
    (tmp_path / "a").write_bytes(ply())
    (tmp_path / "b").write_text(f"{header}\n1.5,2.5,3.5\n")
    with pytest.warns(UserWarning, match=notice):
        _, other = read_matched([tmp_path / "a", tmp_path / "b"], **options)
    assert other.measure.points.tolist() == [expected]


def test_a_text_in_a_code_page_is_read_with_a_notice(tmp_path):
    words = "It’s a café — “déjà vu”.\n"
    (tmp_path / "text").write_bytes(words.replace("\n", "\r\n").encode("cp1252"))
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read_text(tmp_path / "text") == words


def test_a_binary_file_is_no_text(tmp_path):
    (tmp_path / "text").write_bytes(parquet(**XYZ))
    with pytest.raises(ValueError, match="not plain text"):
        read_text(tmp_path / "text")
