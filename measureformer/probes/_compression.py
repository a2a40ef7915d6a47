"""What a map loses when its context is reduced to a few weighted atoms."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import bounds
from measureformer._base import (
    FITTED,
    PROVEN,
    REFERENCE,
    WITNESSED,
    Result,
    axes,
    require_key,
    require_sizes,
    tick_at,
    track,
)
from measureformer.core import Attention, Cloud, Layer, Measure, require_measure, walk
from measureformer.probes._checks import require_host
from measureformer.probes._compression_heads import Cached, read_heads
from measureformer.probes._distance import bracket
from measureformer.probes._maps import Calls, Map, finite_support, precise, widen
from measureformer.probes._scaling import distinct_sizes
from measureformer.sampling import as_indices
from measureformer.sampling import find_clusters as find_cells
from measureformer.sampling import merge_clusters as merge

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {
    "quantized": WITNESSED,
    "unweighted": FITTED,
    "most attended": "#CC79A7",
    "uniform": REFERENCE,
}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Compression(Result):
    """How far a map's output moves when its context has fewer atoms.

    Attributes:
        sizes: The numbers of atoms m, `[k]`.
        errors: For each method, the measured error at each size, averaged over the repeats.
            The methods are "quantized", "unweighted" (the same atoms with equal weights),
            "uniform" (a random subsample) and "most attended". Those with " per head" appended
            choose each head's m keys apart.
        spread: The true output's mean distance from its own mean, to compare errors with.
        log_bound: The logarithm of a proven bound on `errors["quantized"]`, `[k]`, or None.
        metric: "pointwise", the mean distance that a query's image moves, or "w1".
        warnings: What was left out and why, and whether the bound is vacuous, as sentences.
    """

    sizes: np.ndarray
    errors: dict[str, np.ndarray]
    spread: float
    log_bound: np.ndarray | None
    metric: str
    warnings: tuple[str, ...] = ()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each method's error, and the bound, on logarithmic axes."""
        from matplotlib.ticker import LogLocator, NullFormatter

        ax = axes(ax)
        for method, errors in self.errors.items():
            shared = method.removesuffix(" per head")
            style = "o-" if shared == method else "s--"
            ax.plot(self.sizes, errors, style, color=_COLOURS[shared], label=method, markersize=4)
        largest = max(errors.max() for errors in self.errors.values())
        if self.log_bound is not None and largest > 0:
            # A bound far above the errors would flatten them, so the legend gives its size.
            if self.log_bound.max() < math.log(30 * largest):
                ax.plot(self.sizes, np.exp(self.log_bound), color=PROVEN, label="proven bound")
            else:
                exponent = self.log_bound.max() / math.log(10)
                ax.plot([], [], color=PROVEN, label=f"proven bound: up to $10^{{{exponent:.1f}}}$")
        ax.set_xscale("log")
        tick_at(ax, self.sizes)
        if largest > 0:
            ax.set_yscale("log", nonpositive="mask")
            if np.ptp(np.log10(ax.get_ylim())) < 2.5:
                ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                ax.yaxis.set_major_formatter("{x:g}")
                ax.yaxis.set_minor_formatter(NullFormatter())
        error = "W1 error of the output" if self.metric == "w1" else "mean error at the queries"
        ax.set(xlabel="atoms m", ylabel=error)
        ax.legend(
            frameon=False,
            fontsize="small",
            ncols=2,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.18),
        )
        return ax


