"""Measure-valued transformers in JAX, with proven and witnessed Wasserstein stability.

A `Measure` is a weighted point cloud, and a `Layer` maps one measure to another. `bounds` proves
how far a layer's output can move, and `probes` finds pairs that move it.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from measureformer import (
        bounds,
        control,
        decoding,
        probes,
        reasoning,
        results,
        sampling,
        stable,
        studies,
        tasks,
        training,
    )
    from measureformer.core import (
        MLP,
        Attention,
        Cross,
        Embedding,
        Layer,
        Linear,
        Measure,
        Norm,
        PatchEmbedding,
        Pool,
        RelativeBias,
        Residual,
        Rotary,
        Sum,
        TiedHead,
        TokenModel,
        Transformer,
        mix,
        shard,
        stack,
        static,
    )
    from measureformer.io import from_flax, from_pretrained, load, read, save, to_flax, tokenize
    from measureformer.kernels import attend
    from measureformer.results import Claim, Report
    from measureformer.transport import Bracket, Coupling, coupling, sinkhorn, sliced_w1, w1, w2

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "Attention",
    "Bracket",
    "Claim",
    "Coupling",
    "Cross",
    "Embedding",
    "Layer",
    "Linear",
    "Measure",
    "Norm",
    "PatchEmbedding",
    "Pool",
    "RelativeBias",
    "Report",
    "Residual",
    "Rotary",
    "Sum",
    "TiedHead",
    "TokenModel",
    "Transformer",
    "attend",
    "bounds",
    "control",
    "coupling",
    "decoding",
    "from_flax",
    "from_pretrained",
    "load",
    "mix",
    "probes",
    "read",
    "reasoning",
    "results",
    "sampling",
    "save",
    "shard",
    "sinkhorn",
    "sliced_w1",
    "stable",
    "stack",
    "static",
    "studies",
    "tasks",
    "to_flax",
    "tokenize",
    "training",
    "w1",
    "w2",
]

# These packages lend their names to the top level. The other names above are packages themselves.
_FLAT_PACKAGES = ("core", "kernels", "results", "transport", "io")

# A package is imported on first use (PEP 562). Type checkers see the imports above instead.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in (*__all__, *_FLAT_PACKAGES):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        packages = (importlib.import_module(f"{__name__}.{package}") for package in _FLAT_PACKAGES)
        globals()[name] = next(
            getattr(package, name) for package in packages if name in package.__all__
        )
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
