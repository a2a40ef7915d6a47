"""Moves of finite size: the one that moves the output most, and the least that changes a label."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import numpy as np

from measureformer._base import REFERENCE, WITNESSED, Result, axes, require_not_negative
from measureformer.core import Cloud, Measure, require_measure
from measureformer.probes._checks import USE_BOUNDS, refuses_derivative, require_host_map
from measureformer.probes._descent import Crossing, descend
from measureformer.probes._distance import witnessed_distance, witnessed_margin
from measureformer.probes._maps import Calls, Map, precise
from measureformer.probes._search import REACH, Found, Search, logits

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST = 1e-12  # the shortest flip that is searched for, as a share of the cloud's width
_ROUNDS = 16


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attack(Result):
    """A real move of the tokens, and how far it moves the output. Both figures are witnessed.

    The pair is in float64, and may differ by less than float32 can resolve. Layers and `w1` keep
    that precision; run your own code on it inside `jax.enable_x64(True)`.

    Attributes:
        margin: The size of the move in `metric`, rounded up. It is inf if `flip` found no move.
        distance: W1(f(mu), f(nu)) by exact transport, rounded down.
        metric: "winf" or "w1".
        radius: The ball about the origin that holds the pair, if there is one.
        gradients: Whether the search followed gradients. If JAX cannot differentiate `f`, it tries
            random changes instead, and is much weaker in many dimensions.
        labels: From `flip`, the label before the move and after it.
        shares: From `flip` under "winf", each token's share of the gradient where the label
            changes, `[n]`. All tokens move equally far, and this says whose move does the work.
        reason: Why `flip` has no move to show, or None if it has one.
        mu: The measure before the move. Under "w1" it has four more atoms, at the end: slivers
            that are split from its own atoms, and still lie on them.
        nu: The measure after the move, with the same weights and positions.
    """

    margin: float
    distance: float
    metric: str
    radius: float | None
    gradients: bool
    labels: tuple[int, int] | None = None
    shares: np.ndarray | None = None
    reason: str | None = None
    mu: Measure = dataclasses.field(repr=False)
    nu: Measure = dataclasses.field(repr=False)

    def verify(self, f: Map) -> float:
        """Recompute the distance for `f` on this pair, by dense attention in float64."""
        with precise():
            require_host_map("Attack.verify", f, self.mu)
            call = Calls(f)
            return witnessed_distance((call.on_reference(self.mu), call.on_reference(self.nu)))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first two coordinates of the cloud and of its moves, magnified if small."""
        ax = axes(ax)
        before, after = Cloud.of(self.mu), Cloud.of(self.nu)
        weights, flat = before.weights, before.dim == 1
        x, y = (np.c_[c.points, weights] if flat else c.points[:, :2] for c in (before, after))
        costs = np.linalg.norm(after.points - before.points, axis=1)
        costs = costs * weights if self.metric == "w1" else costs
        shown = costs > 1e-3 * costs.max()
        starts, moves = x[shown], (y - x)[shown]
        longest = np.linalg.norm(moves, axis=1).max(initial=0)
        visible = 0.05 * np.ptp(x, axis=0).max()
        zoom = 10 ** math.floor(math.log10(visible / longest)) if 0 < longest < visible else 1
        ax.scatter(
            x[:, 0],
            x[:, 1],
            4 + 16 * weights / weights.max(),
            color=REFERENCE,
            alpha=0.5,
            linewidths=0,
        )
        if shown.any():
            label = "moves" if zoom == 1 else f"moves, magnified {zoom:,} times"
            ends = starts + float(zoom) * moves
            ax.plot(*np.stack([starts, ends]).transpose(2, 0, 1), color=WITNESSED, linewidth=1)
            ax.scatter(ends[:, 0], ends[:, 1], 8, color=WITNESSED, label=label)
            ax.legend(frameon=False)
        size = f"{self.margin:.3g} {'a token' if self.metric == 'winf' else 'in W1'}"
        title = f"A move of {size} moves the output by {self.distance:.3g}"
        if self.labels is not None:
            title = f"A move of {size} turns label {self.labels[0]} into {self.labels[1]}"
        ax.set(
            xlabel="coordinate 0",
            ylabel="weight" if flat else "coordinate 1",
            title="No move was found that changes the label" if self.reason else title,
        )
        return ax


