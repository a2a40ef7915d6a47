import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf


@given(st.lists(st.floats(1e-30, 1e30), min_size=4, max_size=4))
def test_weights_are_normalised_alike_with_and_without_jit(weights):
    expected = np.log(weights) - np.log(np.sum(weights))
    for build in mf.Measure, jax.jit(mf.Measure):
        mu = build(np.zeros(4), np.array(weights))
        np.testing.assert_allclose(mu.log_weights, expected, rtol=1e-5, atol=2e-5)


def test_a_flat_array_of_integers_is_a_float_cloud_on_the_line(dtype):
    mu = mf.Measure(np.array([1, 4], np.uint8))
    assert (mu.points.shape, mu.points.dtype, mu.log_weights.dtype) == ((2, 1), dtype, dtype)


def test_half_precision_points_keep_float32_weights():
    mu = mf.Measure(jnp.ones((3, 2), jnp.bfloat16))
    assert (mu.points.dtype, mu.log_weights.dtype) == (jnp.bfloat16, jnp.float32)


def test_a_tiny_mass_survives_as_a_logarithm():
    layer = mf.Attention.from_matrices([[1.0]], [[1.0]])
    for mu in (
        mf.Measure([0.0, 11.0], log_weights=[0, -100]),
        mf.Measure([0.0, 11.0], [1, np.exp(-100)]),
    ):
        assert layer(mu).points[1, 0] == pytest.approx(11)


def test_a_subnormal_weight_is_zero_with_a_warning():
    with pytest.warns(UserWarning, match="too small for float32"):
        assert mf.Measure([0, 1], np.array([1, 1e-40], "f4")).log_weights[1] == -np.inf


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_padding_may_hold_anything_and_has_no_gradient(transform):
    def log_moment(points, weights):
        return mf.Measure(points, weights).expect(lambda x: jnp.log(x[0]))

    points, weights = jnp.array([1.0, np.e, jnp.nan]), jnp.array([1.0, 1.0, 0.0])
    assert transform(log_moment)(points, weights) == pytest.approx(0.5)
    in_points, in_weights = transform(jax.grad(log_moment, (0, 1)))(points, weights)
    np.testing.assert_allclose(in_points, [0.5, 0.5 / np.e, 0], rtol=1e-6)
    np.testing.assert_allclose(in_weights, [-0.25, 0.25, 0], rtol=1e-6)


