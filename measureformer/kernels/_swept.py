"""Attention from four sweeps, whatever runs them.

The JVP is that of the tiled backend. Its linear part is one `Operation`, whose transpose is the
two gradient sweeps. Derivatives of higher order go through the tiled backend's formulas. A `vmap`
batch joins the heads before a sweep is run, so tiles are sized for the whole batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels import _sweep, _tiled
from measureformer.kernels._operation import Operation
from measureformer.kernels._problem import Mask, Problem, late_factor, order, rescaling_values
from measureformer.kernels._scores import Score, Total, divisor
from measureformer.kernels._sweep import TOTAL, Launch, Named, Sweep
from measureformer.kernels._tiles import Keys, Queries, Tiling, tile_shape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Engine:
    """What runs the sweeps, and all that the four have in common."""

    launch: Launch
    mask: Mask
    dtype: Any
    precision: str | None


def swept(problem: Problem, launch: Launch, precision: str | None) -> Array:
    """Attention whose products are in bfloat16 if its input is, and otherwise of `precision`."""
    is_bfloat16 = problem.dtype == jnp.bfloat16
    dtype = problem.dtype if is_bfloat16 else jnp.promote_types(problem.dtype, jnp.float32)
    return _swept(problem, Engine(launch, problem.mask, dtype, precision))


@jax.jit
@rescaling_values
def _swept(problem: Problem, engine: Engine) -> Array:
    queries, keys = _tiled.sides(problem, biased=False)
    arrays = queries.vectors, keys.vectors, keys.values, keys.log_weights
    shared = (
        order(queries.positions),
        order(keys.positions),
        late_factor(problem.scale, engine.dtype),
    )
    by_head = [x.swapaxes(0, 1) for x in arrays] + [
        lax.broadcast(x, [problem.q.shape[1]]) for x in shared
    ]
    out, _ = _softmax(engine, *by_head)
    return out.swapaxes(0, 1).astype(problem.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(engine: Engine, *primals: Array) -> tuple[Array, Total]:
    forward = Operation(functools.partial(_forward, engine), stacked=True)
    out, high, low, log_rest = forward(*primals)
    return out, Total(Score(high, low), log_rest)


@_softmax.defjvp
def _softmax_jvp(engine: Engine, primals: tuple, tangents: tuple) -> tuple:
    out, total = _softmax(engine, *primals)
    linear = Operation(
        functools.partial(_tangent, engine),
        plain=functools.partial(_plain_tangent, engine),
        transpose=functools.partial(_gradients, engine),
        fixed=len(primals) + len(TOTAL),
        stacked=True,
    )
    moved, d_log_total = linear(*primals, *total.top, total.log_rest, *tangents[:4])
    return (out, total), (moved - out * d_log_total[:, :, None], total.moved(d_log_total))


def _named(fixed: Sequence[Array]) -> tuple[Named, Named, Array]:
    """The queries, the keys and the late factor, from the primals and perhaps the total."""
    q, k, v, log_weights, q_positions, k_positions, factor, *total = fixed
    factor = factor[:, None, None]
    queries = {"vector": q / factor, "position": q_positions} | dict(
        zip(TOTAL, total, strict=False)
    )
    keys = {"vector": k, "value": v, "log_weight": log_weights, "position": k_positions}
    return queries, keys, factor


def _run(
    engine: Engine, step: Callable, sums: Named, factor: Array, rows: Named, columns: Named
) -> Named:
    if engine.dtype == jnp.bfloat16:
        rows = rows | {"scale": jnp.broadcast_to(factor[:, 0], rows["position"].shape)}
    query_axis = int("log_weight" in rows)
    sweep = Sweep(step, sums, engine.mask, engine.dtype, engine.precision, query_axis)
    return engine.launch(sweep, rows, columns)


def _forward(engine: Engine, *primals: Array) -> list[Array]:
    queries, keys, factor = _named(primals)
    widths = {"top": None, "top_low": None, "total": None, "out": keys["value"].shape[2]}
    sums = _run(engine, _sweep.forward, widths, factor, queries, keys)
    top = Score(sums["top"], sums["top_low"])
    mass = divisor(sums["total"], top)
    return [sums["out"] / mass[:, :, None], *top, jnp.log(mass)]


def _tangent(engine: Engine, *arrays: Array) -> list[Array]:
    *fixed, dq, dk, dv, d_log_weights = arrays
    queries, keys, factor = _named(fixed)
    queries |= {"d_vector": dq}
    keys |= {"d_vector": factor * dk, "d_value": dv, "d_log_weight": d_log_weights}
    sums = _run(engine, _sweep.tangent, {"total": None, "out": dv.shape[2]}, factor, queries, keys)
    return [sums["out"], sums["total"]]


def _gradients(engine: Engine, *arrays: Array) -> list[Array]:
    *fixed, out, total = arrays
    queries, keys, factor = _named(fixed)
    queries |= {"out": out, "total": total}
    d, e = keys["vector"].shape[2], out.shape[2]
    dq = _run(engine, _sweep.query_gradient, {"vector": d}, factor, queries, keys)["vector"]
    widths = {"vector": d, "value": e, "log_weight": None}
    of_keys = _run(engine, _sweep.key_gradient, widths, factor, keys, queries)
    return [dq, factor * of_keys["vector"], of_keys["value"], of_keys["log_weight"]]


def _plain_tangent(engine: Engine, *arrays: Array) -> list[Array]:
    def head(arrays: tuple[Array, ...]) -> Array:
        q, k, v, log_weights, q_positions, k_positions, _, *rest = arrays
        high, low, log_rest, dq, dk, dv, d_weights = rest
        primals = Queries(q, q_positions, None), Keys(k, k_positions, None, log_weights, v), ()
        tangents = Queries(dq, None, None), Keys(dk, None, None, d_weights, dv), ()
        tiling = Tiling(engine.mask, *tile_shape(len(q), len(k), 1, bool(engine.mask)))
        return _tiled.tangent_sums(tiling, primals, tangents, Total(Score(high, low), log_rest))

    with jax.default_matmul_precision(engine.precision):
        sums = lax.map(head, arrays)
    return [sums[:, :, :-1], sums[:, :, -1]]
