"""One text for two array libraries: NumPy when a bound is called eagerly, JAX when it is traced.

On the host a bound is computed in float64 and compiles nothing. Code takes its library from its
arrays, as `xp = library(x)`, and finds here the few things that the two spell differently.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import float_limits, is_concrete

Array = Any  # of NumPy or of JAX
T = TypeVar("T")


def library(*arrays: Array) -> ModuleType:
    """Return `jax.numpy` if any of the arrays is JAX's, and otherwise NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def library_for(*arguments: Any) -> ModuleType:
    """Choose the library for a call: JAX if it traces any argument."""
    return np if is_concrete(arguments) else jnp


def ambient(leaf: Any) -> jax.Array:
    """Return a JAX array, in the default float type if it holds floats."""
    return jnp.asarray(leaf, float if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else None)


def special(array: Array) -> ModuleType:
    """Return the `scipy.special` of an array's library."""
    import jax.scipy.special
    import scipy.special

    return scipy.special if library(array) is np else jax.scipy.special


def _limits(array: Array) -> Any:
    """Return the `finfo` of an array's floats, on the host or on the device."""
    return np.finfo(array.dtype) if library(array) is np else float_limits(array.dtype)


def epsilon(array: Array) -> float:
    """Return the relative spacing of an array's floats."""
    return float(_limits(array).eps)


def slack(array: Array) -> float:
    """Return the allowance for rounding in one step: 8,000 spacings in float64, 50 in float32."""
    return epsilon(array) ** 0.75


def tiny(array: Array) -> float:
    """Return a floor that is far below any size that matters, and far above underflow."""
    return float(_limits(array).tiny) ** 0.6


def root(squares: Array) -> Array:
    """Return a square root that is positive and has a finite derivative. It errs upward."""
    xp = library(squares)
    return xp.sqrt(xp.maximum(squares, 0) + tiny(squares))


def length(vectors: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Return Euclidean lengths, as `root` does."""
    return root((vectors * vectors).sum(axis))


def constant(array: Array) -> Array:
    """Hide a free choice, or a search's result, from differentiation."""
    return array if library(array) is np else jax.lax.stop_gradient(array)


def contract(formula: str, left: Array, right: Array) -> Array:
    """An `einsum` of two arrays as one matrix product, which NumPy before 2.4 cannot batch."""
    if library(left, right) is jnp:
        return jnp.einsum(formula, left, right)
    first, second, result = formula.replace("->", ",").split(",")
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    batch = [axis for axis in first if axis in second and axis in result]
    summed = [axis for axis in first if axis not in result]
    rows = [axis for axis in first if axis not in second]
    columns = [axis for axis in second if axis not in first]

    def grouped(array: Array, axes: str, *groups: list[str]) -> Array:
        array = array.transpose([axes.index(axis) for group in groups for axis in group])
        shape = [math.prod(sizes[axis] for axis in group) for group in groups]
        return np.ascontiguousarray(array).reshape(shape)

    product = grouped(left, first, batch, rows, summed)
    if len(columns) and second.endswith("".join(summed)):  # BLAS reads a transpose in place
        product = product @ grouped(right, second, batch, columns, summed).mT
    else:
        product = product @ grouped(right, second, batch, summed, columns)
    order = batch + rows + columns
    return product.reshape([sizes[axis] for axis in order]).transpose(
        [order.index(axis) for axis in result]
    )


def rows_at_once(entries: int) -> int:
    """Return how many rows of so many entries make a block that is small, yet keeps BLAS busy."""
    return max(2**22 // max(entries, 1), 1)


def in_blocks(f: Callable[..., T], *arrays: Array, size: int) -> T:
    """Apply `f` to `size` rows of the arrays at a time, and join the rows of its results."""
    count, size = len(arrays[0]), max(size, 1)
    if size >= count:
        return f(*arrays)
    if library(*arrays) is jnp:

        def on_row(row: tuple[Array, ...]) -> T:
            return jax.tree.map(lambda result: result[0], f(*(array[None] for array in row)))

        return jax.lax.map(on_row, arrays, batch_size=size)
    whole: list[np.ndarray] = []
    for start in range(0, count, size):
        rows = slice(start, start + size)
        results, structure = jax.tree.flatten(f(*(array[rows] for array in arrays)))
        whole = whole or [np.empty((count, *part.shape[1:]), part.dtype) for part in results]
        for target, part in zip(whole, results, strict=True):
            target[rows] = part
    return jax.tree.unflatten(structure, whole)


def sum_of_blocks(f: Callable[[Array], T], array: Array, *, size: int) -> T:
    """Add up `f` over blocks of rows of an array, holding one block's results at a time."""
    size = max(size, 1)
    total = f(array[:size])
    if size >= len(array):
        return total

    def add(total: T, rows: Array) -> T:
        return jax.tree.map(lambda a, b: a + b, total, f(rows))

    if library(array) is jnp:
        return jax.lax.scan(lambda total, row: (add(total, row[None]), None), total, array[size:])[
            0
        ]
    for start in range(size, len(array), size):
        total = add(total, array[start : start + size])
    return total


def repeat(
    step: Callable[[T], T], state: T, times: int, until: Callable[[T], Array] = lambda _: False
) -> T:
    """Apply `step` at most so many times. JAX keeps the loop on the device."""
    if library(*jax.tree.leaves(state)) is jnp:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < times) & jnp.logical_not(until(carry[1])),
            lambda carry: (carry[0] + 1, step(carry[1])),
            (0, state),
        )[1]
    for _ in range(times):
        if until(state):
            break
        state = step(state)
    return state


