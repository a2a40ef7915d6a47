import ast
import subprocess
import sys
from pathlib import Path

import pytest

import measureformer as mf

EVERY_PACKAGE = """
import sys
import jax
from jax._src import xla_bridge

before = dict(jax.config.values)
from measureformer import *

heavy = {"ott", "ot", "flax", "optax", "orbax", "diffrax", "matplotlib", "torch", "rich", "jinja2"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
"""

HELP = """
import contextlib, sys
from measureformer.cli import main

for command in [], ["probe"], ["w1"], ["study"]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
packages = {name.split(".")[1] for name in sys.modules if name.startswith("measureformer.")}
assert packages == {"cli"}, packages
assert not {"jax", "numpy"} & set(sys.modules)
"""

PROBE = """
import sys
from measureformer.cli import main

assert main(["probe", "--depth", "0"]) == 2
assert "measureformer.inspection._page" in sys.modules
assert "measureformer.studies" not in sys.modules
"""

ONE_STUDY = """
import sys
from measureformer import studies

studies.arithmetic
loaded = {name.split(".")[2] for name in sys.modules if name.startswith("measureformer.studies.")}
assert "_arithmetic" in loaded and not {"_stability", "_smoothness", "_gaussian_flow"} & loaded
"""


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_no_package_starts_a_backend_or_loads_anything_heavy():
    run(EVERY_PACKAGE)


def test_the_package_and_its_help_load_neither_jax_nor_a_package():
    assert run(HELP).count("usage: measureformer") == 4


def test_the_main_report_loads_no_study_and_a_study_loads_no_other():
    run(PROBE)
    run(ONE_STUDY)


def test_type_checkers_and_programs_see_the_same_names():
    tree = ast.parse(Path(mf.__file__).read_text())
    guarded = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {}
    exec(ast.unparse(ast.Module(guarded.body, [])), {}, declared)
    assert declared == {name: getattr(mf, name) for name in mf.__all__}
    assert declared.keys() <= set(dir(mf))


def test_a_broken_flax_is_named_with_both_versions(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    for convert in mf.from_flax, mf.to_flax:
        with pytest.raises(ImportError, match=r"flax \d.* under jax \d.*Upgrade flax"):
            convert(mf.Linear([[1.0]]))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Section'"):
        mf.Section  # noqa: B018
