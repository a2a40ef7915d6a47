"""A layer of the user's own joins the bounds by declaring its constants."""

import math

import jax
import jax.numpy as jnp
import pytest

import measureformer as mf
from measureformer import bounds, probes

KEY = jax.random.key(0)
MU = mf.Measure([-1.0, 0.0, 0.5])
SOFTMAX = mf.Attention.from_matrices([[0.5]], [[1.0]])


class Affine(mf.Layer):
    """x ↦ 2x + 3 mean + 1, with whatever constants it is told to declare."""

    declared: tuple

    def at(self, mu, x, positions=None):
        return 2 * x + 3 * mu.expect(lambda y: y)[None] + 1

    def global_constants(self):
        return bounds.Constants(*self.declared)


HONEST = Affine((2.0, 3.0, 5.0, 1.0))


def constant(model, radius=math.inf, **options):
    return math.exp(bounds.log_lipschitz(model, radius=radius, **options))


def test_declared_constants_compose_by_the_triangle_inequality():
    layer = Affine((2.0, 3.0, 4.0))
    sides = "queries", "context", "both"
    expected = {
        layer: [2, 3, 4],
        Affine((2.0, 3.0)): [2, 3, 5],
        mf.Residual(layer): [3, 3, 5],
        mf.Sum(layer, layer): [4, 6, 8],
        mf.Transformer(layer, layer): [4, 2 * 3 + 3 * 4, 16],
        mf.Cross(layer, layer): [4, 2 * 3 + 3, 2 * 4 + 3],
    }
    for model, constants in expected.items():
        assert [constant(model, side=side) for side in sides] == pytest.approx(constants)


def test_softmax_after_a_declared_layer_gets_the_ball_that_its_offset_implies():
    assert constant(mf.Transformer(HONEST, SOFTMAX), 0.2) == pytest.approx(5 * constant(SOFTMAX, 2))
    assert constant(mf.Transformer(Affine((2.0, 3.0)), SOFTMAX), 0.2) == math.inf
    model = mf.Transformer(HONEST, SOFTMAX, mf.Pool(), mf.Linear([[1.0, -1.0]]))
    mu = mf.Measure([0.0])
    assert bounds.output_distance(model, mu, margin=0.2) == pytest.approx(
        0.2 * constant(model, 0.2)
    )
    assert bounds.log_local_lipschitz(model, mu, margin=0.2) == pytest.approx(
        math.log(constant(model, 0.2))
    )
    # The logits are ±(5x + 1), so the label changes at -0.2.
    assert 0.01 < bounds.certified_margin(model, mu) < 0.2
    assert bounds.certified_margin(model, mu, metric="w1") == 0


def test_a_lipschitz_layer_keeps_the_holder_exponent_and_widens_the_tails():
    assert bounds.holder_exponent(HONEST, beta=9.0) == 1
    widened = bounds.holder_exponent(mf.Transformer(HONEST, SOFTMAX), beta=1.0)
    assert widened == pytest.approx(bounds.holder_exponent(SOFTMAX, beta=4.0))
    assert bounds.sampling_exponent(HONEST, dim=5, side="context") == -0.2
    with pytest.raises(bounds.NotCovered, match="Affine, of which only global constants"):
        bounds.growth(HONEST, beta=1.0)


def test_a_concrete_model_is_bounded_on_the_host_even_inside_a_trace():
    class Halved(Affine):
        def global_constants(self):
            return bounds.Constants(jnp.sqrt(self.declared[0]), 0.0)

    model = Halved((4.0,))
    with jax.enable_x64(False):
        assert jax.jit(lambda x: x * constant(model))(1.0) == 2


def test_a_layer_that_reads_positions_is_certified_only_for_moves_that_keep_them():
    """Reweighting two atoms at one point costs no W1, and would change the label."""

    class Placed(mf.Layer):
        table: jax.Array
        order: jax.Array

        def at(self, mu, x, positions=None):
            return x[:, self.order] + (0 if positions is None else self.table[positions])

        def global_constants(self):
            return bounds.Constants(1.0, 0.0)

    placed = Placed(jnp.array([[0.0], [10.0]]), jnp.array([0]))
    model = mf.Transformer(placed, mf.Pool(), mf.Linear([[1.0, -1.0]], [-4.0, 4.0]))
    mu = mf.Measure([0.0, 0.0], positions=[0, 1])
    assert bounds.certified_margin(model, mu, metric="w1") == 0
    assert bounds.certified_margin(model, mu) == pytest.approx(1)
    assert bounds.certified_margin(model, mf.Measure([0.0]), metric="w1") == pytest.approx(4)
    assert bounds.output_distance(HONEST, mu, margin=1.0, metric="w1") == pytest.approx(5)


def test_a_subclass_and_a_bad_declaration_are_refused():
    class Steeper(Affine):
        def at(self, mu, x, positions=None):
            return 9 * x

    class Bare(Affine):
        def global_constants(self):
            return 1.0, 1.0

    with pytest.raises(bounds.NotCovered, match="own class defines global_constants"):
        bounds.output_distance(Steeper((2.0, 3.0)), MU, margin=1.0, metric="w1")
    with pytest.raises(TypeError, match=r"must return bounds\.Constants"):
        constant(Bare(()))
    with pytest.raises(ValueError, match="Affine's constant `context`"):
        constant(Affine((2.0, -3.0)))
    traced = jax.jit(lambda layer: bounds.log_lipschitz(layer, radius=1.0))
    assert traced(Affine((2.0, -3.0))) == math.inf


def test_the_probe_passes_a_true_declaration_and_refutes_each_false_part():
    found = probes.global_constants(KEY, HONEST, MU)
    assert found.holds and found.witnessed == pytest.approx(found.proven, rel=1e-4)
    assert found.plot().get_legend() and found.to_dict()["holds"]
    (mu, x), (nu, _) = found.pairs["context"]
    moved = mf.w1(HONEST(mu, x), HONEST(nu, x)).value / mf.w1(mu, nu).value
    assert moved == pytest.approx(3, rel=1e-4)
    for part in range(4):
        declared = tuple(
            value * (1 - 0.01 * (k == part)) for k, value in enumerate(HONEST.declared)
        )
        assert not probes.global_constants(KEY, Affine(declared), MU).holds


def test_the_probe_finds_a_jump_and_says_why_nothing_is_proven():
    class Rounding(mf.Layer):
        def at(self, mu, x, positions=None):
            return jnp.round(x)

    found = probes.global_constants(KEY, Rounding(), MU)
    assert found.witnessed["queries"] > 1 and found.proven["queries"] == math.inf
    assert "No result covers Rounding" in found.reason
    with pytest.raises(TypeError, match="must be a Layer"):
        probes.global_constants(KEY, lambda mu: mu, MU)
