"""A stored piece of a study is reused only by the code and the libraries that computed it."""

import importlib.metadata
import itertools

import jax
import pytest

from measureformer.studies import _store


@pytest.fixture
def runs(tmp_path):
    """A function that asks for one piece, and returns the number of the run that computed it."""
    count = itertools.count(1).__next__
    return lambda: _store.Store(tmp_path / "out").get("piece", {"seed": 0}, count)


@pytest.mark.parametrize("library", ["measureformer", "jax", "jaxlib", "numpy", "optax"])
def test_another_version_computes_again(library, runs, monkeypatch):
    assert [runs(), runs()] == [1, 1]
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "99" if name == library else version(name)
    )
    assert [runs(), runs()] == [2, 2]


def test_another_precision_computes_again(runs):
    assert runs() == 1
    with jax.enable_x64(True):
        assert runs() == 2


def test_an_edited_source_computes_again_and_trains_afresh(runs, tmp_path, monkeypatch):
    source = tmp_path / "package" / "kernels" / "_dense.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(_store, "_PACKAGE", source.parents[1])
    monkeypatch.setattr(_store, "_code_digest", _store._code_digest.__wrapped__)
    numbers, folders = [], set()
    for text in "SCALE = 1", "SCALE = 2", "SCALE = 1":
        source.write_text(text)
        numbers.append(runs())
        folders.add(_store.Store(tmp_path).scratch("piece", {}))
    assert numbers == [1, 2, 1] and len(folders) == 2
