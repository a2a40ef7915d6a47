"""Compare real models in float32 with transformers in float64, and record its answers.

It downloads 5 GB, and needs torch, transformers and sentence-transformers, which the tests do not.
Run it as: python tests/data/pretrained/compare.py
"""

import json
import warnings
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers as hf
from sklearn.datasets import load_sample_image

import measureformer as mf
from measureformer.io import prepare_image

TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    "no pictures or conversations in it, “and what is the use of a book,” thought Alice, “without "
    "pictures or conversations?” So she was considering in her own mind whether the pleasure of "
    "making a daisy-chain would be worth the trouble of getting up and picking the daisies."
)
QUERY = "Why was Alice tired?"
MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "SequenceClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "embedder",
    "sentence-transformers/all-mpnet-base-v2": "embedder",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embedder",
    "google-bert/bert-base-uncased": None,
    "FacebookAI/roberta-base": None,
    "FacebookAI/xlm-roberta-base": None,
    "distilbert/distilgpt2": "CausalLM",
    "EleutherAI/pythia-70m": "CausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "google/vit-base-patch16-224": "ImageClassification",
    "facebook/dinov2-small": None,
}


def error(found, expected):
    return f"{np.abs(found - expected).max() / np.abs(expected).max():.1e}"


@torch.no_grad()
def compare(name, task):
    """Print the errors, and return the start of transformers' answer in row 0."""
    kind = hf.AutoModel if task in (None, "embedder") else getattr(hf, f"AutoModelFor{task}")
    ours = mf.from_pretrained(name, head=task is not None)
    theirs = kind.from_pretrained(name, dtype=torch.float64).eval()
    if isinstance(ours.embed, mf.PatchEmbedding):
        picture = load_sample_image("china.jpg")
        inputs, options = prepare_image(name, picture), {}
        processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
        batch = processor(picture, return_tensors="pt")
    else:
        first, pair = (QUERY, TEXT) if "cross-encoder" in name else (TEXT, None)
        tokens = mf.tokenize(name, first, pair=pair)
        inputs, options = tokens.ids, {"types": tokens.types}
        batch = hf.AutoTokenizer.from_pretrained(name)(first, pair, return_tensors="pt")
    expected = theirs.base_model(**batch).last_hidden_state[0].numpy()
    errors = [error(ours.body(ours.embed(inputs, **options)).points, expected)]
    if task == "embedder":
        expected = sentence_transformers.SentenceTransformer(name).double().encode([TEXT])
    elif task:
        expected = np.atleast_2d(theirs(**batch).logits[0].numpy())
    if task:
        errors.append(error(ours(inputs, **options)[: len(expected)], expected))
    print(name, len(inputs), *errors, flush=True)
    return {"head": task is not None, "answer": expected[0, :8].tolist()}


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    answers = {name: compare(name, task) for name, task in MODELS.items()}
    record = {"text": TEXT, "query": QUERY, "models": answers}
    Path(__file__).with_name("real.json").write_text(json.dumps(record, indent=1) + "\n")
