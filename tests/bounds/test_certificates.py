"""The tight certificates through whole models, each method alone, against gradient ascent."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import bounds, probes
from measureformer.bounds import _duhamel
from measureformer.bounds._budget import Prices
from measureformer.bounds._ellipsoids import Ellipsoids
from measureformer.bounds._graph import Graph
from measureformer.bounds._local import log_norm_product
from measureformer.bounds._matrices import longest_axes
from measureformer.bounds._prediction import _Test, largest_margin
from measureformer.bounds._quadratic import QuadraticForms
from measureformer.core import walk
from tests.bounds import models
from tests.bounds.models import DIM, attention, lengths, mlp, norm, one_head
from tests.bounds.test_rules import gated, jacobian, relative

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
N = 4


def llama(rng, scale):
    layer = attention(rng, scale, causal=True, encoding=mf.Rotary(10.0))
    return mf.Transformer(
        mf.Residual(norm(rng, rms=True), layer),
        mf.Residual(norm(rng, rms=True), gated(rng, "silu")),
    )


def pooled(rng, scale):
    """Its pooled token meets the others again, in a sum and as a query."""
    layer = attention(rng, scale, window=2, encoding=relative(rng))
    return mf.Transformer(
        mf.Residual(mf.Pool("last"), mlp(rng, "tanh")), mf.Cross(mf.Pool(), layer), mf.Pool("first")
    )


MODELS = {name: models.MODELS[name] for name in ("post-norm", "sum", "cross", "deep")}
MODELS |= {"llama": llama, "pooled": pooled}


def outputs(model, mu, queries, moves):
    return model(mu.replace(points=mu.points + moves), queries).points


@functools.partial(jax.jit, static_argnums=0)
def ascend(objective, margin, starts, *arguments):
    """Projected gradient ascent on `[2, n, d]` arrays, whose rows stay within `margin`."""

    def step(state, rate):
        value, slope = jax.value_and_grad(objective)(state, *arguments)
        state += rate * margin * slope / models.smooth_lengths(slope)[..., None]
        return state * jnp.minimum(1, margin / models.smooth_lengths(state))[..., None], value

    rates = jnp.geomspace(1, 0.01, 60)
    starts = margin * starts / models.smooth_lengths(starts)[..., None]
    return jax.vmap(lambda start: jax.lax.scan(step, start, rates)[1])(starts).max()


def worst(objective, margin, model, mu, *arguments):
    starts = np.random.default_rng(0).normal(size=(6, 2, *mu.points.shape))
    return float(ascend(objective, margin, starts, model, mu, *arguments))


def speed_or_distance(state, model, mu, queries, token):
    """The output's speed as one token moves, or for token -1 how far the output has gone."""
    f, weights = functools.partial(outputs, model, mu, queries), (queries or mu).weights
    tangent = (
        jnp.zeros_like(state[1]).at[token].set(state[1, token] / jnp.linalg.norm(state[1, token]))
    )
    image, velocity = jax.jvp(f, (state[0],), (tangent,))
    speed = weights @ models.smooth_lengths(velocity) / mu.weights[token]
    return jnp.where(token < 0, weights @ models.smooth_lengths(image - f(0)), speed)


@pytest.mark.parametrize("name", [*MODELS, "fixed queries"])
def test_no_attack_beats_any_method_and_each_is_nearly_attained(name):
    best = {}
    for seed, margin in enumerate([1e-4, 3e-3, 0.01, 0.03, 0.1]):
        rng = np.random.default_rng(seed)
        model = MODELS.get(name, MODELS["deep"])(rng, 1.0)
        mu = models.cloud(rng, N)
        mu = mf.Measure(mu.points, log_weights=mu.log_weights / 4, positions=mu.positions)
        queries = models.cloud(rng, 2) if name == "fixed queries" else None
        *speeds, distance = (
            worst(speed_or_distance, margin, model, mu, queries, token) for token in [*range(N), -1]
        )
        graph = Graph.of(model, mu, queries)
        fast = Ellipsoids(graph, graph.moving(), exact=False).run(np.float64(margin), {})[1]
        ratios = {
            "least": max(speeds)
            / math.exp(bounds.log_local_lipschitz(model, mu, margin=margin, queries=queries)),
            "form": max(speeds) / QuadraticForms(graph).lipschitz(margin, [3, 0.8, 0.25]),
            "distance": distance
            / bounds.output_distance(model, mu, margin=margin, queries=queries),
            "fast": distance / (graph.output_weights @ longest_axes(fast)),
        }
        if all(map(_duhamel.covers, walk.leaves(model))):
            ratios["duhamel"] = max(speeds) / _duhamel.lipschitz(graph, margin * graph.moving())
        assert not any(ratio > 1 for ratio in ratios.values()), ratios
        best = {method: np.fmax(ratio, best.get(method, 0)) for method, ratio in ratios.items()}
    assert best.pop("fast") > 0.1 and min(best.values()) > 0.9, best


