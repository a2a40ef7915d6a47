"""Each layer's rules, attacked jointly over weights, tokens and moves.

A rule must hold, and must be so nearly attained that a fifth less would not.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer.bounds._activations import ACTIVATIONS
from measureformer.bounds._graph import Graph
from measureformer.bounds._matrices import block_norm, confirmed_top, eigenvalue_bound, enclose
from measureformer.bounds._rules import _heads
from measureformer.bounds._rules._rule import CAP
from measureformer.core._pointwise import ACTIVATIONS as LAYERS_OWN
from tests.bounds import models
from tests.bounds.models import DIM, attention, maximise, norm, squash

N = 3


def gated(rng, activation):
    return models.mlp(rng, activation).replace(gate=models.linear(rng, (DIM,), (5,)))


def relative(rng):
    return mf.RelativeBias(rng.normal(size=(4, 1, 5)))


LAYERS = {
    "norm": norm,
    "rms": lambda rng: norm(rng, rms=True),
    **{name: lambda rng, name=name: models.mlp(rng, name) for name in ACTIVATIONS},
    **{f"gated {name}": lambda rng, name=name: gated(rng, name) for name in ("relu", "silu")},
    "attention": attention,
    "negative scale": lambda rng: attention(rng, heads=2, groups=1).replace(scale=-0.7),
    "causal rotary": lambda rng: attention(rng, heads=2, causal=True, encoding=mf.Rotary(3.0)),
    "window relative": lambda rng: attention(rng, window=2, encoding=relative(rng)),
}
ATTACKED = ["norm", "gelu", "gated relu", "gated silu", "causal rotary"]


def rule_of(layer, mu):
    return Graph.of(layer, mu).output.rule


def at(layer, mu):
    return lambda x: layer(mu.replace(points=x)).points


def assert_nearly_attained(ratio):
    assert 0.8 < ratio <= 1 + 1e-6


@pytest.mark.parametrize("narrow", [0, 12])
@pytest.mark.parametrize("name", LAYERS)
def test_a_rule_is_centred_on_the_layer_and_its_jacobian(name, narrow, monkeypatch):
    monkeypatch.setattr(_heads, "NARROW", narrow)
    rng = np.random.default_rng(0)
    layer, mu = LAYERS[name](rng), models.cloud(rng)
    graph, expected = Graph.of(layer, mu), np.asarray(jacobian(layer, mu))
    np.testing.assert_allclose(graph.output.tokens.points, models.apply(layer, mu).points)
    np.testing.assert_allclose(graph.jacobian(), expected.transpose(2, 0, 3, 1), atol=1e-12)
    own = np.einsum("ibia->iab", expected)
    np.testing.assert_allclose(graph.output.rule.own_jacobian(), own, atol=1e-12)
    for count in 1, 4:  # on both sides of the size at which an MLP forms its Jacobian
        moves = rng.normal(size=(len(mu.points), count, DIM))
        pushed, pulled = dict(graph.push(moves)), dict(graph.pull(moves))
        np.testing.assert_allclose(
            pushed[graph.output], np.einsum("ibja,jra->irb", expected, moves)
        )
        np.testing.assert_allclose(pulled[graph.input], np.einsum("ibja,irb->jra", expected, moves))


@jax.jit
def jacobian(layer, mu):
    return jax.jacfwd(at(layer, mu))(mu.points)


def attack(name, ratio, shapes):
    """Maximise `ratio(layer, mu, *arrays)`, also over the layer's weights and the tokens."""
    leaves, structure = jax.tree.flatten(LAYERS[name](np.random.default_rng(0)))

    def objective(points, log_weights, *arrays):
        layer = jax.tree.unflatten(structure, [a / 2 for a in arrays[: len(leaves)]])
        mu = mf.Measure(points, log_weights=log_weights, positions=np.arange(N))
        return jnp.nan_to_num(ratio(layer, mu, *arrays[len(leaves) :]))

    shapes = [(N, DIM), (N,), *(leaf.shape for leaf in leaves), *shapes]
    return maximise(objective, shapes, starts=2)[0]


