"""Whole pretrained models against transformers, on the same weights and random token ids."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import measureformer as mf
from benchmarks.harness import Contender, Row, compiled, missing, race

# The name on the Hub, transformers' class for it, and the numbers of tokens.
MODELS = (
    ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (128, 512)),
    ("google-bert/bert-base-uncased", "AutoModel", (128, 512)),
    ("openai-community/gpt2", "AutoModelForCausalLM", (128, 1024)),
)


def run(quick: bool) -> Iterator[Row]:
    """One forward pass in float32. The error is that of our output from transformers'."""
    for name, loader, lengths in MODELS[:1] if quick else MODELS:
        model = mf.from_pretrained(name)
        for n in lengths:
            ids = np.random.default_rng(0).integers(1000, 30_000, n)
            peer = _transformers(name, loader, ids)
            checks = {} if isinstance(peer, str) else _agreement_with(peer.call())
            ours = compiled(lambda model, ids: model(ids), model, jnp.asarray(ids), **checks)
            work = f"{name.split('/')[1]}, {n:,} tokens"
            yield race(work, {"measureformer": ours, "transformers": peer}, rounds=7)


def _agreement_with(expected: np.ndarray) -> dict[str, Any]:
    def error(out: Any) -> float:
        return np.abs(out - expected).max() / np.abs(expected).max()

    return {"error": error, "tolerance": 1e-3}


def load_peer(name: str, loader: str) -> Any:
    """Return transformers' own model in float32, or else the reason why it cannot run."""
    if reason := missing("torch") or missing("transformers"):
        return reason
    import torch
    import transformers

    # Its own code, and not kernels that it would fetch from the Hub.
    options = {"dtype": torch.float32, "use_kernels": False}
    return getattr(transformers, loader).from_pretrained(name, **options).eval()


def _transformers(name: str, loader: str, ids: np.ndarray) -> Contender | str:
    if isinstance(model := load_peer(name, loader), str):
        return model
    import torch

    batch = torch.tensor(ids)[None]
    return Contender(torch.inference_mode()(lambda: model(batch)[0][0].numpy()))
