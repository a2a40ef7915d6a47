"""What a language model's files say about writing: its end tokens, and its chat template."""

import contextlib
import datetime
import os

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_bytes, read_json
from measureformer.io._pretrained._tokenizer_classes import content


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
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    source = Source(name_or_folder, revision)
    options = source.overrides("tokenizer_config.json") or {}
    file = source.find("chat_template.jinja")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        template = read_bytes(file).decode("utf-8-sig") if file else options.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
        if not template:
            return None
        tokens = {
            name: content(token)
            for name, token in options.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return environment.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            strftime_now=datetime.datetime.now().strftime,
            **tokens,
        )
    except Exception as error:  # A template may raise anything.
        raise ValueError(
            f"The chat template of {source.name} is damaged, or needs more than one message of a "
            f"user ({error!s:.200}). Fetch it again, or go without it."
        ) from error
