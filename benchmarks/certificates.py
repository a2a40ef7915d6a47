"""Tightness and cost: `python -m benchmarks.certificates [NAME...]`.

Each case runs once, in a process of its own. Those on pretrained models need the `hub` extra.
"""

import functools
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

import measureformer as mf
from measureformer import bounds, probes, sampling

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The white rabbit ran away."
PASSAGE = (
    "The white rabbit ran away across the field, and the dog chased it under the hedge. A fox "
    "watched from the wood while two horses grazed by the river. Birds sang in the old oak, and a "
    "cat slept on the warm stone wall. Later the farmer fed the sheep, the goats and the pigs, "
    "then counted his hens and ducks. At dusk an owl hunted mice near the barn, deer came down to "
    "drink, and bats flew over the pond where frogs were calling. The rabbit crept back to its "
    "burrow, where its young were waiting, and the tired dog went home to lie by the fire until "
    "the morning came again and the cows woke up. "
)
Problem = tuple[mf.Layer, mf.Measure]


def paper(depth: int) -> Problem:
    """The model and the tokens of the default report."""
    model_key, law_key, *_ = jax.random.split(jax.random.key(0), 4)
    model = mf.Transformer.init(model_key, dim=3, depth=depth, heads=2)
    return model, sampling.gaussian(np.zeros(3, np.float32), 1.0)(law_key, 128)


def minilm(n: int) -> Problem:
    """All six blocks, on the sentence of 8 tokens or on the start of the passage."""
    model, tokens = mf.from_pretrained(MINILM), mf.tokenize(MINILM, SENTENCE if n == 8 else PASSAGE)
    return model.body, model.embed(np.r_[tokens.ids[: n - 1], tokens.ids[-1]])


def smollm() -> Problem:
    """The first two blocks, on four tokens."""
    model = mf.from_pretrained(SMOLLM, dtype="float32")
    return model.body[:2], model.embed(mf.tokenize(SMOLLM, SENTENCE).ids[:4])


def zero_shot(n: int) -> Problem:
    """MiniLM's mean token, scored against the embeddings of two topics."""
    model, (body, mu) = mf.from_pretrained(MINILM), minilm(n)
    texts = (f"This is about {topic}." for topic in ("animals", "finance"))
    topics = np.stack([model(mf.tokenize(MINILM, text).ids).mean(0) for text in texts], axis=1)
    return mf.Transformer(body, mf.Pool(), mf.Linear(topics / np.linalg.norm(topics, axis=0))), mu


def timed(prove: Callable[[], float]) -> tuple[float, str]:
    """Return a bound, and its wall time with the process's peak memory so far."""
    start = time.perf_counter()
    bound = prove()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return bound, f"{time.perf_counter() - start:.0f} s, {peak:.1f} GiB"


def constant(problem: Callable[[], Problem], margin: float) -> str:
    """Compare the local certificate with the witnessed constant at the centre."""
    model, mu = problem()
    log_bound, cost = timed(lambda: bounds.log_local_lipschitz(model, mu, margin=margin))
    ratio = math.exp(log_bound) / probes.lipschitz(jax.random.key(0), model, mu).ratio
    return f"{ratio:.2f} times the witness at a margin of {margin:g}; {cost}"


def margin(n: int) -> str:
    """Certify the zero-shot classifier."""
    model, mu = zero_shot(n)
    return "a margin of {:.3g}; {}".format(*timed(lambda: bounds.certified_margin(model, mu)))


CASES = {
    "paper-2": functools.partial(constant, functools.partial(paper, 2), 1e-3),
    "paper-4": functools.partial(constant, functools.partial(paper, 4), 3e-5),
    "paper-8": functools.partial(constant, functools.partial(paper, 8), 3e-5),
    "minilm-8": functools.partial(constant, functools.partial(minilm, 8), 1e-3),
    "minilm-16": functools.partial(constant, functools.partial(minilm, 16), 5e-4),
    "smollm-4": functools.partial(constant, smollm, 4e-4),
    **{f"label-{n}": functools.partial(margin, n) for n in (8, 32, 128)},
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{name}: {pool.apply(CASES[name])}", flush=True)
