"""Measurements of robust training, by dynamic programming and by gradient."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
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
    (fitted,) = _train([tasks.new_key(rng)], [separate], "plain", steps)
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
    rng: np.random.Generator, *, pairs: int, noise: float, steps: int, runs: int
) -> list[dict[str, dict[str, float]]]:
    """Train each run by all `METHODS` from one start, and return its test risks under shift."""
    samples = [tasks.draw(rng, pairs, noise=noise) for _ in range(runs)]
    keys = [tasks.new_key(rng) for _ in range(runs)]
    trained = zip(*(_train(keys, samples, method, steps) for method in METHODS), strict=True)
    return [_test_risks(rng, dict(zip(METHODS, models, strict=True))) for models in trained]


def _test_risks(
    rng: np.random.Generator, models: dict[str, control.Actions]
) -> dict[str, dict[str, float]]:
    test = tasks.draw(rng, _TEST_PAIRS)
    offset = tasks.shifted(test, SHIFT)
    moved = np.asarray(offset.inputs.points)
    tests = {
        "clean": test,
        "noise": tasks.shifted(test, SHIFT * rng.normal(size=moved.shape)),
        "offset": offset,
        "offset, targets follow": control.Ensemble(moved, tasks.teacher(moved)),
    }
    return {
        method: {
            name: float(_loss(layers, batch))
            for name, batch in (tests | {"ascent": _attack(layers, test)}).items()
        }
        for method, layers in models.items()
    }


@jax.jit
def _loss(layers: control.Actions, batch: control.Ensemble) -> jax.Array:
    return batch.risk(layers.model())


def _summed(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda stack, batches: jax.vmap(loss)(stack, batches).sum()


_plain_losses = _summed(_loss)
_robust_losses = _summed(control.robust_loss(_loss, epsilon=TRAINING_EPSILON, box=1.0))
_attack = jax.jit(functools.partial(control.perturb, _loss, epsilon=SHIFT, box=1.0))


@jax.jit
def _add_noise(key: jax.Array, data: control.Ensemble) -> control.Ensemble:
    points = data.inputs.points + SHIFT * jax.random.normal(key, data.inputs.points.shape)
    return data.replace(inputs=data.inputs.replace(points=points.clip(-1, 1)))


@functools.cache
def _optimizer() -> Any:
    import optax

    return optax.adam(1e-2)


def _train(
    keys: list[jax.Array], samples: list[control.Ensemble], method: str, steps: int
) -> list[control.Actions]:
    """Train one model on each sample, all at once: Adam treats every weight apart."""
    starts, noises = zip(*map(jax.random.split, keys), strict=True)
    models = [control.Actions.sample(start, DEPTH, dim=DIM, scale=0.5) for start in starts]
    data = _stack(samples)
    trained = training.fit(
        noises[0],
        _stack(models),
        _robust_losses if method == "robust" else _plain_losses,
        lambda key, step: _add_noise(key, data) if method == "input noise" else data,
        optimizer=_optimizer(),
        steps=steps,
        label=f"{method} training",
    ).model
    return [jax.tree.map(operator.itemgetter(run), trained) for run in range(len(keys))]


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *trees)
