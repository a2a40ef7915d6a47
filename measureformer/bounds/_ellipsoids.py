"""How far the output can stray from its linearisation, by one forward ellipsoid for each token.

Attention treats its keys' ellipsoids as independent, which loses a factor in every block. So, where
it is affordable, the input's own move is taken through the exact Jacobian, and only the errors go
the lossy way.
"""

import dataclasses
from typing import NamedTuple

from measureformer.bounds._arrays import Array, library, root, sum_of_blocks, tiny
from measureformer.bounds._graph import Graph, Node, at_rest
from measureformer.bounds._matrices import (
    enclose,
    gram_blocks,
    identities,
    support,
    thickened,
    trace,
)
from measureformer.bounds._rules._linear import Addition
from measureformer.bounds._rules._norm import NormRule


class Stage(NamedTuple):
    """What a pass saw at each stage with curvature. The sizes only guide the search for a margin.

    Attributes:
        charges: The most that the stage's remainder adds along each direction, `[r]`.
        exact: The size of the part of its input's move that went through the exact Jacobian.
        lossy: That of the rest.
        error: That of its remainder.
    """

    charges: Array
    exact: Array
    lossy: Array
    error: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """An unknown vector for each token, within these ellipsoids."""

    ellipsoids: Array


# A node's move: the sum of some sources, each times a matrix for each token (None is I). So a
# residual adds its Jacobians before any bound is taken.
_Terms = dict[_Source, Array | None]


class Ellipsoids:
    """What does not depend on the margin.

    Args:
        graph: The model at its tokens.
        moving: 1 for each token that may move, and else 0.
        exact: Whether the input's move goes through the exact Jacobian.
    """

    def __init__(self, graph: Graph, moving: Array, *, exact: bool) -> None:
        self._graph, self._moving = graph, moving
        self._linear = _linear_images(graph, moving) if exact else None

    def linear_at(self, node: Node) -> Array:
        """Enclose the linear part of a node's move, at a margin of 1."""
        assert self._linear is not None
        if node in self._linear:
            return self._linear[node]
        return node.rule.push(node.rule.push(self.linear_at(node.inputs[0])).mT)

    def run(self, margin: Array, gradients: dict[Node, Array]) -> tuple[list[Stage], Array]:
        """Make one pass.

        Args:
            margin: How far each token moves.
            gradients: Those of some linear functions of the output, at each node; or none.

        Returns:
            The stages, and ellipsoids for the output's move, less its linear part if that is exact.
        """
        graph, stages = self._graph, []
        terms: dict[Node, _Terms] = {graph.input: {}}
        if self._linear is None:
            squares = (_squared(margin) * self._moving)[:, None, None]
            terms[graph.input] = {
                _Source(squares * identities(squares, 1, graph.input.shape[1])): None
            }
        for node in graph.stages:
            if isinstance(node.rule, Addition):
                terms[node] = _added(*(terms.get(source, {}) for source in node.inputs))
            else:
                terms[node], stage = self._through(node, terms, margin, gradients.get(node))
                stages += stage
            for source in graph.done_with(node):
                terms.pop(source, None)
            _merge_unshared(terms, node)
        return stages, _enclosed(graph.output, terms[graph.output])

    def _through(
        self, node: Node, terms: dict[Node, _Terms], margin: Array, gradients: Array | None
    ) -> tuple[_Terms, list[Stage]]:
        rule, first, last = node.rule, node.inputs[0], node.inputs[-1]
        lossy = {n: _enclosed(n, terms.get(n, {})) for n in dict.fromkeys(node.inputs)}
        pieces, stages = [], []
        if not rule.is_linear:
            whole, exact = dict(lossy), 0 * margin
            for source in whole:
                if self._linear is not None and source.moves:
                    linear = _squared(margin) * self.linear_at(source)
                    whole[source], exact = enclose(whole[source], linear), _size(linear)
                whole[source] = thickened(whole[source])
            pieces = rule.remainder(*(whole[source] for source in node.inputs))
            del whole
            charges = (
                0.0 if gradients is None else sum(support(p, gradients).sum(0) for p in pieces)
            )
            pieces = [enclose(*pieces)]
            stages = [Stage(charges, exact, _size(lossy[last]), _size(pieces[0]))]
        if terms.get(last) and (others := rule.from_others(thickened(lossy[last]))) is not None:
            pieces.append(others)
        own = lossy[first]
        if isinstance(rule, NormRule) and self._graph.done_with(node) and len(terms) == 1:
            # Nothing else holds these sources, and a norm is cheaper to apply than its Jacobian.
            return {_Source(enclose(*pieces, rule.push(rule.push(own).mT))): None}, stages
        result: _Terms = {_Source(enclose(*pieces)): None} if pieces else {}
        if terms.get(first) and (jacobian := rule.own_jacobian()) is not None:
            for held, matrix in terms[first].items():
                result[held] = jacobian if matrix is None else matrix @ jacobian
        return result, stages


def _added(first: _Terms, second: _Terms) -> _Terms:
    total = first | second
    for source in first:
        if source in second:
            eye = identities(source.ellipsoids, 1, source.ellipsoids.shape[1])
            a, b = first[source], second[source]
            total[source] = (eye if a is None else a) + (eye if b is None else b)
    return total


def _merge_unshared(terms: dict[Node, _Terms], node: Node) -> None:
    """Replace the sources that only this node still holds by one."""
    shared = {source for other, held in terms.items() if other is not node for source in held}
    own = {source: terms[node].pop(source) for source in list(terms[node]) if source not in shared}
    if own:
        terms[node][_Source(_enclosed(node, own))] = None


def _enclosed(node: Node, terms: _Terms) -> Array:
    pieces = [
        source.ellipsoids if matrix is None else matrix.mT @ source.ellipsoids @ matrix
        for source, matrix in terms.items()
    ]
    return enclose(*pieces) if pieces else at_rest(node, node.shape[1])


def _squared(margin: Array) -> Array:
    return margin**2 + tiny(margin)  # which cannot underflow


def _size(ellipsoids: Array) -> Array:
    return root(trace(ellipsoids)).mean()


def _linear_images(graph: Graph, moving: Array) -> dict[Node, Array]:
    """Enclose the exact image of the tokens' unit balls, a few tokens at a time.

    It is kept wherever a rule needs it and at the output. Past a norm it is cheap to derive.
    """
    needed = {n for node in graph.stages if not node.rule.is_linear for n in node.inputs}
    kept = {n for n in needed | {graph.output} if not isinstance(n.rule, NormRule)}
    dim = graph.input.shape[1]

    def on_tokens(tokens: Array) -> list[tuple[Array, Array]]:
        sums = []
        weights = library(moving).repeat(moving[tokens], dim)[None, :, None]
        for node, images in graph.push(weights * graph.unit_moves(tokens)):
            if node in kept:
                sizes = root((images * images).reshape(len(images), len(tokens), -1).sum(-1))
                scaling = library(sizes).repeat(sizes**-0.5, dim, axis=1)[:, :, None]
                sums.append((gram_blocks(images * scaling), sizes.sum(1)))
        return sums

    tokens = library(moving).arange(len(moving))
    sums = sum_of_blocks(on_tokens, tokens, size=graph.tokens_at_once())
    nodes = [node for node in [graph.input, *graph.stages] if node in kept]
    return {n: total * size[:, None, None] for n, (total, size) in zip(nodes, sums, strict=True)}
