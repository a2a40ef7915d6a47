"""Duhamel's formula, token by token: the tightest certificate for narrow models with ReLUs.

Every error is a source, which the exact linear maps take to each later stage. The sources are a
ball for each input token, one for each token after an attention, and an interval for each hidden
unit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from measureformer.bounds._arrays import (
    Array,
    contract,
    in_blocks,
    length,
    library,
    root,
    rows_at_once,
)
from measureformer.bounds._graph import Graph, Node, at_rest
from measureformer.bounds._matrices import eigenvalue_bound, identities
from measureformer.bounds._numbers import largest
from measureformer.bounds._rules._attention import AttentionRule
from measureformer.bounds._rules._mlp import MLPRule
from measureformer.bounds._rules._rule import Rule
from measureformer.core import MLP, Attention, Layer, Linear, Pool, Rotary


def covers(layer: Layer) -> bool:
    """Whether the method has a rule for a layer."""
    if type(layer) is Attention:
        return not isinstance(layer.encoding, Rotary)
    return layer.gate is None if type(layer) is MLP else type(layer) in (Linear, Pool)


class _Source(NamedTuple):
    """Errors of given sizes `[n, c, J]`, in J separate cases: along c directions, or in a ball."""

    sizes: Array
    directions: Array | None  # [c, d]
    dim: int


class _Sweep:
    """The images of every source's unit moves, at the nodes that are still to be read."""

    def __init__(self, graph: Graph, sizes: Array) -> None:
        self._graph = graph
        self._sources: list[_Source] = []
        self._images: dict[Node, Array] = {}
        self._images[graph.input] = self._emit(graph.input, at_rest(graph.input, 0), sizes[:, None])

    def run(self, visit: Callable[[Node], tuple[Rule, Array | None]]) -> None:
        """Pass each stage, for which `visit` gives the linear map and the sizes of its errors."""
        graph = self._graph
        for node in graph.stages:
            rule, sizes = visit(node)
            images = rule.push(*map(self._at, node.inputs))
            for source in graph.done_with(node):
                self._images.pop(source, None)
            self._images[node] = images if sizes is None else self._emit(node, images, sizes)

    def at_output(self) -> tuple[Array, Array]:
        """Return the Jacobian `[j, i, d, d']` of those maps, and what the errors add, `[i, J]`."""
        images, (n, dim) = self._at(self._graph.output), self._graph.input.shape
        jacobian = images[:, : n * dim].reshape(len(images), n, dim, -1).swapaxes(0, 1)
        return jacobian, self._sizes(images[:, :, None], first=1)[:, 0]

    def of_tokens(self, node: Node) -> Array:
        """Return how far each token can move, `[n, J]`."""
        return self._sizes(self._at(node)[:, :, None])[:, 0]

    def of_units(self, node: Node, weight: Array) -> Array:
        """Return how far each of the units that read a node can move, `[n, units, J]`."""
        return self._sizes((self._at(node) @ weight[None])[..., None])

    def _emit(self, node: Node, images: Array, sizes: Array) -> Array:
        n, dim = node.shape
        directions = node.rule.down if isinstance(node.rule, MLPRule) else None
        self._sources.append(_Source(sizes, directions, dim))
        units = identities(images, 1, n * dim).reshape(n, dim, -1).mT
        return library(images).concatenate([images, units], axis=1)

    def _at(self, node: Node) -> Array:
        """A node's images, which are 0 for the sources that come after it."""
        images = self._images[node] if node.moves else at_rest(node, 0)
        count = sum(len(source.sizes) * source.dim for source in self._sources)
        return library(images).concatenate([images, at_rest(node, count - images.shape[1])], axis=1)

    def _sizes(self, images: Array, first: int = 0) -> Array:
        """Add up what the sources do to u targets of k coordinates, given as `[i, r, u, k]`."""
        xp, (_, _, targets, width) = library(images), images.shape

        def on_rows(rows: Array) -> Array:
            total = xp.zeros((len(rows), targets, self._sources[0].sizes.shape[2]), rows.dtype)
            start = 0
            for index, (sizes, directions, dim) in enumerate(self._sources):
                blocks = rows[:, start : start + len(sizes) * dim].reshape(
                    len(rows), -1, dim, targets, width
                )
                start += len(sizes) * dim
                if index >= first:
                    total += contract("iujc,jcJ->iuJ", _gains(blocks, directions), sizes)
            return total

        most = max(source.sizes[..., 0].size for source in self._sources)
        return in_blocks(on_rows, images, size=rows_at_once(8 * most * targets * width))


def _gains(blocks: Array, directions: Array | None) -> Array:
    """Take blocks `[i, j, a, u, k]` to the most that a unit error does through them."""
    if directions is not None:
        images = contract("ijauk,ca->kiujc", blocks, directions)
        return abs(images[0]) if len(images) == 1 else length(images, 0)
    blocks = blocks.transpose(0, 3, 1, 2, 4)
    if blocks.shape[-1] == 1:
        return length(blocks, -2)
    return root(eigenvalue_bound(blocks @ blocks.mT.copy(), 3))[..., None]


def lipschitz(graph: Graph, radii: Array) -> Array:
    """Return the constant for tokens that each stay within their radius.

    One sweep bounds the tokens' moves, and so how far each stage's Jacobian can drift. A second
    follows a tangent at each token, to which the drifts add errors.
    """
    drifts: dict[Node, Any] = {}
    moves = _Sweep(graph, radii[:, None])

    def move(node: Node) -> tuple[Rule, Array | None]:
        rule = node.rule
        if isinstance(rule, MLPRule):
            reach = moves.of_units(node.inputs[0], rule.first)[..., 0] * graph.rounding
            errors, *drifts[node] = rule.unit_errors(reach)
            return rule, errors[..., None]
        if isinstance(rule, AttentionRule):
            sizes = _input_sizes(moves, node)
            drifts[node] = rule.drift(*(size[:, 0] for size in sizes))
            # The drift grows at least in proportion along the way, so its mean is at most half.
            return rule, _drifted(drifts[node], *sizes) / 2
        return rule, None

    moves.run(move)
    tangents = _Sweep(graph, identities(radii, 1, len(radii))[0])

    def follow(node: Node) -> tuple[Rule, Array | None]:
        if isinstance(node.rule, MLPRule):
            middle, doubt = drifts[node]
            return middle, doubt[..., None] * tangents.of_units(node.inputs[0], node.rule.first)
        if isinstance(node.rule, AttentionRule):
            return node.rule, _drifted(drifts[node], *_input_sizes(tangents, node))
        return node.rule, None

    tangents.run(follow)
    jacobian, errors = tangents.at_output()
    slopes = graph.slopes(jacobian) + graph.per_weight(graph.output_weights @ errors)
    return largest(slopes) * graph.rounding


def _input_sizes(sweep: _Sweep, node: Node) -> list[Array]:
    sizes = {source: sweep.of_tokens(source) for source in dict.fromkeys(node.inputs)}
    return [sizes[source] for source in node.inputs]


def _drifted(drift: tuple[Array, Array], queries: Array, context: Array) -> Array:
    return (drift[0][:, None] * queries + drift[1] @ context)[:, None]
