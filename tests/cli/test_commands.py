import json
import subprocess
import sys
import typing

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import inspection, studies
from measureformer.cli import main
from measureformer.cli._study import Name


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("name;x;y;Weight\np;0,0;0,0;1\nq;1,5;0,0;3\n")
    (tmp_path / "b.txt").write_text("0 3\n1.5 3\n1.5 3\n1.5 3\n")
    (tmp_path / "line.txt").write_text("1\n2\n")
    (tmp_path / "hole.csv").write_text("x,y\n1,2\n3,\n")


@pytest.fixture
def calls(monkeypatch):
    """Record what the command asks of the library, without the cost of a real probe."""
    calls = []

    def record(*args, **options):
        calls.append((args, options))
        return mf.Report(name="probe", config={}, results={"answer": 1})

    monkeypatch.setattr(inspection, "probe", record)
    monkeypatch.setattr(inspection, "probe_model", record)
    return calls


def test_w1_prints_a_bracket_and_its_notices_apart(capsys):
    assert main(["w1", "a.csv", "b.txt", "--json"]) == 0
    out, err = capsys.readouterr()
    bracket = json.loads(out)
    assert bracket["lower"] <= 3 <= bracket["upper"] <= 3.003
    assert "notice" in err and "name" in err
    assert main(["w1", "a.csv", "b.txt"]) == 0
    assert "W1 = 3 " in capsys.readouterr().out


def test_the_commands_say_what_they_read(calls, capsys):
    for command in "w1 a.csv b.txt", "probe a.csv --queries b.txt":
        assert main(command.split()) == 0
        err = capsys.readouterr().err
        assert "a.csv: read 2 points from columns 'x', 'y', with weights in column 'Weight'." in err
        assert "b.txt: read 4 points from columns 0, 1, with equal weights." in err


