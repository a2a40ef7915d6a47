"""Each backend's value, tangent and gradients, compiled for devices that are not here."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn_rules

from measureformer import attend
from tests.devices.targets import CARDS, EVERY, TPUS, on, planned_mib
from tests.kernels.reference import first_order


def shapes(n, heads, d, dtype="bfloat16", batch=()):
    vectors = jax.ShapeDtypeStruct((*batch, n, heads, d), dtype)
    return vectors, vectors, vectors, jax.ShapeDtypeStruct((*batch, n), "float32")


def gradient(function):
    return jax.grad(lambda *x: jnp.square(function(*x).astype("float32")).sum(), range(4))


def assert_never_waits_for_the_host(compiled):
    lines = compiled.as_text().splitlines()
    assert not [line for line in lines if " conditional(" in line]
    loops = [line for line in lines if " while(" in line]
    assert loops
    assert all("known_trip_count" in line for line in loops)


@on(*EVERY)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("n", "heads", "d"), [(33, 3, 5), (8193, 1, 1), (8193, 1, 2), (301, 12, 64), (16_384, 2, 64)]
)
def test_the_default(device, n, heads, d, dtype):
    compiled = device.compile(first_order(causal=True), *shapes(n, heads, d, dtype))
    assert planned_mib(compiled) < 1024


def nearness(q, k, p, r):
    return -jnp.abs(p[None, :, None] - r[None, None]) / 64 - jnp.square(k).sum(axis=2).T[:, None]


@on(*EVERY, quick=["a100", "v5e"])
@pytest.mark.parametrize("score_bias", [None, nearness])
def test_the_default_sizes_its_tiles_for_a_whole_batch(device, score_bias):
    batched = jax.vmap(functools.partial(attend, causal=True, score_bias=score_bias))
    compiled = device.compile(gradient(batched), *shapes(8192, 2, 16, "float32", [64]))
    assert planned_mib(compiled) < 2e9 / 2**20
    if device.platform == "gpu":
        assert_never_waits_for_the_host(compiled)


@on(*EVERY)
def test_a_score_bias(device):
    compiled = device.compile(first_order(score_bias=nearness), *shapes(8191, 2, 16, "float32"))
    assert planned_mib(compiled) < 1024


@on("h100", "v5e")
def test_interpolation(device):
    # Without a card to tune on, XLA gives some thin products a tiling that it then cannot emit.
    options = {"xla_gpu_enable_triton_gemm": False} if device.platform == "gpu" else {}
    arguments = shapes(2**18 + 1, 1, 1, "float32")
    compiled = device.compile(first_order(backend="chebyshev"), *arguments, **options)
    assert planned_mib(compiled) < 2048


def ptxas_reports(printed):
    """For each of our kernels, its registers and the bytes that it spills."""
    pattern = r"properties for attend_(\w+)_mosaic.*?(\d+) bytes spill stores.*?Used (\d+) reg"
    found = re.findall(pattern, printed, re.DOTALL)
    assert sorted(name for name, *_ in found) == [
        "forward",
        "key_gradient",
        "query_gradient",
        "tangent",
    ]
    return [(int(registers), int(spilled)) for _, spilled, registers in found]


@on("h100")
@pytest.mark.parametrize(
    ("n", "d", "options"),
    [
        pytest.param(301, 128, {"causal": True}, marks=pytest.mark.quick),
        (16_384, 64, {}),
        (16_384, 128, {}),
        (5001, 4, {"window": 100}),
    ],
)
def test_the_hopper_kernels_spill_nothing_in_bfloat16(device, capfd, n, d, options):
    compiled = device.compile(first_order(backend="pallas", **options), *shapes(n, 2, d))
    printed = "".join(capfd.readouterr())
    # The warpgroups trade registers, and would wait for ever if the block had fewer to share.
    assert ptxas_reports(printed) == [(168, 0)] * 4
    assert "serialized" not in printed
    assert planned_mib(compiled) < 1024


@on("h100")
@pytest.mark.parametrize(("d", "dtype"), [(4, "float32"), (128, "float32"), (256, "bfloat16")])
def test_the_hopper_kernels_with_wide_operands(device, capfd, d, dtype):
    device.compile(first_order(backend="pallas", causal=True), *shapes(301, 2, d, dtype))
    assert all(registers >= 168 for registers, _ in ptxas_reports("".join(capfd.readouterr())))


@on(*TPUS, quick=["v5e"])
@pytest.mark.parametrize(("n", "d", "dtype"), [(301, 4, "float32"), (16_384, 128, "bfloat16")])
def test_the_tpu_kernels(device, n, d, dtype):
    compiled = device.compile(first_order(backend="pallas", causal=True), *shapes(n, 1, d, dtype))
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 4


@on(*TPUS)
@pytest.mark.parametrize(
    ("batch", "n", "heads", "d"), [(1, 2**20, 8, 64), (8192, 32, 16, 8), (1, 2**18, 4, 4)]
)
def test_the_tpu_kernel_plans_at_most_twice_what_the_default_does(device, batch, n, heads, d):
    fused, default = (
        device.compile(
            jax.vmap(functools.partial(attend, backend=backend)),
            *shapes(n, heads, d, batch=[batch]),
        )
        for backend in ("pallas", "auto")
    )
    assert planned_mib(fused) <= 2 * planned_mib(default)


@pytest.fixture
def with_cudnn(device, monkeypatch):
    """No cuDNN is installed, so these tests reach JAX's rules for it, and XLA's."""
    monkeypatch.setattr(cudnn_rules, "check_cudnn_version", lambda: 91200)
    at_least = lambda wanted: device.capability >= float(wanted)  # noqa: E731
    monkeypatch.setattr(cudnn_rules, "check_compute_capability", at_least)


@on(*CARDS)
@pytest.mark.parametrize(
    ("batched", "options"),
    [(0, {}), (3, {"causal": True}), (4, {"window": 7})],
    ids=["queries", "weights", "positions"],
)
def test_cudnn_gradients_at_an_odd_length_under_vmap(device, with_cudnn, batched, options):
    def one(q, k, v, log_weights, positions):
        placed = {"k_positions": positions} if "window" in options else {}
        function = functools.partial(attend, backend="cudnn", **options, **placed)
        return gradient(function)(q, k, v, log_weights)

    arguments = [*shapes(301, 4, 64), jax.ShapeDtypeStruct((301,), "int32")]
    member = arguments[batched]
    arguments[batched] = jax.ShapeDtypeStruct((3, *member.shape), member.dtype)
    axes = [0 if index == batched else None for index in range(5)]
    text = device.compile(jax.vmap(one, axes), *arguments).as_text()
    assert re.search(r"__cudnn\$fmha\w*Backward", text)


@on("l4", quick=["l4"])
def test_cudnn_gradients_at_an_odd_length_without_weights(device, with_cudnn):
    unweighted = lambda q, k, v, _: attend(q, k, v, backend="cudnn")  # noqa: E731
    text = device.compile(gradient(unweighted), *shapes(301, 4, 64)).as_text()
    assert re.search(r"__cudnn\$fmha\w*Backward", text)
