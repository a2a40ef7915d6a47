"""Certificates for tokens that each move a little: the least of the methods that are affordable."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from measureformer._base import is_concrete
from measureformer.bounds import _duhamel
from measureformer.bounds._arrays import (
    Array,
    differentiable_once,
    in_blocks,
    least,
    library,
    library_for,
)
from measureformer.bounds._budget import Price, Prices
from measureformer.bounds._declared import any_declares
from measureformer.bounds._ellipsoids import Ellipsoids
from measureformer.bounds._global import (
    log_moving_constant,
    log_w1_constant,
    margin_in_w1,
    margin_of_each_token,
)
from measureformer.bounds._graph import Graph, require_rules
from measureformer.bounds._local import log_norm_product
from measureformer.bounds._matrices import block_norm, longest_axes
from measureformer.bounds._numbers import (
    as_number,
    exp,
    largest,
    log_sum,
    read_number,
    require_choice,
    times,
)
from measureformer.bounds._parts import NotCovered
from measureformer.bounds._prediction import largest_margin, logit_gaps
from measureformer.bounds._quadratic import QuadraticForms
from measureformer.core import Layer, Measure, Transformer, require_measure, unfrozen, walk

Metric = Literal["winf", "w1"]
# Takes the model, the measure, the margin and the queries to a bound.
_Method = Callable[[Layer, Measure, Array, Measure | None], Array]

_EXTRA_SECONDS = 15.0  # for a method that may add little


def log_local_lipschitz(
    model: Layer,
    mu: Measure,
    *,
    margin: float,
    queries: Measure | None = None,
    seconds: float = 300.0,
    gibibytes: float = 4.0,
) -> Any:
    """Return log L, a Lipschitz constant for tokens that stay within `margin` of `mu`'s. Proven.

    Take two clouds x' and x'' with the weights and positions of `mu`, in which token i lies within
    `margin` of `mu`'s token i. Their outputs y' and y'' satisfy

        W1(y', y'') ≤ Σ wᵢ |y'ᵢ - y''ᵢ| ≤ L Σ wᵢ |x'ᵢ - x''ᵢ|.

    **The last sum is W1(x', x'') if the tokens of `mu` are at least 4 × `margin` apart**, or if
    each has its own position and they are compared position by position. Otherwise L is a
    constant for this token-by-token distance only.

    L is the least of three certificates, all this project's own. Two keep every linear map exact
    and bound only the curvature. They are nearly attained at small margins, at any depth, and say
    nothing past some margin. They take n · d up to about 6,000. The third multiplies the layers'
    norms, which is quick, but informative for a layer or two only. If any layer declares its
    `Constants`, as those of `stable` do, L is instead that of `log_lipschitz`.

    Args:
        model: Any composition of this library's layers.
        mu: The cloud, of at most 32,768 tokens.
        margin: How far each token may move. At 0, L bounds the derivative at `mu`.
        queries: For cross-attention, queries that stay fixed while the context moves.
        seconds: Skip a method that would take longer on two cores. The estimate depends on shapes
            alone. If only the product of norms is left, a warning gives the cost.
        gibibytes: Likewise for memory.

    Returns:
        The natural logarithm: a float, or under `jit`, `vmap` and `grad` an array. It is `inf` if
        no method gives a bound.

    Raises:
        NotCovered: For a layer of your own that declares no constants, or if no method that covers
            the model is affordable.

    Examples:
        >>> import math
        >>> from measureformer.core import Attention
        >>> running_mean = Attention.from_matrices([[0.0]], [[1.0]]).replace(causal=True)
        >>> mu = Measure([0.0, 1.0], positions=[0, 1])
        >>> round(math.exp(log_local_lipschitz(running_mean, mu, margin=0.1)), 6)
        1.5
    """
    margin, limit = read_number(margin, "margin"), _limit(seconds, gibibytes)
    _require_covered(model, mu, queries)
    if any_declares(model):
        return _number(least([_computing()(log_moving_constant)], model, mu, margin, queries))
    prices, model = _prices(model, mu, queries), _reading(model, queries)
    methods: list[_Method] = []
    price = prices.quadratic(1)
    if is_concrete(margin) and margin == 0:
        price = prices.slopes()
        methods += [_at_the_centre] * price.within(limit)
    elif price.within(limit):
        boldness = (3.0, 0.8, 0.25) if prices.quadratic(3).within(_extra(limit)) else (0.8,)
        methods.append(functools.partial(_by_quadratic_form, boldness))
    if all(map(_duhamel.covers, walk.leaves(model))) and prices.duhamel().within(_extra(limit)):
        methods.append(_by_duhamel)
    return _least(methods, log_norm_product, price.refusal(limit), model, mu, margin, queries)


def output_distance(
    model: Layer,
    mu: Measure,
    *,
    margin: Any,
    metric: Metric = "winf",
    freeze: Sequence[int] | None = None,
    queries: Measure | None = None,
    radius: float = math.inf,
    seconds: float = 300.0,
    gibibytes: float = 4.0,
) -> Any:
    """Bound W1 between the output at `mu` and at any measure within `margin` of it. Proven.

    Under "winf" the bound is the most that the Jacobian can do, plus a bound on the remainder from
    one ellipsoid for each token. It holds for the mean distance of each output token from its own
    place, and so also position by position. `probes.attack` finds the matching lower bound.

    Under "w1" a sliver of mass can go any distance, so only `log_lipschitz` applies. That is finite
    on a ball, or if a norm comes before every attention, and it is seldom tight. For the layers of
    `stable` it is finite everywhere and small, and it serves under both metrics.

    Args:
        model: Any composition of this library's layers.
        mu: The cloud.
        margin: The distance, or a vector of distances, which then share most of the work.
        metric: Under "winf" each token moves by at most `margin`, and keeps its weight. Under "w1"
            mass may move, split, appear and vanish in any way that costs at most `margin`.
        freeze: Indices of atoms that do not move.
        queries: For cross-attention, queries that stay fixed while the context moves.
        radius: Under "w1", a ball about the origin that holds both measures.
        seconds: As in `log_local_lipschitz`.
        gibibytes: Likewise.

    Returns:
        The distance, in the shape of `margin`; `inf` if nothing is known.

    Raises:
        NotCovered: For a layer of your own that declares no constants, or if no method that covers
            the model is affordable.

    Examples:
        >>> from measureformer.core import Linear
        >>> round(output_distance(Linear([[3.0]]), Measure([0.0, 1.0]), margin=0.1, freeze=[0]), 6)
        0.15
    """
    require_choice(metric, "metric", ("winf", "w1"))
    _require_covered(model, mu, queries)
    limit, margins, free = _limit(seconds, gibibytes), _margins(margin), unfrozen(mu, freeze)
    if metric == "w1":
        with _computing():
            radius = read_number(radius, "radius", infinite=True)
            found = _scaled(margins, log_w1_constant(model, mu, queries, radius))
    elif any_declares(model):
        with _computing():
            found = _by_constant(log_moving_constant, free, model, mu, margins, queries)
    else:
        prices, passes, methods = _prices(model, mu, queries), len(margins), list[_Method]()
        exact = prices.ellipsoids(passes, exact=True).within(limit)
        price = prices.ellipsoids(passes, exact=exact)
        if price.within(limit):
            whole = exact and prices.jacobian().within(Price(seconds - price.seconds, gibibytes))
            methods.append(functools.partial(_by_ellipsoids, free, exact, whole))
        fallback = functools.partial(_by_constant, log_norm_product, free)
        model, refusal = _reading(model, queries), price.refusal(limit)

        def at(margins: Array) -> Array:
            return _least(methods, fallback, refusal, model, mu, margins, queries)

        if len(margins) == 1 or is_concrete(model, mu, margins, queries):
            found = at(margins)
        else:  # One margin's overflow must not spoil another's derivative.
            found = jax.vmap(at)(margins[:, None])[:, 0]
    return _number(found if _is_vector(margin) else found[0])


def certified_margin(
    model: Layer,
    mu: Measure,
    *,
    metric: Metric = "winf",
    freeze: Sequence[int] | None = None,
    radius: float = math.inf,
    seconds: float = 300.0,
    gibibytes: float = 4.0,
) -> Any:
    """Return a distance from `mu` within which a classifier keeps its label. Proven.

    A classifier holds its logits in row 0 of its output, as one that ends in `Pool` and a head
    does. `probes.flip` finds the matching upper bound: a move that does change the label. The
    margin is that of the model in exact arithmetic, which bfloat16 can be far from.

    Args:
        model: Any composition of this library's layers.
        mu: The cloud.
        metric: As in `output_distance`. Under "w1", and with the layers of `stable`, the logits
            must come from a pooled token: that of a `Pool` or of `stable.Potentials`.
        freeze: Indices of atoms that do not move.
        radius: Under "w1", a ball about the origin that holds both measures.
        seconds: As in `log_local_lipschitz`. With more time, a tighter method may be taken.
        gibibytes: Likewise.

    Returns:
        The margin; 0 at a tie, or if nothing is known.

    Raises:
        NotCovered: As `output_distance` does.

    Examples:
        >>> from measureformer.core import Linear, Pool, Transformer
        >>> sign_of_mean = Transformer(Pool(), Linear([[1.0, -1.0]]))
        >>> round(certified_margin(sign_of_mean, Measure([1.0, 3.0])), 4)
        2.0
    """
    require_choice(metric, "metric", ("winf", "w1"))
    _require_covered(model, mu)
    limit, free = _limit(seconds, gibibytes), unfrozen(mu, freeze)

    @_computing()
    def negated(model: Layer, mu: Measure, radius: Array) -> Array:
        if not any_declares(model):
            found = _margin_by_rules(model, mu, radius, metric, free, limit)
        elif metric == "w1":
            found = margin_in_w1(model, mu, radius)
        else:
            found = margin_of_each_token(model, mu, _log_share(mu, free))
        return library(found).where(found > 0, -found, math.inf)

    # Where nothing is proven, `least` makes the derivative 0 rather than NaN.
    found = least([negated], model, mu, read_number(radius, "radius", infinite=True))
    return _number(library(found).where(found < 0, -found, 0))


def _margin_by_rules(
    model: Layer, mu: Measure, radius: Array, metric: Metric, free: np.ndarray, limit: Price
) -> Array:
    prices = _prices(model, mu)
    exact = prices.ellipsoids(2, exact=True).within(limit)
    price = prices.ellipsoids(2 * (metric == "winf"), exact=exact and metric == "winf")
    if not price.within(limit):
        raise NotCovered(price.refusal(limit))
    graph = Graph.of(model, mu, keep_first=True)
    xp = library(graph.weights)
    if metric == "w1":
        log_constant = log_w1_constant(model, mu, None, radius, of_lead=True)
        return logit_gaps(graph)[0].min() * xp.exp(-log_constant)
    passes = max(k for k in range(2, 41) if prices.ellipsoids(k, exact=exact).within(limit))
    rtol = 1e-6 if prices.ellipsoids(1, exact=False).seconds < 0.05 else 0.01
    scout = None
    if xp is np and passes == 2 and not exact:
        scout = Graph.of(model, mu, keep_first=True, dtype=np.float32)
    return largest_margin(graph, free, exact=exact, passes=passes, rtol=rtol, scout=scout)


def require_affordable(
    model: Layer, mu: Measure, *, margins: int, seconds: float, gibibytes: float
) -> None:
    """Raise `NotCovered` unless `output_distance` would take a tight method at so many margins."""
    _require_covered(model, mu)
    limit, price = _limit(seconds, gibibytes), _prices(model, mu).ellipsoids(margins, exact=False)
    if not price.within(limit):
        raise NotCovered(price.refusal(limit))


def _limit(seconds: float, gibibytes: float) -> Price:
    limits = {"seconds": seconds, "gibibytes": gibibytes}
    return Price(*(as_number(value, name, infinite=True) for name, value in limits.items()))


def _extra(limit: Price) -> Price:
    return limit._replace(seconds=min(limit.seconds, _EXTRA_SECONDS))


def _require_covered(model: Layer, mu: Measure, queries: Measure | None = None) -> None:
    require_rules(model)
    require_measure(mu)
    require_measure(mu if queries is None else queries, "queries")


def _prices(model: Layer, mu: Measure, queries: Measure | None = None) -> Prices:
    shapes = [cloud.points.shape for cloud in (mu, queries) if cloud is not None]
    return Prices(model, *map(int, np.max(shapes, axis=0)))


def _reading(model: Layer, queries: Measure | None) -> Layer:
    """At fixed queries, a model that ignores its context stays as still as the identity does."""
    return model if queries is None or walk.readers(model) else Transformer()


def _is_vector(margin: Any) -> bool:
    return isinstance(margin, Sequence) or np.ndim(margin) > 0


def _margins(margin: Any) -> Array:
    margins = [read_number(one, "margin") for one in (margin if _is_vector(margin) else [margin])]
    if not margins:
        raise ValueError("margin is empty; pass a number, or a vector of them.")
    return library_for(margins).asarray(margins)


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        yield


def _number(value: Array) -> Any:
    return float(value) if is_concrete(value) and not np.ndim(value) else differentiable_once(value)


def _least(tight: list[_Method], fallback: _Method, refusal: str, *arguments: Any) -> Any:
    """Run the tight methods and the product of norms, which covers fewer layers."""

    def or_nothing(*arguments: Any) -> Array:
        try:
            return fallback(*arguments)
        except NotCovered as reason:
            if not tight:
                raise NotCovered(f"{refusal} Without it: {reason}") from None
            return library_for(arguments).full(np.shape(arguments[2]), math.inf)

    model, _, _, queries = arguments
    methods = [or_nothing, *tight * (queries is None or bool(walk.readers(model)))]
    found = least([_computing()(method) for method in methods], *arguments)
    if not tight:
        warnings.warn(f"Only the product of norms was used. {refusal}", stacklevel=3)
    return _number(found)


def _at_the_centre(model: Layer, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    graph = Graph.of(model, mu, queries)
    xp, slope = library(graph.weights), largest(graph.by_columns(graph.slopes)) * graph.rounding
    return xp.where(graph.is_smooth, xp.log(slope), xp.inf)


def _by_quadratic_form(
    boldness: Sequence[float], model: Layer, mu: Measure, margin: Array, queries: Measure | None
) -> Array:
    graph = Graph.of(model, mu, queries, traced=margin)
    return library(graph.weights).log(QuadraticForms(graph).lipschitz(margin, boldness))


def _by_duhamel(model: Layer, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    graph = Graph.of(model, mu, queries, traced=margin)
    return library(graph.weights).log(_duhamel.lipschitz(graph, margin * graph.moving()))


def _by_ellipsoids(
    free: np.ndarray,
    exact: bool,
    whole: bool,
    model: Layer,
    mu: Measure,
    margins: Array,
    queries: Measure | None,
) -> Array:
    graph = Graph.of(model, mu, queries, traced=margins)
    xp, moving, weights = library(graph.weights), graph.moving(free), graph.output_weights
    ellipsoids = Ellipsoids(graph, moving, exact=exact)

    def mean_radius(shapes: Array) -> Array:
        return weights @ longest_axes(shapes)

    slope = mean_radius(ellipsoids.linear_at(graph.output)) if exact else 0.0
    if whole:
        blocks = graph.jacobian() * (moving[:, None] * weights[None])[:, :, None, None]
        slope = xp.minimum(slope, block_norm(blocks.swapaxes(0, 1)[None])[0])

    def distance(margin: Array) -> Array:
        return margin * slope + mean_radius(ellipsoids.run(margin[0], {})[1])

    found = in_blocks(distance, xp.asarray(margins), size=1) * graph.rounding
    return xp.where(margins == 0, 0, found)


def _by_constant(
    log_constant: _Method,
    free: np.ndarray,
    model: Layer,
    mu: Measure,
    margins: Array,
    queries: Measure | None,
) -> Array:
    log_share = _log_share(mu, free)

    def distance(margin: Array) -> Array:
        return _scaled(margin, log_constant(model, mu, margin[0], queries) + log_share)

    return in_blocks(distance, library_for(model, mu, margins, queries).asarray(margins), size=1)


def _log_share(mu: Measure, free: np.ndarray) -> Array:
    """Return the log of the mass that may move."""
    xp = library_for(mu)
    log_weights = xp.asarray(mu.log_weights, float)
    return log_sum(xp.where(free, log_weights, -math.inf)) - log_sum(log_weights)


def _scaled(margins: Array, log_constant: Array) -> Array:
    """Return margin · L, which is 0 at a margin of 0 whatever L is."""
    xp = library(margins, log_constant)
    known = (log_constant < math.inf) & (margins > 0)
    product = times(margins, exp(xp.where(known, log_constant, 0)))
    return xp.where(margins == 0, 0, xp.where(known, product, xp.inf))
