"""The recursive latent reasoner of Altabaa et al. (arXiv:2510.14095), and its baselines.

A `Reasoner` applies one block again and again to a state. `train` teaches it any task that has a
state after each step, and `solve` runs it. The baselines are the same model with mechanisms off.
"""

from measureformer.reasoning._problems import Problems
from measureformer.reasoning._reasoner import Reasoner
from measureformer.reasoning._solve import Solution, solve
from measureformer.reasoning._train import train

__all__ = ["Problems", "Reasoner", "Solution", "solve", "train"]
