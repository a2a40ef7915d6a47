"""Caches, generation, and compression of a prompt to a few weighted atoms for each head."""

from measureformer.decoding._cache import Cache, Estimate
from measureformer.decoding._cache import Head as Head
from measureformer.decoding._compress import Compressor as Compressor
from measureformer.decoding._compress import compress
from measureformer.decoding._compress import heads_of as heads_of
from measureformer.decoding._compress import with_heads as with_heads
from measureformer.decoding._estimate import branch_logits as branch_logits
from measureformer.decoding._estimate import divergence as divergence
from measureformer.decoding._estimate import estimate_error as estimate_error
from measureformer.decoding._estimate import sample as sample
from measureformer.decoding._generate import generate, logits, prefill
from measureformer.decoding._model import attentions as attentions
from measureformer.decoding._rehearsal import Queries as Queries
from measureformer.decoding._rehearsal import Rehearsal as Rehearsal
from measureformer.decoding._rehearsal import joined as joined
from measureformer.decoding._rehearsal import queries_of as queries_of
from measureformer.decoding._rehearsal import rehearse as rehearse

__all__ = ["Cache", "Estimate", "compress", "generate", "logits", "prefill"]
