import jax
import numpy as np
import pytest

from measureformer import studies, tasks, training
from measureformer.studies._arithmetic import _study as _arithmetic
from measureformer.studies._arithmetic import _trial
from measureformer.studies._decoder import decoder, last_logits


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arithmetic")
    return directory, studies.arithmetic(scale="smoke", directory=directory)


def test_a_tiny_model_learns_one_digit_sums_and_fails_on_two(run):
    _, report = run
    holds = {claim.name: claim.holds for claim in report.claims}
    assert holds["fit"] and holds["absolute-sum"]


def test_finished_models_are_kept(run, monkeypatch):
    directory, report = run
    monkeypatch.delattr(training, "fit")
    assert studies.arithmetic(scale="smoke", directory=directory) == report
    assert [path.suffix for path in (directory / "cells").iterdir()] == [".json"]


def test_a_study_cut_short_in_training_resumes_to_the_same_report(run, tmp_path, monkeypatch):
    fit, steps = training.fit, []

    def cut_short(key, model, loss, batches, **options):
        def counted(key, step):
            steps.append(step)
            if steps == [0, 0, 0, 1, 1, 2]:
                raise KeyboardInterrupt
            return batches(key, step)

        return fit(key, model, loss, counted, save_every=30 if steps else 0, **options)

    monkeypatch.setattr(training, "fit", cut_short)
    with pytest.raises(KeyboardInterrupt):
        studies.arithmetic(scale="smoke", directory=tmp_path)
    assert len(list(tmp_path.glob("cells/*/checkpoints/*"))) == 1
    assert studies.arithmetic(scale="smoke", directory=tmp_path) == run[1]


def test_the_score_is_that_of_greedy_decoding_by_the_whole_model():
    task = tasks.Arithmetic("sum", width=2)
    positions = task.positions()[:-1]
    shape = {"vocabulary": 12, "length": 9, "layers": 2, "dim": 8}
    model = decoder(jax.random.key(0), encoding="relative", **shape)
    whole = jax.jit(jax.vmap(lambda ids: model(ids, positions=positions)))
    tokens = task.tokens(task.sample(0, 6, digits=2))
    for index in range(6, 9):
        tokens[:, index] = np.asarray(whole(tokens[:, :-1]))[:, index - 1].argmax(axis=-1)
    last = jax.jit(lambda ids: last_logits(model, model.embed(ids, positions=positions), 3))(
        tokens[0, :-1]
    )
    np.testing.assert_allclose(last, whole(tokens[:, :-1])[0, -3:], atol=1e-4)
    tokens[[0, 1, 2], [6, 7, 8]] = (tokens[[0, 1, 2], [6, 7, 8]] + 1) % 12
    exact = _trial._exact_match(model, (tokens[:, :-1], positions, tokens[:, -3:]))
    assert exact.tolist() == [False] * 3 + [True] * 3


def as_theory_predicts(key, trial, directory):
    task, n = trial.task, trial.digits
    upward = task.generalization(trial.encoding, digits=n).upward
    fit = 0.9 if task.operation == "product" else 1.0
    longer = 1.0 if upward else task.predicted_accuracy(digits=n)
    accuracy = [fit] * n + [longer] * (task.width - n)
    scores = {"accuracy": accuracy, "agreement": [1] * task.width, "truncation_accuracy": accuracy}
    return {"fit": fit, "parameters": 1, **scores}


def test_the_default_scale_makes_its_claims(monkeypatch):
    monkeypatch.setattr(_arithmetic, "run_trial", as_theory_predicts)
    assert {claim.name: claim.expected for claim in studies.arithmetic().claims} == {
        "fit": {"min": 0.95},
        "wrong-predictions": {"max": 0},
        "absolute-sum": {"max": 0.01},
        "absolute-truncation": {"min": 0.95},
        "relative-sum": {"min": 0.95},
        "mod-100": {"min": 0.95},
        "mod-101": {"max": 0.03},
    }


def test_a_trial_that_has_not_fitted_is_marked_and_makes_no_claim(monkeypatch):
    monkeypatch.setattr(_arithmetic, "run_trial", as_theory_predicts)
    report = studies.arithmetic(scale="full")
    doubtful = {claim.name: claim.holds for claim in report.claims if not claim.holds}
    products = "absolute-product relative-product product-mod-100 product-mod-150"
    products += " product-downward relative-downward"
    assert doubtful == {"fit": False} | dict.fromkeys(products.split())
    assert "90 (not fitted)" in report.to_html()


def test_a_failure_downward_counts_against_the_papers_table(monkeypatch):
    def forgetting_short_sums(key, trial, directory):
        scores = as_theory_predicts(key, trial, directory)
        return scores | {"accuracy": [float(trial.digits == 2), *scores["accuracy"][1:]]}

    monkeypatch.setattr(_arithmetic, "run_trial", forgetting_short_sums)
    (claim,) = (c for c in studies.arithmetic().claims if c.name == "wrong-predictions")
    assert (claim.measured, claim.holds) == (2, False) and "Of 8 " in claim.statement


@pytest.mark.parametrize(
    ("longer", "holds", "combinations"),
    [([0, 0, 0.99], None, 7), ([0.99, 0.99, 0], None, 7), ([0.99] * 3, False, 8)],
)
def test_there_is_a_verdict_only_where_all_seeds_agree(monkeypatch, longer, holds, combinations):
    seeds = iter(longer)

    def lucky(key, trial, directory):
        scores = as_theory_predicts(key, trial, directory)
        if trial.task.modulus == 101:
            scores["accuracy"][trial.digits] = next(seeds)
        return scores

    monkeypatch.setattr(_arithmetic, "run_trial", lucky)
    report = studies.arithmetic()
    claims = {claim.name: claim for claim in report.claims}
    assert ("undecided" in report.to_html()) == (holds is None)
    assert (claims["mod-101"].measured, claims["mod-101"].holds) == (np.median(longer), holds)
    assert claims["wrong-predictions"].holds == (holds is None)
    assert f"Of {combinations} " in claims["wrong-predictions"].statement


def test_batches_respect_the_support_the_data_size_and_the_dropout():
    task = tasks.Arithmetic("sum", width=4)
    options = {"both": True, "examples": 100, "dropout": 0.2}
    trial = _trial.Trial(task, "absolute", 3, 5, 0.0, 1, 8, **options)
    batches = _trial._batches(0, trial)
    drawn = [batches(step, step) for step in range(5)]
    inputs = np.concatenate([batch[0] for batch, _ in drawn])
    masks = np.array([mask for _, mask in drawn])
    assert len(np.unique(inputs, axis=0)) == 100
    assert inputs[:, [1, 6]].all() and not inputs[:, [0, 5]].any()
    assert (masks.mean(), np.mean(masks == 0)) == pytest.approx((1, 0.2), abs=0.02)
