"""Text to token ids, by a model's own tokenizer."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from measureformer.io._pretrained import _sentences
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, import_extra
from measureformer.io._pretrained._tokenizer import Recipe

_MAX_CHARACTERS = 4_000_000
_NEVER_CUT = 16  # tokens, for which the hub need not be asked about a limit


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A tokenized text, between the tokens that its tokenizer adds, such as [CLS] and [SEP].

    Of a pair, `text` is the second, and the first is part of `opening`.
    """

    opening: list[int]
    text: list[int]
    closing: list[int]
    tokenizer: Any
    type_ids: list[int] | None = None
    added_words: frozenset[str] = frozenset()
    cut_at: int | None = None  # by sentence-transformers
    _encode_batch: Any = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def ids(self) -> np.ndarray:
        """What the model reads, `[n]`."""
        return np.array(self.opening + self.text + self.closing)

    @property
    def types(self) -> np.ndarray:
        """Which text of a pair each token belongs to, `[n]`, or 0 if the model does not ask."""
        return np.array(self.type_ids or len(self) * [0])

    def __len__(self) -> int:
        return len(self.opening) + len(self.text) + len(self.closing)

    def excerpt(self, length: int, start: int = 0) -> "Tokens":
        """Return at most `length` tokens: the added ones, around the text from token `start` on."""
        added = len(self) - len(self.text)
        if length <= added:
            raise ValueError(
                f"The tokenizer's own tokens, and any first text of a pair, take {added}, so "
                f"{length} leave no room for text. Shorten that first text, or allow more tokens."
            )
        kept, types = slice(start, start + length - added), self.type_ids
        if types is not None:
            first, last = len(self.opening), len(self) - len(self.closing)
            types = types[:first] + types[first:last][kept] + types[last:]
        return dataclasses.replace(self, text=self.text[kept], type_ids=types)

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

    def ordinary_ids(self) -> np.ndarray:
        """List the ids of the vocabulary, without those of special and added tokens."""
        known = self.tokenizer.get_vocab().items()
        return np.sort([index for word, index in known if word not in self.added_words])

    def spell(self, word: int) -> str:
        """Return the text of one id with its spaces shown, or else its name in the vocabulary."""
        text = self._decode([word]).replace(" ", "␣")
        return text if text and "\ufffd" not in text else self.tokenizer.id_to_token(word)

    def encode(self, text: str) -> list[int]:
        """Return the ids of another text, without the tokens that the tokenizer adds around one."""
        _require_text("text", text)
        return list(self._encode_batch([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Any, *, after: Any = ()) -> str:
        """Return the text of ids, without special tokens.

        Args:
            ids: Such as those that `decoding.generate` returns.
            after: The ids before them, on which a first space may depend.
        """
        before, new = ([int(word) for word in words] for words in (after, ids))
        if min(before + new, default=0) < 0:
            raise ValueError(f"A token id cannot be negative, but one is {min(before + new)}.")
        start, whole, alone = (self._decode(x, skip=True) for x in (before, before + new, new))
        # The bytes of a character that is cut short may spoil those before them.
        return whole.removeprefix(start) if whole.startswith(start) else alone

    def _decode(self, ids: list[int], *, skip: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=skip) if ids else ""


def tokenize(
    name_or_folder: str | os.PathLike[str],
    text: str,
    *,
    pair: str | None = None,
    revision: str | None = None,
) -> Tokens:
    """Tokenize all of `text`, with neither the padding nor the truncation that a file may set.

    As in transformers, `tokenizer_config.json` overrides `tokenizer.json`. A warning names any
    setting that is not followed.

    Args:
        name_or_folder: As in `from_pretrained`. Its `tokenizer.json`, or else its `vocab.txt` or
            `vocab.json`, is read by the `hub` extra.
        text: The text itself, of at most 4 million characters.
        pair: A second text, such as the passage that a reranker scores against a query.
        revision: As in `from_pretrained`.

    Returns:
        The tokens, with those that the tokenizer adds, such as [CLS]. `.ids` and `.types` are the
        arrays `[n]` that the model reads, as in `model(tokens.ids, types=tokens.types)`, and
        `.pieces()` lists the text of each.
    """
    texts = {"text": text} if pair is None else {"text": text, "pair": pair}
    for name, words in texts.items():
        _require_text(name, words)
    tokenizers = import_extra("tokenizers", "Reading text")
    source = Source(name_or_folder, revision)
    recipe = Recipe(source)
    try:
        tokenizer, encode = recipe.build(tokenizers)
        (whole,) = encode([text if pair is None else (text, pair)])
        bare = [part.ids for part in encode(list(texts.values()), add_special_tokens=False)]
        added = recipe.added_words()
        ids, types = whole.ids, whole.type_ids if recipe.has_types else None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, or panics.
        raise ValueError(
            f"The tokenizer in {recipe.path} or its tokenizer_config.json is damaged, or cannot "
            f"read this text ({error!s:.200}). Fetch them again, or upgrade tokenizers."
        ) from error
    cut_at = _sentences.length(source) if len(ids) > _NEVER_CUT else None
    for difference in recipe.differences + _padding(recipe.model, ids) + overlength(ids, cut_at):
        warnings.warn(difference, stacklevel=2)
    start = end = 0
    for (name, words), part in zip(texts.items(), bare, strict=True):
        if not part or words.isspace():
            raise ValueError(
                f"The {name} is empty, to the model's tokenizer; give at least one word."
            )
        places = (i for i in range(end, len(ids)) if ids[i : i + len(part)] == part)
        if (start := next(places, -1)) < 0:
            raise ValueError(f"The tokenizer in {recipe.path} drops the {name}. Fetch it again.")
        end = start + len(part)
    return Tokens(ids[:start], ids[start:end], ids[end:], tokenizer, types, added, cut_at, encode)


def _require_text(name: str, words: Any) -> None:
    if not isinstance(words, str):
        raise TypeError(f"{name} must be the text itself, a str, but got a {type(words).__name__}.")
    if len(words) > _MAX_CHARACTERS:
        raise ValueError(
            f"The {name} has {len(words):,} characters, and the limit is {_MAX_CHARACTERS:,}; "
            "give the passage that you want probed."
        )


def overlength(ids: Sized, cut_at: int | None) -> list[str]:
    """Say if sentence-transformers would read fewer of these tokens."""
    notice = (
        f"sentence-transformers would read only {cut_at} of these {len(ids):,} tokens, and so "
        "give another embedding. Shorten the text to get the same one."
    )
    return [notice] * (cut_at is not None and len(ids) > cut_at)


@contextlib.contextmanager
def cutting_later() -> Iterator[None]:
    """Let a caller that takes excerpts tokenize a long text without a warning of its length."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sentence-transformers would read only")
        yield


def _padding(model: Config, ids: list[int]) -> list[str]:
    """Say if transformers would know a token of this text for padding by its id alone."""
    if model.get("model_type") in ("mpnet", "roberta", "xlm-roberta"):
        is_skipped = model.get("pad_token_id", 1) in ids  # when it numbers the positions
    else:  # when a causal classifier looks for its last token
        is_last = ids[-1:] == [model.get("pad_token_id")]
        is_skipped = is_last and model.architecture().endswith("ForSequenceClassification")
    notice = (
        "The tokens include the model's padding token, which transformers would skip and this "
        "library reads as a word, so the outputs may differ. Remove it from the text."
    )
    return [notice] * is_skipped
