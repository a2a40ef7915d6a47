"""A function that JAX treats as one operation, so that a backend can say how it transforms.

`jax.custom_vmap` cannot be transposed and `jax.custom_vjp` refuses forward mode. The derivative and
the transpose of an `Operation` are operations again, so its transformations nest in any order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Flat = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Operation:
    """A function from arrays to a list of arrays, which closes over no traced value.

    Attributes:
        run: The function.
        plain: The same in ordinary JAX, if JAX cannot differentiate `run`.
        transpose: For a function of `(*fixed, *linear)`, the map from `(*fixed, *cotangents)` to
            the cotangents of `linear`. By default JAX derives it.
        reversible: Whether JAX can take the gradient of `run`, though not its tangent.
        fixed: The number of leading arguments in which the function is not linear.
        stacked: Whether every argument and result has a first axis of independent problems, which
            a batch can join. Otherwise `vmap` runs one problem at a time, so branches stay lazy.
    """

    run: Flat
    plain: Flat | None = None
    transpose: Flat | None = None
    fixed: int = 0
    stacked: bool = False
    reversible: bool = False

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return _primitive.bind(*varying_alike(arrays), operation=self)

    def __repr__(self) -> str:
        return getattr(self.run, "func", self.run).__name__


def lower_with_devices() -> None:
    """JAX needs the devices to lower cuDNN's calls, and cannot see them inside an operation."""
    from jax._src import dispatch  # It has no public way, so only that backend depends on this.

    dispatch.prim_requires_devices_during_lowering.add(_primitive)


def varying_alike(arrays: Sequence[Array]) -> Sequence[Array]:
    """Inside a user's shard_map, make these arrays vary over the same mesh axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        x if own == every else lax.pcast(x, tuple(every - own), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]


def _evaluate(*arrays: Array, operation: Operation) -> Sequence[Array]:
    # It may be traced after the caller has left `jax.enable_x64`.
    with jax.enable_x64(jax.enable_x64.value or any(x.dtype.itemsize == 8 for x in arrays)):
        return list(operation.run(*arrays))


def _shapes(*avals: Any, operation: Operation) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_evaluate, operation=operation))(*avals).out_avals


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, operation: Operation) -> tuple:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count = len(primals)

    def restricted(function: Flat, arrays: Sequence[Array]) -> tuple[Flat, tuple[Array, ...]]:
        """`function` of the arguments that move, and their values."""

        def of_moving(*moved: Array) -> Sequence[Array]:
            replaced = dict(zip(moving, moved, strict=True))
            return list(function(*(replaced.get(i, x) for i, x in enumerate(arrays[:count]))))

        return of_moving, tuple(arrays[i] for i in moving)

    def derivative(*arrays: Array) -> Sequence[Array]:
        return jax.jvp(*restricted(operation.plain or operation.run, arrays), arrays[count:])[1]

    def gradient(*arrays: Array) -> Sequence[Array]:
        function, point = restricted(operation.run, arrays)
        return jax.vjp(function, *point)[1](list(arrays[count:]))

    transpose = gradient if operation.reversible else None
    linear = Operation(derivative, transpose=transpose, fixed=count, stacked=operation.stacked)
    return operation(*primals), linear(*primals, *(tangents[i] for i in moving))


def _transpose(cotangents: Sequence[Any], *arguments: Any, operation: Operation) -> list[Any]:
    count, plain = operation.fixed, operation.plain or operation.run
    if any(map(ad.is_undefined_primal, arguments[:count])):
        return _transpose_in_unknowns(cotangents, arguments, operation)
    unknown = [ad.is_undefined_primal(x) for x in arguments[count:]]
    avals = [x.aval if ad.is_undefined_primal(x) else x for x in arguments[count:]]
    # A stacked operation may later meet a longer first axis.
    shapes = [(x.shape[operation.stacked :], x.dtype) for x in avals]

    def transposed(*arrays: Array) -> Sequence[Array]:
        stack = arrays[0].shape[: operation.stacked]
        zeros = [jnp.zeros_like(arrays[-1], dtype, (*stack, *shape)) for shape, dtype in shapes]
        _, pull = jax.vjp(lambda *linear: list(plain(*arrays[:count], *linear)), *zeros)
        return pull(list(arrays[count:]))

    run = operation.transpose or transposed
    backward = Operation(run, transposed, operation.run, count, operation.stacked)
    results = backward(*arguments[:count], *map(ad.instantiate_zeros, cotangents))
    wanted = [x if needed else None for x, needed in zip(results, unknown, strict=True)]
    return [None] * count + wanted


def _transpose_in_unknowns(
    cotangents: Sequence[Any], arguments: Sequence[Any], operation: Operation
) -> list[Any]:
    """The derivative of a linear operation is also linear in some of its fixed arguments."""
    order = sorted(range(len(arguments)), key=lambda i: ad.is_undefined_primal(arguments[i]))

    def restored(items: Sequence[Any]) -> list[Any]:
        return [items[order.index(i)] for i in range(len(order))]

    def reordered(*arrays: Array) -> Sequence[Array]:
        return (operation.plain or operation.run)(*restored(arrays))

    known = sum(not ad.is_undefined_primal(x) for x in arguments)
    linear = Operation(reordered, fixed=known, stacked=operation.stacked)
    return restored(_transpose(cotangents, *(arguments[i] for i in order), operation=linear))


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, operation: Operation) -> tuple:
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    batch = jax.typeof(next(iter(mapped.values())))
    size, split = batch.shape[0], batch.sharding.spec[0]

    def one(chosen: dict[int, Array]) -> Sequence[Array]:
        return operation(*(chosen.get(i, x) for i, x in enumerate(arrays)))

    def joined(*whole: Array) -> list[Array]:
        results = operation(*(lax.collapse(x, 0, 2) for x in whole))
        return [x.reshape(*whole[0].shape[:2], *x.shape[1:]) for x in results]

    if not (operation.stacked and size):
        results = lax.map(one, mapped)
        return results, [0] * len(results)
    whole = [mapped[i] if i in mapped else lax.broadcast(x, [size]) for i, x in enumerate(arrays)]
    if split is None:
        results = joined(*whole)
    else:  # The batch lies along an explicit axis of a mesh, so each device joins its own share.
        mesh, spec = batch.sharding.mesh, jax.P(split)
        local = jax.shard_map(joined, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        results = local(*jax.reshard(whole, jax.NamedSharding(mesh, spec)))
    return results, [0] * len(results)


_primitive = Primitive("measureformer_operation")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_shapes)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
