import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds, probes
from measureformer.core import walk
from measureformer.core._compose import Composite

DOUBLE, MEAN = mf.Linear([[2.0]]), mf.Attention.from_matrices([[0.0]], [[1.0]])
MU, QUERIES = mf.Measure([1.0, 3.0]), mf.Measure([5.0])


class Twice(Composite, init=False):
    """A new composite, which says only how it is wired: x ↦ f(f(x)), in a fixed context."""

    def _wire(self, step, context, queries):
        (layer,) = self.layers
        return step(layer, context, step(layer, context, queries))


class Named(mf.Transformer):
    pass


class Halved(mf.Transformer):
    def at(self, mu, x, positions=None):
        return super().at(mu, x, positions) / 2


def test_a_new_composite_is_run_listed_and_bounded_from_its_wiring_alone():
    model = Twice(mf.Residual(MEAN))
    np.testing.assert_allclose(model(MU).points.ravel(), [5, 7])
    assert walk.leaves(model) == walk.readers(model) == [MEAN]
    assert np.exp(bounds.log_lipschitz(model, radius=3.0)) == pytest.approx(3)


def test_a_subclass_is_opened_only_if_it_computes_what_its_parent_does():
    assert walk.leaves(Named(DOUBLE, MEAN)) == [DOUBLE, MEAN]
    halved = Halved(DOUBLE, MEAN)
    assert walk.leaves(halved) == list(walk.blocks(halved)) == [halved]
    assert walk.attentions(halved) == [MEAN]
    assert probes.tails(halved, MU).beta[-1] == pytest.approx(probes.tails(MEAN, MU).beta[-1])


@pytest.mark.parametrize(
    ("model", "context", "queries"),
    [
        (mf.Transformer(DOUBLE, mf.Residual(DOUBLE, MEAN), DOUBLE), [4, 12], [20]),
        (mf.Cross(DOUBLE, MEAN), [1, 3], [10]),
        (mf.Transformer(mf.Residual(DOUBLE), mf.Sum(DOUBLE, MEAN)), [3, 9], [15]),
    ],
)
def test_a_split_gives_what_reaches_the_attention(model, context, queries):
    split = walk.split(model, MU, QUERIES)
    assert split.attention is MEAN
    np.testing.assert_allclose(split.context.points.ravel(), context)
    np.testing.assert_allclose(split.queries.points.ravel(), queries)
    held = walk.holding_context(model)(split.context, QUERIES)
    np.testing.assert_allclose(held.points, model(MU, QUERIES).points)


def test_a_part_is_replaced_and_a_chain_is_cut():
    model = mf.Transformer(DOUBLE, mf.Residual(MEAN), DOUBLE, MEAN)
    assert walk.reading_links(model) == [1, 3] and walk.split(DOUBLE, MU) is None
    np.testing.assert_allclose(walk.prefix(model, 2)(MU).points.ravel(), [6, 10])
    np.testing.assert_allclose(walk.replace(model, MEAN, DOUBLE)(MU).points.ravel(), [24, 72])


def test_merging_is_covered_only_if_every_attention_reads_the_tokens_as_given():
    assert bounds.hull_covers_merging(mf.Cross(DOUBLE, mf.Residual(MEAN)))
    assert not bounds.hull_covers_merging(mf.Sum(MEAN, mf.Residual(DOUBLE, MEAN)))
