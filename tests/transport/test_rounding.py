"""A bracket contains W1 for the weights as written, which fractions give exactly on a line."""

import decimal
import functools
import itertools
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import measureformer as mf

pytestmark = pytest.mark.full_xla

METHODS = ["auto", "exact", "sinkhorn"]


def on_a_line(x, a, y, b):
    """∫ |F - G|, with no rounding."""
    atoms = []
    for points, weights, sign in (x, a, 1), (y, b, -1):
        weights = [Fraction(float(weight)) for weight in weights]
        total = sign * sum(weights)
        atoms += [(Fraction(float(p)), w / total) for p, w in zip(points, weights, strict=True)]
    spots, masses = zip(*sorted(atoms), strict=True)
    steps = zip(itertools.accumulate(masses), spots, spots[1:], strict=False)
    return sum(abs(excess) * (right - left) for excess, left, right in steps)


def assert_contains(bracket, value):
    lower, upper = float(bracket.lower), float(bracket.upper)
    assert lower <= value <= upper, (lower, float(value), upper)  # Python compares these exactly


def in_the_plane(points, weights):
    return mf.Measure(np.c_[points, np.zeros_like(points)], weights)


@functools.partial(jax.jit, static_argnames="method")
def compiled(mu, nu, method):
    return mf.w1(mu, nu, method=method)


@functools.partial(jax.jit, static_argnames="method")
def built_under_jit(x, a, y, b, method):
    return mf.w1(mf.Measure(x, a), mf.Measure(y, b), method=method)


@st.composite
def near_pairs(draw, dtype):
    """Points and weights of two measures that differ little, anywhere in the float range."""
    info, rng = np.finfo(dtype), np.random.default_rng(draw(st.integers(0, 2**32)))
    small = st.sampled_from([0.0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-5, 1e-2])
    x = rng.integers(4, size=8) * 1.0 if draw(st.booleans()) else rng.standard_t(2, 8).clip(-9, 9)
    y = x + draw(small) * rng.normal(size=8)
    a = np.exp(draw(st.sampled_from([0.0, 1e-9, 1e-5, 1.0, 12.0])) * rng.normal(size=8))
    b = a * (1 + draw(small) * np.sign(x - x.mean()))  # errors that all push one way
    if draw(st.booleans()):
        b = b[::-1]
    edges = [info.minexp - 8, info.minexp + 2, -30, 0, 30, info.maxexp - 16]
    unit, offset = 2.0 ** draw(st.sampled_from(edges)), draw(st.sampled_from([0, 1000]))
    x, y = (((points + offset) * unit).astype(dtype) for points in (x, y))
    if draw(st.booleans()):
        x[0] = y[0] = draw(st.sampled_from([1, info.max / 2]))
    return x, a, y, b


@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
@settings(max_examples=150)
@given(data=st.data())
def test_brackets_contain_the_distance_for_the_written_weights(method, dtype, data):
    x, a, y, b = data.draw(near_pairs(dtype))
    value, mu, nu = on_a_line(x, a, y, b), in_the_plane(x, a), in_the_plane(y, b)
    assert_contains(mf.w1(mu, nu, method=method), value)
    assert_contains(compiled(mu, nu, method), value)
    if method == "exact":
        assert_contains(mf.w1(mf.Measure(x, a), mf.Measure(y, b)), value)
        a, b = a.astype(dtype), b.astype(dtype)
        assert_contains(built_under_jit(x, a, y, b, method), on_a_line(x, a, y, b))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("change", [1e-5, 1e-9, 1e-15])
@pytest.mark.parametrize("first", [0.5, 0.3])
def test_weights_that_round_alike_are_told_apart(first, change, method):
    x = np.arange(8.0)
    a, b = (np.pad([first + d, 1 - first - d], (0, 6)) for d in (change, -change))
    mu, nu = in_the_plane(x, a), in_the_plane(x, b)
    for bracket in mf.w1(mu, nu, method=method), compiled(mu, nu, method):
        assert_contains(bracket, on_a_line(x, a, x, b))


@pytest.mark.parametrize("method", METHODS)
def test_a_split_atom_is_at_distance_zero(method):
    bracket = mf.w1(
        in_the_plane([0, 0, 0, 7.0], None), in_the_plane([0, 7.0], [3, 1]), method=method
    )
    assert bracket.lower == 0 and bracket.converged


