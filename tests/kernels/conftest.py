import pytest

from measureformer.kernels import _tiles


@pytest.fixture
def small_tiles(monkeypatch):
    """Many tiles, and ragged last ones, from a few dozen tokens."""
    monkeypatch.setattr(_tiles, "tile_shape", lambda m, n, *_: (min(m, 8), min(n, 16)))
