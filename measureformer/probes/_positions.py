"""How a token model's predictions change when every position moves by the same amount."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer._base import WITNESSED, Result, axes, track
from measureformer.core import Embedding, TokenModel
from measureformer.probes._checks import require_host
from measureformer.probes._maps import precise, with_dtype

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PositionSensitivity(Result):
    """What each of k shifts did to a model's outputs. All figures are witnessed on the given ids.

    Attributes:
        shifts: `[k]`, the amounts added to the positions.
        flips: `[k]`, the share of predictions whose argmax changed.
        total_variation: `[k]`, the mean total variation between the softmaxes before and after.
        largest_change: `[k]`, the largest change in any logit.
        predictions: The number of predictions compared under each shift.
    """

    shifts: np.ndarray
    flips: np.ndarray
    total_variation: np.ndarray
    largest_change: np.ndarray
    predictions: int

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the share of flipped predictions for each shift."""
        ax = axes(ax)
        bars = ax.bar([str(shift) for shift in self.shifts], 100 * self.flips, color=WITNESSED)
        ax.bar_label(bars, fmt="%.3g")
        ax.set(xlabel="shift in positions", ylabel="% of predictions changed", ylim=(0, None))
        return ax


def position_sensitivity(
    model: Callable[..., Any],
    ids: Any,
    *,
    shifts: Sequence[int] = (1, 16),
    positions: Any = None,
    mask: Any = None,
) -> PositionSensitivity:
    """Compare `model(ids, positions=p)` with `model(ids, positions=p + shift)`.

    A model that reads only differences of positions, as with `Rotary`, cannot change. One with an
    absolute encoding can, which Zhang et al. (arXiv:2605.19944) link to a Lipschitz constant of
    order 1. A `TokenModel` runs in float64, so that rounding does not flip near ties.

    Args:
        model: A `TokenModel`, or any callable `model(ids, positions=...)` from one sequence to
            `[n, classes]` logits. The latter is called as it is, so it need not use JAX.
        ids: One sequence of token ids, or several, which may differ in length.
        shifts: The amounts to add. With an absolute encoding, shifted positions must stay inside
            its table, and should be ones it was trained on.
        positions: `[n]` or `[n, k]` labels for every sequence; 0, ..., n - 1 by default. Only the
            first column moves.
        mask: Booleans shaped as `ids`: which tokens' predictions to compare. All, by default.

    Examples:
        >>> import numpy as np
        >>> from measureformer import probes
        >>> def parity(ids, positions):
        ...     return np.eye(2)[positions % 2]
        >>> print(probes.position_sensitivity(parity, [5, 5, 5], shifts=[1, 2]).flips)
        [1. 0.]
    """
    require_host("position_sensitivity", model, ids, shifts, positions, mask)
    sequences = _sequences(ids, "ids", "iu")
    masks = _masks(mask, sequences)
    amounts = np.atleast_1d(shifts)
    if amounts.ndim != 1 or amounts.size == 0 or amounts.dtype.kind not in "iu":
        raise ValueError(f"shifts must be one or more integers, but got {shifts!r}.")
    labels = [_labels(positions, len(sequence)) for sequence in sequences]

    compared = []
    if isinstance(model, TokenModel):
        _check_ranges(model, sequences, labels, amounts)
        with precise():
            model = functools.partial(_precisely, with_dtype(model, np.float64))
    rows = list(zip(sequences, labels, masks, strict=True))
    for sequence, start, chosen in track(rows, "shifting positions"):
        before = _logits(model, sequence, start, 0)[chosen]
        shifted = (_logits(model, sequence, start, amount)[chosen] for amount in amounts)
        compared.append(np.stack([_compare(before, after) for after in shifted], axis=1))
    flipped, variation, change = np.concatenate(compared, axis=-1)
    return PositionSensitivity(
        shifts=amounts,
        flips=flipped.mean(axis=1),
        total_variation=variation.mean(axis=1),
        largest_change=change.max(axis=1),
        predictions=flipped.shape[1],
    )


