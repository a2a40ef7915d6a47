import jax

from measureformer import control, studies


def test_claims_hold_and_a_finished_run_is_read_back(tmp_path, monkeypatch):
    report = studies.gaussian_flow(scale="smoke", seed=3, directory=tmp_path)
    assert not jax.config.jax_enable_x64
    claims = {claim.name: claim for claim in report.claims}
    for name, limit in [("quadrature", 1e-7), ("blow-up", 1e-6), ("steering", 1e-6)]:
        assert claims[f"{name}-error"].expected == {"max": limit}
        assert claims[f"{name}-error"].holds
    assert claims["sharp-quadrature-error"].measured > 1e-3
    assert report.results["paths"]["stable"]["blow_up_time"] == "inf"
    assert report.results["paths"]["blowing up"]["blow_up_time"] > 0

    monkeypatch.delattr(control, "flow")
    assert studies.gaussian_flow(scale="smoke", seed=3, directory=tmp_path) == report
