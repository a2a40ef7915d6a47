"""The claims of the latent-reasoning study."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from measureformer.results import Claim
from measureformer.studies._latent_reasoning._inside import ROLE
from measureformer.studies._latent_reasoning._plan import (
    CHAIN,
    CONTINUOUS,
    DISCRETE,
    FEED_FORWARD,
    FULL,
    NO_FOCUS,
    NO_PRIORS,
    NO_WINDOW,
    RECURRENT,
)
from measureformer.studies._latent_reasoning._recipe import Recipe
from measureformer.tasks import GraphArithmetic

Found = dict[str, Any]
Check = tuple[str, str, Any, dict[str, Any]]  # the arguments of `Claim.check`
_PAPER = "Altabaa et al., arXiv:2510.14095"
_FITTED = 0.9  # the share of its own training law that a rival must solve, for a lead to count


def claims(panels: dict[str, Found]) -> list[Claim]:
    """Check every panel. Those after the first put their name before their claims' names."""
    found = []
    for index, (title, panel) in enumerate(panels.items()):
        prefix = re.sub(r"\W+", "-", f"{title} ") if index else ""
        for name, statement, measured, options in (*_scores(panel), *_inside(panel), *_w1(panel)):
            found.append(Claim.check(prefix + name, statement, measured, **options))
    return found


def _source(recipe: Recipe) -> str:
    """Cite the paper only for its own task and architecture."""
    has_priors = recipe.window is not None or recipe.focus > 0 or recipe.slots_only
    if has_priors or recipe.task != GraphArithmetic():
        return f"ours, {'with our priors' if has_priors else 'on a smaller task'}, after {_PAPER}"
    return _PAPER


def _scores(panel: Found) -> Iterator[Check]:
    models, largest = panel["models"], panel["sizes"][-1]
    full = models[FULL]
    nodes, best, source = full["recipe"].nodes, full["solved"][-1], _source(full["recipe"])
    yield (
        f"solved-{nodes}",
        f"The full model fits: the share of {nodes}-node graphs solved.",
        full["fit"],
        {"source": source, "low": 0.99},
    )
    yield (
        f"solved-{largest}",
        f"It solves graphs of {largest} nodes, {largest / nodes:g} times its training size.",
        best,
        {"source": source, "low": 0.9},
    )
    yield (
        "repair",
        f"The share of wrong values in {largest}-node graphs that are right one step later.",
        full["mended"],
        {"source": source, "low": 0.95},
    )
    for rung in (FEED_FORWARD, RECURRENT, CHAIN):
        if rung in models:
            fit = models[rung]["fit"]
            yield (
                f"lead-over-{rung.replace(' ', '-')}",
                f"Its lead over the {rung} rung, in share solved at {largest} nodes."
                + f" That rung fits only {fit:.0%}, so there is no verdict." * (fit < _FITTED),
                best - models[rung]["solved"][-1],
                {"source": source, "low": 0.5} if fit >= _FITTED else {},
            )
    for variant in (NO_WINDOW, NO_FOCUS, NO_PRIORS):
        if variant in models:
            statement = f"The share solved at {largest} nodes with {variant}."
            yield variant.replace(" ", "-"), statement, models[variant]["solved"][-1], {}


def _inside(panel: Found) -> Iterator[Check]:
    if "heads" not in panel:
        return
    recipe = panel["models"][panel["inside"]]["recipe"]
    source = _source(recipe)
    roles = ("heads-copy-names", "first", "name"), ("heads-fetch-values", "second", "value")
    for (name, block, label), found in zip(roles, panel["heads"], strict=True):
        given = label == "name" and recipe.focus > 0
        yield (
            name,
            f"A {block}-block head carries each operand's {label}: the share of its variance "
            "explained, for the worst operand." + " The focus prior starts it so." * given,
            np.max(found["explained"], axis=1).min(),
            {} if given else {"source": source, "low": ROLE},
        )
        yield (
            f"{name}-ablated",
            "Without those heads, nodes that have the operand fail: the least drop in accuracy.",
            np.min(np.subtract(found["intact"], found["ablated"])),
            {"source": source, "low": 0.5},
        )
    if found := panel.get("at_operands"):
        yield (
            "operands-fetch-values",
            "A first-block head fetches each operand's value to the operand's own token: the share "
            "of its variance explained, for the worst operand.",
            np.max(found["explained"], axis=1).min(),
            {},
        )
        yield (
            "operands-fetch-values-ablated",
            "Without those heads, nodes that have the operand fail: the least drop in accuracy.",
            np.min(np.subtract(found["intact"], found["ablated"])),
            {},
        )
    share, control = panel["fourier"]["share"], panel["fourier"]["control"]
    yield (
        "fourier-basis",
        "The last MLP's neurons each keep to one frequency: their share of power there, as a "
        "multiple of that of random tables of the sum.",
        share / control,
        # A small modulus has too few frequencies to tell waves from tables.
        {"source": source, "low": 1.25} if recipe.task.modulus > 10 else {},
    )


def _w1(panel: Found) -> Iterator[Check]:
    errors = {name: row["errors"] for name, row in panel["models"].items() if "errors" in row}
    for rung in (FULL, DISCRETE, CONTINUOUS):
        if rung in errors:
            noise, wrong = errors[rung]["noise"], errors[rung]["wrong value"]
            yield (
                f"noise-{rung.split()[0]}",
                f"W1 one step after noise in the {rung} model's state, over its first value.",
                noise[1] / noise[0],
                {},
            )
            yield (
                f"wrong-value-{rung.split()[0]}",
                f"W1 {len(wrong) - 1} steps after one wrong value, over its first value.",
                wrong[-1] / wrong[0] if wrong[0] else None,
                {},
            )