def ellipsoids_and_moves(factors, directions):
    factors = factors / 8
    return factors.mT @ factors, jnp.einsum("na,nab->nb", squash(directions), factors)


def support(ellipsoid, direction):
    return jnp.sqrt(direction @ ellipsoid @ direction + 1e-14 * direction @ direction)


@pytest.mark.parametrize("name", ATTACKED)
def test_the_remainder_lies_in_its_ellipsoids(name):
    def ratio(layer, mu, factors, directions, g):
        shapes, moves = ellipsoids_and_moves(factors, directions)
        rule, f = rule_of(layer, mu), at(layer, mu)
        centre, linear = jax.jvp(f, (mu.points,), (moves,))
        pieces = rule.remainder(*[shapes] * (1 + layer._reads_context))
        remainder = (f(mu.points + moves) - centre - linear)[-1]
        return remainder @ g / sum(support(piece[-1], g) for piece in pieces)

    assert_nearly_attained(attack(name, ratio, [(N, DIM, DIM), (N, DIM), (DIM,)]))


def test_the_response_to_other_tokens_lies_in_its_ellipsoid():
    def ratio(layer, mu, factors, directions, g):
        shapes, moves = ellipsoids_and_moves(factors, directions)
        _, linear = jax.jvp(at(layer, mu), (mu.points,), (moves.at[-1].set(0),))
        return linear[-1] @ g / support(rule_of(layer, mu).from_others(shapes)[-1], g)

    assert_nearly_attained(attack("causal rotary", ratio, [(N, DIM, DIM), (N, DIM), (DIM,)]))


def form_matrix(form):
    """Assemble a rule's form in self-attention, where all its inputs are the same tokens."""
    total = 0
    for (a, b), block in form.items():
        if block.ndim == 3:
            block = jnp.eye(N)[:, :, None, None] * block[:, None]
        matrix = block.transpose(0, 3, 1, 2).reshape(N * DIM, -1)
        total = total + matrix + (a != b) * matrix.T
    return total


@pytest.mark.parametrize("name", ATTACKED)
def test_the_jacobian_changes_by_no_more_than_its_form(name):
    def ratio(layer, mu, factor, a, b, typical):
        factor, inputs = 3 * factor, 1 + layer._reads_context
        costs = jnp.zeros((N, DIM, DIM)).at[-1].set(factor @ factor.T) + 1e-8 * jnp.eye(DIM)[None]
        D = form_matrix(rule_of(layer, mu).curvature(costs, *[typical] * inputs))

        def size(move):
            return jnp.sqrt(move.ravel() @ D @ move.ravel() + 1e-14)

        a = a * CAP * jnp.tanh(size(a) / 10) / size(a)
        near, far = (jax.jvp(at(layer, mu), (x,), (b,))[1] for x in (mu.points, mu.points + a))
        # Norm and attention are two stages each, so the theorem for a chain is what holds.
        energy = size(a) ** 2 / (1 - size(a))
        bound = size(a) if type(layer) is mf.MLP else jnp.sqrt(energy) * jnp.exp(energy / 2)
        return models.smooth_lengths((far - near)[-1] @ factor) / (bound * size(b) + 1e-9)

    assert_nearly_attained(attack(name, ratio, [(DIM, DIM), (N, DIM), (N, DIM), (N, 2, DIM)]))


@pytest.mark.parametrize("z", [-0.3, 0.3])
def test_the_rules_for_a_relu_are_attained_just_past_its_kink(z):
    """No gradient leads an optimiser to a kink, and one unit has closed forms."""
    rule = rule_of(mf.MLP(mf.Linear([[1.0]]), mf.Linear([[2.0]])), mf.Measure([z]))
    for reach, error in (0.2, 0), (0.5, 0.4):
        (piece,) = rule.remainder(np.full((1, 1, 1), reach**2))
        assert np.sqrt(piece.item()) == pytest.approx(error, abs=1e-9)
        assert 2 * rule.unit_errors(np.full((1, 1), reach))[0].item() == pytest.approx(error)
    # Crossing takes a move of 0.3, and changes the slope by 2. That is paid for, or ruled out.
    for cost, form in (0.1, 0.2 / 0.3), (100.0, (CAP / 0.3) ** 2):
        found = rule.curvature(np.full((1, 1, 1), cost**2), np.ones((1, 1, 1)))[0, 0].item()
        assert form <= found <= 1.003 * form


