"""Projected gradient ascent on a move of finite size, compiled once for every margin.

A move is held in units of the margin. Under "winf" each atom's shift has length at most 1. Under
"w1" the shifts are weighted by mass, and their lengths share a budget of 1 with a few slivers. A
sliver weighs what its share can pay to carry, so it grows lighter as it goes further.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from measureformer._base import Frozen, static
from measureformer.core import Measure
from measureformer.probes._maps import Map, checked, compiled, with_dtype
from measureformer.probes._particles import lengths, normalised

_LEAST_SHARE = 1e-12  # an idle sliver keeps this much, and so a gradient that says where to go
_MOST_OF_AN_ATOM = 1 - 1e-6
_BATCH = 16  # starts in one call of the compiled code, which takes them one after another
_GUESSES = 2  # without derivatives, calls of f in the place of each step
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


class Goal(Frozen):
    """What a move is scored on. A field that is None is left out of the compiled code."""

    label: Any = None  # the class to leave; otherwise the score is the outputs' distance
    temperature: Any = None  # of the matching between outputs; at 0 each keeps its namesake
    reweights: bool = static(False)  # whether f changes weights as the points move


class Schedule(NamedTuple):
    """Steps that shrink from `first` to `last`, as shares of the margin."""

    steps: Any
    first: Any
    last: Any


class Climb(NamedTuple):
    """The best step of an ascent."""

    score: Any
    plan: Plan
    before: Measure
    after: Measure
    rates: Any  # [n], the score's gradient in each atom's shift, by length

    @property
    def move(self) -> np.ndarray:
        """Each atom's shift."""
        return np.asarray(self.after.points) - np.asarray(self.before.points)


def climb(f: Map, arena: Arena, goal: Goal, plans: list[Plan], schedule: Schedule) -> list[Climb]:
    """Ascend from each plan."""
    climbs = []
    for start in range(0, len(plans), _BATCH):
        batch = plans[start : start + _BATCH]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *(batch * _BATCH)[:_BATCH])
        found = jax.device_get(_climb_each(f, arena, goal, stacked, len(batch), schedule))
        climbs += [jax.tree.map(operator.itemgetter(k), found) for k in range(len(batch))]
    return climbs


@compiled
def _climb_each(
    f: Map, arena: Arena, goal: Goal, plans: Plan, count: Any, schedule: Schedule
) -> Climb:
    def wide(mu: Measure) -> Measure:
        return with_dtype(checked(model, mu), jnp.float64)

    def one(k: Any, climbs: Climb) -> Climb:
        found = _climb(traced, arena, goal, jax.tree.map(operator.itemgetter(k), plans), schedule)
        return jax.tree.map(lambda each, new: each.at[k].set(new), climbs, found)

    model, traced = with_dtype(f, jnp.float64), jax.jit(wide)
    plan = jax.tree.map(operator.itemgetter(0), plans)
    like = Climb(0.0, plan, *_pair(arena, plan), plan.shifts[:, 0])
    empty = jax.tree.map(lambda x: jnp.zeros((_BATCH, *jnp.shape(x)), jnp.result_type(x)), like)
    return lax.fori_loop(0, count, one, empty)


