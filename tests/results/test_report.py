import json
import math
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from measureformer._base import literal, panels, require_writable
from measureformer.results import Claim, Report, Section, Table

NASTY = "<script>alert(1)</script> $\\oops$ [bold]"


def example(**changes):
    fields = {
        "name": "example",
        "config": {"seed": 0, "file": Path("cloud.csv")},
        "results": {"curve": jnp.array([1.0, jnp.inf, -jnp.inf, jnp.nan]), "n": np.int64(3)},
        "claims": [Claim.check("small", "It is small.", np.float32(0.5), high=1)],
    }
    return Report(**fields | changes)


@pytest.mark.parametrize(
    ("measured", "ends", "holds"),
    [
        (1, {"low": 0, "high": 1}, True),
        (1.1, {"low": 0, "high": 1}, False),
        (-1, {"low": 0}, False),
        (math.nan, {"high": 1}, False),
        (math.inf, {"low": 1}, True),
        (7, {}, None),
    ],
)
def test_a_verdict_is_computed_from_the_measurement(measured, ends, holds):
    assert Claim.check("name", "Statement.", measured, **ends).holds is holds


def test_a_saved_report_is_strict_json_and_reads_back_equal(tmp_path):
    example().save(tmp_path)
    data = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert list(data) == ["format", "name", "config", "environment", "results", "claims"]
    assert data["results"] == {"curve": [1.0, "inf", "-inf", None], "n": 3}
    assert Report.load(tmp_path) == example()


def test_a_users_text_stays_text():
    figure, (ax,) = panels()
    ax.set_title(literal(NASTY))
    section = Section(NASTY, NASTY, Table([NASTY], [[NASTY]]), figure, [(NASTY, 1.0)], True)
    report = example(name=NASTY, config={NASTY: NASTY}, sections=[section])
    assert "<script>" not in report.to_html()
    assert "&lt;script&gt;" in report.to_html()
    assert "data:image/png;base64," in report.to_html()
    assert NASTY in str(report)


def test_control_characters_and_undecodable_names_are_spelled_out():
    text = "\x1b[2J\udcff"
    figure, (ax,) = panels()
    ax.set_title(literal(text))
    report = example(sections=[Section(text, "", Table([text], [[text]]), figure, summary=True)])
    assert str(report).count(r"\x1b[2J\udcff") == 3
    assert r"\x1b[2J\udcff" in report.to_html()


def test_a_failed_claim_shows_beside_a_summary():
    section = Section("Summary", table=Table(["a"], [[1]]), summary=True)
    failed = Claim.check("too-large", "It is small.", 2, high=1)
    assert "too-large" in str(example(sections=[section], claims=[failed]))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_full_disk_keeps_both_earlier_files(tmp_path, full_disk):
    example().save(tmp_path)
    before = files(tmp_path)
    # There is room for the JSON, but not for the page.
    with pytest.raises(OSError, match=r"Nothing was replaced.*report\.html"), full_disk(1000):
        example(name="later").save(tmp_path)
    assert files(tmp_path) == before


def test_an_interrupt_at_the_last_write_keeps_both_earlier_files(tmp_path):
    example().save(tmp_path)
    before = files(tmp_path)
    with pytest.raises(KeyboardInterrupt), mock.patch("os.fsync") as fsync:
        fsync.side_effect = [None, KeyboardInterrupt]
        example(name="later").save(tmp_path)
    assert files(tmp_path) == before


def test_saving_again_keeps_a_private_file_private(tmp_path):
    page = example().save(tmp_path)
    page.chmod(0o600)
    assert example().save(tmp_path).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "name": "cut', "not a whole"),
        ("[1, 2]", "not a whole"),
        ('{"format": 1}', "not a whole"),
        ('{"format": 2}', "upgrade"),
        (example().to_json().replace('"holds": true', '"holds": "yes"'), "not a whole"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "report.json")


def test_an_unwritable_folder_is_found_without_creating_anything(tmp_path):
    require_writable(tmp_path / "new" / "folder")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Choose another folder"):
        require_writable(tmp_path / "file" / "folder")
    with pytest.raises(OSError, match="too long"):
        require_writable(tmp_path / "new" / ("x" * 300))
    (tmp_path / "report.json").mkdir()
    with pytest.raises(OSError, match="not a regular file"):
        require_writable(tmp_path, "report.json")


def test_a_format_1_report_opens_whole():
    """Every later release must pass this on the same file: never regenerate it."""
    path = Path(__file__).parents[1] / "data" / "report-1.json"
    report = Report.load(path)
    assert report.results["tokens"]["lipschitz"]["w1"]["token"] == 87
    stored = json.loads(path.read_text())
    assert all(report.to_dict()[key] == stored[key] for key in stored.keys() - {"format"})
    assert report.claims[0].statement in report.to_html()