def test_the_written_weights_keep_an_eager_bracket_tight():
    mu, nu = mf.Measure([0, 1], [0.50001, 0.49999]), mf.Measure([0, 1], [0.49999, 0.50001])
    for first, second in (mu, nu), (mu.pad(5).map(jnp.negative), nu.map(jnp.negative)):
        bracket = mf.w1(first, second)
        assert bracket.converged and bracket.lower <= 2e-5 <= bracket.upper
    bracket = mf.w1(mf.mix([mu, nu], [1, 3]), nu)
    assert bracket.converged and bracket.lower <= 5e-6 <= bracket.upper


def test_errors_of_many_atoms_that_all_point_one_way_are_covered():
    x = np.repeat([0.0, 1.0], 5000)
    a, b = 1 + x * 1e-3, 1 + x * (1e-3 + 3e-7)
    for distance in mf.w1, jax.jit(mf.w1):
        assert_contains(distance(mf.Measure(x, a), mf.Measure(x, b)), on_a_line(x, a, x, b))


def test_many_atoms_on_one_point_are_summed_within_the_bracket(x64):
    mu = mf.Measure(np.repeat([0.0, 1.0], [150_001, 149_999]))
    assert_contains(mf.w1(mu, mf.Measure([0.0, 1.0])), Fraction(1, 300_000))


@pytest.mark.parametrize("spot", [0.0, 1e-60])
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(("far", "log_mass"), [(1e300, -800), (1e30, -60)])
def test_a_mass_that_is_lost_in_a_sum_still_counts(far, log_mass, dim, spot, x64):
    mu = mf.Measure(np.outer([0, far], np.eye(dim)[0]), log_weights=[0, log_mass])
    bracket = mf.w1(mu, mf.Measure(spot * np.eye(1, dim)))
    value = Fraction(far) * Fraction(decimal.Decimal(log_mass).exp())
    assert_contains(bracket, value + Fraction(spot))


WAYS_TO_MOVE = {
    "replace": lambda mu, a, y: mu.replace(points=y),
    "the same weights": lambda mu, a, y: mf.Measure(y, a),
}


@pytest.mark.parametrize("way", WAYS_TO_MOVE)
@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_moving_the_points_alone_stays_tight(way, method, transform):
    rng = np.random.default_rng(0)
    x, a = np.c_[np.arange(8), np.zeros(8)].astype("f4"), rng.random(8, "f4")
    y = x + np.float32([[1e-6, 0]])

    @transform
    def distance(x, a, y):
        mu = mf.Measure(x, a)
        return mf.w1(mu, WAYS_TO_MOVE[way](mu, a, y), method=method, rtol=1e-4)

    bracket = distance(x, a, y)
    assert_contains(bracket, on_a_line(x[:, 0], a, y[:, 0], a))
    assert bracket.upper - bracket.lower <= 1e-4 * bracket.upper
    assert distance(x, a, x).upper == 0


def test_a_layer_passes_on_the_written_weights():
    mu = mf.Measure([[0.0, 1.0], [1.0, 0.0]], [0.3, 0.7])
    model = mf.Transformer.init(jax.random.key(0), dim=2, depth=1)
    assert mf.w1(model(mu), model(mf.Measure(mu.points, [0.3, 0.7]))).upper == 0


def test_a_position_cost_is_the_one_that_was_written():
    mu, nu = mf.Measure([0.0], positions=[0]), mf.Measure([0.0], positions=[3])
    for cost in 0.1, 0.7, 1.9:
        distance = functools.partial(mf.w1, position_cost=cost)
        for bracket in distance(mu, nu), jax.jit(distance)(mu, nu):
            assert_contains(bracket, 3 * Fraction(cost))


def test_what_is_known_of_the_weights_causes_no_new_trace():
    chex.clear_trace_counter()
    distance = jax.jit(chex.assert_max_traces(lambda mu, nu: mf.w1(mu, nu).value, n=1))
    measures = [mf.Measure([0.0, 4.0], weights) for weights in (None, [1, 3], [3, 1])]
    values = [float(distance(measures[0], nu)) for nu in measures]
    assert values == pytest.approx([0, 1, 1])


@pytest.mark.parametrize("exponent", [-120, 0, 110])
def test_sliced_w1_neither_drifts_nor_leaves_the_float_range(exponent):
    x = 2.0**exponent * (1000 + np.repeat([0.0, 1.0], 10**5))
    value = mf.sliced_w1(jax.random.key(0), mf.Measure(x), mf.Measure(x[:3]))
    assert float(value) == pytest.approx(2.0**exponent / 2, rel=1e-5, abs=0)
