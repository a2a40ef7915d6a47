"""Generation against transformers, and the cost of compressing a prompt, on SmolLM2."""

import functools
from collections.abc import Iterator
from importlib.resources import files

import jax
import numpy as np

import measureformer as mf
from benchmarks.harness import Contender, Row, race
from benchmarks.models import load_peer
from measureformer import decoding

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 64


def run(quick: bool) -> Iterator[Row]:
    """Time float32 on the start of Alice. Generation includes reading the prompt."""
    model, key = mf.from_pretrained(MODEL), jax.random.key(0)
    ids = mf.tokenize(MODEL, (files("measureformer.studies") / "alice.txt").read_text("utf-8")).ids
    write = functools.partial(decoding.generate, key, model, steps=STEPS, end_ids=())
    for n in (32,) if quick else (32, 512, 2048):
        peer = _transformers(ids[:n])
        expected = None if isinstance(peer, str) else peer.call()
        differing = None if expected is None else lambda new, old=expected: np.mean(new != old)
        ours = Contender(functools.partial(write, ids[:n]), differing, tolerance=0)
        contenders = {"measureformer": ours, "transformers": peer}
        yield race(
            f"{STEPS} greedy tokens after {n:,}", contenders, rounds=3, targets={"transformers": 1}
        )
    for n in () if quick else (512, 4096):
        whole = decoding.prefill(model, ids[:n])
        shrink = functools.partial(decoding.compress, key, model, whole, ratio=1 / 8)
        small = shrink()  # which compiles it
        ours = Contender(shrink, lambda cache: cache.error.kl)
        yield race(f"compress {n:,} tokens to 1/8", {"measureformer": ours}, rounds=0, n=n)
        contenders = {
            name: Contender(functools.partial(write, [], cache=cache))
            for name, cache in {"compressed": small, "whole cache": whole}.items()
        }
        yield race(f"{STEPS} greedy tokens from a cache of {n:,}", contenders, rounds=1)


def _transformers(ids: np.ndarray) -> Contender | str:
    if isinstance(model := load_peer(MODEL, "AutoModelForCausalLM"), str):
        return model
    import torch

    model.generation_config.eos_token_id = None
    batch = torch.tensor(ids)[None]
    options = {"max_new_tokens": STEPS, "do_sample": False}
    return Contender(lambda: model.generate(batch, **options)[0, len(ids) :].numpy())
