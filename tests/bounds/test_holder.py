import decimal
import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import bounds
from tests.bounds import models
from tests.bounds.models import apply, exact_w1, least_beta, one_head, scales, seeds

KAPPAS = [0.5, 1.0, 2.0, 3.0]


def worst_pair(kappa, r):
    """Return log W1 before and after x + m(-κx), for a pair in SG(2, 1) that attains γ*."""
    q = r * min(kappa / 2, 1 / kappa)
    pair = [[(-q, -(q**2))], [(-q, -(q**2)), (r, -(r**2))]]
    return math.log(r) - r**2, models.log_w1_in_decimals(-kappa, pair, pair)


def slope(first, second):
    return (second[1] - first[1]) / (second[0] - first[0])


@pytest.mark.parametrize("kappa", KAPPAS)
def test_the_exponent_is_attained(kappa):
    measured = slope(worst_pair(kappa, 24.0), worst_pair(kappa, 26.0))
    exponent = bounds.holder_exponent(mf.Residual(one_head(-kappa)), beta=1.0)
    assert exponent == pytest.approx(measured, abs=1e-3)


@pytest.mark.parametrize("kappa", KAPPAS)
def test_the_modulus_covers_the_worst_pairs_and_has_their_slope(kappa):
    layer = mf.Residual(one_head(-kappa))
    log_inputs, log_outputs = np.transpose([worst_pair(kappa, r) for r in (2.0, 5.0, 24.0, 26.0)])
    log_bounds = bounds.holder_modulus(layer, np.exp(log_inputs), beta=1.0).log_bound
    assert np.all(log_outputs <= log_bounds)
    measured = slope(*np.transpose([log_inputs, log_bounds])[-2:])
    assert measured == pytest.approx(bounds.holder_exponent(layer, beta=1.0), abs=0.05)


def test_the_exponent_printed_in_theorem_3_9_has_a_counterexample():
    a = 2.0  # With α = β = 1 and both query measures equal.
    k1, k2 = 1 / (2 * (a**2 + 1)), 2 * math.sqrt(2 * a**2 / (a**2 + 1))
    printed = k2 / (k1 + k2)
    assert printed == pytest.approx(0.962, abs=1e-3)

    def pair(r):
        queries = [(r / 2, -(r**2) / 4)]
        log_output = models.log_w1_in_decimals(a, [[], [(r, -(r**2))]], [queries, queries])
        return math.log(r) - r**2, log_output

    def log_constant_needed(r):
        log_input, log_output = pair(r)
        return log_output - printed * log_input - 1.5 * math.log(-log_input)

    assert log_constant_needed(5.0) > 9 and log_constant_needed(10.0) > 60
    assert log_constant_needed(20.0) > 270
    layer = mf.Residual(one_head(a))
    ours = bounds.holder_exponent(layer, beta=1.0, query_beta=1.0)
    assert ours == pytest.approx(slope(pair(19.0), pair(21.0)), abs=2e-3)
    log_input, log_output = pair(20.0)
    modulus = bounds.holder_modulus(
        layer, math.exp(log_input), beta=1.0, alpha=1.0, query_beta=1.0, query_distance=0.0
    )
    assert log_output <= modulus.log_bound
    with pytest.raises(bounds.NotCovered, match="counterexample"):
        bounds.holder_exponent(layer, beta=1.0, query_beta=1.0, method="paper")


@pytest.mark.parametrize(
    ("a", "expected"), list(zip(KAPPAS, [0.091, 0.020, 0.003, 0.001], strict=True))
)
def test_theorem_3_4(a, expected):
    block = mf.Transformer(mf.Residual(one_head(a)), mf.Linear([[5.0]]))
    found = bounds.holder_exponent(block, beta=1.0, alpha=2.0, method="paper")
    assert found == pytest.approx(expected, abs=5e-4)


@given(st.floats(0, 50), st.floats(1e-3, 50), st.floats(1, 50))
def test_theorem_3_4_never_exceeds_the_sharp_exponent(a, beta, alpha):
    paper = bounds.holder_exponent(one_head(a), beta=beta, alpha=alpha, method="paper")
    assert 0 < paper <= bounds.holder_exponent(one_head(a), beta=beta) <= 1


def test_kappa_joins_both_tails_and_the_steepest_head_that_matters():
    layer = mf.Attention.from_matrices([[[0.5]], [[-2.0]], [[9.0]]], [[[1.0]], [[1.0]], [[0.0]]])
    assert bounds.holder_exponent(layer, beta=4.0, query_beta=1 / 16) == pytest.approx(0.75)


def test_depth_takes_each_layer_at_its_own_class():
    model = mf.Transformer(mf.Residual(one_head(1.2, 3.0)), mf.Residual(one_head(-1.2)))
    expected = (1 - 1.2**2 / 4) / (1.2 * (1 + 3.6) ** 2) ** 2
    assert bounds.holder_exponent(model, beta=1.0) == pytest.approx(expected)
    assert bounds.holder_exponent(mf.Transformer(*[model] * 10), beta=1.0) == 0


@pytest.mark.parametrize("depth", [2, 3, 6])
def test_layers_that_pull_inwards_keep_most_of_their_exponent(depth):
    model = mf.Transformer(*[mf.Residual(one_head(-1.0))] * depth)
    limit = (depth + 2) / (2 * depth + 2)  # of ever thinner shells
    assert limit - 0.002 * depth < bounds.holder_exponent(model, beta=1.0) <= limit


