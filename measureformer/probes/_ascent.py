"""Projected gradient ascent on a move of finite size, compiled once for every margin.

A move is held in units of the margin. Under "winf" each atom's shift has length at most 1. Under
"w1" the shifts are weighted by mass, and their lengths share a budget of 1 with a few slivers. A
sliver weighs what its share can pay to carry, so it grows lighter as it goes further.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from measureformer.core import Measure
from measureformer.probes._maps import Map, checked, compiled, with_dtype
from measureformer.probes._particles import lengths, normalised

_LEAST_SHARE = 1e-12  # an idle sliver keeps this much, and so a gradient that says where to go
_MOST_OF_AN_ATOM = 0.999
_SCALINGS = 12  # Sinkhorn iterations in each step, from the potential of the step before


class Plan(NamedTuple):
    """A move of n atoms and k slivers, where k is 0 under "winf"."""

    shifts: Any  # [n, d]
    shares: Any  # [k], of the budget
    trips: Any  # [k, d], in the points' own units
    sources: Any  # [k], the atoms that the slivers leave
    rival: Any  # the class to raise, in a search for a flip


class Arena(NamedTuple):
    """Where a move may go."""

    mu: Measure
    movable: Any  # [n]
    margin: Any
    radius: Any  # inf if there is no ball
    reach: Any  # the longest trip


class Goal(NamedTuple):
    """What a move is scored on. A field that is None is left out of the compiled code."""

    label: Any = None  # the class to leave; otherwise the score is the outputs' distance
    image: Measure | None = None  # f before the move, unless it must be recomputed at each step
    temperature: Any = None  # of the matching between outputs; at 0 each keeps its namesake


class Climb(NamedTuple):
    """The best step of an ascent."""

    score: Any
    plan: Plan
    before: Measure
    after: Measure
    rates: Any  # [n], the score's gradient in each atom's shift, by length


@compiled
def climb(f: Map, arena: Arena, goal: Goal, plan: Plan, steps: Any, first: Any, last: Any) -> Climb:
    """Take steps that shrink from `first` to `last`, and keep the best.

    A step that loses is taken all the same: insisting on a gain would stop at every kink.
    """
    f = with_dtype(f, jnp.float64)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def score(free: tuple[Any, ...], potential: Any) -> tuple[jax.Array, Any]:
        before, after = _pair(arena, Plan(*free, *plan[3:]))
        image = checked(f, after)
        if goal.label is not None:
            return image.points[0, plan.rival] - image.points[0, goal.label], potential
        origin = checked(f, before) if goal.image is None else goal.image
        weights = (origin if goal.image is None else image).weights
        paired = functools.partial(_paired, origin.points, weights, image)
        if goal.temperature is None:
            return paired(potential)
        matched = functools.partial(_matched, origin.points, weights, image, goal.temperature)
        return lax.cond(goal.temperature > 0, matched, paired, potential)

    def step(count: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        free, momentum, potential, best = state
        free = _project(arena, Plan(*free, *plan[3:]))[:3]
        (value, potential), slopes = score(free, potential)
        slopes, potential = jax.tree.map(_finite_part, (slopes, potential))
        sound = jnp.isfinite(value)
        best = _choose(sound & (value > best[0]), (value, free, lengths(slopes[0])), best)
        heading = _heading(arena, free, slopes)
        momentum = jax.tree.map(lambda old, new: 0.4 * old + 0.6 * new, momentum, heading)
        size = first * (last / first) ** (count / jnp.maximum(steps - 2, 1))
        ahead = jax.tree.map(lambda x, way: x + size * way, free, momentum)
        # Where f overflows or is undefined, go halfway back.
        back = jax.tree.map(lambda x, safe: (x + safe) / 2, free, best[1])
        return _choose(sound, ahead, back), momentum, potential, best

    still = jax.tree.map(jnp.zeros_like, plan[:3])
    potential = jnp.zeros(0 if goal.temperature is None else _output_count(f, arena, goal, plan))
    best = jnp.array(-jnp.inf, float), (still[0], still[1], plan.trips), lengths(still[0])
    value, free, rates = lax.fori_loop(0, steps, step, (plan[:3], still, potential, best))[-1]
    found = Plan(*free, *plan[3:])
    return Climb(value, found, *_pair(arena, found), rates)


def _output_count(f: Map, arena: Arena, goal: Goal, plan: Plan) -> int:
    image = goal.image or jax.eval_shape(lambda: checked(f, _pair(arena, plan)[0]))
    return image.points.shape[0]


def _pair(arena: Arena, plan: Plan) -> tuple[Measure, Measure]:
    """Return the measures before and after a move. Slivers are the last atoms of both."""
    mu, sources = arena.mu, plan.sources
    if not len(sources):
        return mu, mu.replace(points=mu.points + arena.margin * plan.shifts)
    weights = jnp.where(arena.movable, mu.weights, 1)
    siblings = jnp.sum(sources[:, None] == sources[None], axis=1)
    budgets = arena.margin * (plan.shares + _LEAST_SHARE)
    trips = jnp.maximum(lengths(plan.trips), 1e-12 * arena.reach)
    masses = jnp.minimum(budgets / trips, _MOST_OF_AN_ATOM * weights[sources] / siblings)
    taken = jnp.zeros_like(weights).at[sources].add(masses)
    rows = jnp.concatenate([jnp.arange(len(weights)), sources])
    before = mu.replace(
        points=mu.points[rows],
        log_weights=jnp.append(mu.log_weights + jnp.log1p(-taken / weights), jnp.log(masses)),
        positions=None if mu.positions is None else mu.positions[rows],
    )
    moves = jnp.concatenate([arena.margin * plan.shifts / weights[:, None], plan.trips])
    return before, before.replace(points=before.points + moves)


def _project(arena: Arena, plan: Plan) -> Plan:
    """Bring a move within the margin and then the ball, which can only shorten it."""
    points, shifts = arena.mu.points, plan.shifts * arena.movable[:, None]

    def confined(starts: jax.Array, moves: jax.Array) -> jax.Array:
        moves = _at_most(moves, arena.reach)
        outside = lengths(starts + moves)[:, None] > arena.radius
        return jnp.where(outside, _at_most(starts + moves, arena.radius) - starts, moves)

    if len(plan.sources):
        costs = _onto_budget(jnp.append(lengths(shifts), jnp.maximum(plan.shares, 0)))
        shifts = normalised(shifts) * costs[: len(points), None]
        trips = confined(points[plan.sources], plan.trips)
        plan = plan._replace(shares=costs[len(points) :], trips=trips)
        unit = arena.margin / jnp.where(arena.movable, arena.mu.weights, 1)[:, None]
    else:
        shifts, unit = _at_most(shifts, 1), arena.margin
    return plan._replace(shifts=confined(points, unit * shifts) / unit * arena.movable[:, None])


def _onto_budget(costs: jax.Array) -> jax.Array:
    """Project onto the costs that sum to at most 1."""
    levels = (jnp.cumsum(jnp.sort(costs, descending=True)) - 1) / jnp.arange(1, len(costs) + 1)
    return jnp.maximum(costs - jnp.maximum(levels.max(), 0), 0)


def _heading(arena: Arena, free: tuple[Any, ...], slopes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Scale the gradient so that a step of 1 changes each part of the move by about its size."""
    (shifts, shares, trips), (pull, gain, turn) = free, slopes
    pull = pull * arena.movable[:, None]
    if not len(shares):
        return normalised(pull), gain, turn
    costs, rates = jnp.append(lengths(shifts), shares), jnp.append(lengths(pull), jnp.abs(gain))
    spent = costs.sum()
    portions = costs / jnp.where(spent > 0, spent, 1)
    rate = jnp.maximum(portions @ rates, rates.max() / 4)
    scale = jnp.where(spent > 0, portions @ portions, 1) / jnp.where(rate > 0, rate, 1)
    return scale * pull, scale * gain, 0.5 * lengths(trips)[:, None] * normalised(turn)


