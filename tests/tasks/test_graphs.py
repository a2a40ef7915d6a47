import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from measureformer import tasks


def interpret(text, modulus):
    """Evaluate the equations with Python's own integers: each name's value and depth."""
    known = {}
    for equation in text.split(";")[:-1]:
        *terms, _, name = equation.split()
        if terms[0].isdigit():
            known[name] = int(terms[0]), 0
            continue
        total = known[terms[0]][0]
        for sign, operand in zip(terms[1::2], terms[2::2], strict=True):
            total = eval(f"{total} {sign} {known[operand][0]}")
        assert len(set(terms[::2])) == len(terms[::2])
        known[name] = total % modulus, 1 + max(known[term][1] for term in terms[::2])
    return known


def spell(token, task):
    syntax, variable, operation, value = token
    absent = [size - 1 for size in task.vocabulary[1:]]
    expected = {
        0: [variable, absent[1], task.modulus],
        1: [*absent[:2], value],
        2: [absent[0], operation, absent[2]],
    }
    assert [variable, operation, value] == expected.get(syntax, absent)
    return [f"x{variable}", str(value), "+-*?"[operation], "=", ";"][syntax]


@given(
    seed=st.integers(0, 99),
    modulus=st.sampled_from([2, 7, 23, 2**31 - 2]),
    operations=st.sampled_from(["+", "-", "*", "+-*"]),
    operands=st.integers(1, 5),
    leaves=st.integers(1, 4),
    inner=st.integers(0, 12),
    max_depth=st.none() | st.integers(1, 3),
)
def test_values_states_and_tokens_agree_with_an_interpreter_of_the_text(
    seed, inner, max_depth, **options
):
    task = tasks.GraphArithmetic(names=16, **options)
    nodes = task.leaves + inner
    graphs = task.sample(seed, 3, nodes=nodes, max_depth=max_depth)
    for index in range(3):
        text = graphs.text(index)
        known = interpret(text, task.modulus)
        values, depths = np.array(list(known.values())).T
        assert len(known) == nodes and depths.max() <= (max_depth or nodes)
        assert graphs.values[index].tolist() == values.tolist()
        assert graphs.depths[index].tolist() == depths.tolist()
        for time, state in enumerate(graphs.states[index]):
            assert state.tolist() == np.where(depths < time, values, task.modulus).tolist()

        words, tokens = text.split(), graphs.tokens[index]
        assert [spell(token, task) for token in tokens[: len(words)].tolist()] == words
        assert np.all(tokens[len(words) :] == -1)
        assert [words[slot - 1 : slot + 1] for slot in graphs.slots[index]] == [
            ["=", name] for name in known
        ]
        chain = [line.split() for line in graphs.chain_of_thought(index).split(";")[:-1]]
        assert [(line[0], int(line[-1])) for line in chain] == list(zip(known, values, strict=True))


def test_a_step_uses_the_values_that_it_is_given():
    graphs = tasks.Graphs(
        task=tasks.GraphArithmetic(modulus=7, leaves=2, names=4, operations="+-*"),
        names=np.array([[3, 0, 2, 1]]),
        numbers=np.array([[5, 4]]),
        parents=np.array([[[-1, -1, -1], [-1, -1, -1], [1, 0, -1], [0, 1, 2]]]),
        operations=np.array([[[0, 0], [0, 0], [1, 0], [0, 2]]]),
    )
    assert graphs.text(0) == "5 = x3 ; 4 = x0 ; x0 - x3 = x2 ; x3 + x0 * x2 = x1 ;"
    assert graphs.chain_of_thought(0).endswith("x2 = x0 - x3 = 6 ; x1 = x3 + x0 * x2 = 5 ;")
    assert graphs.step([[1, 3, 4, 0]]).tolist() == [[5, 4, 2, 2]]
    assert graphs.step([[1, 3, 7, 0]]).tolist() == [[5, 4, 2, 7]]
    with pytest.raises(ValueError, match="shape"):
        graphs.step([1, 3, 4, 0])
    looped = dataclasses.replace(graphs, parents=np.where(graphs.parents == 1, 3, graphs.parents))
    with pytest.raises(ValueError, match="cycle"):
        _ = looped.values


def test_draws_are_uniform_and_seeded():
    task = tasks.GraphArithmetic(operations="+*")
    graphs = task.sample(jax.random.key(0), 6000, nodes=7)
    last = graphs.parents[:, -1]
    for drawn, kinds in [
        (np.sum(last >= 0, axis=1) - 1, 3),
        (last[:, 0], 6),
        (graphs.numbers[:, 0], 23),
        (graphs.operations[:, -1, 0] // 2, 2),
    ]:
        np.testing.assert_allclose(np.bincount(drawn) / 6000, np.full(kinds, 1 / kinds), atol=0.025)
    assert np.array_equal(graphs.tokens, task.sample(jax.random.key(0), 6000, nodes=7).tokens)
    zeros = task.sample(0, 1000, nodes=7, zeros=0.5).numbers == 0
    assert zeros.mean() == pytest.approx(0.5 + 0.5 / 23, abs=0.025)


@pytest.mark.parametrize(
    ("task", "sample"),
    [
        ({"modulus": 1}, {}),
        ({"modulus": 2**31}, {}),
        ({"operations": "/"}, {}),
        ({"operands": 0}, {}),
        ({}, {"nodes": 5}),
        ({}, {"nodes": 129}),
        ({}, {"max_depth": 0}),
        ({}, {"zeros": 2}),
    ],
)
def test_bad_arguments_are_named(task, sample):
    with pytest.raises(ValueError, match=next(iter(task | sample))):
        tasks.GraphArithmetic(**task).sample(0, 1, **{"nodes": 8} | sample)
