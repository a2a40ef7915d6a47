"""The search for the worst move within a margin: many starts, of which ever fewer climb on."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from measureformer import kernels
from measureformer._base import generator
from measureformer.core import Cloud, Measure
from measureformer.probes._ascent import Arena, Climb, Goal, Plan, Schedule, climb, grope
from measureformer.probes._checks import ball, movable_atoms, refuses_derivative
from measureformer.probes._distance import Pair, witnessed_distance, witnessed_margin
from measureformer.probes._maps import Calls, Map, finite_support, is_argument, support, widen
from measureformer.probes._moves import unit
from measureformer.probes._rounding import is_finite
from measureformer.probes._slivers import into_ball
from measureformer.probes._witness import spread

METRICS = ("winf", "w1")
REACH = 100  # without a ball, trips are at most this many times the cloud's width

_SLIVERS = 4
_DENSE = 2048  # the most atoms for which the search holds a number for every pair
_RIVALS = 16  # the most classes that are tried in the label's place
_COSTLY = 2e8  # tokens × weights, past which a thousand gradients take minutes
# Without restarts, a short trial chooses one start, and each margin goes on from the last.
_TRIAL, _SINGLE = Schedule(6, 4.0, 2.0), Schedule(12, 3.0, 0.5)


class Found(NamedTuple):
    """A pair within the margin, and its images on the reference kernel."""

    inputs: Pair
    outputs: Pair


class Search:
    """Attacks on one map at one measure. Each margin starts from the best moves of the last.

    Use it under `precise`. A search for a `flip` raises another class above the present label.
    """

    def __init__(
        self,
        key: jax.Array,
        f: Map,
        mu: Measure,
        *,
        metric: str,
        radius: float | None,
        freeze: Sequence[int] | None,
        restarts: int | None,
        flip: bool = False,
    ) -> None:
        if metric not in METRICS:
            raise ValueError(f"Unknown metric {metric!r}; choose from {list(METRICS)}.")
        if restarts is not None and not (isinstance(restarts, int | np.integer) and restarts >= 0):
            raise ValueError(f"restarts must be 0 or a positive integer, but got {restarts!r}.")
        self.rng, self.metric, self.call = generator(key), metric, Calls(f)
        self.radius = ball(mu, None if radius == math.inf else radius, needed=False)
        self.movable, self.mu = movable_atoms(mu, freeze), widen(mu)
        self.cloud, self.spread = Cloud.with_padding(self.mu), spread(mu)
        self.tokens = np.flatnonzero(self.movable)
        self.slivers = _SLIVERS if metric == "w1" else 0
        self.image = self.call.on_reference(self.mu)
        self.differentiable = self.call.traceable
        if restarts is None:
            is_costly = self.differentiable and _work(f, mu) > _COSTLY
            restarts = 0 if is_costly else 32 if mu.points.size <= 128 else 8
        self.restarts = restarts
        outputs = finite_support(self.image)
        self.label: int | None
        self.label, self.rivals = _classes(self.image) if flip else (None, [0])
        self.reweights = not flip and self._changes_weights()
        labels = outputs.positions
        apart = labels is not None and len(np.unique(labels, axis=0)) == len(labels)
        self.matches = not flip and len(outputs) <= _DENSE and not (apart and metric == "winf")
        self.leaders: list[Climb] = []

    def furthest(self, margin: float, *, fresh: bool) -> tuple[float, Found]:
        """Return the move found within `margin` that moves the output most, and by how much."""
        leaders = self.explore(margin, fresh=fresh)
        ranked = [self._judged(leader, margin) for leader in leaders[:1]]
        distance = ranked[0][0]
        # A score pairs each output with its namesake. That bounds W1 from above, so if the two
        # agree, no better score is needed.
        if abs(distance - leaders[0].score) > 0.01 * distance:
            if fresh and self.matches and self.differentiable and distance > 0:
                starts = [leader.plan for leader in leaders[:2]] + list(self._together(2))
                starts += self._spread_out(self.restarts // 4)
                leaders = leaders + self._race(starts, margin, 0.05 * distance)
            ranked += [self._judged(leader, margin) for leader in leaders[1:]]
        order = sorted(range(len(ranked)), key=lambda k: -ranked[k][0])
        if order[0]:
            self.leaders = [leaders[order[0]], *self.leaders[:2]]
        return ranked[order[0]]

    def explore(self, margin: float, *, fresh: bool = True) -> list[Climb]:
        """Return the best climbs within `margin`, by their scores."""
        starts = [leader.plan for leader in self.leaders]
        if not self.restarts:
            # Which class is nearest depends on the margin, so a flip chooses again.
            if not starts or (fresh and self.label is not None):
                starts = [self._climb(starts + self._starts(margin, 1), margin, _TRIAL)[0].plan]
            self.leaders = self._climb(starts[:1], margin, _SINGLE)
            return self.leaders
        if fresh:
            count = max(1, self.restarts // 2) if starts else 2 * self.restarts
            starts += self._starts(margin, count)
        self.leaders = self._race(starts, margin)[:3]
        return self.leaders

    def realise(self, before: Measure, move: np.ndarray, margin: float) -> Found:
        """Make a pair of a move, within `margin` despite rounding."""
        start, slack = np.asarray(before.points), 1e-9
        while True:
            target = start + max(1 - slack, 0) * move
            pair = before, before.replace(points=target)
            if witnessed_margin(pair, self.metric, exact=False) <= margin:
                break
            slack *= 4
        before, after = jax.device_put(pair)
        return Found(
            (before, after), (self.call.on_reference(before), self.call.on_reference(after))
        )

    def _judged(self, leader: Climb, margin: float) -> tuple[float, Found]:
        found = self.realise(leader.before, leader.move, margin)
        if not is_finite(support(found.outputs[1])):
            return 0.0, Found((self.mu, self.mu), (self.image, self.image))
        return witnessed_distance(found.outputs), found

    def _race(self, starts: list[Plan], margin: float, temperature: float = 0.0) -> list[Climb]:
        """Give every start a few long steps, the better ones more, and the best a fine finish."""
        climbs = self._climb(starts, margin, Schedule(7, 4.0, 1.0), temperature)
        better, best = max(2, len(starts) // 4), max(1, len(starts) // 16)

        def advance(count: int, schedule: Schedule) -> None:
            plans = [found.plan for found in climbs[:count]]
            climbs[:count] = self._climb(plans, margin, schedule, temperature)

        advance(better, Schedule(16, 2.0, 0.2))
        vary = self._other_slivers if self.slivers else self._reversals
        if self.slivers or self.label is None:
            variants = vary(climbs[0].plan, len(starts) // 4)
            climbs += self._climb(variants, margin, Schedule(12, 2.0, 0.2), temperature)
            climbs.sort(key=lambda found: -found.score)
        advance(best, Schedule(40, 0.7, 0.02))
        return _best_first(climbs)[: better + 1]

    def _reversals(self, plan: Plan, count: int) -> list[Plan]:
        """Reverse all of a move, which a linear map could not tell from it, and parts of it."""
        shares = np.r_[1, self.rng.uniform(0.1, 0.5, count)]
        flips = self.rng.random((len(shares), len(self.movable))) < shares[:, None]
        return [plan._replace(shifts=np.where(f[:, None], -1, 1) * plan.shifts) for f in flips]

    def _other_slivers(self, plan: Plan, count: int) -> list[Plan]:
        """Keep the slivers' ends, and draw their sources anew: no gradient can change a source."""
        points, plans = self.cloud.points, []
        ends = points[plan.sources] + plan.trips
        for _ in range(count + 1):
            gaps = np.linalg.norm(ends[:, None] - points[self.tokens][None], axis=2)
            ranks = np.minimum(self.rng.geometric(0.6, self.slivers), len(self.tokens)) - 1
            sources = self.tokens[np.argsort(gaps)[np.arange(self.slivers), ranks]]
            plans.append(plan._replace(sources=sources, trips=ends - points[sources]))
        return plans

    def _climb(
        self, plans: list[Plan], margin: float, schedule: Schedule, temperature: float = 0.0
    ) -> list[Climb]:
        """Ascend from each plan, and return the climbs best first."""
        mass = self.cloud.weights[self.tokens].sum()
        reach = REACH * max(self.spread, margin / mass if self.slivers else margin)
        reach = reach if self.radius is None else 2 * self.radius
        arena = Arena(self.mu, self.movable, float(margin), self.radius or math.inf, float(reach))
        goal = Goal(self.label, float(temperature) if self.matches else None, self.reweights)
        if self.differentiable:
            try:
                # A large cloud keeps its own kernel, whose gradient takes less memory.
                with kernels.reference(len(self.movable) <= _DENSE):
                    return _best_first(climb(self.call.f, arena, goal, plans, schedule))
            except Exception as error:
                if not refuses_derivative(error):
                    raise
                self.differentiable = False
        return _best_first([grope(self._score, arena, plan, schedule, self.rng) for plan in plans])

    def _score(self, rival: int, after: Measure) -> float:
        image = self.call.on_reference(after)
        if not is_finite(support(image)):
            return -math.inf
        if self.label is not None:
            return logits(image)[rival] - logits(image)[self.label]
        return witnessed_distance((self.image, image))

    def _changes_weights(self) -> bool:
        points = self.cloud.points + 1e-3 * self.spread * self._noise()
        nearby = self.call.on_reference(self.mu.replace(points=jax.device_put(points)))
        return not np.array_equal(nearby.log_weights, self.image.log_weights)

    def _starts(self, margin: float, count: int) -> list[Plan]:
        starts = list(self._together(1)) + self._spread_out(
            max(1, count // (1 + bool(self.slivers)))
        )
        if self.label is not None:
            starts += [self._plan(0 * self._noise(), rival=rival) for rival in self.rivals]
        if self.slivers:
            starts += self._single_atoms(margin, starts[-1], count)
            starts += self._far_slivers(margin, count)
        return starts

    def _spread_out(self, count: int) -> list[Plan]:
        """Every atom goes its own random way."""
        return [self._plan(unit(self._noise())) for _ in range(count)]

    def _together(self, count: int) -> Iterator[Plan]:
        """All atoms go one way, or away from their centre, so that none takes another's place."""
        points = self.cloud.points
        yield self._plan(unit(self._noise()[self.tokens[:1]]) + 0 * points)
        if count > 1:
            yield self._plan(unit(points - self.cloud.weights @ points + 1e-9 * self._noise()))

    def _single_atoms(self, margin: float, dense: Plan, count: int) -> list[Plan]:
        """Spend the whole budget on one atom, trying first those that a dense move leans on."""
        rates = self._climb([dense], margin, Schedule(4, 1.0, 1.0))[0].rates[self.tokens]
        plans = []
        for token in self.tokens[np.argsort(-rates)[: 2 * count]]:
            shifts = unit(self._noise()) * (np.arange(len(self.movable)) == token)[:, None]
            plans.append(self._plan(shifts)._replace(shifts=shifts))
        climbs = self._climb(plans, margin, Schedule(3, 2.0, 2.0))
        return [found.plan for found in climbs[: max(1, count // 2)]]

    def _far_slivers(self, margin: float, count: int) -> list[Plan]:
        """Try many destinations with one sliver each, and then the best of them together."""
        still, shares = np.zeros_like(self.cloud.points), np.eye(self.slivers)[0]
        plans = [self._plan(still)._replace(shares=shares) for _ in range(4 * count)]
        plans = [found.plan for found in self._climb(plans, margin, Schedule(3, 2.0, 1.0))]
        best = (plans * self.slivers)[: self.slivers]
        joint = plans[0]._replace(
            shares=np.full(self.slivers, 1 / self.slivers),
            trips=np.array([plan.trips[0] for plan in best]),
            sources=np.array([plan.sources[0] for plan in best]),
        )
        return [joint, *plans[: max(1, count // 2)]]

    def _plan(self, directions: np.ndarray, rival: int | None = None) -> Plan:
        """Move the atoms equally far in these directions, with idle slivers bound anywhere."""
        if self.slivers:
            weights = self.cloud.weights * self.movable
            directions = directions * (weights / weights.sum())[:, None]
        sources, trips = np.zeros(self.slivers, int), np.zeros((self.slivers, self.cloud.dim))
        for k in range(self.slivers):
            sources[k], trips[k] = self._trip()
        if rival is None:
            rival = int(self.leaders[0].plan.rival) if self.leaders else self.rivals[0]
        return Plan(directions, np.zeros(self.slivers), trips, sources, np.int64(rival))

    def _trip(self) -> tuple[int, np.ndarray]:
        """Draw a source and a trip. Most go to the edge, where attention is sharpest."""
        points, rng = self.cloud.points, self.rng
        source, way = rng.choice(self.tokens), unit(rng.normal(size=self.cloud.dim))
        if rng.random() < 0.25:
            return source, self.spread * 10 ** rng.uniform(-2, 0) * way
        if rng.random() < 0.5:
            way = unit(unit(points[source]) + 0.1 * way)
        if self.radius is None:
            return source, self.spread * REACH ** rng.random() * way
        end = into_ball(self.radius * rng.uniform(0.5, 2) * way, self.radius)
        if self.cloud.positions is None and rng.random() < 0.75:
            source = self.tokens[np.argmin(np.linalg.norm(points[self.tokens] - end, axis=1))]
        return source, end - points[source]

    def _noise(self) -> np.ndarray:
        return self.rng.normal(size=self.cloud.points.shape) * self.movable[:, None]


def logits(image: Measure) -> np.ndarray:
    """Return a classifier's answer."""
    return np.asarray(image.points, float)[0]


def _work(f: Map, mu: Measure) -> int:
    """Count the tokens times the weights that `f` holds or closes over."""
    if mu.points.size < 1024:  # too few to be worth a trace
        return 0
    held = jax.tree.leaves(f) if is_argument(f) else jax.make_jaxpr(lambda mu: f(mu))(mu).consts
    return len(mu.points) * sum(map(np.size, held))


def _classes(image: Measure) -> tuple[int, list[int]]:
    """Return the label, and the classes that come nearest to it."""
    if len(logits(image)) < 2:
        raise ValueError(
            "A classifier holds two or more logits in row 0 of its output, but f gives one. For a "
            "single score s, return the logits (s, 0)."
        )
    label, *rivals = np.argsort(-logits(image), kind="stable").tolist()
    return label, rivals[:_RIVALS]


def _best_first(climbs: list[Climb]) -> list[Climb]:
    return sorted(climbs, key=lambda found: -found.score)
