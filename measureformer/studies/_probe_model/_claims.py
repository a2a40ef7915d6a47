"""What the layer-by-layer report concludes."""

import math
from typing import Any

import numpy as np

from measureformer.results import Claim
from measureformer.studies._probe_model._blocks import METRICS
from measureformer.studies._probe_model._inputs import Input


def claims(given: Input, layers: list[dict[str, Any]]) -> list[Claim]:
    """Return the findings, and check the certificates against the witnesses."""
    found = []
    if given.cut:
        found.append(Claim.check("tokens-probed", given.description, len(given.mu.points)))
    for metric in METRICS:
        name = metric.upper()
        worst = max(layers, key=lambda layer: layer["block"][metric]["constant"])
        witness = worst["block"][metric]
        statement = (
            f"The largest witnessed {name} constant of a block is in layer {worst['layer']}, at "
            f"token {given.name(witness['token'])}."
        )
        found.append(Claim.check(f"largest-{metric}", statement, witness["constant"]))
        slopes = np.array([layer["growth"][metric]["slope"] for layer in layers], float)
        if np.isfinite(slopes).all():
            statement = f"Mean fitted slope of the attention sublayer's {name} constant in length."
            found.append(Claim.check(f"{metric}-slope", statement, np.mean(slopes)))

    pairs = [(layer["block"]["w1"], layer["block"]["certificate"]) for layer in layers]
    for attention in (layer["attention"] for layer in layers):
        pairs.append((attention["w1"], attention["certificates"]["local"]))
    shares = [
        math.exp(math.log(witness["constant"]) - bound["log_constant"])
        for witness, bound in pairs
        if witness["constant"] > 0 and "log_constant" in bound
    ]
    if shares:
        statement = "No witness exceeds its local certificate (the largest ratio of the two)."
        found.append(Claim.check("witness-below-certificate", statement, max(shares), high=1))
    return found
