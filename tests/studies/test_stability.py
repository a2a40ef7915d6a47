import numpy as np
import pytest

from measureformer import probes, studies


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stability")


@pytest.fixture(scope="module")
def report(folder):
    return studies.stability(scale="smoke", directory=folder)


def test_claims_carry_their_ranges(report):
    expected = {claim.name: claim.expected for claim in report.claims}
    assert expected["tail-bound-ratio"] == {"max": 1}
    assert expected["holder-exponent-error"] == expected["sampling-slope-error"] == {"max": 0.05}
    assert expected["context-slope"] == {"min": -0.6, "max": -0.4}
    assert expected["query-slope"] == {"min": -0.28, "max": -0.16}


def test_claims_that_need_no_large_samples_hold(report):
    holds = {claim.name: claim.holds for claim in report.claims}
    assert holds["tail-bound-ratio"]
    assert holds["holder-exponent-error"]
    assert holds["layernorm-exponent"]
    assert holds["layernorm-bound-ratio"]


def test_results_match_closed_forms(report):
    (run,) = report.results["holder"]
    assert run["sharp"] == pytest.approx(1 / 4)
    assert run["paper"] == pytest.approx(1 / 341)
    (stack,) = report.results["holder_depth"]
    assert stack["interval"][0] < stack["proven"] == 0.75 < stack["interval"][1]
    assert 0 < stack["log_witnessed_constant"] < stack["log_proven_constant"]
    np.testing.assert_allclose(report.results["layernorm"]["zero"]["outputs"], 4)
    for fit in [*report.results["sampling"], *report.results["cross"].values()]:
        slope = np.polyfit(np.log(fit["sizes"]), np.log(fit["errors"]), 1)[0]
        assert fit["exponent"] == pytest.approx(slope)


def test_a_second_run_reads_the_finished_parts(report, folder, monkeypatch):
    for probe in "tails", "holder", "sample_complexity":
        monkeypatch.setattr(probes, probe, None)
    assert studies.stability(scale="smoke", directory=folder).results == report.results
