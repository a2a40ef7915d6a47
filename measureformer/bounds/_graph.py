"""A model at given tokens, as a graph of rules: what all the tight certificates start from."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np

from measureformer.bounds._arrays import (
    Array,
    constant,
    in_blocks,
    library,
    library_for,
    rows_at_once,
    slack,
    special,
    tiny,
)
from measureformer.bounds._circuit import are_valid, read
from measureformer.bounds._declared import declares
from measureformer.bounds._matrices import block_norm, identities
from measureformer.bounds._numbers import as_array
from measureformer.bounds._parts import require_linear_heads
from measureformer.bounds._rules import RULES
from measureformer.bounds._rules._linear import Addition, Mixing
from measureformer.bounds._rules._rule import Rule, Tokens
from measureformer.core import Attention, Cloud, Layer, Linear, Measure, Pool, walk


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """The tokens at one point of a model. After a pool, one row stands for all the atoms."""

    tokens: Tokens
    rule: Rule = dataclasses.field(default=None)  # type: ignore[assignment]
    inputs: tuple["Node", ...] = ()
    moves: bool = True  # whether it depends on the context
    is_pooled: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and their dimension."""
        return self.tokens.points.shape

    @functools.cached_property
    def spread(self) -> "Node":
        """The same tokens, with a row for each atom."""
        if not self.is_pooled:
            return self
        copies = library(self.tokens.points).ones_like(self.tokens.log_weights)[:, None]
        return self.following(Mixing(copies, self.tokens), self, is_pooled=False)

    def following(self, rule: Rule, *inputs: "Node", is_pooled: bool | None = None) -> "Node":
        """Return the same atoms at a rule's output, which by default is pooled if its input is."""
        is_pooled = inputs[0].is_pooled if is_pooled is None else is_pooled
        moves = any(node.moves for node in inputs)
        return Node(self.tokens.at(rule.output, rule.terms), rule, inputs, moves, is_pooled)

    def add(self, other: "Node") -> "Node":
        """Return the sum, row by row."""
        terms = (self, other) if self.is_pooled == other.is_pooled else (self.spread, other.spread)
        return self.following(Addition(*(term.tokens for term in terms)), *terms)

    @staticmethod
    def through(layer: Layer, context: "Node", queries: "Node") -> "Node":
        """The `walk` step that applies a layer."""
        inputs: tuple[Node, ...] = (queries,)
        if layer._reads_context:
            inputs = (context.spread,) if type(layer) is Pool else (queries.spread, context.spread)
        rule = RULES[type(layer)](layer, *(node.tokens for node in inputs))
        return queries.following(rule, *inputs, is_pooled=type(layer) is Pool or None)


