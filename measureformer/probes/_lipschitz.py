"""The local Lipschitz constant of a map of measures, with a witness."""

from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import require_key, require_sizes
from measureformer.core import Cloud, Measure, require_measure
from measureformer.probes._checks import (
    USE_SLOPE,
    ball,
    differentiating,
    movable_atoms,
    require_host_map,
)
from measureformer.probes._distance import POWERS
from measureformer.probes._maps import (
    Map,
    apply_reference,
    as_pytree,
    finite_support,
    precise,
    support,
    widen,
    with_dtype,
)
from measureformer.probes._moves import Move, Particles, best_first
from measureformer.probes._particles import default_tries
from measureformer.probes._slivers import Slivers, into_ball
from measureformer.probes._witness import Witness, confirm, spread

_MOVES = {"w1": ("particle", "split", "teleport", "ghost"), "w2": ("particle", "split")}


def lipschitz(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    metric: Literal["w1", "w2"] = "w1",
    moves: Literal["particle", "split", "teleport", "ghost"] = "particle",
    radius: float | None = None,
    freeze: Sequence[int] | None = None,
    tries: int | None = None,
) -> Witness:
    """Find the small change of `mu` that moves `f(mu)` furthest: a witnessed lower bound.

    Derivatives find the move, with no Jacobian ever formed, and exact transport in float64
    confirms it on a real pair. Each kind of move includes the one before it:

    - "particle" moves atoms whole: the usual perturbation of tokens.
    - "split" moves a sliver of one atom a short way.
    - "teleport" moves a sliver of one atom anywhere in the ball.
    - "ghost" adds a sliver anywhere in the ball, and moves it a short way.

    It runs on the host. Under `jax.jit`, `jax.vmap` or `jax.grad`, use `slope`.

    Positions stay fixed, and measures that have them are compared position by position. If `mu`
    lies on a kink of `f`, as a token at 0 does for a ReLU, the search also starts just beside it.

    Args:
        key: A random key.
        f: Any map from a Measure to a Measure that JAX can differentiate. For one side of
            cross-attention, fix the other: `lambda mu: layer(mu, eta)`.
        mu: Where to probe.
        metric: "w1", or "w2" for particle and split moves.
        moves: The kind of move.
        radius: Keep the pair in this ball about the origin. Teleports and ghosts need a ball,
            and take the smallest that holds `mu` by default.
        freeze: Indices of atoms that may not move.
        tries: How many tokens to try one by one, after screening them all. By default that is
            every token if n ≤ 32 or n·d ≤ 2048, and otherwise 24.

    Examples:
        One token at 4 and fifteen at -4 give n - 1 in W1, and its root in W2.

        >>> import measureformer as mf
        >>> layer = mf.Attention.from_matrices([[-1.0]], [[1.0]])
        >>> mu = mf.Measure([4.0] + 15 * [-4.0])
        >>> witness = lipschitz(jax.random.key(0), layer, mu)
        >>> round(witness.ratio, 1), witness.token
        (15.0, 0)
    """
    if moves not in _MOVES.get(metric, ()):
        raise ValueError(
            f"Got metric={metric!r} and moves={moves!r}; the moves for each metric are {_MOVES}."
        )
    found = witnesses(key, f, mu, [moves], metric=metric, radius=radius, freeze=freeze, tries=tries)
    return found[moves]


