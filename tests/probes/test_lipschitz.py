import json

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

import measureformer as mf
from measureformer import probes
from measureformer.probes._lipschitz import witnesses

KEY = jax.random.key(0)


def cloud(seed, n, d):
    rng = np.random.default_rng(seed)
    return mf.Measure(rng.normal(size=(n, d)), rng.dirichlet(np.full(n, 2.0)))


@pytest.fixture(scope="module")
def model():
    return mf.Transformer.init(jax.random.key(1), dim=2, depth=1, heads=2, bias=True)


def dense_jacobian(f, mu):
    return np.asarray(jax.jit(jax.jacfwd(lambda x: f(mu.replace(points=x)).points))(mu.points))


def pot_ratio(f, witness):
    power = int(witness.metric[1])

    def distance(mu, nu):
        cost = cdist(np.asarray(mu.points), np.asarray(nu.points)) ** power
        a, b = (np.exp(np.asarray(side.log_weights, float)) for side in (mu, nu))
        return ot.emd2(a / a.sum(), b / b.sum(), cost) ** (1 / power)

    with jax.enable_x64(True):
        return distance(f(witness.mu), f(witness.nu)) / distance(witness.mu, witness.nu)


@pytest.mark.parametrize("n", [16, 256])
def test_one_token_against_the_rest_gives_n_minus_one_and_its_root(n):
    layer = mf.Attention.from_matrices([[-1.0]], [[1.0]])
    mu = mf.Measure([-4.0] * 5 + [4.0] + [-4.0] * (n - 6))
    for metric, expected in ("w1", n - 1), ("w2", np.sqrt(n - 1)):
        witness = probes.lipschitz(KEY, layer, mu, metric=metric)
        assert witness.ratio == pytest.approx(expected, rel=2e-3)
        assert (witness.token, witness.screened) == (5, False)


@pytest.mark.parametrize("seed", range(4))
def test_particle_constants_match_the_dense_jacobian(model, seed):
    mu = cloud(seed, 12, 2)
    jacobian, w = dense_jacobian(model, mu), np.asarray(mu.weights)
    angles = np.linspace(0, np.pi, 720)
    shifts = np.linalg.norm(jacobian @ np.stack([np.cos(angles), np.sin(angles)]), axis=1)
    per_token = np.einsum("i,iju->ju", w, shifts).max(axis=1) / w
    scaled = np.einsum("i,iajb,j->iajb", w**0.5, jacobian, w**-0.5).reshape(24, 24)

    w1, w2 = (probes.lipschitz(KEY, model, mu, metric=metric) for metric in ("w1", "w2"))
    assert w1.ratio == pytest.approx(per_token.max(), rel=3e-3)
    assert w1.token == per_token.argmax()
    assert w2.ratio == pytest.approx(np.linalg.norm(scaled, 2), rel=3e-3)
    for witness in w1, w2:
        assert witness.verify(model) == witness.ratio
        assert pot_ratio(model, witness) == pytest.approx(witness.ratio, rel=1e-4)

    frozen = probes.lipschitz(KEY, model, mu, freeze=[w1.token])
    assert frozen.ratio == pytest.approx(np.sort(per_token)[-2], rel=3e-3)
    still = probes.lipschitz(KEY, model, mu, metric="w2", freeze=[w2.token])
    np.testing.assert_array_equal(*(np.asarray(m.points)[w2.token] for m in (still.mu, still.nu)))


