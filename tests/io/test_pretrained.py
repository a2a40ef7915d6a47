import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import measureformer as mf
from measureformer.io._pretrained import context_length, prepare_image, tokenize

TINY = Path(__file__).parents[1] / "data" / "pretrained"
RECORDED = dict(np.load(TINY / "recorded.npz"))
MODELS = ["bert", "gpt2", "gpt2-options", "vit", "llama", "llama-options"]


@jax.jit
def run(model, inputs):
    return model.body(model.embed(inputs)).points, model(inputs)


def error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()


def copy(name, folder, **options):
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | options))
    return folder


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({key: value.copy() for key, value in load_file(path).items()}), path)


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_match_transformers(name, dtype):
    model = mf.from_pretrained(TINY / name)
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {dtype}
    hidden, output = run(model, RECORDED["pixels" if name == "vit" else "ids"])
    # transformers takes Llama's norms and angles in float32, whatever the weights' type.
    tolerance = 1e-5 if dtype == "float32" or "llama" in name else 1e-9
    assert error(hidden, RECORDED[f"{name}_hidden"]) < tolerance
    expected = RECORDED[f"{name}_hidden" if name == "bert" else f"{name}_logits"]
    assert error(output[0] if name == "vit" else output, expected) < tolerance


def test_body_is_the_blocks_then_a_final_norm():
    assert [type(part) for part in mf.from_pretrained(TINY / "bert").body] == [mf.Transformer] * 2
    gpt2 = mf.from_pretrained(str(TINY / "gpt2"))
    assert [type(part) for part in gpt2.body] == [mf.Transformer, mf.Transformer, mf.Norm]
    assert isinstance(gpt2.head, mf.TiedHead)


def test_dtype_is_honoured_or_refused():
    model = mf.from_pretrained(TINY / "llama", dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"bfloat16"}
    with pytest.raises(ValueError, match="enable_x64"):
        mf.from_pretrained(TINY / "bert", dtype="float64")
    with pytest.raises(ValueError, match="floating"):
        mf.from_pretrained(TINY / "bert", dtype="int8")


def test_older_bert_names_load_alike(tmp_path):
    def rename(key):
        key = key.removeprefix("bert.")
        return key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    buffers = {"embeddings.position_ids": np.arange(32)[None]}
    copy("bert", tmp_path, position_embedding_type="absolute", note="ours", pruned_heads={})
    edit_weights(tmp_path, lambda old: {rename(key): old[key] for key in old} | buffers)
    assert_same(mf.from_pretrained(tmp_path), mf.from_pretrained(TINY / "bert"))


def test_older_llama_options_load_alike(tmp_path):
    copy("llama", tmp_path, rope_parameters=None, rope_theta=50, rope_scaling=None)
    assert_same(mf.from_pretrained(tmp_path), mf.from_pretrained(TINY / "llama"))


def test_a_bert_decoder_is_causal(tmp_path):
    model = mf.from_pretrained(copy("bert", tmp_path, is_decoder=True))
    first, second = (run(model, np.array([3, 4, last]))[0] for last in (5, 6))
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-6)
    assert not np.allclose(first[2], second[2], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("bert", "model_type", "t5"),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "hidden_act", "mish"),
        ("bert", "add_cross_attention", True),
        ("bert", "num_attention_heads", 3),
        ("bert", "auto_map", {"AutoModel": "custom.Model"}),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("gpt2", "quantization_config", {"bits": 4}),
        ("llama", "rope_scaling", {"rope_type": "dynamic", "factor": 8.0}),
        ("llama", "rope_parameters", {"rope_type": "yarn"}),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "sliding_window", 4),
        ("llama", "is_causal", False),
        ("vit", "layer_norm_eps", "small"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, name, option, value):
    with pytest.raises(ValueError, match=option):
        mf.from_pretrained(copy(name, tmp_path, **{option: value}))


KEY = "transformer.h.1.ln_2.bias"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda old: old | {"transformer.h.0.adapter": old[KEY]}, "h.0.adapter"),
        (lambda old: old | {"h.1.ln_2.bias": old[KEY]}, "h.1.ln_2.bias twice"),
        (lambda old: {key: old[key] for key in old if key != KEY}, "lack h.1.ln_2.bias"),
        (lambda old: old | {KEY: old[KEY][:3]}, rf"{KEY} has shape \[3\]"),
        (lambda old: old | {KEY: old[KEY].astype(np.int8)}, f"{KEY} is stored as I8"),
        (lambda old: old | {KEY: old[KEY] * np.nan}, f"{KEY} holds a value that is NaN"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, edit, message):
    edit_weights(copy("gpt2", tmp_path), edit)
    with pytest.raises(ValueError, match=message):
        mf.from_pretrained(tmp_path)


