"""Computation graphs of modular arithmetic, as text, as factored tokens and as states."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from measureformer.tasks._random import Key, check_whole, generator

SIGNS = "+-*"
# The syntax factor. In each other factor, the last id means "does not apply".
VARIABLE, NUMBER, OPERATION, EQUALS, SEPARATOR = range(5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphArithmetic:
    """The task of Altabaa et al. (arXiv:2510.14095): evaluate every node of a graph modulo p.

    A graph is a list of equations in which the defined variable comes last, such as
    `17 = x42 ; 5 = x7 ; x42 + x7 = x3 ;`. Operations apply from left to right, with no precedence.
    The defaults are the paper's.

    Attributes:
        modulus: The number p, at most 2³¹ - 2.
        operations: The signs to draw from: any of `+`, `-` and `*`, as one string.
        operands: A node combines from 1 to this many distinct earlier nodes.
        leaves: The number of nodes that are given as numbers.
        names: Each graph names its nodes afresh from this many variables.

    Examples:
        >>> from measureformer import tasks
        >>> task = tasks.GraphArithmetic(modulus=7, operands=2, leaves=2, names=4)
        >>> graphs = task.sample(0, 1, nodes=4)
        >>> graphs.text(0)
        '3 = x1 ; 4 = x0 ; x0 = x3 ; x1 = x2 ;'
        >>> graphs.states[0].tolist()  # 7 means empty
        [[7, 7, 7, 7], [3, 4, 7, 7], [3, 4, 4, 3]]
    """

    modulus: int = 23
    operations: str = "+"
    operands: int = 3
    leaves: int = 6
    names: int = 128

    def __post_init__(self) -> None:
        for name, least in (("modulus", 2), ("operands", 1), ("leaves", 1), ("names", 1)):
            check_whole(name, getattr(self, name), least)
        if self.modulus > 2**31 - 2:
            raise ValueError(f"Token ids have 32 bits, so modulus {self.modulus} is too large.")
        if not self.operations or not set(self.operations) <= set(SIGNS):
            raise ValueError(f"operations must be made of {SIGNS!r}; got {self.operations!r}.")

    @property
    def vocabulary(self) -> tuple[int, int, int, int]:
        """The number of ids in each factor of a token: syntax, variable, operation and value."""
        return 5, self.names + 1, len(SIGNS) + 1, self.modulus + 2

    def sample(
        self, key: Key, count: int, *, nodes: int, max_depth: int | None = None, zeros: float = 0.0
    ) -> Graphs:
        """Draw graphs, each node's number of operands and its parents uniformly.

        Args:
            key: A JAX key, a seed or a NumPy generator.
            count: The number of graphs.
            nodes: The nodes of each, leaves included.
            max_depth: The greatest depth allowed. A leaf has depth 0.
            zeros: The probability that a leaf is set to 0. Early in training, this lets a model
                learn one operand at a time.
        """
        check_whole("count", count, 1)
        check_whole("nodes", nodes, self.leaves)
        if nodes > self.names:
            raise ValueError(f"{nodes} nodes need as many names, but names is {self.names}.")
        if max_depth is not None:
            check_whole("max_depth", max_depth, 1)
        if not 0 <= zeros <= 1:
            raise ValueError(f"zeros is a probability, from 0 to 1; got {zeros!r}.")
        rng, rows = generator(key), np.arange(count)[:, None]
        parents = np.full((count, nodes, self.operands), -1)
        depths = np.zeros((count, nodes), int)
        for node in range(self.leaves, nodes):
            allowed = depths[:, :node] < (max_depth or nodes)
            chosen = np.argsort(rng.random((count, node)) - allowed)[:, : self.operands]
            wanted = rng.integers(self.operands, size=(count, 1)) >= np.arange(chosen.shape[1])
            used = wanted & allowed[rows, chosen]
            parents[:, node, : chosen.shape[1]] = np.where(used, chosen, -1)
            depths[:, node] = 1 + np.max(used * depths[rows, chosen], axis=1)
        numbers = rng.integers(self.modulus, size=(count, self.leaves))
        signs = [SIGNS.index(sign) for sign in self.operations]
        return Graphs(
            task=self,
            names=np.argsort(rng.random((count, self.names)))[:, :nodes],
            numbers=np.where(rng.random(numbers.shape) < zeros, 0, numbers),
            parents=parents,
            operations=rng.choice(signs, size=(count, nodes, self.operands - 1)),
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Graphs:
    """Computation graphs of one size, with their solutions. `reasoning` takes them as problems.

    A *state* has one id for each node: its value, or p while it is empty.

    Attributes:
        task: The task that they belong to.
        names: `[count, nodes]`, the variable that each node defines.
        numbers: `[count, leaves]`, the values of the first nodes.
        parents: `[count, nodes, operands]`, indices of earlier nodes, followed by -1.
        operations: `[count, nodes, operands - 1]`, the signs between them, as indices into `+-*`.
    """

    task: GraphArithmetic
    names: np.ndarray
    numbers: np.ndarray
    parents: np.ndarray
    operations: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Graphs({len(self)} of {self.names.shape[1]} nodes, {self.task})"

    def step(self, state: ArrayLike) -> np.ndarray:
        """Apply every node's equation at once to `state`, `[count, nodes]`, right or wrong.

        A node with an empty parent comes out empty.
        """
        state, p = np.asarray(state, np.int64), self.task.modulus
        if state.shape != self.names.shape:
            raise ValueError(f"state must have shape {self.names.shape}; got {state.shape}.")
        used = self.parents >= 0
        operands = state[np.arange(len(self))[:, None, None], self.parents]
        total = operands[..., 0]
        for index in range(1, self.task.operands):
            operand, sign = operands[..., index], self.operations[..., index - 1]
            combined = np.choose(sign, [total + operand, total - operand, total * operand]) % p
            total = np.where(used[..., index], combined, total)
        following = np.where(np.any(used & (operands == p), axis=-1), p, total)
        following[:, : self.task.leaves] = self.numbers
        return following.astype(np.int32)

    @functools.cached_property
    def states(self) -> np.ndarray:
        """`[count, steps + 1, nodes]`. State t has the nodes of depth below t filled."""
        states = [np.full(self.names.shape, self.task.modulus, np.int32)]
        while np.any(states[-1] == self.task.modulus):
            if len(states) > self.names.shape[1]:
                raise ValueError("A graph has a cycle; parents must be earlier nodes.")
            states.append(self.step(states[-1]))
        return np.stack(states, axis=1)

    @property
    def values(self) -> np.ndarray:
        """`[count, nodes]`, the exact answers."""
        return self.states[:, -1]

    @property
    def depths(self) -> np.ndarray:
        """`[count, nodes]`, the length of the longest path from a leaf to each node."""
        return np.sum(self.states == self.task.modulus, axis=1) - 1

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """`[count, nodes]`, the index of the token that defines each node and holds its value."""
        terms = np.maximum(np.sum(self.parents >= 0, axis=-1), 1)
        return (np.cumsum(2 * terms + 2, axis=1) - 2).astype(np.int32)

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """`[count, length, 4]`: each token's syntax, variable, operation and value ids.

        Variables are empty. Rows of -1 pad to the longest text that this size allows.
        """
        task, (count, nodes) = self.task, self.names.shape
        length = 4 * task.leaves + (2 * task.operands + 2) * (nodes - task.leaves)
        tokens = np.full((count, length, 4), -1, np.int32)
        graph = np.broadcast_to(np.arange(count)[:, None], (count, nodes))

        def write(where: np.ndarray, index: np.ndarray, syntax: int, ids: ArrayLike = 0) -> None:
            token = np.tile(np.array(task.vocabulary) - 1, (count, nodes, 1))
            token[..., 0] = syntax
            if syntax == VARIABLE:
                token[..., 1], token[..., 3] = ids, task.modulus
            elif syntax in (NUMBER, OPERATION):
                token[..., 3 if syntax == NUMBER else 2] = ids
            tokens[graph[where], index[where]] = token[where]

        used, every = self.parents >= 0, np.ones((count, nodes), bool)
        start = self.slots - 2 * np.maximum(used.sum(axis=-1), 1)
        write(
            ~used[..., 0], start, NUMBER, np.pad(self.numbers, ((0, 0), (0, nodes - task.leaves)))
        )
        for term in range(task.operands):
            here, index = used[..., term], start + 2 * term
            write(here, index, VARIABLE, self.names[graph, self.parents[..., term]])
            if term:
                write(here, index - 1, OPERATION, self.operations[..., term - 1])
        write(every, self.slots - 1, EQUALS)
        write(every, self.slots, VARIABLE, self.names)
        write(every, self.slots + 1, SEPARATOR)
        return tokens

    def text(self, index: int) -> str:
        """Write one graph's equations, a word to a token."""
        return " ".join(f"{terms} = {name} ;" for terms, name in self._equations(index))

    def chain_of_thought(self, index: int) -> str:
        """Write one graph's solution, as `x3 = x42 + x7 = 22 ;` for each node in turn."""
        equations, values = self._equations(index), self.values[index].tolist()
        return " ".join(
            f"{name} = {value} ;" if terms.isdigit() else f"{name} = {terms} = {value} ;"
            for (terms, name), value in zip(equations, values, strict=True)
        )

    def _equations(self, index: int) -> list[tuple[str, str]]:
        names = [f"x{name}" for name in self.names[index].tolist()]
        terms = [str(number) for number in self.numbers[index].tolist()]
        first = self.task.leaves
        rest = self.parents[index, first:].tolist(), self.operations[index, first:].tolist()
        for parents, signs in zip(*rest, strict=True):
            words = [names[parents[0]]]
            for sign, parent in zip(signs, parents[1:], strict=True):
                if parent >= 0:
                    words += [SIGNS[sign], names[parent]]
            terms.append(" ".join(words))
        return list(zip(terms, names, strict=True))
