"""Compare five real models with transformers, in float32. It downloads 1.5 GB.

Needs torch and transformers, which the tests do not: python tests/data/pretrained/compare.py
"""

import numpy as np
import torch
import transformers as hf
from sklearn.datasets import load_sample_image

import measureformer as mf
from measureformer.inspection import alice
from measureformer.io._pretrained import prepare_image, tokenize

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": hf.AutoModel,
    "google-bert/bert-base-uncased": hf.AutoModel,
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
}


def error(found, expected):
    expected = expected[0].numpy()
    return f"{np.abs(found - expected).max() / np.abs(expected).max():.1e}"


@torch.no_grad()
def compare(name, kind):
    ours, theirs = mf.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32).eval()
    sees = isinstance(ours.embed, mf.PatchEmbedding)
    if sees:
        picture = load_sample_image("china.jpg")
        inputs = prepare_image(name, picture)
        processor = hf.ViTImageProcessorPil.from_pretrained(name)
        batch = processor(picture, return_tensors="pt").pixel_values
    else:
        inputs = tokenize(name, alice()).excerpt(64).ids
        batch = torch.tensor(inputs)[None]
    hidden = ours.body(ours.embed(inputs)).points
    errors = [error(hidden, theirs.base_model(batch).last_hidden_state)]
    if ours.head is not None:
        errors.append(error(ours(inputs)[0] if sees else ours(inputs), theirs(batch).logits))
    print(name, *errors)


if __name__ == "__main__":
    for name, kind in MODELS.items():
        compare(name, kind)
