"""What can be measured on any map of measures: attacks, witnessed ratios and fitted exponents."""

from measureformer.probes._attack import Attack, attack, flip
from measureformer.probes._compression import Compression, compression
from measureformer.probes._compression_heads import received as received
from measureformer.probes._global import GlobalConstants, global_constants
from measureformer.probes._holder import holder
from measureformer.probes._lipschitz import lipschitz
from measureformer.probes._lipschitz import witnesses as witnesses
from measureformer.probes._maps import Map as Map
from measureformer.probes._maps import apply as apply
from measureformer.probes._maps import precise as precise
from measureformer.probes._maps import with_dtype as with_dtype
from measureformer.probes._modulus import modulus
from measureformer.probes._positions import PositionSensitivity, position_sensitivity
from measureformer.probes._sample_complexity import sample_complexity
from measureformer.probes._scaling import Scaling
from measureformer.probes._scaling import fit_line as fit_line
from measureformer.probes._sensitivity import Sensitivity, sensitivity
from measureformer.probes._sensitivity import attack_curve as attack_curve
from measureformer.probes._sensitivity import certified_curve as certified_curve
from measureformer.probes._sensitivity import default_margins as default_margins
from measureformer.probes._shift import Shift, shift
from measureformer.probes._slope import slope
from measureformer.probes._tails import Tails, tails
from measureformer.probes._tails import least_beta as least_beta
from measureformer.probes._witness import Witness

__all__ = [
    "Attack",
    "Compression",
    "GlobalConstants",
    "PositionSensitivity",
    "Scaling",
    "Sensitivity",
    "Shift",
    "Tails",
    "Witness",
    "attack",
    "compression",
    "flip",
    "global_constants",
    "holder",
    "lipschitz",
    "modulus",
    "position_sensitivity",
    "sample_complexity",
    "sensitivity",
    "shift",
    "slope",
    "tails",
]
