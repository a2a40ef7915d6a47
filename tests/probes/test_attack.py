"""Attacks of finite size, against closed forms and an independent projected gradient ascent."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import measureformer as mf
from measureformer import bounds, probes
from measureformer.probes._search import Search
from tests.probes.test_trust import compilations  # noqa: F401

KEY = jax.random.key(0)
N, D = 10, 2


def cloud(seed):
    rng = np.random.default_rng(seed)
    return mf.Measure(rng.normal(size=(N, D)), rng.dirichlet(np.full(N, 3.0)))


def transformer(seed):
    return mf.Transformer.init(jax.random.key(seed), dim=D, depth=1, heads=2)


def arrays(mu):
    weights = np.exp(np.asarray(mu.log_weights, float))
    return np.asarray(mu.points, float), weights / weights.sum()


def pot(mu, nu):
    (x, a), (y, b) = arrays(mu), arrays(nu)
    return ot.emd2(a, b, cdist(x, y))


def norms(vectors):
    return jnp.sqrt(jnp.sum(vectors**2, axis=1, keepdims=True) + 1e-300)


@jax.jit
def plain_pgd(model, mu, margin, budget, radius):
    """Eight restarts of 100 steps of one size on the paired distance. Returns their outputs."""
    x, w, before = mu.points, mu.weights[:, None], model(mu).points

    def loss(delta):
        return jnp.sum(w * norms(model(mu.replace(points=x + delta)).points - before))

    def project(delta):
        costs = (w * norms(delta)).ravel()
        levels = (jnp.cumsum(jnp.sort(costs)[::-1]) - margin) / jnp.arange(1, N + 1)
        allowed = jnp.maximum(costs - jnp.maximum(levels.max(), 0), 0)[:, None] / w
        moved = x + delta * jnp.minimum(1, jnp.where(budget, allowed, margin) / norms(delta))
        return moved * jnp.minimum(1, radius / norms(moved)) - x

    def step(delta, _):
        value, slope = jax.value_and_grad(loss)(delta)
        way = jnp.where(budget, slope / w**2 / norms(slope / w).max(), slope / norms(slope))
        return project(delta + margin * way / 4), (value, delta)

    def run(start):
        values, deltas = jax.lax.scan(step, project(margin * start), length=100)[1]
        return model(mu.replace(points=x + deltas[values.argmax()])).points

    return jax.lax.map(run, np.random.default_rng(0).normal(size=(8, N, D)))


@pytest.mark.parametrize("metric", ["winf", "w1"])
@pytest.mark.parametrize("seed", range(3))
def test_no_weaker_than_projected_gradient_ascent(metric, seed):
    model, mu = transformer(seed), cloud(seed)
    radius = 1.2 * float(np.linalg.norm(mu.points, axis=1).max())
    for margin in 1e-4, 0.03, 0.5:
        found = probes.attack(KEY, model, mu, margin=margin, metric=metric, radius=radius)
        with jax.enable_x64(True):
            wide = mf.Measure(*arrays(mu))
            before, outputs = model(wide), plain_pgd(model, wide, margin, metric == "w1", radius)
            rival = max(pot(before, before.replace(points=points)) for points in outputs)
        assert found.distance >= 0.999 * rival
        assert found.distance == found.verify(model)
        with jax.enable_x64(True):
            exact = pot(before, jax.jit(mf.Layer.__call__)(model, found.nu))
        assert found.distance == pytest.approx(exact, rel=1e-6)
        moves = np.linalg.norm(arrays(found.nu)[0] - arrays(found.mu)[0], axis=1)
        size = moves.max() if metric == "winf" else pot(mu, found.nu)
        assert size * (1 - 1e-9) <= found.margin <= margin
        assert np.linalg.norm(arrays(found.nu)[0], axis=1).max() <= radius * (1 + 1e-12)


def test_a_small_margin_attains_the_linearised_optimum():
    """Power iteration from 500 starts on the dense Jacobian."""
    model, mu = transformer(3), cloud(3)
    jacobian = jax.jit(jax.jacfwd(lambda x: model(mu.replace(points=x)).points))(mu.points)
    jacobian = np.einsum("i,iajb->iajb", arrays(mu)[1], jacobian)
    moves = np.random.default_rng(0).normal(size=(500, N, D))
    for _ in range(100):
        moves /= np.linalg.norm(moves, axis=2, keepdims=True)
        shifts = np.tensordot(moves, jacobian, ((1, 2), (2, 3)))
        sizes = np.linalg.norm(shifts, axis=2, keepdims=True)
        moves = np.tensordot(shifts / sizes, jacobian, 2)
    found = probes.attack(KEY, model, mu, margin=1e-7)
    assert found.distance / 1e-7 == pytest.approx(sizes.sum(axis=1).max(), rel=1e-3)


def test_a_small_budget_attains_the_teleport_constant():
    """Under x², the best trip runs from the top atom to the ball's edge."""
    square = jax.tree_util.Partial(mf.Measure.map, f=jnp.square)
    mu = mf.Measure([1.0, 3.0, -2.0])
    found = probes.attack(KEY, square, mu, margin=1e-3, metric="w1", radius=10.0)
    assert found.gradients
    assert found.distance == pytest.approx((3 + 10) * 1e-3, rel=1e-3)
    frozen = probes.attack(KEY, square, mu, margin=1e-3, metric="w1", radius=10.0, freeze=[1])
    assert frozen.distance == pytest.approx((2 + 10) * 1e-3, rel=1e-3)