def attack(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    margin: float,
    metric: Literal["winf", "w1"] = "winf",
    radius: float | None = None,
    freeze: Sequence[int] | None = None,
    restarts: int | None = None,
) -> Attack:
    """Find the move within `margin` that moves `f(mu)` furthest in W1: a witnessed lower bound.

    Projected gradient ascent from many starts finds the move, and exact transport in float64
    confirms it. Positions stay fixed, and measures that have them are compared position by
    position. It runs on the host, so call it outside `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        key: A random key.
        f: Any map from a Measure to a Measure. If JAX cannot differentiate it, a weaker search
            only calls it. For one side of cross-attention, fix the other:
            `lambda mu: layer(mu, eta)`.
        mu: The tokens.
        margin: How far they may move.
        metric: Under "winf" each token moves by at most `margin`. Under "w1" `margin` is a budget
            of mass times distance, which whole atoms share with slivers that are split from them.
        radius: Keep the move in this ball about the origin. Without one, a W1 budget can carry a
            sliver any distance, and the search stops at 100 times the cloud's width.
        freeze: Indices of atoms that may not move.
        restarts: The effort, to which the number of starts is proportional. By default it is 8,
            or 32 for a cloud of at most 128 coordinates. At 0 a single path is followed, which is
            the default where tokens × weights exceed 2·10⁸.

    Examples:
        Squaring stretches the token at 3 most, so a W1 budget goes to that one.

        >>> import measureformer as mf
        >>> square, mu = lambda mu: mu.map(lambda x: x**2), mf.Measure([1.0, 3.0])
        >>> round(attack(jax.random.key(0), square, mu, margin=0.1).distance, 3)
        0.41
        >>> found = attack(jax.random.key(0), square, mu, margin=0.1, metric="w1", radius=4.0)
        >>> round(found.distance, 3), found.verify(square) == found.distance
        (0.7, True)
    """
    require_measure(mu)
    require_host_map("attack", f, mu, key, margin, radius, instead=USE_BOUNDS)
    require_not_negative(margin=margin)
    with precise():
        search = Search(key, f, mu, metric=metric, radius=radius, freeze=freeze, restarts=restarts)
        return furthest(search, float(margin))


def furthest(search: Search, margin: float, *, fresh: bool = True) -> Attack:
    """Run a search at one margin. Unless it is `fresh`, it only improves on earlier moves."""
    if margin == 0:
        return _standstill(search)
    distance, found = search.furthest(margin, fresh=fresh)
    return _attack(search, found, distance)


def flip(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    metric: Literal["winf", "w1"] = "winf",
    radius: float | None = None,
    freeze: Sequence[int] | None = None,
    restarts: int | None = None,
) -> Attack:
    """Find the least move that changes a classifier's label: a witnessed upper bound on its margin.

    The search of `attack` raises each of the 16 nearest classes against the label, at margins that
    close in on the least at which one overtakes it. The reference kernel confirms the new label in
    float64. `bounds.certified_margin` bounds the same margin from below.

    Without restarts, as on a large model, one path follows the label's boundary towards the tokens
    instead, in about a hundred gradients.

    Args:
        key: A random key.
        f: A classifier: a map whose output holds two or more logits in row 0. See `Pool`.
        mu: The tokens.
        metric: "winf" or "w1", as in `attack`.
        radius: Keep the move in this ball about the origin. Without one, a sliver that is sent far
            enough can often take over attention for almost no W1.
        freeze: Indices of atoms that may not move.
        restarts: The effort, as in `attack`.

    Returns:
        The attack, with the old and new labels in `.labels`. If no move within 100 times the
        cloud's width changed the label, `.margin` is inf, `.nu` is `.mu`, and `.reason` says so.

    Examples:
        >>> import measureformer as mf
        >>> found = flip(jax.random.key(0), mf.Pool(), mf.Measure([[3.0, 0.0], [1.0, 2.0]]))
        >>> round(found.margin, 3), found.labels
        (0.707, (0, 1))
    """
    require_measure(mu)
    instead = "or use bounds.certified_margin, which JAX can trace"
    require_host_map("flip", f, mu, key, radius, instead=instead)
    with precise():
        search = Search(
            key, f, mu, metric=metric, radius=radius, freeze=freeze, restarts=restarts, flip=True
        )
        assert search.label is not None
        size = max(search.spread, Cloud.of(mu).radius)
        most = REACH * size if search.radius is None else 2 * search.radius
        best = _least_flip(search, mu, most)
        if best is None:
            limit = f"{most:.3g} {'a token' if metric == 'winf' else 'in W1'}"
            reason = f"No move of up to {limit} was found that changes the label."
            labels = search.label, search.label
            still = _standstill(search)
            return dataclasses.replace(still, margin=math.inf, labels=labels, reason=reason)
        found, rates = best.found, best.rates * search.movable
        labels = search.label, int(logits(found.outputs[1]).argmax())
        has_shares = metric == "winf" and search.differentiable and rates.any()
        result = _attack(search, found, witnessed_distance(found.outputs))
        shares = rates / rates.sum() if has_shares else None
        return dataclasses.replace(result, labels=labels, shares=shares)


