"""LayerNorm's jump at eps = 0, and its constant at the usual eps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import bounds, probes
from measureformer._base import PROVEN, REFERENCE, WITNESSED, panels
from measureformer.core import Measure, Norm
from measureformer.results import Claim, Section, Table
from measureformer.studies._stability._holder import Settings
from measureformer.studies._stability._part import Part
from measureformer.studies._store import Store

_EPS = 1e-5


def jump(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Send two point masses towards the origin from opposite sides."""
    results = store.get(
        "layernorm",
        [settings, seed],
        lambda: {"zero": _norm(key, 0.0, settings), "usual": _norm(key, _EPS, settings)},
    )
    zero, usual = results["zero"], results["usual"]
    proven = math.exp(bounds.log_lipschitz(Norm(jnp.ones(4), eps=_EPS), radius=1.0))
    largest = float(np.max(np.divide(usual["outputs"], usual["inputs"])))
    claims = [
        Claim.check(
            "layernorm-exponent",
            "At eps = 0 LayerNorm is discontinuous: the search finds a Hölder exponent of 0.",
            zero["exponent"],
            low=-0.05,
            high=0.05,
        ),
        Claim.check(
            "layernorm-bound-ratio",
            "At eps = 1e-5 it attains its proven constant 1/√eps (witnessed / proven).",
            largest / proven,
            low=0.99,
            high=1,
        ),
    ]
    figure, (ax,) = panels()
    ax.loglog(zero["inputs"], zero["outputs"], "s-", color=REFERENCE, label="witnessed, eps = 0")
    ax.loglog(
        usual["inputs"], usual["outputs"], "o", color=WITNESSED, label="witnessed, eps = 1e-5"
    )
    distances = np.array(usual["inputs"])
    ax.loglog(distances, proven * distances, color=PROVEN, label="proven, eps = 1e-5")
    ax.set(xlabel="W1 between inputs", ylabel="W1 between outputs")
    ax.legend(frameon=False)
    text = (
        "Two point masses in 4 dimensions approach the origin from opposite sides. At eps = 0 "
        "their images stay 2√d = 4 apart, so no modulus of continuity exists. Any eps > 0 makes "
        f"the layer Lipschitz, with the constant 1/√eps: {proven:.1f} at the usual 1e-5."
    )
    table = Table(
        ["eps", "fitted Hölder exponent"], [[0, zero["exponent"]], [_EPS, usual["exponent"]]]
    )
    return Part(results, claims, Section("LayerNorm", text, table, figure))


def _norm(key: jax.Array, eps: float, settings: Settings) -> dict[str, Any]:
    norm, direction = Norm(jnp.ones(4), eps=eps), np.array([[1.0, -1.0, 1.0, -1.0]]) / 2
    pairs = [(Measure(h * direction), Measure(-h * direction)) for h in np.logspace(-8, 0, 9)]
    fit = probes.modulus(norm, pairs)
    found = probes.holder(key, norm, dim=4, beta=1.0, steps=settings.steps)
    return {"eps": eps, "inputs": fit.x, "outputs": fit.y, "exponent": found.exponent}
