import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import control
from tests.control import reference


def labelled_w2(x, y, price):
    labels = np.arange(len(x)) / len(x)
    cost = np.sum((x[:, None] - y[None]) ** 2, axis=2) + price * (labels[:, None] - labels) ** 2
    return ot.emd2([], [], cost)


@pytest.mark.parametrize(("tokens", "dim"), [(2, 1), (3, 2), (5, 1)])
def test_cost_is_the_labelled_w2_at_a_high_price(x64, tokens, dim):
    # Clipping puts many tokens in corners, where a swap saves the most.
    x, y = np.random.default_rng(0).normal(scale=2, size=(2, 1000, tokens, dim)).clip(-1, 1)
    expected = [labelled_w2(*pair, price=tokens**2 * 4 * dim) for pair in zip(x, y, strict=True)]
    np.testing.assert_allclose(control.Ensemble(x, y).losses(), expected, atol=1e-12)


def test_a_price_linear_in_the_length_is_too_low():
    x, y = np.array([[0.0], [1.0]]), np.array([[1.0], [0.0]])
    assert labelled_w2(x, y, price=1.5) == pytest.approx(0.375)
    assert labelled_w2(x, y, price=4.0) == control.Ensemble([x], [y]).risk() == 1


@pytest.mark.parametrize("cells", [None, 8])
def test_push_follows_the_formula(dtype, cells):
    rng = np.random.default_rng(0)
    actions, (x, y) = reference.random_actions(rng, 3, 2), reference.task(rng, 6, 3, 2)
    moved = control.Ensemble(x, y).push(actions.model(), cells=cells)
    assert moved.inputs.points.dtype == dtype
    tolerance = 50 * np.finfo(dtype).eps
    expected = reference.run(actions, range(3), x, cells)
    np.testing.assert_allclose(moved.inputs.points, expected, atol=tolerance)
    np.testing.assert_allclose(moved.targets.points, reference.nearest(y, cells), atol=tolerance)


def test_risk_weighs_pairs_and_tokens_and_ignores_padding():
    inputs = mf.stack([mf.Measure([1.0, 0.0], [1, 3]), mf.Measure([0.5])])
    data = control.Ensemble(inputs, np.zeros((2, 2, 1)), [2, 1])
    assert data.risk() == pytest.approx(0.25)
    assert data.risk(lambda mu: mu.map(lambda x: x + 1)) == pytest.approx((2 * 1.75 + 2.25) / 3)


def test_actions_can_be_fitted_by_gradient(x64):
    rng = np.random.default_rng(1)
    actions, (x, y) = reference.random_actions(rng, 1, 2), reference.task(rng, 6, 3, 2)
    gradient = jax.jit(jax.grad(lambda u: control.Ensemble(x, y).risk(u.model())))(actions)
    step = 1e-6 * rng.normal(size=(1, 2, 2))
    ends = [actions.replace(Q=actions.Q + sign * step) for sign in (1, -1)]
    high, low = (reference.losses(end, [0], x, y).mean() for end in ends)
    assert np.vdot(gradient.Q, step) == pytest.approx((high - low) / 2, rel=1e-5, abs=0)


def test_sampled_and_jittered_actions_stay_in_range():
    actions = control.Actions.sample(jax.random.key(0), 50, dim=2, scale=0.5)
    assert all(0.45 < np.abs(leaf).max() <= 0.5 for leaf in jax.tree.leaves(actions))
    jittered = actions[:2].jitter(jax.random.key(1), 50, scale=0.01)
    assert 0.009 < np.abs(jittered.V - np.tile(actions.V[:2], (25, 1, 1))).max() < 0.0101
    with pytest.raises(IndexError):
        actions[50]


def test_open_loop_model_survives_a_checkpoint(tmp_path):
    model = reference.random_actions(np.random.default_rng(0), 2, 2).model()
    mf.save(tmp_path / "model.safetensors", model)
    loaded = mf.load(tmp_path / "model.safetensors")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, model))


round_masses = jax.jit(control.quantize, static_argnames="levels")


@given(st.lists(st.integers(0, 1000), min_size=6, max_size=6).filter(any), st.sampled_from([1, 20]))
def test_rounded_masses_lie_on_the_lattice_within_the_l1_bound(masses, levels):
    mu = mf.Measure(np.zeros(6), masses)
    before, after = np.asarray(mu.weights), np.asarray(round_masses(mu, levels=levels).weights)
    np.testing.assert_allclose(after * levels, np.round(after * levels), atol=1e-4)
    assert after.sum() == pytest.approx(1)
    assert np.abs(after - before).sum() <= 6 / (2 * levels) + 1e-6
    assert np.abs(after - before).max() < 1 / levels
    assert not after[before == 0].any()


def test_equal_masses_change_only_if_the_length_does_not_divide_the_levels():
    data = control.Ensemble(np.zeros((2, 3, 1)), np.zeros((2, 3, 1)))
    np.testing.assert_allclose(round_masses(data, levels=21).inputs.weights, 1 / 3, rtol=1e-6)
    rounded = round_masses(data, levels=20).targets.weights
    np.testing.assert_allclose(rounded, [[0.35, 0.35, 0.3]] * 2, rtol=1e-6)


@given(st.integers(1, 50))
def test_tokens_go_to_the_nearest_centre(cells):
    x = np.append(np.random.default_rng(cells).uniform(-1, 1, 30), [-1, 1])[:, None]
    rounded = control.quantize(mf.Measure(x), cells=cells).points
    np.testing.assert_allclose(rounded, reference.nearest(x, cells), atol=1e-6)


ZEROS = np.zeros((2, 3, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: control.Ensemble(ZEROS[0], ZEROS[0]), r"\[n, N, d\]"),
        (lambda: control.Ensemble(ZEROS, ZEROS[:1]), "needs one target"),
        (lambda: control.Ensemble(ZEROS + np.nan, ZEROS), "NaN"),
        (lambda: control.Ensemble(ZEROS, ZEROS, [1, -1]), "not negative"),
        (lambda: control.Ensemble(ZEROS, np.zeros((2, 3, 2))).risk(), "targets' dimension"),
        (
            lambda: control.Ensemble(ZEROS, mf.stack([mf.Measure(ZEROS[0], [1, 2, 3])] * 2)),
            "row by row",
        ),
        (lambda: control.quantize(mf.Measure([2.0]), cells=4), "Rescale or clip"),
        (lambda: control.quantize(mf.Measure([0.0]), levels=10**9), "at most"),
        (lambda: control.Actions(**dict.fromkeys("WAbQKV", jnp.zeros((1, 2, 2)))), "five matrices"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_model_must_map_measures_to_measures():
    data = control.Ensemble(ZEROS, ZEROS)
    with pytest.raises(TypeError, match=r"actions\.model\(\)"):
        data.risk(reference.random_actions(np.random.default_rng(0), 1, 1))
    with pytest.raises(TypeError, match="must return a Measure"):
        data.risk(lambda mu: mu.points)