def classifier(rng):
    return mf.Transformer(llama(rng, 1.0), mf.Pool(), mlp(rng, "gelu"))


def lost_lead(state, model, mu, free, label, rival):
    logits = outputs(model, mu, None, state[0] * free[:, None])[0]
    return logits[rival] - logits[label]


@pytest.mark.parametrize("freeze", [None, [0, 2]])
def test_no_attack_changes_a_label_within_the_certified_margin(freeze):
    free, used = ~np.isin(np.arange(N), freeze or []), []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model, mu = classifier(rng), models.cloud(rng, N, uniform=True)
        logits = np.asarray(models.apply(model, mu).points[0])
        label, *rivals = np.argsort(-logits)
        if seed % 2:  # a narrow lead, at which the certificate is nearly linear
            head = model[-1]
            bias = head.down.bias.at[label].add(logits[rivals[0]] - logits[label] + 1e-3)
            model = mf.Transformer(*model[:-1], head.replace(down=head.down.replace(bias=bias)))
        margin = bounds.certified_margin(model, mu, freeze=freeze)
        for factor in 1.0, 1.1:
            found = [worst(lost_lead, factor * margin, model, mu, free, label, r) for r in rivals]
            used.append(max(found))
    assert max(used[::2]) < 0 < min(used[3::4])


