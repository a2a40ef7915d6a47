"""The rule of each kind of layer. A new kind needs a file here, and a line in `RULES`."""

from measureformer.bounds._rules._attention import AttentionRule
from measureformer.bounds._rules._linear import LinearRule, PoolRule
from measureformer.bounds._rules._mlp import MLPRule
from measureformer.bounds._rules._norm import NormRule
from measureformer.bounds._rules._rule import Rule
from measureformer.core import MLP, Attention, Linear, Norm, Pool

# Types are matched exactly, since a subclass may compute anything.
RULES: dict[type, type[Rule]] = {
    Attention: AttentionRule,
    Linear: LinearRule,
    MLP: MLPRule,
    Norm: NormRule,
    Pool: PoolRule,
}
