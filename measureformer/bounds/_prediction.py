"""The largest margin at which the ellipsoids prove that a classifier keeps its label."""

from typing import NamedTuple

import jax
import numpy as np

from measureformer.bounds._arrays import Array, length, library, repeat, slack, tiny
from measureformer.bounds._ellipsoids import Ellipsoids, Stage
from measureformer.bounds._graph import Graph
from measureformer.bounds._numbers import largest

# A remainder that is a share ρ of the move is taken to exceed its quadratic part by this times ρ.
_CUBIC = 4.0


def contrasts(logits: Array) -> Array:
    """Return the matrix that takes logits to the present label's lead over each rival."""
    xp, classes = library(logits), len(logits)
    if classes < 2:
        raise ValueError(
            "A classifier holds two or more logits in row 0 of its output, but this model gives "
            "one number. End it with a head, such as mf.Linear.init(key, dim=d, out_dim=2)."
        )
    eye, label = xp.eye(classes, dtype=logits.dtype), logits.argmax()
    return eye[label][None] - eye[(label + xp.arange(1, classes)) % classes]


def logit_gaps(graph: Graph) -> tuple[Array, Array]:
    """Return the label's lead over each rival, less rounding, and that lead's gradient in row 0."""
    logits = graph.output.tokens.points[0]
    rows = contrasts(logits)
    rounding = 2 * (graph.rounding - 1) * largest(graph.output.tokens.terms[0])
    return rows @ logits - rounding, rows


class _Test:
    """Whether a margin passes, for a model at its tokens."""

    def __init__(self, graph: Graph, free: np.ndarray, *, exact: bool) -> None:
        self.gaps, rows = logit_gaps(graph)
        xp, moving = library(rows), graph.moving(free)
        first_row = xp.arange(graph.output.shape[0]) == 0
        self._gradients = dict(graph.pull(first_row[:, None, None] * rows[None]))
        self._rounding, self._ellipsoids = graph.rounding, Ellipsoids(graph, moving, exact=exact)
        self.slopes = moving @ length(self._gradients[graph.input]) * graph.rounding

    def excess(self, margin: Array) -> tuple[Array, list[Stage]]:
        """Return the largest share of a gap that a move could use up, less 1."""
        stages, _ = self._ellipsoids.run(margin.astype(self.gaps.dtype), self._gradients)
        remainder = sum(stage.charges for stage in stages) * self._rounding
        return largest((margin * self.slopes + remainder) / self.gaps) - 1, stages


class _Search(NamedTuple):
    proven: Array
    failed: Array
    trial: Array
    spare: Array  # passes, which may go below 0 while they fail
    has_passed: Array


def largest_margin(
    graph: Graph, free: np.ndarray, *, exact: bool, passes: int, rtol: float, scout: Graph | None
) -> Array:
    """Search for the margin in about so many passes. Only one that has passed is returned.

    Args:
        graph: The classifier at its tokens.
        free: Which rows may move.
        exact: As in `Ellipsoids`.
        passes: How many to make, unless the search settles sooner.
        rtol: When it has settled.
        scout: The same graph in float32, for a first pass that only guides the search; or None.
    """
    test = _Test(graph, free, exact=exact)
    xp, gaps, slopes, excess = library(test.gaps), test.gaps, test.slopes, test.excess
    rtol = max(rtol, slack(gaps))

    def step(search: _Search) -> _Search:
        over, stages = excess(search.trial)
        proven = xp.where(over < 0, search.trial, search.proven)
        failed = xp.where(over < 0, search.failed, search.trial)
        guess = _forecast(stages, search.trial, slopes, gaps, proven, failed)
        # A forecast is off by more the further it reaches, and it is better to fall short.
        guess = guess * xp.exp(-0.01 * abs(xp.log(guess / search.trial)) - rtol / 4)
        middle = xp.sqrt(xp.where(proven > 0, proven, failed / 256)) * xp.sqrt(failed)
        # After a failure, a forecast that is wild or falls far short is worse than bisection.
        trusted = (over < 0) | ((over < 10) & (guess > middle))
        # The used share grows at least in proportion, so this step mends a failure for certain.
        is_certain = (over >= 0) & (over < 1e6) & ((over < 0.02) | (search.spare <= 0))
        guess = xp.where(is_certain, search.trial / (1 + 1.1 * over + rtol), guess)
        trusted = (trusted | is_certain) & (proven * (1 - rtol) <= guess) & (guess < failed)
        return _Search(proven, failed, xp.where(trusted, guess, middle), search.spare - 1, over < 0)

    def is_done(search: _Search) -> Array:
        has_settled = ~(search.trial > search.proven * (1 + rtol))
        return has_settled | (search.has_passed & (search.spare <= 0))

    def solve(*_: object) -> Array:
        linear = xp.clip((gaps / (slopes + tiny(slopes))).min(), 0, tiny(slopes) ** -0.25)
        search = _Search(0 * linear, linear, 1e-4 * linear, xp.asarray(passes), xp.asarray(False))
        if scout is not None:
            # Much below this margin, float32's floors would outweigh the remainders.
            near = np.clip(np.float64(5e-5), search.trial, 1e-2 * linear)
            _, stages = _Test(scout, free, exact=exact).excess(near)
            guess = _forecast(stages, near, slopes, gaps, search.proven, linear)
            search = search._replace(trial=xp.maximum(0.98 * guess, search.trial), spare=passes - 1)
        return repeat(step, search, passes + 3, is_done).proven

    if xp is np:
        margin = solve()
    else:  # The derivative is that of the root, by the implicit function theorem.
        margin = jax.lax.custom_root(
            lambda margin: excess(margin)[0],
            0 * gaps[0],
            solve,
            lambda g, y: y / g(xp.ones_like(y)),
        )
    return xp.where((gaps > 0).all(), margin, 0)


def _forecast(
    stages: list[Stage], margin: Array, slopes: Array, gaps: Array, low: Array, high: Array
) -> Array:
    """Guess the largest margin from one pass, with a cubic in the place of each remainder."""
    xp = library(margin)

    def fits(ratios: Array) -> Array:
        used, lossy = ratios[:, None] * (margin * slopes)[None], ratios
        for stage, following in zip(stages, [*stages[1:], *stages[-1:]], strict=True):
            size = (stage.lossy * lossy + stage.exact * ratios) / (stage.lossy + stage.exact)
            cubic = _CUBIC * stage.error / (following.lossy + following.exact)
            error = size**2 * (1 + cubic * size) / (1 + cubic)
            used = used + error[:, None] * stage.charges[None]
            fresh = xp.minimum(stage.error / following.lossy, 1)
            lossy = (1 - fresh) * lossy + fresh * error
        return (used < gaps[None]).all(1)

    def narrow(ends: Array) -> Array:
        grid = xp.linspace(ends[0], ends[1], 65)
        count = xp.clip(fits(xp.exp(grid)).sum(), 1, 64)
        return xp.stack([grid[count - 1], grid[count]])

    ends = xp.log(xp.stack([xp.where(low > 0, low, 1e-6 * high), high]) / margin)
    return margin * xp.exp(repeat(narrow, ends, 5)[0])
