import io
import pickle
import warnings
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import measureformer as mf

POINTS = np.array([[0.5, -1.25], [1.5, 3.0], [-2.0, 1234.5]])
WEIGHTS = np.array([2.0, 1.0, 1.0])
ROWS = "0.5,-1.25,2\n1.5,3,1\n-2,1234.5,1\n"
BARE = "0.5,-1.25\n1.5,3\n-2,1234.5\n"
TABLE = "x,y,weight\n" + ROWS


def prefixed(text, labels):
    return "".join(a + b for a, b in zip(labels, text.splitlines(True), strict=True))


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(*unnamed, **named):
    np.savez_compressed(buffer := io.BytesIO(), *unnamed, **named)
    return buffer.getvalue()


def savetxt(array, **options):
    np.savetxt(buffer := io.StringIO(), array, **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "cloud"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mu = mf.read(path, **options)
        notices = " ".join(str(notice.message) for notice in caught)
        return np.asarray(mu.points), np.exp(np.asarray(mu.log_weights)), notices

    return read


JOINED = np.column_stack([POINTS, WEIGHTS])
RECORDS = np.rec.fromarrays([*JOINED.T, ["a", "b", "c"]], names="x,y,weight,name")
WEIGHTED = {
    "commas": (TABLE, ""),
    "semicolons": (TABLE.replace(",", ";"), ""),
    "tabs": (TABLE.replace(",", "\t"), ""),
    "aligned": (prefixed(TABLE.replace(",", " \t  "), ["  ", " ", "", "\t"]), ""),
    "comma and tab": (TABLE.replace(",", ",\t"), ""),
    "decimal commas": (TABLE.replace(",", ";").replace(".", ","), ""),
    "decimal commas and spaces": (TABLE.replace(",", " ").replace(".", ","), ""),
    "quoted decimal commas": ('x,y,weight\n"0,5","-1,25",2\n"1,5",3,1\n-2,"1234,5",1', ""),
    "thousands": (TABLE.replace("1234.5", '"1,234.5"'), "thousands"),
    "typographic minus": (TABLE.replace("-", "−"), ""),
    "CRLF": (TABLE.replace("\n", "\r\n"), ""),
    "CR": (TABLE.replace("\n", "\r"), ""),
    **{
        code: (TABLE.replace("x", "μ").encode(code), "")
        for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1253")
    },
    "letter case": (TABLE.replace("weight", " WEIGHT "), ""),
    "weights first": ("Weights,x,y\n2,0.5,-1.25\n1,1.5,3\n1,-2,1234.5", ""),
    "title": ("Run 7, morning\n\n" + TABLE, "skipped row 1"),
    "padded title": ("Run 7,,\nRows,3,\n,,\n" + TABLE, "skipped row 1"),
    "units": ("x,y,weight\nm,s,kg\n" + ROWS, "skipped row 2"),
    "comments": ("# made 1 2 3\n" + TABLE.replace(",2\n", ",2 # heavy\n# more\n"), ""),
    "blank rows": (TABLE.replace("\n", "\n\n  \n") + ",,\n,,\n", ""),
    "bare delimiters": (TABLE.replace(",2\n", ",2\n,,\n"), "skipped row 3"),
    "bare tabs": (TABLE.replace(",2\n", ",2\n,,\n").replace(",", "\t"), "skipped row 3"),
    "labels that start with #": (prefixed(TABLE, ["token,", "##ing,", "a,", "#,"]), "starts a"),
    "only such labels": (prefixed(TABLE, ["colour,", "#f00,", "#001,", "#00f,"]), "starts a"),
    "a # in a label": (prefixed(TABLE, ["Room # id,", "a,", "Room # 4,", "Lot 5 # 2,"]), "text"),
    "a commented row": (prefixed(TABLE + "9,9,9", ["t,", "a,", "b,", "c,", "# d,"]), "row 5"),
    "digits in labels": (prefixed(TABLE, ["t,", "1 2,", "3 4,", "5 6 7,"]), "'t'"),
    "the same with tabs": (prefixed(TABLE, ["t,", *["1 2,"] * 3]).replace(",", "\t"), "'t'"),
    "a long cell": (prefixed(TABLE, ["t,", f'"{"a" * 140_000}",', "b,", "c,"]), "'t'"),
    "a cell of lines": (prefixed(TABLE, ["t,", '"a\n# 1 2\n\n3;4",', "b,", "c,"]), "rows 2 to 5"),
    "row names": (prefixed(TABLE, ["rownames,", "1,", "2,", "3,"]), "is an index"),
    "a counter": (prefixed(TABLE, ["Point No.,", "1,", "2,", "3,"]), "is an index"),
    "an identifier": (prefixed(TABLE, ["site_id,", "71,", "12,", "40,"]), "is an index"),
    "means as totals": (prefixed(TABLE + "0,9,4", ["t,", "a,", "b,", "c,", "Total,"]), "totals"),
    "two totals": (TABLE + "Sum,9,4\nMean,3,\n", "left out row 5"),
    "a token like a total": (prefixed(TABLE, ["t,", "a,", "b,", "total,"]), "kept row 4"),
    "a category like one": (prefixed(TABLE, ["t,", "Total,", "b,", "Total,"]), "kept row 2"),
    "trailing commas": ("x,y,weight\n" + ROWS.replace("\n", ",\n"), ""),
    "savetxt": (savetxt(JOINED, header="x y weight"), ""),
    "savetxt commas": (savetxt(JOINED, header="x y weight\nseed was 7", delimiter=","), ""),
    "labelled comment": (savetxt(JOINED, header="columns: x, y, weight"), ""),
    "pandas": (prefixed(TABLE, [",", "7,", "2,", "4,"]), "is an index"),
    "pandas twice": (prefixed(TABLE, [",Unnamed: 0,", "0,0,", "1,1,", "2,2,"]), "is an index"),
    "pandas numbered": ("0,1,weight\n" + ROWS, ""),
    "write.csv": (prefixed(TABLE, ['"",', '"1",', '"2",', '"3",']), "is an index"),
    "write.table": (prefixed(TABLE.replace(",", " "), ["", '"4" ', '"2" ', '"9" ']), "index"),
    "labels": (prefixed(TABLE, ["name,", '"a,\nb",', "7,", "2024-01-02 12:00,"]), "'name'"),
    "totals": (prefixed(TABLE + "0,1236.25,4", ["name,", "a,", "b,", "c,", "Total,"]), "totals"),
    "npz": (npz(points=POINTS, weights=WEIGHTS), ""),
    "npz with extras": (npz(points=POINTS, Weight=WEIGHTS, seed=3), "'seed'"),
    "npz of any name": (npz(cloud=POINTS, weights=WEIGHTS), ""),
    "npz of columns": (npz(x=POINTS[:, 0], y=POINTS[:, 1], weight=WEIGHTS), ""),
    "records": (npy(RECORDS), "'name'"),
}
UNIFORM = {
    "bare": (BARE, ""),
    "savetxt": (savetxt(POINTS), ""),
    "title": ("Results of run 3\n" + BARE.replace(",", " "), "skipped row 1"),
    "pandas": (prefixed("0,1\n" + BARE, [",", "0,", "1,", "2,"]), "is an index"),
    "labels": (prefixed(BARE, ["New York,", "Rome,", "Oslo,"]), "holds text"),
    "years": (prefixed("2019,2020\n" + BARE, ["country,", "A,", "B,", "C,"]), "column names"),
    "hidden row": (BARE + "#ff0000,1\n", "skipped row 4"),
    "unplaced weights": ("# the last column is the weight\n" + BARE, "speaks of weights"),
    "npy": (npy(POINTS), ""),
    "big-endian Fortran npy": (npy(np.asfortranarray(POINTS, ">f4")), ""),
    "npz": (npz(POINTS), ""),
}


@pytest.mark.parametrize(
    ("content", "notice", "expected"),
    [(*case, WEIGHTS / 4) for case in WEIGHTED.values()]
    + [(*case, np.full(3, 1 / 3)) for case in UNIFORM.values()],
    ids=[*WEIGHTED, *(f"uniform {name}" for name in UNIFORM)],
)
def test_every_way_to_save_a_cloud_gives_the_same_measure(read, content, notice, expected):
    points, weights, notices = read(content)
    np.testing.assert_array_equal(points, POINTS)
    np.testing.assert_allclose(weights, expected, rtol=1e-6)
    assert notice in notices if notice else not notices


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1\n2.5\n", {}, [[1], [2.5]]),
        ("x\n1\n", {}, [[1]]),
        ("3 4", {}, [[3, 4]]),
        ("0,0\n1,0\n", {}, [[0, 0], [1, 0]]),
        ("0,1\n0.5,0.5\n", {}, [[0, 1], [0.5, 0.5]]),
        ("0,1\n" + "0.5,2.0\n" * 6, {}, [[0.5, 2]] * 6),
        ("0,1\n" + "0.5,2.0\n" * 6, {"header": False}, [[0, 1]] + [[0.5, 2]] * 6),
        ("a,b\n0,1\n" + "0.5,2.0\n" * 6, {}, [[0, 1]] + [[0.5, 2]] * 6),
        ("t,a,b\np,1990,2000\nq,0.5,2\n", {}, [[1990, 2000], [0.5, 2]]),
        ("word,0,1\n" + "a,0.5,2.0\n" * 6, {}, [[0.5, 2]] * 6),
        ("0,1,label\n" + "0.5,2.0,a\n" * 6, {}, [[0.5, 2]] * 6),
        (",0,1\n7,0.5,2.0\n3,0.5,2.0\n", {}, [[0.5, 2]] * 2),
        ("1990,2000\n0.5,2\n", {"header": True}, [[0.5, 2]]),
        ("x\n0,5\n1\n", {"decimal": ","}, [[0.5], [1]]),
        ("1,250\t2\n", {"decimal": ","}, [[1.25, 2]]),
        ("1,250\t2\n", {"decimal": "."}, [[1250, 2]]),
        ("1,250;2\n", {}, [[1.25, 2]]),
        ("1|2\n", {"delimiter": "|"}, [[1, 2]]),
        (TABLE, {"columns": ["Y", 0]}, POINTS[:, ::-1]),
        (TABLE, {"columns": ["x", "y", "weight"]}, JOINED),
        (TABLE.replace("-1.25", ""), {"columns": "x"}, POINTS[:, :1]),
        (npz(a=POINTS, b=POINTS + 1), {"columns": ["b"]}, POINTS + 1),
        (npy(np.arange(2, dtype=np.uint8)), {}, [[0], [1]]),
    ],
    ids=range(23),
)
def test_small_files_and_options(read, content, options, expected):
    np.testing.assert_array_equal(read(content, **options)[0], expected)


