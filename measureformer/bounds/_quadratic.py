"""The Lipschitz constant within a margin, by one backward pass of a quadratic form.

The form O = s² JᵀWJ + H weighs a move at any stage by all that it can do later: at the output,
and to the curvature of every stage on the way. Only H is kept whole, so nothing is subtracted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from measureformer.bounds._arrays import Array, in_blocks, library, root, slack
from measureformer.bounds._graph import Graph, Node, at_rest, pulled
from measureformer.bounds._matrices import confirmed_top, gram_blocks, identities, thickened
from measureformer.bounds._numbers import largest, top_eigenvalue
from measureformer.bounds._rules._rule import CAP

# The blocks of H between the nodes that are still to be passed, laid out as a rule's `Form`.
_Blocks = dict[tuple[Node, Node], Array]


class Reach(NamedTuple):
    """How far a margin of 1 takes the tokens in the norm of H, alone and all together."""

    alone: Array
    together: Array


class QuadraticForms:
    """What does not depend on the margin.

    Attributes:
        slopes: Each token's constant at the centre.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, (m, dim) = graph, graph.output.shape
        xp, points = library(graph.weights), graph.input.tokens.points
        # Rows whose squares sum to W. A weight of 0 would have no derivative.
        rows = identities(points, 1, m * dim).reshape(m, dim, -1).mT
        rows = rows * root(graph.output_weights)[:, None, None]
        self._at_output = {}
        for node, gradients in graph.pull(rows):
            if node.inputs and not node.rule.is_linear:
                self._at_output[node] = gram_blocks(gradients)
        columns = gradients.reshape(len(points), m, dim, -1).mT
        self.slopes = graph.slopes(columns / root(graph.output_weights)[None, :, None, None])
        self._scale = root((points**2).mean())
        noise = np.random.default_rng(0).normal(size=(len(points), 8, points.shape[1]))
        self._typical = dict(graph.push(self._scale * xp.asarray(noise, points.dtype)))

    def lipschitz(self, margin: Array, boldness: Sequence[float]) -> Array:
        """Return the least constant over several scales s, each `boldness` / (margin · slope)."""
        xp, graph = library(self.slopes), self._graph
        unit = 1 / (xp.maximum(margin, slack(self.slopes) * self._scale) * largest(self.slopes))

        def with_scale(scales: Array) -> Array:
            reach = self._reach(scales[0])
            h = margin * reach.together * graph.rounding
            energy = xp.minimum(h, CAP) ** 2 / (1 - xp.minimum(h, CAP))
            extra = root(energy) * xp.exp(energy / 2) * graph.per_weight(reach.alone) / scales[0]
            return xp.where(h <= CAP, largest(self.slopes + extra), xp.inf)[None]

        found = -largest(-in_blocks(with_scale, unit * xp.asarray(boldness, unit.dtype), size=1))
        return xp.where(graph.is_smooth, found * graph.rounding, xp.inf)

    def _reach(self, scale: Array) -> Reach:
        xp, source = library(scale), self._graph.input
        form = self._input_form(scale)
        if form is None:
            return Reach(0 * self.slopes, 0 * scale)
        alone = root(top_eigenvalue(_own_blocks(form)))
        alone = alone + slack(alone) * largest(alone)
        moves = source.tokens.log_weights != -xp.inf
        scaling = xp.where(moves, alone**-0.5, 0)
        form = (form * (scaling[:, None] * scaling[None])[:, :, None, None]).transpose(0, 3, 1, 2)
        top = confirmed_top(form.reshape(source.tokens.points.size, -1))
        return Reach(alone, root((alone * moves).sum() * top))

    def _input_form(self, scale: Array) -> Array | None:
        """Return H at the input, or None if the model is linear."""
        blocks: _Blocks = {}
        for node in reversed(self._graph.stages):
            later = _own_blocks(blocks[node, node]).copy() if (node, node) in blocks else 0.0
            _substitute(blocks, node)
            if node.rule.is_linear:
                continue
            typical = (self._typical[n] if n.moves else at_rest(n, 8) for n in node.inputs)
            form = node.rule.curvature(scale**2 * self._at_output[node] + later, *typical)
            while form:
                (a, b), block = form.popitem()
                if node.inputs[a].moves and node.inputs[b].moves:
                    if a == b:  # Later products may cancel, and must not leave less than 0.
                        block = thickened(block) if block.ndim == 3 else block * _own_raised(block)
                    _add(blocks, node.inputs[a], node.inputs[b], block, mirrored=a != b)
        return blocks.get((self._graph.input, self._graph.input))


def _substitute(blocks: _Blocks, node: Node) -> None:
    """Write the form in the moves of a node's inputs, in place of its own."""
    # A residual hands on one array several times.
    halves: dict[int, dict[Node, Array]] = {}
    taken = {other: blocks.pop((first, other)) for first, other in list(blocks) if first is node}
    for other in taken:
        blocks.pop((other, node), None)
    for block in taken.values():
        halves[id(block)] = halves.get(id(block)) or _pull(node, block)
    found = {other: halves[id(block)] for other, block in taken.items()}
    del taken, halves
    for source, half in found.pop(node, {}).items():
        for second, whole in _pull(node, _mirror(half)).items():
            _add(blocks, second, source, whole)
    for other, half in found.items():
        for source, block in half.items():
            _add(blocks, source, other, block, mirrored=True)


def _pull(node: Node, block: Array) -> dict[Node, Array]:
    """Apply a node's Jacobian to the first index of a block."""
    parts = pulled(node, block.reshape(len(block), -1, block.shape[3]))
    return {n: part.reshape(len(part), *block.shape[1:3], -1) for n, part in parts.items()}


def _add(blocks: _Blocks, a: Node, b: Node, block: Array, *, mirrored: bool = False) -> None:
    if block.ndim == 3:
        block = identities(block, 1, len(block))[0, :, :, None, None] * block[:, None]
    blocks[a, b] = blocks[a, b] + block if (a, b) in blocks else block
    if mirrored:
        _add(blocks, b, a, _mirror(block))


def _own_raised(block: Array) -> Array:
    return 1 + slack(block) * identities(block, 1, len(block))[0, :, :, None, None]


def _mirror(block: Array) -> Array:
    return block.transpose(1, 0, 3, 2)


def _own_blocks(block: Array) -> Array:
    return block.diagonal(axis1=0, axis2=1).transpose(2, 0, 1)
