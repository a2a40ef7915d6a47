import math

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest

import measureformer as mf
from measureformer import bounds, stable
from measureformer.stable._examples import Examples

KEY = jax.random.key(0)
SMALL = {"anchors": 16, "maxima": 2, "minima": 2, "steps": 150}
SIGN = mf.Transformer(mf.Pool(), mf.Linear([[1.0, -1.0, 0.0]]))


def stretched(count, dim=2, unit=1.0, shift=0.0, seed=0):
    """Clouds of unequal sizes and weights, which are long along the axis that the label names."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    clouds = []
    for label, n in zip(labels, rng.integers(12, 20, count), strict=True):
        points = rng.normal(size=(n, dim)) * np.where(np.arange(dim) == label, 2, 0.3)
        points += shift * rng.normal(size=dim)
        clouds.append(mf.Measure(unit * (points + 5), 1 + rng.random(n)))
    return clouds, labels


def margins(model, clouds, labels):
    batch = mf.stack(clouds)
    assert (jax.jit(jax.vmap(model))(batch).points[:, 0].argmax(axis=1) == labels).mean() >= 0.9
    return np.array([bounds.certified_margin(model, mu.pad(20), metric="w1") for mu in clouds])


def test_the_loss_is_its_formula_and_its_gradient_passes_through_the_constant():
    mu, leads = mf.Measure([1.0, 3.0]), np.array([4.0, 2.0])
    expected = 0.75 * np.log1p(np.exp((1.5 - leads / 2) / 0.75).sum())

    def loss(model, label):
        return stable.margin_loss(model, mu, label, margin=1.5)

    assert loss(SIGN, 0) == pytest.approx(expected, rel=1e-5)
    traced = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))
    values, gradients = traced(SIGN, jnp.array([0, 3, -1]))
    assert values[0] == pytest.approx(expected, rel=1e-3) and np.isnan(values[1:]).all()
    # Scaling the logits scales their constant too, and so gains nothing.
    gradient = gradients[1].weight[0]
    assert abs(np.vdot(gradient, SIGN[1].weight)) < 1e-4 < abs(gradient).max()


def test_the_result_does_not_depend_on_the_unit_in_eight_dimensions():
    found = []
    for unit in 1e-12, 1e15:
        model = stable.train_classifier(KEY, *stretched(64, 8, unit), **SMALL).model
        found.append(np.median(margins(model, *stretched(20, 8, unit, seed=1))) / unit)
    assert found[0] == pytest.approx(found[1], rel=0.02) and found[0] > 0.25


def test_stray_points_do_not_set_the_lengths():
    clouds = [mf.Measure([-1.0, 1.0, 1e6], [99, 99, 1]), mf.Measure([0.0])]
    potentials = stable.train_classifier(KEY, clouds, [0, 1], steps=1).model[0]
    assert potentials.temperature < 0.1 and abs(potentials.anchors).max() < 2


def test_two_clouds_share_their_distance_and_the_model_saves(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 5, 2))
    distance = ot.emd2([], [], ot.dist(x, y, "euclidean"))
    clouds = [mf.Measure(x), mf.Measure(y, positions=np.arange(5)).pad(7)]
    fit = stable.train_classifier(KEY, clouds, [False, True], margin=distance, steps=300)
    mf.save(tmp_path / "model.safetensors", fit.model)
    model = mf.load(tmp_path / "model.safetensors")
    assert (
        0.9 * distance
        < margins(model, [mf.Measure(x), mf.Measure(y)], np.arange(2)).sum()
        <= distance
    )


@pytest.mark.parametrize(("shift", "needed"), [(2, 1), (0, 0)])
def test_a_body_is_kept_only_if_it_pays_for_its_constant(shift, needed):
    options = SMALL | {"steps": 300, "body": stable.Centre(0.5)}
    fit = stable.train_classifier(KEY, *stretched(64, shift=shift), **options)
    strength = abs(float(fit.model[0].strength))
    assert strength == pytest.approx(needed, abs=0.2)
    clouds, labels = stretched(20, shift=shift, seed=1)
    logits = np.sort(fit.model(clouds[0]).points[0])
    expected = (logits[1] - logits[0]) / (2 * (1 + strength))
    assert margins(fit.model, clouds, labels)[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("share", [True, False])
def test_a_batch_holds_each_cloud_whole_or_a_fair_sample_of_a_long_one(share):
    rng = np.random.default_rng(0)
    long = mf.Measure(rng.integers(9, size=3000), rng.random(3000))
    clouds = [mf.Measure([1.0, 1.0, 4.0], [1, 2, 1]), mf.Measure([2.0, 7.0], [1, 0]), long]
    examples, means = Examples(clouds, [0, 1, 2], None, share=share), []
    for _ in range(1 if share else 400):
        points, log_weights, labels = examples.draw(rng)
        assert points.shape == ((9, 1) if share else (3, 9, 1))
        means.append(np.sum(np.exp(log_weights) * points[..., 0], axis=1)[labels.argsort()])
    assert np.mean(means, axis=0)[:2] == pytest.approx([1.75, 2])
    expected = np.asarray(long.weights) @ np.asarray(long.points)[:, 0]
    assert np.mean(means, axis=0)[2] == pytest.approx(expected, abs=1e-4 if share else 0.15)


TWO = [mf.Measure([0.0]), mf.Measure([1.0])]
SOFTMAX = mf.Attention.from_matrices([[1.0]], [[1.0]])


@pytest.mark.parametrize(
    ("clouds", "labels", "options", "message"),
    [
        (TWO, ["a", "b"], {}, "np.unique"),
        (TWO, [1, 2], {}, "from 0 up"),
        (TWO, [0, 0], {}, "two or more classes"),
        ([], [], {}, "two or more classes"),
        (TWO, [0, 1, 1], {}, "each of 2 clouds"),
        (mf.stack(TWO), [0, 1], {}, "list of Measures"),
        ([np.zeros((2, 1)), TWO[0]], [0, 1], {}, r"clouds\[0\] must be a Measure"),
        ([TWO[0], mf.Measure([[0.0, 1.0]])], [0, 1], {}, "one dimension"),
        ([TWO[1], TWO[1]], [0, 1], {}, "one point"),
        (TWO, [0, 1], {"margin": 0.0}, "margin must be"),
        (TWO, [0, 1], {"body": [SOFTMAX]}, "must be a Layer"),
        (TWO, [0, 1], {"body": SOFTMAX}, "no global W1 constant"),
        (iter(TWO), [0, 1], {"body": SOFTMAX, "batch_size": 1}, "no global W1 constant"),
        (TWO, [0, 1], {"body": SOFTMAX.replace(causal=True)}, "remove its mask"),
    ],
)
def test_bad_training_input_is_named(clouds, labels, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stable.train_classifier(KEY, clouds, labels, **options)


def test_the_loss_refuses_what_it_cannot_certify():
    for label, message in (3, "counted from 0"), (0.0, "one integer"), (np.zeros(2, int), "vmap"):
        with pytest.raises((TypeError, ValueError), match=message):
            stable.margin_loss(SIGN, TWO[0], label, margin=1.0)
    model = mf.Transformer(SOFTMAX, SIGN)
    with pytest.raises(ValueError, match="no global W1 constant"):
        stable.margin_loss(model, TWO[0], 0, margin=1.0)
    assert math.isnan(jax.jit(lambda m: stable.margin_loss(m, TWO[0], 0, margin=1.0))(model))
