"""Caches, generation, and compression of a prompt to a few weighted atoms for each head."""

# Names outside __all__ are shared with the packages above, and are not public.
# ruff: noqa: F401
from measureformer.decoding._cache import Cache, Estimate, Head
from measureformer.decoding._compress import Compressor, compress, heads_of, with_heads
from measureformer.decoding._estimate import branch_logits, divergence, estimate_error, sample
from measureformer.decoding._generate import generate, logits, prefill
from measureformer.decoding._model import attentions
from measureformer.decoding._rehearsal import Queries, Rehearsal, joined, queries_of, rehearse

__all__ = ["Cache", "Estimate", "compress", "generate", "logits", "prefill"]
