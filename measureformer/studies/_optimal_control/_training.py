"""Measurements of robust training, by dynamic programming and by gradient."""

import functools
from typing import Any

import jax
import numpy as np

from measureformer import control, training
from measureformer.studies._optimal_control import _search as search
from measureformer.studies._optimal_control import _tasks as tasks
from measureformer.studies._optimal_control._tasks import DEPTH, DIM, TINY_CELLS

SHIFT = 0.3
PLAN_EPSILONS = (0.0, 0.05, SHIFT)
PLAN_OFFSET = 0.4
TRAINING_EPSILON = 0.1
METHODS = ("plain", "robust", "input noise")
_TEST_PAIRS = 2000


def action_counts(rng: np.random.Generator, *, counts: list[int], steps: int) -> dict[str, Any]:
    """Solve the published task with nested sets of random layers, and of jittered fitted ones."""
    data, separate, test = tasks.draw(rng, 35), tasks.draw(rng, 35), tasks.draw(rng, _TEST_PAIRS)
    fitted = _train(tasks.new_key(rng), separate, "plain", steps)
    lists = {
        "random": control.Actions.sample(tasks.new_key(rng), max(counts), dim=DIM),
        "fitted": fitted.jitter(tasks.new_key(rng), max(counts)),
    }
    return {name: search.errors_by_count(data, test, each, counts) for name, each in lists.items()}


def robust_plans(rng: np.random.Generator, *, resamples: int) -> dict[str, Any]:
    """Return the tiny task's mean risks, by kind of test, for plans at each of `PLAN_EPSILONS`."""
    task = tasks.TinyTask()
    offset = tasks.shifted(task.law, PLAN_OFFSET)

    def risks(plan: control.Plan) -> dict[str, float]:
        worst = functools.partial(control.worst_case, plan.model, epsilon=SHIFT, cells=TINY_CELLS)
        return {
            "clean": float(task.law.risk(plan.model, cells=TINY_CELLS)),
            "offset": float(offset.risk(plan.model, cells=TINY_CELLS)),
            "worst near the sample": worst(plan.data).value,
            "worst near the true law": worst(task.law).value,
        }

    runs = []
    for _ in range(resamples):
        actions = control.Actions.sample(tasks.new_key(rng), tasks.TINY_ACTIONS, dim=1)
        solve = functools.partial(control.solve, actions, task.draw(rng, 35), depth=DEPTH)
        runs.append([risks(solve(cells=TINY_CELLS, epsilon=each)) for each in PLAN_EPSILONS])
    return {
        test: np.mean([[plan[test] for plan in run] for run in runs], axis=0) for test in runs[0][0]
    }


def gradient_training(
    rng: np.random.Generator, *, pairs: int, noise: float, steps: int
) -> dict[str, dict[str, float]]:
    """Train by each of `METHODS` from one start, and return the test risks under each shift."""
    data, test = tasks.draw(rng, pairs, noise=noise), tasks.draw(rng, _TEST_PAIRS)
    offset = tasks.shifted(test, SHIFT)
    moved = np.asarray(offset.inputs.points)
    tests = {
        "clean": test,
        "noise": tasks.shifted(test, SHIFT * rng.normal(size=moved.shape)),
        "offset": offset,
        "offset, targets follow": control.Ensemble(moved, tasks.teacher(moved)),
    }
    key, results = tasks.new_key(rng), {}
    for method in METHODS:
        layers = _train(key, data, method, steps)
        batches = tests | {"ascent": _attack(layers, test)}
        results[method] = {name: float(_loss(layers, batch)) for name, batch in batches.items()}
    return results


def _loss(layers: control.Actions, batch: control.Ensemble) -> jax.Array:
    return batch.risk(layers.model())


_robust_loss = control.robust_loss(_loss, epsilon=TRAINING_EPSILON, box=1.0)
_attack = jax.jit(functools.partial(control.perturb, _loss, epsilon=SHIFT, box=1.0))


@jax.jit
def _add_noise(key: jax.Array, data: control.Ensemble) -> control.Ensemble:
    points = data.inputs.points + SHIFT * jax.random.normal(key, data.inputs.points.shape)
    return data.replace(inputs=data.inputs.replace(points=points.clip(-1, 1)))


@functools.cache
def _optimizer() -> Any:
    import optax

    return optax.adam(1e-2)


def _train(key: jax.Array, data: control.Ensemble, method: str, steps: int) -> control.Actions:
    start, noise = jax.random.split(key)
    return training.fit(
        noise,
        control.Actions.sample(start, DEPTH, dim=DIM, scale=0.5),
        _robust_loss if method == "robust" else _loss,
        lambda key, step: _add_noise(key, data) if method == "input noise" else data,
        optimizer=_optimizer(),
        steps=steps,
        label=f"{method} training",
    ).model
