"""What `w1` accepts and returns, whichever solver runs."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import measureformer as mf
from tests.transport.references import PAIR, arrays, assert_holds, emd, pair, random_pair


def test_the_cost_is_not_squared_and_not_split_by_axis():
    bracket = mf.w1(*pair())
    assert bracket.value.shape == () and bracket.value == 3
    assert_holds(bracket, 3, 1e-6)


def test_integers_are_cast_before_they_are_subtracted():
    assert mf.w1(*(mf.Measure(points.astype(np.int32)) for points in PAIR)).value == 3
    assert mf.w1(mf.Measure(np.uint8([1])), mf.Measure(np.uint8([4]))).value == 3


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70])
@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
def test_squares_may_leave_the_range_of_float32(scale, method):
    mu, nu = mf.Measure([[0.0, 0.0]]).pad(64), mf.Measure([[3 * scale, 4 * scale]]).pad(64)
    assert_holds(mf.w1(mu, nu, method=method), 5 * scale, 1e-4)


@pytest.mark.parametrize(
    "distance", [mf.w1, mf.sinkhorn, lambda *both: mf.sliced_w1(jax.random.key(0), *both)]
)
def test_wrong_measures_are_refused(distance):
    mu, nu = pair()
    with pytest.raises(ValueError, match="dimension 1 and nu of dimension 2"):
        distance(mf.Measure([0.0, 1.0]), nu)
    with pytest.raises(TypeError, match="Wrap the points"):
        distance(PAIR[0], nu)
    with pytest.raises(ValueError, match="vmap"):
        distance(mu, mf.stack([nu, nu]))


@pytest.mark.parametrize(
    "options", [{"method": "emd"}, {"rtol": -1}, {"rtol": np.nan}, {"position_cost": -1}]
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mf.w1(*pair(), **options)


def test_the_exact_solver_refuses_past_its_limit():
    large = mf.Measure(np.zeros((2**14 + 1, 2)))
    with pytest.raises(ValueError, match=r"at most .* pairs"):
        mf.w1(large, large, method="exact")


def test_float64_measures_keep_their_precision_where_jax_has_32_bits():
    with jax.enable_x64(True):
        mu, nu = mf.Measure([1.0]), mf.Measure([1.0 + 1e-10])
    for value in mf.w1(mu, nu).value, mf.sliced_w1(jax.random.key(0), mu, nu):
        assert float(value) == pytest.approx(1e-10, rel=1e-5, abs=0)


def test_positions_need_a_cost():
    mu, nu = (mf.Measure([0.0, 1.0], positions=positions) for positions in ([0, 1], [1, 0]))
    with pytest.raises(ValueError, match="position_cost"):
        mf.w1(mu, nu)
    with pytest.raises(ValueError, match="on both measures"):
        mf.w1(mu, mf.Measure([0.0]), position_cost=1)
    values = [float(mf.w1(mu, nu, position_cost=cost).value) for cost in (0, 0.25, 100)]
    assert values == [0, 0.25, 1]
    assert jax.grad(lambda cost: mf.w1(mu, nu, position_cost=cost).value)(0.25) == 1


@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
def test_position_costs_add_to_distances(method):
    p, q = 2**29 + np.random.default_rng(0).integers(5, size=(2, 20, 2))
    mu, nu = random_pair("normal", 20, 20, 12)
    value = emd(*arrays(mu), *arrays(nu), extra=0.7 * cdist(p, q))
    mu, nu = mu.replace(positions=jnp.asarray(p)), nu.replace(positions=jnp.asarray(q))
    assert_holds(mf.w1(mu, nu, method=method, position_cost=0.7, rtol=1e-2), value, 1e-2)


def test_a_bracket_serialises_and_plots():
    bracket = mf.w1(*pair())
    fields = json.loads(json.dumps(bracket.to_dict()))
    assert list(fields) == ["lower", "upper", "value", "converged"]
    assert fields["value"] == 3 and fields["converged"] is True
    assert bracket.plot(Figure().subplots()).lines[0].get_ydata() == [3]


def test_solvers_load_late_and_small_eager_calls_compile_nothing():
    script = """
import sys, jax, numpy as np, measureformer as mf
mf.w1, mf.sinkhorn
assert not {"ot", "ott", "scipy.spatial"} & set(sys.modules)
points = np.random.default_rng(0).normal(size=(60, 2))
pairs = [(mf.Measure(points[:n]), mf.Measure(points[n:])) for n in (5, 9, 33)]
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
assert all([mf.w1(*pair).converged for pair in pairs])
assert not events and "ott" not in sys.modules, events
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_measures_may_be_constants_of_a_jitted_function():
    mu, nu = pair()
    assert jax.jit(lambda: mf.w1(mu, nu))().value == 3
    assert jax.eval_shape(lambda: mf.w1(mu, nu, method="sinkhorn")).upper.shape == ()
