from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import measureformer as mf
from measureformer import reasoning, tasks

TASK = tasks.GraphArithmetic(modulus=5, operands=2, leaves=2, names=6, operations="+-")
GRAPHS = TASK.sample(0, 2, nodes=5)
step = jax.jit(reasoning.Reasoner.step)


def draw(**options):
    sizes = {"vocabulary": TASK.vocabulary, "dim": 8, "heads": 2, "reach": 3}
    shapes = jax.eval_shape(lambda: reasoning.Reasoner.init(jax.random.key(0), **sizes, **options))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(0, 0.5, x.shape))), shapes)


def reference(model, tokens, slots, state):
    """One step in float64, with loops, on the tokens without their padding."""
    model = jax.tree.map(lambda x: np.asarray(x, np.float64), model)
    tokens = tokens[tokens[:, 0] >= 0].copy()
    tokens[slots, -1] = state
    x = sum(table[ids] for table, ids in zip(model.factors, tokens.T, strict=True))

    def normed(norm, x):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + norm.eps) * norm.scale

    for index, block in enumerate(model.body[:-1]):
        (norm, attention), (second_norm, mlp) = block[0].layers, block[1].layers
        maps = attention.query, attention.key, attention.value
        q, k, v = (np.einsum("nd,dhe->hne", normed(norm, x), linear.weight) for linear in maps)
        scores = np.full((len(q), len(x), len(x)), -np.inf)
        for h, i, j in np.ndindex(scores.shape):
            hidden = model.slots_only and index > 0 and j not in slots and j != i
            if hidden or not 0 <= i - j < (attention.window or np.inf):
                continue
            scores[h, i, j] = q[h, i] @ k[h, j] / 2
            if (table := attention.encoding) is not None:
                at = h, min(i - j, 3)
                scores[h, i, j] += (q[h, i] @ table.key[at] + table.query[at] @ k[h, j]) / 2
                scores[h, i, j] += 4 * table.bias[at]
        x = x + np.einsum("hne,hed->nd", softmax(scores, axis=2) @ v, attention.out.weight)
        y = normed(second_norm, x)
        gate, up = y @ mlp.gate.weight + mlp.gate.bias, y @ mlp.up.weight + mlp.up.bias
        x = x + (gate * expit(gate) * up) @ mlp.down.weight + mlp.down.bias
    hidden = normed(model.body[-1], x)[slots]
    return hidden, hidden @ model.head.weight + model.head.bias


@pytest.mark.parametrize("options", [{}, {"slots_only": True, "window": 4}])
def test_a_step_matches_a_transformer_written_with_loops(options):
    model, state = draw(**options), GRAPHS.states[0, 1]
    tokens, slots = GRAPHS.tokens[0], GRAPHS.slots[0]
    assert tokens[-1, 0] == -1
    hidden, expected = reference(model, tokens, slots, state)
    padded, latent = np.append(slots, -1), model.embed(np.append(state, 0))

    carried, logits = step(model.replace(anchored=False), tokens, padded, latent)
    np.testing.assert_allclose(logits[:-1], expected, atol=1e-4)
    np.testing.assert_allclose(carried[:-1], hidden, atol=1e-4)
    anchored, _ = step(model, tokens, padded, latent)
    assert np.array_equal(anchored[:-1], np.asarray(model.factors[-1])[expected.argmax(axis=1)])


def test_gradients_pass_straight_through_an_anchor():
    model = draw(depth=1)
    latent = model.embed(GRAPHS.states[0, 1])

    def through(latent, soft):
        anchored, logits = model.step(GRAPHS.tokens[0], GRAPHS.slots[0], latent)
        return jax.numpy.where(soft, jax.nn.softmax(logits) @ model.factors[-1], anchored).sum()

    gradient = jax.jit(jax.grad(through))
    assert np.abs(gradient(latent, True)).max() > 1e-3
    np.testing.assert_allclose(gradient(latent, False), gradient(latent, True), atol=1e-6)


def test_a_reasoner_is_saved_with_its_switches(tmp_path):
    model = draw(slots_only=True, window=4).replace(steps=3, anchored=False)
    mf.save(tmp_path / "reasoner.safetensors", model)
    loaded = mf.load(tmp_path / "reasoner.safetensors")
    assert jax.tree.all(jax.tree.map(np.array_equal, model, loaded))
    assert (loaded.steps, loaded.anchored, loaded.slots_only) == (3, False, True)


@pytest.mark.parametrize(
    "options", [{"vocabulary": 7}, {"vocabulary": (3, 0)}, {"steps": 0}, {"depth": 0}, {"reach": 0}]
)
def test_bad_sizes_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reasoning.Reasoner.init(jax.random.key(0), **{"vocabulary": (3,)} | options)


def test_the_manuals_model_has_no_priors_and_solves_graphs_past_its_training_size():
    model = mf.load(Path(__file__).parents[2] / "docs" / "data" / "reasoner-mod-23.safetensors")
    assert not model.slots_only and not any(part.window for part in mf.core.walk.attentions(model))
    assert reasoning.solve(model, tasks.GraphArithmetic().sample(0, 2, nodes=48)).solved.all()
