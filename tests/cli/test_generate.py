import json

import jax
import pytest

import measureformer as mf
from measureformer import decoding
from measureformer.cli import main
from measureformer.io import as_chat
from tests.io.variants import write

TEXT = "Alice was so very down, and she was in it."
TEMPLATE = "{{ bos_token }} {% for m in messages %}you {{ m.content }}{% endfor %} as her"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "story.txt").write_bytes(f"\ufeff{TEXT}\r\n".encode())
    options = {"chat_template": TEMPLATE, "bos_token": {"content": "[CLS]"}}
    return write(tmp_path / "model", "llama", {"tokenizer_config.json": options})


@pytest.fixture
def run(folder, capsys):
    def run(*flags):
        text = str(folder.parent / "story.txt")
        status = main(["generate", "--model", str(folder), "--text", text, "--steps", "3", *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "start", "rest"),
    [
        (["--ask", "to her"], f"[CLS] you {TEXT}", "to her as her"),
        (["--ask", "to her", "--no-template"], f"{TEXT} Question:", "to her Answer:"),
        ([], TEXT, ""),
    ],
)
def test_the_answer_is_the_models_and_the_cache_lacks_the_question(run, folder, flags, start, rest):
    status, out, _ = run("--keep", "1", "--json", *flags)
    found, tokens = json.loads(out), mf.tokenize(folder, f"{start} {rest}")
    ids = decoding.generate(jax.random.key(0), mf.from_pretrained(folder), tokens.ids, steps=3)
    words = [tokens.spell(word) for word in ids if word != 2]  # the end token
    assert (status, found["answer"].split(), found["ended"]) == (0, words, ids[-1] == 2)
    assert found["tokens"] == len(tokens.encode(start))


def test_it_prints_the_memory_saved_and_the_estimated_error(run, monkeypatch):
    def first_half(key, model, cache, *, ratio):
        assert ratio == 0.5
        heads = [decoding.Head(*(x[:6] for x in head)) for head in decoding.heads_of(cache)]
        return decoding.with_heads(cache, heads).replace(error=decoding.Estimate(0.0123, 0.004))

    monkeypatch.setattr(decoding, "compress", first_half)
    status, out, err = run("--keep", "0.5")
    assert status == 0 and len(out.split()) == 3
    assert "12 tokens takes 1.3 kB in place of 2.6 kB, which saves 48%" in err
    assert "0.012 ± 0.004 nats a token (an estimate" in err and "Raise --steps" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep", "8"], "--keep is a share"),
        (["--ask", " "], "--ask is empty"),
        (["--ask", "caf\udce9?"], "not text"),
        (["--steps", "30"], "reads 32 in all"),
        (["--keep", "0.01"], "Keep 0.1667 or more"),
    ],
)
def test_mistakes_get_one_message(run, flags, message):
    status, out, err = run(*flags)
    assert (status, out) == (2, "") and message in err


def test_a_template_file_wins_and_cannot_reach_python(folder):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    assert as_chat(folder, "{{ 1 + 1 }}") == "<{{ 1 + 1 }}>"
    for template in "{{ messages.__class__.__mro__ }}", "{% if %}", "{{ raise_exception('no') }}":
        (folder / "chat_template.jinja").write_text(template)
        with pytest.raises(ValueError, match="chat template"):
            as_chat(folder, "hello")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ eos_token }}{% if tools is not none %}tools{% endif %}", "[SEP]"),
        ("{{ messages[0].content | tojson }}", '"é <b>"'),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
    ],
)
def test_a_template_gets_what_transformers_gives_it(folder, template, expected):
    files = {"chat_template.jinja": template, "special_tokens_map.json": {"eos_token": "[SEP]"}}
    assert as_chat(write(folder, files=files), "é <b>") == expected
