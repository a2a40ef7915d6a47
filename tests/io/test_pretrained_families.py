"""Each family and each head, against what transformers computed from the same tiny files."""

import json

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds
from measureformer.io import context_length, prepare_image, whole_model
from tests.io import variants
from tests.io.variants import RECORDED, TINY, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLASSIFIERS = ["bert-classifier", "distilbert", "roberta", "mpnet", "dinov2-classifier"]
CLASSIFIERS += ["gpt2-classifier", "gpt-neox-classifier"]
DECODERS = ["llama3", "mistral", "qwen2", "qwen3", "gpt-neox"]
LABELS = ("curious", "mad", "late")


@jax.jit
def run(model, inputs, options):
    return model.body(model.embed(inputs, **options)).points, model(inputs, **options)


def error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", [*CLASSIFIERS, *DECODERS, "xlm-roberta", "dinov2"])
def test_outputs_match_transformers_also_after_saving(name, tmp_path, x64):
    mf.save(tmp_path / "model", mf.from_pretrained(TINY / name, head=name != "xlm-roberta"))
    model, types = mf.load(tmp_path / "model"), RECORDED.get(f"{name}_types")
    inputs = RECORDED.get(f"{name}_inputs", RECORDED["ids"])
    hidden, output = run(model, inputs, {} if types is None else {"types": types})
    # transformers takes RMS norms, rotary angles and interpolation in float32 whatever the type.
    tolerance = 1e-9 if "bert" in name or name in ("mpnet", "gpt2-classifier") else 2e-6
    assert error(hidden, RECORDED[f"{name}_hidden"]) < tolerance
    if model.head is not None:
        assert (
            error(output if name in DECODERS else output[0], RECORDED[f"{name}_logits"]) < tolerance
        )
    assert model.labels == (LABELS if name in CLASSIFIERS else None)


def test_an_embedder_matches_sentence_transformers(x64):
    model = mf.from_pretrained(TINY / "embedder", head=True)
    ids = mf.tokenize(TINY / "embedder", "Alice was so very").ids
    assert error(run(model, ids, {})[1][0], RECORDED["embedder_logits"]) < 1e-9


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": ["cls"]}, "first"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({}, "mean"),
    ],
)
def test_the_pooling_follows_its_file(tmp_path, options, kind):
    write(tmp_path, "embedder", {"1_Pooling/config.json": options})
    assert mf.from_pretrained(tmp_path, head=True).head[0].kind == kind


def test_dinov2s_picture_is_prepared_as_by_transformers():
    pixels = prepare_image(TINY / "dinov2", RECORDED["picture"])
    np.testing.assert_allclose(pixels, RECORDED["dinov2_inputs"], atol=1e-6)


def test_dinov2s_classifier_takes_the_size_that_its_head_was_made_for():
    with pytest.raises(ValueError, match=r"\[8, 12, 3\]"):
        mf.from_pretrained(TINY / "dinov2-classifier", head=True)(np.zeros((12, 12, 3)))


@pytest.mark.parametrize(
    ("message", "variant"),
    [
        ("hidden states. Pass head=True", {"base": "distilbert"}),
        ("language head. Pass head=True", {"base": "gpt2-classifier"}),
        ("holds a classifier", {"base": "roberta", "architectures": None}),
        ("trained Dense head", {"base": "embedder"}),
    ],
)
def test_a_trained_head_is_never_left_out_in_silence(tmp_path, message, variant):
    with pytest.warns(UserWarning, match=message):
        assert mf.from_pretrained(write(tmp_path, **variant)).labels is None


def pooling(**options):
    return {"base": "embedder", "files": {"1_Pooling/config.json": options}}


def modules(*entries):
    return {"base": "embedder", "files": {"modules.json": list(entries)}}


