"""Which models the latent-reasoning study trains at each scale."""

import dataclasses
from dataclasses import replace

from measureformer.studies._latent_reasoning._recipe import MAX_DEPTH, Recipe
from measureformer.tasks import GraphArithmetic

FULL, DISCRETE, CONTINUOUS = "self-correcting", "discrete latent", "continuous latent"
RECURRENT, FEED_FORWARD, NO_WINDOW = "recurrent end to end", "feed-forward", "no window"
CHAIN, NO_FOCUS, NO_PRIORS = "chain of thought", "no window or focus", "no priors"
NO_ZEROS = (0, 0, 1)


@dataclasses.dataclass(frozen=True)
class Panel:
    """Models that are compared on one task. The first is the full model.

    Attributes:
        name: Its key in the results.
        models: Each model's recipe, by name.
        sizes: The nodes of the test graphs.
        graphs: The test graphs of each size.
        seeds: How often the full model is trained. The others are trained once.
        look_inside: The model whose heads and last MLP are studied, if any.
        follow_errors: Whether to follow an injected error through the recurrent models.
    """

    name: str
    models: dict[str, Recipe]
    sizes: tuple[int, ...]
    graphs: int
    seeds: int = 1
    look_inside: str | None = FULL
    follow_errors: bool = True


def plan(*, dim: int | None, layers: int, effort: float) -> dict[str, list[Panel]]:
    """List the panels of each scale. `dim` replaces every model's own width."""

    def recipe(task: GraphArithmetic, nodes: int, updates: int, batch: int, width: int) -> Recipe:
        # One head for each token of the longest equation, and a window back to the slot before it.
        return Recipe(
            task=task,
            nodes=nodes,
            updates=max(1, round(effort * updates)),
            batch=batch,
            dim=dim or width,
            layers=layers,
            heads=2 * task.operands,
            window=2 * task.operands + 3,
        )

    def small(operands: int) -> GraphArithmetic:
        return GraphArithmetic(modulus=7, operands=operands, leaves=3, names=32)

    tiny = recipe(GraphArithmetic(modulus=5, operands=2, leaves=2, names=8), 4, 20, 8, 16)
    seven, easy = recipe(small(3), 8, 4000, 48, 96), recipe(small(2), 8, 3000, 32, 64)
    two = replace(recipe(GraphArithmetic(operands=2), 32, 5000, 12, 128), zeros=(0.7, 0.15, 0.3))
    three = replace(recipe(GraphArithmetic(), 32, 14000, 12, 144), zeros=(0.8, 0.1, 0.5))
    three = replace(three, hidden=4 * three.dim)
    published = replace(_without_priors(three), updates=max(1, round(effort * 20_000)))
    published = replace(published, zeros=(0.8, 0.1, 0.45), warm_up=(0.6, 12, 32), plain_seeds=True)
    paper = replace(recipe(GraphArithmetic(), 32, 156_000, 32, 256), heads=16, reach=64)
    paper = replace(_without_priors(paper), optimizer="adamw", zeros=NO_ZEROS)
    paper_chain = replace(_plain_chain(paper), layers=8, dim=dim or 512, hidden=4 * (dim or 512))

    paper_rungs = _rungs(paper, paper_chain, paper)
    paper_rungs[FULL] = replace(paper_rungs[DISCRETE], corruption=paper.corruption)
    # With no loss on the steps between, a model learns to look names up only at a low rate.
    slow = replace(easy, rate=0.005, batch=16, zeros=(0.5, 0.4, 0.7))
    slow = replace(slow, updates=max(1, round(effort * 4000)))
    # Help for so small a decoder: values straight after their names, and a mild focus.
    easy_chain = replace(_plain_chain(slow), chain="annotated", rotary=False, focus=3.0)
    easy_chain = replace(easy_chain, batch=8, zeros=slow.zeros, updates=easy.updates)

    few, many = (8, 12, 16, 24, 32), (8, 32, 64, 96, 128)
    default = Panel("mod 7", {FULL: seven, FEED_FORWARD: _feed_forward(seven)}, few, 512)
    priors = {
        FULL: easy,
        NO_WINDOW: replace(easy, window=None),
        NO_FOCUS: _unfocused(easy),
        NO_PRIORS: _without_priors(easy),
    }
    return {
        "smoke": [Panel("smoke", {FULL: tiny}, (4, 8), 16)],
        "default": [default],
        "full": [
            replace(default, follow_errors=False),
            Panel(
                "no priors, mod 23",
                {FULL: published},
                (32, 64, 128),
                100,
                seeds=3,
                follow_errors=False,
            ),
            Panel(
                "mod 23",
                {FULL: two, NO_FOCUS: _unfocused(two)},
                many,
                200,
                seeds=3,
                follow_errors=False,
            ),
            Panel("mod 23, three operands", {FULL: three}, many, 200, follow_errors=False),
            Panel("rungs", _rungs(easy, easy_chain, slow), few, 512, look_inside=None),
            Panel("priors", priors, few, 512, look_inside=NO_PRIORS, follow_errors=False),
        ],
        "paper": [Panel("paper", paper_rungs, tuple(range(8, 129, 8)), 1024)],
    }


def _rungs(full: Recipe, chain: Recipe, end_to_end: Recipe) -> dict[str, Recipe]:
    """The paper's six rungs, from the top. The last two are trained as `end_to_end` says."""
    return {
        FULL: full,
        # It learns from one step of each graph, where an unrolled model learns from all of them.
        DISCRETE: replace(full, corruption=0.0, batch=full.batch * _levels(full)),
        CONTINUOUS: replace(full, corruption=0.0, anchored=False),
        CHAIN: chain,
        RECURRENT: replace(_end_to_end(end_to_end), steps=_levels(full)),
        FEED_FORWARD: _feed_forward(end_to_end),
    }


def _levels(recipe: Recipe) -> int:
    """The most steps that a training graph can need."""
    return 1 + min(MAX_DEPTH, recipe.nodes - recipe.task.leaves)


def _end_to_end(full: Recipe) -> Recipe:
    return replace(full, supervised=False, anchored=False, corruption=0.0)


def _feed_forward(full: Recipe) -> Recipe:
    """One pass, with a block for each level of the deepest training graph."""
    return replace(_end_to_end(full), layers=_levels(full), steps=1)


def _plain_chain(full: Recipe) -> Recipe:
    """An ordinary decoder with rotary positions, as in the paper."""
    chain = replace(_without_priors(full), chain="plain", rotary=True, steps=1, corruption=0.0)
    return replace(chain, anchored=False, layers=full.layers + 1, zeros=NO_ZEROS)


def _unfocused(recipe: Recipe) -> Recipe:
    return replace(recipe, window=None, focus=0.0)


def _without_priors(recipe: Recipe) -> Recipe:
    return replace(_unfocused(recipe), slots_only=False)
