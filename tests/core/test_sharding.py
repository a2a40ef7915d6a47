import contextlib
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import measureformer as mf
from tests.core import sharded_program


def run(*argument_lists):
    """What each of the processes printed."""
    # gRPC would send even a loopback connection through a proxy.
    direct = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            command = [sys.executable, sharded_program.__file__, *map(str, arguments)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, env=direct, **pipes)))
            stack.callback(processes[-1].kill)
        results = []
        for process in processes:
            printed, complaints = process.communicate(timeout=600)
            assert process.returncode == 0, complaints
            results.append(json.loads(printed.splitlines()[-1]))
        return results


def test_four_devices():
    (measured,) = run([])
    assert measured["atoms"] == measured["output atoms"] == [10] * 4
    assert measured["padding"] == [0] * 3
    for name in ("output", "causal", "pool", "stable", "tangent"):
        assert measured[name] < 1e-5, name
    assert measured["memory"] < 0.6


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    exact = mf.w1(sharded_program.cloud(0), sharded_program.cloud(1, 30), method="exact").value
    for measured in run([port, 0], [port, 1]):
        assert measured["processes"] == 2
        assert measured["atoms"] == [19]
        assert measured["gradients"] < 1e-5
        lower, upper = measured["bracket"]
        assert 0.95 * upper <= lower <= exact <= upper


def test_bad_input_is_named():
    mu, mesh = mf.Measure([0.0, 1.0]), jax.make_mesh((1,), ("tokens",), devices=jax.devices()[:1])
    with pytest.raises(ValueError, match="tokens"):
        mf.shard(mu, mesh, "batch")
    with pytest.raises(TypeError, match="make_mesh"):
        mf.shard(mu, jax.devices(), "tokens")
    with pytest.raises(TypeError, match="Measure"):
        mf.shard(np.zeros((2, 1)), mesh, "tokens")
    layer = mf.Attention.from_matrices(np.eye(1), np.eye(1), backend="chebyshev")
    with pytest.raises(ValueError, match="one device"):
        layer(mf.shard(mu, mesh, "tokens"))
