"""What a language model's files say about writing: its end tokens, and its chat template."""

import contextlib
import datetime
import functools
import json
import os
import re

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_bytes, read_json
from measureformer.io._pretrained._tokenizer import Recipe


def end_ids(source: Source, config: Config) -> tuple[int, ...] | None:
    """Return the tokens at which transformers would stop generating."""
    ends = config.get("eos_token_id")
    # Like transformers, fall back on config.json if this file cannot be had.
    with contextlib.suppress(OSError, ValueError):
        if path := source.find("generation_config.json"):
            ends = read_json(path).get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    return tuple(end for end in listed if type(end) is int and 0 <= end < 2**31) or None


def as_chat(
    name_or_folder: str | os.PathLike[str], message: str, revision: str | None = None
) -> str | None:
    """Return a user's message in the model's chat template, up to where the answer begins.

    A model without a template gives None. The template runs in Jinja's sandbox.
    """
    source = Source(name_or_folder, revision)
    file, words = source.find("chat_template.jinja"), Recipe(source).named_words()
    listed = (source.overrides("tokenizer_config.json") or {}).get("chat_template")
    try:
        template = read_bytes(file).decode("utf-8-sig") if file else listed
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
        return _render(template, message, words) if template else None
    except Exception as error:  # A template may raise anything.
        raise ValueError(
            f"The chat template of {source.name} is damaged, or needs more than one message of a "
            f"user ({error!s:.200}). Fetch it again, or go without it."
        ) from error


def _render(template: str, message: str, words: dict[str, str]) -> str:
    """Give a template the names and the options that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: str) -> None:
        raise ValueError(reason)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # A generation block only marks the assistant's words for training.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    return environment.from_string(plain).render(
        messages=[{"role": "user", "content": message}],
        add_generation_prompt=True,
        tools=None,
        documents=None,
        raise_exception=refuse,
        strftime_now=datetime.datetime.now().strftime,
        **words,
    )