def _paired(points: Any, weights: Any, image: Measure, potential: Any) -> tuple[jax.Array, Any]:
    """The cost of sending each output to its namesake, which is W1 for a short move."""
    # If f reweights its atoms, mass that an atom gains has come about this far.
    haul = lengths(points - (weights @ points)[None])
    moved = image.weights @ lengths(image.points - points)
    return moved + lax.stop_gradient(haul) @ jnp.abs(image.weights - weights), potential


def _matched(
    points: Any, weights: Any, image: Measure, temperature: Any, potential: Any
) -> tuple[jax.Array, Any]:
    """An estimate of W1 by Sinkhorn's iteration, for moves so long that outputs trade places."""
    centre = lax.stop_gradient(weights @ points)[None]
    x, y = points - centre, image.points - centre
    squares = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(y**2, axis=1)[None] - 2 * x @ y.T
    costs = jnp.sqrt(jnp.maximum(squares, 1e-6 * temperature**2))
    a, b, fixed = lax.stop_gradient((weights + 1e-100, image.weights + 1e-100, costs))
    logits = jnp.log(a)[:, None] + (potential[:, None] - fixed) / temperature
    allowed: Any = True
    if image.positions is not None:
        labels = image.positions.reshape(len(y), -1)
        allowed = jnp.all(labels[:, None] == labels[None], axis=-1)
    logits = jnp.where(allowed, logits, -jnp.inf)
    kernel = allowed * jnp.exp(jnp.maximum(logits - logits.max(axis=0, keepdims=True), -200))

    def rescale(_: Any, scaling: jax.Array) -> jax.Array:
        return a / (kernel @ (b / (scaling @ kernel)))

    scaling = lax.fori_loop(0, _SCALINGS * (1 + 7 * ~potential.any()), rescale, jnp.ones_like(a))
    potential = potential + temperature * jnp.log(scaling)
    origins = scaling[:, None] * kernel / (scaling @ kernel)[None]
    # The potential charges for whatever mass the iteration has not yet balanced.
    arrivals = jnp.sum(origins * (costs - potential[:, None]), axis=0)
    return image.weights @ arrivals + weights @ potential, potential


def _at_most(vectors: jax.Array, length: Any) -> jax.Array:
    sizes = lengths(vectors)[:, None]
    return jnp.where(sizes > length, vectors * (length / sizes), vectors)


def _finite_part(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _choose(condition: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), first, second)
