"""Models, transport, probes and bounds, compiled for devices that are not here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds, probes
from measureformer.probes import _ascent
from tests.devices.targets import EVERY, on, planned_mib

KEY = jax.random.key(0)


def cloud(n, dim, seed=0):
    rng = np.random.default_rng(seed)
    return mf.Measure(rng.normal(size=(n, dim)), rng.random(n))


def loss(model, mu):
    return jnp.square(model(mu).points).mean()


@on(*EVERY)
def test_a_models_gradient(device):
    model = mf.Transformer.init(KEY, dim=64, depth=2, heads=4)
    assert planned_mib(device.compile(jax.grad(loss), model, cloud(8192, 64))) < 1024


@on(*EVERY)
def test_tokens_over_four_chips(device):
    mesh = jax.sharding.Mesh(device.devices, ("tokens",))
    split, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["tokens"], []))
    model, mu = mf.Transformer.init(KEY, dim=64, depth=1, heads=4), cloud(32_768, 64)
    model, mu = (
        jax.tree.map(lambda x, s=sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree)
        for tree, sharding in ((model, whole), (mu, split))
    )
    sharded = jax.grad(lambda model, mu: loss(model, mf.shard(mu, mesh, "tokens")))
    compiled = device.compile(sharded, model, mu)
    assert "all-gather" in compiled.as_text()
    assert planned_mib(compiled) < 1024


@on("a100", "v5e")
def test_a_batch_over_four_chips_needs_no_communication(device):
    split = jax.NamedSharding(jax.sharding.Mesh(device.devices, ("batch",)), jax.P("batch"))
    x = jax.ShapeDtypeStruct((8, 4096, 4, 32), "bfloat16", sharding=split)
    energy = lambda x: jnp.square(mf.attend(x, x, x, causal=True)).sum()  # noqa: E731
    text = device.compile(jax.vmap(jax.grad(energy)), x).as_text()
    assert not [name for name in ("all-gather", "all-to-all", "collective-permute") if name in text]


@on(*EVERY)
def test_the_gradient_of_sinkhorn(device, dtype):
    def divergence(points, mu, nu):
        return mf.sinkhorn(mu.replace(points=points), nu)

    mu, nu = cloud(2001, 3), cloud(1500, 3, 1)
    assert planned_mib(device.compile(jax.grad(divergence), mu.points, mu, nu)) < 1024


@on(*EVERY)
def test_w1_by_sinkhorn(device, dtype):
    solve = functools.partial(mf.w1, method="sinkhorn")
    assert planned_mib(device.compile(solve, cloud(2001, 3), cloud(1500, 3, 1))) < 1024


@on(*EVERY)
@pytest.mark.parametrize("metric", ["w1", "w2"])
def test_a_slope(device, metric):
    model = mf.Transformer.init(KEY, dim=8, depth=1)
    slope = functools.partial(probes.slope, KEY, metric=metric)
    assert planned_mib(device.compile(slope, model, cloud(301, 8))) < 256


@on("h100", "a100", "l4")
def test_an_attacks_ascent(device, monkeypatch):
    """An attack is steered from the host, so its inner loop is caught and compiled."""

    class Caught(Exception):
        pass

    def catch(*arguments):
        raise Caught(device.compile(climb_each, *arguments))

    climb_each = _ascent._climb_each
    monkeypatch.setattr(_ascent, "_climb_each", catch)
    with pytest.raises(Caught) as caught:
        probes.attack(KEY, mf.Transformer.init(KEY, dim=8, depth=1), cloud(301, 8), margin=0.1)
    assert planned_mib(caught.value.args[0]) < 256


@on(*EVERY)
def test_traced_bounds(device):
    def both(model, mu):
        local = bounds.output_distance(model, mu, margin=0.01)
        return bounds.log_lipschitz(model, radius=3.0), local

    model = mf.Transformer.init(KEY, dim=8, depth=1)
    assert planned_mib(device.compile(both, model, cloud(17, 8))) < 256
