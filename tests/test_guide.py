"""The guide's table of what works under jit, vmap and grad."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import measureformer as mf
from measureformer import bounds, control, decoding, probes, sampling, stable

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text("utf-8")
TABLE = {
    name: cells.split(" | ")
    for names, cells in re.findall(r"^\| (`.*`) \| ((?:yes|no).*) \|$", GUIDE, re.M)
    for name in re.findall(r"`(.*?)`", names)
}
KEY, POINTS = jax.random.key(0), [[0.0, 1.0], [1.0, 0.5], [2.0, -1.0]]


@functools.cache
def models():
    attention = mf.Attention.init(KEY, dim=2)
    causal = mf.Transformer(mf.Residual(attention.replace(causal=True)))
    return {
        "layer": attention,
        "classifier": mf.Transformer(attention, mf.Pool()),
        "stable": mf.Transformer(stable.Centre(0.5), mf.Pool()),
        "speaker": mf.TokenModel(
            mf.Embedding.init(KEY, vocabulary=4, dim=2), causal, mf.TiedHead()
        ),
    }


def call(name, scale):
    """Call a function on weights and tokens that depend on `scale`, and sum what it returns."""
    scaled = jax.tree.map(lambda weight: scale * weight, models())
    layer, classifier, speaker = scaled["layer"], scaled["classifier"], scaled["speaker"]
    mu, nu = mf.Measure(scale * jnp.array(POINTS)), mf.Measure(POINTS[:2])
    heads, ids = mu.points[:, None], [1, 2, 3, 0] * 4
    calls = {
        "mf.Measure": lambda: mf.Measure(POINTS, scale * jnp.arange(1, 4)),
        "mf.Layer": lambda: layer(mu),
        "mf.attend": lambda: mf.attend(heads, heads, heads),
        "mf.sinkhorn": lambda: mf.sinkhorn(mu, nu),
        "mf.sliced_w1": lambda: mf.sliced_w1(KEY, mu, nu),
        "mf.w1": lambda: mf.w1(mu, nu).value,
        "mf.w2": lambda: mf.w2(mu, nu).value,
        "mf.coupling": lambda: mf.coupling(mu, nu),
        "sampling.quantize": lambda: sampling.quantize(KEY, mu, 2),
        "control.flow": lambda: control.flow(layer, mu, [0.1]).states,
        "bounds.output_distance": lambda: bounds.output_distance(layer, mu, margin=0.1),
        "bounds.certified_margin": lambda: bounds.certified_margin(classifier, mu),
        "bounds.log_local_lipschitz": lambda: bounds.log_local_lipschitz(layer, mu, margin=0.1),
        "bounds.log_hull_lipschitz": lambda: bounds.log_hull_lipschitz(layer, mu),
        "bounds.log_lipschitz": lambda: bounds.log_lipschitz(layer, radius=1.0),
        "bounds.holder_exponent": lambda: bounds.holder_exponent(layer, beta=1.0),
        "bounds.holder_modulus": lambda: bounds.holder_modulus(layer, 0.1, beta=1.0),
        "bounds.growth": lambda: bounds.growth(layer, beta=1.0),
        "bounds.subgaussian": lambda: bounds.subgaussian(layer, beta=1.0),
        "bounds.sampling_exponent": lambda: bounds.sampling_exponent(layer, dim=2, beta=1.0),
        "probes.slope": lambda: probes.slope(KEY, layer, mu),
        "probes.attack": lambda: probes.attack(KEY, layer, mu, margin=0.1),
        "probes.flip": lambda: probes.flip(KEY, classifier, mu),
        "probes.sensitivity": lambda: probes.sensitivity(KEY, layer, mu),
        "probes.lipschitz": lambda: probes.lipschitz(KEY, layer, mu),
        "probes.holder": lambda: probes.holder(KEY, layer, dim=2, beta=1.0),
        "probes.tails": lambda: probes.tails(layer, mu),
        "probes.sample_complexity": lambda: probes.sample_complexity(
            KEY, layer, sampling.ball(2), sizes=[4, 8]
        ),
        "stable.margin_loss": lambda: stable.margin_loss(scaled["stable"], mu, 0, margin=0.1),
        "decoding.prefill": lambda: decoding.prefill(speaker, ids).measure(0, 0),
        "decoding.logits": lambda: decoding.logits(speaker, ids),
        "decoding.generate": lambda: decoding.generate(KEY, speaker, ids, steps=2),
        "decoding.compress": lambda: decoding.compress(
            KEY, speaker, decoding.prefill(speaker, ids), ratio=0.5
        ),
    }
    assert calls.keys() == TABLE.keys()
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(calls[name]()))


@pytest.mark.parametrize("name", TABLE)
def test_a_function_is_traced_or_refuses_as_the_table_says(name):
    models()  # drawn outside any trace
    function, one = functools.partial(call, name), jnp.float32(1)
    transformed = [
        (jax.jit(function), one),
        (jax.vmap(function), jnp.ones(2)),
        (jax.grad(function), one),
    ]
    for works, (traced, scale) in zip(TABLE[name], transformed, strict=True):
        if works == "yes":  # Each package's own tests compile it and check the values.
            assert jax.eval_shape(traced, scale).shape == scale.shape
        else:
            with pytest.raises(TypeError, match="jit, vmap"):
                traced(scale)