@pytest.mark.parametrize(("n", "d"), [(4096, 4), (512, 768)])
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_screening_finds_a_planted_token(n, d, shared):
    """The token stretches its own output, or shifts all outputs by too little for W2 to see."""
    rng = np.random.default_rng(n)
    token, u = int(rng.integers(n)), rng.normal(size=d).astype("f4")
    u /= np.linalg.norm(u)
    gains = rng.uniform(1, 2, size=(n, 1)).astype("f4")
    gains[token] = 1
    reach = np.full(n, 1 / n, "f4") if shared else np.arange(n) == token

    def planted(mu):
        return mu.replace(
            points=gains * mu.points + 1.5 * jnp.outer(reach, u) * (mu.points[token] @ u)
        )

    witness = probes.lipschitz(KEY, planted, mf.Measure(rng.normal(size=(n, d))))
    assert (witness.token, witness.screened) == (token, True)
    assert witness.ratio == pytest.approx(2.5, rel=1e-2)


def test_a_point_mass_tells_particles_from_splits():
    layer = mf.Residual(mf.Attention.from_matrices([[0.0]], [[-1.0]]))
    expected = {
        ("w1", "particle"): 0,
        ("w2", "particle"): 0,
        ("w1", "split"): 2,
        ("w2", "split"): 1,
    }
    for (metric, moves), value in expected.items():
        witness = probes.lipschitz(KEY, layer, mf.Measure([0.0]), metric=metric, moves=moves)
        assert witness.ratio == pytest.approx(value, abs=5e-3)


def test_sliver_moves_match_their_closed_forms_on_a_grid():
    a, v, radius = 0.7, -1.3, 2.5
    mu = cloud(5, 6, 1)
    x, w = np.asarray(mu.points, float).ravel(), np.asarray(mu.weights, float)

    def tilted(t):
        kernel = w * np.exp(np.outer(t, x))
        return kernel.sum(axis=1), kernel @ x / kernel.sum(axis=1)

    def imprint(z):
        total, mean = tilted(a * x)
        others = w * v * (z[:, None] - mean) * np.exp(np.outer(z, a * x)) / total
        return np.c_[others, z + v * tilted(a * z)[1]]

    def nudge(z):
        return np.abs(imprint(z + 1e-6) - imprint(z - 1e-6)).sum(axis=1) / 2e-6

    grid = np.linspace(-radius, radius, 2001)
    trips = np.abs(imprint(grid)[:, None] - imprint(x)).sum(axis=2) / np.abs(grid[:, None] - x)
    expected = {"split": nudge(x).max(), "teleport": trips.max(), "ghost": nudge(grid).max()}
    layer = mf.Residual(mf.Attention.from_matrices([[a]], [[v]]))
    for moves, value in expected.items():
        witness = probes.lipschitz(KEY, layer, mu, moves=moves, radius=radius)
        assert witness.ratio == pytest.approx(value, rel=5e-3)
        assert np.abs(np.asarray(witness.nu.points)).max() <= radius * (1 + 1e-12)


def test_each_kind_of_move_includes_the_one_before(model):
    mu, ratios = cloud(0, 12, 2), []
    for moves in "particle", "split", "teleport", "ghost":
        witness = probes.lipschitz(KEY, model, mu, moves=moves)
        assert witness.ratio == pytest.approx(witness.derivative, rel=1e-2)
        assert pot_ratio(model, witness) == pytest.approx(witness.ratio, rel=1e-2)
        ratios.append(witness.derivative)
    assert np.all(np.diff(ratios) >= -1e-4)
    together = witnesses(KEY, model, mu, ["particle", "split", "teleport", "ghost"])
    assert [witness.derivative for witness in together.values()] == ratios


def test_running_means_attain_the_harmonic_number():
    layer = mf.Attention.from_matrices([[0.0]], [[1.0]]).replace(causal=True)
    mu = mf.Measure(np.arange(8.0) % 2, positions=np.arange(8))
    for moves in "particle", "split":
        witness = probes.lipschitz(KEY, layer, mu, moves=moves)
        assert witness.token == 0
        assert witness.ratio == pytest.approx(np.sum(1 / np.arange(1, 9)), rel=2e-3)


