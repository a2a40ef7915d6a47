"""Training as optimal control: dynamic programming, risk bounds, robustness and flows."""

from measureformer.control._actions import Actions
from measureformer.control._ensemble import Ensemble
from measureformer.control._flow import Flow, flow
from measureformer.control._gaussian import AttentionField, Gaussian, equilibrium, steer
from measureformer.control._plan import Plan, solve
from measureformer.control._quantize import quantize
from measureformer.control._risk_bounds import RiskBound, risk_bound
from measureformer.control._robust_loss import perturb, robust_loss
from measureformer.control._worst_case import WorstCase, worst_case

__all__ = [
    "Actions",
    "AttentionField",
    "Ensemble",
    "Flow",
    "Gaussian",
    "Plan",
    "RiskBound",
    "WorstCase",
    "equilibrium",
    "flow",
    "perturb",
    "quantize",
    "risk_bound",
    "robust_loss",
    "solve",
    "steer",
    "worst_case",
]