@pytest.mark.parametrize("weights", [[1.5, -0.5], [0.0, 0.0], [np.nan, 1.0], [np.inf, 1.0]])
def test_invalid_weights_raise_or_become_nan_under_jit(weights):
    with pytest.raises(ValueError, match="weight"):
        mf.Measure([0.0, 1.0], weights)
    assert np.isnan(jax.jit(mf.Measure)(jnp.zeros(2), jnp.array(weights)).weights).any()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: mf.Measure(np.zeros((2, 3, 4))), ValueError, "mf.stack"),
        (lambda: mf.Measure([]), ValueError, "empty"),
        (lambda: mf.Measure([[1, 2], [3]]), ValueError, "unequal length"),
        (lambda: mf.Measure(["a"]), TypeError, "real numbers"),
        (lambda: mf.Measure([1j]), TypeError, "real numbers"),
        (lambda: mf.Measure([0.0, np.nan]), ValueError, "Point 1"),
        (lambda: mf.Measure([1e300]), ValueError, "float32"),
        (lambda: mf.Measure([0, 1], [1]), ValueError, "one per point"),
        (lambda: mf.Measure([0], [1], log_weights=[0]), ValueError, "both"),
        (lambda: mf.Measure([0], positions=[0.5]), TypeError, "integers"),
        (lambda: mf.Measure([0], positions=[2**40]), ValueError, "below"),
        (lambda: mf.Measure([0, 1]).pad(1), ValueError, "down to 1"),
        (lambda: mf.stack([]), ValueError, "at least one"),
        (lambda: mf.mix([mf.Measure([0]), mf.Measure([[0, 1]])]), ValueError, "one dimension"),
        (
            lambda: mf.mix([mf.Measure([0]), mf.Measure([0], positions=[0])]),
            ValueError,
            "positions",
        ),
        (lambda: mf.stack([mf.Measure([0])]).expect(jnp.sum), ValueError, "jax.vmap"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_mixture_mixes_expectations():
    mixture = mf.mix([mf.Measure([0.0, 2.0]), mf.Measure([5.0]), mf.Measure([9.0])], [3, 1, 0])
    assert mixture.expect(jnp.sum) == pytest.approx(0.75 * 1 + 0.25 * 5)


def test_stacking_is_the_same_on_the_host_and_under_jit():
    measures = [
        mf.Measure([[1.0], [2.0]], [1, 3], positions=[4, 5]),
        mf.Measure([[6.0], [7.0], [8.0]], [0, 1, 1], positions=[0, 1, 2]),
    ]
    stacked = mf.stack(measures)
    np.testing.assert_array_equal(stacked.points[..., 0], [[1, 2, 2], [6, 7, 8]])
    np.testing.assert_allclose(stacked.weights, [[0.25, 0.75, 0], [0, 0.5, 0.5]], rtol=1e-6)
    np.testing.assert_array_equal(stacked.positions, [[4, 5, 5], [0, 1, 2]])
    for traced in jax.jit(mf.stack)(measures), jax.jit(lambda: mf.stack(measures))():
        jax.tree.map(np.testing.assert_array_equal, traced, stacked)


def test_building_and_stacking_compile_nothing_for_a_new_size(caplog):
    with jax.log_compiles():
        mf.stack([mf.Measure(np.ones((n, 7)), np.ones(n)) for n in (101, 103)])
        assert not caplog.records
        jnp.ones((107, 7))
        assert caplog.records


def test_float64_measures_are_stacked_and_mixed_without_enabling_float64():
    with jax.enable_x64(True):
        measures = [mf.Measure([1 + 1e-12]), mf.Measure([0.0, 2.0])]
    for joined in mf.stack(measures), mf.mix(measures):
        assert np.asarray(joined.points).flat[0] == 1 + 1e-12


def test_a_measure_prints_its_first_atoms_when_it_can():
    mu = mf.Measure(np.arange(140.0).reshape(20, 7), positions=np.arange(20) + 100)
    title, header, first, *_, last = str(mu).splitlines()[-11:]
    assert header.split() == ["weight", "position", "x0", "x1", "x2", "x3", "x4", "x5", "…"]
    assert first.split() == ["0", "0.05", "100", "0", "1", "2", "3", "4", "5", "…"]
    assert (title, last) == (repr(mu).splitlines()[-1], "… and 12 more")
    unreadable = [mf.stack([mu]), jax.eval_shape(lambda: mu)]
    jax.eval_shape(unreadable.append, mu)
    assert [str(nu) for nu in unreadable] == [repr(nu) for nu in unreadable]


def test_a_pushforward_keeps_weights_and_positions():
    mu = mf.Measure([[3.0, 4.0], [0.0, 1.0]], [1, 3], positions=[7, 8])
    norms = mu.map(jnp.linalg.norm)
    np.testing.assert_allclose(norms.points, [[5], [1]])
    np.testing.assert_array_equal(norms.log_weights, mu.log_weights)
    np.testing.assert_array_equal(norms.positions, [7, 8])


def test_measures_come_back_from_vmap_and_jacobians():
    batch = jax.vmap(mf.Measure)(jnp.zeros((5, 3, 2)))
    assert batch.weights.shape == (5, 3)
    assert jax.jacfwd(mf.Measure)(jnp.zeros((3, 2))).points.shape == (3, 2, 3, 2)
    with pytest.raises(AttributeError):
        batch.points = None


def test_a_map_may_be_undefined_at_padding():
    def total(points):
        return mf.Measure(points, [1, 0]).map(lambda y: y / jnp.linalg.norm(y)).expect(jnp.sum)

    gradient = jax.jit(jax.grad(total))(jnp.array([[1.0, 0.0], [0.0, 0.0]]))
    np.testing.assert_allclose(gradient, [[0, 1], [0, 0]], atol=1e-6)


@given(st.lists(st.floats(2.0**-126, 2.0**127, width=32), min_size=4, max_size=4))
def test_log_weights_are_as_accurate_as_brackets_assume(weights):
    for build in mf.Measure, jax.jit(mf.Measure):
        logs = np.asarray(build(np.zeros(4), np.float32(weights)).log_weights, float)
        errors, allowed = logs - np.log(weights), 2.0**-23 * (1 + np.abs(logs))
        assert (errors - allowed).max() <= (errors + allowed).min()  # apart from a constant


@pytest.mark.parametrize("build", [mf.Measure, jax.jit(mf.Measure)])
def test_unequal_weights_are_never_stored_as_uniform(build):
    weights = np.ones(1000, "f4")
    assert np.ptp(build(np.zeros(1000), weights).log_weights) == 0
    weights[7] = np.nextafter(weights[7], 2)
    assert np.ptp(build(np.zeros(1000), weights).log_weights) > 0


@pytest.mark.parametrize(
    "arguments",
    [
        (np.ma.masked_equal([0.0, 1.0, -9999.0], -9999.0),),
        ([0.0, 1.0, 5.0], np.ma.masked_equal([1, 1, 99], 99)),
        (list(np.ma.masked_invalid([[0.0], [1.0], [np.nan]])),),
    ],
)
def test_a_masked_atom_is_padding(arguments):
    np.testing.assert_allclose(mf.Measure(*arguments).weights, [0.5, 0.5, 0])


def test_masks_that_hide_part_of_an_atom_or_every_atom_are_named():
    with pytest.warns(UserWarning, match="1 of 2 atoms are masked only in part"):
        assert mf.Measure(np.ma.masked_equal([[0, 1], [2, 9]], 9)).weights.tolist() == [1, 0]
    with pytest.raises(ValueError, match="Every atom"):
        mf.Measure(np.ma.masked_equal([[0, 9], [2, 9]], 9))


@pytest.mark.parametrize(
    "points",
    [
        [[5e6 + 0.1, 0], [5e6 + 0.2, 0]],
        [[5e6 + 0.1, 0], [5e6 + 0.2, 0], [0, 0]],
        [2**24, 2**24 + 1],
        [1, 1 + 1e-9],
        [1e-50, 2e-50],
        1.7e9 + 1000.0 * np.arange(10),
    ],
)
def test_rounding_that_changes_the_cloud_is_a_warning(points):
    with pytest.warns(UserWarning, match="Rounding these .* Subtract a common offset"):
        mf.Measure(points)


def test_ordinary_rounding_is_no_warning():
    normal, cauchy = (np.random.default_rng(0).standard_t(df, 10**5) for df in (100, 1))
    with warnings.catch_warnings(action="error"):
        for points in normal, cauchy, 1000 + normal[:1000], [0.1 + 0.2, 0.3], [0.1]:
            np.testing.assert_array_equal(mf.Measure(points).points[:, 0], np.float32(points))


def test_an_expectation_over_many_atoms_does_not_drift():
    mean = mf.Measure(np.full(10**6, 200, "f4")).expect(lambda x: x)
    assert mean[0] == pytest.approx(200, abs=0.01)