def _climb(f: Map, arena: Arena, goal: Goal, plan: Plan, schedule: Schedule) -> Climb:
    """Keep the best step. One that loses is taken all the same, or every kink would be an end."""
    # Step -1 finds the outputs before the move, so that f is compiled in one place only.
    remembers = goal.label is None and not goal.reweights

    def with_parts(free: tuple[Any, ...]) -> Plan:
        return plan._replace(shifts=free[0], shares=free[1], trips=free[2])

    @functools.partial(jax.value_and_grad, has_aux=True)
    def score(free: tuple[Any, ...], count: Any, origin: Any, potential: Any) -> tuple[Any, Any]:
        before, after = _pair(arena, with_parts(free))
        image = f(after.replace(points=jnp.where(count < 0, before.points, after.points)))
        if goal.label is not None:
            lead = image.points[0, plan.rival] - image.points[0, goal.label]
            return lead, (origin, potential)
        start = image if remembers else f(before)
        origin = jnp.where(count < 0, image.points, origin) if remembers else start.points
        paired = functools.partial(_paired, origin, start.weights, image)
        if goal.temperature is None:
            value, potential = paired(potential)
        else:
            matched = functools.partial(_matched, origin, start.weights, image, goal.temperature)
            matches = (goal.temperature > 0) & (count >= 0)
            value, potential = lax.cond(matches, matched, paired, potential)
        return value, (origin, potential)

    def step(count: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        free, momentum, memory, best = state
        free = _project(arena, with_parts(free))[:3]
        (value, memory), slopes = score(free, count, *memory)
        slopes, memory = jax.tree.map(_finite_part, (slopes, memory))
        sound = jnp.isfinite(value)
        gains = sound & (value > best[0]) & (count >= 0)
        best = _choose(gains, (value, free, lengths(slopes[0])), best)
        heading = _heading(arena, free, slopes)
        momentum = jax.tree.map(lambda old, new: 0.4 * old + 0.6 * new, momentum, heading)
        size = first * (last / first) ** (count / jnp.maximum(steps - 2, 1))
        ahead = jax.tree.map(lambda x, way: x + size * way, free, momentum)
        # Where f overflows or is undefined, go halfway back.
        back = jax.tree.map(lambda x, safe: (x + safe) / 2, free, best[1])
        return _choose(sound, ahead, back), momentum, memory, best

    steps, first, last = schedule
    still = jax.tree.map(jnp.zeros_like, plan[:3])
    shape = jax.eval_shape(f, _pair(arena, plan)[0]).points.shape
    best = jnp.array(-jnp.inf, float), (still[0], still[1], plan.trips), lengths(still[0])
    state = plan[:3], still, (jnp.zeros(shape), jnp.zeros(shape[0])), best
    value, free, rates = lax.fori_loop(-int(remembers), steps, step, state)[-1]
    return Climb(value, with_parts(free), *_pair(arena, with_parts(free)), rates)


def grope(
    score: Callable[[int, Measure], float],
    arena: Arena,
    plan: Plan,
    schedule: Schedule,
    rng: np.random.Generator,
) -> Climb:
    """`climb` without derivatives, on the host: try random changes, and keep those that gain."""

    def judged(plan: Plan) -> Climb:
        plan, before, after = _settle(arena, plan)
        value = score(int(plan.rival), after)
        return jax.device_get(Climb(value, plan, before, after, rng.random(len(plan.shifts))))

    best = judged(plan)
    steps, first, last = schedule
    for size in np.geomspace(min(first, 2), min(last, 1), _GUESSES * (steps - 1)):
        shifts, shares, trips = best.plan[:3]
        (n, dim), k = shifts.shape, len(shares)
        # One atom or sliver at a time, whose gain the others cannot mask, or else all at once.
        rows = np.r_[np.flatnonzero(arena.movable), n + np.arange(k)]
        chosen = (np.arange(n + k) == rng.choice(rows)) | (rng.random() < 0.3)
        ways = size * chosen[:, None] * rng.normal(size=(n + k, dim)) / np.sqrt(dim)
        typical = np.linalg.norm(shifts, axis=1).max(initial=shares.max(initial=0)) or 1
        trial = judged(
            best.plan._replace(
                shifts=(1 + size / 4) * shifts + typical * ways[:n],
                shares=shares + size * chosen[n:] * rng.normal(size=k) / 4,
                trips=trips + np.linalg.norm(trips, axis=1, keepdims=True) * ways[n:] / 2,
            )
        )
        best = trial if trial.score > best.score else best
    return best


@jax.jit
def _settle(arena: Arena, plan: Plan) -> tuple[Plan, Measure, Measure]:
    plan = _project(arena, plan)
    return plan, *_pair(arena, plan)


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
    return scale * pull, scale * gain, 0.12 * lengths(trips)[:, None] * normalised(turn)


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
