"""Certificates from a constant that holds for all measures on a ball, or on the whole space."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import kernels
from measureformer.bounds._arrays import (
    Array,
    ambient,
    constant,
    epsilon,
    library,
    library_for,
    root,
    slack,
)
from measureformer.bounds._ball import Ball
from measureformer.bounds._circuit import Circuit, are_valid, evaluate
from measureformer.bounds._declared import Constants, in_float64, widened
from measureformer.bounds._numbers import exp, largest, norm, round_up, saturating, smaller
from measureformer.bounds._parts import NotCovered
from measureformer.bounds._prediction import contrasts
from measureformer.core import Layer, Measure


@saturating
def global_constants(model: Layer) -> Constants:
    """Compose a whole model's constants, on the host. Each is inf if none is known."""
    circuit = Circuit(model)
    if any(reader.masked for reader in circuit.readers):
        return Constants(math.inf, math.inf, math.inf)
    moving, still = Ball.of(math.inf, moves=True), Ball.of(math.inf, moves=False)
    outputs = circuit.run(still, moving), circuit.run(moving, still), circuit.run(moving)
    queries, context, both = (float(exp(round_up(output.log_gain))) for output in outputs)
    return Constants(queries, context, both, float(_size_without_cancelling(circuit, 0.0)))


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
    # In W1 mass may change its position for nothing.
    if _uses_positions(model, mu, queries):
        return xp.asarray(math.inf)
    return _log_constant(model, mu, queries, xp.maximum(radius, reach(mu)), of_lead)


def _uses_positions(model: Layer, mu: Measure, queries: Measure | None) -> bool:
    """Look at what the model computes, since a user's layer may read them. Raise on a misfit."""
    clouds = [cloud for cloud in (mu, queries) if cloud is not None]

    def output(positions: list[Any]) -> Any:
        pairs = zip(clouds, positions, strict=True)
        return model(*(cloud.replace(positions=own) for cloud, own in pairs)).points

    program = jax.make_jaxpr(output)([cloud.positions for cloud in clouds]).jaxpr
    return any(
        given is read for given in program.invars for step in program.eqns for read in step.invars
    )


def log_moving_constant(
    model: Layer, mu: Measure, margin: Array, queries: Measure | None, *, of_lead: bool = False
) -> Array:
    """Likewise for tokens that each move by at most `margin`, and so keep their positions."""
    jax.eval_shape(type(model).__call__, model, mu, queries)  # raises if they do not fit
    return _log_constant(model, mu, queries, reach(mu) + margin, of_lead)


@saturating
def _log_constant(
    model: Layer, mu: Measure, queries: Measure | None, radius: Array, of_lead: bool
) -> Array:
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
    return lead * exp(-log_constant) - slack(lead) * _mean_length(mu)


def _mean_length(mu: Measure) -> Array:
    xp = library_for(mu)
    return xp.exp(xp.asarray(mu.log_weights, float)) @ norm(xp.asarray(mu.points, float))


@saturating
def _least_lead(model: Layer, mu: Measure) -> Array:
    """Return the label's lead over the nearest class, less rounding."""
    found: Array
    if library_for(model, mu) is np:
        with in_float64(), kernels.reference(True):
            found = np.asarray(_normalised_logits(widened(model), mu))
    else:
        found = jnp.where(are_valid(model, mu), _normalised_logits(model, mu), jnp.nan)
    try:
        terms = constant(evaluate(_size_without_cancelling, model, _mean_length(mu)))
    except NotCovered:  # Then there is no constant either.
        terms = math.inf
    terms = library(found).where(terms < math.inf, terms, 0)
    rounding = 2 * slack(found) * largest(abs(found)) + 4 * epsilon(found) * terms
    return -largest(-contrasts(found) @ found) - rounding


def _size_without_cancelling(circuit: Circuit, length: Array) -> Array:
    return circuit.run(Ball.of(circuit.xp.asarray(length), moves=False)).radius


@jax.jit
def _normalised_logits(model: Layer, mu: Measure) -> jax.Array:
    model, mu = jax.tree.map(ambient, (model, mu))
    with jax.default_matmul_precision("highest"):
        return logits(model, mu.replace(log_weights=jax.nn.log_softmax(mu.log_weights)))


def logits(model: Layer, mu: Measure) -> Any:
    """Return row 0 of a classifier's output, without computing the other rows."""
    return model.at(mu, mu.points[:1], None if mu.positions is None else mu.positions[:1])[0]
