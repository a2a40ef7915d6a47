import jax
import pytest

from measureformer.kernels import _cudnn, _dense, _pallas
from tests.devices import targets

targets.point_to_cuda_tools()


@pytest.fixture
def device(request, monkeypatch):
    """The library takes this device for the default one."""
    target = targets.target(request.param)
    monkeypatch.setattr(jax, "default_backend", lambda: target.platform)
    for module in _cudnn, _dense, _pallas:
        monkeypatch.setattr(module, "compute_capability", lambda: target.capability)
    yield target
    jax.clear_caches()
