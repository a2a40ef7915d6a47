"""Experiments, each of which returns a `Report`. The main report, `probe`, is one of them."""

from measureformer.studies._approximation._study import approximation
from measureformer.studies._arithmetic._study import arithmetic
from measureformer.studies._depth_shift._study import depth_shift
from measureformer.studies._gaussian_flow._study import gaussian_flow
from measureformer.studies._latent_reasoning._study import latent_reasoning
from measureformer.studies._optimal_control._study import optimal_control
from measureformer.studies._probe._study import probe
from measureformer.studies._probe_model._study import probe_model
from measureformer.studies._search_shift import search_shift
from measureformer.studies._smoothness._study import smoothness
from measureformer.studies._stability._study import stability

__all__ = [
    "approximation",
    "arithmetic",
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
