"""What can be checked of a TPU without its compiler: the programs it is given, and its float64.

That float64 is a pair of float32s. Here a CPU stands in for it, by rounding the result of every
operation to 45 bits and to float32's range.
"""

import functools
import re
import types
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

import measureformer as mf
from measureformer import _base, bounds, probes
from tests.kernels import reference
from tests.lowered import in_pairs_of_float32

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def tpu_by_default(monkeypatch):
    jax.clear_caches()  # Programs that were traced for a CPU must not be reused, nor these there.
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    yield
    jax.clear_caches()


def clouds(scale, n=12, m=9, dim=3):
    """Two measures whose points a TPU holds exactly, and the distances between those."""
    rng = np.random.default_rng(0)
    x, y = ((scale * rng.normal(size=(k, dim))).astype("f4").astype("f8") for k in (n, m))
    return mf.Measure(x, rng.random(n)), mf.Measure(y, rng.random(m)), cdist(x, y)


def test_the_stand_in_has_fewer_digits_and_less_range(x64):
    found = in_pairs_of_float32(jnp.square, np.array([1 + 2**-40, 1 + 2**-50, 1e-30, 1e30]))
    assert found.tolist() == [1 + 2**-39, 1, 0, np.inf]


@pytest.mark.parametrize(
    ("power", "solve"),
    [
        (1, functools.partial(mf.w1, method="exact")),
        (1, functools.partial(mf.w1, method="sinkhorn", rtol=0.01)),
        (1, mf.w1),
        (2, functools.partial(mf.w2, rtol=0)),
    ],
    ids=["exact", "sinkhorn", "auto", "w2"],
)
def test_brackets_hold(x64, power, solve):
    problems = [clouds(scale, 96, 90) for scale in (1e-30, 1e-3, 1, 7, 1e30)]
    batch = (mf.stack([problem[side] for problem in problems]) for side in (0, 1))
    found = in_pairs_of_float32(lambda *batch: jax.lax.map(lambda x: solve(*x), batch), *batch)
    for (mu, nu, costs), lower, upper in zip(problems, found.lower, found.upper, strict=True):
        a, b = (np.asarray(side.weights) for side in (mu, nu))
        exact = costs.max() * ot.emd2(a, b, (costs / costs.max()) ** power) ** (1 / power)
        assert 0.98 * exact < lower <= exact <= upper < 1.02 * exact


def test_a_bracket_holds_for_a_move_whose_square_underflows(x64):
    mu, nu = mf.Measure([[0.0, 0.0], [1.0, 0.0]]), mf.Measure([[0.0, 2.0**-90], [1.0, 2.0**-90]])
    found = in_pairs_of_float32(functools.partial(mf.w1, method="sinkhorn"), mu, nu)
    assert found.lower <= 2.0**-90 <= found.upper < 1e-15


def test_traced_weights_keep_their_ratios_and_their_differences(x64):
    weights = np.array([[1e30, 0, 1e-5, 3], [1, 1, 1, 1 - 2**-44]])
    logs = in_pairs_of_float32(jax.vmap(lambda w: mf.Measure(np.ones(4), w).log_weights), weights)
    np.testing.assert_allclose(np.exp(logs), weights / weights.sum(1, keepdims=True), rtol=2e-7)
    assert logs[1, 3] < logs[1, 0]


@pytest.mark.parametrize(
    ("a", "b"),
    [([1, 1, 1 - 2**-last], [1, 1, 1]) for last in (53, 50, 44)]
    + [([1, 2, 4 + 2**-20], [1, 2, 4])],
)
def test_brackets_hold_for_weights_that_pass_between_the_host_and_a_tpu(x64, a, b):
    x, a, b = np.arange(3.0), np.array(a, float), np.array(b, float)
    below = [np.cumsum([Fraction(w) / sum(map(Fraction, side)) for w in side]) for side in (a, b)]
    exact, nu = abs(below[0] - below[1]).sum(), mf.Measure(x, b)
    built_there = jax.tree.map(jnp.asarray, in_pairs_of_float32(lambda a: mf.Measure(x, a), a))
    sent_there = jax.tree.map(lambda y: jax.lax.reduce_precision(y, 8, 44), (mf.Measure(x, a), nu))
    for found in mf.w1(built_there, nu), in_pairs_of_float32(mf.w1, *sent_there):
        assert float(found.lower) <= exact <= float(found.upper) < 2e-6


