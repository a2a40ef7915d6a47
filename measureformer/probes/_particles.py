"""The worst way to move a cloud's own atoms, from Jacobian products alone.

With J the Jacobian of the output points, v the output weights and w the input weights, the W1
constant is the largest Σᵢ vᵢ |Jᵢⱼ u| / wⱼ over tokens j and unit vectors u, and the W2 constant
is the spectral norm of diag(√v) J diag(1/√w).

The searches are pure JAX. Each loop takes its product with J in one place, since every further
place would compile the model again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from measureformer.core import Measure
from measureformer.probes._maps import Map, checked, compiled, with_dtype

_BASIS, _LEAST_BASIS, _MOST_PRODUCTS = 24, 14, 480  # of Lanczos iteration
_ROUNDS = (8, 4), (2, 80)  # how many tokens stay in the race, and the steps that each then gets
_OWN_STEPS, _OTHERS_STEPS, _HALVES = 10, 4, 4


def lengths(vectors: jax.Array) -> jax.Array:
    """The norm along the last axis, with a gradient of zero at zero."""
    squares = jnp.sum(vectors**2, axis=-1)
    return jnp.where(squares != 0, jnp.sqrt(jnp.where(squares != 0, squares, 1)), 0)


def normalised(vectors: jax.Array) -> jax.Array:
    """Scale the last axis to length 1. Zero stays zero."""
    sizes = lengths(vectors)[..., None]
    return vectors / jnp.where(sizes > 0, sizes, 1)


def total_shift(shifts: jax.Array, weights: jax.Array, power: Any = 1) -> jax.Array:
    """Σ weights · |shifts|^power / power, with a finite gradient at a shift of zero."""
    squares = jnp.sum(shifts**2, axis=1)
    counts = (squares != 0) & (weights > 0)
    return (
        jnp.sum(jnp.where(counts, weights * jnp.where(counts, squares, 1) ** (power / 2), 0))
        / power
    )


def default_tries(n: int, dim: int) -> int:
    """How many tokens to try one by one."""
    return n if n <= 32 or n * dim <= 2048 else 24


class Jacobian(NamedTuple):
    """The derivative of a map in the points of a measure, as products and never as a matrix."""

    linear: Any  # from the points' velocity to that of the output's points and log-weights
    output_weights: jax.Array
    haul: jax.Array  # if f reweights its atoms, mass that one gains has come about this far
    masses: jax.Array  # [n, 1], and 1 where an atom may not move
    movable: jax.Array  # [n, d]

    def shifts(self, velocity: jax.Array) -> jax.Array:
        """J velocity, with a last column for the change in weight."""
        points, gain = self.linear(jnp.where(self.movable, velocity, 0))
        return jnp.column_stack([points, self.haul * gain])

    def sweep(self, velocity: jax.Array, power: int, counted: Any = True) -> jax.Array:
        """The gradient of Σ v |J velocity|^power / power over the `counted` outputs, per mass."""
        pull = jax.grad(total_shift)(self.shifts(velocity), self.output_weights * counted, power)
        transpose = jax.linear_transpose(self.linear, velocity)
        (gradient,) = transpose((pull[:, :-1], self.haul * pull[:, -1]))
        return jnp.where(self.movable, gradient, 0) / self.masses


def linearize(f: Map, mu: Measure, movable: Any) -> Jacobian:
    """Differentiate `f` at `mu`. The result can itself be differentiated."""

    def outputs(points: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        image = checked(f, mu.replace(points=points))
        image = with_dtype(image, points.dtype)
        return (image.points, jnp.where(image.weights > 0, image.log_weights, 0)), image.weights

    (points, _), linear, weights = jax.linearize(outputs, mu.points, has_aux=True)
    haul = lengths(points - (weights @ points)[None])
    masses = jnp.where(movable, mu.weights, 1).astype(mu.points.dtype)[:, None]
    movable = jnp.broadcast_to(movable[:, None], mu.points.shape)
    return Jacobian(linear, weights, haul, masses, movable)


class Leads(NamedTuple):
    """For each token, a rate and a direction that reaches it. NaN marks a broken derivative."""

    rates: Any  # [n]
    directions: Any  # [n, d]

    def raised(self, slopes: jax.Array) -> "Leads":
        """By duality a sweep puts a floor under every token's rate, and points the way to it."""
        rates = lengths(slopes)
        higher = (rates > self.rates)[:, None]
        rates = jnp.maximum(self.rates, jnp.where(jnp.isfinite(rates), rates, jnp.nan))
        return Leads(rates, jnp.where(higher, normalised(slopes), self.directions))


