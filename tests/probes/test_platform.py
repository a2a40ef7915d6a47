import jax
import pytest

import measureformer as mf
from measureformer import _base, probes


@pytest.mark.parametrize(("default", "precise"), [("tpu", "cpu"), ("gpu", "gpu")])
def test_float64_leaves_a_tpu_and_stays_on_a_gpu(monkeypatch, default, precise):
    with jax.enable_x64(True):
        wide = mf.Measure([[0.0], [1.0]])
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    where = _base.keeps_float64(lambda _: _base.platform())
    with probes.precise():
        assert _base.platform() == precise
    assert where(wide) == precise
    assert where(mf.Measure([[0.0], [1.0]])) == default
