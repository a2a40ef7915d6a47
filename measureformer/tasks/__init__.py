"""Data with exact answers: arithmetic, computation graphs, Countdown traces and Dyck words.

Everything here is NumPy on the host. A `key` is a JAX key, a seed or a NumPy generator.
"""

from measureformer.tasks._arithmetic import Arithmetic, Generalization
from measureformer.tasks._countdown import Countdown, countdown_traces
from measureformer.tasks._dyck import dyck, dyck_features
from measureformer.tasks._graphs import GraphArithmetic, Graphs
from measureformer.tasks._random import Key as Key
from measureformer.tasks._random import generator as generator
from measureformer.tasks._traces import trace_features, trace_to_dyck

__all__ = [
    "Arithmetic",
    "Countdown",
    "Generalization",
    "GraphArithmetic",
    "Graphs",
    "countdown_traces",
    "dyck",
    "dyck_features",
    "trace_features",
    "trace_to_dyck",
]
