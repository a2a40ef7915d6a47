import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes
from tests.bounds.models import least_beta
from tests.probes import decimal_line

KEY = jax.random.key(0)
SHARP = {0.5: 0.9375, 1.0: 0.75, 1.5: 4 / 9, 3.0: 1 / 9}


def layer(A):
    return mf.Residual(mf.Attention.from_matrices(A, np.eye(len(A))))


@pytest.mark.parametrize("kappa", SHARP)
def test_the_pairs_on_a_line_are_real_and_reach_the_sharp_exponent(kappa):
    found = probes.holder(KEY, layer([[-kappa]]), dim=1, beta=1.0, steps=30)
    assert found.exponent == pytest.approx(SHARP[kappa], abs=0.05)
    low, high = found.interval
    assert low <= SHARP[kappa] <= high < low + 0.1
    inputs = [decimal_line.atoms(mu) for mu in found.pairs[-1]]
    outputs = [decimal_line.attend(cloud, -kappa) for cloud in inputs]
    assert 0 <= found.log_x[-1] - decimal_line.log_w1(*inputs) < 1e-6
    assert 0 <= decimal_line.log_w1(*outputs) - found.log_y[-1] < 0.05


@pytest.mark.parametrize(
    ("kappa", "beta", "alpha"),
    [(0.5, 1.0, 2.0), (1.0, 0.01, 1.0), (1.5, 50.0, 2.0), (3.0, 2.0, 30.0)],
)
def test_a_hidden_orientation_is_found_within_the_class(kappa, beta, alpha):
    u, v, _ = np.linalg.qr(np.random.default_rng(int(10 * kappa)).normal(size=(3, 3)))[0]
    f = layer(kappa / beta * np.outer(u, v))
    found = probes.holder(KEY, f, dim=3, beta=beta, alpha=alpha, steps=60)
    assert found.exponent == pytest.approx(SHARP[kappa], abs=0.05)
    assert found.interval[0] <= SHARP[kappa] <= found.interval[1]
    for mu in (mu for pair in found.pairs for mu in pair):
        squares = np.sum(np.asarray(mu.points) ** 2, axis=1)
        masses = (squares[None] >= squares[:, None]) @ np.exp(np.asarray(mu.log_weights))
        assert np.all(masses <= alpha * np.exp(-squares / beta) + 1e-15 * (squares == 0))
    assert probes.modulus(f, found.pairs).exponent == pytest.approx(found.exponent, abs=1e-3)


@pytest.mark.parametrize(
    ("f", "exponent"),
    [
        (lambda mu: mu.map(lambda x: (jnp.tanh(3 * x) + 5) - 5), 1),
        (lambda mu: mu.map(lambda x: x + 1 + 100 * mu.expect(lambda y: y)), 1),
        (lambda mu: mu.map(lambda x: jnp.sqrt(jnp.abs(x))), 0.5),
        (lambda mu: mu.map(jnp.sign), 0),
        (
            lambda mu: mf.Measure(mu.points, log_weights=mu.log_weights + mu.points[:, 0] ** 2 / 2),
            0.5,
        ),
        (lambda mu: mf.Measure(jnp.linspace(0, 1, 20) + mu.expect(jnp.sum)), 1),
    ],
    ids=["cancellation", "mean", "root", "jump", "reweighting", "many-atoms"],
)
def test_maps_that_are_not_attention(f, exponent):
    found = probes.holder(KEY, f, dim=1, beta=1.0, steps=15)
    assert found.exponent == pytest.approx(exponent, abs=0.02)
    assert found.warnings == ()


def test_a_numpy_callable_needs_no_tracing():
    def attention(mu):
        x, log_weights = np.asarray(mu.points), np.asarray(mu.log_weights)
        kernel = np.exp(log_weights - 2 * x @ x.T)
        return mu.replace(points=x + kernel @ x / kernel.sum(axis=1, keepdims=True))

    found = probes.holder(KEY, attention, dim=1, beta=1.0, steps=4)
    assert found.exponent == pytest.approx(0.25, abs=0.05)
    assert min(np.min(np.asarray(mu.log_weights)) for mu, _ in found.pairs) < -60
    assert len(json.loads(json.dumps(found.to_dict(), allow_nan=False))["pairs"]) == len(found.x)


def test_float32_inside_f_is_noticed_and_not_exploited():
    def f(mu):
        return mu.map(lambda x: (2 * x + 1).astype("float32").astype("float64"))

    found = probes.holder(KEY, f, dim=1, beta=1.0, steps=15)
    assert found.exponent == pytest.approx(1, abs=0.02)
    assert np.all(found.y <= 2 * found.x)
    assert "float32" in found.warnings[0]


def test_a_map_that_fails_everywhere_has_no_exponent():
    found = probes.holder(KEY, lambda mu: mu.map(lambda x: x / 0), dim=1, beta=1.0, steps=1)
    assert np.isnan(found.exponent)
    assert "NaN or overflowed" in found.warnings[0]


@pytest.mark.parametrize("change", [{"dim": 0}, {"beta": 0.0}, {"alpha": 0.5}, {"steps": 0}])
def test_bad_options_are_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        probes.holder(KEY, lambda mu: mu, **{"dim": 1, "beta": 1.0} | change)


def test_outputs_that_do_not_follow_a_power_law_are_not_resolved():
    def f(mu):  # The furthest atom decides, and it lies further out the closer the pair is.
        return mf.Measure(jnp.exp(jnp.abs(mu.points).max()) * jnp.ones(1))

    found = probes.holder(KEY, f, dim=1, beta=1.0, steps=15)
    assert found.exponent == 0 and found.interval == (0, np.inf)
    assert "not resolved" in found.warnings[-1]


def test_a_second_listener_finds_a_move_that_is_passed_on():
    def relay(mu):
        """Only an atom at -√2 moves, and only while one at +√2 is there to hear the far sliver."""
        x, weights = mu.points[:, 0], mu.weights
        heard = jnp.sum(weights * jnp.maximum(jnp.abs(x) - 3, 0)) ** 0.5
        passed = heard * jnp.sum(weights * jnp.maximum(1 - jnp.abs(x - 1.4), 0))
        return mu.replace(points=(x + passed * jnp.maximum(1 - jnp.abs(x + 1.4), 0))[:, None])

    one, two = (probes.holder(KEY, relay, dim=1, beta=1.0, steps=40, listeners=k) for k in (1, 2))
    assert two.exponent < 0.6 < 0.9 < one.exponent
    with jax.enable_x64(True):
        assert max(least_beta(mu, 2.0) for pair in two.pairs for mu in pair) <= 1
