"""Training and solving, on a task that is not the library's: the running parity of some bits."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from measureformer import reasoning, tasks
from measureformer.reasoning._problems import checked
from measureformer.reasoning._train import lesson, loss

EMPTY = 2


def parity(bits):
    def step(state):
        before = np.pad(state[:, :-1], ((0, 0), (1, 0)))
        return np.where(before == EMPTY, EMPTY, before ^ bits)

    states = [np.full_like(bits, EMPTY)]
    for _ in range(bits.shape[1]):
        states.append(step(states[-1]))
    # A token of parity 0 comes first, and is no slot.
    tokens = np.pad(np.stack([bits, states[0]], -1), ((0, 0), (1, 0), (0, 0)))
    return reasoning.Problems(tokens, 1 + np.indices(bits.shape)[1], np.stack(states, 1), step)


def bits(seed, count, length):
    return np.random.default_rng(seed).integers(2, size=(count, length))


@pytest.fixture(scope="module")
def untrained():
    options = {"vocabulary": (2, 3), "dim": 16, "depth": 1, "heads": 2, "window": 2, "focus": 5.0}
    return jax.jit(lambda key: reasoning.Reasoner.init(key, **options))(jax.random.key(0))


@pytest.fixture(scope="module")
def trained(untrained):
    def batches(key, step):
        return parity(bits(step, 16, 4))

    return reasoning.train(jax.random.key(1), untrained, batches, steps=200).model


def test_it_solves_problems_ten_times_longer_and_stops_when_done(trained):
    given = bits(0, 5, 40)
    solution = reasoning.solve(trained, parity(given))
    assert np.array_equal(solution.state, np.cumsum(given, axis=1) % 2)
    assert solution.solved.all() and solution.settled.all() and np.all(solution.steps == 41)
    assert solution.to_dict()["steps"] == [41] * 5 and len(solution.plot().patches) == 1


def test_the_number_of_steps_can_be_fixed_capped_or_read_from_the_problem(trained):
    problems = parity(bits(0, 5, 40))
    for options in ({"steps": 7}, {"max_steps": 7}):
        solution = reasoning.solve(trained, problems, **options)
        assert np.array_equal(solution.state, problems.states[:, 7])
        assert not solution.solved.any() and not solution.settled.any()
    assert np.all(reasoning.solve(trained, problems, steps=50).steps == 50)
    assert np.all(reasoning.solve(trained.replace(steps=3), problems).steps == 3)
    solution = reasoning.solve(trained, problems, steps="depth")
    assert solution.solved.all() and np.all(solution.steps == 40)


def test_it_mends_a_wrong_state(trained):
    problems = parity(bits(0, 5, 40))
    wrong = problems.states[:, -1].copy()
    wrong[:, 10] ^= 1
    once = reasoning.solve(trained, problems, start=wrong, steps=1)
    assert np.array_equal(once.state, problems.step(wrong))
    assert reasoning.solve(trained, problems, start=wrong).solved.all()


def test_padded_problems_without_answers_are_solved_in_groups(trained, monkeypatch):
    monkeypatch.setattr("measureformer.reasoning._solve._TOKENS", 200)
    given = bits(1, 7, 40)
    whole = parity(given)
    live = np.arange(40) < np.arange(3, 10)[:, None]
    short = reasoning.Problems(
        np.where(np.insert(live, 0, True, axis=1)[..., None], whole.tokens, -1),
        np.where(live, whole.slots, -1),
    )
    solution = reasoning.solve(trained, short)
    assert np.array_equal(solution.state, np.where(live, np.cumsum(given, axis=1) % 2, -1))
    assert solution.steps.tolist() == list(range(4, 11)) and solution.solved is None


@pytest.mark.parametrize(
    ("steps", "supervised", "anchored", "corruption"),
    list(itertools.product([None, 2], [True, False], [True, False], [0, 0.5])),
)
def test_each_mechanism_switches_off_by_itself(untrained, steps, supervised, anchored, corruption):
    task = tasks.GraphArithmetic(modulus=7, leaves=2, names=8)
    graphs, model = task.sample(0, 200, nodes=6), untrained.replace(steps=steps, anchored=anchored)
    problems = reasoning.Problems(graphs.tokens, graphs.slots, graphs.states, graphs.step)
    found = lesson(
        np.random.default_rng(0), problems, model, supervised=supervised, corruption=corruption
    )
    horizon = 1 if supervised and anchored else steps or graphs.depths.max() + 1
    assert found.targets.shape == (200, horizon, 6)
    filled = found.start != 7
    assert filled.any() == bool(corruption or (supervised and anchored))
    wrong = np.sum(filled & (found.start != graphs.values)) / max(filled.sum(), 1)
    assert wrong == pytest.approx(corruption * 6 / 7, abs=0.1 * corruption)
    if supervised:
        path = np.concatenate([found.start[:, None], found.targets], axis=1).swapaxes(0, 1)
        assert all(np.array_equal(graphs.step(a), b) for a, b in itertools.pairwise(path))
        assert found.graded.all()
    else:
        assert np.all(found.targets == graphs.values[:, None])
        first = np.full(200, steps) if steps else graphs.depths.max(axis=1) + 1
        assert np.array_equal(found.graded.argmax(axis=1) + 1, first)


def test_without_a_rule_a_corrupted_state_is_trained_towards_the_true_one(untrained):
    problems = dataclasses.replace(parity(bits(0, 50, 4)), step=None)
    found = lesson(np.random.default_rng(0), problems, untrained, supervised=True, corruption=1)
    time = np.sum(found.start != EMPTY, axis=1)
    assert np.any(found.start != problems.states[np.arange(50), time])
    assert np.all(found.targets[:, 0] == problems.states[np.arange(50), np.minimum(time + 1, 4)])


def test_an_unrolled_reasoner_is_taught_to_stop(untrained):
    problems, model = parity(bits(0, 2, 4)), untrained.replace(anchored=False)
    found = lesson(np.random.default_rng(0), problems, model, supervised=True, corruption=0)
    assert np.array_equal(found.targets, problems.states[:, [1, 2, 3, 4, 4]])


@pytest.mark.parametrize("anchored", [False, True])
def test_the_unrolled_loss_is_the_cross_entropy_of_the_graded_steps(untrained, anchored):
    model = untrained.replace(steps=3, anchored=anchored)
    problems = checked(parity(bits(0, 2, 4)), model)
    batch = lesson(np.random.default_rng(0), problems, model, supervised=False, corruption=0)
    latent, step = model.embed(batch.start), jax.jit(jax.vmap(model.step))
    for _ in range(3):
        latent, logits = step(problems.tokens, problems.slots, latent)
    chosen = np.take_along_axis(log_softmax(logits, axis=-1), problems.states[:, -1, :, None], -1)
    assert jax.jit(loss)(model, batch) == pytest.approx(-chosen.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda p: {"tokens": p.tokens[..., 0]}, {}, r"\[count, length, factors\]"),
        (lambda p: {"tokens": p.tokens + 1}, {}, "same task"),
        (lambda p: {"slots": p.slots + 1}, {}, "slots must lie from 0 to 4"),
        (lambda p: {"slots": p.slots * 0 - 1}, {}, "no slot"),
        (lambda p: {"states": p.states[:, 1:]}, {}, "before any step"),
        (lambda p: {"states": np.where(p.states == EMPTY, -1, p.states)}, {}, "states must lie"),
        (lambda p: {"tokens": p.tokens - np.array([1, 0])}, {}, "Factor 0 of tokens"),
        (lambda p: {"slots": p.slots // 2}, {}, "repeated"),
        (lambda p: {"states": None}, {"steps": "depth"}, "needs the problems' states"),
        (lambda p: {}, {"steps": 0}, "steps must be"),
        (lambda p: {}, {"start": np.full((2, 4), 3)}, "start must be"),
    ],
)
def test_problems_that_do_not_fit_are_refused(untrained, change, options, message):
    problems = parity(bits(0, 2, 4))
    with pytest.raises(ValueError, match=message):
        reasoning.solve(untrained, dataclasses.replace(problems, **change(problems)), **options)


def test_training_names_what_it_lacks(untrained):
    key, problems = jax.random.key(0), dataclasses.replace(parity(bits(0, 2, 4)), states=None)
    with pytest.raises(ValueError, match="needs the problems' states"):
        reasoning.train(key, untrained, lambda key, step: problems, steps=200)
    wild = dataclasses.replace(parity(bits(0, 2, 4)), step=lambda state: state + 3)
    with pytest.raises(ValueError, match="What step returns must lie"):
        reasoning.train(key, untrained, lambda key, step: wild, steps=200)
    with pytest.raises(TypeError, match="Problems, but got a tuple"):
        reasoning.train(key, untrained, lambda key, step: (), steps=200)
    with pytest.raises(ValueError, match="corruption"):
        reasoning.train(key, untrained, lambda key, step: problems, steps=200, corruption=2)