def test_each_side_of_cross_attention_with_padding():
    layer = mf.Residual(mf.Attention.from_matrices(np.zeros((2, 3)), 3 * np.eye(2, 3)))
    mu, eta = cloud(0, 5, 3).pad(8), cloud(1, 7, 2)
    context = probes.lipschitz(KEY, lambda mu: layer(mu, eta), mu)
    assert context.ratio == pytest.approx(3, rel=2e-3)
    assert context.token < 5
    assert probes.lipschitz(KEY, lambda eta: layer(mu, eta), eta).ratio == pytest.approx(
        1, rel=2e-3
    )


def test_a_map_that_only_reweights_is_witnessed():
    def tilt(mu):
        return mf.Measure(jnp.array([0.0, 1.0]), log_weights=jnp.array([0, 8 * mu.points[1, 0]]))

    # The second atom has mass 1/2, and the sigmoid's slope at 0 is 1/4.
    assert probes.lipschitz(KEY, tilt, mf.Measure([1.0, 0.0])).ratio == pytest.approx(4, rel=1e-2)


def test_rounding_on_a_very_light_atom_is_not_a_ratio():
    centre = mf.Residual(mf.Attention.from_matrices([[0.0]], [[-1.0]]))
    mu = mf.Measure([0.1, 0.7, 1.3], log_weights=[0.0, 0.0, -40.0])
    assert 0.99 <= probes.lipschitz(KEY, centre, mu).ratio <= 2


def test_a_witness_is_data_and_a_figure(model):
    from matplotlib.figure import Figure

    witness = probes.lipschitz(KEY, model, cloud(0, 12, 2))
    data = json.loads(json.dumps(witness.to_dict(), allow_nan=False))
    assert data["nu"]["points"] == np.asarray(witness.nu.points).tolist()
    assert "W1" in witness.plot(Figure().subplots()).get_title()
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": "w3"}, ValueError, "moves for each metric"),
        ({"metric": "w2", "moves": "ghost"}, ValueError, "moves for each metric"),
        ({"radius": 0.5}, ValueError, "holds them all"),
        ({"freeze": [2]}, ValueError, "indices of atoms"),
        ({"freeze": 1}, TypeError, r"freeze=\[1\]"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"freeze": [0, 1]}, ValueError, "at least one free"),
        ({"f": lambda mu: mu.points}, TypeError, "must be a Measure"),
        ({"f": lambda mu: mu.map(jnp.log)}, ValueError, "not finite"),
        ({"f": lambda mu: mf.Measure(np.sin(mu.points))}, TypeError, "trace"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        probes.lipschitz(
            **{"key": KEY, "f": lambda mu: mu, "mu": mf.Measure([-1.0, 2.0])} | options
        )


def test_unscaled_columns_do_not_mislead_the_search():
    rng = np.random.default_rng(0)
    points = rng.uniform([1e5, 50, 1900], [9e5, 300, 2020], (400, 3)).astype("f4")
    layer = mf.Transformer.init(KEY, dim=3, depth=1, heads=2)
    narrow = probes.lipschitz(KEY, layer, mf.Measure(points), metric="w2")
    with jax.enable_x64(True):
        wide = probes.lipschitz(KEY, layer, mf.Measure(points.astype(float)), metric="w2")
    assert narrow.ratio == pytest.approx(wide.derivative, rel=1e-2)


def test_a_closure_is_read_afresh_by_each_probe():
    def f(mu):
        return layer(mu)

    for gain in 2, 5:
        layer = mf.Linear([[gain]])
        assert probes.lipschitz(KEY, f, mf.Measure([1.0])).ratio == pytest.approx(gain)


@pytest.mark.filterwarnings("error")
def test_a_pair_can_be_checked_without_enabling_float64(model):
    witness = probes.lipschitz(KEY, model, cloud(0, 12, 2))
    after, before = mf.w1(model(witness.mu), model(witness.nu)), mf.w1(witness.mu, witness.nu)
    assert float(after.value) / float(before.value) == pytest.approx(witness.ratio, rel=2e-3)
