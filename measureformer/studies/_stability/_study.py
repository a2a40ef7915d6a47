"""The stability theorems of Cole, Nelsen and Furuya, as experiments."""

import dataclasses

import jax

from measureformer._base import require_seed
from measureformer.results import Report
from measureformer.studies._stability import _depth, _holder, _layer_norm, _sampling, _tails
from measureformer.studies._store import Directory, Scale, Store, at_scale


@dataclasses.dataclass(frozen=True)
class _Settings:
    tails: _tails.Settings
    holder: _holder.Settings
    sampling: _sampling.Settings


_SCALES = {
    "smoke": _Settings(
        _tails.Settings(depth=1, sizes=(16, 64), repeats=1),
        _holder.Settings(kappas=(2.0,), dims=(1,), steps=10, depth=1),
        _sampling.Settings(sizes=(16, 64), dims=(3,), repeats=2, queries=16),
    ),
    "default": _Settings(
        _tails.Settings(depth=4, sizes=(32, 256, 2048), repeats=5),
        _holder.Settings(kappas=(0.5, 1.0, 1.5, 2.0, 3.0), dims=(1, 3), steps=100, depth=3),
        _sampling.Settings(
            sizes=(64, 128, 256, 512, 1024), dims=(1, 3, 5, 8), repeats=8, queries=128
        ),
    ),
    "full": _Settings(
        _tails.Settings(depth=4, sizes=(16, 64, 256, 1024, 4096), repeats=5),
        _holder.Settings(
            kappas=(0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0), dims=(1, 3), steps=400, depth=4
        ),
        _sampling.Settings(
            sizes=(64, 128, 256, 512, 1024, 2048), dims=(1, 3, 5, 8), repeats=4, queries=256
        ),
    ),
}


def stability(*, scale: Scale = "default", seed: int = 0, directory: Directory = None) -> Report:
    """Test what is proven about tails, Hölder continuity and sampling rates.

    The theorems are those of Cole, Nelsen and Furuya (arXiv:2610.07717), and the sharper forms in
    `bounds`. The study follows tails through depth, searches for the Hölder exponent, fits sampling
    rates for self- and cross-attention, and shows LayerNorm's jump at eps = 0.

    Args:
        scale: "smoke" runs in seconds, on too few samples for the claims on slopes; "full" gives
            the figures in the docs.
        seed: The source of all randomness.
        directory: Where to keep finished parts, so that a run that was cut short resumes.
    """
    require_seed(seed)
    settings, store = at_scale(scale, _SCALES), Store(directory)
    keys = jax.random.split(jax.random.key(seed), 6)
    parts = {
        "tails": _tails.through_depth(keys[0], settings.tails, store, seed),
        "holder": _holder.exponents(keys[1], settings.holder, store, seed),
        "holder_depth": _depth.through_depth(keys[5], settings.holder, store, seed),
        "sampling": _sampling.self_attention(keys[2], settings.sampling, store, seed),
        "cross": _sampling.cross_attention(keys[3], settings.sampling, store, seed),
        "layernorm": _layer_norm.jump(keys[4], settings.holder, store, seed),
    }
    return Report(
        name="stability",
        config={"scale": scale, "seed": seed} | dataclasses.asdict(settings),
        results={name: part.results for name, part in parts.items()},
        claims=[claim for part in parts.values() for claim in part.claims],
        sections=[part.section for part in parts.values()],
    )
