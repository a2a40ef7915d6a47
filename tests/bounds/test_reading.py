"""What every bound reads, and what it refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds
from measureformer.bounds import _circuit, _hull, _local, _softmax
from measureformer.core._pointwise import ACTIVATIONS
from tests.bounds import models
from tests.bounds.models import DIM, TOKENS, one_head

BOUNDS = {
    "ball": lambda model, mu: bounds.log_lipschitz(model, radius=1.0, length=TOKENS),
    "hull": lambda model, mu: bounds.log_hull_lipschitz(model, mu),
    "local": lambda model, mu: _local.log_norm_product(model, mu, 0.01, None),
    "exponent": lambda model, mu: bounds.holder_exponent(model, beta=1.0),
    "modulus": lambda model, mu: bounds.holder_modulus(model, 0.1, beta=1.0).log_bound,
    "growth": lambda model, mu: bounds.growth(model, beta=1.0).log_offset,
    "class": lambda model, mu: bounds.subgaussian(model, beta=1.0).log_beta,
    "rate": lambda model, mu: bounds.sampling_exponent(model, dim=DIM, beta=1.0),
}


class Doubled(mf.Residual):
    def at(self, mu, x, positions=None):
        return 2 * super().at(mu, x, positions)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", models.MODELS)
def test_the_certificates_are_centred_on_the_models_own_tokens(name, rng):
    model, mu, queries = models.MODELS[name](rng, 1.0), models.cloud(rng), models.cloud(rng)
    circuit = _circuit.Circuit(model)
    clouds = [_softmax.read_cloud(measure, "mu") for measure in (mu, queries)]
    balls = [_local._Balls(cloud, np.zeros(TOKENS), (), []) for cloud in clouds]
    np.testing.assert_allclose(circuit.run(balls[0]).cloud.points, models.apply(model, mu).points)
    expected = models.apply(model, mu, queries).points
    np.testing.assert_allclose(circuit.run(*balls).cloud.points, expected)
    if name in models.ONE_DEEP:
        hulls = [_hull._Hull(cloud, 0.0, 0.0) for cloud in clouds]
        np.testing.assert_allclose(circuit.run(*hulls).cloud.points, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_nearly_attains_its_slope(activation):
    slopes = jax.jit(jax.vmap(jax.grad(ACTIVATIONS[activation])))(np.linspace(-6, 6, 120_001))
    layer = mf.MLP(mf.Linear([[1.0]]), mf.Linear([[1.0]]), activation)
    assert 1 - 1e-5 < np.abs(slopes).max() / math.exp(bounds.log_lipschitz(layer, radius=1.0)) <= 1


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_uncovered_layers_are_refused_by_name(bound, rng):
    layer, mu = models.attention(rng), models.cloud(rng)
    mlp = models.mlp(rng)
    uncovered = {
        "Rotary": layer.replace(encoding=mf.Rotary()),
        "RelativeBias": layer.replace(encoding=mf.RelativeBias(np.zeros((4, 1, 3)))),
        "gated MLP": mlp.replace(gate=mlp.up),
        "Doubled": Doubled(layer),
    }
    for name, part in uncovered.items():
        with pytest.raises(bounds.NotCovered, match=name):
            bound(mf.Transformer(mf.Sum(mlp, mf.Residual(part))), mu)
    with pytest.raises(ValueError, match="lambda"):
        bound(lambda mu: mu, mu)


@pytest.mark.parametrize("name", ["hull", "exponent", "modulus", "growth", "class", "rate"])
def test_results_in_plain_w1_refuse_masks(name, rng):
    with pytest.raises(bounds.NotCovered, match="causal Attention"):
        BOUNDS[name](models.attention(rng, causal=True), models.cloud(rng))
    with pytest.raises(bounds.NotCovered, match="windowed Attention"):
        BOUNDS[name](models.attention(rng, window=2), models.cloud(rng))


def test_results_for_one_layer_refuse_two(rng):
    model = models.MODELS["deep"](rng, 1.0)
    with pytest.raises(bounds.NotCovered, match="second Attention"):
        bounds.log_hull_lipschitz(model, models.cloud(rng))
    with pytest.raises(bounds.NotCovered, match="follows another layer"):
        bounds.holder_exponent(model, beta=1.0, method="paper")


@pytest.mark.parametrize("name", ["exponent", "modulus", "rate"])
def test_continuity_results_refuse_a_norm_without_eps(name, rng):
    with pytest.raises(bounds.NotCovered, match="eps = 0"):
        BOUNDS[name](models.norm(rng, eps=0.0), None)


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_narrow_weights_are_bounded_in_float64(bound, rng):
    model, mu = models.MODELS["post-norm"](rng, 0.3), models.cloud(rng)
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model)
    expected = bound(jax.tree.map(lambda leaf: leaf.astype(float), narrow), mu)
    with jax.enable_x64(False):
        assert bound(narrow, mu) == expected


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_zero_weights_give_no_nan(bound, rng):
    model = jax.tree.map(jnp.zeros_like, models.MODELS["pre-norm"](rng, 1.0))
    assert bound(model, models.cloud(rng)) == pytest.approx(
        bound(mf.Transformer(), models.cloud(rng))
    )


@pytest.mark.parametrize("name", ["hull", "local"])
def test_padding_splitting_and_order_change_no_certificate(name, rng):
    model, mu = models.MODELS["pre-norm"](rng, 1.0), models.cloud(rng)
    order = rng.permutation(TOKENS)
    far = mf.Measure(np.full((1, DIM), 1e9), positions=[0])
    same = [mf.mix([mu, far], [1, 0]), mf.mix([mu, mu]), jax.tree.map(lambda leaf: leaf[order], mu)]
    for measure in same:
        assert BOUNDS[name](model, measure) == pytest.approx(BOUNDS[name](model, mu), rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, mu: bounds.log_lipschitz(f, radius=-1.0), "radius must be"),
        (lambda f, mu: bounds.log_lipschitz(f, radius=math.nan), "radius must be"),
        (lambda f, mu: bounds.log_lipschitz(f, radius=1.0, side="keys"), "Unknown side"),
        (lambda f, mu: bounds.log_lipschitz(f.replace(causal=True), radius=1.0), "pass length"),
        (lambda f, mu: bounds.log_lipschitz(f, radius=1.0, uniform=True), "pass length"),
        (lambda f, mu: bounds.log_lipschitz(one_head(math.nan), radius=1.0), "NaN"),
        (lambda f, mu: bounds.log_lipschitz(mf.Sum(), radius=1.0), "one or more"),
        (lambda f, mu: bounds.log_hull_lipschitz(f, mu, margin=math.inf), "margin must be"),
        (lambda f, mu: bounds.log_hull_lipschitz(f, mf.Measure(np.ones((2, 3)))), "dimension 3"),
        (lambda f, mu: bounds.log_hull_lipschitz(f, mf.Measure(np.ones(40_000))), "at most 32,768"),
        (lambda f, mu: bounds.log_hull_lipschitz(f, mf.stack([mu, mu])), "stack"),
        (
            lambda f, mu: bounds.log_local_lipschitz(f.replace(causal=True), mu, margin=0),
            "positions",
        ),
        (lambda f, mu: bounds.holder_exponent(f, beta=0.0), "beta must be"),
        (lambda f, mu: bounds.holder_exponent(f, beta=1.0, method="best"), "Unknown method"),
        (lambda f, mu: bounds.holder_modulus(f, [-1.0], beta=1.0), "negative"),
        (lambda f, mu: bounds.holder_modulus(f, 1.0, beta=1.0, query_distance=0), "add query_beta"),
        (lambda f, mu: bounds.growth(f, beta=1.0, alpha=0.5), "alpha must be"),
        (lambda f, mu: bounds.subgaussian(f, beta=1.0, output_alpha=1.5), "output_alpha must be"),
        (lambda f, mu: bounds.subgaussian(f, beta=1.0, query_alpha=3.0), "add query_beta"),
        (lambda f, mu: bounds.empirical_subgaussian(beta=1.0, failure=2.0), "probability"),
    ],
)
def test_bad_values_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(one_head(1.0), mf.Measure([0.0, 1.0]))


def test_a_query_that_sees_nothing_is_refused_by_the_product_of_norms():
    mu, queries = mf.Measure([0.0], positions=[5]), mf.Measure([0.0], positions=[1])
    with pytest.raises(ValueError, match="sees no token"):
        bounds.log_local_lipschitz(
            one_head(1.0).replace(causal=True), mu, margin=0, queries=queries, seconds=0
        )


def test_bad_types_are_refused():
    layer = one_head(1.0)
    with pytest.raises(TypeError, match=r"model\.body"):
        bounds.log_lipschitz(mf.TokenModel(None, mf.Transformer(layer)), radius=1.0)
    with pytest.raises(TypeError, match="must be a Layer"):
        bounds.log_lipschitz([layer], radius=1.0)
    with pytest.raises(TypeError, match="must be a Measure"):
        bounds.log_hull_lipschitz(layer, np.ones((2, 1)))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: bounds.growth(model, beta=1.0))(layer)


def pooling(rng, kind):
    """A pool between two attentions, so that its centre, its radius and its costs all matter."""
    layers = models.attention(rng, 0.3), mf.Pool(kind), models.attention(rng, 0.3)
    return mf.Transformer(*map(mf.Residual, layers))


def test_a_mean_pool_costs_nothing(rng):
    mu, block = models.cloud(rng), models.MODELS["post-norm"](rng, 1.0)
    for name in "ball", "hull", "local", "exponent", "modulus":
        for model in mf.Transformer(), block:
            pooled = mf.Transformer(*model, mf.Pool())
            assert BOUNDS[name](pooled, mu) == pytest.approx(BOUNDS[name](model, mu), abs=1e-9)


@pytest.mark.parametrize("kind", ["first", "last"])
def test_a_pool_at_one_end_attains_the_inverse_of_the_mass_there(kind):
    mu = mf.Measure([0.0, 1.0, 2.0, 3.0, 4.0], [1, 1, 4, 2, 0], positions=[0, 0, 1, 2, 3])
    assert BOUNDS["local"](mf.Pool(kind), mu) == pytest.approx(math.log(4))
    assert BOUNDS["ball"](mf.Pool(kind), None) == pytest.approx(math.log(TOKENS))


@pytest.mark.parametrize("kind", ["mean", "first", "last"])
def test_pooled_tokens_stay_in_their_balls_and_obey_the_constants(kind, rng):
    model, mu = pooling(rng, kind), models.cloud(rng, uniform=True)
    inputs = _local._Balls(_softmax.read_cloud(mu, "mu"), np.full(TOKENS, 0.01), (), [])
    balls, before = _circuit.Circuit(model).run(inputs), models.apply(model, mu)
    np.testing.assert_allclose(balls.cloud.points, before.points)
    ball = bounds.log_lipschitz(model, radius=inputs.cloud.radius + 0.01, length=TOKENS)
    for moved in [*np.eye(TOKENS), np.ones(TOKENS)]:
        nu = mu.replace(points=mu.points + moved[:, None] * models.in_ball(rng, 0.01))
        after = models.apply(model, nu)
        assert np.all(models.lengths(after.points - before.points) <= balls.radii)
        ratio = models.mean_move(before, after) / models.mean_move(mu, nu)
        assert math.log(ratio) <= min(BOUNDS["local"](model, mu), ball)


def test_a_pool_passes_on_the_mean_of_its_tokens_radii():
    cloud = _softmax.read_cloud(mf.Measure([0.0, 1.0], [1, 3]), "mu")
    balls = _circuit.Circuit(mf.Pool()).run(_local._Balls(cloud, np.array([4.0, 8.0]), (), []))
    np.testing.assert_allclose(balls.radii, [7, 7])


def test_a_mean_is_bounded_on_a_sub_gaussian_class():
    # At the edge of SG(α, β), |x|² is β (log α + E) with E exponential.
    mean = np.sqrt(3 * (math.log(20) - np.log(np.linspace(0, 1, 10_001)[1:]))).mean()
    envelope = bounds.growth(mf.Pool(), beta=3.0, alpha=20.0)
    assert envelope.slope == 0 and mean <= envelope.offset < 1.02 * mean
    assert bounds.holder_exponent(mf.Transformer(mf.Pool(), one_head(9.0)), beta=1.0) == 1
    rates = [
        bounds.sampling_exponent(model, dim=5, side="context")
        for model in (mf.Pool(), mf.Transformer(one_head(1.0), mf.Pool()))
    ]
    assert rates == [-0.5, -0.2]


@pytest.mark.parametrize("name", ["hull", "exponent", "modulus", "growth", "class", "rate"])
def test_results_in_plain_w1_refuse_a_pool_that_goes_by_position(name, rng):
    with pytest.raises(bounds.NotCovered, match=r'Pool\("last"\)'):
        BOUNDS[name](mf.Pool("last"), models.cloud(rng))


def test_what_a_pool_needs_is_named(rng):
    mu, last = models.cloud(rng), mf.Pool("last")
    with pytest.raises(bounds.NotCovered, match="Attention after a Pool"):
        BOUNDS["hull"](pooling(rng, "mean")[1:], mu)
    with pytest.raises(ValueError, match=r'Pool\("last"\).*pass length'):
        bounds.log_lipschitz(last, radius=1.0)
    with pytest.raises(ValueError, match="need positions"):
        BOUNDS["local"](last, mf.Measure([0.0]))
    with pytest.raises(bounds.NotCovered, match=r'Pool\("last"\).*equal weight'):
        bounds.require_ball_covers(last, mu)
    bounds.require_ball_covers(last, models.cloud(rng, uniform=True))
    bounds.require_ball_covers(mf.Pool(), mu)


def test_the_hull_reaches_through_a_mean_pool_alone(rng):
    block = mf.Residual(models.attention(rng))
    classifier = mf.Transformer(block, mf.Pool(), models.mlp(rng))
    assert bounds.hull_part(classifier) is classifier
    assert bounds.hull_covers_merging(classifier)
    assert len(bounds.hull_part(mf.Transformer(block, mf.Pool("last")))) == 1
    assert len(bounds.hull_part(pooling(rng, "mean"))) == 2
