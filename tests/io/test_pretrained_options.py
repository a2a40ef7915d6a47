"""An option that transformers honours is followed, or is named."""

import json

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer.io._pretrained import context_length, prepare_image
from tests.io import variants
from tests.io.variants import RECORDED, settings, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ANSWERS = json.loads(variants.ANSWERS.read_text())
run = jax.jit(lambda model, inputs: model(inputs))


def assert_answers(name, found, tolerance):
    expected = np.array(ANSWERS[name])
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", variants.MODELS)
def test_a_model_is_that_of_transformers(tmp_path, x64, name):
    base = variants.MODELS[name]["base"]
    model = mf.from_pretrained(write(tmp_path, **variants.MODELS[name]))
    found = run(model, RECORDED["pixels"])[0] if base == "vit" else run(model, RECORDED["ids"])[-2]
    # transformers takes RMS norms and rotary angles in float32, whatever the weights' type.
    assert_answers(name, found, 1e-9 if base.startswith(("bert", "gpt2", "vit")) else 1e-5)


@pytest.mark.parametrize("name", variants.PICTURES)
def test_a_picture_is_scored_as_by_transformers(tmp_path, x64, name):
    pixels = prepare_image(write(tmp_path, **variants.PICTURES[name]), variants.picture(name))
    assert_answers(name, run(mf.from_pretrained(tmp_path, head=True), pixels)[0], 1e-6)


@pytest.mark.parametrize("name", variants.TOKENIZERS)
def test_the_ids_are_those_of_transformers(tmp_path, name):
    variant = variants.TOKENIZERS[name]
    tokens = mf.tokenize(write(tmp_path, **variant), variants.TEXTS[variant["base"]])
    assert tokens.ids.tolist() == ANSWERS[name]


@pytest.mark.parametrize("name", variants.PAIRS)
def test_a_pairs_ids_and_types_are_those_of_transformers(tmp_path, name):
    variant = variants.PAIRS[name]
    folder, first = write(tmp_path, **variant), variants.TEXTS[variant["base"]]
    tokens = mf.tokenize(folder, first, pair=variants.SECOND)
    assert [tokens.ids.tolist(), tokens.types.tolist()] == ANSWERS[name]


def test_a_picture_of_another_shape_is_refused_also_after_saving(tmp_path):
    mf.save(tmp_path / "vit.safetensors", mf.from_pretrained(variants.TINY / "vit"))
    with pytest.raises(ValueError, match=r"\[8, 12, 3\], but got shape \(12, 8, 3\)"):
        mf.load(tmp_path / "vit.safetensors")(RECORDED["pixels"].swapaxes(0, 1))


def test_an_edge_that_no_patch_covers_is_ignored(tmp_path):
    model = mf.from_pretrained(write(tmp_path, "vit", image_size=[10, 15]))
    pixels = np.pad(RECORDED["pixels"], [(0, 2), (0, 3), (0, 0)], constant_values=9)
    np.testing.assert_allclose(run(model, pixels)[0], RECORDED["vit_logits"], atol=1e-5)


def test_the_context_length_follows_the_name_that_wins(tmp_path):
    assert context_length(write(tmp_path, **variants.MODELS["aliases for the sizes"])) == 32
    assert context_length(write(tmp_path, "bert", n_positions=5)) == 32


def without(part):
    return {"model.safetensors": lambda old: {key: old[key] for key in old if part not in key}}


@pytest.mark.parametrize(
    ("message", "variant"),
    [
        ("lack lm_head.weight", {"base": "llama-options", "tie_word_embeddings": False}),
        ("lack lm_head", {"base": "gpt2", "tie_word_embeddings": False, "architectures": None}),
        ("lack classifier.weight", {"base": "vit", "files": without("classifier")}),
        (
            "Answering.*hidden states",
            {"base": "bert", "architectures": ["BertForQuestionAnswering"]},
        ),
        ("Token.*language head", {"base": "gpt2", "architectures": ["GPT2ForTokenClassification"]}),
        ("adapter_config.json", {"base": "llama", "files": {"adapter_config.json": {}}}),
    ],
)
def test_a_part_that_is_left_out_is_announced(tmp_path, message, variant):
    with pytest.warns(UserWarning, match=message) as caught:
        mf.from_pretrained(write(tmp_path, **variant))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_model_that_declares_no_head_needs_none(tmp_path):
    write(tmp_path, "llama-options", tie_word_embeddings=False, architectures=["LlamaModel"])
    assert mf.from_pretrained(tmp_path).head is None


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("transformers_weights", "../model.safetensors"),
        ("transformers_weights", "adapter_model.bin"),
        ("configuration_files", ["config.4.0.0.json"]),
        ("per_layer_config", {"0": {"hidden_act": "relu"}}),
        ("rope_parameters", {"full_attention": variants.rope(7.0)}),
    ],
)
def test_an_option_that_is_not_followed_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(ValueError, match=option):
        mf.from_pretrained(write(tmp_path, "llama", **{option: value}))


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    both = {"model.safetensors": lambda old: old | variants.NEWER_VIT["model.safetensors"](old)}
    with pytest.raises(ValueError, match="no place for"):
        mf.from_pretrained(write(tmp_path, "vit", both))


@pytest.mark.parametrize(
    "options",
    [
        {"size": {"height": 12, "width": 8}},
        {"size": {"shortest_edge": 8}},
        {"size": {"longest_edge": 12}},
        {"size": 2**30},
        {"do_resize": False},
        {"crop_size": 8, "do_center_crop": True},
        {"pad_size": 16, "do_pad": True},
        {"image_processor_type": "ConvNextImageProcessor"},
    ],
)
def test_a_processor_that_is_not_followed_is_refused_by_name(tmp_path, options):
    write(tmp_path, "vit", {"preprocessor_config.json": options})
    with pytest.raises(ValueError, match=f"preprocessor_config.json sets {next(iter(options))} "):
        prepare_image(tmp_path, RECORDED["picture"])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("RobertaTokenizer", {"tokenizer_class": "RobertaTokenizer"}),
        ("GPT2Tokenizer", {"tokenizer_class": "GPT2Tokenizer"}),
        ("auto_map", {"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}}),
        (r"lacks <cls>", {"cls_token": "<cls>"}),
    ],
)
def test_a_tokenizer_that_is_not_followed_is_announced(tmp_path, message, options):
    with pytest.warns(UserWarning, match=message) as caught:
        assert mf.tokenize(write(tmp_path, **settings("bert", **options)), "red").text == [5]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_tokenizer_option_of_the_wrong_type_is_named(tmp_path):
    with pytest.raises(ValueError, match="sets do_lower_case to 'no'"):
        mf.tokenize(write(tmp_path, **settings("bert", do_lower_case="no")), "red")


def test_a_wild_id_is_refused_before_memory_is_asked_for(tmp_path):
    words = variants.WORD_PIECES["model"]
    damaged = variants.WORD_PIECES | {"model": words | {"vocab": words["vocab"] | {"x": 2**24 + 1}}}
    with pytest.raises(ValueError, match="an id of 16777217"):
        mf.tokenize(write(tmp_path, **settings("bert", {"tokenizer.json": damaged})), "red")