def test_a_far_sliver_takes_over_attention():
    """A listener at 1 hears mass m at r with weight m eʳ, against 1 - m for a point mass at 0."""
    layer, mu = mf.Attention.from_matrices([[1.0]], [[1.0]]), mf.Measure([0.0])
    margins, trips = np.array([1e-6, 1e-3, 0.1]), np.linspace(0.2, 8, 2000)
    curve = probes.sensitivity(
        KEY, layer, mu, margins=margins, metric="w1", radius=8.0, queries=mf.Measure([1.0])
    )
    masses = margins[:, None] / trips
    heard = trips * masses * np.exp(trips) / (1 - masses + masses * np.exp(trips))
    np.testing.assert_allclose(curve.lower, heard.max(axis=1), rtol=1e-3)
    assert np.all(curve.lower <= curve.upper)


def test_a_linear_map_with_padding_frozen_atoms_and_long_moves():
    layer, mu = mf.Linear([[3.0, 0.0], [0.0, 1.0]]), cloud(0).pad(N + 2)
    # The longer move lets outputs trade places, unless they all go one way.
    for margin in 1e-3, 2.0:
        assert probes.attack(KEY, layer, mu, margin=margin).distance == pytest.approx(
            3 * margin, rel=1e-3
        )
    found = probes.attack(KEY, layer, mu, margin=1e-3, freeze=[0, 4])
    assert found.distance == pytest.approx(3e-3 * (1 - arrays(mu)[1][[0, 4]].sum()), rel=1e-3)
    np.testing.assert_array_equal(*(arrays(m)[0][[0, 4, N, N + 1]] for m in (mu, found.nu)))
    still = probes.attack(KEY, layer, mu, margin=0)
    assert (still.margin, still.distance) == (0, 0)
    # A margin below the points' last bit allows no move at all.
    assert probes.attack(KEY, layer, mu, margin=1e-30).margin <= 1e-30


def test_positions_are_compared_one_by_one():
    running_mean = mf.Attention.from_matrices([[0.0]], [[1.0]]).replace(causal=True)
    mu = mf.Measure(np.arange(8.0) % 2, positions=np.arange(8))
    found = probes.attack(KEY, running_mean, mu, margin=0.5, metric="w1")
    assert found.distance == pytest.approx(0.5 * np.sum(1 / np.arange(1, 9)), rel=1e-3)


def test_one_restart_is_enough_for_a_curve_in_w1():
    double, mu = mf.Linear([[2.0]]), mf.Measure([0.0, 1.0])
    curve = probes.sensitivity(KEY, double, mu, margins=[0.01, 0.1], metric="w1", restarts=1)
    assert curve.lower == pytest.approx([0.02, 0.2], rel=1e-3)


