"""A model's tokenizer, put together as transformers 5 does it.

Most of its classes take only the vocabulary from a model's files, and every other step from their
own defaults and tokenizer_config.json. Any class may add tokens.
"""

import codecs
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_bytes, read_json
from measureformer.io._pretrained._tokenizer_classes import (
    CLASSES,
    PLAIN,
    Json,
    byte_level,
    content,
    kind_of,
)

_MAX_ID = 2**24
_CLASS_OF_FAMILY = {
    **dict.fromkeys(["bert", "distilbert"], "BertTokenizer"),
    **dict.fromkeys(["qwen2", "qwen3"], "Qwen2Tokenizer"),
    **dict.fromkeys(["llama", "mistral", ""], PLAIN),
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_OVERRULING = ("mistral", "qwen2")  # transformers takes these families' class, whatever is stated
_SAME_CLASS = {
    **dict.fromkeys(["PreTrainedTokenizer", "PythonBackend"], PLAIN),
    **{f"{name}Tokenizer": "BertTokenizer" for name in ("DistilBert", "Electra", "MobileBert")},
}
_UNFOLLOWED = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs")
# In the order in which those that the vocabulary lacks get their ids.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_OLDER_EXTRAS = "additional_special_tokens"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Recipe:
    """What a model's files say about its tokenizer.

    Attributes:
        path: The file that holds the vocabulary.
        model: The model's own configuration, if it has one.
        differences: A sentence for each setting that is not followed.
    """

    def __init__(self, source: Source) -> None:
        self.differences: list[str] = []
        self.path, description = _vocabulary(source)
        self._description: Json = description | {"padding": None, "truncation": None}
        options = source.overrides("tokenizer_config.json")
        self.model = Config(source.overrides("config.json") or {})
        is_bare = self.path.name != "tokenizer.json"
        self._class = PLAIN
        if options is not None or is_bare:
            self._class = self._choose_class(source, options or {})
        if is_bare and self._class == PLAIN:
            raise source.missing("tokenizer.json", "Save the tokenizer again with save_pretrained.")
        self._options: Json = CLASSES[self._class].special | (options or {})
        if not self._options.get("extra_special_tokens"):
            self._options["extra_special_tokens"] = self._options.get(_OLDER_EXTRAS)
        self._older_tokens: Json = {}
        if options is not None and "added_tokens_decoder" not in options:
            self._options |= source.overrides("special_tokens_map.json") or {}
            self._older_tokens = source.overrides("added_tokens.json") or {}
        if self._class == "MPNetTokenizer" and isinstance(mask := self._options["mask_token"], str):
            self._options["mask_token"] = {"content": mask, "lstrip": True}
        self._config = Config(self._options, "tokenizer_config.json")
        # With a tokenizer.json, transformers ignores the last two as well.
        unfollowed = _UNFOLLOWED + ("add_bos_token", "add_eos_token") * is_bare
        for name in filter(self._options.get, unfollowed):
            self.differences.append(
                f"tokenizer_config.json sets {name}, which is not followed, so the ids may differ "
                "from those of transformers."
            )

    @property
    def has_types(self) -> bool:
        """Whether transformers hands the model the types of a pair's tokens, and it reads them."""
        usual = ["token_type_ids"] * (self._class == "BertTokenizer")
        is_handed = "token_type_ids" in self._config.get("model_input_names", usual)
        return is_handed and self.model.get("model_type", "bert") == "bert"

    def build(self, tokenizers: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the tokenizer, and the function that encodes a list of texts or pairs with it."""
        description = self._description
        if self._class != PLAIN:
            steps = CLASSES[self._class].steps(description, self._config)
            description = description | steps | self._ends() | {"added_tokens": []}
        _require_small_ids(description)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        for token in self._added_tokens():
            fields = {name: token[name] for name in _TOKEN_FIELDS if name in token}
            fields.setdefault("normalized", not fields.get("special"))
            tokenizer.add_tokens([tokenizers.AddedToken(fields.pop("content"), **fields)])
        split = self._config.flag("split_special_tokens", False)
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 encodes only once compiled.
            tokenizer = tokenizer.compile()
            return tokenizer, functools.partial(tokenizer.encode_batch, encode_special_tokens=split)
        tokenizer.encode_special_tokens = split
        return tokenizer, tokenizer.encode_batch

    def named_words(self) -> dict[str, str]:
        """Return the text of each token that has a role, such as `bos_token`."""
        named = ((name, token) for name, token in self._options.items() if name.endswith("_token"))
        return {name: content(token) for name, token in named if isinstance(token, str | dict)}

    def added_words(self) -> frozenset[str]:
        """Return the text of every special or added token."""
        tokens = [*self._added_tokens(), *self._description.get("added_tokens", [])]
        return frozenset(map(content, tokens))

    def _choose_class(self, source: Source, options: Json) -> str:
        family = str(self.model.get("model_type") or "")
        stated = options.get("tokenizer_class") or self.model.get("tokenizer_class")
        stated = None if family in _OVERRULING else stated
        name = str(stated or _CLASS_OF_FAMILY.get(family, f"tokenizer for {family}"))
        name = _SAME_CLASS.get(name.removesuffix("Fast"), name.removesuffix("Fast"))
        if name == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(self._description):
            return PLAIN
        if name in CLASSES and CLASSES[name].model in ("any", kind_of(self._description)):
            return name
        # A class that nobody asked for, and that cannot read the vocabulary, is no reference.
        if stated or name not in CLASSES:
            self.differences.append(
                f"transformers would build its own {name} for {source.name}, but tokenizer.json "
                "is followed as it is, so the ids may differ."
            )
        return PLAIN

    def _ends(self) -> Json:
        """Describe the step that puts tokens around a text, if the class has one of its own."""
        if (ends := CLASSES[self._class].ends) is None:
            return {}
        style, *roles = ends
        words = [content(self._options[f"{role}_token"]) for role in roles]
        known = self._description["model"]["vocab"]
        if isinstance(known, list):
            known = {word: index for index, (word, _) in enumerate(known)}
        ids = {token["content"]: token["id"] for token in self._listed_tokens()} | known
        if all(word in ids for word in words):
            first, last = ([word, ids[word]] for word in words)
            step = {"type": f"{style}Processing", "cls": first, "sep": last}
            offsets = {"trim_offsets": True, "add_prefix_space": False}
            return {"post_processor": step | offsets if style == "Roberta" else step}
        self.differences.append(
            f"The vocabulary lacks {' or '.join(map(str, words))}. transformers would put "
            "them around the text under new ids; here they are left out."
        )
        return {}

    def _listed_tokens(self) -> list[Json]:
        """Return the added tokens that the files number, in the order of their ids."""
        if "added_tokens_decoder" in self._options:
            tokens = self._options["added_tokens_decoder"]
        else:
            special = list(map(content, self._named_tokens() + self._extra_tokens()))
            older = self._older_tokens.items()
            tokens = {i: {"content": word, "special": word in special} for word, i in older}
            tokens |= {token["id"]: token for token in self._description.get("added_tokens", [])}
        return [tokens[i] | {"id": int(i)} for i in sorted(tokens, key=int)]

    def _named_tokens(self) -> list[Any]:
        others = [name for name in self._options if name.endswith("_token") and name not in _ROLES]
        tokens = map(self._options.get, _ROLES + others)
        return [token for token in tokens if token and isinstance(token, str | dict)]

    def _extra_tokens(self) -> list[Any]:
        tokens = self._options.get("extra_special_tokens") or []
        return list(tokens.values() if isinstance(tokens, dict) else tokens)

    def _added_tokens(self) -> Iterator[Json]:
        """Yield the numbered tokens, and then the special ones that are not among them."""
        listed, named = self._listed_tokens(), self._named_tokens()
        kept = self._description.get("added_tokens", []) if self._class == PLAIN else []
        known, special = set(map(content, listed + kept)), set(map(content, named))
        others = named + (self._extra_tokens() or self._options.get(_OLDER_EXTRAS) or [])
        for token in listed + [token for token in others if content(token) not in known]:
            if isinstance(token, str):
                yield {"content": token, "special": True}
            else:
                yield token | {"special": True} if token["content"] in special else token


def _require_small_ids(description: Json) -> None:
    """Refuse a wild id: tokenizers 1.0 makes a table that long, and aborts if it cannot."""
    words = description["model"]["vocab"]
    ids = [token["id"] for token in description.get("added_tokens", [])]
    largest = max([*ids, *(words.values() if isinstance(words, dict) else [])], default=0)
    if largest > _MAX_ID:
        raise ValueError(f"it has an id of {largest}, and the limit is {_MAX_ID:,}")


def _vocabulary(source: Source) -> tuple[Path, Json]:
    """Read tokenizer.json, or make its like from the older files that hold only a vocabulary."""
    path = source.find("tokenizer.json", "vocab.txt", "vocab.json")
    if path is None:
        raise source.missing("tokenizer.json", "Save the tokenizer too, with save_pretrained.")
    if path.name == "tokenizer.json":
        return path, read_json(path)
    if path.name == "vocab.txt":
        ids = {word: index for index, word in enumerate(_lines(path))}
        model: Json = {"vocab": ids, "max_input_chars_per_word": 100}
        decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    else:
        lines = _lines(source.require("merges.txt"))
        merges = [line for line in lines if line and not line.startswith("#version")]
        model, decoder = {"vocab": read_json(path), "merges": merges}, byte_level()
    return path, {"version": "1.0", "model": model, "decoder": decoder, "post_processor": None}


def _lines(path: Path) -> list[str]:
    # Bytes are split, as a word may hold the other characters at which a str would break.
    try:
        lines = read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines()
        return [line.decode() for line in lines]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); fetch it again.") from error
