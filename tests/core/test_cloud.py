"""The host form of a measure."""

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer.core import Cloud

MU = mf.Measure([1.0, np.nan, 3.0], [1, 0, 3], positions=[7, 8, 9])


def test_a_cloud_holds_the_real_atoms_and_knows_their_rows():
    cloud = Cloud.of(MU)
    assert (len(cloud), cloud.dim, cloud.points.dtype) == (2, 1, np.float64)
    assert cloud.rows.tolist() == [0, 2] and cloud.positions.tolist() == [[7], [9]]
    np.testing.assert_array_equal(cloud.log_weights, np.asarray(MU.log_weights)[[0, 2]])
    assert cloud.weights.sum() == pytest.approx(1, abs=1e-15)
    last = cloud.at(2 * cloud.points).take([1])
    assert (last.points.item(), last.rows.item(), last.masses.item()) == (6, 2, 1)


def test_given_weights_are_not_rounded_through_logarithms():
    cloud = Cloud.weighted([[0.0], [np.inf], [2.0]], [1, 0, 3])
    assert cloud.masses.tolist() == [0.25, 0.75] and cloud.rows.tolist() == [0, 2]
    np.testing.assert_allclose(cloud.log_weights, np.log([0.25, 0.75]), rtol=1e-15)


def test_no_real_atom_has_mass_zero():
    assert Cloud.of(mf.Measure([0, 1], log_weights=[0, -1e6])).masses[1] > 0


def test_a_stack_keeps_its_padding():
    cloud = Cloud.with_padding(mf.stack([MU, MU]))
    assert len(cloud) == 3 and cloud.positions.shape == (2, 3, 1)
    np.testing.assert_allclose(cloud.weights, [[0.25, 0, 0.75]] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Cloud.of(MU.points), "Wrap the points"),
        (lambda: jax.jit(Cloud.of)(MU), "outside jit"),
        (lambda: Cloud.of(MU.replace(points=MU.points * np.nan), "nu"), "a point of nu"),
        (lambda: Cloud.weighted([[0], [1]], [2, -1]), "negative"),
        (lambda: Cloud.weighted([[0], [1]], [0, 0]), "zero"),
        (lambda: Cloud.weighted([0, 1], [1, 1]), r"points \[n, d\]"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