class Noise(NamedTuple):
    """The random numbers of a search. A search on the host draws them without compiling."""

    start: Any  # [n, d]
    restarts: Any  # [jobs, d]
    signs: Any  # [steps, n]

    @classmethod
    def draw(cls, normal: Callable[[int], Any], n: int, dim: int) -> "Noise":
        """Cut them from one call of `normal`."""
        jobs, steps = 3 * sum(count for count, _ in _ROUNDS), _OWN_STEPS + _HALVES // 2
        flat, first, second = normal((n + jobs) * dim + steps * n), n * dim, (n + jobs) * dim
        parts = flat[:first], flat[first:second], flat[second:]
        return cls(parts[0].reshape(n, dim), parts[1].reshape(jobs, dim), parts[2].reshape(-1, n))


@compiled
def worst_in_w2(jacobian: Jacobian, noise: Noise, tolerance: Any) -> tuple[jax.Array, jax.Array]:
    """The top singular value and its unit vector `[n, d]`, by restarted Lanczos iteration."""
    roots, shape, dtype = jnp.sqrt(jacobian.masses), noise.start.shape, noise.start.dtype
    slots = jnp.arange(min(_BASIS, noise.start.size))

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, basis, projected, *_ = state
        k = count % len(slots)
        image = (roots * jacobian.sweep(basis[k].reshape(shape) / roots, 2)).ravel()
        column = basis @ image
        projected = projected.at[k].set(column).at[:, k].set(column)
        rest = image - column @ basis
        rest -= (basis @ rest) @ basis
        values, vectors = jnp.linalg.eigh(projected)
        value, leak = values[-1], lengths(rest)
        top = jnp.where(value > 0, normalised(vectors[:, -1] @ basis), basis[0])
        # A direction that the start barely holds takes some steps to show in the residual.
        settled = (leak * jnp.abs(vectors[k, -1]) <= tolerance * value) & (count >= _LEAST_BASIS)
        done = settled | ~(leak > 16 * jnp.finfo(dtype).eps * value)
        full = k == len(slots) - 1
        newest = jnp.where(full, top, normalised(rest))
        basis = jnp.where(full, 0, basis).at[(k + 1) % len(slots)].set(newest)
        value = jnp.where(jnp.isfinite(leak), value, jnp.nan)
        return count + 1, basis, jnp.where(full, 0, projected), value, top, done

    start = normalised(jnp.where(jacobian.movable, noise.start, 0).ravel())
    basis = jnp.where(slots[:, None] == 0, start[None], 0)
    state = 0, basis, jnp.zeros((len(slots),) * 2, dtype), jnp.zeros((), dtype), start, False
    *_, value, top, _ = lax.while_loop(lambda s: ~s[-1] & (s[0] < _MOST_PRODUCTS), step, state)
    return jnp.sqrt(jnp.maximum(value, 0)), top.reshape(shape)


def worst_in_w1(
    jacobian: Jacobian, noise: Noise, tries: Any, tolerance: Any, *, screened: bool
) -> Leads:
    """The best move of each of `tries` tokens. The others have a rate of -1."""
    floors = Leads(np.zeros(len(noise.start), noise.start.dtype), noise.start)
    priority = floors.rates
    if screened:
        floors, priority = _screen(jacobian, noise, worst_in_w2(jacobian, noise, 3e-2)[1])
    return _race_atoms(jacobian, floors, priority, noise, tries, tolerance)


@compiled
def _race_atoms(jacobian: Jacobian, *arguments: Any) -> Leads:
    def sweep(token: jax.Array, direction: jax.Array) -> jax.Array:
        velocity = jnp.zeros(jacobian.movable.shape, direction.dtype).at[token].set(direction)
        return jacobian.sweep(velocity, 1)

    return race(sweep, jacobian.movable[:, 0], *arguments)