def log_move_in_decimals(layers, points, moved):
    """Return log Σ mass · |move| after the layers, when the first of these atoms starts at `moved`.

    Each atom is as heavy as SG(α, 1) allows, and the rest of the mass sits at 0.
    """
    with decimal.localcontext(prec=400):
        exact = np.vectorize(decimal.Decimal, otypes=[object])
        masses = np.exp(-(exact(points) ** 2).sum(axis=1))
        masses, images = np.append(masses, 1 - masses.sum()), []
        for first in points[0], moved:
            x = exact(np.vstack([first, points[1:], 0 * first]))
            for A, V in layers:
                shares = masses * np.exp(x @ exact(A) @ x.T)
                x = x + shares @ x @ exact(V).T / shares.sum(axis=1, keepdims=True)
            images.append(x)
        return float((masses @ np.sqrt(((images[0] - images[1]) ** 2).sum(axis=1))).ln())


@pytest.mark.parametrize(("depth", "kappa"), [(2, 1.0), (3, 1.0), (2, 0.6), (2, 2.0)])
def test_a_relay_of_listeners_attains_the_exponent_at_depth(depth, kappa):
    """Layer l lets the atom on axis l + 1 hear the one on axis l, so the loss does compound."""
    axes = np.eye(depth + 1)
    relays = [np.outer(axes[index + 1], axes[index]) for index in range(depth)]
    layers = [(kappa * relay, 1e-4 * relay) for relay in relays]
    model = mf.Transformer(*(mf.Residual(mf.Attention.from_matrices(*pair)) for pair in layers))
    # The radii that maximise Σ κ rₗ rₗ₊₁ - rₗ₊₁², unless each listener is captured whole before.
    coupling = 2 * np.eye(depth) - kappa * (np.eye(depth, k=1) + np.eye(depth, k=-1))
    free = np.linalg.solve(coupling, kappa * np.eye(depth)[0]) if kappa < 2 else None
    radii = np.r_[1, kappa ** -np.arange(1, depth + 1) if free is None else free]
    pairs = [
        (math.log(r) - r**2, log_move_in_decimals(layers, r * np.diag(radii), 0 * axes[0]))
        for r in (26.0, 28.0)
    ]
    proven = bounds.holder_exponent(model, beta=1.0)
    powers = depth / 26**2  # Each layer may add a factor r², which tilts the slope by 1/r².
    assert proven - powers <= slope(*pairs) <= proven + 0.008


def test_attention_after_a_norm_is_lipschitz():
    block = models.pre_norm(np.random.default_rng(0), 0.5)
    assert bounds.holder_exponent(block, beta=100.0) == 1
    log_bound = bounds.holder_modulus(block, 1e-100, beta=100.0).log_bound
    expected = bounds.log_lipschitz(block, radius=math.inf)
    assert log_bound - math.log(1e-100) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", models.UNMASKED)
@given(seed=seeds, scale=scales, nudge=st.sampled_from([1e-6, 0.01, 1.0]))
def test_random_pairs_obey_the_modulus(name, seed, scale, nudge):
    rng = np.random.default_rng(seed)
    model, mu = models.MODELS[name](rng, scale / 10), models.cloud(rng)
    nu = mu.replace(points=mu.points + models.in_ball(rng, nudge))
    beta = max(least_beta(mu, 2.0), least_beta(nu, 2.0))
    modulus = bounds.holder_modulus(model, exact_w1(mu, nu), beta=beta)
    assert exact_w1(apply(model, mu), apply(model, nu)) <= modulus.bound < math.inf


@given(seeds, scales)
def test_cross_attention_obeys_the_modulus(seed, scale):
    rng = np.random.default_rng(seed)
    model = mf.Residual(models.attention(rng, scale, query_dim=2))
    mu, queries = models.cloud(rng), [models.cloud(rng, 4, 2) for _ in range(2)]
    modulus = bounds.holder_modulus(
        model,
        0.0,
        beta=least_beta(mu, 2.0),
        query_beta=max(least_beta(eta, 2.0) for eta in queries),
        query_distance=[0.0, exact_w1(*queries)],
    )
    assert modulus.bound[0] == 0
    assert exact_w1(*(apply(model, mu, eta) for eta in queries)) <= modulus.bound[1]


@pytest.mark.parametrize(("a", "share"), [(0.0, 0.6), (-2.0, 0.01)])
def test_an_optimiser_cannot_break_the_modulus(a, share):
    layer, grid = mf.Residual(one_head(a)), np.linspace(-25, 2, 28)
    log_bounds = bounds.holder_modulus(layer, np.exp(grid), beta=1.0).log_bound

    def log_gaps(directions, moves, logits):
        mu, nu = (models.in_class(x, logits, 2.0, 1.0) for x in (directions, directions + moves))
        return jnp.log(models.mean_move(mu, nu) + 1e-10), jnp.log(
            models.mean_move(layer(mu), layer(nu))
        )

    def objective(*arrays):
        log_input, log_output = log_gaps(*arrays)
        return log_output - jnp.interp(log_input, grid, log_bounds)

    _, arrays = models.maximise(objective, [(3, 1), (3, 1), (3,)], starts=8)
    log_input, log_output = log_gaps(*arrays)
    log_bound = bounds.holder_modulus(layer, math.exp(log_input), beta=1.0).log_bound
    assert share < math.exp(log_output - log_bound) <= 1
