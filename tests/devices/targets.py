"""Devices that exist only as a description, for which the real compilers can still compile."""

import dataclasses
import functools
import importlib.util
import os
import socket
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

# Compute capability, multiprocessors, shared bytes and threads in each, and GiB.
CARDS = {
    "h100": (9.0, 132, 233472, 2048, 80),
    "a100": (8.0, 108, 167936, 2048, 80),
    "l4": (8.9, 58, 102400, 1536, 24),
}
TPUS = {"v5e": "v5litepod-4", "v6e": "v6e-4"}
EVERY = *CARDS, *TPUS


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    devices: tuple
    capability: float | None = None

    def compile(self, function, *arguments, **compiler_options):
        """Arguments are pytrees of arrays or of shapes. Those with no mesh go to one device."""

        def placed(x):
            sharding = getattr(x, "sharding", None)
            if not isinstance(sharding, jax.sharding.NamedSharding):
                sharding = jax.sharding.SingleDeviceSharding(self.devices[0])
            return jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype, sharding=sharding)

        return jax.jit(function).lower(*jax.tree.map(placed, arguments)).compile(compiler_options)


def on(*names, quick=()):
    """Run a test for these devices. QUICK=1 keeps those in `quick`."""

    def marks(name):
        kind = pytest.mark.gpu if name in CARDS else pytest.mark.tpu
        return [kind, pytest.mark.quick] if name in quick else [kind]

    devices = [pytest.param(name, marks=marks(name)) for name in names]
    return pytest.mark.parametrize("device", devices, indirect=True)


def planned_mib(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def point_to_cuda_tools():
    """XLA reads these once, when its first backend starts."""
    if plugin := importlib.util.find_spec("jax_cuda13_plugin"):
        root = Path(plugin.submodule_search_locations[0]).parent / "nvidia" / "cu13"
        flags = f"--xla_gpu_cuda_data_dir={root} --xla_gpu_autotune_level=0"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
        os.environ |= {"CUDA_ROOT": str(root), "MOSAIC_GPU_DUMP_PTXAS": "1"}


@functools.cache
def target(name):
    return _card(name) if name in CARDS else _tpu(name)


def _card(name):
    if "CUDA_ROOT" not in os.environ or not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("JAX's CUDA plugin is not installed: run `make test-gpus`")
    capability, cores, shared, threads, gibibytes = CARDS[name]
    major, minor = str(capability).split(".")
    features = "feature_extension: ACCELERATED_FEATURES" if capability == 9 else ""
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.5
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
          shared_memory_per_core: {shared} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {shared - 1024}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          device_memory_size: {gibibytes * 2**30} memory_bandwidth: {2 * 10**12}
          l2_cache_size: {40 * 2**20}
        }}"""
    jax.devices()  # This loads the plugin.
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x4")
    return Target("gpu", tuple(topology.devices), capability)


def _tpu(name):
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        pytest.skip("libtpu may start only where there is no network: run `make test-tpus`")
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed: run `make test-tpus`")
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": TPUS[name],
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
    }
    return Target("tpu", tuple(topologies.get_topology_desc(f"{name}:2x2", "tpu").devices))
