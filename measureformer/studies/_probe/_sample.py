"""The part of a large cloud that the main report probes."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from measureformer.core import Layer, Measure
from measureformer.probes._clouds import on_host, reach
from measureformer.studies._probe_model._attention import attentions

_MOST_TOKENS, _FEWEST_TOKENS = 2048, 32
_WORK = 2 * 10**9  # tokens × weights: about what two cores differentiate 250 times in a minute


@dataclasses.dataclass(frozen=True)
class Sample:
    """A cloud, and the atoms that stand for it.

    Attributes:
        whole: The cloud as given.
        cloud: What is probed.
        rows: The row in `whole` of each atom of `cloud`.
        note: How `cloud` was chosen, or "" if it is the whole.
        law: The law that `whole` was drawn from, if that is known.
    """

    whole: Measure
    cloud: Measure
    rows: np.ndarray
    note: str = ""
    law: Callable[[jax.Array, int], Measure] | None = None

    @property
    def radius(self) -> float:
        """The radius of a ball about the origin that holds `cloud`."""
        return reach(self.cloud) or 1.0


def weight_count(model: Layer) -> int:
    """The number of weights in `model`, or 1 if it has none."""
    return max(1, sum(np.size(leaf) for leaf in jax.tree.leaves(model)))


def sample(mu: Measure, model: Layer, seed: int, *, limit: int | None = None) -> Sample:
    """Choose at most `limit` atoms of `mu`; by default, as many as the model's size allows."""
    if limit is None:
        limit = int(np.clip(_WORK // weight_count(model), _FEWEST_TOKENS, _MOST_TOKENS))
    points, weights = on_host(mu).points, on_host(mu).weights
    rows, note = np.flatnonzero(weights > 0), ""
    total, positions = len(rows), None if mu.positions is None else np.asarray(mu.positions)
    if positions is None and any(part._reads_positions for part in attentions(model)):
        positions = np.arange(len(points))
    if total > limit and positions is not None:
        rows = rows[:limit]
        note = f"the first {limit:,} of {total:,} tokens, since their order matters"
    elif total > limit:
        outermost = limit // 8
        weights = _thinned(points, weights, outermost, limit, np.random.default_rng(seed))
        rows = np.flatnonzero(weights)
        note = (
            f"a subsample of {len(rows):,} of the {total:,} tokens: the {outermost} furthest from "
            "the origin at their own weights, and draws by weight from the rest"
        )
    cloud = Measure(
        np.asarray(mu.points)[rows],
        weights[rows],
        positions=None if positions is None else positions[rows],
    )
    return Sample(mu, cloud, rows, note)


def _thinned(
    points: np.ndarray, weights: np.ndarray, outermost: int, limit: int, rng: np.random.Generator
) -> np.ndarray:
    """New weights on at most `limit` atoms, with the old ones as their mean."""
    # Attention is sharpest on the outermost tokens, which a plain subsample would miss.
    order = np.argsort(-np.where(weights > 0, np.linalg.norm(points, axis=1), -1))
    kept, rest = order[:outermost], order[outermost:]
    mass, draws = weights[rest].sum(), limit - outermost
    thinned = np.zeros_like(weights)
    thinned[kept] = weights[kept]
    np.add.at(thinned, rng.choice(rest, draws, p=weights[rest] / mass), mass / draws)
    return thinned
