"""What can be proven about a model from its weights and tokens.

Every function reads any composition of the library's layers that its result covers, and raises
`NotCovered` for the rest. Called eagerly, all compute in float64 on the host. `log_lipschitz`, the
two certificates, `output_distance`, `certified_margin` and `holder_exponent` also work under `jit`,
`vmap` and `grad`.
"""

from measureformer.bounds._activations import ACTIVATIONS as ACTIVATIONS
from measureformer.bounds._ball import log_lipschitz
from measureformer.bounds._certificates import (
    certified_margin,
    log_local_lipschitz,
    output_distance,
)
from measureformer.bounds._certificates import require_affordable as require_affordable
from measureformer.bounds._coverage import ball_covers_ghosts as ball_covers_ghosts
from measureformer.bounds._coverage import hull_covers_merging as hull_covers_merging
from measureformer.bounds._coverage import hull_part as hull_part
from measureformer.bounds._coverage import require_ball_covers as require_ball_covers
from measureformer.bounds._declared import Constants
from measureformer.bounds._declared import EntryConstants as EntryConstants
from measureformer.bounds._declared import any_declares as any_declares
from measureformer.bounds._global import global_constants as global_constants
from measureformer.bounds._global import log_w1_constant as log_w1_constant
from measureformer.bounds._global import logits as logits
from measureformer.bounds._holder import Modulus, holder_exponent, holder_modulus
from measureformer.bounds._hull import log_hull_lipschitz
from measureformer.bounds._matrices import spectral_bound as spectral_bound
from measureformer.bounds._parts import NotCovered
from measureformer.bounds._sampling import empirical_subgaussian, sampling_exponent
from measureformer.bounds._shift import depth_floor, shifted_risk, width_term
from measureformer.bounds._tails import Growth, SubGaussian, growth, subgaussian

__all__ = [
    "Constants",
    "Growth",
    "Modulus",
    "NotCovered",
    "SubGaussian",
    "certified_margin",
    "depth_floor",
    "empirical_subgaussian",
    "growth",
    "holder_exponent",
    "holder_modulus",
    "log_hull_lipschitz",
    "log_lipschitz",
    "log_local_lipschitz",
    "output_distance",
    "sampling_exponent",
    "shifted_risk",
    "subgaussian",
    "width_term",
]
