"""The Pallas backend: fused kernels for the value, the tangent and the gradients.

The JVP is that of the tiled backend. Its linear part is one `Operation`, whose transpose is the
two gradient kernels. Derivatives of higher order go through the tiled backend's formulas.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels import _pallas_gpu, _pallas_tpu, _sweep, _tiled
from measureformer.kernels._operation import Operation
from measureformer.kernels._problem import Mask, Problem, order, rescaling_values
from measureformer.kernels._scores import Score, Total, divisor
from measureformer.kernels._sweep import TOTAL, Named, Sweep
from measureformer.kernels._tiles import Keys, Queries, Tiling, tile_shape


def pallas(problem: Problem) -> Array:
    """Attention by Pallas kernels on a Hopper GPU or a TPU, and by their interpreter elsewhere."""
    if problem.dtype == jnp.float64:
        # No fused product keeps float64, in which the probes verify their witnesses.
        return _tiled.tiled(problem)
    device = jax.devices()[0]
    if device.platform == "gpu" and getattr(device, "compute_capability", None) != "9.0":
        raise ValueError(
            f'On a GPU, backend="pallas" needs Hopper (H100, H200), got {device.device_kind}. '
            'Use backend="tiled" or backend="cudnn".'
        )
    return _pallas(problem)


@jax.jit
@rescaling_values
def _pallas(problem: Problem) -> Array:
    queries, keys = _tiled.sides(problem, biased=False)
    arrays = queries.vectors, keys.vectors, keys.values, keys.log_weights
    positions, fit = _narrowed(order(queries.positions), order(keys.positions))
    positions = [lax.broadcast(x, [problem.q.shape[1]]) for x in positions]
    dtype = jnp.bfloat16 if problem.dtype == jnp.bfloat16 else jnp.float32
    out, _ = _softmax(problem.mask, dtype, *(x.swapaxes(0, 1) for x in arrays), *positions)
    return jnp.where(fit | (not problem.mask), out, jnp.nan).swapaxes(0, 1).astype(problem.dtype)


def _narrowed(*positions: Array) -> tuple[list[Array], Array | bool]:
    """The positions in the kernels' 32 bits, and whether their differences fit there."""
    if positions[0].dtype == jnp.int32:
        return list(positions), True
    first = jnp.concatenate(positions).min()
    narrow = [(x - first).astype(jnp.int32) for x in positions]
    return narrow, jnp.all(jnp.concatenate(narrow) == jnp.concatenate(positions) - first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _softmax(mask: Mask, dtype: Any, *primals: Array) -> tuple[Array, Total]:
    forward = Operation(functools.partial(_forward, mask, dtype), stacked=True)
    out, high, low, log_rest = forward(*primals)
    return out, Total(Score(high, low), log_rest)


@_softmax.defjvp
def _softmax_jvp(mask: Mask, dtype: Any, primals: tuple, tangents: tuple) -> tuple:
    out, total = _softmax(mask, dtype, *primals)
    linear = Operation(
        functools.partial(_tangent, mask, dtype),
        plain=functools.partial(_plain_tangent, mask),
        transpose=functools.partial(_gradients, mask, dtype),
        fixed=len(primals) + len(TOTAL),
        stacked=True,
    )
    moved, d_log_total = linear(*primals, *total.top, total.log_rest, *tangents[:4])
    return (out, total), (moved - out * d_log_total[:, :, None], total.moved(d_log_total))


def _named(fixed: Sequence[Array]) -> tuple[Named, Named]:
    """The queries and the keys, from the primals and, in a derivative, the total after them."""
    q, k, v, log_weights, q_positions, k_positions, *total = fixed
    keys = {"vector": k, "value": v, "log_weight": log_weights, "position": k_positions}
    return {"vector": q, "position": q_positions, **dict(zip(TOTAL, total, strict=False))}, keys


def _forward(mask: Mask, dtype: Any, *primals: Array) -> list[Array]:
    queries, keys = _named(primals)
    widths = {"top": None, "top_low": None, "total": None, "out": keys["value"].shape[2]}
    sums = _run(Sweep(_sweep.forward, widths, mask, dtype), queries, keys)
    top = Score(sums["top"], sums["top_low"])
    mass = divisor(sums["total"], top)
    return [sums["out"] / mass[:, :, None], *top, jnp.log(mass)]


def _tangent(mask: Mask, dtype: Any, *arrays: Array) -> list[Array]:
    *fixed, dq, dk, dv, d_log_weights = arrays
    queries, keys = _named(fixed)
    queries |= {"d_vector": dq}
    keys |= {"d_vector": dk, "d_value": dv, "d_log_weight": d_log_weights}
    sweep = Sweep(_sweep.tangent, {"total": None, "out": dv.shape[2]}, mask, dtype)
    sums = _run(sweep, queries, keys)
    return [sums["out"], sums["total"]]


def _gradients(mask: Mask, dtype: Any, *arrays: Array) -> list[Array]:
    *fixed, out, total = arrays
    queries, keys = _named(fixed)
    queries |= {"out": out, "total": total}
    d, e = keys["vector"].shape[2], out.shape[2]
    of_queries = _run(Sweep(_sweep.query_gradient, {"vector": d}, mask, dtype), queries, keys)
    widths = {"vector": d, "value": e, "log_weight": None}
    of_keys = _run(Sweep(_sweep.key_gradient, widths, mask, dtype, query_axis=1), keys, queries)
    return [of_queries["vector"], of_keys["vector"], of_keys["value"], of_keys["log_weight"]]


def _plain_tangent(mask: Mask, *arrays: Array) -> list[Array]:
    def head(arrays: tuple[Array, ...]) -> Array:
        q, k, v, log_weights, q_positions, k_positions, *rest = arrays
        high, low, log_rest, dq, dk, dv, d_weights = rest
        primals = Queries(q, q_positions, None), Keys(k, k_positions, None, log_weights, v), ()
        tangents = Queries(dq, None, None), Keys(dk, None, None, d_weights, dv), ()
        tiling = Tiling(mask, *tile_shape(len(q), len(k), 1, bool(mask)))
        return _tiled.tangent_sums(tiling, primals, tangents, Total(Score(high, low), log_rest))

    sums = lax.map(head, arrays)
    return [sums[:, :, :-1], sums[:, :, -1]]


def _run(sweep: Sweep, rows: Named, columns: Named) -> Named:
    # The kernels' indices and constants must be 32 bits wide.
    with jax.enable_x64(False):
        sums = _launch(sweep, _lengthen(rows), _lengthen(columns))
    return {name: x[:, : rows["position"].shape[1]] for name, x in sums.items()}


def _launch(sweep: Sweep, rows: Named, columns: Named) -> Named:
    interpreted = functools.partial(_pallas_tpu.run, sweep, interpret=True)
    fits = _pallas_gpu.schedule(sweep, rows, columns) is not None
    cuda = functools.partial(_pallas_gpu.run, sweep) if fits else interpreted
    tpu = functools.partial(_pallas_tpu.run, sweep)
    return lax.platform_dependent(rows, columns, cuda=cuda, tpu=tpu, default=interpreted)


def _lengthen(side: Named) -> Named:
    """Pad to whole tiles, with keys of no mass or queries of no effect."""
    length = side["position"].shape[1]
    missing = -length % (512 if length > 4096 else 128)
    fills: Named = {
        "log_weight": {"constant_values": -jnp.inf},
        "log_rest": {"constant_values": jnp.inf},
        "position": {"mode": "edge"},
    }
    return {
        name: jnp.pad(x, [(0, 0), (0, missing), (0, 0)][: x.ndim], **fills.get(name, {}))
        for name, x in side.items()
    }
