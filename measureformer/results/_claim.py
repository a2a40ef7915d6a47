"""A statement, and whether one run bore it out."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from measureformer._base import Result, plain


@dataclasses.dataclass(frozen=True)
class Claim(Result):
    """A statement beside the number that tests it.

    Attributes:
        name: A short, stable identifier.
        statement: What is claimed, in words.
        source: Who claims it: a paper, or "ours".
        expected: `{"min": ..., "max": ...}` with either or both ends, or None for a finding.
        measured: What this run gave.
        holds: Whether `measured` is in that range; None for a finding, or if seeds disagree.
    """

    name: str
    statement: str
    source: str
    expected: dict[str, float] | None
    measured: Any
    holds: bool | None
    _is_proven: bool = dataclasses.field(default=False, compare=False)
    _is_self_check: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def check(
        cls,
        name: str,
        statement: str,
        measured: Any,
        *,
        source: str = "ours",
        low: float | None = None,
        high: float | None = None,
    ) -> "Claim":
        """Compare `measured` with [`low`, `high`]. With neither end, record a finding.

        Examples:
            >>> Claim.check("slope", "The error falls like N^(-1/2).", -0.48, high=-0.4).holds
            True
        """
        measured = plain(measured)
        if low is None and high is None:
            return cls(name, statement, source, None, measured, None)
        number = float("nan" if measured is None else measured)
        holds = (low is None or number >= low) and (high is None or number <= high)
        expected = {end: value for end, value in (("min", low), ("max", high)) if value is not None}
        return cls(name, statement, source, plain(expected), measured, bool(holds))


def guarantee(name: str, statement: str, share: float, *, source: str = "ours") -> Claim:
    """Claim that a witness, given as a share of its proven bound, does not exceed it."""
    claim = Claim.check(name, statement, share, source=source, high=1)
    return dataclasses.replace(claim, _is_proven=True)


def self_check(claim: Claim) -> Claim:
    """Mark a claim as a check of our own arithmetic, which a page shows only if it fails."""
    return dataclasses.replace(claim, _is_self_check=True)


def alarm(claims: Sequence[Claim]) -> str:
    """Return what a reader must see first if a guarantee failed, and otherwise ""."""
    broken = [claim.name for claim in claims if claim._is_proven and not claim.holds]
    if not broken:
        return ""
    return (
        f"A witness exceeds its proven bound ({', '.join(broken)}). One of the two is wrong, so "
        "trust neither. This is a fault in measureformer: please report it, with the input."
    )