@pytest.mark.parametrize("name", ["deep", "post-norm", "llama"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_search_ends_at_the_largest_margin_that_passes(name, dtype):
    for seed in range(3):
        rng, free = np.random.default_rng(seed), np.ones(N, bool)
        model = mf.Transformer(MODELS[name](rng, 1.0), mf.Pool())
        graph = Graph.of(model, models.cloud(rng, N, uniform=True), dtype=dtype)
        found = largest_margin(graph, free, exact=True, passes=40, rtol=1e-6, scout=None)
        test = _Test(graph, free, exact=True)
        assert test.excess(found)[0] < 0 and not test.excess(1.001 * found)[0] < 0


def test_a_search_with_time_for_two_passes_still_comes_close():
    rng = np.random.default_rng(0)
    model, mu = classifier(rng), models.cloud(rng, 200, uniform=True)
    seconds = Prices(model, 200, DIM).ellipsoids(2, exact=False).seconds
    hurried = bounds.certified_margin(model, mu, seconds=seconds)
    graph, free = Graph.of(model, mu), np.ones(200, bool)
    best = largest_margin(graph, free, exact=False, passes=20, rtol=0.01, scout=None)
    assert 0.3 * best < hurried <= 1.02 * best
    for seed in range(6):  # Where kinks set the limit, forecasts overshoot again and again.
        model = mf.Transformer(MODELS["deep"](np.random.default_rng(seed), 1.0), mf.Pool())
        graph = Graph.of(model, models.cloud(rng, 32, uniform=True))
        hurried, best = (
            largest_margin(graph, free, exact=True, passes=passes, rtol=0.01, scout=None)
            for passes in (2, 20)
        )
        assert 0.3 * best < hurried <= 1.02 * best


def test_every_rival_counts_and_not_only_the_runner_up():
    head = mf.Linear([[0.0, 0.0, 100.0]], [1.0, 0.9, 0.0])
    margin = bounds.certified_margin(mf.Transformer(mf.Pool(), head), mf.Measure([0.0]))
    assert 0.01 * (1 - 1e-5) < margin < 0.01


def test_a_pooled_linear_classifier_has_its_closed_form_margins():
    model, mu = mf.Transformer(mf.Pool(), mf.Linear([[1.0, -1.0]])), mf.Measure([1.0, 5.0], [3, 1])
    assert bounds.certified_margin(model, mu) == pytest.approx(2, rel=1e-5)
    assert bounds.certified_margin(model, mu, freeze=[0]) == pytest.approx(8, rel=1e-5)
    assert bounds.certified_margin(model, mu, metric="w1") == pytest.approx(2, rel=1e-5)
    assert bounds.certified_margin(model, mf.Measure([-1.0, 1.0])) == 0
    # Without a pool, W1 lets a sliver of row 0 go anywhere.
    assert bounds.certified_margin(model[1], mu, metric="w1") == 0
    assert bounds.certified_margin(model[1], mu) == pytest.approx(1, rel=1e-5)
    with pytest.raises(ValueError, match="two or more logits"):
        bounds.certified_margin(mf.Pool(), mu)


def test_a_w1_budget_needs_a_ball_unless_the_tokens_are_normalised():
    rng = np.random.default_rng(0)
    mu, budget = mf.Measure(rng.normal(size=(N, DIM))), {"margin": 0.01, "metric": "w1"}
    layer, block = attention(rng), models.pre_norm(rng, 0.3)
    assert bounds.output_distance(layer, mu, **budget) == math.inf
    assert bounds.output_distance(layer, mu, margin=0.0, metric="w1") == 0
    for model, radius in (layer, 3.0), (block, math.inf):
        constant = math.exp(bounds.log_lipschitz(model, radius=radius))
        found = bounds.output_distance(model, mu, radius=radius, **budget)
        assert found == pytest.approx(0.01 * constant) and found < math.inf
    with pytest.raises(ValueError, match="holds them all"):
        bounds.output_distance(layer, mu, radius=0.1, **budget)
    # A mask is discontinuous in W1: (ε, -ε) and (-ε, ε) are one measure, with two outputs.
    running_mean, ordered = (
        one_head(0).replace(causal=True),
        mf.Measure([0.0, 0.0], positions=[0, 1]),
    )
    assert bounds.output_distance(running_mean, ordered, radius=1.0, **budget) == math.inf


def test_a_key_whose_share_underflows_is_still_visible():
    """The query at 1 gives e⁻⁸⁰⁰ to the key at -1, and all its attention after a move of 1.1."""
    layer, mu = one_head(400), mf.Measure([1.0, -1.0])
    swapped = lengths(
        layer(mu.replace(points=jnp.array([[-0.1], [-1.0]]))).points - layer(mu).points
    )
    graph = Graph.of(layer, mu)
    errors = Ellipsoids(graph, graph.moving(), exact=True).run(np.float64(1.1), {})[1]
    assert not (longest_axes(errors)[0] < swapped[0] - 1.1)
    assert not QuadraticForms(graph).lipschitz(1.1, [3, 0.8, 0.25]) < 100
    assert not _duhamel.lipschitz(graph, np.full(2, 1.1)) < 100
    # Nearer in, such a layer is flat, and the bounds see that.
    assert bounds.log_local_lipschitz(layer, mu, margin=0.01) < math.log(1.05)
    assert bounds.output_distance(layer, mu, margin=0.01) < 0.01001


def test_a_token_on_a_kink_gets_the_steeper_side():
    model = mf.MLP(mf.Linear([[1.0, 0.0]]), mf.Linear([[3.0], [50.0]]))  # one unit reads nothing
    for point, slope in (0.0, 3), (1e-3, 3), (-1e-3, 0):
        for margin in 0.0, 1e-200, 1e-6:
            found = math.exp(bounds.log_local_lipschitz(model, mf.Measure([point]), margin=margin))
            assert slope <= found <= slope + 1e-6
    assert bounds.output_distance(model, mf.Measure([0.0]), margin=0.1) == pytest.approx(0.3)


def test_attention_on_tokens_that_coincide_keeps_the_curvature_before_it():
    """Its form then cancels, and rounding must not leave a large negative one."""
    layer, squash = one_head(1), mf.MLP(mf.Linear([[1.0]]), mf.Linear([[1.0]]), "tanh")
    mu, steepest = mf.Measure([1.0, 2.0], [1, 2]), 1 / np.cosh(0.5) ** 2
    found = bounds.log_local_lipschitz(mf.Transformer(squash, mf.Pool(), layer), mu, margin=0.5)
    assert steepest <= math.exp(found) < 2 * steepest
    for seed in range(30):
        rng = np.random.default_rng(seed)
        model = mf.Transformer(squash, *(one_head(*rng.normal(size=2)) for _ in range(6)))
        mu = mf.Measure(rng.uniform(0.5, 3, 2), rng.uniform(1, 2, 2))
        moved = jacobian(model, mu.replace(points=mu.points - 0.05))[:, 0, :, 0]
        slope = (mu.weights @ abs(moved) / mu.weights).max()
        assert slope <= QuadraticForms(Graph.of(model, mu)).lipschitz(0.05, [0.8]) < math.inf


def test_a_token_too_light_for_its_weight_to_be_a_float_still_counts():
    model = mf.MLP(mf.Linear([[1.0, -1.0]]), mf.Linear([[0.1], [0.001]]))
    for light in -700, -744, -800:
        mu = mf.Measure([-1.0, 1.0], log_weights=[0, light])
        for margin in 0.0, 1e-3:
            assert bounds.log_local_lipschitz(model, mu, margin=margin) >= math.log(0.1)
    # The query at 1 gives a share of e⁻⁴ to the token at 1.
    mu, queries = mf.Measure([0.0, 1.0], log_weights=[0, -800]), mf.Measure([1.0])
    found = bounds.output_distance(one_head(796), mu, margin=1e-6, freeze=[0], queries=queries)
    assert found > 1e-6 * 796 * math.exp(-4) * 0.95


def test_cancellation_in_a_linear_layer_counts_as_rounding():
    for seed in range(20):
        rng, free = np.random.default_rng(seed), np.ones(16, bool)
        weight = rng.normal(size=(DIM, 2)).astype("f4")
        model = mf.Transformer(mf.Pool(), mf.Linear(weight, -2000 * weight.sum(0)))
        mu = mf.Measure((2000 + rng.normal(size=(16, DIM))).astype("f4"))
        graph = Graph.of(model, mu, dtype=np.float32)
        rough = largest_margin(graph, free, exact=True, passes=9, rtol=1e-6, scout=None)
        assert rough <= bounds.certified_margin(model, mu)


def test_outputs_that_do_not_depend_on_the_context_do_not_move():
    rng = np.random.default_rng(0)
    mu = mf.Measure(rng.normal(size=(2, DIM)), positions=[1, 2])
    early = mf.Measure(rng.normal(size=(2, DIM)), positions=[0, 0])
    for model in attention(rng, causal=True), gated(rng, "silu"):
        assert bounds.output_distance(model, mu, margin=0.1, queries=early) < 1e-50


def test_a_norm_at_its_singular_point_gives_no_bound():
    layer, mu = mf.Norm(np.ones(2), eps=0.0), mf.Measure([[1.0, 1.0], [1.0, 2.0]])
    assert bounds.log_local_lipschitz(layer, mu, margin=1e-9) == math.inf
    assert bounds.output_distance(layer, mu, margin=1e-9) >= 0.5 * math.sqrt(2)


def test_duhamels_formula_is_not_used_with_rotary_positions():
    rng = np.random.default_rng(0)
    assert not _duhamel.covers(attention(rng, encoding=mf.Rotary()))
    assert not _duhamel.covers(gated(rng, "relu")) and not _duhamel.covers(norm(rng))


def test_padding_changes_nothing_and_freeze_counts_the_rows_as_given():
    rng = np.random.default_rng(0)
    model, mu = classifier(rng), models.cloud(rng, N)
    padded = jax.tree.map(lambda rows: jnp.roll(rows, 2, axis=0), mu.pad(N + 2))
    for bound in (
        lambda mu, _: bounds.log_local_lipschitz(model, mu, margin=1e-4),
        lambda mu, first: bounds.output_distance(model, mu, margin=1e-3, freeze=[first]),
        lambda mu, first: bounds.certified_margin(model, mu, freeze=[first]),
    ):
        assert bound(padded, 2) == pytest.approx(bound(mu, 0), rel=1e-5)


def test_several_margins_at_once():
    rng = np.random.default_rng(0)
    model, mu, margins = llama(rng, 1.0), models.cloud(rng, N), [0.0, 1e-4, 1e-2, 1e3]
    singly = [bounds.output_distance(model, mu, margin=margin) for margin in margins]
    np.testing.assert_allclose(bounds.output_distance(model, mu, margin=margins), singly)
    assert singly[0] == 0 and singly[-1] == math.inf
    with pytest.raises(ValueError, match="margin must be a finite number of at least 0"):
        bounds.output_distance(model, mu, margin=[0.1, -1])


def test_what_is_too_costly_is_skipped_or_refused_with_its_cost():
    rng = np.random.default_rng(0)
    plain, rotary, mu = attention(rng), llama(rng, 1.0), models.cloud(rng)
    with pytest.warns(UserWarning, match=r"product of norms.* s and .* GiB, against seconds=0"):
        found = bounds.log_local_lipschitz(plain, mu, margin=1e-3, seconds=0)
    assert found == log_norm_product(plain, mu, 1e-3, None)
    large = models.cloud(rng, 30_000)
    for bound in bounds.log_local_lipschitz, bounds.output_distance:
        with pytest.raises(bounds.NotCovered, match="would take about"):
            bound(rotary, large, margin=1e-3)
    with pytest.raises(bounds.NotCovered, match="would take about"):
        bounds.certified_margin(rotary, large)
    with pytest.warns(UserWarning, match="product of norms"):
        bounds.log_local_lipschitz(mf.Pool(), models.cloud(rng, 256, 384), margin=0.1)


@given(st.integers(-150, 150), st.integers(-300, 3), st.floats(-600, 0), models.seeds)
def test_over_the_float_range_a_bound_is_above_the_slope_or_absent(scale, margin, light, seed):
    """Without biases, and with scores scaled back, the model commutes with a change of unit."""
    rng, unit = np.random.default_rng(seed), 10.0**scale
    A, V, x = rng.normal(size=(2, 2)), rng.normal(size=(2, 2)), rng.normal(size=(3, 2))

    def posed(unit):
        model = mf.Residual(mf.Attention.from_matrices(A / unit**2, V))
        return model, mf.Measure(unit * x, log_weights=[0, 0, light])

    model, mu = posed(1.0)
    blocks, weights = np.asarray(jacobian(model, mu)), np.asarray(mu.weights)
    slope = (weights @ lengths(blocks[..., 0].swapaxes(1, 2)) / weights).max()
    together = weights @ lengths(blocks[..., 0].sum(2))
    margin = max(10.0**margin * unit, 1e-290)
    assert bounds.log_local_lipschitz(*posed(unit), margin=margin) >= math.log(slope)
    assert (
        bounds.output_distance(*posed(unit), margin=margin)
        >= 0.99 * min(margin, 1e-6 * unit) * together
    )


@pytest.mark.parametrize(("depth", "margin"), [(2, 1e-3), (4, 3e-5)])
def test_the_papers_model_is_certified_within_a_factor_of_two(depth, margin):
    model_key, law_key, *_ = jax.random.split(jax.random.key(0), 4)  # as in the main report
    model = mf.Transformer.init(model_key, dim=3, depth=depth, heads=2, dtype="float32")
    mu = mf.sampling.gaussian(jnp.zeros(3, "float32"), 1.0)(law_key, 128)
    witness = probes.lipschitz(law_key, model, mu).ratio
    assert witness < math.exp(bounds.log_local_lipschitz(model, mu, margin=margin)) < 2 * witness