def test_the_losses_and_their_gradients_with_padding(x64):
    mu, nu, _ = clouds(1e-25)
    mu = mu.pad(14)

    @jax.value_and_grad
    def losses(points):
        moved = mu.replace(points=points)
        return mf.sinkhorn(moved, nu) + mf.sliced_w1(KEY, moved, nu)

    value, gradient = in_pairs_of_float32(losses, mu.points)
    with jax.default_device("cpu"):
        expected = jax.jit(losses)(mu.points)
    np.testing.assert_allclose(value, expected[0], rtol=1e-4)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-4)


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_attention_at_the_ends_of_the_range(x64, backend):
    q, k, v, log_weights = reference.arrays(0, 5, 40, dtype="float64", padding=3)
    attend = functools.partial(mf.attend, backend=backend)
    huge = np.full_like(v, 2.0**126)
    found = in_pairs_of_float32(attend, 0 * q, k, huge, 0 * log_weights.clip(-1))
    np.testing.assert_allclose(found, 2.0**126, rtol=1e-12)
    # All the scores overflow downwards, which must not pass for a query that sees no key.
    sunk = in_pairs_of_float32(attend, np.full_like(q, 1e30), -1e30 * (1 + abs(k)), v, log_weights)
    assert np.isnan(sunk).all()


def test_traced_bounds_stay_above_those_of_the_host(x64):
    def both(model, mu):
        local = bounds.output_distance(model, mu, margin=0.01)
        return jnp.array([bounds.log_lipschitz(model, radius=3.0), local])

    with jax.default_device("cpu"):
        model, mu = mf.Transformer.init(KEY, dim=3, depth=1, heads=1), clouds(1, n=4)[0].pad(5)
    found, on_host = in_pairs_of_float32(both, model, mu), both(model, mu)
    assert (on_host <= found).all()
    np.testing.assert_allclose(found, on_host, rtol=0.02)


def test_a_slope(x64):
    square = lambda mu: mu.map(lambda x: x**2)  # noqa: E731
    mu = mf.Measure([1.0, 3.0, 9.0], [1.0, 1.0, 1e-30])
    found = in_pairs_of_float32(lambda mu: probes.slope(KEY, square, mu, metric="w2"), mu)
    assert 6 - 1e-6 <= found <= 18 + 1e-6


def lowered_products(function, *arguments):
    """The matrix products of a program, which must have nothing that the compiler refuses."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert not re.findall(r"shift_right_arithmetic.*i64>|LuDecomposition.*f64>", text)
    return re.findall(r"stablehlo.dot_general.*", text)


def weighted_w1(mu, nu):
    return mf.w1(mf.Measure(mu.points, mu.weights), nu)


PROGRAMS = {
    "w1": weighted_w1,
    "w1 by sinkhorn": functools.partial(mf.w1, method="sinkhorn"),
    "sinkhorn": jax.grad(mf.sinkhorn),
    "bounds": lambda mu, _: bounds.output_distance(
        mf.Transformer.init(KEY, dim=12, depth=1, heads=1), mu, margin=0.01
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_lower_to_what_a_tpu_can_do(monkeypatch, dtype, name):
    # A call to the host cannot be lowered for a device that is not here.
    zeros = lambda _, shapes, *arrays, **options: jax.tree.map(jnp.zeros_like, shapes)  # noqa: E731
    monkeypatch.setattr(jax, "pure_callback", zeros)
    pair = clouds(1, *((3, 3) if name == "bounds" else (400, 401)), dim=12)[:2]
    # It multiplies in bfloat16 unless it is told otherwise.
    assert not [line for line in lowered_products(PROGRAMS[name], *pair) if "HIGHEST" not in line]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("dense", "f8"), ("tiled", "f8"), ("chebyshev", "f8"), ("cudnn", jnp.bfloat16)],
)
def test_attention_lowers(x64, backend, dtype):
    derivatives = reference.first_order(backend=backend)
    assert lowered_products(derivatives, *reference.arrays(0, 3001, 3001, d=1, dtype=dtype))


def test_a_models_gradient_lowers(dtype):
    model, mu = mf.Transformer.init(KEY, dim=12, depth=1, heads=2), clouds(1, 301, dim=12)[0]
    assert lowered_products(jax.grad(lambda model, mu: model(mu).points.sum()), model, mu)


@pytest.mark.parametrize(("default", "precise"), [("tpu", "cpu"), ("gpu", "gpu")])
def test_float64_leaves_a_tpu_and_stays_on_a_gpu(monkeypatch, default, precise):
    with jax.enable_x64(True):
        wide = mf.Measure([[0.0], [1.0]])
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    where = _base.keeps_float64(lambda _: _base.platform())
    with probes.precise():
        assert _base.platform() == precise
    assert where(wide) == precise
    assert where(mf.Measure([[0.0], [1.0]])) == default


def test_float64_that_cannot_leave_a_tpu_is_not_taken_for_the_hosts(x64):
    seen, wide = [], mf.Measure([[0.0], [1.0]])
    look = _base.keeps_float64(lambda *_: seen.append(_base.platform()))
    jax.jit(lambda: look(wide))()
    chip = types.SimpleNamespace(platform="tpu")
    look(wide, types.SimpleNamespace(committed=True, devices=lambda: [chip]))
    look(jax.device_put(wide, jax.devices("cpu")[0]))
    assert seen == ["tpu", "tpu", "cpu"]
