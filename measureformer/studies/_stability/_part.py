"""What each experiment of the stability study returns."""

from typing import Any, NamedTuple

from measureformer.results import Claim, Section

PAPER = "Cole, Nelsen and Furuya"


class Part(NamedTuple):
    """One experiment's share of the report."""

    results: Any
    claims: list[Claim]
    section: Section