@pytest.mark.parametrize("content", [ROWS, npy(JOINED)], ids=["text", "npy"])
@pytest.mark.parametrize("column", [2, "2", -1])
def test_weights_by_number(read, content, column):
    points, weights, _ = read(content, weights=column)
    np.testing.assert_array_equal(points, POINTS)
    np.testing.assert_allclose(weights, WEIGHTS / 4, rtol=1e-6)


def test_weights_can_be_ignored(read):
    points, weights, _ = read(TABLE, weights=False)
    np.testing.assert_array_equal(points, POINTS)
    np.testing.assert_allclose(weights, 1 / 3, rtol=1e-6)


FLOATS = "".join(f"{i * i % 7}.5,{i % 3}\n" for i in range(20))
DOUBTS = [
    ("x,y,label\n0.5,1.5,0\n2.5,3.5,1\n", (2, 3), "'label' as a coordinate, though it may hold cl"),
    (FLOATS, (20, 2), "column 1 (counting from 0) as a coordinate, though it may hold class"),
    ("day,x\n1,0.5\n2,4.5\n3,0.25\n", (3, 2), "counts the rows"),
    ("x,Weight (kg)\n0.5,2\n1.5,3\n", (2, 2), "may hold weights"),
    ("x;y\n1.250;2.500\n980;12.000\n", (2, 2), "If that marks thousands"),
    ("1;2\n" * 9000 + "1.250;2\n", (9001, 2), "row 9001: '1.250'"),
    ("a,1,2\nb,0.5,0.7\n", (2, 2), "for a point"),
    ("t,400,410,420\n" + "a,0.5,0.7,0.9\n" * 4, (4, 3), "for column names"),
    ("1 2\n3 1\n2 2\n1 4\n7 9\n", (5, 2), "kept row 5 as a point"),
    ('x,t\n1.5,"\n2.5,"\n3.5,a\n4.5,b\n', (3, 1), "rows 2 to 3 count as one"),
    ("1.5,2,\n" * 300 + "1.5,2,7\n", (301, 2), "empty above row 301"),
    ("1 2\t0.5\n3 4\t0.5\n", (2, 3), "split at spaces as at tabs"),
]


