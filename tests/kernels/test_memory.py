import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from measureformer.kernels import attend

# A window keeps this quick: the arrays and the tiles are those of full attention, but most of the
# tiles are skipped. The benchmarks measure the unmasked layer.
LAYER_AND_GRADIENT = """
import re, pathlib, jax, jax.numpy as jnp, numpy as np, measureformer as mf
n = 65_536
rng = np.random.default_rng(0)
mu = mf.Measure(rng.normal(size=(n, 4)), rng.random(n), positions=np.arange(n))
layer = mf.Attention.from_matrices(np.eye(4) / 2, np.eye(4)).replace(window=1024)
loss = lambda layer, points: jnp.square(layer(mu.replace(points=points)).points).sum()
gradients = jax.jit(jax.grad(loss, (0, 1)))(layer, mu.points)
assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(gradients))
print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="measures host memory")
@pytest.mark.full_xla
def test_a_long_layer_and_its_gradient_keep_the_process_small():
    command = [sys.executable, "-c", LAYER_AND_GRADIENT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 800 * 1024


def test_memory_of_the_gradient_is_linear_in_n():
    gradient = jax.jit(jax.grad(lambda *primals: jnp.square(attend(*primals)).sum(), range(4)))
    n = 2**18
    x, log_weights = (
        jax.ShapeDtypeStruct((n, 1, 4), "float32"),
        jax.ShapeDtypeStruct((n,), "float32"),
    )
    planned = gradient.lower(x, x, x, log_weights).compile().memory_analysis().temp_size_in_bytes
    tiles = 2**23 if jax.default_backend() == "cpu" else 2**29
    # Keeping even one number for each query and tile of keys would take 256 floats a token.
    assert planned < 4 * 100 * n + tiles
