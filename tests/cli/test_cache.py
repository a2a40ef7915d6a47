"""The command line's folder of compiled programs."""

import jax
import numpy as np
import platformdirs
import pytest

from measureformer.cli._cache import compilation_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    yield tmp_path / "measureformer/programs"
    jax.config.update("jax_enable_compilation_cache", before)


def run_a_command(enabled=True):
    """Compile a function that this process has not seen, and return the programs found ready."""
    hits = []

    def listen(event, **_):
        hits.extend([event] * event.endswith("cache_hits"))

    jax.monitoring.register_event_listener(listen)
    try:
        with compilation_cache(enabled=enabled):
            assert jax.jit(lambda x: 3 * x + 1)(np.float32(2)) == 7
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert not jax.config.jax_compilation_cache_dir
    return len(hits)


def test_a_second_run_finds_its_program(folder):
    assert [run_a_command(), run_a_command(), run_a_command(enabled=False)] == [0, 1, 0]


def test_no_cache_writes_nothing(folder):
    run_a_command(enabled=False)
    assert not folder.exists()


@pytest.mark.filterwarnings("always")
def test_a_damaged_cache_is_rebuilt(folder):
    run_a_command()
    for entry in folder.glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [run_a_command() for _ in range(3)] == [0, 0, 1]


@pytest.mark.filterwarnings("always")
def test_a_folder_that_cannot_be_made_costs_only_the_compiling(folder, capsys):
    folder.parent.write_text("a file is in the way")
    assert [run_a_command(), run_a_command()] == [0, 0]
    assert folder.parent.read_text() == "a file is in the way"
    assert not capsys.readouterr().err
