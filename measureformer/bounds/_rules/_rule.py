"""What a layer tells the certificates about itself, near given tokens.

Everything is by rows, as in the layers: a move `a` becomes `a @ J`. Moves have the shape
`[n, r, d]`, which is r of them for n tokens. Each rule is proven in docs/proofs.md.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np

from measureformer.bounds._arrays import Array, constant, library, root

CAP = 0.7
"""The r̄ of the quadratic form: no stage's move may exceed it, in that stage's own form."""

Form = dict[tuple[int, int], Array]
"""A quadratic form in the moves of a layer's inputs, which are numbered.

Under (a, b) it holds `[n_a, n_b, d_b, d_a]`, which also stands for its mirror image under (b, a).
If only each token's own block is there, the shape is `[n, d, d]`.
"""


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens at one point of a model. Under a trace they include their padding."""

    points: Array
    terms: Array  # what the points would be if nothing had cancelled; rounding goes by this
    log_weights: Array
    positions: Array | None
    matter: Array  # which of them are read from the output
    rows: np.ndarray  # where each was in the measure as given

    def at(self, points: Array, terms: Array | None) -> "Tokens":
        """Return the same atoms at new points. Padding copies a real one, and so meets no kink."""
        arrays = points, abs(points) if terms is None else terms
        if len(points) == len(self.matter):
            xp, real = library(points), self.matter.argmax()
            arrays = tuple(xp.where(self.matter[:, None], a, a[real][None]) for a in arrays)  # type: ignore[assignment]
        return dataclasses.replace(self, points=arrays[0], terms=constant(arrays[1]))


class Cost(NamedTuple):
    """What a layer costs, in multiplications, where an entrywise step counts as `ENTRYWISE`."""

    width: int  # of its tokens
    push: float  # for one move of all tokens
    curvature: float = 0.0
    ellipsoids: float = 0.0  # for `own_jacobian`, `from_others` and `remainder`
    kept: float = 0.0  # the numbers that the rule holds
    units: int = 0  # hidden ones, for each token


ENTRYWISE = 40


class Rule:
    """One layer at given tokens. Its first input is the queries, and its second the context.

    Attributes:
        output: The output's points.
        terms: Those of the output, if they can be larger than its points.
        condition: By what factor the layer's derivative can magnify a rounding error.
        is_smooth: Whether the layer is differentiable at these tokens, whatever the rounding.
    """

    is_linear: ClassVar[bool] = False  # if so, `curvature` and `remainder` are never called
    output: Array
    terms: Array | None = None
    condition: Array = 1.0
    is_smooth: Array = True

    def __init__(self, layer: Any, *inputs: Tokens) -> None:
        raise NotImplementedError

    @staticmethod
    def cost(layer: Any, n: int) -> Cost:
        """Estimate the work on n tokens."""
        raise NotImplementedError

    def push(self, *moves: Array) -> Array:
        """Apply the Jacobian to moves of the inputs."""
        raise NotImplementedError

    def pull(self, rows: Array) -> tuple[Array, ...]:
        """Apply its transpose to gradients at the output, for each input."""
        raise NotImplementedError

    def curvature(self, costs: Array, *typical: Array) -> Form:
        """Return D, such that |(F'(x + a) - J) b|_O ≤ |a|_D |b|_D whenever |a|_D ≤ `CAP`.

        A layer may count as several stages, each of which has this property. D is then what the
        backward pass through them adds to the form.

        Args:
            costs: Each token's own block of O, `[m, d', d']`.
            typical: Moves of each input, on which the free choices in D are balanced.
        """
        raise NotImplementedError

    def own_jacobian(self) -> Array | None:
        """Return how each output follows its own token of the first input, `[m, d, d']`."""
        raise NotImplementedError

    def from_others(self, context: Array) -> Array | None:
        """Enclose the rest of the linear response to moves within the context's ellipsoids."""
        return None

    def remainder(self, *ellipsoids: Array) -> list[Array]:
        """Return ellipsoids whose sum holds F(x + a) - F(x) - J a, for moves within those given."""
        raise NotImplementedError


def balance(above: Array, below: Array, unit: Array = 1.0) -> Array:
    """Return the λ at which λ · below + above / λ is least, within a million times of `unit`."""
    return library(above).clip(root(above) / root(below), 1e-6 * unit, 1e6 * unit)


def require_dim(tokens: Array, dim: int) -> None:
    """Raise unless the tokens fit a layer."""
    if tokens.shape[1] != dim:
        raise ValueError(
            f"A layer that needs tokens of dimension {dim} got dimension {tokens.shape[1]}. "
            "Check that the measure fits the model."
        )


def affine(layer: Any, points: Array) -> Array:
    """Apply a `Linear` to rows, in the library of its weights."""
    require_dim(points, len(layer.weight))
    image = library(points).tensordot(points, layer.weight, 1)
    return (
        image
        if layer.bias is None
        else image + library(image).broadcast_to(layer.bias, image.shape)
    )


def times(moves: Array, matrix: Array) -> Array:
    """Multiply `[..., d]` by one matrix, as a single product."""
    return (moves.reshape(-1, len(matrix)) @ matrix).reshape(*moves.shape[:-1], -1)
