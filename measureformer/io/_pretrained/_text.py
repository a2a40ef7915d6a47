"""Text to token ids, by a model's own tokenizer."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

from measureformer.io._pretrained._source import Source, import_extra, read_json
from measureformer.io._pretrained._tokenizer import Recipe

_MAX_CHARACTERS = 4_000_000


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A tokenized text, between the tokens that its tokenizer adds, such as [CLS] and [SEP]."""

    opening: list[int]
    text: list[int]
    closing: list[int]
    tokenizer: Any

    @property
    def ids(self) -> np.ndarray:
        """What the model reads, `[n]`."""
        return np.array(self.opening + self.text + self.closing)

    def __len__(self) -> int:
        return len(self.opening) + len(self.text) + len(self.closing)

    def excerpt(self, length: int, start: int = 0) -> "Tokens":
        """Return at most `length` tokens: the added ones, around the text from token `start` on."""
        added = len(self) - len(self.text)
        if length <= added:
            raise ValueError(
                f"The tokenizer adds {added} tokens of its own, so {length} leave no room for "
                "text; ask for more."
            )
        return dataclasses.replace(self, text=self.text[start : start + length - added])

    def pieces(self) -> list[str]:
        """Spell each token, with the space before it, so that the pieces join into the text."""
        ids = self.ids.tolist()
        pieces, context, done = [], 0, 0
        for end in range(1, len(ids) + 1):
            # A token's spelling depends on the one before it.
            known, longer = (self._decode(ids[context:stop]) for stop in (done, end))
            if longer.endswith("\ufffd") and end - done < 4:  # Part of a character's bytes.
                pieces.append("…")
            else:
                pieces.append(longer[len(known) :])
                context, done = done, end
        return pieces

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False) if ids else ""


def tokenize(name_or_folder: str | os.PathLike[str], text: str) -> Tokens:
    """Tokenize all of `text`, with neither the padding nor the truncation that a file may set.

    As in transformers, `tokenizer_config.json` overrides `tokenizer.json`. A warning names any
    setting that is not followed.

    Args:
        name_or_folder: As in `from_pretrained`. Its `tokenizer.json` is read by the `hub` extra.
        text: The text itself, of at most 4 million characters.

    Returns:
        The tokens, with those that the tokenizer adds, such as [CLS]. `.ids` is the array `[n]`
        that the model reads, and `.pieces()` lists the text of each.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be the text itself, a str, but got a {type(text).__name__}.")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(
            f"The text has {len(text):,} characters, and the limit is {_MAX_CHARACTERS:,}; "
            "give the passage that you want probed."
        )
    tokenizers = import_extra("tokenizers", "Reading text")
    source = Source(name_or_folder)
    path = source.require("tokenizer.json")
    recipe = Recipe(source, read_json(path))
    try:
        tokenizer, encode = recipe.build(tokenizers)
        ids, bare = encode(text).ids, encode(text, add_special_tokens=False).ids
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, or panics.
        raise ValueError(
            f"The tokenizer in {path} or its tokenizer_config.json is damaged, or cannot read "
            f"this text ({error!s:.200}). Fetch them again, or upgrade tokenizers."
        ) from error
    for difference in recipe.differences:
        warnings.warn(difference, stacklevel=2)
    if not bare or text.isspace():
        raise ValueError("The text is empty, to the model's tokenizer; give at least one word.")
    start = next((i for i in range(len(ids)) if ids[i : i + len(bare)] == bare), None)
    if start is None:
        raise ValueError(f"The tokenizer in {path} drops the text itself. Fetch it again.")
    return Tokens(ids[:start], bare, ids[start + len(bare) :], tokenizer)
