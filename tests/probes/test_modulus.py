import numpy as np
import ot
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import measureformer as mf
from measureformer import probes
from measureformer._base import panels, png
from measureformer.core import Cloud
from measureformer.probes._log_transport import EPS, log_bracket, log_dual
from measureformer.probes._maps import support
from tests.probes import decimal_line

pytestmark = pytest.mark.usefixtures("x64")


def identity(mu):
    return mu


def layer(kappa):
    return mf.Residual(mf.Attention.from_matrices([[-kappa]], [[1.0]]))


def sharp_pair(kappa, r):
    q = r * min(kappa / 2, 1 / kappa)
    p, sliver = np.exp(-(q**2)), np.exp(-(r**2))
    return (
        mf.Measure([0, -q], log_weights=[np.log1p(-p), -(q**2)]),
        mf.Measure([0, -q, r], log_weights=[np.log1p(-p - sliver), -(q**2), -(r**2)]),
    )


@pytest.mark.parametrize(
    ("kappa", "radii", "slope"),
    [
        (0.5, (4, 5), 0.957),
        (1.0, (4, 5), 0.748),
        (2.0, (4, 5), 0.232),
        (3.0, (4, 5), 0.095),
        (2.0, (24, 26), 0.2494),
        (3.0, (24, 26), 0.1104),
    ],
)
def test_the_sharp_family_gives_its_high_precision_slopes(kappa, radii, slope):
    fit = probes.modulus(layer(kappa), [sharp_pair(kappa, r) for r in radii])
    assert fit.exponent == pytest.approx(slope, abs=1e-3)
    np.testing.assert_allclose(fit.log_x, np.log(radii) - np.square(radii), atol=1e-3)


@pytest.mark.parametrize("kappa", [0.5, 1.0, 3.0])
def test_each_ratio_is_below_the_true_one(kappa):
    fit = probes.modulus(layer(kappa), [sharp_pair(kappa, r) for r in (3, 5.5, 6, 8, 28)])
    assert len(fit.pairs) == 5
    for pair, log_x, log_y in zip(fit.pairs, fit.log_x, fit.log_y, strict=True):
        inputs = [decimal_line.atoms(mu) for mu in pair]
        outputs = [decimal_line.attend(cloud, -kappa) for cloud in inputs]
        assert decimal_line.log_w1(*inputs) <= log_x
        assert log_y <= decimal_line.log_w1(*outputs)
    assert any("may read low" in warning for warning in fit.warnings)
    figure, (ax,) = panels()
    assert fit.plot(ax).get_xlabel().startswith("log₁₀")
    assert png(figure)


@settings(max_examples=60)
@given(st.integers(0, 2**31), st.sampled_from([1, 40, 800]))
def test_the_bracket_holds_at_any_mass(seed, depth):
    rng = np.random.default_rng(seed)
    points, log_weights = rng.integers(-3, 4, 5) / 3, -depth * rng.random(5)
    moved = points + (rng.random(5) < 0.3) * rng.normal(size=5) * 10.0 ** rng.integers(-12, 1)
    reweighted = log_weights + (rng.random(5) < 0.3) * rng.normal(size=5)
    moved[np.argmin(log_weights)] += 1
    pair = mf.Measure(points, log_weights=log_weights), mf.Measure(moved, log_weights=reweighted)
    lower, upper = log_bracket(*map(support, pair))
    assert lower <= decimal_line.log_w1(*map(decimal_line.atoms, pair)) <= upper


@given(st.integers(0, 2**31))
def test_the_bracket_is_tight_and_the_dual_valid_against_pot(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, 6, 3))
    y[:3] = x[:3]
    a, b = rng.dirichlet(np.ones(6), 2)
    exact = np.log(ot.emd2(a, b, np.linalg.norm(x[:, None] - y[None], axis=-1)))
    mu, nu = Cloud(x, np.log(a)), Cloud(y, np.log(b))
    np.testing.assert_allclose(log_bracket(mu, nu), exact, atol=1e-7)
    assert -np.inf < log_dual(mu, nu, np.zeros(()), EPS) <= exact


def test_a_sliver_beside_a_large_cloud_is_seen():
    points, far = np.random.default_rng(0).normal(size=(300, 8)), np.full((1, 8), 10.0)
    mu = mf.Measure(points)
    pairs = [
        (mu, mf.Measure(np.vstack([points, far]), log_weights=np.append(mu.log_weights, -depth)))
        for depth in (100.0, 200.0, 300.0)
    ]
    fit = probes.modulus(identity, pairs)
    cost = np.linalg.norm(points - far, axis=1).mean()
    np.testing.assert_allclose(fit.log_x, np.log(cost) - np.array([100, 200, 300]), atol=1e-6)
    assert fit.interval[0] == pytest.approx(1, abs=1e-3)


def test_rounding_is_not_taken_for_a_jump():
    def rounded(mu):
        return mu.map(lambda x: x.astype("float32").astype("float64"))

    edge = 1 + 2.0**-24  # halfway between two float32 numbers
    pairs = [(mf.Measure([edge - h]), mf.Measure([edge + h])) for h in (1e-1, 1e-2, 1e-12)]
    fit = probes.modulus(rounded, pairs)
    assert fit.exponent == pytest.approx(1, abs=1e-3)
    assert fit.warnings == (
        "Pairs [2] are left out: their two outputs are equal, within rounding.",
    )


def test_positions_are_compared_one_by_one():
    def labelled(points):
        return mf.Measure(points, positions=[0, 1])

    pairs = [(labelled([0.0, h]), labelled([h, 0.0])) for h in (1.0, 0.1)]
    np.testing.assert_allclose(probes.modulus(identity, pairs).x, [1.0, 0.1])


def test_equal_pairs_give_no_exponent():
    mu = mf.Measure([0.0, 1.0])
    fit = probes.modulus(identity, [(mu, mu), (mu, mf.Measure([1.0, 0.0]))])
    assert np.isnan(fit.exponent)
    assert "Pairs [0, 1] are left out" in fit.warnings[0]


def test_bad_pairs_are_refused():
    mu, plane = mf.Measure([0.0]), mf.Measure([[0.0, 1.0]])
    with pytest.raises(TypeError, match="list of pairs"):
        probes.modulus(identity, (mu, mu))
    with pytest.raises(ValueError, match="two or more"):
        probes.modulus(identity, [(mu, mu)])
    with pytest.raises(ValueError, match="one dimension"):
        probes.modulus(identity, [(mu, plane)] * 2)
    with pytest.raises(ValueError, match="position by position"):
        probes.modulus(identity, [(mu, mf.Measure([0.0], positions=[1]))] * 2)
