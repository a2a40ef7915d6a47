"""One classifier on one set of clouds: train it, certify it and attack it."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from measureformer import bounds, probes, stable
from measureformer._base import generator, track
from measureformer.core import Cloud, Layer, Measure, Transformer
from measureformer.studies._certified import _softmax
from measureformer.studies._certified._data import Split
from measureformer.studies._certified._neighbours import Neighbours
from measureformer.transport import wasserstein

SAMPLE_SIZES = (64, 256, 1024, 4096, 16384)
_SAMPLED_CLOUDS = 40


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work on one set of clouds.

    Attributes:
        steps: For each kind of model, its updates. "brief" is the model without attention, trained
            exactly as the one with it is. "shifted" also trains on each cloud moved by a pixel.
        attacked: For each kind, how many held-out clouds each seed's model is attacked on.
        neighbours: How many held-out clouds the nearest neighbour classifies.
        sizes: Options of `train_classifier` for the "potentials" and "shifted" models.
        count: How many of the pictures to use; all by default.
    """

    steps: dict[str, int]
    attacked: dict[str, int]
    neighbours: int
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    count: int | None = None


def run(
    key: jax.Array, split: Split, plan: Plan, kind: str, repeat: int, folder: Path | None
) -> dict[str, Any]:
    """Return a model's held-out figures. A wrong prediction has the margin 0."""
    model = _train(key, split, plan, kind, folder)
    labels = [probes.apply(model, mu).points[0].argmax() for mu in split.held_out]
    right = np.array(jax.device_get(labels)) == split.held_out_labels
    margins = np.zeros(len(right))
    found: dict[str, Any] = {"accuracy": right.mean(), "constant": None}
    if kind != "softmax":
        for k in np.flatnonzero(right):
            margins[k] = bounds.certified_margin(model, split.held_out[k], metric="w1")
        assert isinstance(model, Transformer)
        found["constant"] = math.exp(bounds.log_lipschitz(model[:-2], radius=math.inf))

    count = plan.attacked.get(kind, 0)
    attacked = np.arange(repeat * count, (repeat + 1) * count)
    flips = {
        k: probes.flip(key, model, split.held_out[k], metric="w1", restarts=0)
        for k in track([k for k in attacked.tolist() if right[k]], "attacks")
    }
    found |= {"margins": margins, "attacked": attacked}
    found["flips"] = [flips[k].margin if right[k] else 0.0 for k in attacked.tolist()]
    if kind == "potentials" and repeat == 0:
        found["sampling"] = _sampling(generator(key), model, split.held_out[:_SAMPLED_CLOUDS])
        found["examples"] = [_example(flips[k], margins[k]) for k in list(flips)[:2]]
    return found


def _train(key: jax.Array, split: Split, plan: Plan, kind: str, folder: Path | None) -> Layer:
    data, steps = (split.clouds, split.labels), plan.steps[kind]
    if kind == "softmax":
        return _softmax.train_classifier(key, *data, steps, folder)
    options: dict[str, Any] = {"batch_size": 32} if kind in ("brief", "attention") else plan.sizes
    if kind == "shifted":
        shifts = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)[:, None]
        copies = [mu.replace(points=np.asarray(mu.points) + by) for by in shifts for mu in data[0]]
        data = copies, np.tile(split.labels, len(shifts))
    if kind == "attention":
        atoms = np.concatenate([mu.points for mu in split.clouds])
        bandwidth = 0.3 * float(atoms.var(axis=0).sum()) ** 0.5
        body = stable.GaussianAttention.init(key, dim=atoms.shape[1], bandwidth=bandwidth)
        options = options | {"body": body}
    return stable.train_classifier(key, *data, steps=steps, directory=folder, **options).model


def nearest_neighbour(split: Split, count: int) -> dict[str, Any]:
    """Return the figures of `run` for the nearest neighbour, on the first held-out clouds."""
    search = Neighbours(split.clouds, split.labels)
    answers = [search.classify(mu) for mu in track(split.held_out[:count], "nearest neighbours")]
    labels, margins = np.array(answers).T
    right = labels == split.held_out_labels[:count]
    return {"accuracy": right.mean(), "constant": None, "margins": margins * right} | {
        "attacked": [],
        "flips": [],
    }


def _example(flip: probes.Attack, proven: float) -> dict[str, Any]:
    before, after = Cloud.of(flip.mu), Cloud.of(flip.nu)
    return {
        "before": before.points,
        "after": after.points,
        "weights": before.weights,
        "labels": flip.labels,
        "margin": flip.margin,
        "proven": proven,
    }


def _sampling(rng: np.random.Generator, model: Any, clouds: list[Measure]) -> dict[str, Any]:
    """Replace each cloud by N draws from it, and set the logits' change beside two bounds."""
    changes, distances, certified = np.zeros((3, len(SAMPLE_SIZES), len(clouds)))
    diameters = []
    for k, mu in enumerate(clouds):
        cloud, support = Cloud.with_padding(mu), Cloud.of(mu).points
        diameters.append(np.linalg.norm(support[:, None] - support[None], axis=2).max())
        logits = np.asarray(probes.apply(model, mu).points[0])
        margin = bounds.certified_margin(model, mu, metric="w1")
        for row, size in enumerate(SAMPLE_SIZES):
            shares = rng.multinomial(size, cloud.weights) / size
            sample = probes.apply(model, Measure(mu.points, shares))
            changes[row, k] = np.abs(np.asarray(sample.points[0]) - logits).max()
            distances[row, k] = wasserstein(cloud.points, cloud.weights, cloud.points, shares)[1]
            certified[row, k] = distances[row, k] < margin
    # Hoeffding's maximal inequality, for potentials whose range is at most the diameter.
    expected = np.mean(diameters) * np.sqrt(
        np.log(2 * len(model[0].bias)) / 2 / np.array(SAMPLE_SIZES)
    )
    return {
        "change": changes.mean(axis=1),
        "w1": distances.mean(axis=1),
        "expected_bound": expected,
        "certified": certified.mean(axis=1),
        "largest_share": np.max(changes / distances),
    }
