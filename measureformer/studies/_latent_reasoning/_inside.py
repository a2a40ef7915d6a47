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
    trial = _Trial(key, model, recipe, count)
    slots = [trial.graphs.slots] * recipe.task.operands
    return [trial.carriers(0, trial.graphs.names, slots), trial.carriers(1, trial.state, slots)]


def at_operands(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, count: int
) -> dict[str, Any]:
    """As `heads`, for first-block heads that fetch each operand's value to its own token."""
    trial = _Trial(key, model, recipe, count)
    slots = trial.graphs.slots
    # An equation ends in "a + b = c", so its operands stand at every other token before the slot.
    places = [np.where(has, slots - 2 * (back + 1), slots) for back, has in enumerate(trial.has)]
    return trial.carriers(0, trial.state, places)


class _Trial:
    """Graphs in random states, on which a model takes one step."""

    def __init__(
        self, key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, count: int
    ) -> None:
        rng, task = generator(key), recipe.task
        self.model, self.graphs = model, task.sample(rng, count, nodes=recipe.nodes)
        self.state = rng.integers(task.modulus, size=self.graphs.names.shape)
        operands = np.sum(self.graphs.parents >= 0, axis=-1)
        self.has = [operands > back for back in range(task.operands)]
        self._rows, nodes = np.indices(self.state.shape)
        self._parents = [
            self.graphs.parents[self._rows, nodes, operands - 1 - back]
            for back in range(task.operands)
        ]
        self._tokens = self.graphs.tokens.copy()
        self._tokens[self._rows, self.graphs.slots, -1] = self.state
        self._intact = self._right(model)

    def _right(self, model: reasoning.Reasoner) -> np.ndarray:
        after = reasoning.solve(model, self.graphs, steps=1, start=self.state).state
        return after == self.graphs.step(self.state)

    def carriers(self, block: int, labels: np.ndarray, places: list[np.ndarray]) -> dict[str, Any]:
        """Find and ablate the heads that write each operand's label at that operand's places."""
        out = np.asarray(_layers(self.model, block, 0)[1].out.weight)
        rows = []
        for has, parent, place in zip(self.has, self._parents, places, strict=True):
            outputs = _head_outputs(self.model, block, self._tokens, place)
            written = np.einsum("nhe,hed->hnd", outputs[has], out, optimize=True)
            label = labels[self._rows, parent][has]
            shares = np.array([explained_share(head, label) for head in written])
            hits = self._right(ablate(self.model, block, shares >= ROLE, outputs.mean(axis=(0, 1))))
            rows.append((shares, self._intact[has].mean(), hits[has].mean(), hits[~has].mean()))
        names = "explained", "intact", "ablated", "others"
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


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
    active = _read(model, block, neurons, graphs.tokens, graphs.slots, graphs.states[:, 1])[:, -1]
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
    model: reasoning.Reasoner, block: int, tokens: np.ndarray, places: np.ndarray
) -> np.ndarray:
    norm, attention = _layers(model, block, 0)
    count, size, _ = attention.out.weight.shape
    apart = attention.replace(out=Linear(jnp.eye(count * size).reshape(count, size, -1)))
    state = np.take_along_axis(tokens[..., -1], places, axis=1)
    outputs = _read(model, block, Transformer(norm, apart), tokens, places, state)
    return outputs.reshape(*places.shape, count, size)


def _read(
    model: reasoning.Reasoner, block: int, reader: Layer, *problems: np.ndarray
) -> np.ndarray:
    """Return what `reader` gives in the place of a block, for tokens, slots and their states."""
    cut = model.replace(body=Transformer(*model.body[:block], reader, Transformer()))
    return np.asarray(_hidden(cut, *problems))


@jax.jit
def _hidden(model: reasoning.Reasoner, *problems: jax.Array) -> jax.Array:
    def one(problem: Any) -> jax.Array:
        tokens, slots, state = problem
        return model._hidden(tokens, slots, model.embed(state))

    return jax.lax.map(one, problems, batch_size=64)
