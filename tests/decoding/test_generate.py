"""With a whole cache, decoding gives what the model gives when it reads everything at once."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import measureformer as mf
from measureformer import decoding
from measureformer.decoding import _generate, _reader
from tests.decoding.models import DIM, VOCABULARY, attention, llama, model_of, plain_logits, tokens
from tests.io.variants import RECORDED, TINY

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    return llama()


def tangled():
    """Every composite, an attention that runs twice, a window, a bias, and a head that attends."""
    twice, window = attention(0), attention(1, window=3, encoding=None)
    biased = attention(2, encoding=mf.RelativeBias.init(KEY, heads=4, reach=3, scale=50.0))
    return model_of(
        mf.Sum(mf.Residual(twice), window),
        mf.Cross(mf.Residual(biased), mf.Transformer(mf.Residual(twice), mf.Residual(window))),
        length=12,
        head=mf.Transformer(twice, mf.Linear.init(KEY, dim=DIM, out_dim=VOCABULARY)),
    )


def test_any_wiring_gives_the_models_own_logits(x64):
    model, ids = tangled(), tokens(12)
    cache = decoding.prefill(model, ids[4:8], cache=decoding.prefill(model, ids[:4]))
    found = decoding.logits(model, ids[8:], cache=cache)
    np.testing.assert_allclose(found, plain_logits(model, ids)[8:], atol=1e-12)
    assert cache.ids.tolist() == ids[:8].tolist()


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gpt-neox"])
def test_loaded_models_give_the_logits_of_transformers(name):
    model, ids = mf.from_pretrained(TINY / name), RECORDED["ids"]
    half = len(ids) // 2
    found = decoding.logits(model, ids[-half:], cache=decoding.prefill(model, ids[:-half]))
    expected = RECORDED[f"{name}_logits"][-half:]
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


def test_logits_work_under_jit_vmap_and_grad(model):
    def cached(model, ids):
        return decoding.logits(model, ids[6:], cache=decoding.prefill(model, ids[:6]))

    def slopes(logits):
        loss = jax.grad(lambda model, ids: jnp.sum(jnp.sin(logits(model, ids))))
        return jax.jit(jax.vmap(loss, (None, 0)))(small, tokens(24).reshape(2, 12))

    small = model.replace(body=model.body[1:])
    found, expected = slopes(cached), slopes(lambda model, ids: model(ids)[6:])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_branches_do_not_see_each_other(model):
    prompt, branches = tokens(6), tokens(18, seed=1).reshape(6, 3)
    found = decoding.branch_logits(model, branches, decoding.prefill(model, prompt))
    for index, branch in enumerate(branches.T):
        expected = plain_logits(model, np.r_[prompt, branch])[6:]
        np.testing.assert_allclose(found[:, index], expected, atol=1e-5)


def test_greedy_text_is_the_models_likeliest_however_the_prompt_is_split(model):
    ids = tokens(6)
    new = decoding.generate(KEY, model, ids, steps=7)
    assert new.tolist() == plain_logits(model, np.r_[ids, new[:-1]])[5:].argmax(1).tolist()
    cache = decoding.prefill(model, ids)
    for _ in range(2):  # The cache is left as it was.
        assert decoding.generate(KEY, model, [], steps=7, cache=cache).tolist() == new.tolist()
    rest = decoding.generate(KEY, model, new[:1], steps=6, cache=cache)
    assert rest.tolist() == new[1:].tolist()


def test_it_stops_after_the_end_token(model):
    def write(model, **options):
        return decoding.generate(KEY, model, tokens(6), steps=9, temperature=2, **options).tolist()

    free = write(model)
    ending = model.replace(end_ids=(free[3],))
    assert write(ending) == write(model, end_ids=[free[3]]) == free[: free.index(free[3]) + 1]
    assert write(ending, end_ids=()) == free


def test_a_step_compiles_once_for_all_steps_blocks_and_near_lengths(model):
    decoding.generate(KEY, model, tokens(6), steps=2)
    programs = _reader._advance._cache_size()
    decoding.generate(KEY, model, tokens(6, seed=1), steps=np.int64(40), temperature=0.5)
    assert _reader._advance._cache_size() == programs


def test_samples_follow_the_softmax_at_that_temperature():
    logits = np.float32([0, 1, -np.inf, 2.5, -1])
    counts = np.bincount(_generate._choose(KEY, np.tile(logits, (20_000, 1)), 2.0)[1])
    expected = 20_000 * special.softmax(logits.astype(float) / 2)
    assert counts[2] == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=3, max_size=3),
    st.floats(0, 3e38),
)
def test_no_temperature_draws_a_forbidden_or_hopeless_token(logits, temperature):
    scores = np.float32([[-np.inf, *logits]])
    (token,) = _generate._choose(KEY, scores, temperature)[1]
    assert token > 0
    assert logits[token - 1] >= max(logits) - 100 * temperature - 2e-38


def test_broken_logits_are_refused(model):
    broken = model.replace(embed=mf.Embedding(model.embed.tokens.at[-1].set(jnp.nan)))
    with pytest.raises(ValueError, match="NaN or infinite"):
        decoding.generate(KEY, broken, np.zeros(6, int), steps=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: decoding.prefill(m.body, [1]), "TokenModel with an Embedding"),
        (lambda m: decoding.prefill(model_of(attention(0, causal=False)), [1]), "not causal"),
        (lambda m: decoding.prefill(model_of(mf.Pool()), [1]), "holds a Pool"),
        (lambda m: decoding.prefill(m, []), "empty"),
        (lambda m: decoding.prefill(m, [[1, 2]]), "one sequence of integers"),
        (lambda m: decoding.prefill(m, "text"), "mf.tokenize"),
        (lambda m: decoding.logits(m, [VOCABULARY]), "outside this model's range"),
        (lambda m: decoding.logits(m, [2**32 + 1]), "outside this model's range"),
        (lambda m: decoding.logits(m, [1], cache=[1]), "must come from"),
        (lambda m: decoding.generate(KEY, m, [1], steps=0), "steps"),
        (lambda m: decoding.generate(KEY, m, [1], steps=1, temperature=-1), "temperature"),
        (lambda m: decoding.generate(KEY, m.replace(head=None), tokens(6), steps=1), "no logits"),
        (lambda m: decoding.generate(KEY, model_of(length=4), [1, 2], steps=4), "needs 5 pos"),
        (lambda m: jax.jit(lambda x: decoding.generate(KEY, m, x, steps=1))(tokens(1)), "jit"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)


def test_a_cache_refuses_every_other_model(model, tmp_path):
    cache, first = decoding.prefill(model, tokens(6)), model.body[0][0].layers[1]

    def changed(**fields):
        return model.replace(body=mf.core.walk.replace(model.body, first, first.replace(**fields)))

    one_word = model.replace(embed=mf.Embedding(model.embed.tokens.at[7, 0].add(1e-6)))
    no_skip = mf.Transformer(mf.Transformer(*model.body[0][0].layers), model.body[0][1])
    others = [one_word, changed(encoding=mf.Rotary(500.0)), changed(scale=1.0)]
    others += [model.replace(body=mf.Transformer(no_skip, *model.body[1:]))]
    for other in *others, model.replace(body=model.body[1:]):
        with pytest.raises(ValueError, match="different model"):
            decoding.logits(other, tokens(6), cache=cache)
    with pytest.raises(ValueError, match="different model"):
        decoding.logits(one_word, tokens(6), cache=jax.jit(decoding.prefill)(model, [1, 2]))
    with pytest.raises(ValueError, match="different model"):
        jax.jit(lambda ids: decoding.logits(one_word, ids, cache=cache))(tokens(6))
    mf.save(tmp_path / "scaled", changed(scale=1))
    decoding.logits(
        mf.load(tmp_path / "scaled"), [1], cache=decoding.prefill(changed(scale=1), [1])
    )
    mf.save(tmp_path / "model", changed(backend="tiled"))
    np.testing.assert_array_equal(
        decoding.logits(mf.load(tmp_path / "model"), tokens(6), cache=cache),
        decoding.logits(model, tokens(6), cache=cache),
    )


@pytest.mark.parametrize(
    ("generation", "expected"),
    [(None, (5,)), ('{"eos_token_id": [3, 4]}', (3, 4)), ("{}", None), ("{damaged", (5,))],
)
def test_end_tokens_come_from_the_models_files(tmp_path, generation, expected):
    folder = shutil.copytree(TINY / "llama", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 5}))
    if generation:
        (folder / "generation_config.json").write_text(generation)
    mf.save(tmp_path / "saved", mf.from_pretrained(folder))
    assert mf.load(tmp_path / "saved").end_ids == expected