class _Flip(NamedTuple):
    margin: float
    found: Found
    rates: np.ndarray


def _least_flip(search: Search, mu: Measure, most: float) -> _Flip | None:
    """Grow the margin until the label changes, and then try ever nearer below the best so far."""
    first = logits(search.image)
    scale, gap = np.abs(first).max(), first[search.label] - first[search.rivals[0]]
    # The new label leads by enough to outlast float32, unless the old one did not.
    lead = min(1e-5 * scale, 1e-4 * gap) + 1e-13 * scale

    def flips(found: Found) -> bool:
        new = logits(found.outputs[1])
        return bool(np.isfinite(new).all() and new.max() - new[search.label] > lead)

    def shortened(before: Measure, move: Any, rates: Any, margin: float) -> _Flip | None:
        found, low, high = search.realise(before, move, margin), 0.0, 1.0
        if not flips(found):
            return None
        for _ in range(14):
            trial = search.realise(before, (middle := (low + high) / 2) * move, margin)
            low, high, found = (low, middle, trial) if flips(trial) else (middle, high, found)
        return _Flip(witnessed_margin(found.inputs, search.metric, exact=False), found, rates)

    def explored(margin: float, *, fresh: bool = True) -> _Flip | None:
        leader = search.explore(margin, fresh=fresh)[0]
        return shortened(leader.before, leader.move, leader.rates, margin)

    if path := _single_path(search, mu):
        for room in 1.001, 1.1:  # for float64 to see the boundary a little further off
            if best := shortened(search.mu, room * path.moves, path.rates, room * path.margin):
                return best

    margin = min(1e-2 * search.spread, most)
    while (best := explored(margin)) is None:
        if margin >= most:
            return None
        gained = (search.leaders[0].score + gap) / gap if gap else 0.0
        margin = min(margin * float(np.clip(1.1 / max(gained, 1e-3), 1.5, 10)), most)

    cut, fresh = 0.02, True
    for _ in range(_ROUNDS):
        if best.margin <= _LEAST * search.spread:
            break
        if better := explored(best.margin * (1 - cut), fresh=fresh):
            # A gain beyond the cut suggests that there is more to come.
            gain = 1 - better.margin / best.margin
            best, cut, fresh = better, min(1.5 * gain, 0.99), gain > 0.1
        elif cut > 0.002:
            cut, fresh = cut / 4, False
        else:
            break
    return best


def _single_path(search: Search, mu: Measure) -> Crossing | None:
    """Follow the boundary, if the search has no restarts and nothing confines the tokens."""
    if search.restarts or search.metric != "winf" or search.radius or not search.differentiable:
        return None
    assert search.label is not None
    try:
        return descend(search.call.f, mu, search.movable, search.label, search.rivals)
    except Exception as error:
        if not refuses_derivative(error):
            raise
        return None


def _attack(search: Search, found: Found, distance: float) -> Attack:
    return Attack(
        margin=witnessed_margin(found.inputs, search.metric),
        distance=distance,
        metric=search.metric,
        radius=search.radius,
        gradients=search.differentiable,
        mu=found.inputs[0],
        nu=found.inputs[1],
    )


def _standstill(search: Search) -> Attack:
    return _attack(search, Found((search.mu, search.mu), (search.image, search.image)), 0.0)
