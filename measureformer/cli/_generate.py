"""The `generate` command."""

from __future__ import annotations

from json import dumps
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

import measureformer as mf
from measureformer.cli._cache import compilation_cache
from measureformer.cli._output import tell


def generate(
    *,
    model: Annotated[str, arg(metavar="NAME")],
    text: Annotated[Path, arg(metavar="FILE")],
    ask: Annotated[str | None, arg(metavar="TEXT")] = None,
    keep: float = 0.125,
    steps: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
    revision: str | None = None,
    no_template: bool = False,
    json: bool = False,
    no_cache: bool = False,
) -> None:
    """Compress a language model's cache of a text, and answer a question from what is left.

    Args:
        model: A hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct.
        text: A text file. It is compressed without the question.
        ask: The question. Without one, the model continues the text.
        keep: The share of the cache to keep. With 1, nothing is compressed.
        steps: The most tokens to write.
        temperature: 0 takes the likeliest token; more draws at random.
        seed: Seeds everything random.
        revision: The model's branch, tag or commit on the hub.
        no_template: Ask in plain text, though the model has a chat template.
        json: Print the answer and the figures as JSON.
        no_cache: Neither read nor keep compiled programs in your cache folder.
    """
    import jax

    from measureformer import _base, decoding, io

    _base.require_seed(seed, "--seed")
    _base.require_sizes(**{"--steps": steps})
    _base.require_not_negative(**{"--temperature": temperature})
    if not 0 < keep <= 1:
        raise ValueError(f"--keep is a share above 0 and up to 1, such as 0.125, but got {keep}.")
    if ask is not None and not ask.strip():
        raise ValueError("--ask is empty. Give a question, or leave it out to continue the text.")
    if ask is not None and any("\ud800" <= letter <= "\udfff" for letter in ask):
        raise ValueError("--ask holds bytes that are not text. Set your terminal to UTF-8.")
    tokens, prompt, question = _prompt(model, io.read_text(text), ask, revision, not no_template)
    _require_room(len(prompt), len(question) + steps - 1, io.context_length(model, revision))
    network = mf.from_pretrained(model, revision=revision)
    compressing, writing = jax.random.split(jax.random.key(seed))
    with compilation_cache(enabled=not no_cache):
        with _base.stage("reading the text"):
            whole = decoding.prefill(network, prompt)
        small = decoding.compress(compressing, network, whole, ratio=keep)
        with _base.stage("writing"):
            ids = decoding.generate(
                writing, network, question, steps=steps, cache=small, temperature=temperature
            ).tolist()
    has_ended = ids[-1] in (network.end_ids or ())
    answer = tokens.decode(ids[: len(ids) - has_ended], after=prompt + question)
    _print(answer, whole, small, has_ended=has_ended, json=json)


def _prompt(
    model: str, text: str, ask: str | None, revision: str | None, use_template: bool
) -> tuple[Any, list[int], list[int]]:
    """Return the tokenizer's view of the text, the ids to compress, and those that follow them."""
    from measureformer.io import as_chat

    tokens = mf.tokenize(model, text, revision=revision)
    if ask is None:
        return tokens, tokens.opening + tokens.text, []

    def asking(question: str) -> list[int]:
        chat = use_template and as_chat(model, f"{text.rstrip()}\n\n{question}", revision)
        plain = f"{text.rstrip()}\n\nQuestion: {question}\nAnswer:"
        return tokens.encode(chat) if chat else tokens.opening + tokens.encode(plain)

    # The cache ends where the ids start to depend on the question.
    ids = asking(ask)
    columns = enumerate(zip(ids, asking("A"), asking("?"), strict=False))
    end = next((index for index, column in columns if len(set(column)) > 1), None)
    if end is None:
        raise ValueError(f"{model} or its chat template drops the question; try --no-template.")
    return tokens, ids[:end], ids[end:]


def _require_room(prompt: int, more: int, limit: int) -> None:
    if prompt + more > limit:
        raise ValueError(
            f"The text has {prompt:,} tokens and the question and answer take {more:,}, but the "
            f"model reads {limit:,} in all. Give a shorter text, or fewer --steps."
        )


def _print(
    answer: str, whole: mf.decoding.Cache, small: mf.decoding.Cache, *, has_ended: bool, json: bool
) -> None:
    from rich.filesize import decimal

    from measureformer._base import printable

    assert small.error is not None
    if json:
        sizes = {"tokens": len(whole.ids), "whole_bytes": whole.nbytes, "bytes": small.nbytes}
        error = {"estimated_kl": small.error.kl, "standard_error": small.error.standard_error}
        print(dumps({"answer": answer, "ended": has_ended} | sizes | error))
        return
    print("\n".join(map(printable, answer.expandtabs().split("\n"))), flush=True)
    if not has_ended:
        tell("notice: the answer was cut short. Raise --steps for more.")
    tell(
        f"The cache of {len(whole.ids):,} tokens takes {decimal(small.nbytes)} in place of "
        f"{decimal(whole.nbytes)}, which saves {1 - small.nbytes / whole.nbytes:.0%}."
    )
    if small.sizes != whole.sizes:
        tell(f"KL from the whole cache's predictions: {small.error}.")