@jax.jit
def _forward(model: TokenModel, ids: jax.Array, positions: jax.Array) -> jax.Array:
    return model(ids, positions=positions)


def _precisely(model: TokenModel, ids: np.ndarray, *, positions: np.ndarray) -> jax.Array:
    with precise():
        return _forward(model, ids, positions)


def _logits(
    model: Callable[..., Any], ids: np.ndarray, start: np.ndarray, shift: int
) -> np.ndarray:
    positions = start.astype(np.int64)
    positions.reshape(len(ids), -1)[:, 0] += int(shift)
    logits = np.asarray(model(ids, positions=positions), dtype=float)
    if logits.ndim != 2 or len(logits) != len(ids):
        raise ValueError(f"The model must return [{len(ids)}, classes] logits, not {logits.shape}.")
    if not np.isfinite(logits.max(axis=1)).all():
        raise ValueError(
            f"The model's logits are NaN or infinite under a shift of {shift}. If it has a table "
            "of positions, use fewer tokens or a smaller shift."
        )
    return logits


def _compare(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return `[3, n]`: whether each prediction flipped, its total variation and largest change."""
    from scipy.special import softmax

    variation = np.abs(softmax(before, axis=1) - softmax(after, axis=1)).sum(axis=1) / 2
    # A class that is masked with -inf both times has not changed.
    change = np.subtract(after, before, out=np.zeros_like(after), where=after != before)
    return np.stack([before.argmax(1) != after.argmax(1), variation, np.abs(change).max(axis=1)])


def _sequences(values: Any, name: str, kinds: str) -> list[np.ndarray]:
    several = np.iterable(values) and np.ndim(next(iter(values), 0)) > 0
    rows = [np.asarray(row) for row in (values if several else [values])]
    for row in rows:
        if row.ndim != 1 or row.size == 0 or row.dtype.kind not in kinds:
            wanted = "booleans" if kinds == "b" else "integers"
            raise ValueError(
                f"{name} must be non-empty sequences of {wanted}, "
                f"but one is {row.dtype}{list(row.shape)}."
            )
    return rows


def _masks(mask: Any, sequences: list[np.ndarray]) -> list[np.ndarray]:
    if mask is None:
        return [np.ones(len(sequence), bool) for sequence in sequences]
    masks = _sequences(mask, "mask", "b")
    if list(map(len, masks)) != list(map(len, sequences)) or not any(row.any() for row in masks):
        raise ValueError("mask must have the shape of ids, and select at least one token.")
    return masks


def _labels(positions: Any, length: int) -> np.ndarray:
    labels = np.arange(length) if positions is None else np.ascontiguousarray(positions)
    if labels.ndim > 2 or len(labels) != length or labels.dtype.kind not in "iu":
        raise ValueError(
            f"positions must be integers of shape [{length}] or [{length}, k], but got "
            f"{labels.dtype}{list(labels.shape)}."
        )
    return labels


def _check_ranges(
    model: TokenModel, sequences: list[np.ndarray], labels: list[np.ndarray], shifts: np.ndarray
) -> None:
    """Name what is out of range, where the compiled model would only return NaN."""
    if not isinstance(model.embed, Embedding):
        return
    ids, vocabulary = np.concatenate(sequences), len(model.embed.tokens)
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(
            f"The model's token ids run from 0 to {vocabulary - 1}, but these run from "
            f"{ids.min()} to {ids.max()}; use the model's own tokenizer."
        )
    first = np.concatenate([label.reshape(len(label), -1)[:, 0] for label in labels])
    low, high = int(first.min()) + min(0, shifts.min()), int(first.max()) + max(0, shifts.max())
    if model.embed.absolute is not None and (low < 0 or high >= len(model.embed.absolute)):
        raise ValueError(
            f"The shifts need positions {low} to {high}, but the model has 0 to "
            f"{len(model.embed.absolute) - 1}; use fewer tokens or a smaller shift."
        )
