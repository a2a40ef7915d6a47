"""A model's tokenizer, put together as transformers 5 does it.

Its BERT, GPT-2 and Llama classes take only the vocabulary from tokenizer.json, and every other
step from their own defaults and tokenizer_config.json. Any class may add tokens.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source

Json = dict[str, Any]

_MAX_ID = 2**24
_PLAIN = "TokenizersBackend"
_CLASS_OF_FAMILY = {"bert": "BertTokenizer", "gpt2": "GPT2Tokenizer", "llama": _PLAIN, None: _PLAIN}
_SAME_CLASS = {
    **dict.fromkeys(["PreTrainedTokenizer", "PythonBackend"], _PLAIN),
    **{f"{name}Tokenizer": "BertTokenizer" for name in ("DistilBert", "Electra", "MobileBert")},
}
_UNFOLLOWED = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs")
# In the order in which those that the vocabulary lacks get their ids.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_SPECIAL_TOKENS = {
    "BertTokenizer": {role: f"[{role[:-6].upper()}]" for role in _ROLES[2:]},
    "GPT2Tokenizer": dict.fromkeys(_ROLES[:3], "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_OLDER_EXTRAS = "additional_special_tokens"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Recipe:
    """What a model's files say about its tokenizer.

    Attributes:
        differences: A sentence for each setting that is not followed.
    """

    def __init__(self, source: Source, description: Json) -> None:
        self.differences: list[str] = []
        self._description: Json = description | {"padding": None, "truncation": None}
        options = source.overrides("tokenizer_config.json")
        self._class = _PLAIN if options is None else self._choose_class(source, options)
        self._options: Json = _SPECIAL_TOKENS.get(self._class, {}) | (options or {})
        if not self._options.get("extra_special_tokens"):
            self._options["extra_special_tokens"] = self._options.get(_OLDER_EXTRAS)
        self._older_tokens: Json = {}
        if options is not None and "added_tokens_decoder" not in options:
            self._options |= source.overrides("special_tokens_map.json") or {}
            self._older_tokens = source.overrides("added_tokens.json") or {}
        self._config = Config(self._options, "tokenizer_config.json")
        for name in filter(self._options.get, _UNFOLLOWED):
            self.differences.append(
                f"tokenizer_config.json sets {name}, which is not followed, so the ids may differ "
                "from those of transformers."
            )

    def build(self, tokenizers: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the tokenizer, and the function that encodes a text with it."""
        steps = {"BertTokenizer": self._bert, "GPT2Tokenizer": self._gpt2}
        steps |= {"LlamaTokenizer": self._llama, _PLAIN: dict}
        description = self._description | steps[self._class]()
        if self._class != _PLAIN:
            description["added_tokens"] = []
        _require_small_ids(description)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        for token in self._added_tokens():
            fields = {name: token[name] for name in _TOKEN_FIELDS if name in token}
            fields.setdefault("normalized", not fields.get("special"))
            tokenizer.add_tokens([tokenizers.AddedToken(fields.pop("content"), **fields)])
        split = self._config.flag("split_special_tokens", False)
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 encodes only once compiled.
            tokenizer = tokenizer.compile()
            return tokenizer, functools.partial(tokenizer.encode, encode_special_tokens=split)
        tokenizer.encode_special_tokens = split
        return tokenizer, tokenizer.encode

    def _choose_class(self, source: Source, options: Json) -> str:
        stated = options.get("tokenizer_class")
        model = {} if stated else source.overrides("config.json") or {}
        stated = stated or model.get("tokenizer_class")
        family = str(model["model_type"]) if model.get("model_type") else None
        name = str(stated or _CLASS_OF_FAMILY.get(family, f"tokenizer for {family}"))
        name = _SAME_CLASS.get(name.removesuffix("Fast"), name.removesuffix("Fast"))
        if name == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(self._description):
            return _PLAIN
        words = self._description.get("model")
        has_merges = isinstance(words, dict) and "merges" in words
        has_prefix = isinstance(words, dict) and "max_input_chars_per_word" in words
        fits = {"BertTokenizer": has_prefix, "GPT2Tokenizer": has_merges}
        if (fits | {"LlamaTokenizer": has_merges, _PLAIN: True}).get(name):
            return name
        # A class that nobody asked for, and that cannot read the vocabulary, is no reference.
        if stated or name not in fits:
            self.differences.append(
                f"transformers would build its own {name} for {source.name}, but tokenizer.json "
                "is followed as it is, so the ids may differ."
            )
        return _PLAIN

    def _bert(self) -> Json:
        strips = self._config.get("strip_accents")
        model = self._description["model"] | {
            "type": "WordPiece",
            "unk_token": _content(self._options["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        }
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self._config.flag("tokenize_chinese_chars", True),
            "strip_accents": None if strips is None else self._config.flag("strip_accents", False),
            "lowercase": self._config.flag("do_lower_case", True),
        }
        steps = {"model": model, "normalizer": normalizer}
        steps["pre_tokenizer"] = {"type": "BertPreTokenizer"}
        ids = {token["content"]: token["id"] for token in self._listed_tokens()} | model["vocab"]
        ends = {role: _content(self._options[f"{role}_token"]) for role in ("cls", "sep")}
        if all(word in ids for word in ends.values()):
            numbered = {role: [word, ids[word]] for role, word in ends.items()}
            return steps | {"post_processor": {"type": "BertProcessing", **numbered}}
        self.differences.append(
            f"The vocabulary lacks {' or '.join(map(str, ends.values()))}. transformers would put "
            "them around the text under new ids; here they are left out."
        )
        return steps

    def _gpt2(self) -> Json:
        space = self._config.flag("add_prefix_space", False)
        split = {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True}
        return self._byte_pairs(split | {"use_regex": True}, byte_fallback=False)

    def _llama(self) -> Json:
        scheme = "always" if self._config.flag("legacy", False) else "first"
        scheme = scheme if self._config.flag("add_prefix_space", True) else "never"
        split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return self._byte_pairs(
            split, byte_fallback="<0x00>" in self._description["model"]["vocab"]
        )

    def _byte_pairs(self, pre_tokenizer: Json, *, byte_fallback: bool) -> Json:
        model = {name: self._description["model"][name] for name in ("vocab", "merges")}
        model |= {"type": "BPE", "fuse_unk": byte_fallback, "byte_fallback": byte_fallback}
        return {"model": model, "normalizer": None, "pre_tokenizer": pre_tokenizer}

    def _listed_tokens(self) -> list[Json]:
        """Return the added tokens that the files number, in the order of their ids."""
        if "added_tokens_decoder" in self._options:
            tokens = self._options["added_tokens_decoder"]
        else:
            special = list(map(_content, self._named_tokens() + self._extra_tokens()))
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
        kept = self._description.get("added_tokens", []) if self._class == _PLAIN else []
        known, special = set(map(_content, listed + kept)), set(map(_content, named))
        others = named + (self._extra_tokens() or self._options.get(_OLDER_EXTRAS) or [])
        for token in listed + [token for token in others if _content(token) not in known]:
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


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