def witnesses(
    key: jax.Array,
    f: Map,
    mu: Measure,
    kinds: Sequence[str],
    *,
    metric: str = "w1",
    radius: float | None = None,
    freeze: Sequence[int] | None = None,
    tries: int | None = None,
) -> dict[str, Witness]:
    """Run `lipschitz` for several kinds of move, narrowest first, at the cost of the last alone."""
    require_measure(mu)
    require_host_map("lipschitz", f, mu, key, radius, instead=USE_SLOPE)
    require_key(key)
    f, power, widest = as_pytree(f), POWERS[metric], kinds[-1]
    movable = movable_atoms(mu, freeze)
    radius = ball(mu, radius, needed=widest in ("teleport", "ghost"))
    tries = default_tries(*mu.points.shape) if tries is None else tries
    require_sizes(tries=tries)
    tries = min(tries, int(movable.sum()))
    screened = bool(tries < movable.sum())
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))

    def witness(start: Measure, move: Move, moves: str) -> Witness:
        ratio, pair = confirm(f, start, move, power=power, radius=radius, ghost=moves == "ghost")
        return Witness(
            ratio=ratio,
            derivative=move.rate,
            token=move.token,
            metric=metric,
            moves=moves,
            radius=radius,
            screened=screened and (metric, moves) != ("w2", "particle"),
            mu=pair[0],
            nu=pair[1],
        )

    def best(start: Measure, first: Witness, others: list[Move]) -> Witness:
        if _agrees(first):
            return first
        # The best lead fell short of its promise, so a lesser one may overtake it.
        rivals = [witness(start, move, first.moves) for move in others if move.rate > first.ratio]
        return max([first, *rivals], key=lambda found: found.ratio)

    def search(start: Measure, dtypes: list[type]) -> dict[str, Witness]:
        slivers = Slivers(f, start, movable, rng)
        for dtype in dtypes:
            particles = Particles(f, with_dtype(start, dtype), movable, rng)
            leads = _search(slivers, particles, metric, widest, radius, tries)
            firsts = [witness(start, leads[moves][0], moves) for moves in kinds]
            if all(map(_agrees, firsts)):
                break
        return {first.moves: best(start, first, leads[first.moves][1:4]) for first in firsts}

    with precise(), differentiating("lipschitz"):
        wide = widen(mu)
        image = finite_support(apply_reference(f, wide))
        found = search(wide, _precisions(mu, movable, widest))
        if _on_a_kink(f, wide, image, movable, rng):
            for start in _beside(wide, movable, radius, rng):
                for moves, rival in search(start, [jnp.float64]).items():
                    found[moves] = _better(found[moves], rival)
    return found


def _on_a_kink(
    f: Map, mu: Measure, image: Cloud, movable: np.ndarray, rng: np.random.Generator
) -> bool:
    """Whether three tiny moves that cancel have effects that do not, as no derivative allows."""
    moves = rng.normal(size=(3, *mu.points.shape)) * movable[:, None]
    length = 1e-9 * max(spread(mu), 1e-3 * np.abs(np.asarray(mu.points)).max())
    effects = []
    for move in length * (moves - moves.mean(axis=0)):
        nearby = support(apply_reference(f, mu.replace(points=mu.points + move)))
        if nearby.points.shape != image.points.shape:
            return True
        effects.append(nearby.points - image.points)
    rounding = 1e-14 * np.abs(image.points).max()
    return bool(np.abs(sum(effects)).max() > 1e-3 * np.abs(effects).max() + rounding)


def _beside(
    mu: Measure, movable: np.ndarray, radius: float | None, rng: np.random.Generator
) -> Iterator[Measure]:
    """Yield measures next to `mu` on opposite sides, and more of them if a search is cheap."""
    points = np.asarray(mu.points)
    for _ in range(int(np.clip(256 // points.size, 1, 16))):
        move = 1e-6 * spread(mu) * rng.normal(size=points.shape)
        for target in points + move, points - move:
            target = np.where(movable[:, None], into_ball(target, radius), points)
            yield mu.replace(points=jnp.asarray(target))


def _better(first: Witness, rival: Witness) -> Witness:
    """The witness of higher ratio. In a near tie, the first whose derivative bears it out."""
    needed = 1.002 if _agrees(first) or not _agrees(rival) else 0.998
    return rival if rival.ratio > needed * first.ratio else first


def _agrees(witness: Witness) -> bool:
    return abs(witness.ratio - witness.derivative) <= 0.005 * witness.derivative


def _precisions(mu: Measure, movable: np.ndarray, moves: str) -> list[type]:
    """float32 halves the cost of a large search, but saturated attention can mislead it."""
    large = mu.points.size > 1024 and moves == "particle"
    lightest = Cloud.with_padding(mu).weights[movable].min()
    resolved = mu.points.dtype != jnp.float64 and lightest > 1e-10
    return [jnp.float32, jnp.float64] if large and resolved else [jnp.float64]


def _search(
    slivers: Slivers,
    particles: Particles,
    metric: str,
    widest: str,
    radius: float | None,
    tries: int,
) -> dict[str, list[Move]]:
    """The most promising moves of each kind up to the widest, best first."""
    if metric == "w2":
        leads = {"particle": [particles.in_w2()]}
        if widest == "split":
            splits = slivers.split(particles.in_w1(tries), 2)
            leads["split"] = best_first(leads["particle"] + splits)
        return leads
    leads = {"particle": particles.in_w1(tries)}
    if widest != "particle":
        leads["split"] = slivers.split(leads["particle"], 1)
    if widest in ("teleport", "ghost") and radius is not None:
        leads["teleport"] = slivers.teleport(leads["split"], radius)
        if widest == "ghost":
            leads["ghost"] = slivers.ghost(leads["teleport"], radius)
    return leads
