"""What the heads and the last MLP of a trained reasoner do."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import reasoning
from measureformer._base import generator
from measureformer.core import Layer, Linear, Residual, Transformer
from measureformer.studies._latent_reasoning._recipe import Recipe
from measureformer.tasks import Graphs

# A head has a role if one operand explains at least this share of the variance that it writes.
ROLE = 0.5


def heads(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, count: int
) -> list[dict[str, Any]]:
    """Find which heads carry each operand's name and value, and what breaks without them.

    States are random, so that no node's value can be guessed from anything but its own parents.
    Operands are counted back from the `=`. The result has one entry for the first block, tested
    on names, and one for the second, tested on values.
    """
    rng, task = generator(key), recipe.task
    graphs = task.sample(rng, count, nodes=recipe.nodes)
    state = rng.integers(task.modulus, size=graphs.names.shape)
    operands = np.sum(graphs.parents >= 0, axis=-1)
    has = [operands > back for back in range(task.operands)]
    rows, nodes = np.indices(state.shape)
    parents = [graphs.parents[rows, nodes, operands - 1 - back] for back in range(task.operands)]

    def right(model: reasoning.Reasoner) -> np.ndarray:
        return reasoning.solve(model, graphs, steps=1, start=state).state == graphs.step(state)

    intact, found = right(model), []
    for block, labels in enumerate((graphs.names, state)):
        outputs = _head_outputs(model, block, graphs, state)
        out = np.asarray(_layers(model, block, 0)[1].out.weight)
        written = np.einsum("cnhe,hed->hcnd", outputs, out, optimize=True)
        explained = np.array(
            [
                [explained_share(head[mask], labels[rows, parent][mask]) for head in written]
                for mask, parent in zip(has, parents, strict=True)
            ]
        )
        means = outputs.mean(axis=(0, 1))
        ablated = [right(ablate(model, block, shares >= ROLE, means)) for shares in explained]
        found.append(
            {
                "explained": explained,
                "intact": [intact[mask].mean() for mask in has],
                "ablated": [hits[mask].mean() for hits, mask in zip(ablated, has, strict=True)],
                "others": [hits[~mask].mean() for hits, mask in zip(ablated, has, strict=True)],
            }
        )
    return found


def fourier(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, repeats: int
) -> dict[str, Any]:
    """Take the 2-D Fourier transform of the last MLP's neurons over the operands of a + b.

    The control is what neurons would score if each were a random table of the sum, as they may be
    in a model that has memorized its answers.
    """
    rng, task, p = generator(key), recipe.task, recipe.task.modulus
    graphs = task.sample(rng, repeats * p * p, nodes=task.leaves + 1)
    numbers, parents = graphs.numbers.copy(), np.full_like(graphs.parents, -1)
    numbers[:, :2] = np.tile(np.indices((p, p)).reshape(2, -1).T, (repeats, 1))
    parents[:, -1, :2] = 0, 1
    graphs = dataclasses.replace(graphs, numbers=numbers, parents=parents)

    block = len(model.body) - 2
    attend, (norm, mlp) = Residual(*_layers(model, block, 0)), _layers(model, block, 1)
    neurons = Transformer(attend, norm, mlp.replace(down=Linear(jnp.eye(len(mlp.down.weight)))))
    active = _read(model, block, neurons, graphs, graphs.states[:, 1])[:, -1]
    # Each neuron counts by how much it writes.
    grid = active.reshape(repeats, p, p, -1).mean(axis=0) * np.linalg.norm(mlp.down.weight, axis=1)
    tables = rng.normal(size=(p, 1024))[np.indices((p, p)).sum(axis=0) % p]
    power = _power(grid).sum(axis=-1)
    return {
        "share": single_frequency_share(grid),
        "control": single_frequency_share(tables),
        "spectrum": np.fft.fftshift(power / power.sum()),
    }


def explained_share(x: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the variance of `x`, `[n, d]`, that `labels` explain (adjusted R²)."""
    kinds, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.eye(len(kinds))[index].T @ x / counts[:, None]
    within = np.sum((x - means[index]) ** 2) / max(len(x) - len(kinds), 1)
    total = np.sum(np.var(x, axis=0, ddof=1, dtype=float))
    return float(1 - within / total) if total else 0.0


def single_frequency_share(grid: np.ndarray) -> float:
    """Return the share of the power of `[p, p, neurons]` at each neuron's own best frequency k.

    That counts the waves in k·a, k·b and k·(a ± b).
    """
    p, power = len(grid), _power(grid)
    families = [sorted({0, k, p - k}) for k in range(1, p // 2 + 1)]
    by_frequency = [power[np.ix_(family, family)].sum(axis=(0, 1)) for family in families]
    return float(np.max(by_frequency, axis=0).sum() / power.sum())


def ablate(
    model: reasoning.Reasoner, block: int, chosen: np.ndarray, means: np.ndarray
) -> reasoning.Reasoner:
    """Replace the `chosen` heads of a block, a mask, by their mean outputs, `[heads, e]`."""
    attention = _layers(model, block, 0)[1]
    # Attention averages its values, so constant values give a constant output.
    weight = np.asarray(attention.value.weight) * ~chosen[None, :, None]
    changed = attention.replace(value=Linear(weight, means * chosen[:, None]))
    return jax.tree.map(
        lambda node: changed if node is attention else node,
        model,
        is_leaf=lambda node: node is attention,
    )


def _power(grid: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.fft2(grid - grid.mean(axis=(0, 1)), axes=(0, 1))) ** 2


def _layers(model: Any, block: int, half: int) -> tuple[Any, Any]:
    """The norm and the attention (half 0) or MLP (half 1) of a block."""
    return model.body[block][half].layers


def _head_outputs(
    model: reasoning.Reasoner, block: int, graphs: Graphs, state: np.ndarray
) -> np.ndarray:
    norm, attention = _layers(model, block, 0)
    count, size, _ = attention.out.weight.shape
    apart = attention.replace(out=Linear(jnp.eye(count * size).reshape(count, size, -1)))
    outputs = _read(model, block, Transformer(norm, apart), graphs, state)
    return outputs.reshape(*state.shape, count, size)


def _read(
    model: reasoning.Reasoner, block: int, reader: Layer, graphs: Graphs, state: np.ndarray
) -> np.ndarray:
    """Return what `reader` gives at the slots when it takes the place of a block."""
    cut = model.replace(body=Transformer(*model.body[:block], reader, Transformer()))
    return np.asarray(_hidden(cut, graphs.tokens, graphs.slots, state))


@jax.jit
def _hidden(model: reasoning.Reasoner, *problems: jax.Array) -> jax.Array:
    def one(problem: Any) -> jax.Array:
        tokens, slots, state = problem
        return model._hidden(tokens, slots, model.embed(state))

    return jax.lax.map(one, problems, batch_size=64)
