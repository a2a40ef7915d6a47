"""A search over all small measures for the pairs that attain a layer's global constants."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import bounds, kernels
from measureformer._base import PROVEN, WITNESSED, Result, axes, generator
from measureformer.core import Cloud, Layer, Measure, require_measure, walk
from measureformer.probes._checks import differentiating, require_host
from measureformer.probes._distance import witnessed_ratio
from measureformer.probes._maps import precise, with_dtype
from measureformer.probes._particles import lengths, normalised
from measureformer.probes._witness import spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDES = ("queries", "context", "both")
_ATOMS, _STARTS, _STEPS = 4, 48, 200
_ROUNDING = 2.0**-46  # of the tokens' lengths: how far a model's own arithmetic may move them


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GlobalConstants(Result):
    """A layer's global constants, from below and from above, under the names of `bounds.Constants`.

    Attributes:
        witnessed: What a real pair attains.
        proven: What the bounds compose from the layers and their declarations; inf if unknown.
        holds: Whether no witness exceeds its bound. If one does, a declaration is false.
        reason: Why nothing is proven, if the bounds refuse the layer.
        pairs: For each ratio, the context and the queries before the move and after it, in float64.
    """

    witnessed: dict[str, float]
    proven: dict[str, float]
    holds: bool
    reason: str | None
    pairs: dict[str, tuple[tuple[Measure, Measure], ...]] = dataclasses.field(
        repr=False, metadata={"json": False}
    )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each witnessed constant as a bar, and its proven bound as a mark."""
        ax, sides = axes(ax), list(self.pairs)
        ax.bar(sides, [self.witnessed[side] for side in sides], color=WITNESSED, label="witnessed")
        proven = [self.proven[side] for side in sides]
        ax.plot(sides, proven, "_", color=PROVEN, ms=40, mew=2, label="proven")
        ax.set(xlabel="what moves", ylabel="constant in W1")
        ax.legend(frameon=False)
        return ax


class _Shape(NamedTuple):
    """What the search changes, in units of a start's own scale."""

    atoms: Any  # [k, d], of which the first moves
    logits: Any  # [k]
    query: Any  # [d_query]
    way: Any  # [d]
    query_way: Any  # [d_query]


class _Start(NamedTuple):
    """What it leaves as it was drawn."""

    side: Any  # an index into _SIDES
    scale: Any
    step: Any
    centre: Any
    query_centre: Any
    positions: Any  # [k] or [k, c], or None
    query_position: Any


def global_constants(
    key: jax.Array, layer: Layer, mu: Measure, *, queries: Measure | None = None
) -> GlobalConstants:
    """Attack a layer's global W1 constants, to test a declaration or to see how tight it is.

    Gradient ascent moves and reweights four atoms and a query, so that a move of one of them is
    stretched most. It starts near the given tokens, at scales from a thousandth to a hundred times
    their spread. Exact transport in float64 confirms each ratio. The search is local: it can refute
    a declaration, and never prove one. Positions stay fixed, and measures that have them are
    compared position by position.

    Args:
        key: A random key.
        layer: Any layer or model that JAX can differentiate.
        mu: Typical tokens, which give the dimension, the unit and any positions.
        queries: Typical queries, if the layer is for cross-attention. "both" is then left out.

    Examples:
        >>> class Doubling(Layer):
        ...     def at(self, mu, x, positions=None):
        ...         return x + mu.expect(lambda y: y)[None]
        ...
        ...     def global_constants(self):
        ...         return bounds.Constants(queries=1.0, context=0.5)
        >>> found = global_constants(jax.random.key(0), Doubling(), Measure([0.0, 1.0]))
        >>> found.holds, round(found.witnessed["context"], 3)
        (False, 1.0)
    """
    if not isinstance(layer, Layer):
        raise TypeError(
            f"layer must be a Layer, not a {type(layer).__name__}; see probes.lipschitz."
        )
    require_measure(mu)
    require_measure(mu if queries is None else queries, "queries")
    require_host("global_constants", key, layer, mu, queries)
    sides = _SIDES if queries is None else _SIDES[:2]
    try:
        known, reason = bounds.global_constants(layer), None
    except bounds.NotCovered as refusal:
        known, reason = bounds.Constants(math.inf, math.inf, math.inf), str(refusal)
    with precise(), kernels.reference(True), differentiating("global_constants"):
        layer = with_dtype(layer, jnp.float64)
        drawn = _draw(generator(key), layer, mu, mu if queries is None else queries, len(sides))
        scores, found = jax.device_get(_ascend(layer, *drawn))
        witnessed, pairs = {}, {}
        for index, side in enumerate(sides):
            leaders = np.argsort(-np.where(drawn[1].side == index, scores, -np.inf))[:4]
            confirmed = (_confirm(side, jax.tree.map(lambda x, k=k: x[k], found)) for k in leaders)
            witnessed[side], pairs[side] = max(confirmed, key=lambda result: result[0])
        if known.offset < math.inf:
            origins = (part.replace(points=0 * part.points) for part in pairs["queries"][0])
            witnessed["offset"] = float(np.linalg.norm(layer(*origins).points[0])) * (1 - _ROUNDING)
    proven = {name: getattr(known, name) for name in witnessed}
    holds = not any(witnessed[name] > proven[name] for name in witnessed)
    return GlobalConstants(
        witnessed=witnessed, proven=proven, holds=holds, reason=reason, pairs=pairs
    )


