"""Sharded measures, on four host devices in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import measureformer as mf
from tests.transport.references import arrays, assert_holds, divergence, exact, random_pair


@pytest.mark.full_xla
def test_on_four_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.transport.test_sharded"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=900)


def spread(mu, devices):
    mesh = jax.make_mesh((devices,), ("tokens",), devices=jax.devices()[:devices])
    return mf.shard(mu, mesh, "tokens")


def distance(mu, nu):
    return mf.w1(mu, nu, method="sinkhorn", rtol=1e-2)


def compiled(mu, nu, devices):
    return jax.jit(distance).lower(spread(mu, devices), spread(nu, devices)).compile()


def check_brackets_and_memory():
    mu, nu = random_pair("normal", 1021, 900, 3)
    program = compiled(mu, nu.pad(1021), 4)

    def check(mu, nu, rtol):
        bracket = program(spread(mu.pad(1021), 4), spread(nu.pad(1021), 4))
        assert_holds(bracket, exact(mu, nu), rtol)

    check(mu, nu, 1e-2)
    check(mu, mu.replace(points=mu.points * 1.0001), None)  # the weights might have differed
    check(mf.Measure(mu.points), mf.Measure(mu.points * 1.0001), 1e-3)
    check(*random_pair("normal", 2, 3, 3), 1e-2)  # three devices hold nothing but padding
    assert_holds(mf.w1(spread(mu, 4), nu), exact(mu, nu), 1e-3)

    alone, shared = (p.memory_analysis() for p in (compiled(mu, nu.pad(1021), 1), program))
    assert shared.temp_size_in_bytes < alone.temp_size_in_bytes / 3
    assert "all-gather" not in program.as_text()


def check_the_loss():
    mu, nu = random_pair("normal", 13, 6, 2)
    (x, a), (y, b) = arrays(mu), arrays(nu)
    loss = jax.jit(jax.value_and_grad(lambda mu, nu: mf.sinkhorn(mu, nu, epsilon=0.5)))
    value, gradient = loss(spread(mu, 4), nu)
    ends = [divergence(x * (1 + t), a, y, b, 0.5) for t in (1e-4, -1e-4)]
    np.testing.assert_allclose(value, np.mean(ends), rtol=1e-4)
    rate = np.sum(np.asarray(gradient.points)[:13] * x)
    np.testing.assert_allclose(rate, (ends[0] - ends[1]) / 2e-4, atol=1e-4)


if __name__ == "__main__":
    assert jax.device_count() == 4
    check_brackets_and_memory()
    check_the_loss()