def test_a_map_that_only_reweights():
    def tilt(mu):
        return mf.Measure(jnp.array([0.0, 1.0]), log_weights=jnp.array([0, 8 * mu.points[1, 0]]))

    found = probes.attack(KEY, tilt, mf.Measure([1.0, 0.0]), margin=0.1)
    assert found.distance == pytest.approx(1 / (1 + math.exp(-0.8)) - 0.5, rel=1e-6)


def test_a_move_stays_where_the_map_is_defined():
    found = probes.attack(KEY, lambda mu: mu.map(jnp.sqrt), mf.Measure([1.0]), margin=2.0)
    assert math.sqrt(3) - 1 - 1e-6 <= found.distance <= 1


def in_numpy(mu):
    return mf.Measure(np.asarray(mu.points) * [3, 1], log_weights=mu.log_weights)


def by_callback(mu):
    points = jax.pure_callback(
        lambda x: np.asarray(x) * np.array([3, 1], x.dtype), mu.points, mu.points
    )
    return mu.replace(points=points)


@pytest.mark.parametrize("f", [in_numpy, by_callback])
def test_a_map_without_derivatives_is_only_called(f):
    found = probes.attack(KEY, f, mf.Measure([[0.0, 0.0], [1.0, 2.0]]), margin=0.01, restarts=2)
    assert not found.gradients
    assert found.distance == found.verify(f) == pytest.approx(0.03, rel=1e-2)


def test_the_least_flip_of_a_linear_classifier():
    """The nearest boundary is that of the class with the lowest logit."""
    weight = np.array([[1.0, 0.9, 0.0], [0.0, 0.0, 9.0]])
    model = mf.Transformer(mf.Pool(), mf.Linear(weight))
    mu = mf.Measure([[1.0, -1.0], [3.0, 1.0]])
    least = 2 / math.hypot(1, 9)
    cases = ({}, least), ({"freeze": [0]}, 2 * least), ({"metric": "w1"}, least)
    for (options, expected), restarts in itertools.product(cases, (0, 4)):
        found = probes.flip(KEY, model, mu, restarts=restarts, **options)
        assert expected <= found.margin <= 1.002 * expected
        assert found.labels == (0, 2) and found.reason is None
        assert np.asarray(model(found.nu).points)[0].argmax() == 2
    assert "into 2" in found.plot(Figure().subplots()).get_title()

    missing = probes.flip(KEY, mf.Transformer(mf.Pool(), mf.Linear(0 * weight)), mu, restarts=1)
    assert (missing.margin, missing.labels) == (math.inf, (0, 0))
    assert (
        "No move" in missing.reason and "No move" in missing.plot(Figure().subplots()).get_title()
    )


def test_a_single_path_finds_the_least_flip_and_the_tokens_that_carry_it():
    model = mf.Transformer(mf.Pool(), mf.Linear([[1.0, 0.0], [0.0, 2.0]]))
    mu = mf.Measure([[1.0, -1.0], [3.0, 1.0], [2.0, 0.0]], [1, 1, 2])
    for freeze, shares in ([], [0.25, 0.25, 0.5]), ([2], [0.5, 0.5, 0.0]):
        found = probes.flip(KEY, model, mu, freeze=freeze, restarts=0)
        least = 2 / math.sqrt(5) * (1 + len(freeze))
        assert least <= found.margin <= 1.002 * least
        np.testing.assert_allclose(found.shares, shares, atol=1e-6)


def test_a_costly_model_gets_a_single_path_by_default():
    weights, mu = np.zeros((1024, 1024), "f4"), mf.Measure(np.ones((256, 1024)))
    options = {"metric": "winf", "radius": None, "freeze": None, "restarts": None, "flip": True}
    with probes.precise():
        for f in mf.Linear(weights), lambda mu: mu.replace(points=mu.points @ weights):
            assert Search(KEY, f, mu, **options).restarts == 0
        assert Search(KEY, mf.Linear(weights[:, :2]), mu, **options).restarts == 8


