"""The steps that each of transformers' tokenizer classes puts around a vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

from measureformer.io._pretrained._config import Config

Json = dict[str, Any]

PLAIN = "TokenizersBackend"  # which follows tokenizer.json as it is

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """One class.

    Attributes:
        model: The kind of vocabulary that it reads.
        steps: Gives the entries of tokenizer.json that it replaces.
        special: Its special tokens, by role.
        ends: The processor that puts a token before and after a text, and those two's roles.
    """

    model: str
    steps: Callable[[Json, Config], Json]
    special: Json
    ends: tuple[str, str, str] | None = None


def kind_of(description: Json) -> str | None:
    """Say which kind of vocabulary a tokenizer.json holds. Older ones do not state it."""
    if not isinstance(model := description.get("model"), dict):
        return None
    marks = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}
    return next((kind for mark, kind in marks.items() if mark in model), None)


def content(token: Any) -> Any:
    """Return the text of a token, which a file may give with or without its options."""
    return token["content"] if isinstance(token, dict) else token


def _word_pieces(description: Json, config: Config) -> Json:
    strips = config.get("strip_accents")
    model = description["model"] | {
        "type": "WordPiece",
        "unk_token": content(config.get("unk_token")),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.flag("tokenize_chinese_chars", True),
        "strip_accents": None if strips is None else config.flag("strip_accents", False),
        "lowercase": config.flag("do_lower_case", True),
    }
    return {"model": model, "normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _byte_pairs(description: Json, pre_tokenizer: Json, *, byte_fallback: bool = False) -> Json:
    model = {name: description["model"][name] for name in ("vocab", "merges")}
    model |= {"type": "BPE", "fuse_unk": byte_fallback, "byte_fallback": byte_fallback}
    return {"model": model, "normalizer": None, "pre_tokenizer": pre_tokenizer}


def byte_level(*, space: bool = False, splits: bool = True) -> Json:
    """Describe the step between characters and bytes."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": space,
        "trim_offsets": True,
        "use_regex": splits,
    }


def _gpt2(description: Json, config: Config) -> Json:
    return _byte_pairs(description, byte_level(space=config.flag("add_prefix_space", False)))


def _neox(description: Json, config: Config) -> Json:
    return _gpt2(description, config) | {"normalizer": {"type": "NFC"}, "post_processor": None}


def _qwen2(description: Json, config: Config) -> Json:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated"}
    to_bytes = byte_level(space=config.flag("add_prefix_space", False), splits=False)
    both = {"type": "Sequence", "pretokenizers": [words | {"invert": False}, to_bytes]}
    return _byte_pairs(description, both) | {"normalizer": {"type": "NFC"}}


def _spaces(config: Config, scheme: str, *, splits: bool) -> Json:
    scheme = scheme if config.flag("add_prefix_space", True) else "never"
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def _llama(description: Json, config: Config) -> Json:
    spaces = _spaces(config, "always" if config.flag("legacy", False) else "first", splits=False)
    return _byte_pairs(description, spaces, byte_fallback="<0x00>" in description["model"]["vocab"])


def _xlm_roberta(description: Json, config: Config) -> Json:
    stated = description.get("normalizer") or {}
    tables = [
        step for step in stated.get("normalizers", [stated]) if "precompiled_charsmap" in step
    ]
    splits = [{"type": "WhitespaceSplit"}, _spaces(config, "always", splits=True)]
    return {
        "model": {"type": "Unigram", "vocab": description["model"]["vocab"], "unk_id": 3},
        "normalizer": tables[0] if tables else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
    }


def _tokens(**words: Any) -> Json:
    return {f"{role}_token": word for role, word in words.items()}


_END = "<|endoftext|>"
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_LLAMA = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA = _LLAMA | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_GPT2 = _tokens(bos=_END, eos=_END, unk=_END)
CLASSES = {
    PLAIN: TokenizerClass("any", lambda *_: {}, {}),
    "BertTokenizer": TokenizerClass("WordPiece", _word_pieces, _BERT, ("Bert", "cls", "sep")),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _word_pieces, _ROBERTA | _tokens(unk="[UNK]"), ("Roberta", "cls", "sep")
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _gpt2, _ROBERTA, ("Roberta", "cls", "sep")),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _xlm_roberta, _ROBERTA, ("Roberta", "bos", "eos")
    ),
    "GPT2Tokenizer": TokenizerClass("BPE", _gpt2, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass("BPE", _neox, _GPT2 | _tokens(pad="<|padding|>")),
    "Qwen2Tokenizer": TokenizerClass("BPE", _qwen2, _tokens(eos=_END, unk=_END, pad=_END)),
    "LlamaTokenizer": TokenizerClass("BPE", _llama, _LLAMA),
}