def test_broken_and_missing_files_are_named(tmp_path):
    weights = copy("gpt2", tmp_path) / "model.safetensors"
    with pytest.raises(ValueError, match="is a file"):
        mf.from_pretrained(weights)
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match="truncated"):
        mf.from_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never read"):
        mf.from_pretrained(tmp_path)
    for shard, message in [("part-1", "no part-1"), ("../part-1", "file in that folder")]:
        index = json.dumps({"weight_map": {"wte.weight": shard}})
        (tmp_path / "model.safetensors.index.json").write_text(index)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            mf.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        mf.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        mf.from_pretrained(str(tmp_path / "absent"))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS | st.sampled_from([0, 1, 3, 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)


@settings(max_examples=60)
@given(name=st.sampled_from(MODELS), value=VALUES, data=st.data())
def test_any_configuration_loads_or_raises_value_error(tmp_path, name, value, data):
    options = json.loads((TINY / name / "config.json").read_text())
    folder = copy(name, tmp_path / name, **{data.draw(st.sampled_from(sorted(options))): value})
    try:
        model = mf.from_pretrained(folder)
    except ValueError as refusal:
        assert "config.json" in str(refusal)
    else:
        assert len(model.body) == (2 if name == "bert" else 3)


def test_hub_names_download_only_what_is_needed(monkeypatch):
    import huggingface_hub

    asked = []

    def download(name, file):
        asked.append(file)
        if name != "tiny/llama":
            raise RuntimeError("no route to the hub")
        if not (TINY / "llama" / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return TINY / "llama" / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same(mf.from_pretrained("tiny/llama"), mf.from_pretrained(TINY / "llama"))
    assert "tokenizer.json" not in asked
    with pytest.raises(OSError, match=r"tiny/other .* no route to the hub"):
        mf.from_pretrained("tiny/other")


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("huggingface_hub", lambda: mf.from_pretrained("tiny/llama")),
        ("tokenizers", lambda: tokenize(TINY / "bert", "Alice")),
        ("PIL.Image", lambda: prepare_image(TINY / "vit", RECORDED["picture"])),
    ],
)
def test_a_missing_extra_gives_the_command(monkeypatch, module, call):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "measureformer\[hub\]"'):
        call()


def test_a_folder_needs_neither_pytorch_nor_the_extra():
    script = (
        "import sys, measureformer as mf; mf.from_pretrained(sys.argv[1]);"
        "print(sorted({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, TINY / "llama"]
    assert subprocess.check_output(command, text=True, cwd=TINY.parents[2]).strip() == "[]"


def test_text_is_neither_padded_nor_cut():
    assert tokenize(TINY / "bert", "Alice").ids.tolist() == [1, 11, 2]
    tokens = tokenize(TINY / "bert", "Alice, she was\nvery <b>")
    assert "".join(tokens.pieces()) == "[CLS] alice , she was very [UNK] [UNK] [UNK] [SEP]"
    assert context_length(TINY / "bert") == context_length(TINY / "gpt2") == 32


def test_an_excerpt_keeps_the_added_tokens():
    tokens = tokenize(TINY / "bert", "Alice, she was very")
    assert tokens.excerpt(4, start=2).pieces() == ["[CLS]", " she", " was", " [SEP]"]
    assert tokens.excerpt(100) == tokens
    with pytest.raises(ValueError, match="no room"):
        tokens.excerpt(2)


@pytest.mark.parametrize("text", ["", " \n", "\x00"])
def test_text_without_tokens_is_refused(text):
    with pytest.raises(ValueError, match="at least one word"):
        tokenize(TINY / "bert", text)


def test_pictures_are_prepared_as_by_transformers(tmp_path):
    from PIL import Image

    picture = Image.fromarray(RECORDED["picture"])
    picture.convert("RGBA").save(tmp_path / "picture.png")
    for image in (RECORDED["picture"], picture, tmp_path / "picture.png"):
        pixels = prepare_image(TINY / "vit", image)
        np.testing.assert_allclose(pixels, RECORDED["pixels"], atol=1e-6)


def test_sixteen_bit_grey_keeps_its_shades(tmp_path):
    from PIL import Image

    grey = RECORDED["picture"][..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    pixels = prepare_image(TINY / "vit", tmp_path / "deep.png")
    np.testing.assert_array_equal(pixels, prepare_image(TINY / "vit", grey))


def test_what_is_not_a_picture_is_refused():
    with pytest.raises(ValueError, match="as a picture"):
        prepare_image(TINY / "vit", TINY / "vit" / "config.json")
    with pytest.raises(ValueError, match="uint8"):
        prepare_image(TINY / "vit", RECORDED["pixels"])