def kept_on_host(method: Callable[[Any], Array]) -> Callable[[Any], Array]:
    """Cache a method's NumPy result. A traced one could escape from the loop that made it."""

    @functools.wraps(method)
    def cached(self: Any) -> Array:
        result = vars(self).get(f"_{method.__name__}_result")
        result = method(self) if result is None else result
        if library(result) is np:
            vars(self)[f"_{method.__name__}_result"] = result
        return result

    return cached


def least(methods: list[Callable[..., Array]], *arguments: Any) -> Array:
    """Return the least of several bounds, where NaN means that a method found none.

    A method that overflows has NaN derivatives too, so only the winner's may reach the result.
    """

    def evaluate(*arguments: Any) -> Array:
        return _without_nan([method(*arguments) for method in methods]).min(axis=0)

    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        values, derivatives = zip(*(jax.linearize(f, *primals) for f in methods), strict=True)
        bounds = _without_nan(list(values))
        total = jnp.zeros_like(bounds[0])
        for index, derivative in enumerate(derivatives):
            wins = (bounds.argmin(axis=0) == index) & jnp.isfinite(bounds[index])
            gated = jax.tree.map(functools.partial(_gated, wins.any()), tangents)
            total += jnp.where(wins, derivative(*gated), 0)
        return bounds.min(axis=0), total

    if is_concrete(arguments):
        return evaluate(*arguments)
    chosen = jax.custom_jvp(evaluate)
    chosen.defjvp(differentiate)
    return chosen(*arguments)


def differentiable_once(bound: Array) -> Array:
    """Make a second derivative fail. It would be wrong, since eigenvectors are held constant."""
    return bound if is_concrete(bound) else _once(bound)


@jax.custom_jvp
def _once(bound: Array) -> Array:
    return bound


@jax.custom_jvp
def _no_further(bound: Array) -> Array:
    return bound


@_once.defjvp
def _first_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _no_further(*primals), tangents[0]


@_no_further.defjvp
def _second_derivative(*_: Any) -> Any:
    raise TypeError("A bound has first derivatives only. Use a first-order optimiser.")


def _without_nan(bounds: list[Array]) -> Array:
    xp = library(*bounds)
    stacked = xp.stack(bounds)
    return xp.where(xp.isnan(stacked), xp.inf, stacked)


def _gated(is_open: Array, tangent: Array) -> Array:
    return (
        tangent if jnp.result_type(tangent) == jax.dtypes.float0 else jnp.where(is_open, tangent, 0)
    )