def test_two_files_are_matched_by_the_names_of_their_columns(calls, capsys, tmp_path):
    (tmp_path / "c.csv").write_text("weight,y,x\n1,0,0\n3,0,1.5\n")
    assert main(["w1", "a.csv", "c.csv", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["lower"] == 0 and "matched by name" in err
    assert main(["probe", "a.csv", "--queries", "c.csv"]) == 0
    assert calls[0][1]["queries"].points.tolist() == [[0, 0], [1.5, 0]]


@pytest.mark.parametrize(("dim", "told"), [(2, True), (1, False)])
def test_w1_tells_the_cost_of_a_long_solve_before_it_starts(dim, told, capsys, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    np.save("large.npy", np.random.default_rng(0).normal(size=(200_000, dim)))
    monkeypatch.setattr(mf, "w1", interrupt)
    assert main(["w1", "large.npy", "large.npy"]) == 130
    assert ("40,000,000,000 pairs of points" in capsys.readouterr().err) == told


def test_w1_writes_the_plan_of_the_distance_that_it_prints(capsys, tmp_path):
    (tmp_path / "near.txt").write_text("0 0\n5 0\n")
    (tmp_path / "far.txt").write_text("5 1\n0 3\n")
    for flags, distance in ([], 2.0), (["--w2"], 5**0.5):
        assert main(["w1", "near.txt", "far.txt", "--plan", "plan.csv", "--json", *flags]) == 0
        bracket = json.loads(capsys.readouterr().out)
        assert bracket["lower"] <= distance <= bracket["upper"] and bracket["converged"]
        assert (tmp_path / "plan.csv").read_text() == "a,b,mass\n0,1,0.5\n1,0,0.5\n"


def test_a_plan_never_replaces_a_point_file(capsys, tmp_path):
    before = (tmp_path / "a.csv").read_text()
    assert main(["w1", "a.csv", "b.txt", "--plan", "./a.csv"]) == 2
    assert "would replace the point file" in capsys.readouterr().err
    assert (tmp_path / "a.csv").read_text() == before


def test_probe_saves_what_it_prints(calls, capsys, tmp_path):
    assert main(["probe", "a.csv", "--depth", "3", "--standardize", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "reports/probe/report.json").read_text())
    assert printed["config"] == {"points": "a.csv", "standardize": True}
    assert (tmp_path / "reports/probe/report.html").exists()
    (mu,), options = calls[0]
    np.testing.assert_allclose(mu.points, [[-(3**0.5), 0], [3**-0.5, 0]], rtol=1e-6)
    assert options["depth"] == 3


def test_a_model_is_a_checkpoint_or_a_name(calls, tmp_path):
    mf.save("model.safetensors", mf.Linear.init(jax.random.key(0), dim=2))
    assert main(["probe", "b.txt", "--model", "model.safetensors"]) == 0
    assert isinstance(calls[0][1]["model"], mf.Linear)
    (tmp_path / "words.txt").write_text("Héllo\r\nworld", encoding="utf-16", newline="")
    assert main(["probe", "--model", "some/name", "--text", "words.txt"]) == 0
    assert calls[1][0] == ("some/name",)
    assert calls[1][1]["text"] == "Héllo\nworld"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("probe missing.csv", "missing.csv"),
        ("probe hole.csv", "row 3"),
        ("probe b.txt --out b.txt/report", "Choose another folder"),
        ("probe b.txt --text b.txt", "--text needs --model"),
        ("probe b.txt --model b.txt", "Cannot load"),
        ("probe --model some/name --depth 3", "--depth"),
        ("probe --seed -1", "--seed"),
        ("probe --columns x,y", "--columns needs a point file"),
        ("probe --model ~nobody-at-all/model b.txt", "no folder"),
        ("probe \x1b[2J<b>$.csv", r"\x1b[2J<b>$.csv: No such file"),
        ("study search-shift --scale paper", "Unknown scale 'paper'"),
        ("w1 b.txt line.txt", "dimensions differ"),
        ("study search-shift --dim 8", "no --dim"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_no_work(command, message, calls, capsys, tmp_path):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert message in err and len(err.splitlines()) == 1
    assert not (out or calls or (tmp_path / "reports").exists())


def test_every_study_has_a_name_on_the_command_line():
    named = {name.replace("-", "_") for name in typing.get_args(Name)}
    assert named == set(studies.__all__) - {"probe", "probe_model"}


def test_standardizing_survives_huge_coordinates(calls, tmp_path):
    (tmp_path / "huge.txt").write_text("1e300\n-1e300\n")
    assert main(["probe", "huge.txt", "--standardize"]) == 0
    np.testing.assert_allclose(calls[0][0][0].points, [[1], [-1]])


def test_a_disk_that_fills_during_the_work_still_prints_the_result(
    calls, capsys, full_disk, tmp_path
):
    main(["probe"])
    before = (tmp_path / "reports/probe/report.json").read_bytes()
    capsys.readouterr()
    with full_disk(100):
        assert main(["probe", "b.txt", "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)["results"] == {"answer": 1}
    assert "report.json: File too large. Nothing was replaced." in err
    assert (tmp_path / "reports/probe/report.json").read_bytes() == before


INTERRUPTED = """
import atexit, runpy, signal, sys
import measureformer.cli._probe as command

atexit.register(print, "Python shut down, perhaps under a running compilation.")
signal.signal(signal.SIGINT, signal.default_int_handler)
command.deliver = lambda *_, **__: (print("so far"), signal.raise_signal(signal.SIGINT))
sys.argv = ["measureformer", "probe"]
runpy.run_module("measureformer", run_name="__main__")
"""


def test_ctrl_c_ends_the_program_at_once_with_130():
    child = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (130, "so far\n")
    assert "interrupted" in child.stderr and "Traceback" not in child.stderr


def test_an_interrupt_keeps_the_earlier_report(calls, monkeypatch, tmp_path):
    main(["probe"])
    before = (tmp_path / "reports/probe/report.json").read_bytes()

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(inspection, "probe", interrupt)
    assert main(["probe"]) == 130
    assert (tmp_path / "reports/probe/report.json").read_bytes() == before
