"""Run by test_sharding.py, because the devices must be chosen before JAX starts.

With no arguments it uses four host devices. With `PORT INDEX` it is one of two processes.
It prints what it measured as JSON.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import measureformer as mf
from measureformer import stable

N = 37


def cloud(seed, n=N, **options):
    rng = np.random.default_rng(seed)
    return mf.Measure(rng.normal(size=(n, 4)) + seed, rng.random(n), **options)


def attention(**options):
    rng = np.random.default_rng(0)
    shapes = {"query": (4, 2, 3), "key": (4, 1, 3), "value": (4, 1, 3), "out": (2, 3, 4)}
    linears = {
        name: mf.Linear(rng.normal(size=shape).astype(np.float32) / 2)
        for name, shape in shapes.items()
    }
    return mf.Attention(**linears, **options)


def error(spread, whole):
    """The largest relative error, over the entries that this process holds and `whole` has."""
    errors = []
    for actual, expected in zip(jax.tree.leaves(spread), jax.tree.leaves(whole), strict=True):
        expected = np.asarray(expected)
        padded = np.zeros(actual.shape)
        padded[tuple(map(slice, expected.shape))] = expected
        for piece in actual.addressable_shards:
            errors.append(np.abs(piece.data - padded[piece.index]).max() / np.abs(expected).max())
    return float(np.max(errors))


def loss(model, mu):
    out = model(mu)
    return out.weights @ jnp.sin(out.points).sum(axis=1)


@jax.jit
def value_and_gradients(model, mu):
    value, (of_model, of_mu) = jax.value_and_grad(loss, (0, 1), allow_int=True)(model, mu)
    return value, of_model, of_mu.points, of_mu.log_weights


@jax.jit
def cross_tangent(layer, mu, queries):
    return jax.jvp(lambda x: layer.at(mu.replace(points=x), queries), [mu.points], [mu.points**2])


def four_devices(mesh):
    mu, ordered = cloud(0), cloud(0, positions=np.arange(N))
    spread = mf.shard(mu, mesh, "tokens")
    table = np.random.default_rng(0).normal(size=(2, 1, 9)).astype(np.float32)
    causal = attention(causal=True, encoding=mf.RelativeBias(table))
    queries = cloud(1, 5).points

    @jax.jit
    def shard_and_apply(mu):
        return attention()(mf.shard(mu, mesh, "tokens")).points

    def planned_bytes(devices):
        part = jax.make_mesh((devices,), ("tokens",), devices=jax.devices()[:devices])
        long = mf.shard(cloud(0, 2**18), part, "tokens")
        compiled = value_and_gradients.lower(attention(), long).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    pools = mf.Sum(mf.Pool(), mf.Pool("first"), mf.Pool("last"))
    gaussian = stable.GaussianAttention.init(jax.random.key(0), dim=4, heads=2, causal=True)
    potentials = stable.Potentials.init(jax.random.key(0), dim=4, out_dim=3, anchors=5)
    steady = mf.Transformer(gaussian, stable.Centre(0.5), potentials)
    out = shard_and_apply(mu)
    return {
        "atoms": [piece.data.shape[0] for piece in spread.points.addressable_shards],
        "padding": np.asarray(spread.weights)[N:].tolist(),
        "output atoms": [piece.data.shape[0] for piece in out.addressable_shards],
        "output": error(out, jax.jit(attention())(mu.pad(40)).points),
        "causal": error(
            value_and_gradients(causal, mf.shard(ordered, mesh, "tokens")),
            value_and_gradients(causal, ordered),
        ),
        "pool": error(
            value_and_gradients(pools, mf.shard(ordered, mesh, "tokens")),
            value_and_gradients(pools, ordered),
        ),
        "stable": error(
            value_and_gradients(steady, mf.shard(ordered, mesh, "tokens")),
            value_and_gradients(steady, ordered),
        ),
        "tangent": error(*(cross_tangent(attention(), each, queries) for each in (spread, mu))),
        "memory": planned_bytes(4) / planned_bytes(2),
    }


def two_processes(mesh):
    mu, nu, model = cloud(0), cloud(1, 30), mf.Residual(attention())
    spread = [mf.shard(each, mesh, "tokens") for each in (mu, nu)]
    bracket = jax.jit(lambda mu, nu: mf.w1(mu, nu, method="sinkhorn", rtol=0.05))(*spread)
    return {
        "processes": jax.process_count(),
        "atoms": [piece.data.shape[0] for piece in spread[0].points.addressable_shards],
        "gradients": error(value_and_gradients(model, spread[0]), value_and_gradients(model, mu)),
        "bracket": [float(bracket.lower), float(bracket.upper)],
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        port, index = sys.argv[1:]
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    check = two_processes if sys.argv[1:] else four_devices
    print(json.dumps(check(jax.make_mesh((jax.device_count(),), ("tokens",)))))