def test_no_projected_ascent_flips_nearer():
    @jax.jit
    def best_lead(model, mu, label, margin):
        def lead(delta):
            logits = model(mu.replace(points=mu.points + delta)).points[0]
            return logits[1 - label] - logits[label]

        def step(delta, _):
            value, slope = jax.value_and_grad(lead)(delta)
            delta += margin * slope / (4 * norms(slope) + 1e-20)
            return delta * jnp.minimum(1, margin / norms(delta)), value

        starts = np.random.default_rng(0).normal(size=(8, N, D)).astype("f4")
        run = lambda z: jax.lax.scan(step, margin * z / norms(z), length=100)[1]  # noqa: E731
        return jax.lax.map(run, starts).max()

    for seed in range(3):
        model, mu = mf.Transformer(transformer(seed), mf.Pool()), cloud(seed)
        found = probes.flip(KEY, model, mu)
        assert best_lead(model, mu, found.labels[0], 0.995 * found.margin) < 0
        assert found.labels[0] != found.labels[1]


def test_a_curve_is_monotone_compiled_once_and_below_its_certificate(compilations):  # noqa: F811
    model, mu = transformer(0), cloud(0)
    curve = probes.sensitivity(KEY, model, mu)
    assert len(curve.margins) == 8 and np.all(np.diff(curve.lower) >= 0)
    assert np.all(curve.lower <= curve.upper) and curve.upper[0] < 2 * curve.lower[0]
    np.testing.assert_array_equal(
        curve.upper, bounds.output_distance(model, mu, margin=curve.margins)
    )
    assert [found.distance for found in curve.attacks] == curve.lower.tolist()
    assert json.loads(json.dumps(curve.to_dict(), allow_nan=False))["metric"] == "winf"
    ax = curve.plot(Figure().subplots())
    assert (ax.get_xscale(), ax.get_yscale(), len(ax.lines)) == ("log", "log", 2)
    assert (
        "magnified" in curve.attacks[0].plot(Figure().subplots()).get_legend_handles_labels()[1][0]
    )
    compilations.clear()
    for margin in 0.002, 0.7:
        probes.attack(KEY, model, mu, margin=margin, freeze=[1], restarts=3)
    assert not compilations and not jax.config.jax_enable_x64


class Negate(mf.Layer):
    def at(self, mu, x, positions=None):
        return -x


@pytest.mark.parametrize(
    ("f", "reason"), [(Negate(), "Negate"), (lambda mu: mu.map(jnp.negative), "plain callable")]
)
def test_a_curve_without_a_certificate_says_why(f, reason):
    curve = probes.sensitivity(KEY, f, mf.Measure([1.0]), margins=[1, 0.1], restarts=1)
    np.testing.assert_allclose(curve.lower, [0.1, 1], rtol=1e-6)
    assert np.all(curve.upper == math.inf) and reason in curve.reason
    assert len(curve.plot(Figure().subplots()).lines) == 1


@pytest.mark.parametrize(
    ("probe", "options", "error", "message"),
    [
        (probes.attack, {"margin": -1}, ValueError, "not negative"),
        (probes.attack, {"margin": [1, 2]}, TypeError, "one number"),
        (probes.attack, {"margin": 1, "metric": "w2"}, ValueError, "choose from"),
        (probes.attack, {"margin": 1, "radius": 0.5}, ValueError, "holds them all"),
        (probes.attack, {"margin": 1, "freeze": [0, 1]}, ValueError, "at least one free"),
        (probes.attack, {"margin": 1, "restarts": -1}, ValueError, "positive integer"),
        (probes.attack, {"margin": 1, "key": 0}, TypeError, "jax.random.key"),
        (probes.attack, {"margin": 1, "f": lambda mu: mu.points}, TypeError, "must be a Measure"),
        (probes.attack, {"margin": 1, "f": lambda mu: mu.map(jnp.log)}, ValueError, "not finite"),
        (probes.flip, {}, ValueError, "two or more logits"),
        (probes.sensitivity, {"margins": [0, 1]}, ValueError, "positive distances"),
        (probes.sensitivity, {"margins": []}, ValueError, "positive distances"),
        (probes.sensitivity, {"queries": mf.Measure([0.0])}, TypeError, "to be a Layer"),
    ],
)
def test_bad_input_is_named(probe, options, error, message):
    with pytest.raises(error, match=message):
        probe(**{"key": KEY, "f": lambda mu: mu, "mu": mf.Measure([-1.0, 2.0])} | options)