def compression(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    sizes: Iterable[int] | None = None,
    queries: Measure | None = None,
    keep: Any = None,
    repeats: int = 4,
) -> Compression:
    """Measure the output error when `mu` is quantized, beside simpler ways to use fewer tokens.

    For a layer, only the context shrinks, and the error is Σ wᵢ |Γ(μ, xᵢ) − Γ(ν, xᵢ)| at fixed
    queries. For any other callable it is W1(f(μ), f(ν)). Errors are measured, in float64.

    A layer that holds one attention is compressed where that attention reads its tokens, after any
    norm. It also gets the proven bound L · W1(μ, ν), with L from `bounds.log_hull_lipschitz`, and
    is compressed head by head: each head merges the keys that these queries score alike.

    Args:
        key: A random key.
        f: A layer that does not read positions, or any callable from a Measure to a Measure.
        mu: The context.
        sizes: The numbers of atoms; by default n/32, ..., n/2, as if n were at most 1,024.
        queries: For a layer, the fixed queries; `mu` by default.
        keep: Atoms that quantization leaves alone. By default it is the token that receives most
            attention, in each head for the per-head methods.
        repeats: Random draws at each size.

    Returns:
        Each method's error at each size, and the bound.
    """
    require_measure(mu)
    require_host("compression", key, f, mu, queries)
    require_key(key)
    require_sizes(repeats=repeats)
    if queries is not None:
        require_measure(queries, "queries")
    parts = _parts(f, queries)
    with precise():
        mu = widen(mu).replace(positions=None)
        queries = mu if queries is None else widen(queries)
        kept = None if keep is None else as_indices(keep, len(mu.points))
        if [type(part) for part in parts] == [Attention]:
            trial: _Trial = _AttentionTrial(f, mu, queries, kept)
        else:
            trial = _Trial(f, mu, queries, kept)
        checked = _checked_sizes(sizes, len(Cloud.of(mu)), len(trial.keep))
        errors: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(checked)))
        distances = np.zeros(len(checked))
        for row, repeat in track(list(np.ndindex(len(checked), repeats)), "compression"):
            draw = jax.random.fold_in(jax.random.fold_in(key, checked[row]), repeat)
            measured, distance = trial.run(draw, checked[row], checked[-1])
            for method, error in measured.items():
                errors[method][row] += error / repeats
            distances[row] += distance / repeats
        log_bound, warnings = trial.certify(distances)
    return Compression(
        sizes=np.array(checked),
        errors=dict(sorted(errors.items())),
        spread=trial.spread,
        log_bound=log_bound,
        metric="pointwise" if isinstance(f, Layer) else "w1",
        warnings=tuple(warnings),
    )