def _draw(
    rng: np.random.Generator, layer: Layer, mu: Measure, queries: Measure, sides: int
) -> tuple[_Shape, _Start]:
    count, context, asking = sides * _STARTS, Cloud.of(mu), Cloud.of(queries, "queries")
    rows = rng.integers(len(context), size=count)
    query_rows = rows if queries is mu else rng.integers(len(asking), size=count)

    def normal(dim: int, *shape: int) -> np.ndarray:
        return rng.normal(size=(count, *shape, dim)) / math.sqrt(dim)

    def positions(given: Measure, size: int) -> np.ndarray | None:
        if given.positions is not None:
            return rng.choice(np.asarray(given.positions), (count, size))
        return rng.integers(_ATOMS, size=(count, size)) if walk.reads_positions(layer) else None

    dim, query_dim = context.dim, asking.dim
    shape = _Shape(
        normal(dim, _ATOMS), normal(_ATOMS), normal(query_dim), normal(dim), normal(query_dim)
    )
    return shape, _Start(
        side=np.arange(count) // _STARTS,
        scale=spread(mu) * 10 ** np.tile(np.linspace(-3, 2, _STARTS), sides),
        # Most moves are short, as the steepest are. A few are long enough to meet a jump.
        step=np.where(rng.random(count) < 0.8, 1e-3, 0.3),
        centre=context.points[rows],
        query_centre=asking.points[query_rows],
        positions=positions(mu, _ATOMS),
        query_position=positions(queries, 1),
    )


def _pair(shape: _Shape, start: _Start) -> tuple[Measure, Measure]:
    """Return the contexts and the queries, each as a stack of before and after."""
    is_queries, is_context, is_both = (start.side == index for index in range(3))
    first, after = jnp.arange(_ATOMS) == 0, jnp.arange(2)[:, None, None]

    def placed(centre: jax.Array, points: jax.Array, way: jax.Array, still: jax.Array) -> jax.Array:
        move = jnp.where(still, 0, start.step) * first[:, None] * normalised(way[None])
        return centre[None, None] + start.scale * (points[None] + after * move[None])

    def stacked(points: jax.Array, log_weights: jax.Array, positions: Any) -> Measure:
        return jax.vmap(lambda x: Measure(x, log_weights=log_weights, positions=positions))(points)

    log_weights = 5 * jnp.tanh(shape.logits)
    atoms = placed(start.centre, shape.atoms, shape.way, is_queries)
    query = jnp.tile(shape.query[None], (_ATOMS, 1))
    own = placed(start.query_centre, query, shape.query_way, is_context)
    asked = own, jnp.where(first, 0, -jnp.inf), start.query_position
    asked = *asked[:2], None if asked[2] is None else jnp.repeat(asked[2], _ATOMS, axis=0)
    context = atoms, log_weights, start.positions
    if jax.tree.map(jnp.shape, asked) == jax.tree.map(jnp.shape, context):
        asked = jax.tree.map(lambda a, b: jnp.where(is_both, a, b), context, asked)
    return stacked(*context), stacked(*asked)


def _ratio(
    layer: Layer, shape: _Shape, start: _Start
) -> tuple[jax.Array, tuple[Measure, Measure, Measure, jax.Array]]:
    """Return the ratio for atoms that keep their namesakes, less an allowance for rounding."""
    contexts, queries = _pair(shape, start)
    outputs = jax.vmap(layer)(contexts, queries)
    weights = queries.weights[0]
    cost = start.scale * start.step * jnp.where(start.side == 0, 1, contexts.weights[0, 0])
    ratio = weights @ lengths(outputs.points[1] - outputs.points[0]) / cost
    sizes = [lengths(part.points[0]).max() for part in (contexts, queries, outputs)]
    rounding = _ROUNDING * (ratio * (sizes[0] + sizes[1]) + sizes[2]) / cost
    return ratio - rounding, (contexts, queries, outputs, rounding)


@jax.jit
def _ascend(layer: Layer, shapes: _Shape, starts: _Start) -> Any:
    """Climb from every start by Adam, and return each one's best step."""
    import optax

    optimizer = optax.adam(optax.exponential_decay(-0.15, _STEPS, 0.02), b2=0.9, eps=1e-30)

    def climb(shape: _Shape, start: _Start) -> Any:
        judge = jax.jit(jax.value_and_grad(_ratio, argnums=1, has_aux=True))

        def step(_: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
            shape, moments, best = state
            result, slopes = judge(layer, shape, start)
            gains = jnp.isfinite(result[0]) & (result[0] > best[0])
            best = jax.tree.map(lambda new, old: jnp.where(gains, new, old), result, best)
            slopes = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), slopes)
            updates, moments = optimizer.update(slopes, moments)
            return optax.apply_updates(shape, updates), moments, best

        blank = jax.tree.map(jnp.zeros_like, judge.eval_shape(layer, shape, start)[0][1])
        state = shape, optimizer.init(shape), (jnp.array(-jnp.inf, float), blank)
        return jax.lax.fori_loop(0, _STEPS, step, state)[2]

    return jax.vmap(climb)(shapes, starts)


def _confirm(side: str, found: tuple[Any, ...]) -> tuple[float, Any]:
    *stacks, rounding = found
    contexts, queries, outputs = (
        tuple(jax.device_put(jax.tree.map(lambda x, k=k: x[k], stack)) for k in (0, 1))
        for stack in stacks
    )
    ratio = witnessed_ratio(queries if side == "queries" else contexts, outputs, 1)  # type: ignore[arg-type]
    return max(ratio - float(rounding), 0.0), tuple(zip(contexts, queries, strict=True))
