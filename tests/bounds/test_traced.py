"""The bounds under jit, vmap and grad, against their eager values and finite differences."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds
from measureformer.bounds import _local, _softmax
from tests.bounds import models
from tests.bounds.models import DIM, TOKENS, one_head

pytestmark = pytest.mark.full_xla

# Each is an upper bound, so the exponent has its sign changed. `size` is the radius, margin or β.
BOUNDS = {
    "ball": lambda model, mu, size: bounds.log_lipschitz(model, radius=size, length=TOKENS),
    "hull": lambda model, mu, size: bounds.log_hull_lipschitz(model, mu, margin=size),
    "local": lambda model, mu, size: _local.log_norm_product(model, mu, size, None),
    "exponent": lambda model, mu, size: -bounds.holder_exponent(model, beta=size),
}
NO_BOUND = {"ball": math.inf, "hull": math.inf, "local": math.inf, "exponent": 0.0}
names = pytest.mark.parametrize("name", BOUNDS)


def draw(name, seed, scale=1.0):
    """A model with grouped heads that are wider than its tokens, and a padded cloud."""
    rng = np.random.default_rng(seed)
    mask = {"causal": True, "window": 3} if name in ("ball", "local") else {}
    attention = mf.Residual(models.attention(rng, scale, width=DIM + 1, **mask))
    model = mf.Transformer(attention, models.norm(rng), models.mlp(rng, "gelu"), mf.Pool())
    return jax.tree.map(np.asarray, (model, models.cloud(rng, TOKENS - 2).pad(TOKENS)))


@functools.cache
def with_gradient(name):
    def of_floats(model, points, log_weights, size, mu):
        return BOUNDS[name](model, mu.replace(points=points, log_weights=log_weights), size)

    compiled = jax.jit(jax.value_and_grad(of_floats, (0, 1, 2, 3)))
    return lambda model, mu, size: compiled(model, mu.points, mu.log_weights, float(size), mu)


def assert_just_above(traced, eager):
    tolerance = 1e-6 if traced.dtype == jnp.float64 else 2e-2
    assert type(eager) is float
    assert eager <= float(traced) <= eager + tolerance * (1 + abs(eager))


def assert_finite(gradient):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@names
def test_a_traced_bound_is_just_above_the_eager_one(name, dtype):
    for seed, scale, size in zip(
        range(12), [0.1, 1, 3] * 4, [2**-20, 2**-7, 1, 8] * 3, strict=True
    ):
        arguments = *draw(name, seed, scale), size
        value, gradient = with_gradient(name)(*arguments)
        assert value.dtype == dtype
        assert_just_above(value, BOUNDS[name](*arguments))
        assert_finite(gradient)


@names
@pytest.mark.parametrize("rank", ["full", "deficient"])
def test_gradients_match_differences_of_the_eager_bound(name, rank):
    (model, mu), rng = draw(name, 0), np.random.default_rng(1)
    if rank == "deficient":
        layer = model[0].layers[0]
        cut = {
            part: getattr(layer, part).replace(weight=getattr(layer, part).weight * [1, 0, 1, 0])
            for part in ("query", "key")
        }
        model = mf.Transformer(mf.Residual(layer.replace(**cut)), *model[1:])
    inputs = model, mu.points, mu.log_weights, 2**-6 if name == "local" else 0.5
    _, gradients = with_gradient(name)(model, mu, inputs[3])
    assert not np.asarray(gradients[1])[-2:].any()
    for index, gradient in enumerate(gradients):
        tangent = jax.tree.map(lambda x: rng.normal(size=np.shape(x)), inputs[index])
        values = []
        for step in 1e-6, -1e-6:
            moved = list(inputs)
            moved[index] = jax.tree.map(lambda x, t, h=step: x + h * t, inputs[index], tangent)
            nu = mu.replace(points=moved[1], log_weights=moved[2])
            values.append(BOUNDS[name](moved[0], nu, moved[3]))
        found = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, tangent)))
        assert found == pytest.approx((values[0] - values[1]) / 2e-6, rel=1e-5, abs=1e-7)


@names
def test_degenerate_values_keep_the_bound_and_a_finite_gradient(name, dtype):
    model, mu = draw(name, 0)
    leaves, structure = jax.tree.flatten(model)
    cases = [(jax.tree.map(f, model), mu, 0.5) for f in (np.zeros_like, np.ones_like)]
    for index, leaf in enumerate(leaves):
        zeroed = [*leaves[:index], 0 * leaf, *leaves[index + 1 :]]
        cases.append((jax.tree.unflatten(structure, zeroed), mu, 0.5))
    alone = np.array([0.0] + [-np.inf] * (TOKENS - 1), dtype)
    light = (mu.log_weights - 900 * np.eye(TOKENS)[1]).astype(dtype)
    hidden = np.where(mu.log_weights[:, None] == -np.inf, np.nan, mu.points)
    for change in [{"points": x} for x in (0 * mu.points, 1e4 * mu.points, hidden)] + [
        {"log_weights": x} for x in (alone, light)
    ]:
        cases.append((model, mu.replace(**change), 0.5))
    cases += [(model, mu, size) for size in [1e30] + [0.0] * (name != "exponent")]
    for case in cases:
        value, gradient = with_gradient(name)(*case)
        assert float(value) >= BOUNDS[name](*case)
        assert_finite(gradient)


@names
def test_bad_values_give_no_bound_and_no_gradient(name, dtype):
    model, mu = draw(name, 0)
    leaves, structure = jax.tree.flatten(model)
    cases = [(model, mu, size) for size in (-1.0, math.nan)]
    for index, leaf in enumerate(leaves):
        spoilt = leaf.copy()
        spoilt.flat[0] = (math.nan, math.inf)[index % 2]
        spoilt = [*leaves[:index], spoilt, *leaves[index + 1 :]]
        cases.append((jax.tree.unflatten(structure, spoilt), mu, 0.5))
    if name in ("hull", "local"):
        first = np.arange(TOKENS) == 0
        changes = [{"log_weights": np.where(first, x, mu.log_weights)} for x in (np.nan, np.inf)]
        changes += [{"points": np.where(first[:, None], x, mu.points)} for x in (np.nan, np.inf)]
        changes.append({"log_weights": mu.log_weights - np.inf})
        cases += [(model, mu.replace(**change), 0.5) for change in changes]
        cases.append((model, mu, math.inf))
    for case in cases:
        value, gradient = with_gradient(name)(*case)
        assert value == NO_BOUND[name]
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient))


@names
def test_vmap_sweeps_one_argument_while_the_others_are_concrete(name):
    model, mu, sizes = one_head(0.5), mf.Measure([0.0, 1.0, 3.0]), np.array([0.25, 2.0])
    sweep = jax.vmap(lambda size: BOUNDS[name](model, mu, size))(sizes)
    for value, size in zip(sweep, sizes, strict=True):
        assert_just_above(value, BOUNDS[name](model, mu, size))


@pytest.mark.parametrize("name", ["hull", "local"])
def test_blocks_of_fixed_queries_change_nothing(name, monkeypatch):
    monkeypatch.setattr(_softmax, "_TRACED_PAIRS", 3 * 7)
    rng = np.random.default_rng(0)
    layer = models.attention(rng, query_dim=2)
    mu, queries = models.cloud(rng, 5).pad(7), models.cloud(rng, 6, 2).pad(8)

    def bound(margin):
        if name == "hull":
            return bounds.log_hull_lipschitz(layer, mu, margin=margin, queries=queries)
        return _local.log_norm_product(layer, mu, margin, queries)

    value, slope = jax.jvp(bound, (0.01,), (1.0,))
    assert_just_above(value, bound(0.01))
    assert slope == pytest.approx((bound(0.01 + 1e-6) - bound(0.01 - 1e-6)) / 2e-6, rel=1e-5)


def test_a_query_that_sees_nothing_has_no_bound_unless_it_is_padding():
    layer, mu = one_head(1.0).replace(causal=True), mf.Measure([0.0, 1.0], positions=[5, 6])
    both = [mf.Measure([0.0, 1.0], [first, 1], positions=[1, 7]) for first in (1, 0)]
    found = jax.vmap(lambda queries: _local.log_norm_product(layer, mu, 0.1, queries))(
        mf.stack(both)
    )
    assert found[0] == math.inf
    assert_just_above(found[1], _local.log_norm_product(layer, mu, 0.1, both[1]))


def test_an_infinite_radius_has_a_finite_gradient_after_a_norm():
    model = mf.Residual(mf.Norm(np.ones(1), eps=0.1, rms=True), one_head(0.5))
    value, gradient = jax.value_and_grad(bounds.log_lipschitz)(model, radius=math.inf)
    assert_just_above(value, bounds.log_lipschitz(model, radius=math.inf))
    assert_finite(gradient)


@pytest.mark.parametrize("options", [{"method": "paper"}, {"query_beta": 3.0}])
def test_the_other_exponents_are_traced_too(options):
    def exponent(layer):
        return bounds.holder_exponent(layer, beta=2.0, **options)

    assert_just_above(-jax.jit(exponent)(one_head(0.7)), -exponent(one_head(0.7)))


def test_no_factorisation_is_batched_on_a_cpu():
    # Two batches at once can deadlock a machine of two cores.
    (model, mu), sizes = draw("local", 0), np.array([0.1, 0.2])
    sweep = jax.vmap(jax.grad(lambda size: BOUNDS["local"](model[0], mu, size)))
    calls = [x for x in jax.jit(sweep).lower(sizes).as_text().splitlines() if "@lapack" in x]
    assert calls or jax.default_backend() != "cpu"
    assert not any(re.search(r"tensor<\d+x\d+x\d+x", call) for call in calls)


def test_products_are_taken_at_full_precision():
    model, mu = draw("local", 0)
    with jax.default_matmul_precision("bfloat16"):
        gradient = jax.jit(jax.grad(lambda model: BOUNDS["local"](model[0], mu, 0.1)))
        products = [x for x in gradient.lower(model).as_text().splitlines() if "dot_general" in x]
    assert products and all("HIGHEST" in line for line in products)


@names
def test_a_trace_still_refuses_what_is_not_covered(name):
    with pytest.raises(bounds.NotCovered, match="lambda"):
        jax.jit(lambda size: BOUNDS[name](lambda mu: mu, mf.Measure([0.0]), size))(1.0)


@pytest.mark.parametrize(
    "bound",
    [
        lambda model, beta: bounds.holder_modulus(model, 0.1, beta=beta),
        bounds.growth,
        bounds.subgaussian,
        functools.partial(bounds.sampling_exponent, dim=1),
    ],
)
def test_bounds_on_the_host_name_the_way_out(bound):
    layer = one_head(1.0)
    with pytest.raises(TypeError, match=r"tracing the model's weights.*outside jit"):
        jax.jit(lambda model: bound(model, beta=1.0))(layer)
    with pytest.raises(TypeError, match=r"tracing beta.*outside jit"):
        jax.jit(lambda beta: bound(layer, beta=beta))(1.0)
