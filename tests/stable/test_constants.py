"""Every constant against a closed form, and against an optimiser that tries to exceed it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import bounds, probes, stable
from measureformer.stable._step import step_constant, step_share

KEY = jax.random.key(0)
MU = mf.Measure(np.random.default_rng(0).normal(size=(6, 2)))


def constant(model, **options):
    return math.exp(bounds.log_lipschitz(model, radius=math.inf, **options))


def tied(step, **options):
    return stable.GaussianAttention(np.eye(2)[:, None], [step], [0.0], **options)


def shares(model, **options):
    found = probes.global_constants(KEY, model, MU, **options)
    assert found.holds, found
    return {side: found.witnessed[side] / (found.proven[side] or 1) for side in found.pairs}


@jax.jit
def constant_and_share(push, pull, budget):
    share = step_share(push, pull, budget)
    slopes = jax.grad(lambda *sizes: step_constant(*sizes) + step_share(*sizes, budget), (0, 1))
    return step_constant(push, pull), share, jnp.array(slopes(push, pull))


def by_brute_force(push, pull):
    turns = np.linspace(0, np.pi, 20_001)
    images = (pull - push) / 2 + (pull + push) / 2 * np.exp(1j * turns)
    return np.max(abs(images) + abs(1 - images))


sizes = st.one_of(st.just(0.0), st.floats(1e-3, 3), st.floats(-15, 30).map(lambda power: 10**power))


@given(push=sizes, pull=sizes, budget=st.one_of(st.just(1.0), st.floats(1.01, 5), st.just(1e25)))
def test_a_steps_constant_and_its_share_of_a_budget_match_brute_force(push, pull, budget):
    found, share, slopes = map(np.float64, constant_and_share(push, pull, budget))
    assert found == pytest.approx(by_brute_force(push, pull), rel=1e-5)
    assert by_brute_force(share * push, share * pull) == pytest.approx(min(budget, found), rel=1e-5)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    ("step", "expected"), [(0.5, 1.446), (1, 1.893), (1.8, 2.607), (3, 5), (-1, 3)]
)
def test_one_gaussian_layer_attains_its_constants_within_one_percent(step, expected):
    assert constant(tied(step)) == pytest.approx(expected, rel=3e-3)
    assert min(shares(tied(step)).values()) > 0.99


def test_a_causal_mask_costs_more_than_the_symmetric_constant():
    found = probes.global_constants(KEY, tied(1.0, causal=True), MU)
    assert 1.04 * constant(tied(1.0)) < found.witnessed["both"] <= found.proven["both"] < 2.001
    mu = MU.replace(positions=jnp.arange(6))
    # W1 lets mass change its position, which a mask cannot bear. Moves of each token keep it.
    assert bounds.output_distance(tied(1.0, causal=True), mu, margin=1.0, metric="w1") == math.inf
    assert bounds.output_distance(tied(1.0, causal=True), mu, margin=1.0) == found.proven["both"]


def test_heads_of_either_sign_stay_within_their_constants_and_orthogonal_ones_cost_as_one():
    apart = stable.GaussianAttention(np.eye(2)[:, :, None], [1.0, 1.0], [0.0, 1.0])
    assert constant(apart) == pytest.approx(1.9005, rel=1e-3)
    # One head pushes while the other pulls, which costs more than either does alone.
    assert shares(apart.replace(steps=1.8 * apart.steps))["both"] > 0.99
    rng = np.random.default_rng(0)
    for _ in range(4):
        layer = stable.GaussianAttention(rng.normal(size=(2, 2, 1)), *rng.normal(size=(2, 2)))
        assert min(shares(layer).values()) > 0.6


def test_an_untied_layer_attains_the_sum_of_its_two_constants():
    eye = np.eye(2)[:, None]
    layer = stable.GaussianAttention(2 * eye, [1.0], [0.0], -eye, eye.swapaxes(0, 1), [[0.3, 0.1]])
    sides = [constant(layer, side=side) for side in ("queries", "context", "both")]
    assert sides == pytest.approx([1, 2, 3], rel=2e-3)
    assert min(shares(layer).values()) > 0.99


def test_a_chain_that_holds_its_context_is_not_a_product():
    layers = mf.Linear(0.1 * np.eye(2)), stable.Centre(1.0)
    assert constant(mf.Transformer(*layers)) == pytest.approx(0.2)
    assert constant(mf.Cross(*layers)) == pytest.approx(1.1)
    assert min(shares(mf.Cross(*layers)).values()) > 0.99


def test_constants_compose_through_depth_and_caps_in_cross_attention():
    cross = stable.GaussianAttention.init(KEY, dim=2, heads=2, query_dim=1, step=5.0)
    model = mf.Transformer(
        mf.Residual(stable.Capped(cross, 0.5)),
        stable.Capped(mf.MLP.init(KEY, dim=1, activation="gelu"), 0.5),
    )
    assert constant(model[0]) == pytest.approx(1.5, rel=1e-4)
    assert constant(model[1]) == pytest.approx(0.5, rel=1e-4)
    assert min(shares(model, queries=mf.Measure([0.0, 1.0])).values()) > 0.1
    assert constant(mf.Transformer(*[tied(1.0)] * 50)) == pytest.approx(constant(tied(1.0)) ** 50)


@pytest.mark.parametrize("budget", [1.0, 1.3, 4.0])
def test_a_cap_is_met_exactly(budget):
    for layer in tied(9.0), tied(-9.0), tied(9.0, causal=True), stable.Centre(-7.0):
        assert budget * (1 - 1e-4) < constant(stable.Capped(layer, budget)) < budget + 1e-10


def test_each_logit_has_the_constant_1_for_any_weights():
    rng = np.random.default_rng(0)
    for spread in 0.1, 30.0:  # the larger offsets are cut off
        weights = rng.normal(size=(8, 2)), spread * rng.normal(size=(8, 6)), rng.normal(size=6)
        logit = mf.Transformer(stable.Potentials(*weights), stable.MaxMin(1, 2, 3))
        assert constant(logit) == pytest.approx(1)
        assert shares(logit)["both"] > 0.99
    assert constant(mf.Transformer(logit[0], stable.MaxMin(3, 2, 1))) == pytest.approx(3**0.5)
    assert constant(mf.Transformer(logit[0], mf.Linear(np.eye(6)))) == pytest.approx(6**0.5)


def nearer_of_two(*body):
    """The logits are the mean distances to 1 and to -1, so between those the lead is 2 |mean|."""
    cones = stable.Potentials([[1.0], [-1.0]], [[-9.0, 9.0], [9.0, -9.0]], [0.0, 0.0], 0.1)
    return mf.Transformer(*body, cones, stable.MaxMin(2, 1, 1))


def test_the_certified_margin_is_attained_under_both_metrics():
    model, mu = nearer_of_two(), mf.Measure([0.1, 0.3, 0.5], [1, 2, 1])
    margin = bounds.certified_margin(model, mu, metric="w1")
    assert margin == pytest.approx(0.3, rel=1e-3)
    assert margin <= probes.flip(KEY, model, mu, metric="w1", restarts=1).margin < 1.01 * margin
    assert bounds.certified_margin(model, mu) == pytest.approx(margin)
    assert bounds.certified_margin(model, mu, freeze=[1]) == pytest.approx(2 * margin)
    assert bounds.certified_margin(model, mf.Measure([0.0]), metric="w1") == 0
    distances = bounds.output_distance(model, mu, margin=[0.0, 0.5], metric="w1")
    assert distances == pytest.approx([0, 0.5 * 2**0.5])
    # Without a pool, W1 does not hold row 0 in place.
    unpooled = mf.Transformer(stable.Centre(0.5), mf.Linear([[1.0, -1.0]]))
    assert bounds.certified_margin(unpooled, mu, metric="w1") == 0


def test_traced_bounds_and_their_gradients_are_the_eager_ones():
    mu = mf.Measure([0.1, 0.3, 0.5, 0.0], [1, 2, 1, 0])

    def answers(step):
        layer = stable.GaussianAttention(jnp.ones((1, 1, 1)), step[None], jnp.zeros(1))
        model = nearer_of_two(layer)
        return [
            bounds.log_lipschitz(model, radius=math.inf),
            bounds.output_distance(model, mu, margin=0.1, metric="w1"),
            -bounds.certified_margin(model, mu, metric="w1"),
        ]

    steps = np.float32([0.75, 2.5, 0.0, np.nan])
    traced = jax.vmap(lambda step: jax.jvp(answers, (step,), (jnp.ones(()),)))
    values, slopes = np.array(jax.jit(traced)(steps)).transpose(0, 2, 1)
    for step, value, slope in zip(steps[:2], values, slopes, strict=False):
        below, eager, above = (np.array(answers(step + h)) for h in np.float32([-1, 0, 1]) / 256)
        assert (value >= eager).all() and value == pytest.approx(eager, rel=1e-3)
        assert slope == pytest.approx((above - below) * 128, rel=1e-2)
    assert np.isfinite(slopes).all()
    assert values[3].tolist() == [math.inf, math.inf, 0]


def test_a_traced_margin_allows_for_large_terms_that_cancel():
    @jax.jit
    def margin(far):
        anchors, offsets = far * jnp.array([[1.0], [-1.0]]), [[-3.5, 3.5], [3.5, -3.5]]
        cones = stable.Potentials(anchors, offsets, -far * jnp.ones(2))
        return bounds.certified_margin(cones, mf.Measure([0.003]), metric="w1")

    assert margin(1.0) == pytest.approx(0.003, rel=0.01)
    assert all(margin(far) <= 0.003 for far in np.geomspace(1, 1e6, 40).tolist())