@pytest.mark.parametrize(("content", "shape", "notice"), DOUBTS, ids=range(len(DOUBTS)))
def test_a_doubtful_reading_is_announced(read, content, shape, notice):
    points, _, notices = read(content)
    assert points.shape == shape
    assert notice in notices


def test_a_coordinate_may_count_the_rows(read):
    points, _, notices = read("x,y\n1,0.5\n2,4.5\n3,0.25\n")
    assert points.tolist() == [[1, 0.5], [2, 4.5], [3, 0.25]]
    assert not notices


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-be"])
@pytest.mark.parametrize("rows", [1, 3000])
def test_a_column_is_found_by_its_accented_name(read, encoding, rows):
    content = ("Höhe;Länge (µm)\r\n" + "1,5;2,5\r\n" * rows).encode(encoding)
    assert read(content, columns=["Länge (µm)", "Ho\u0308he"])[0].tolist() == [[2.5, 1.5]] * rows


def test_a_record_array_may_have_the_width_of_an_embedding(read):
    table = np.arange(1536).reshape(2, 768) / 2
    np.testing.assert_array_equal(read(npy(np.rec.fromarrays(table.T)))[0], table)


FAULTS = [
    (TABLE.replace("1.5,3", "1.5,"), {}, "row 3, column 'y': the cell is empty"),
    ("1,\n3,4\n5,6\n", {}, "row 1, column 1 .*empty"),
    ("1\t\t3\n4\t5\t6\n", {}, "row 1, column 1 .*empty"),
    ('x\n1\n""\n2\n', {}, "row 3.*empty"),
    (TABLE.replace("3,1", "3,-1"), {}, "row 3, column 'weight': -1.0 is a negative weight"),
    ("x,weight\n1,0\n2,0\n", {}, "Every weight is zero"),
    ("x,weight\n1,heavy\n2,light\n", {}, "row 2, column 'weight': 'heavy' is not a number"),
    ("NaN,NaN\n1,2\n", {}, "row 1.*'NaN' is not a finite"),
    ("x,y\n1,nan\n2,nan\n", {}, "row 2, column 'y'"),
    (BARE + "#N/A,1\n", {}, "row 4.*#N/A"),
    (BARE * 200 + "1,oops\n", {}, "row 601.*'oops' is not a number"),
    ("1,2O\n3,4\n5,6\n", {}, "row 1.*'2O'"),
    ("x,y\n1,2O\n3,4\n", {}, "row 2.*'2O'"),
    ("1,2O\n3,4\n", {}, "row 1.*'2O'"),
    ("x,2020,2021\n" + ROWS, {}, "row 1.*turn the header option on"),
    (BARE + "1_0,2\n", {}, "row 4"),
    ("[1.5, 2, 3]\n[4, 5, 6]\n", {}, r"row 1.*'\[1.5'"),
    (BARE + "1,2,3\n", {}, "row 4.* has 3 cells, but other rows have 2"),
    ("1.5,2\n" + ROWS, {}, "row 1.* has 2 cells, but other rows have 3"),
    ("1 2 3\n4 5\n6 7 8\n", {}, "row 2.* has 2 cells"),
    ("x,y\n0,5,1,5\n2,5,3,5\n", {}, "row 1 has 2 names, but row 2 has 4"),
    ("x,y\n" + ROWS, {}, "row 1 has 2 names"),
    ('x,name\n1.5,"a\n2.5,b\n', {}, "row 2 opens a quote"),
    ("x\n0,5\n1,5\n", {}, "row 2: '0,5' is ambiguous"),
    ("1,5\n2,05\n", {}, "row 2: '2,05' is ambiguous"),
    ("1,250\t2\n", {}, "row 1: '1,250' is ambiguous"),
    ("0.5;1\n0,5;2\n", {}, "mixed: row 1 .* row 2"),
    ("x,weight,Weight\n1,2,3\n", {}, "both named as weights"),
    (TABLE, {"columns": ["z"]}, "no column is named 'z'. The columns are 'x', 'y'"),
    (TABLE, {"weights": 3}, "no column 3"),
    (TABLE, {"decimal": ";"}, "decimal must be"),
    ("", {}, "empty"),
    ("x,y\n", {}, "no rows of numbers"),
    (pickle.dumps(POINTS), {}, "neither text nor"),
    (npy(POINTS)[:-1], {}, "cut short"),
    (npz(POINTS)[:-30], {}, "cut short"),
    (npy(POINTS * [1, np.nan]), {}, r"row 0 \(counting from 0\), column 1.*nan is not a finite"),
    (npy(np.zeros((2, 2, 2))), {}, r"shape \(2, 2, 2\)"),
    (npy(POINTS * 1j), {}, "complex"),
    (npz(a=POINTS, b=POINTS), {}, "ambiguous which of the arrays 'a', 'b'"),
    (npz(points=POINTS, weights=[1, 2]), {}, "'weights' has 2 rows, but 'points' has 3"),
    (
        npy(POINTS).replace(b"(3, 2), }" + b" " * 15, b"(3" + b"0" * 15 + b", 2), }"),
        {},
        "too short",
    ),
    ("1\n" * 5_000_001, {}, "past the limit"),
    ("1," * 2**20, {}, "row 1 is longer than the limit"),
    ("1," * 2**16 + "1\n", {}, "past the limit"),
]


