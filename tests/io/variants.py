"""Variants of the tiny checkpoints, by the options that transformers honours.

Run as a script, it records what transformers makes of any that variants.json lacks. That needs
torch and transformers, which the tests do not: python tests/io/variants.py
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TINY = Path(__file__).parents[1] / "data" / "pretrained"
ANSWERS = TINY / "variants.json"
RECORDED = dict(np.load(TINY / "recorded.npz"))


def write(folder, base=None, files=None, **options):
    """Copy a tiny model and change its options. A file is JSON, text or a map of the weights."""
    folder.mkdir(exist_ok=True)
    if base:
        shutil.copytree(TINY / base, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | options))
    for file, content in (files or {}).items():
        (folder / file).parent.mkdir(exist_ok=True)
        if callable(content):
            save_file(content(load_file(TINY / base / "model.safetensors")), folder / file)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / file).write_bytes(text.encode())
    return folder


def renamed(*pairs):
    def rename(weights):
        for old, new in pairs:
            weights = {re.sub(old, new, key): value for key, value in weights.items()}
        return weights

    return {"model.safetensors": rename}


def doubled(weights):
    return {key: 2 * value for key, value in weights.items()}


def rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


NEWER_VIT = renamed(
    (r"encoder\.layer", "layers"),
    (r"attention\.([qkv])(uery|ey|alue)", r"\1_proj"),
    (r"attention\.output\.dense", "attention.o_proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)
WORDS = r"bert\.embeddings\.word_embeddings"
GPT2_SIZES = {"n_embd": 768, "n_layer": 1, "n_positions": 5}
GPT2_ALIASES = {"hidden_size": 8, "num_hidden_layers": 2, "max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 4.0}
MODELS = {
    "named weights": {
        "base": "gpt2",
        "files": {"other/weights.safetensors": doubled},
        "transformers_weights": "other/weights.safetensors",
    },
    "both rope sections": {"base": "llama", "rope_scaling": rope(7.0)},
    "a rope section with no theta": {"base": "llama", "rope_scaling": {"rope_type": "default"}},
    "theta outside its section": {"base": "llama", "rope_theta": 7.0},
    "an empty rope section": {"base": "llama", "rope_scaling": {}},
    "an alias for the heads": {"base": "gpt2", "num_attention_heads": 4},
    "aliases for the sizes": {"base": "gpt2", **GPT2_SIZES, **GPT2_ALIASES},
    "a causal decoder": {"base": "bert", "is_decoder": True, "is_causal": True},
    "a decoder that is not causal": {"base": "bert", "is_decoder": True, "is_causal": False},
    "gelu_python_tanh": {"base": "bert", "hidden_act": "gelu_python_tanh"},
    "gelu_accurate": {"base": "gpt2", "activation_function": "gelu_accurate"},
    "newer names": {"base": "vit", "files": NEWER_VIT},
    "a stated head size": {"base": "vit", "num_attention_heads": 4, "head_dim": 2},
    "gpt2 tied by its head": {"base": "gpt2", "files": renamed(("transformer.wte", "lm_head"))},
    "llama tied by its head": {
        "base": "llama-options",
        "files": renamed(("model.embed_tokens", "lm_head")),
    },
    "bert tied by its head": {"base": "bert", "files": renamed((WORDS, "cls.predictions.decoder"))},
    "linear slowing": {"base": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama 3's older section": {"base": "llama3", "rope_scaling": LLAMA3, "rope_theta": 20.0},
    "neox's older options": {
        "base": "gpt-neox",
        "rope_parameters": None,
        "rotary_pct": 0.75,
        "rotary_emb_base": 7,
    },
    "neox's options under both names": {
        "base": "gpt-neox",
        "rope_parameters": None,
        **dict.fromkeys(["rotary_pct", "partial_rotary_factor"], 0.75),
        **dict.fromkeys(["rotary_emb_base", "rope_theta"], 7),
    },
    "mistral with no window": {"base": "mistral", "sliding_window": None},
    "windows by depth": {"base": "qwen2", "layer_types": None, "max_window_layers": 0},
    "windows switched off": {"base": "qwen2", "layer_types": None, "use_sliding_window": False},
    "a tie that the weights break": {"base": "gpt2-options", "tie_word_embeddings": True},
}

SIZE = {"height": 8, "width": 12}
PROCESSORS = {
    "a size as a list": {"size": [8, 12], "resample": 3, "image_std": 0.25},
    "switches that are null": {"size": SIZE, "do_normalize": None, "do_rescale": None},
    "a crop": {"size": 15, "do_center_crop": True, "crop_size": SIZE},
    "a crop that pads": {"size": 9, "do_center_crop": True, "crop_size": SIZE},
    "a crop alone": {"do_resize": False, "do_center_crop": True, "crop_size": SIZE},
    "a shortest edge": {"size": {"shortest_edge": 10}, "do_center_crop": True, "crop_size": SIZE},
    "DeiT's defaults": {"feature_extractor_type": "DeiTFeatureExtractor", "crop_size": SIZE},
    "transparency": {"size": SIZE, "do_convert_rgb": True},
}
NESTED = {"processor_config.json": {"image_processor": {"size": SIZE, "image_mean": 0.1}}}
PICTURES = {
    **{
        name: {"base": "vit", "files": {"preprocessor_config.json": options}}
        for name, options in PROCESSORS.items()
    },
    "a side as the shortest edge": {
        "base": "dinov2-classifier",
        "files": {"preprocessor_config.json": {"size": 30, "crop_size": [29, 26]}},
    },
    "options inside a processor": {"base": "vit", "files": NESTED},
    "an edge that no patch covers": {
        "base": "vit",
        "files": {"preprocessor_config.json": {"size": [10, 15]}},
        "image_size": [10, 15],
    },
}


def picture(name):
    from PIL import Image

    colours = RECORDED["picture"]
    has_alpha = name == "transparency"
    return Image.fromarray(np.dstack([colours, colours[::-1, :, 0]]) if has_alpha else colours)


def added(word, index, **fields):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": index, "content": word} | flags | fields


def tokenizer(words, model, **steps):
    empty = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    vocabulary = {word: index for index, word in enumerate(words.split())}
    model = model | {"vocab": vocabulary}
    return {"version": "1.0", "added_tokens": [], "model": model} | empty | steps


WORD_PIECES = tokenizer(
    "[PAD] [UNK] [CLS] [SEP] [MASK] red Red réd Réd 兔 ##兔 [ ] < > s x ##d Re",
    {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    | {"max_input_chars_per_word": 100},
    normalizer={"type": "NFC"},
    pre_tokenizer={"type": "Whitespace"},
)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BYTE_PAIRS = tokenizer(
    "<|endoftext|> Ġ R r e d ed ĠR < > s x",
    {"type": "BPE", "merges": ["e d", "Ġ R"]},
    pre_tokenizer=BYTES,
)
SENTENCE_PIECES = tokenizer(
    "<unk> <s> </s> ▁ R r e d ed ▁R < > s x " + " ".join(f"<0x{i:02X}>" for i in range(256)),
    {"type": "BPE", "merges": ["e d", "▁ R"], "unk_token": "<unk>", "byte_fallback": True},
    normalizer={"type": "Prepend", "prepend": "▁"},
    added_tokens=[added("<s>", 1, special=True)],
)
ANGLED = "<s> <pad> </s> <unk> <mask>"
ROBERTA = BYTE_PAIRS | tokenizer(f"{ANGLED} Ġ R r e d ed ĠR < > s x", BYTE_PAIRS["model"])
MPNET = tokenizer(f"{ANGLED} [UNK] red Red < > x", WORD_PIECES["model"])
UNIGRAMS = [[word, -1.0 - len(word) % 2] for word in f"{ANGLED} ▁ ▁r R r e d ed ▁R < > x".split()]
XLM_R = MPNET | {"model": {"type": "Unigram", "unk_id": 3, "vocab": UNIGRAMS}}
DIGITS = tokenizer(
    "<|endoftext|> Ġ 1 2 12 Ã © e Ì ģ . Ċ .Ċ", {"type": "BPE", "merges": ["1 2", ". Ċ"]}
)
TEXTS = {
    **dict.fromkeys(["roberta", "mpnet", "xlm-roberta"], "Red  red <mask> <x></s> réd"),
    **dict.fromkeys(["qwen2", "qwen3", "gpt-neox"], "12 e\u0301.\n<|endoftext|> 12"),
    "distilbert": "Red réd 兔 [SEP]",
    "mistral": "Red réd<s>Red",
    "bert": "Red réd Réd 兔兔 [MASK] <s> <x> [SEP]",
    "gpt2": "Red red<|endoftext|>Red <x> <s>",
    "llama": "Red réd<s>Red <x> red",
}
VOCABULARIES = {"bert": WORD_PIECES, "gpt2": BYTE_PAIRS, "llama": SENTENCE_PIECES}
VOCABULARIES |= {"roberta": ROBERTA, "mpnet": MPNET, "xlm-roberta": XLM_R}
VOCABULARIES |= {"distilbert": WORD_PIECES, "mistral": SENTENCE_PIECES}
VOCABULARIES |= dict.fromkeys(["qwen2", "qwen3", "gpt-neox"], DIGITS)


def settings(base, files=None, **options):
    files = {"tokenizer.json": VOCABULARIES[base], "tokenizer_config.json": options} | (files or {})
    return {"base": base, "files": files} | ({"pad_token_id": 1} if base == "roberta" else {})


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
TOKENIZERS = {
    "bert's defaults": settings("bert"),
    "cased": settings("bert", do_lower_case=False),
    "cased without accents": settings("bert", do_lower_case=False, strip_accents=True),
    "uncased with accents": settings("bert", strip_accents=False),
    "chinese words": settings("bert", tokenize_chinese_chars=False),
    "other ends": settings("bert", cls_token="[MASK]", sep_token="x", unk_token="[PAD]"),
    "special tokens split": settings("bert", split_special_tokens=True),
    "a relative of bert's class": settings("bert", tokenizer_class="DistilBertTokenizer"),
    "no class of its own": settings("bert", tokenizer_class="PreTrainedTokenizerFast"),
    "extra tokens": settings("bert", additional_special_tokens=["<x>"], bos_token="<s>"),
    "older files of tokens": settings(
        "bert",
        {"added_tokens.json": {"<x>": 19}, "special_tokens_map.json": {"eos_token": "<s>"}},
    ),
    "gpt2's defaults": settings("gpt2"),
    "a space before": settings("gpt2", add_prefix_space=True),
    "no space before": settings(
        "gpt2",
        {"tokenizer.json": BYTE_PAIRS | {"pre_tokenizer": BYTES | {"add_prefix_space": True}}},
    ),
    "an opening token asked for in vain": settings("gpt2", add_bos_token=True),
    "numbered tokens": settings(
        "gpt2", added_tokens_decoder={"12": {"content": "<x>", "lstrip": True}}, pad_token="<s>"
    ),
    "llama without a class": settings("llama"),
    "llama's defaults": settings("llama", **LLAMA),
    "legacy": settings("llama", **LLAMA, legacy=True),
    "llama with no space before": settings("llama", **LLAMA, add_prefix_space=False),
    "llama's class on bytes": settings("llama", {"tokenizer.json": BYTE_PAIRS}, **LLAMA),
    **{
        f"{base}'s defaults": settings(base)
        for base in TEXTS
        if base not in ("bert", "gpt2", "llama")
    },
    "roberta with a space before": settings("roberta", add_prefix_space=True),
    "qwen2 overrules its class": settings("qwen2", tokenizer_class="GPT2Tokenizer"),
    "mistral overrules its class": settings("mistral", **LLAMA),
    "vocab.txt alone": {
        "base": "distilbert",
        "files": {"vocab.txt": "\r\n".join(WORD_PIECES["model"]["vocab"])},
    },
    "vocab.json alone": {
        "base": "roberta",
        "pad_token_id": 1,
        "files": {
            "vocab.json": ROBERTA["model"]["vocab"],
            "merges.txt": "#version: 0.2\ne d\nĠ R\n",
        },
    },
}
SECOND = "red x"
PAIRS = {
    **{
        f"a pair for {base}": settings(base)
        for base in TEXTS
        if "qwen" not in base and "neox" not in base
    },
    "a pair without types": settings("bert", model_input_names=["input_ids"]),
}


def record():
    import torch
    import transformers as hf

    def last_row(folder, base, inputs):
        kinds = {"bert": hf.AutoModelForMaskedLM, "vit": hf.AutoModelForImageClassification}
        kinds["dinov2-classifier"] = kinds["vit"]
        kind = kinds.get(base, hf.AutoModelForCausalLM)
        model = kind.from_pretrained(folder, dtype=torch.float64).eval()
        output = model.bert(inputs).last_hidden_state if base == "bert" else model(inputs).logits
        return output[0].tolist() if output.ndim == 2 else output[0, -2].tolist()

    def answer(name, variant, folder):
        base = variant["base"]
        if name in TOKENIZERS:
            return hf.AutoTokenizer.from_pretrained(folder)(TEXTS[base]).input_ids
        if name in PAIRS:
            batch = hf.AutoTokenizer.from_pretrained(folder)(TEXTS[base], SECOND)
            is_read = base == "bert" and "token_type_ids" in batch
            return [
                batch.input_ids,
                batch.token_type_ids if is_read else len(batch.input_ids) * [0],
            ]
        if name in PICTURES:
            processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
            inputs = processor(picture(name), return_tensors="pt").pixel_values
        else:
            inputs = RECORDED["pixels"].transpose(2, 0, 1) if base == "vit" else RECORDED["ids"]
            inputs = torch.tensor(inputs)[None]
        return last_row(folder, base, inputs)

    answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    for name, variant in (MODELS | PICTURES | TOKENIZERS | PAIRS).items():
        if name not in answers:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                answers[name] = answer(name, variant, write(Path(folder), **variant))
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in answers.items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
