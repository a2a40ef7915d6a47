import pytest

from measureformer import _base
from measureformer.kernels import _tiles


@pytest.fixture
def small_tiles(monkeypatch):
    """Many tiles, and ragged last ones, from a few dozen tokens."""
    monkeypatch.setattr(_tiles, "tile_shape", lambda m, n, *_: (min(m, 8), min(n, 16)))
    monkeypatch.setattr(_tiles, "squarish", lambda m, n, area: (min(m, 8), min(n, 16)))


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """The path that a GPU or a TPU takes by default, on whatever device is here."""
    monkeypatch.setattr(_base, "platform", lambda: "tpu")
