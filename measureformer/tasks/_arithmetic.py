"""Sums and products, plain or modular, and what theory predicts of a model trained on them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from measureformer._base import Result
from measureformer.tasks._random import Key, check_whole, generator

_ENCODINGS = ("absolute", "relative", "rotary")


@dataclasses.dataclass(frozen=True)
class Generalization(Result):
    """A prediction of where a model that has fitted n-digit problems stays right.

    Attributes:
        downward: Whether it solves shorter problems.
        upward: Whether it solves longer problems.
        reason: Why, for `upward`, in a sentence.
    """

    downward: bool
    upward: bool
    reason: str


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The task `a + b` or `a × b`, in the format of Xu et al. (arXiv:2407.17963).

    Operands are padded with zeros to `width` digits, most significant first. The answer is padded
    too, and reversed: with width 3, 95 + 17 is `095+017=2110`. So every problem has the same
    number of tokens, and a longer one has non-zero digits in columns that used to be zero.
    Numbers that could overflow 64 bits are held as Python integers, so any width is exact.

    Attributes:
        operation: `"sum"` or `"product"`.
        width: The digits to which operands are padded.
        base: The base of the digits.
        modulus: If given, the answer is reduced modulo this number.

    Examples:
        >>> from measureformer import tasks
        >>> task = tasks.Arithmetic("sum", width=3)
        >>> task.tokens([[95, 17]]).tolist()
        [[0, 9, 5, 10, 0, 1, 7, 11, 2, 1, 1, 0]]
        >>> task.truncated([[395, 117]], digits=2).tolist()
        [112]
    """

    operation: Literal["sum", "product"]
    _: dataclasses.KW_ONLY
    width: int
    base: int = 10
    modulus: int | None = None

    def __post_init__(self) -> None:
        if self.operation not in ("sum", "product"):
            raise ValueError(f'operation must be "sum" or "product"; got {self.operation!r}.')
        for name, least in (("width", 1), ("base", 2), ("modulus", 2)):
            value = getattr(self, name)
            if value is not None or name != "modulus":
                check_whole(name, value, least)
                # A NumPy integer would overflow silently in base**width.
                object.__setattr__(self, name, int(value))

    @property
    def vocabulary(self) -> int:
        """The number of token ids: the digits, then the operator, then `=`."""
        return self.base + 2

    @property
    def answer_length(self) -> int:
        """The number of answer digits, which end every row of `tokens`."""
        if self.modulus is None:
            return self.width + 1 if self.operation == "sum" else 2 * self.width
        length = 1
        while self.base**length < self.modulus:
            length += 1
        return length

    def sample(self, key: Key, count: int, *, digits: int, both: bool = False) -> np.ndarray:
        """Draw `[count, 2]` operands.

        Args:
            key: A JAX key, a seed or a NumPy generator.
            count: The number of problems.
            digits: One operand, chosen by a coin, has exactly this many digits, and the other has
                at most as many: the paper's set D_n. Zero counts as a one-digit number.
            both: Give both operands exactly that many digits: the paper's set D_abn.
        """
        check_whole("count", count, 0)
        self._check_digits(digits)
        rng = generator(key)
        columns = rng.integers(self.base, size=(count, 2, digits))
        if digits > 1:
            full = both | (rng.integers(2, size=(count, 1)) == np.arange(2))
            leading = rng.integers(1, self.base, size=(count, 2))
            columns[..., -1] = np.where(full, leading, columns[..., -1])
        return columns.astype(self._dtype) @ self._powers(digits)

    def answer(self, operands: ArrayLike) -> np.ndarray:
        """Return the exact answers, `[count, 2] -> [count]`."""
        a, b = self._operands(operands).T
        result = a + b if self.operation == "sum" else a * b
        return result if self.modulus is None else result % self.modulus

    def truncated(self, operands: ArrayLike, *, digits: int) -> np.ndarray:
        """Return f(a mod baseⁿ, b mod baseⁿ), which absolute positions learn from n digits."""
        self._check_digits(digits)
        return self.answer(self._operands(operands) % self.base ** int(digits))

    def tokens(self, operands: ArrayLike, answers: ArrayLike | None = None) -> np.ndarray:
        """Write problems as `[count, 2 width + 2 + answer_length]` token ids.

        Args:
            operands: `[count, 2]` integers below `base**width`.
            answers: `[count]` numbers to write after `=`, in place of the true answers.
        """
        operands = self._operands(operands)
        if answers is None:
            answers = self.answer(operands)
        answers = self._integers("answers", answers, self.answer_length)
        if answers.shape != operands.shape[:1]:
            raise ValueError(f"Expected {len(operands)} answers, but got shape {answers.shape}.")
        a, b = (self._digits(column, self.width)[:, ::-1] for column in operands.T)
        operator = np.full((len(operands), 1), self.base)
        parts = [a, operator, b, operator + 1, self._digits(answers, self.answer_length)]
        return np.concatenate(parts, axis=1).astype(np.int32)

    def positions(self) -> np.ndarray:
        """Return `[tokens, 3]` position labels: index, segment and digit significance.

        The segments are 0 and 1 for the operands, 2 for `=` and the answer, and 3 for the
        operator. Units have significance 0 and both signs have -1, so the token that predicts an
        answer digit always stands one column below it.
        """
        falling = list(range(self.width - 1, -1, -1))
        significance = [*falling, -1, *falling, *range(-1, self.answer_length)]
        segment = [0] * self.width + [3] + [1] * self.width + [2] * (1 + self.answer_length)
        return np.stack([np.arange(len(segment)), segment, significance], axis=1).astype(np.int32)

    def predicted_accuracy(self, *, digits: int) -> float:
        """Return the accuracy on long inputs of the function truncated to `digits` digits.

        Without a modulus it is 0. For sums modulo p it is 1/q, with q = p / gcd(p, baseⁿ). For
        products that is multiplied by Σ φ(d)/d² over the divisors d of q, because low digits that
        share a factor with q hide part of the error. Both formulas are derived here, for operands
        whose parts are uniform modulo q. One digit past n the high part is far from uniform, and
        `truncated` on the same sample is the better guide.

        Examples:
            >>> from measureformer import tasks
            >>> round(tasks.Arithmetic("sum", width=6, modulus=150).predicted_accuracy(digits=4), 3)
            0.333
        """
        self._check_digits(digits)
        if self.modulus is None:
            return 0.0
        period = self.modulus // math.gcd(self.modulus, self.base ** int(digits))
        return 1 / period * (1 if self.operation == "sum" else _mean_common_factor(period))

    def generalization(self, encoding: str, *, digits: int) -> Generalization:
        """Predict, by the rules of Xu et al., how a model fitted on `digits` digits generalizes.

        Every model generalizes downward. It generalizes upward if the modulus divides baseⁿ, or
        if both the task and the encoding are invariant under a translation of the columns. This
        is a prediction, not a bound.

        Args:
            encoding: `"absolute"`; `"relative"`, which compares digit significances; or
                `"rotary"`, which compares token indices. The rule for the last is ours.
            digits: The training length n.
        """
        if encoding not in _ENCODINGS:
            raise ValueError(f"encoding must be one of {_ENCODINGS}; got {encoding!r}.")
        self._check_digits(digits)
        if self.modulus is not None:
            upward = self.base ** int(digits) % self.modulus == 0
            verb, effect = ("divides", "do not") if upward else ("does not divide", "still")
            reason = f"{self.modulus} {verb} {self.base}^{digits}, so higher digits {effect} count."
        elif self.operation == "product":
            upward, reason = False, "A product mixes all columns: it is not translation invariant."
        else:
            upward = encoding == "relative"
            reason = {
                "absolute": "Absolute positions tie the rule to the columns seen in training.",
                "relative": "The sum and the encoding are both translation invariant.",
                "rotary": "An answer digit's distance from its operands differs in every column.",
            }[encoding]
        return Generalization(downward=True, upward=upward, reason=reason)

    @property
    def _dtype(self) -> type:
        largest = self.base ** max(2 * self.width, self.answer_length)
        return np.int64 if largest < 2**63 else object

    def _powers(self, length: int) -> np.ndarray:
        return np.array([self.base**column for column in range(length)], self._dtype)

    def _digits(self, values: np.ndarray, length: int) -> np.ndarray:
        return values[:, None] // self._powers(length) % self.base

    def _check_digits(self, digits: int) -> None:
        check_whole("digits", digits, 1)
        if digits > self.width:
            raise ValueError(f"{digits} digits do not fit width {self.width}: use a larger width.")

    def _operands(self, operands: ArrayLike) -> np.ndarray:
        array = self._integers("operands", operands, self.width)
        if array.ndim != 2 or array.shape[1] != 2:
            raise ValueError(f"operands must have shape [count, 2]; got {array.shape}.")
        return array

    def _integers(self, name: str, values: Any, length: int) -> np.ndarray:
        # NumPy would read a list with an entry past 2⁶³ as floats.
        array = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
        if array.dtype.kind not in "iu":
            if not all(isinstance(value, numbers.Integral) for value in array.flat):
                raise TypeError(f"{name} must be integers, since floats lose digits.")
            array = np.array([int(value) for value in array.flat], object).reshape(array.shape)
        if array.size and not 0 <= int(array.min()) <= int(array.max()) < self.base**length:
            raise ValueError(
                f"{name} must lie from 0 to {self.base}^{length} - 1, but range from "
                f"{array.min()} to {array.max()}. Larger numbers need a larger width."
            )
        return array.astype(self._dtype)


def _mean_common_factor(period: int) -> float:
    """Return E gcd(x, y, period) for uniform x and y: Σ φ(d)/d², a product over prime factors."""
    mean, prime = 1.0, 2
    # A prime factor past 10⁶ changes the product by less than one part in 10⁶.
    while period > 1 and prime < 10**6:
        if prime * prime > period:
            prime = period
        factor, power = 1.0, 1
        while period % prime == 0:
            period //= prime
            power *= prime
            factor += (prime - 1) / (prime * power)
        mean *= factor
        prime += 1
    return mean