class Graph:
    """The nodes that lead from the moving tokens to the output.

    Attributes:
        stages: Those after the input, in order. Nodes that never move are left out.
        weights: The input's.
        output_weights: Those of the output's rows.
        rounding: The factor by which a bound is raised for rounding, or inf if that is too much.
        is_smooth: Whether the model is differentiable here.
    """

    @classmethod
    def of(
        cls,
        model: Layer,
        mu: Measure,
        queries: Measure | None = None,
        *,
        traced: Any = None,
        keep_first: bool = False,
        dtype: Any = float,
    ) -> "Graph":
        """Read a model and its measures, in float64 NumPy unless JAX traces any argument.

        Args:
            model: Its layers must have rules.
            mu: The context, which moves.
            queries: Fixed queries, or None for self-attention.
            traced: Any other argument that JAX may be tracing.
            keep_first: Whether the output's row 0 matters even if it is padding.
            dtype: A narrower type, for a rough look.
        """
        xp = library_for(model, mu, queries, traced)
        if xp is np:
            model = jax.tree.map(lambda leaf: as_array(leaf, "the model's weights"), model)
        context = _read_tokens(xp, mu, "mu", keep_first, dtype)
        fixed = None if queries is None else _read_tokens(xp, queries, "queries", False, dtype)
        graph = cls(jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), model), context, fixed)
        if xp is not np:
            graph.rounding = xp.where(
                are_valid(model, mu, queries, traced), graph.rounding, math.inf
            )
        return graph

    def __init__(self, model: Layer, context: Tokens, queries: Tokens | None = None) -> None:
        xp, self.input = library(context.points), Node(context)
        asking = self.input if queries is None else Node(queries, moves=False)
        self.output = walk.fold(model, Node.through, self.input, asking)
        self.stages = _in_order(self.output)
        self.weights = xp.exp(context.log_weights)
        weights = xp.exp(self.output.tokens.log_weights)
        self.output_weights = weights.sum(keepdims=True) if self.output.is_pooled else weights
        rules = [node.rule for node in self.stages]
        conditions = [1.0, *(constant(rule.condition) for rule in rules)]
        error = slack(weights) * xp.asarray(conditions, weights.dtype).sum()
        self.rounding = constant(xp.where(error < 0.1, 1 + error, xp.inf))
        self.is_smooth = xp.asarray([True, *(rule.is_smooth for rule in rules)]).all()
        self._last_reader = {source: node for node in self.stages for source in node.inputs}

    def moving(self, free: np.ndarray | None = None) -> Array:
        """Return 1 for each token that has mass and is among the `free` rows, and else 0."""
        tokens = self.input.tokens
        moves = tokens.log_weights != -math.inf
        return (moves if free is None else moves & free[tokens.rows]).astype(self.weights.dtype)

    def done_with(self, node: Node) -> list[Node]:
        """List the inputs of a node that no later one reads."""
        return [
            source for source in dict.fromkeys(node.inputs) if self._last_reader[source] is node
        ]

    def push(self, moves: Array) -> Iterator[tuple[Node, Array]]:
        """Yield the input and each later node, with the images of the input's moves there."""
        images = {self.input: moves}
        yield self.input, moves
        for node in self.stages:
            given = (images[n] if n.moves else at_rest(n, moves.shape[1]) for n in node.inputs)
            images[node] = node.rule.push(*given)
            for source in self.done_with(node):
                images.pop(source, None)
            yield node, images[node]

    def pull(self, rows: Array) -> Iterator[tuple[Node, Array]]:
        """Yield each node from the output back to the input, with the gradients there."""
        gradients = {self.output: rows}
        for node in reversed(self.stages):
            yield node, gradients[node]
            for source, part in pulled(node, gradients.pop(node)).items():
                gradients[source] = gradients[source] + part if source in gradients else part
        yield self.input, gradients[self.input]

    def unit_moves(self, tokens: Array) -> Array:
        """Return a move of each of these tokens along each axis, `[n, len(tokens) · d, d]`."""
        xp, (n, dim) = library(tokens), self.input.shape
        chosen = (xp.arange(n)[:, None] == tokens[None])[:, :, None, None]
        return (chosen * identities(self.weights, 1, dim)[None]).reshape(n, -1, dim)

    def tokens_at_once(self) -> int:
        """How many tokens' unit moves make a block."""
        widest = max(node.shape[0] * node.shape[1] for node in [self.input, *self.stages])
        return rows_at_once(4 * widest * self.input.shape[1])

    def by_columns(self, f: Any) -> Any:
        """Apply `f` to blocks of the Jacobian's columns, `[j, i, d, d']`, and their indices j."""

        def on_tokens(tokens: Array) -> Any:
            for _, images in self.push(self.unit_moves(tokens)):  # noqa: B007
                pass
            blocks = images.reshape(len(images), len(tokens), -1, images.shape[2])
            return f(blocks.swapaxes(0, 1), tokens)

        tokens = library(self.weights).arange(len(self.weights))
        return in_blocks(on_tokens, tokens, size=self.tokens_at_once())

    def jacobian(self) -> Array:
        """Return the Jacobian, `[j, i, d, d']`."""
        return self.by_columns(lambda columns, _: columns)

    def slopes(self, columns: Array, tokens: Array = slice(None)) -> Array:
        """Bound the output's mean speed, over the input's, if one of these tokens moves alone."""
        weighted = columns * self.output_weights[None, :, None, None]
        return self.per_weight(block_norm(weighted[:, :, None]), tokens)

    def per_weight(self, costs: Array, tokens: Array = slice(None)) -> Array:
        """Divide by each token's weight. Padding gets 0, and one too light to divide by, inf."""
        xp, weights = library(costs), self.weights[tokens]
        heavy = weights > tiny(weights)
        otherwise = xp.where(self.input.tokens.log_weights[tokens] == -math.inf, 0, math.inf)
        return xp.where(heavy, costs / xp.where(heavy, weights, 1), otherwise)


def require_rules(model: Layer) -> None:
    """Raise unless every layer of a model has a rule, or declares its constants."""
    for layer in itertools.filterfalse(declares, walk.leaves(model)):
        if type(layer) not in RULES or (type(layer) is Linear and layer.weight.ndim != 2):
            read(layer)  # raises, and says why
        if type(layer) is Attention:
            require_linear_heads(layer)


def _read_tokens(xp: ModuleType, mu: Measure, name: str, keep_first: bool, dtype: Any) -> Tokens:
    """Drop the padding on the host. Under a trace, put it where it can do no harm."""
    rows = np.arange(len(mu.points))
    if xp is np:
        rows = np.union1d(Cloud.of(mu, name).rows, rows[: int(keep_first)])  # type: ignore[arg-type]
    points, log_weights = (xp.asarray(array, dtype)[rows] for array in (mu.points, mu.log_weights))
    matter = (log_weights != -math.inf) | (keep_first & (rows == 0))
    points = xp.where(matter[:, None], points, points[log_weights.argmax()][None])
    positions = None
    if mu.positions is not None:
        positions = xp.asarray(mu.positions, int)[rows].reshape(len(rows), -1)
    log_weights = log_weights - special(points).logsumexp(log_weights)
    return Tokens(points, abs(points), log_weights, positions, matter, rows)


def pulled(node: Node, rows: Array) -> dict[Node, Array]:
    """Take gradients at a node to each of its inputs that moves."""
    parts: dict[Node, Array] = {}
    for source, part in zip(node.inputs, node.rule.pull(rows), strict=True):
        if source.moves:
            parts[source] = parts[source] + part if source in parts else part
    return parts


def at_rest(node: Node, count: int) -> Array:
    """Return so many moves of a node that are all 0."""
    points = node.tokens.points
    return library(points).zeros((len(points), count, points.shape[1]), points.dtype)


def _in_order(output: Node) -> list[Node]:
    """List the moving stages behind an output, each after its inputs. Models may be deep."""
    listed: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        node = waiting[-1]
        missing = [n for n in node.inputs if n.inputs and n.moves and n not in listed]
        if missing:
            waiting.append(missing[0])
        else:
            listed[waiting.pop()] = None
    return [node for node in listed if node.inputs and node.moves]