@pytest.mark.parametrize(("content", "options", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_with_its_row(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(ValueError, match="limit of 512 MiB"):
        mf.read(tmp_path / "large.csv")


def test_an_archive_is_measured_unpacked(read, monkeypatch):
    monkeypatch.setattr("measureformer.io._arrays.MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="unpacks to more than the limit of 1 MiB"):
        read(npz(np.zeros(2**18)))


def test_an_archive_that_could_unpack_without_bound_is_refused(read):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("points.npy", npy(POINTS))
    with pytest.raises(ValueError, match="not compressed as NumPy does"):
        read(buffer.getvalue())


def test_many_columns_of_text_give_few_notices(read):
    assert "left out 88 more such columns" in read(3 * ("1.5" + ",a" * 100 + "\n"))[2]


def test_another_zip_archive_is_refused(read):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", "")
    with pytest.raises(ValueError, match="as CSV"):
        read(buffer.getvalue())


@pytest.mark.parametrize("pack", [npy, npz])
def test_nothing_is_unpickled(read, tmp_path, pack):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with pytest.raises(ValueError, match="never loaded"):
        read(pack(np.array([Marker()])))
    assert not (tmp_path / "unpickled").exists()


def test_float32_never_loses_a_cloud_in_silence(read):
    far = "5000000.01 1\n5000000.02 1.5\n"
    assert "enable_x64" in read(far)[2]
    with pytest.raises(ValueError, match=r"row 2.*too large for float32"):
        read("1\n1e60\n")
    with jax.enable_x64(True):
        points, _, notices = read(far)
    assert points[:, 0].tolist() == [5000000.01, 5000000.02]
    assert not notices


def test_weights_beyond_float32_keep_their_logarithms(tmp_path):
    (tmp_path / "rare.csv").write_text("x,weight\n0,1e100\n1,1e-100\n")
    logs = mf.read(tmp_path / "rare.csv").log_weights
    np.testing.assert_allclose(logs, [0, -200 * np.log(10)], rtol=1e-6)


@settings(max_examples=60)
@given(
    table=arrays(float, st.tuples(st.integers(1, 5), st.integers(2, 4)), elements=st.floats(-9, 9)),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    above=st.sampled_from(["", "# a comment\n", "Results\n\n"]),
    named=st.booleans(),
)
def test_written_tables_come_back_exactly(read, x64, table, marks, encoding, above, named):
    header = marks[0].join("abcd"[: table.shape[1]]) + "\n" if named else ""
    text = above + header + savetxt(table, delimiter=marks[0]).replace(".", marks[1])
    np.testing.assert_array_equal(read(text.encode(encoding))[0], table)


def result_or_clear_error(read, content, **options):
    try:
        points, weights, _ = read(content, **options)
    except ValueError as error:
        # The reader's own messages are sentences; NumPy's and Python's are not.
        assert "cloud: " in str(error)
        assert str(error).endswith("."), error
    else:
        assert np.isfinite(points).all()
        assert weights.sum() == pytest.approx(1, abs=1e-5)


PIECES = [*',,;\t  \n\n\n\r"#.-e01', "2.5", "3,5", "nan", "x", "weight", "1e999", "\0", "é", "²"]


@settings(max_examples=400)
@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=30),
    header=st.sampled_from([None, None, True, False]),
    decimal=st.sampled_from([None, None, ".", ","]),
    weights=st.sampled_from([None, None, 1, "x"]),
)
def test_any_text_gives_a_measure_or_a_clear_error(read, pieces, header, decimal, weights):
    result_or_clear_error(read, "".join(pieces), header=header, decimal=decimal, weights=weights)


@settings(max_examples=200)
@given(
    original=st.sampled_from([npy(POINTS), npy(RECORDS), npz(points=POINTS, weights=WEIGHTS)]),
    place=st.floats(0, 1),
    length=st.integers(0, 4),
    patch=st.binary(max_size=4),
)
def test_any_damage_gives_a_measure_or_a_clear_error(read, original, place, length, patch):
    start = int(place * len(original))
    result_or_clear_error(read, original[:start] + patch + original[start + length :])