@pytest.mark.parametrize(
    ("message", "variant"),
    [
        (
            "BertForQuestionAnswering",
            {"base": "bert", "architectures": ["BertForQuestionAnswering"]},
        ),
        ("lack pooler.dense", {"base": "bert", "architectures": ["BertForSequenceClassification"]}),
        ("no architectures", {"base": "distilbert", "architectures": None}),
        ("id2label .* 3 outputs", {"base": "distilbert", "id2label": {"0": "yes", "1": "no"}}),
        ("'max'", pooling(pooling_mode_max_tokens=True)),
        (r"\['cls', 'mean'\]", pooling(pooling_mode=["cls", "mean"])),
        ("lists mine.Pooling", modules({"type": "mine.Pooling", "path": "1_Pooling"})),
        ("path in that folder", modules({"type": "Pooling", "path": "../1_Pooling"})),
    ],
)
def test_a_head_that_cannot_be_built_is_refused_and_a_report_goes_on(tmp_path, message, variant):
    with pytest.raises(ValueError, match=message):
        mf.from_pretrained(write(tmp_path, **variant), head=True)
    with pytest.warns(UserWarning, match=f"{message}.* Going on without"):
        assert whole_model(tmp_path).output == "hidden states"


def test_a_model_without_a_head_says_so():
    with pytest.raises(ValueError, match="without head=True"):
        mf.from_pretrained(TINY / "xlm-roberta", head=True)


def test_a_prompt_that_sentence_transformers_would_add_is_announced(tmp_path):
    files = {"config_sentence_transformers.json": {"default_prompt_name": "query"}}
    with pytest.warns(UserWarning, match="default_prompt_name"):
        mf.from_pretrained(write(tmp_path, "embedder", files), head=True)


def test_a_text_that_sentence_transformers_would_cut_is_announced(tmp_path):
    write(tmp_path, "embedder", {"sentence_bert_config.json": {"max_seq_length": 20}})
    assert len(mf.tokenize(tmp_path, 18 * "so ")) == 20
    with pytest.warns(UserWarning, match="only 20 of these 21 tokens"):
        mf.tokenize(tmp_path, 19 * "so ")


def test_scores_that_do_not_exclude_each_other_are_no_classes(tmp_path):
    assert whole_model(TINY / "distilbert").output == "classes"
    write(tmp_path, "distilbert", problem_type="multi_label_classification")
    assert whole_model(tmp_path).output == "scores"


