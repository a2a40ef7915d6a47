"""How many graphs a model solves, and how many errors it mends."""

from typing import Any

import jax
import numpy as np

from measureformer import reasoning
from measureformer._base import generator
from measureformer.studies._decoder import parameter_count
from measureformer.studies._latent_reasoning._recipe import MAX_DEPTH, Recipe


def scores(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, sizes: tuple[int, ...], count: int
) -> dict[str, Any]:
    """Score a model on its training law, and on graphs of each size with no cap on their depth."""
    rng, task = generator(key), recipe.task
    familiar = recipe.pose(task.sample(rng, count, nodes=recipe.nodes, max_depth=MAX_DEPTH))
    found: dict[str, Any] = {
        "parameters": parameter_count(model),
        "fit": _share(reasoning.solve(model, familiar)),
        "solved": [],
        "depth": [],
    }
    for size in sizes:
        graphs = task.sample(rng, count, nodes=size)
        depth = int(graphs.depths.max())
        # A right model settles in depth + 2 steps. This cap only saves time on a wrong one.
        solution = reasoning.solve(model, recipe.pose(graphs), max_steps=depth + 4)
        found["solved"].append(_share(solution))
        found["depth"].append(depth)
    return found


def repair(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, nodes: int, count: int
) -> dict[str, Any]:
    """Put one wrong value into each solved graph, and see whether one step mends that value."""
    rng, p, rows = generator(key), recipe.task.modulus, np.arange(count)
    graphs = recipe.task.sample(rng, count, nodes=nodes)
    node = rng.integers(recipe.task.leaves, nodes, size=count)  # a leaf could simply be read again
    state = graphs.values.copy()
    state[rows, node] = (state[rows, node] + rng.integers(1, p, size=count)) % p
    after = reasoning.solve(model, graphs, steps=1, start=state).state
    # With random values every node is a fresh sum, so this is the accuracy of the rule itself.
    random = rng.integers(p, size=state.shape)
    right = reasoning.solve(model, graphs, steps=1, start=random).state == graphs.step(random)
    operands = np.sum(graphs.parents >= 0, axis=-1)
    return {
        "mended": np.mean(after[rows, node] == graphs.values[rows, node]),
        "right_by_operands": [right[operands == k + 1].mean() for k in range(recipe.task.operands)],
    }


def _share(solution: reasoning.Solution) -> float:
    assert solution.solved is not None
    return float(solution.solved.mean())
