"""A data set as a law on pairs of measures, which is the state of the control problem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig as wl

from measureformer._base import Frozen, as_shapes, is_concrete, require_sizes
from measureformer.control._grid import require_in_box, snap
from measureformer.core import Layer, Measure, Transformer, as_floats, as_log_weights, walk

Model = Callable[[Measure], Measure]


class Ensemble(Frozen, tag="ensemble"):
    """The law P = Σ wₖ δ(μₖ, νₖ) on pairs of an input measure and its target.

    The model is lifted twice: a sequence is a measure on labelled tokens, and a data set is a law
    on such measures. The cost of a pair is the position-wise error Σᵢ mᵢ |xᵢ - yᵢ|², for token
    masses mᵢ. With equal masses that is the squared W2 distance for the ground cost
    |x - y|² + λ|p - q|², at labels p = i/N, once λ ≥ N² diam².

    Args:
        inputs: `[n, N, d]`, for n sequences of N tokens, or n measures joined by `mf.stack`.
        targets: `[n, N, d']` or a stack, matched row by row. Its atoms carry the inputs' masses.
        weights: The mass of each pair, `[n]`; uniform by default.

    Examples:
        >>> data = Ensemble([[[0.0], [1.0]]], [[[1.0], [1.0]]])
        >>> print(data.risk())
        0.5
    """

    inputs: Measure
    targets: Measure
    weights: jax.Array

    def __init__(self, inputs: Any, targets: Any, weights: Any = None) -> None:
        sources, goals = _as_stack(inputs, "inputs"), _as_stack(targets, "targets")
        if sources.points.shape[:2] != goals.points.shape[:2]:
            raise ValueError(
                f"Each input token needs one target, but the inputs have shape "
                f"{sources.points.shape} and the targets {goals.points.shape}."
            )
        if isinstance(targets, Measure) and is_concrete(sources, goals):
            _require_matching_atoms(sources, goals)
        count, dtype = len(sources.points), sources.log_weights.dtype
        logs = as_log_weights(weights, None, count, dtype, item="pair")
        self._assign(
            inputs=sources,
            targets=sources.replace(points=goals.points),
            weights=jnp.asarray(logs.__array_namespace__().exp(logs)),
        )

    def __len__(self) -> int:
        return len(self.weights)

    def _arguments(self) -> list[wl.AbstractDoc]:
        inputs, targets = self.inputs.points, self.targets.points
        arrays = {"inputs": inputs, "targets": targets, "weights": self.weights}
        return wl.named_objs(arrays.items(), custom=as_shapes)

    def push(self, model: Model, *, cells: int | None = None) -> "Ensemble":
        """Return Φ(P, model): every input goes through the model, and the targets stay.

        Args:
            model: Any map from a Measure to a Measure.
            cells: Use the quantized dynamics, which round the inputs, the targets and the output
                of each `model[i]` to this many cell centres per axis of [-1, 1]ᵈ.
        """
        if not callable(model):
            raise TypeError(
                f"model must map a Measure to a Measure, but got {type(model).__name__}. "
                "Pass a layer, such as plan.model or actions.model()."
            )
        if cells is not None:
            require_sizes(cells=cells)
            require_in_box(inputs=self.inputs.points, targets=self.targets.points)
        if isinstance(model, Layer):
            return _compiled_push(self, model, cells)
        return _push(self, model, cells)

    def losses(self) -> jax.Array:
        """Return the cost of each pair as it stands, `[n]`."""
        if self.inputs.points.shape != self.targets.points.shape:
            raise ValueError(
                f"Cannot compare tokens {self.inputs.points.shape} with targets "
                f"{self.targets.points.shape}; the model must end in the targets' dimension."
            )
        return _losses(self)

    def risk(self, model: Model | None = None, *, cells: int | None = None) -> jax.Array:
        """Return the mean cost after `push(model, cells=cells)`. No model moves nothing."""
        state = self.push(Transformer() if model is None else model, cells=cells)
        return jnp.vdot(state.weights, state.losses(), precision="highest")


def require_ensemble(data: Any) -> None:
    """Raise unless `data` is an ensemble whose inputs and targets lie in one box."""
    if not isinstance(data, Ensemble):
        raise TypeError(
            f"Expected an Ensemble, but got {type(data).__name__}. "
            "Wrap the arrays: control.Ensemble(inputs, targets)."
        )
    inputs, targets = data.inputs.points, data.targets.points
    if inputs.shape != targets.shape:
        raise ValueError(
            f"The inputs {inputs.shape} and the targets {targets.shape} must have one dimension; "
            "pad the narrower with zeros."
        )
    require_in_box(inputs=inputs, targets=targets)


def _push(data: Ensemble, model: Model, cells: int | None) -> Ensemble:
    def rounded(mu: Any) -> Measure:
        if not isinstance(mu, Measure):
            raise TypeError(
                f"model must return a Measure, but gave {type(mu).__name__}. "
                "To move each token by f, return mu.map(f)."
            )
        return mu.replace(points=snap(mu.points, cells))

    inputs = rounded(data.inputs)
    for layer in walk.blocks(model):
        inputs = rounded(jax.vmap(layer)(inputs))
    return data.replace(inputs=inputs, targets=rounded(data.targets))


_compiled_push = functools.partial(jax.jit, static_argnums=2)(_push)


@jax.jit
def _losses(data: Ensemble) -> jax.Array:
    errors = jnp.sum((data.inputs.points - data.targets.points) ** 2, axis=2)
    return jnp.sum(data.inputs.weights * errors, axis=1)


def _as_stack(values: Any, name: str) -> Measure:
    points = values.points if isinstance(values, Measure) else as_floats(values, name)
    if points.ndim != 3 or points.size == 0:
        raise ValueError(
            f"{name} must be a non-empty array [n, N, d] of n sequences of N tokens, or a stack "
            f"of measures from mf.stack, but got points of shape {points.shape}."
        )
    if isinstance(values, Measure):
        return values
    if is_concrete(points) and not np.isfinite(points).all():
        raise ValueError(f"{name} has a NaN or infinite coordinate; remove that sequence.")
    count, tokens, _ = points.shape
    dtype = jnp.promote_types(points.dtype, jnp.float32)
    return Measure([0.0]).replace(
        points=jnp.asarray(points),
        log_weights=jnp.asarray(np.full((count, tokens), -np.log(tokens), dtype)),
        positions=jnp.asarray(np.tile(np.arange(tokens, dtype=np.int32), (count, 1))),
    )


def _require_matching_atoms(inputs: Measure, targets: Measure) -> None:
    masses = np.allclose(inputs.log_weights, targets.log_weights, atol=1e-5)
    ours, theirs = inputs.positions, targets.positions
    if not (masses and (ours is None or theirs is None or np.array_equal(ours, theirs))):
        raise ValueError(
            "Targets are compared row by row, so they need the inputs' weights and positions. "
            "Pass targets.points to use those of the inputs."
        )