@pytest.mark.parametrize(
    ("base", "option", "value"),
    [
        ("distilbert", "n_heads", 3),
        ("roberta", "pad_token_id", 31),
        ("mpnet", "relative_attention_num_buckets", 16),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen2", "layer_types", ["full_attention", "linear_attention"]),
        ("qwen3", "rope_parameters", {"rope_type": "yarn", "factor": 4.0}),
        ("llama3", "rope_scaling", variants.LLAMA3 | {"high_freq_factor": 0.5}),
        ("gpt-neox", "rotary_emb_base", "large"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, base, option, value):
    with pytest.raises(ValueError, match=option):
        mf.from_pretrained(write(tmp_path, base, **{option: value}), head=True)


def test_positions_start_after_the_padding():
    assert (context_length(TINY / "roberta"), context_length(TINY / "mpnet")) == (31, 100)


def test_padding_in_a_text_is_announced(tmp_path):
    write(tmp_path, **variants.settings("mpnet"))
    with pytest.warns(UserWarning, match="padding token"):
        mf.tokenize(tmp_path, "red <pad> red")


def test_a_pair_is_cut_in_its_second_text():
    tokens = mf.tokenize(TINY / "bert", "she was", pair="she was very").excerpt(7)
    assert "".join(tokens.pieces()) == "[CLS] she was [SEP] she was [SEP]"
    assert tokens.types.tolist() == [0, 0, 0, 0, 1, 1, 1]
    with pytest.raises(ValueError, match="pair is empty"):
        mf.tokenize(TINY / "bert", "she", pair=" ")


def test_types_are_never_ignored():
    model, ids = mf.from_pretrained(TINY / "gpt2"), np.array([3, 4])
    with pytest.raises(ValueError, match="no token types"):
        model(ids, types=[0, 1])
    assert np.isnan(jax.jit(lambda types: model.embed(ids, types=types).points)(ids - 3)[1]).all()
    with pytest.raises(ValueError, match="Token type 2 is outside"):
        mf.from_pretrained(TINY / "bert")(ids, types=[0, 2])
    with pytest.raises(ValueError, match="2 ids but 1 types"):
        mf.from_pretrained(TINY / "bert")(ids, types=[0])


def test_a_measure_is_sent_to_the_body():
    with pytest.raises(TypeError, match=r"Transformer\(model.body, model.head\)"):
        mf.probes.flip(jax.random.key(0), mf.from_pretrained(TINY / "bert"), mf.Measure([0.0]))


def test_many_labels_print_in_short():
    model = mf.from_pretrained(TINY / "vit").replace(labels=tuple(map(str, range(1000))))
    assert "992 more" in repr(model)


@pytest.mark.parametrize("name", ["mpnet", "llama3", "qwen2", "gpt-neox", "dinov2-classifier"])
def test_the_bounds_cover_a_family(name, x64):
    model = mf.from_pretrained(TINY / name, head=True)
    layer = mf.Transformer(model.body[1:], *[model.head] * (name in CLASSIFIERS))
    points = np.random.default_rng(0).normal(size=(4, RECORDED[f"{name}_hidden"].shape[1]))
    mu = mf.Measure(points, positions=[0, 1, 5, 6])
    jacobian = np.asarray(
        jax.jit(jax.jacfwd(lambda x: layer(mu.replace(points=x)).points))(mu.points)
    )
    # The best move of one token, by ascent on the sum of the outputs' speeds.
    moves = np.ones(jacobian.shape[2:])
    for _ in range(200):
        moves /= np.linalg.norm(moves, axis=1, keepdims=True)
        images = np.einsum("iajb,jb->jia", jacobian, moves)
        speeds = np.linalg.norm(images, axis=2)
        moves = np.einsum("iajb,jia->jb", jacobian, images / (speeds[..., None] + 1e-300))
    proven = np.exp(bounds.log_local_lipschitz(layer, mu, margin=0.0))
    assert 1 <= proven / speeds.sum(1).max() < 1.1


def test_the_bounds_refuse_a_norm_on_the_heads_by_name():
    model = mf.from_pretrained(TINY / "qwen3")
    mu, (attention, _) = model.embed(RECORDED["ids"]), mf.core.walk.attentions(model.body)
    bare = attention.replace(encoding=None, causal=False, query_norm=None)
    for bound in (
        lambda: bounds.log_lipschitz(bare, radius=1.0),
        lambda: jax.jit(lambda layer: bounds.log_lipschitz(layer, radius=1.0))(bare),
        lambda: bounds.log_hull_lipschitz(bare, mu),
        lambda: bounds.holder_exponent(bare, beta=1.0),
        lambda: bounds.log_local_lipschitz(bare, mu, margin=0.0),
        lambda: bounds.output_distance(bare, mu, margin=0.1),
        lambda: bounds.certified_margin(bare, mu),
    ):
        with pytest.raises(bounds.NotCovered, match="key_norm"):
            bound()


REAL = json.loads((TINY / "real.json").read_text())


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
        "facebook/dinov2-small",
    ],
)
def test_real_weights_give_the_answer_of_transformers(name):
    from sklearn.datasets import load_sample_image

    record = REAL["models"][name]
    model = mf.from_pretrained(name, head=record["head"])
    if "dino" in name:
        inputs, options = prepare_image(name, load_sample_image("china.jpg")), {}
    else:
        first, pair = (REAL["query"], REAL["text"]) if "cross" in name else (REAL["text"], None)
        tokens = mf.tokenize(name, first, pair=pair)
        inputs, options = tokens.ids, {"types": tokens.types}
    assert error(run(model, inputs, options)[1][0, :8], np.array(record["answer"])) < 1e-4
