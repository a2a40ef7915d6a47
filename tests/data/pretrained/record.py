"""Write the tiny checkpoints that this folder lacks, and record what transformers computes.

It needs torch, transformers and sentence-transformers, which the tests do not.
Run it as: python tests/data/pretrained/record.py
"""

import json
from pathlib import Path

import numpy as np
import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
from PIL import Image

HERE = Path(__file__).parent
WORDS = "the and to a she it of was alice in i that her you as very down , . ' so"
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", *WORDS.split()]
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "intermediate_size": 12}
TEXT = {"vocab_size": len(VOCABULARY), "bos_token_id": 1, "eos_token_id": 2}
ENCODER = SIZES | {"num_attention_heads": 2}
GPT2 = TEXT | {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}
LLAMA = TEXT | SIZES | {"num_attention_heads": 4, "max_position_embeddings": 32}
DINO = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
DINO |= {"mlp_ratio": 2, "image_size": 20, "patch_size": 4}
LABELS = {"id2label": {0: "curious", 1: "mad", 2: "late"}}
PROCESSORS = {
    "vit": {"size": {"height": 8, "width": 12}, "image_mean": [0.4, 0.5, 0.6]},
    "dinov2": {"size": {"shortest_edge": 14}, "crop_size": {"height": 8, "width": 12}},
}


def models():
    yield "bert", hf.BertForMaskedLM(hf.BertConfig(**TEXT, **ENCODER, max_position_embeddings=32))
    yield "gpt2", hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2))
    options = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 12}
    config = hf.GPT2Config(**GPT2, **options, tie_word_embeddings=False, activation_function="relu")
    yield "gpt2-options", hf.GPT2LMHeadModel(config)
    config = hf.ViTConfig(**ENCODER, image_size=[8, 12], patch_size=4, num_labels=3)
    yield "vit", hf.ViTForImageClassification(config)
    rope = {"rope_type": "default", "rope_theta": 50.0}
    config = hf.LlamaConfig(**LLAMA, num_key_value_heads=2, head_dim=6, rope_parameters=rope)
    yield "llama", hf.LlamaForCausalLM(config).to(torch.bfloat16)
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    yield "llama-options", hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, **options))
    yield from classifiers()
    yield from decoders()
    yield "dinov2", hf.Dinov2Model(hf.Dinov2Config(**DINO))
    config = hf.Dinov2Config(**DINO, **LABELS, use_swiglu_ffn=True, qkv_bias=False)
    yield "dinov2-classifier", hf.Dinov2ForImageClassification(config)


def classifiers():
    encoder = TEXT | ENCODER | LABELS | {"max_position_embeddings": 32}
    yield "bert-classifier", hf.BertForSequenceClassification(hf.BertConfig(**encoder))
    config = hf.DistilBertConfig(**TEXT, **LABELS, dim=8, n_layers=2, n_heads=2, hidden_dim=12)
    config.max_position_embeddings = 32
    yield "distilbert", hf.DistilBertForSequenceClassification(config)
    config = hf.RobertaConfig(**encoder, pad_token_id=0, type_vocab_size=1, layer_norm_eps=0.01)
    yield "roberta", hf.RobertaForSequenceClassification(config)
    yield "xlm-roberta", hf.XLMRobertaForMaskedLM(hf.XLMRobertaConfig(**encoder))
    config = hf.MPNetConfig(**encoder | {"max_position_embeddings": 102})
    yield "mpnet", hf.MPNetForSequenceClassification(config)
    yield "gpt2-classifier", hf.GPT2ForSequenceClassification(hf.GPT2Config(**GPT2, **LABELS))


def decoders():
    grouped = LLAMA | {"num_key_value_heads": 2, "head_dim": 8}
    # Of the four frequencies, one is kept, one is slowed a little and two in full.
    rope = {"rope_type": "llama3", "rope_theta": 50.0, "original_max_position_embeddings": 24}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
    yield "llama3", hf.LlamaForCausalLM(hf.LlamaConfig(**grouped, rope_parameters=rope))
    yield "mistral", hf.MistralForCausalLM(hf.MistralConfig(**grouped, sliding_window=3))
    window = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
    yield "qwen2", hf.Qwen2ForCausalLM(hf.Qwen2Config(**grouped, **window))
    yield "qwen3", hf.Qwen3ForCausalLM(hf.Qwen3Config(**grouped, tie_word_embeddings=True))
    neox = LLAMA | {"num_attention_heads": 2, "hidden_size": 16, "rotary_pct": 0.5}
    yield "gpt-neox", hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**neox))
    config = hf.GPTNeoXConfig(**neox, **LABELS, use_parallel_residual=False, attention_bias=False)
    yield "gpt-neox-classifier", hf.GPTNeoXForSequenceClassification(config)


def write_embedder(folder, text):
    """Save BERT as sentence-transformers does, and return its embedding of a text."""
    parts = st.sentence_transformer.modules
    steps = [parts.Transformer(str(HERE / "bert")), parts.Pooling(8), parts.Dense(8, 5)]
    model = st.SentenceTransformer(modules=[*steps, parts.Normalize()])
    model.save(str(folder), create_model_card=False)
    return model.double().encode(text)


def write_tokenizer(folder):
    ids = {word: i for i, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if folder.name.startswith("bert"):
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
        # MiniLM's file pads and truncates too.
        tokenizer.enable_truncation(6)
        tokenizer.enable_padding(length=6)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def main():
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    ids = random.integers(len(VOCABULARY), size=7)
    picture = random.integers(256, size=(15, 20, 3), dtype=np.uint8)
    # Words alone, so that none is padding, and enough to reach all of MPNet's buckets.
    words = random.integers(3, len(VOCABULARY), size=100)
    recorded = dict(np.load(HERE / "recorded.npz")) if (HERE / "recorded.npz").exists() else {}
    recorded |= {"ids": ids, "picture": picture}
    for name, model in models():
        folder, family = HERE / name, model.config.model_type
        if folder.exists():
            continue
        # Fresh models have unit norms and zero biases, which would hide a mix-up.
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        model.save_pretrained(folder, max_shard_size="2KB" if name == "llama" else "1GB")
        (folder / "generation_config.json").unlink(missing_ok=True)
        options = {}
        if family in PROCESSORS:
            (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
            processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
            inputs = processor(Image.fromarray(picture), return_tensors="pt").pixel_values
            pixels = inputs[0].permute(1, 2, 0).numpy()
            recorded["pixels" if name == "vit" else f"{name}_inputs"] = pixels
        else:
            if "roberta" in family or family == "mpnet":
                recorded[f"{name}_inputs"] = words if family == "mpnet" else words[:7]
            inputs = torch.tensor(recorded.get(f"{name}_inputs", ids))[None]
            if name in ("bert", "bert-classifier", "gpt2", "llama"):
                write_tokenizer(folder)
        if name == "bert-classifier":
            recorded[f"{name}_types"] = np.arange(len(ids)) // 4
            options["token_type_ids"] = torch.tensor(recorded[f"{name}_types"])[None]
        model = type(model).from_pretrained(folder, dtype=torch.float64).eval()
        with torch.no_grad():
            hidden = model.base_model(inputs, **options).last_hidden_state
            output = model(inputs, **options)
        recorded[f"{name}_hidden"] = hidden[0].numpy()
        recorded[f"{name}_logits"] = output.get("logits", output.get("pooler_output"))[0].numpy()
    if not (HERE / "embedder").exists():
        recorded["embedder_logits"] = write_embedder(HERE / "embedder", "Alice was so very")
    np.savez(HERE / "recorded.npz", **recorded)


if __name__ == "__main__":
    main()
