import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from measureformer.kernels import _chebyshev, attend
from tests.kernels import reference
from tests.kernels.reference import arrays, assert_close, assert_first_order

pytestmark = pytest.mark.full_xla

chebyshev = functools.partial(attend, backend="chebyshev")
N = 600


@pytest.fixture(autouse=True)
def grids_at_any_size(monkeypatch):
    """Interpolate even where tiles would be quicker, so that the reference stays cheap."""

    def sizes(q, v):
        # Each grid takes seconds to compile, so only one shape of input gets a second.
        return [64, 256] if q.shape == (N, 1) else [{1: 64, 2: 32, 3: 24}[q.shape[1]]]

    monkeypatch.setattr(_chebyshev, "grid_sizes", sizes)


_choose = jax.jit(_chebyshev.choose_grid)


def choice(q, k, v, log_weights):
    return int(_choose(q[:, 0], k[:, 0], v[:, 0], log_weights[0] - log_weights.max())[0])


def line(m=N, dtype="float32"):
    return arrays(0, m, N, heads=1, d=1, dtype=dtype)


@pytest.mark.parametrize("d", [1, 3])
def test_the_interpolant_is_accurate(d):
    q, k, v, log_weights = arrays(d, N, N, heads=1, d=d, padding=5)
    k[:5] = v[:5] = 0
    q = q / 4
    assert choice(q, k, v, log_weights) == 0
    expected = reference.attention(q, k, v, log_weights, scale=1.0)
    assert_close(chebyshev(q, k, v, log_weights, scale=1.0), expected, 2e-5)


@pytest.mark.slow
def test_derivatives_with_grouped_heads():
    q, k, v, log_weights = arrays(0, N // 3, N, heads=4, groups=2, d=2, padding=5)
    assert choice(q * 0.4, k, v, log_weights[:1]) == 0
    functions = (functools.partial(f, scale=0.4) for f in (chebyshev, reference.attention))
    assert_first_order(*functions, (q, k, v, log_weights), 5e-5)


def test_sharper_attention_gets_a_finer_grid_and_then_tiles():
    q, k, v, log_weights = line()
    choices = []
    for sharpness in np.geomspace(0.1, 1000, 17, dtype=np.float32):
        choices.append(choice(sharpness * q, k, v, log_weights))
        expected = reference.attention(sharpness * q, k, v, log_weights)
        assert_close(chebyshev(sharpness * q, k, v, log_weights, scale=1.0), expected, 1e-4)
    assert choices == sorted(choices)
    assert set(choices) == {0, 1, 2}


def test_a_key_that_wins_only_between_two_nodes_is_noticed():
    _, k, v, log_weights = line()
    q = np.linspace(-1, 1, N, dtype=np.float32).reshape(N, 1, 1)
    k[:], v[:], log_weights[:] = 0, 0, -np.inf
    # The middle key wins for |q| < 0.0025, and is invisible at every node of the coarse grid.
    k[:3, 0, 0], v[1], log_weights[0, :3] = (-2000, 0, 2000), 1, (0, 5, 0)
    expected = reference.attention(q, k, v, log_weights)
    assert expected.max() > 0.5
    assert_close(chebyshev(q, k, v, log_weights, scale=1.0), expected, 1e-5)


def test_constant_values_do_not_hide_sharp_weights():
    q, k, v, log_weights = line()
    assert choice(100 * q, k, np.ones_like(v), log_weights) == 2


def test_outlying_queries_do_not_stretch_the_box():
    q, k, v, log_weights = line()
    q[:3, 0, 0] = 1e3, -1e4, 50
    assert choice(q, k, v, log_weights) == 0
    expected = reference.attention(q, k, v, log_weights)
    assert_close(chebyshev(q, k, v, log_weights, scale=1.0), expected, 2e-5)


def test_no_mass_gives_zero():
    q, k, v, log_weights = line()
    assert not chebyshev(q, k, v, log_weights - np.inf, scale=1.0).any()


@pytest.mark.slow
def test_float64_and_second_derivatives_at_coincident_queries(x64):
    q, k, v, log_weights = line(100, "float64")
    q = np.full_like(q, 0.5)
    assert choice(q, k, v, log_weights) == 0

    def curvature(backend):
        gradient = jax.grad(lambda q: jnp.sin(attend(q, k, v, log_weights, backend=backend)).sum())
        return jax.jit(lambda q: jax.jvp(gradient, (q,), (q,)))(q)

    for ours, exact in zip(curvature("chebyshev"), curvature("dense"), strict=True):
        assert_close(ours, exact, 1e-8)


def test_vmap_keeps_the_branches_lazy():
    q, k, v, log_weights = line(100)
    batch = np.stack([q, 100 * q]), np.stack([k, -k])

    def gradients(backend):
        gradient = jax.grad(lambda q, k: attend(q, k, v, log_weights, backend=backend).sum())
        return jax.jit(jax.vmap(gradient)).lower(*batch)

    def has_batched_products(lowered):
        return re.search("dot_general.*batching_dims", lowered.as_text())

    ours, dense = gradients("chebyshev"), gradients("dense")
    assert has_batched_products(dense)
    assert not has_batched_products(ours)
    assert_close(ours.compile()(*batch), dense.compile()(*batch), 1e-4)


def test_only_grids_that_save_time_are_tried(monkeypatch):
    monkeypatch.undo()
    short, long = (jax.ShapeDtypeStruct((n, 2), "float32") for n in (100, 2**20))
    assert _chebyshev.grid_sizes(short, short) == []
    assert _chebyshev.grid_sizes(long, long) == [32, 64, 128, 256]
    assert_close(chebyshev(*arrays(0, 5, 9)), reference.attention(*arrays(0, 5, 9)), 1e-6)


def test_wide_heads_are_refused():
    with pytest.raises(ValueError, match="1 to 3"):
        chebyshev(*arrays(0, 5, 5, d=4))
