"""What a probe must not take on trust: a kernel, a derivative at a kink, or old compiled code."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import kernels, probes
from measureformer.kernels import _dense, _linear
from measureformer.probes import _maps
from tests.kernels.reference import arrays, assert_close, attention

KEY = jax.random.key(0)


def test_a_faulty_kernel_cannot_confirm_its_own_witness(monkeypatch):
    monkeypatch.setattr(_linear, "tiled", lambda *problem, **_: 100 * _dense.dense(*problem))
    mean = mf.Attention.from_matrices([[0.0]], [[1.0]], backend="tiled")

    def f(mu):
        return mean(mu)

    witness = probes.lipschitz(KEY, f, mf.Measure([0.0, 1.0, 3.0]))
    assert witness.derivative == pytest.approx(100)
    assert witness.ratio == witness.verify(f) == pytest.approx(1, rel=1e-4)
    pairs = [(mf.Measure([1.0]), mf.Measure([1 + h])) for h in (0.5, 0.25)]
    np.testing.assert_allclose(probes.modulus(f, pairs).y, [0.5, 0.25], rtol=1e-6)


def test_the_reference_in_blocks_keeps_masks_and_biases(monkeypatch):
    monkeypatch.setattr(_dense, "_BLOCK", 2 * 11 * 4)
    q, k, v, log_weights = arrays(0, 11, 11, padding=1)
    with kernels.reference(True):
        out = mf.attend(
            q,
            k,
            v,
            log_weights,
            causal=True,
            score_bias=lambda q, k, p, r: r[None] / (1 + p[:, None]),
        )
    bias = np.arange(11) / (1 + np.arange(11)[:, None])
    assert_close(out, attention(q, k, v, log_weights, causal=True, bias=bias), 2e-6)


def test_a_token_at_the_origin_of_a_relu_network():
    model = mf.Transformer.init(jax.random.key(1), dim=2, depth=1)
    angles = np.linspace(0, 2 * np.pi, 720)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, None]
    # The model is positively homogeneous on one token, so rays from the origin give its slopes.
    swept = np.linalg.norm(jax.vmap(lambda x: model(mf.Measure(x)).points[0])(circle), axis=1).max()
    witness = probes.lipschitz(KEY, model, mf.Measure([[0.0, 0.0]]))
    assert witness.ratio >= 0.99 * swept > 2.8
    assert witness.ratio == pytest.approx(witness.derivative, rel=5e-3)


@pytest.mark.parametrize("metric", ["w1", "w2"])
@pytest.mark.parametrize("side", [1, -1])
def test_a_kink_whose_flat_side_agrees_with_the_derivative(metric, side):
    hinge = jax.tree_util.Partial(hinged, float(side))
    witness = probes.lipschitz(KEY, hinge, mf.Measure([5.0, 2.0]), metric=metric, freeze=[1])
    assert witness.ratio == pytest.approx(3, rel=5e-3)
    assert np.asarray(witness.mu.points)[1, 0] == 2 == np.asarray(witness.nu.points)[1, 0]


def hinged(side, mu):
    return mu.map(lambda x: 3 * jax.nn.relu(side * (x - 5)))


def test_a_smooth_map_is_probed_exactly_where_it_was_asked():
    mu = mf.Measure([0.0, 1.0])
    witness = probes.lipschitz(KEY, mf.Attention.from_matrices([[1.0]], [[1.0]]), mu)
    np.testing.assert_array_equal(witness.mu.points, mu.points)


@pytest.fixture
def compilations():
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_a_lambda_is_compiled_once_and_again_when_what_it_reads_changes(compilations):
    def ratio(gains):
        return probes.lipschitz(KEY, lambda mu: mu.map(lambda x: gains * x), mu).ratio

    mu, gains = mf.Measure(np.ones((1, 40))), np.ones(40)
    assert ratio(gains) == pytest.approx(1, rel=1e-3) and compilations
    compilations.clear()
    assert ratio(gains) == pytest.approx(1, rel=1e-3) and not compilations
    gains[20] = 7
    assert ratio(gains) == pytest.approx(7, rel=1e-2)
    assert ratio(jnp.asarray(gains)) == pytest.approx(7, rel=1e-2)
    assert ratio(2 * jnp.asarray(gains)) == pytest.approx(14, rel=1e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_change_in_a_large_closed_over_array_is_seen(wrap):
    for gain in 2.0, 5.0:
        gains = np.full(5000, gain)
        f = wrap(lambda mu, gains=gains: mu.map(lambda x: jnp.mean(x[0] * gains)[None]))
        assert probes.lipschitz(KEY, f, mf.Measure([1.0])).ratio == pytest.approx(gain, rel=1e-2)


def test_a_change_that_shows_only_at_another_size_is_seen():
    def f(mu):
        return mu.map(lambda x: gains[len(mu.points)] * x)

    for gains in {1: 1.0, 2: 2.0}, {1: 1.0, 2: 5.0}:
        witness = probes.lipschitz(KEY, f, mf.Measure([1.0]), moves="split")
        assert witness.ratio == pytest.approx(gains[2], rel=1e-2)


def test_old_functions_are_let_go():
    alive = []
    for gain in range(_maps._MOST_FUNCTIONS + 2):

        def f(mu, gain=gain):
            return mu.map(lambda x: gain * x)

        assert _maps.apply(_maps.as_pytree(f), mf.Measure([1.0])).points.item() == gain
        alive.append(weakref.ref(f))
    gc.collect()
    assert alive[0]() is None


@pytest.mark.parametrize(
    "probe",
    [
        lambda f, mu: probes.lipschitz(KEY, f, mu).ratio,
        lambda f, mu: probes.attack(KEY, f, mu, margin=0.5).distance / 0.5,
    ],
    ids=["lipschitz", "attack"],
)
def test_a_function_of_numpy_arrays_still_runs_in_float32_after_a_probe(probe):
    matrix, order = np.diag([3.0, 1.0]), np.array([1, 0])

    def f(mu):
        return mu.map(lambda x: (matrix @ x)[order])

    mu = mf.Measure([[1.0, 2.0]])
    assert probe(f, mu) == pytest.approx(3, rel=1e-2)
    assert jnp.asarray(matrix).dtype == np.float32 and jnp.asarray(order).dtype == np.int32
    for image in f(mu), jax.jit(f)(mu):
        np.testing.assert_array_equal(image.points, np.float32([[2, 3]]), strict=True)


def test_a_compiled_function_of_jax_arrays_runs_before_and_after_a_probe():
    matrix, mu = jnp.asarray(np.diag([3.0, 1.0])), mf.Measure([[1.0, 2.0]])
    f = jax.jit(lambda mu: mu.map(lambda x: matrix @ x))
    before = f(mu).points
    assert probes.lipschitz(KEY, f, mu).ratio == pytest.approx(3, rel=1e-2)
    np.testing.assert_array_equal(f(mu).points, before, strict=True)
