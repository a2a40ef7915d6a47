"""Which inputs, moves and parts of a model each Lipschitz bound holds for."""

import dataclasses

import numpy as np

from measureformer.bounds._parts import NotCovered
from measureformer.core import Layer, Measure, Pool, walk


def require_ball_covers(model: Layer, mu: Measure) -> None:
    """Raise unless `log_lipschitz`, given the length of `mu`, holds for `mu` as the context."""
    in_a_row = mu.positions is not None and np.array_equal(mu.positions, np.arange(len(mu.points)))
    masked = any(part.causal or part.window for part in walk.attentions(model))
    pools = [part for part in walk.leaves(model) if isinstance(part, Pool) and part.kind != "mean"]
    if (masked or pools) and not (in_a_row and np.ptp(np.asarray(mu.log_weights)) == 0):
        cause = "Under a mask" if masked else f'With Pool("{pools[0].kind}")'
        raise NotCovered(
            f"{cause}, the bound on a ball covers only tokens of equal weight at the "
            "positions 0, 1, 2 and so on."
        )


def ball_covers_ghosts(mu: Measure) -> bool:
    """Whether mass may be added anywhere. That would break the equal masses that a mask needs."""
    return mu.positions is None


def hull_part(model: Layer) -> Layer:
    """Return a chain as far as its second attention, since a hull certificate covers one."""
    links = walk.links(model)
    for index in walk.reading_links(model)[1:]:
        if not all(map(_is_mean, walk.readers(links[index]))):
            return walk.prefix(model, index)
    return model


def hull_covers_merging(model: Layer) -> bool:
    """Whether attention reads the tokens as given. After a norm, merged ones may leave a hull."""
    contexts = []

    def step(layer: Layer, context: _Tokens, queries: _Tokens) -> _Tokens:
        if layer._reads_context and not _is_mean(layer):
            contexts.append(context)
        return _Tokens(as_given=False)

    given = _Tokens(as_given=True)
    walk.fold(model, step, given, given)
    return model._reads_context and all(context.as_given for context in contexts)


def _is_mean(layer: Layer) -> bool:
    """Whether a layer is a mean `Pool`, whose bound asks nothing of the tokens' hull."""
    return type(layer) is Pool and layer.kind == "mean"


@dataclasses.dataclass(frozen=True, eq=False)
class _Tokens:
    as_given: bool

    def add(self, other: "_Tokens") -> "_Tokens":
        return _Tokens(as_given=False)