def test_attentions_jacobian_drifts_by_no_more_than_its_bound():
    def ratio(layer, mu, radii, directions, u):
        radii = jnp.exp(radii - 3)
        by_query, by_context = rule_of(layer, mu).drift(radii, radii)
        tangents = jnp.zeros((2, N, DIM)).at[0, 0].set(squash(u)[0]).at[1, -1].set(squash(u)[1])

        def slopes(x):
            return jax.vmap(lambda b: jax.jvp(at(layer, mu), (x,), (b,))[1][-1])(tangents)

        change = slopes(mu.points + radii[:, None] * squash(directions)) - slopes(mu.points)
        bounds = jnp.stack([by_context[-1, 0], by_context[-1, -1] + by_query[-1]])
        return (models.smooth_lengths(change) / (bounds + 1e-9)).max()

    assert_nearly_attained(attack("negative scale", ratio, [(N,), (N, DIM), (2, DIM)]))


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "relu"])
def test_an_activations_derivatives_and_their_largest_values(name):
    activation, z = ACTIVATIONS[name], np.linspace(-20, 20, 40_001)
    np.testing.assert_allclose(activation.apply(z), LAYERS_OWN[name](z), atol=1e-14)
    f = LAYERS_OWN[name]
    for order in 1, 2, 3:
        f = jax.grad(f)
        exact = np.asarray(jax.jit(jax.vmap(f))(z))
        np.testing.assert_allclose(activation.derivative(order, z), exact, atol=1e-11)
        if order == 1:
            assert abs(exact).max() <= activation.steepest < 1.0001 * abs(exact).max()
            continue
        for steps in 3, 400, 5000:
            windows = np.lib.stride_tricks.sliding_window_view(abs(exact), 2 * steps + 1)[::97]
            bound = activation.largest(order, z[steps:-steps:97], np.float64(steps / 1000))
            assert (windows.max(1) <= bound + 1e-11).all()
            np.testing.assert_allclose(bound, windows.max(1), atol=1e-5)
    far = np.array([-1e300, 1e300])
    assert not activation.largest(3, far, np.float64(1)).any()


def test_a_sum_of_ellipsoids_is_enclosed_and_exactly_so_if_they_are_alike():
    rng = np.random.default_rng(0)
    factors, directions = rng.normal(size=(3, 4, 4)), rng.normal(size=(500, 4))
    pieces = [factor.T @ factor for factor in factors]

    def reach(shape):
        return np.sqrt(np.einsum("ra,ab,rb->r", directions, shape, directions))

    assert (sum(map(reach, pieces)) <= reach(enclose(*pieces)) * (1 + 1e-12)).all()
    np.testing.assert_allclose(enclose(pieces[0], 4 * pieces[0], 0 * pieces[0]), 9 * pieces[0])


def test_bounds_on_the_top_eigenvalue():
    factor = np.random.default_rng(0).normal(size=(1100, 1100))
    matrix = factor.T @ factor
    top = np.linalg.eigvalsh(matrix)[-1]
    assert top <= confirmed_top(matrix) <= 1.003 * top
    assert top <= eigenvalue_bound(matrix, 2) <= 1100 ** (1 / 8) * top
    assert confirmed_top(np.full((2, 2), np.nan)) == np.inf


@pytest.mark.parametrize("n", [1, 4])
def test_the_norm_of_a_block_matrix_is_nearly_attained(n):
    blocks = np.random.default_rng(0).normal(size=(5, n, 3, 2))
    found, _ = maximise(
        lambda u: models.smooth_lengths(jnp.einsum("ja,ijab->ib", squash(u), blocks)).sum(),
        [(n, 3)],
    )
    assert 0.9 < found / block_norm(blocks[None])[0] <= 1 + 1e-9
