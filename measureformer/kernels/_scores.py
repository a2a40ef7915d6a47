"""Softmax arithmetic that keeps the small differences between large scores.

A score is a product plus a log-weight, and perhaps a bias. Rounded to one float, a log-weight of
-1e9 would erase the product, though softmax cancels it wherever all the visible keys share it. So a
score stays a sum of two floats until the query's top score has been taken from it. For the same
reason the log of a query's total mass is kept apart from that top score.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from measureformer._base import float_limits

# Up to this size, rounding a score to one float32 costs its share less than half precision does.
LARGEST_HALF_SCORE = 2.0**12


class Score(NamedTuple):
    """The number `high + low`. A key that is absent has `high = -inf`."""

    high: Array
    low: Array

    def excess(self, high: Array) -> Array:
        """This score less one float, to full precision where the two are near."""
        return (self.high - finite_shift(high)) + self.low

    def below(self, top: "Score") -> Array:
        """This score less the top one."""
        return self.excess(top.high) - top.low

    def where(self, seen: Array) -> "Score":
        """These scores, with the keys that are not `seen` made absent."""
        return Score(*(jnp.where(seen, x, _minus_infinity(x)) for x in self))


class Total(NamedTuple):
    """The log of a query's total mass, as `top + log_rest`."""

    top: Score
    log_rest: Array

    def shares(self, scores: Score) -> Array:
        """The softmax of the scores that make up this total."""
        return jnp.exp(scores.below(self.top) - self.log_rest)

    def moved(self, d_log_total: Array) -> "Total":
        """The tangent in which the total moves by this much, and the top is held still."""
        return Total(jax.tree.map(jnp.zeros_like, self.top), d_log_total)


def add_up(products: Array, log_weights: Array, bias: Array | None = None) -> Score:
    """The sum of arrays of one shape, with its rounding error."""
    score, absent = _two_sum(products, log_weights), log_weights == -jnp.inf
    if bias is not None:
        biased = _two_sum(score.high, bias)
        score, absent = _two_sum(biased.high, biased.low + score.low), absent | (bias == -jnp.inf)
    # A score that overflows downwards has no share, but it must not pass for an absent key.
    lowest = jnp.full_like(products, float_limits(products.dtype).min)
    high = jnp.where(score.high == -jnp.inf, lowest, score.high)
    return Score(jnp.where(absent, _minus_infinity(high), high), score.low)


def _two_sum(a: Array, b: Array) -> Score:
    # Dekker's sum. Sorting the terms also keeps a compiler from fusing a product into it.
    ordered = jnp.abs(a) > jnp.abs(b)
    large, small = jnp.where(ordered, a, b), jnp.where(ordered, b, a)
    high = large + small
    return Score(high, jnp.where(high == -jnp.inf, high, small - (high - large)))


def _minus_infinity(like: Array) -> Array:
    return jnp.full_like(like, -jnp.inf)


@jax.custom_jvp
def differentiable_sum(products: Array, log_weights: Array, bias: Array | None) -> Score:
    """`add_up`, with the derivative of a plain sum."""
    return add_up(products, log_weights, bias)


@differentiable_sum.defjvp
def _sum_jvp(primals: tuple, tangents: tuple) -> tuple[Score, Score]:
    score = differentiable_sum(*primals)
    first, *others = jax.tree.leaves(tangents)
    return score, Score(functools.reduce(jnp.add, others, first), jnp.zeros_like(score.low))


def highest(
    scores: Score, reduce: Callable[[Array], Array], spread: Callable[[Array], Array] = lambda x: x
) -> Score:
    """Each query's top score. `reduce` takes maxima over the keys; `spread` undoes its shape."""
    high = reduce(scores.high)
    return Score(high, finite_shift(reduce(scores.excess(spread(high)))))


def higher(a: Score, b: Score) -> Score:
    """The larger of two top scores."""
    high = jnp.maximum(a.high, b.high)
    return Score(high, finite_shift(jnp.maximum(a.excess(high), b.excess(high))))


def finite_shift(top: Array) -> Array:
    """A maximum as a shift: 0 where it is -inf, so that -inf less the shift stays -inf."""
    return jnp.where(top == -jnp.inf, jnp.zeros_like(top), top)


def divisor(mass: Array, top: Score) -> Array:
    """A query's mass below its top score: 1 if it sees no key, so that its output is 0.

    If it sees keys whose scores all overflow, the mass stays 0 and the output is NaN.
    """
    return jnp.where(top.high == -jnp.inf, 1, mass)
