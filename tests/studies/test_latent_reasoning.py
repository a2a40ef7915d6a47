import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import reasoning, studies, tasks
from measureformer.reasoning._problems import checked
from measureformer.reasoning._train import lesson, loss
from measureformer.studies._latent_reasoning import _chain, _inside, _plan, _recipe

PLAN = _plan.plan(dim=None, layers=2, effort=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("latent")
    return directory, studies.latent_reasoning(scale="smoke", directory=directory)


def test_a_barely_trained_model_fails_its_claims(run):
    _, report = run
    holds = {claim.name: claim.holds for claim in report.claims}
    assert not any(holds[name] for name in ("solved-8", "repair", "heads-fetch-values"))
    row = report.results["panels"]["smoke"]["models"]["self-correcting"]
    assert row["errors"]["noise"][0] == pytest.approx(0.1, rel=1e-3)
    assert report.to_html().count("<img") == 3


def test_models_and_scores_are_kept(run, monkeypatch):
    directory, report = run
    monkeypatch.delattr(reasoning, "train")
    row = report.results["panels"]["smoke"]["models"]["self-correcting"]
    assert mf.load(directory / row["files"][0]).vocabulary == (5, 9, 4, 7)
    next(directory.glob("cells/scores-*.json")).unlink()  # as if killed just after training
    assert studies.latent_reasoning(scale="smoke", directory=directory) == report


@pytest.mark.parametrize("annotate", [False, True])
def test_a_chain_is_posed_as_next_word_prediction(annotate):
    task = tasks.GraphArithmetic(modulus=7, leaves=2, names=9, operations="+-*")
    graphs, words = task.sample(0, 20, nodes=5), np.array(list(_chain.words(task)))
    problems = _chain.chain_problems(graphs, annotate=annotate)
    for index, (slots, (before, after)) in enumerate(
        zip(problems.slots, problems.states, strict=True)
    ):
        write = _chain.annotated if annotate else tasks.Graphs.chain_of_thought
        chain = write(graphs, index).split()
        assert words[after[slots >= 0]].tolist() == chain
        assert words[before[slots >= 0]].tolist() == ["<think>", *chain[:-1]]


def test_an_annotated_chain_puts_each_value_after_its_name():
    graphs = tasks.GraphArithmetic(modulus=7, operands=2, leaves=2, names=4).sample(0, 1, nodes=4)
    assert _chain.annotated(graphs, 0) == "3 = x1 3 ; 4 = x0 4 ; x0 4 = x3 4 ; x1 3 = x2 3 ;"


def test_the_papers_preset_has_six_rungs_that_can_all_take_a_step():
    (panel,) = PLAN["paper"]
    full = panel.models["self-correcting"]
    assert (full.nodes, full.dim, full.task.modulus, panel.sizes[-1]) == (32, 256, 23, 128)
    assert len(panel.models) == 6
    for recipe in panel.models.values():
        assert (recipe.window, recipe.focus, recipe.slots_only) == (None, 0, False)
        recipe = dataclasses.replace(recipe, batch=2, layers=2)
        model = jax.eval_shape(recipe.init, jax.random.key(0))
        problems = checked(recipe.draw(jax.random.key(0), 0), model)
        switches = {"supervised": recipe.supervised, "corruption": recipe.corruption}
        batch = lesson(np.random.default_rng(0), problems, model, **switches)
        assert jax.eval_shape(loss, model, batch).shape == ()
        assert not recipe.chain or np.array_equal(batch.start, problems.states[:, 0])


def test_the_full_scale_takes_medians_and_compares_the_rungs(monkeypatch):
    def made_up(run, function, **options):
        solved = [0.5, 0.95, 1.0][run.repeat] if run.recipe.steps is None else 0.25
        found = {"explained": [[0.9, 0.1]], "intact": [1], "ablated": [0.2], "others": [1]}
        return {
            "scores": {
                "parameters": 1,
                "fit": 0.5 if run.recipe.steps == 1 else 1,
                "solved": [solved] * len(options.get("sizes", ())),
            },
            "repair": {"mended": 0.9},
            "errors": {"noise": [0.1, 0.0], "wrong value": [0.2, 0.4]},
            "heads": [found, found],
            "at_operands": found,
            "fourier": {"share": 0.9, "control": 0.3, "spectrum": np.eye(3)},
        }[function.__name__]

    monkeypatch.setattr(_recipe.Run, "measure", made_up)
    found = {c.name: (c.measured, c.holds) for c in studies.latent_reasoning(scale="full").claims}
    assert found["solved-32"] == (0.5, False) and found["mod-23-solved-128"] == (0.95, True)
    assert found["lead-over-feed-forward"] == (0.25, None)
    assert found["rungs-lead-over-recurrent-end-to-end"] == (0.25, False)
    assert found["repair"] == (0.9, False) and found["mod-23-no-window-or-focus"] == (0.5, None)
    assert found["heads-fetch-values-ablated"] == (0.8, True)
    assert found["heads-copy-names"] == (0.9, None) and found["priors-heads-copy-names"][1]
    assert found["fourier-basis"] == (3, None) and found["mod-23-fourier-basis"] == (3, True)
    assert found["rungs-wrong-value-continuous"] == (2, None)


def test_the_shipped_model_has_the_papers_architecture_and_fetches_values_at_the_operands():
    model = mf.load(Path(__file__).parents[2] / "docs/data/reasoner-mod-23.safetensors")
    recipe = PLAN["full"][1].models["self-correcting"]
    assert (recipe.window, recipe.focus, recipe.slots_only) == (None, 0, False)
    assert repr(jax.eval_shape(recipe.init, jax.random.key(0))) == repr(
        jax.eval_shape(lambda: model)
    )
    assert [recipe.draw(jax.random.key(0), t).names.shape for t in (0, 12_000)] == [
        (32, 12),
        (12, 32),
    ]
    found = _inside.at_operands(
        jax.random.key(0), model, dataclasses.replace(recipe, nodes=16), count=24
    )
    assert found["explained"].max(axis=1).min() > 0.9
    assert found["intact"].min() > 0.95 and found["ablated"].max() < 0.3


def test_explained_share_is_the_ratio_of_variances():
    rng = np.random.default_rng(0)
    labels, noise = rng.integers(200, size=4000), rng.normal(size=(4000, 8))
    signal = rng.normal(size=(200, 8))[labels]
    assert _inside.explained_share(2 * signal + noise, labels) == pytest.approx(0.8, abs=0.02)
    assert _inside.explained_share(noise, labels) == pytest.approx(0, abs=0.01)


def test_single_frequency_share_on_known_waves():
    a, b = 2 * np.pi * np.indices((11, 11)) / 11
    pure = np.cos(3 * a) + np.sin(3 * (a + b)) + np.cos(3 * (a - b)) + 5
    mixed = np.cos(2 * a) + np.cos(4 * b)
    assert _inside.single_frequency_share(pure[..., None]) == pytest.approx(1)
    assert _inside.single_frequency_share(np.stack([pure, mixed], -1)) == pytest.approx(4 / 5)


def test_an_ablated_head_gives_its_mean_and_leaves_the_others(run):
    directory, report = run
    model = mf.load(directory / report.results["panels"]["smoke"]["models"][_plan.FULL]["files"][0])
    graphs = PLAN["smoke"][0].models[_plan.FULL].task.sample(0, 16, nodes=4)
    chosen = np.array([False, True, False, False])
    before = _inside._head_outputs(model, 0, graphs.tokens, graphs.slots)
    means = before.mean(axis=(0, 1))
    after = _inside._head_outputs(
        _inside.ablate(model, 0, chosen, means), 0, graphs.tokens, graphs.slots
    )
    np.testing.assert_allclose(after, np.where(chosen[:, None], means, before), atol=1e-5)


@pytest.mark.parametrize("options", [{"dim": 0}, {"layers": 1}, {"effort": 0}, {"scale": "big"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        studies.latent_reasoning(**options)