def race(
    sweep: Callable[[jax.Array, jax.Array], jax.Array],
    entered: jax.Array,
    floors: Leads,
    priority: jax.Array,
    noise: Noise,
    tries: Any,
    tolerance: Any,
) -> Leads:
    """Climb on one token at a time, in the manner of Hager's estimate of a matrix 1-norm.

    Tokens with a positive `priority` go first, and then the highest floor says which to try next.
    Ever more ascent is then spent on ever fewer of them.

    Args:
        sweep: From a token and its direction to the gradient of its rate, a seminorm, as `[n, d]`.
        entered: Which tokens may be tried.
        floors: What is known already.
        priority: `[n]`.
        noise: Random numbers.
        tries: How many tokens to try.
        tolerance: The relative gain at which an ascent stops.
    """
    n, dim = floors.directions.shape
    # Only in low dimension can a few fresh starts find another local maximum in the direction.
    starts = 3 if 1 < dim <= 16 else 1
    jobs = [(r, k, s) for count, s in _ROUNDS for r in range(min(count, n)) for k in range(starts)]
    ranks, restarts, steps = jnp.array(jobs).T
    tries = jnp.minimum(tries, entered.sum())

    def ascend(token: Any, direction: Any, steps: Any, floors: Leads) -> tuple[Any, ...]:
        # Following the gradient of a seminorm on the unit sphere never descends.
        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            left, previous, direction, floors = state
            slopes = sweep(token, direction)
            rate = lengths(slopes[token])
            left = jnp.where(rate > previous * (1 + tolerance), left - 1, 0)
            direction = jnp.where(rate > 0, normalised(slopes[token]), direction)
            return left, rate, direction, floors.raised(slopes)

        state = steps, jnp.zeros((), direction.dtype), normalised(direction), floors
        return lax.while_loop(lambda state: state[0] > 0, step, state)[1:]

    def job(count: Any, state: tuple[Leads, Leads, jax.Array]) -> tuple[Leads, Leads, jax.Array]:
        best, floors, order = state
        heat, index = count < tries, jnp.maximum(count - tries, 0)
        untried = entered & (best.rates < 0)
        urgent = untried & (priority > 0)
        keys = jnp.where(urgent.any(), jnp.where(urgent, priority, -1), floors.rates)
        opens = ~heat & (ranks[index] == 0) & (restarts[index] == 0)
        order = lax.cond(opens, lambda: jnp.argsort(-best.rates), lambda: order)
        token = jnp.where(heat, jnp.argmax(jnp.where(untried, keys, -1)), order[ranks[index]])
        fresh = ~heat & (restarts[index] > 0)
        start = jnp.where(fresh, noise.restarts[index], floors.directions[token])
        allowed = jnp.where(heat, 3, steps[index] * (ranks[index] < tries))
        rate, direction, floors = ascend(token, start, allowed, floors)
        better = (allowed > 0) & ~(rate <= best.rates[token])
        found = Leads(best.rates.at[token].set(rate), best.directions.at[token].set(direction))
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), found, best), floors, order

    best = Leads(jnp.full_like(floors.rates, -1), floors.directions)
    best, floors, _ = lax.fori_loop(0, tries + len(jobs), job, (best, floors, jnp.arange(n)))
    return best._replace(rates=jnp.where(jnp.isnan(floors.rates).any(), jnp.nan, best.rates))


@compiled
def _screen(jacobian: Jacobian, noise: Noise, top: jax.Array) -> tuple[Leads, jax.Array]:
    """Nominate tokens from three views of the Jacobian, each blind where another sees.

    - Their own effect. Under random signs the tokens' effects on each other average out, which
      gives a power iteration on each diagonal block at once.
    - Their part in `top`, the worst move in W2.
    - The effect of half of them on the other half. A small effect on every other token adds up in
      W1, yet hides behind the skip connection.
    """
    n, spectral = len(top), top / jnp.sqrt(jacobian.masses)
    signs = jnp.sign(noise.signs)
    halves = jnp.concatenate([signs[_OWN_STEPS:] > 0, signs[_OWN_STEPS:] <= 0])

    def step(state: tuple[Leads, jax.Array], count: Any) -> tuple[tuple[Leads, jax.Array], Any]:
        floors, slopes = state
        half, age = jnp.divmod(count - _OWN_STEPS - 1, _OTHERS_STEPS)
        own, others = count < _OWN_STEPS, count > _OWN_STEPS
        movers = halves[half] | ~others
        slopes = jnp.where(others & (age == 0), noise.start, slopes) * movers[:, None]
        rates, directions = lengths(slopes)[:, None], normalised(slopes)
        focused = directions * (rates / _peak(rates)) ** 3 / jacobian.masses
        velocity = jnp.where(others, focused, spectral)
        velocity = jnp.where(own, signs[count % _OWN_STEPS][:, None] * directions, velocity)
        counted = ~(movers & others) if len(jacobian.output_weights) == n else True
        slopes = jacobian.sweep(velocity / _peak(velocity), 1, counted)
        return (floors.raised(slopes), slopes), lengths(slopes) * movers

    floors = Leads(jnp.zeros(n, top.dtype), noise.start)
    counts = jnp.arange(_OWN_STEPS + 1 + _HALVES * _OTHERS_STEPS)
    (floors, _), rates = lax.scan(step, (floors, noise.start), counts)
    on_others = rates[_OWN_STEPS + _OTHERS_STEPS :: _OTHERS_STEPS]
    views = jnp.vstack([rates[_OWN_STEPS - 1], lengths(spectral), on_others])
    nominees = lax.top_k(views, min(2, n))[1].T.ravel()
    priority = jnp.arange(len(nominees), 0, -1, dtype=top.dtype)
    return floors, jnp.zeros(n, top.dtype).at[nominees].max(priority)


def _peak(array: jax.Array) -> jax.Array:
    peak = jnp.abs(array).max()
    return jnp.where(peak > 0, peak, 1)
