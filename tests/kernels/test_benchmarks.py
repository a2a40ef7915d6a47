"""The harness's bookkeeping, on a clock that the test controls."""

import json
import types

import pytest

from benchmarks import harness, report
from benchmarks._attention import MODES, Case


def test_a_race_is_checked_interleaved_and_reported(monkeypatch, tmp_path):
    calls = []
    clock = types.SimpleNamespace(
        perf_counter=lambda: sum(calls), process_time=lambda: 0, sleep=abs
    )
    monkeypatch.setattr(harness, "time", clock)

    def row(n):
        contenders = {
            "ours": harness.Contender(lambda: calls.append(n), lambda _: 1e-7, 1e-6),
            "peer": harness.Contender(lambda: calls.append(n * n), lambda _: float("nan"), 1e-6),
            "absent": harness.missing("no_such_peer"),
        }
        return harness.race("work", contenders, rounds=2, targets={"peer": 3}, n=n, series="sizes")

    results = {"toy": [row(2), row(4)]}
    assert calls == [2, 4] * 3 + [4, 16] * 3
    report.write_tables(tmp_path, results, quick=True)
    suite = json.loads((tmp_path / "results.json").read_text())["suites"]["toy"]
    assert suite["growth"]["sizes"] == pytest.approx({"ours": 1, "peer": 2})
    assert suite["rows"][0]["timings"]["peer"]["error"] is None
    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    for text in ("peer 2x | peer 3x: MISSED", "peer 4x | peer 3x: met", "peer is WRONG"):
        assert text in table
    assert "absent skipped: no_such_peer is not installed" in table


@pytest.mark.parametrize("mode", MODES)
def test_the_attention_check_tells_right_from_wrong(mode):
    case = Case(40, 2, 3, mode, batch=2, causal=mode != "forward")
    ours = case.ours()
    results = ours.call()[:4]
    assert ours.error(results) < case.tolerance
    for spoilt in range(len(results)):
        wrong = [x * (1.01 if index == spoilt else 1) for index, x in enumerate(results)]
        assert ours.error(wrong) > case.tolerance
