"""The papers' experiments, each of which returns a `Report` and is loaded on first use.

`probe` and `probe_model`, the main report, are here too.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from measureformer.inspection import probe, probe_model
    from measureformer.studies._approximation import approximation
    from measureformer.studies._arithmetic import arithmetic
    from measureformer.studies._cache import cache
    from measureformer.studies._certified import certified
    from measureformer.studies._depth_shift import depth_shift
    from measureformer.studies._gaussian_flow import gaussian_flow
    from measureformer.studies._latent_reasoning import latent_reasoning
    from measureformer.studies._optimal_control import optimal_control
    from measureformer.studies._search_shift import search_shift
    from measureformer.studies._smoothness import smoothness
    from measureformer.studies._stability import stability

__all__ = [
    "approximation",
    "arithmetic",
    "cache",
    "certified",
    "depth_shift",
    "gaussian_flow",
    "latent_reasoning",
    "optimal_control",
    "probe",
    "probe_model",
    "search_shift",
    "smoothness",
    "stability",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "measureformer.inspection" if name.startswith("probe") else f"{__name__}._{name}"
        return getattr(importlib.import_module(home), name)

    def __dir__() -> list[str]:
        return __all__
