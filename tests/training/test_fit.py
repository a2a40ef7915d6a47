import dataclasses
import json
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from measureformer import training

ADAM = optax.adam(0.05)
START = {"w": np.zeros(3, np.float32), "unused": np.zeros(0, np.float32)}


def squared_error(model, batch):
    x, y = batch
    return jnp.mean((x @ model["w"] - y) ** 2)


def regression(key, step):
    x = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=(8, 3))
    return x.astype(np.float32), (x @ [1.0, -2.0, 0.5]).astype(np.float32)


def run(seed=0, model=START, loss=squared_error, batches=regression, **options):
    options = {"optimizer": ADAM, "steps": 20} | options
    return training.fit(jax.random.key(seed), model, loss, batches, **options)


def interrupted_at(last):
    def batches(key, step):
        if step == last:
            raise KeyboardInterrupt
        return regression(key, step)

    return batches


def assert_same(first, second):
    np.testing.assert_array_equal(first.losses, second.losses)
    jax.tree.map(np.testing.assert_array_equal, first.model, second.model)


def test_sgd_matches_gradient_descent_in_numpy():
    result = run(optimizer=optax.sgd(0.1), steps=37)
    w, losses = np.zeros(3), []
    for step in range(37):
        x, y = regression(jax.random.fold_in(jax.random.key(0), step), step)
        losses.append(np.mean((x @ w - y) ** 2))
        w -= 0.1 * 2 * x.T @ (x @ w - y) / len(y)
    np.testing.assert_allclose(result.model["w"], w, rtol=1e-5)
    np.testing.assert_allclose(result.losses, losses, rtol=1e-3, atol=1e-8)


def test_runs_share_one_trace_even_for_an_unhashable_loss():
    @dataclasses.dataclass
    class Counted:
        traces: int = 0

        def __call__(self, model, batch):
            self.traces += 1
            return squared_error(model, batch)

    loss = Counted()
    first, second = run(0, loss=loss), run(1, loss=loss)
    assert loss.traces == 1
    assert not np.array_equal(first.losses, second.losses)


def test_an_interrupted_run_resumes_where_it_stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(batches=interrupted_at(3), directory=tmp_path, save_every=0)
    # Step 1 would raise if it were trained again.
    assert_same(run(batches=interrupted_at(1), directory=tmp_path), run())
    assert_same(run(batches=interrupted_at(5), directory=tmp_path), run())


KILLED = """
import os, signal, sys
from tests.training.test_fit import regression, run

def batches(key, step):
    if step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return regression(key, step)

run(batches=batches, directory=sys.argv[1], save_every=0)
"""


def test_a_killed_process_resumes_to_the_same_bits(tmp_path, pytestconfig, monkeypatch):
    # Equal bits need equal compiler settings in both processes.
    quick = jax.config.values["jax_disable_most_optimizations"]
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))
    command = [sys.executable, "-c", KILLED, str(tmp_path)]
    killed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, check=False)
    assert (killed.returncode, killed.stdout, killed.stderr) == (-signal.SIGKILL, b"", b"")
    seen = []

    def batches(key, step):
        seen.append(step)
        return regression(key, step)

    assert_same(run(batches=batches, directory=tmp_path), run())
    assert set(seen) == {0, *range(3, 20)}  # steps 0 and 3 are drawn only to identify the run


def later_batches_differ(key, step):
    x, y = regression(key, step)
    return x, y + np.float32(step > 0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, run(directory=directory)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "key"),
        ({"steps": 30}, "step count"),
        ({"model": START | {"w": np.ones(3, np.float32)}}, "initial model"),
        ({"optimizer": optax.adam(0.06)}, "optimizer"),
        ({"loss": lambda model, batch: 2 * squared_error(model, batch)}, "loss"),
        ({"batches": later_batches_differ}, "data"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(finished, change, cause):
    directory, result = finished
    with pytest.raises(ValueError, match=f"different run.*{cause}"):
        run(directory=directory, **change)
    assert_same(run(directory=directory, batches=interrupted_at(5)), result)


def test_a_loss_that_closes_over_other_data_is_another_run(tmp_path):
    def pulled_to(target):
        return lambda model, batch: jnp.sum((model["w"].sum() - target) ** 2)

    target = np.zeros(5000, np.float32)
    run(loss=pulled_to(target), directory=tmp_path, steps=1)
    run(loss=pulled_to(target.copy()), directory=tmp_path, steps=1)
    with pytest.raises(ValueError, match="different run"):
        run(loss=pulled_to(target + (np.arange(5000) == 2500)), directory=tmp_path, steps=1)


def test_an_optimizer_with_a_key_in_its_state_resumes(tmp_path):
    noisy = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(3)), optax.sgd(0.1))
    with pytest.raises(KeyboardInterrupt):
        run(batches=interrupted_at(2), optimizer=noisy, directory=tmp_path, save_every=0)
    assert_same(run(optimizer=noisy, directory=tmp_path), run(optimizer=noisy))


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?", "a**b", "[!x] 100% #1 {é}"])
def test_a_folders_name_is_no_pattern(tmp_path, name):
    run(seed=1, directory=tmp_path / "run1")  # A neighbour that the patterns match.
    with pytest.raises(KeyboardInterrupt):
        run(batches=interrupted_at(3), directory=tmp_path / name, save_every=0)
    assert_same(run(batches=interrupted_at(1), directory=tmp_path / name), run())
    assert_same(run(batches=interrupted_at(5), directory=tmp_path / name), run())


def test_a_damaged_checkpoint_names_the_remedy(tmp_path):
    run(directory=tmp_path)
    for path in tmp_path.rglob("run/*"):
        path.write_text("{")
    with pytest.raises(ValueError, match=r"cannot be read.*delete"):
        run(directory=tmp_path)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, full_disk):
    with pytest.raises(KeyboardInterrupt):
        run(batches=interrupted_at(3), directory=tmp_path, save_every=0)
    with pytest.raises(OSError, match="is the disk full"), full_disk(100):
        run(directory=tmp_path)
    assert_same(run(batches=interrupted_at(1), directory=tmp_path), run())


def test_an_unwritable_folder_is_found_before_the_first_step(tmp_path, full_disk):
    (tmp_path / "checkpoints").mkdir()
    run(steps=1)
    with pytest.raises(OSError, match="Cannot write in"), full_disk(0):
        run(batches=interrupted_at(1), directory=tmp_path)


def test_divergence_comes_back_as_data():
    result = run(optimizer=optax.sgd(1e12))
    losses = json.loads(json.dumps(result.to_dict(), allow_nan=False))["losses"]
    assert losses[0] > 0 and losses[-1] is None


def test_the_plot_shows_the_losses():
    result = run()
    np.testing.assert_array_equal(result.plot().lines[0].get_ydata(), result.losses)


def test_no_steps_return_the_model(tmp_path):
    result = run(steps=0, directory=tmp_path)
    assert result.losses.shape == (0,) and not result.model["w"].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"steps": -1}, ValueError, "steps"),
        ({"steps": 1e3}, ValueError, "steps"),
        ({"optimizer": optax.adam}, TypeError, "optax optimizer"),
        ({"model": {"w": np.zeros(3, np.int32)}}, TypeError, r"model\['w'\] is int32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        run(**change)
