"""Compressed caches, against NumPy and against caches whose right answer is known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import measureformer as mf
from measureformer import decoding
from measureformer.decoding import Head, _budgets, _rehearsal
from measureformer.decoding._reader import Seen
from tests.decoding.models import attention, llama, model_of, plain_logits, tokens

KEY = jax.random.key(0)
PROMPT, NEXT = tokens(60), tokens(16, seed=1)


@pytest.fixture(scope="module")
def model():
    return llama()


@pytest.fixture(scope="module")
def whole(model):
    return decoding.prefill(model, PROMPT)


@pytest.fixture(scope="module")
def small(model, whole):
    return decoding.compress(KEY, model, whole, ratio=0.15)


def kl(expected, got):
    p, q = (special.softmax(np.float64(x), axis=-1) for x in (expected, got))
    return special.rel_entr(p, q).sum(-1).mean()


def test_it_keeps_the_share_asked_for_in_ragged_storage(whole, small):
    sizes = np.array(small.sizes)
    assert 0.12 * 60 < sizes.mean() <= 0.15 * 60
    assert len(np.unique(sizes)) > 1
    entry = 4 * (4 + 4 + 1)
    assert whole.nbytes - small.nbytes == entry * (60 - sizes).sum()
    assert small.measure(1, 0).points.shape == (sizes[1, 0], 8)


def test_it_predicts_far_better_than_any_tokens_kept_or_its_atoms_unweighted(model, whole, small):
    def loss(heads):
        found = decoding.logits(model, NEXT, cache=decoding.with_heads(whole, heads))
        return kl(plain_logits(model, np.r_[PROMPT, NEXT])[60:], found)

    atoms, everything = decoding.heads_of(small), decoding.heads_of(whole)
    last = [Head(*(x[-9:] for x in head)) for head in everything]
    unweighted = [head._replace(log_weights=0 * head.log_weights) for head in atoms]
    assert loss(atoms) < min(loss(last), loss(unweighted)) / 3


def test_the_error_estimates_the_kl_on_the_models_own_continuations(model, whole, small):
    losses = []
    for key in jax.random.split(jax.random.key(1), 24):
        ids = decoding.generate(key, model, [], steps=16, cache=whole, temperature=1)
        losses.append(kl(*(decoding.logits(model, ids, cache=cache) for cache in (whole, small))))
    spread = np.std(losses, ddof=1)
    assert abs(small.error.kl - np.mean(losses)) < 4 * spread * np.hypot(16**-0.5, 24**-0.5)
    assert 0.4 < small.error.standard_error / (spread / 4) < 2.5
    assert "estimate" in repr(small) and float(small.error) == small.error.kl


def test_weighted_ragged_atoms_act_as_the_tokens_that_they_split(model, whole):
    heads = []
    for copies, head in enumerate(decoding.heads_of(whole)):
        counts = np.r_[copies + 2, np.ones(59, int)]
        split = head._replace(log_weights=-np.log(counts, dtype="float32"))
        heads.append(Head(*(np.repeat(x, counts, axis=0) for x in split)))
    longer = decoding.prefill(model, NEXT, cache=decoding.with_heads(whole, heads))
    assert longer.sizes == ((77, 78), (79, 80))
    expected = plain_logits(model, np.r_[PROMPT, NEXT, NEXT])[76:]
    np.testing.assert_allclose(decoding.logits(model, NEXT, cache=longer), expected, atol=1e-5)


def test_repeated_tokens_merge_without_loss():
    model = model_of(mf.Residual(attention(0, encoding=None)))
    whole = decoding.prefill(model, np.r_[5, PROMPT[1:] % 3])
    small = decoding.compress(KEY, model, whole, ratio=4.5 / 60, steps=1, estimate=False)
    assert small.sizes == ((4, 4),) and small.error is None
    counts = np.sort(np.r_[1, np.bincount(PROMPT[1:] % 3)])
    np.testing.assert_allclose(np.sort(60 * small.measure(0, 1).weights), counts, rtol=1e-3)
    found, expected = (decoding.logits(model, NEXT, cache=cache) for cache in (small, whole))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_cache_is_saved_continued_and_compressed_again(model, small, tmp_path):
    mf.save(tmp_path / "cache", small)
    loaded = mf.load(tmp_path / "cache")
    assert repr(loaded) == repr(small)
    continued = decoding.prefill(model, NEXT[:4], cache=loaded)
    assert continued.error is None
    np.testing.assert_allclose(
        decoding.logits(model, NEXT[4:], cache=continued),
        decoding.logits(model, NEXT, cache=small)[4:],
        atol=1e-5,
    )
    again = decoding.compress(KEY, model, loaded, ratio=0.5, estimate=False)
    assert np.sum(again.sizes) <= np.sum(small.sizes) / 2


def test_keeping_everything_costs_nothing(model, whole):
    same = decoding.compress(KEY, model, whole, ratio=1)
    assert same._layers is whole._layers and same.error.kl == 0


@pytest.mark.parametrize(("length", "branches", "reach"), [(11, 1, 4), (3, 2, 3)])
def test_a_querys_rest_is_its_attention_on_the_tokens_before_it(length, branches, reach):
    rng, n = np.random.default_rng(0), length * branches
    q, k, v = (np.float32(rng.normal(size=(n, heads, 4))) for heads in (4, 2, 2))
    back = np.minimum(rng.integers(0, reach, n), np.arange(n) // branches)
    turns, layer = rng.integers(0, 99, n), attention(0)
    found = _rehearsal._queries(
        layer, Seen(q, k, v, 1), back, turns, reach=reach, branches=branches
    )
    turned = layer.encoding._turn(jnp.asarray(q), turns) / 2
    for t, h in itertools.product(range(n), range(4)):
        rows = t - branches * np.arange(back[t] + 1)
        scores = k[rows, h // 2] @ q[t, h] / 2
        expected = (
            turned[t, h],
            special.logsumexp(scores),
            special.softmax(scores) @ v[rows, h // 2],
        )
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(got[h // 2, t, h % 2], wanted, atol=1e-5)


def test_budgets_are_the_best_for_convex_losses_and_jump_a_plateau():
    sizes = np.arange(2, 8)
    losses = np.array([[9.0], [1.0], [4.0]]) / sizes[None]
    choices = np.array(list(itertools.product(range(6), repeat=3)))
    affordable = choices[sizes[choices].sum(1) <= 13]
    best = affordable[losses[np.arange(3), affordable].sum(1).argmin()]
    assert _budgets.allocate(losses, sizes, 13).tolist() == best.tolist()
    losses[1] = [9, 9, 9, 9, 9, 0]
    assert _budgets.allocate(losses, sizes, 11).tolist() == [0, 5, 0]


@pytest.mark.parametrize(
    ("ratio", "message"),
    [(8, "share to keep"), (np.nan, "share to keep"), ("1/8", "one number"), (0.02, "Keep 0.0334")],
)
def test_a_bad_ratio_is_named(model, whole, ratio, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decoding.compress(KEY, model, whole, ratio=ratio)


@pytest.mark.parametrize(
    ("layer", "length", "message"),
    [
        (lambda: attention(0, encoding=mf.RelativeBias.init(KEY, heads=4, reach=2)), 9, "position"),
        (lambda: attention(0, window=8), 9, "fill the model's"),
        (lambda: attention(0), 8, "fill the model's"),
    ],
)
def test_models_whose_tokens_cannot_merge(layer, length, message):
    model = model_of(layer(), length=length)
    cache = decoding.prefill(model, tokens(8))
    with pytest.raises(ValueError, match=message):
        decoding.compress(KEY, model, cache, ratio=0.5)


def test_merged_tokens_cannot_outlive_a_window():
    model = model_of(attention(0, window=12))
    whole = decoding.prefill(model, tokens(8))
    halved = [Head(*(x[:4] for x in head)) for head in decoding.heads_of(whole)]
    with pytest.raises(ValueError, match="window of 12"):
        decoding.logits(model, tokens(5), cache=decoding.with_heads(whole, halved))
