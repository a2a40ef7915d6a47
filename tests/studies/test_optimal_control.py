import numpy as np
import pytest

from measureformer import control, studies
from measureformer.studies._optimal_control._tasks import TinyTask
from tests.control import reference


def test_smoke_run_makes_its_claims_and_is_read_back(tmp_path, monkeypatch):
    report = studies.optimal_control(scale="smoke", directory=tmp_path)
    claims = {claim.name: claim for claim in report.claims}
    assert claims["bound-over-constant"].expected == {"max": 1}
    assert claims["robust-gain"].expected == {"min": 0.2}
    for name in ("dp-error", "nested-rise", "bound-failures", "rounding-over-bound"):
        assert claims[name].holds
    worst = report.results["robust_plans"]["worst near the sample"]
    assert worst[-1] <= min(worst) + 1e-9

    monkeypatch.delattr(control, "solve")
    assert studies.optimal_control(scale="smoke", directory=tmp_path) == report


def test_the_tiny_law_is_that_of_rounded_noisy_targets():
    rng = np.random.default_rng(0)
    x = rng.choice(reference.centres(4), (200_000, 2, 1))
    y = reference.nearest(reference.attend(x, x, x) + 0.2 * rng.normal(size=x.shape), 4)
    assert TinyTask().law.risk() == pytest.approx(np.mean((x - y) ** 2), rel=0.01)