class _Trial:
    """The methods that serve any map: each replaces the measure that goes in."""

    def __init__(self, f: Any, mu: Measure, queries: Measure, keep: jax.Array | None) -> None:
        self.f, self.mu, self.queries = f, mu, queries
        self.keep = as_indices((), 1) if keep is None else keep
        self._call: Callable[[Measure], Measure] = (
            (lambda nu: _attend(f, nu, queries)) if isinstance(f, Layer) else Calls(f)
        )
        self._truth = finite_support(self._call(mu))
        points, weights = self._truth.points, self._truth.weights
        self.spread = float(weights @ np.linalg.norm(points - weights @ points, axis=1))

    def run(self, key: jax.Array, size: int, capacity: int) -> tuple[dict[str, float], float]:
        """Return each method's error, and an upper bound on W1(μ, quantized)."""
        first, second = jax.random.split(key)
        cells = find_cells(first, self.mu.points, self.mu.log_weights, self.keep, size, capacity)
        quantized = merge(self.mu, cells, capacity)
        lots = np.asarray(jax.random.uniform(second, self.mu.log_weights.shape))
        contexts = {
            "quantized": quantized,
            "unweighted": _unweighted(quantized),
            "uniform": _best(self.mu, lots, size, capacity),
        }
        moves = np.asarray(self.mu.points) - np.asarray(quantized.points)[np.asarray(cells)]
        distance = np.exp(np.asarray(self.mu.log_weights)) @ np.linalg.norm(moves, axis=1)
        return {name: self.error(self._call(nu)) for name, nu in contexts.items()}, distance

    def error(self, image: Measure) -> float:
        """Compare an output with the true one."""
        truth, output = self._truth, finite_support(image)
        if isinstance(self.f, Layer):
            return float(truth.weights @ np.linalg.norm(output.points - truth.points, axis=1))
        return float(np.mean(bracket(truth, output)))

    def certify(self, distances: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        """Return the logarithm of the bound at each size, and the warnings."""
        return None, [
            "The bound, the most-attended tokens and the per-head methods are left out: they need "
            "a layer that holds exactly one Attention."
        ]


class _AttentionTrial(_Trial):
    """The further methods, and the bound, for a layer that holds one attention."""

    def __init__(self, f: Any, mu: Measure, queries: Measure, keep: jax.Array | None) -> None:
        split = walk.split(f, mu, queries)
        assert split is not None
        attention, context, asking = split
        self._layer, self._attention = walk.holding_context(f), attention
        self._heads = read_heads(attention, context, asking)
        self._received = np.asarray(self._heads.received)
        if keep is None:
            keep = jnp.asarray([self._received.sum(axis=0).argmax()], jnp.int32)
            self._keep_by_head = self._received.argmax(axis=1)[:, None].astype(np.int32)
        else:
            self._keep_by_head = np.tile(keep, (len(self._received), 1))
        super().__init__(self._layer, context, queries, keep)

    def run(self, key: jax.Array, size: int, capacity: int) -> tuple[dict[str, float], float]:
        """Return each method's error, and an upper bound on W1(μ, quantized)."""
        first, second = jax.random.split(key)
        errors, distance = super().run(first, size, capacity)
        attended = _best(self.mu, self._received.sum(axis=0), size, capacity)
        errors["most attended"] = self.error(self._call(attended))
        quantized = self._heads.quantize(second, self._keep_by_head, size, capacity)
        for method, heads in {
            "quantized": quantized,
            "unweighted": _unweighted(quantized),
            "most attended": _best(self._heads.atoms, self._received, size, capacity),
        }.items():
            cached = Cached(self._attention, heads)
            image = _attend(
                walk.replace(self._layer, self._attention, cached), self.mu, self.queries
            )
            errors[f"{method} per head"] = self.error(image)
        return errors, distance

    def certify(self, distances: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
        """Return the logarithm of the bound at each size, and the warnings."""
        try:
            # Means of tokens lie in their hull, so the certificate needs no margin.
            log_constant = bounds.log_hull_lipschitz(self.f, self.mu, queries=self.queries)
        except ValueError as error:
            return None, [f"The bound is left out. {error}"]
        with np.errstate(divide="ignore"):
            log_bound = log_constant + np.log(distances)
            if log_bound.min() <= np.log(self.spread):
                return log_bound, []
        return log_bound, ["The bound is vacuous: at every size it exceeds the output's spread."]


_attend = jax.jit(lambda layer, mu, queries: layer(mu, queries))


def _parts(f: Any, queries: Measure | None) -> list[Layer]:
    if not isinstance(f, Layer):
        if queries is not None:
            raise ValueError("queries needs f to be a layer; or fix them: lambda mu: f(mu, eta).")
        return []
    parts = walk.readers(f)
    if walk.reads_positions(f):
        raise ValueError(
            "A merged atom has no position, but this layer pools by position, is causal or "
            "windowed, or has a position encoding. Probe "
            "attention.replace(causal=False, window=None, encoding=None) instead."
        )
    return parts


def _checked_sizes(sizes: Iterable[int] | None, n: int, kept: int) -> list[int]:
    if sizes is None:
        sizes = [size for k in range(1, 6) if (size := min(n, 1024) >> k) > kept]
    given = distinct_sizes(sizes)
    if not given or min(given) <= kept or max(given) > n:
        raise ValueError(
            f"sizes must exceed the {kept} kept atoms and not the {n} that mu has, but got {given}."
        )
    return given


@jax.jit
def _unweighted(mu: Measure) -> Measure:
    equal = jnp.where(jnp.isneginf(mu.log_weights), -jnp.inf, jnp.zeros_like(mu.log_weights))
    return mu.replace(log_weights=jax.nn.log_softmax(equal))


def _best(mu: Measure, scores: np.ndarray, size: int, capacity: int) -> Measure:
    """Keep the `size` atoms of highest score with their own weights, in a measure or a stack."""
    log_weights = np.asarray(mu.log_weights)
    order = np.argsort(np.where(log_weights > -np.inf, -scores, np.inf))[..., :capacity]
    log_weights = np.take_along_axis(log_weights, order, axis=-1)
    log_weights[..., size:] = -np.inf
    log_weights -= np.logaddexp.reduce(log_weights, axis=-1, keepdims=True)
    points = np.take_along_axis(np.asarray(mu.points), order[..., None], axis=-2)
    return mu.replace(points=jax.device_put(points), log_weights=jax.device_put(log_weights))
