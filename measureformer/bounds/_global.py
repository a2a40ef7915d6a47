"""Certificates from a constant that holds for all measures on a ball, or on the whole space."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import kernels
from measureformer.bounds._arrays import Array, library, library_for, root, slack
from measureformer.bounds._ball import Ball
from measureformer.bounds._circuit import Circuit, are_valid, evaluate
from measureformer.bounds._declared import Constants, in_float64, widened
from measureformer.bounds._numbers import exp, largest, norm, round_up, saturating, smaller
from measureformer.bounds._parts import NotCovered
from measureformer.bounds._prediction import contrasts
from measureformer.core import Layer, Measure, walk


@saturating
def global_constants(model: Layer) -> Constants:
    """Compose a whole model's constants, on the host. Each is inf if none is known."""
    circuit = Circuit(model)
    if any(reader.masked for reader in circuit.readers):
        return Constants(math.inf, math.inf, math.inf)
    moving, still = Ball.of(math.inf, moves=True), Ball.of(math.inf, moves=False)
    outputs = circuit.run(still, moving), circuit.run(moving, still), circuit.run(moving)
    gains = (float(exp(round_up(output.log_gain))) for output in outputs)
    return Constants(*gains, float(circuit.run(Ball.of(0.0, moves=False)).radius))


def reach(cloud: Measure) -> Array:
    """Return the radius of the least ball about the origin that holds a measure."""
    xp = library_for(cloud)
    lengths = root((xp.asarray(cloud.points, float) ** 2).sum(1))
    return largest(xp.where(xp.asarray(cloud.log_weights) == -math.inf, 0, lengths))


def log_w1_constant(
    model: Layer, mu: Measure, queries: Measure | None, radius: Array, *, of_lead: bool = False
) -> Array:
    """Return log L for any change of `mu` within the ball, or inf if there is no such constant.

    It is the constant of the output in W1, or `of_lead` that of one logit less another.
    """
    xp = library_for(model, mu, queries, radius)
    if xp is np and not reach(mu) <= radius * (1 + 1e-6):
        raise ValueError(
            f"radius is {radius:.6g}, and the atoms reach {reach(mu):.6g} from the origin; "
            "pass a radius that holds them all."
        )
    found = _log_constant(model, mu, queries, xp.maximum(radius, reach(mu)), of_lead)
    return xp.asarray(math.inf) if walk.reads_positions(model) else found


def log_moving_constant(
    model: Layer, mu: Measure, margin: Array, queries: Measure | None, *, of_lead: bool = False
) -> Array:
    """Likewise for tokens that each move by at most `margin`, and so keep their positions."""
    return _log_constant(model, mu, queries, reach(mu) + margin, of_lead)


@saturating
def _log_constant(
    model: Layer, mu: Measure, queries: Measure | None, radius: Array, of_lead: bool
) -> Array:
    jax.eval_shape(type(model).__call__, model, mu, queries)  # raises if they do not fit
    query_radius = None if queries is None else reach(queries)
    try:
        return evaluate(_log_gain, model, radius, query_radius, of_lead=of_lead)
    except NotCovered:
        return library_for(model, mu, queries, radius).asarray(math.inf)


def _log_gain(
    circuit: Circuit, radius: Array, query_radius: Array | None, *, of_lead: bool
) -> Array:
    xp = circuit.xp
    if any(reader.masked for reader in circuit.readers):
        return xp.asarray(math.inf)
    moving = Ball.of(xp.asarray(radius), moves=True)
    fixed = None if query_radius is None else Ball.of(xp.asarray(query_radius), moves=False)
    output = circuit.run(moving, fixed)
    if not of_lead:
        return round_up(output.log_gain)
    # Unless the output is a point mass, W1 does not hold row 0 in place.
    is_pooled = circuit.run(Ball.of(moving.radius, moves=False), moving).log_gain == -math.inf
    log_lead = smaller(output.log_gain + math.log(2) / 2, output.log_entry_gain + math.log(2))
    return xp.where(is_pooled, round_up(log_lead), math.inf)


def margin_in_w1(model: Layer, mu: Measure, radius: Array) -> Array:
    """Return the W1 distance within which a classifier keeps its label, or a number ≤ 0."""
    return _margin(
        _least_lead(model, mu), mu, log_w1_constant(model, mu, None, radius, of_lead=True)
    )


def margin_of_each_token(model: Layer, mu: Measure, log_share: Array) -> Array:
    """Likewise for how far each token may move, when those that may weigh e^`log_share`."""
    lead = _least_lead(model, mu)

    def within(margin: Array) -> Array:
        log_constant = log_moving_constant(model, mu, margin, None, of_lead=True)
        return _margin(lead, mu, log_constant) * exp(-log_share)

    # The constant grows with the ball, so the second margin is within the first.
    return within(library(lead).maximum(within(0.0), 0))


def _margin(lead: Array, mu: Measure, log_constant: Array) -> Array:
    # Rounding inside the model acts as a move of each token by a few spacings of its own length.
    xp = library(lead, log_constant)
    lengths = norm(xp.asarray(mu.points, float))
    rounding = slack(lead) * xp.exp(xp.asarray(mu.log_weights, float)) @ lengths
    return lead * exp(-log_constant) - rounding


def _least_lead(model: Layer, mu: Measure) -> Array:
    """Return the label's lead over the nearest class, less rounding."""
    if library_for(model, mu) is np:
        with in_float64(), kernels.reference(True):
            logits = np.asarray(_normalised_logits(widened(model), jax.tree.map(np.asarray, mu)))
    else:
        logits = jnp.where(are_valid(model, mu), _normalised_logits(model, mu), jnp.nan)
    return -largest(-contrasts(logits) @ logits) - 2 * slack(logits) * largest(abs(logits))


@jax.jit
def _normalised_logits(model: Layer, mu: Measure) -> jax.Array:
    points, log_weights = jnp.asarray(mu.points, float), jnp.asarray(mu.log_weights, float)
    mu = mu.replace(points=points, log_weights=jax.nn.log_softmax(log_weights))
    with jax.default_matmul_precision("highest"):
        return logits(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), model), mu)


def logits(model: Layer, mu: Measure) -> Any:
    """Return row 0 of a classifier's output, without computing the other rows."""
    return model.at(mu, mu.points[:1], None if mu.positions is None else mu.positions[:1])[0]
