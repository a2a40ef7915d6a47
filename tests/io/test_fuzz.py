import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_every_reader_gives_a_result_or_a_clear_error_within_the_caps(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "60"]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    outcomes = json.loads(child.stdout)
    assert not any("failed" in counts for counts in outcomes.values()), child.stderr
    assert [counts["refused"] > 0 for counts in outcomes.values()] == 5 * [True]
    assert sum(counts.get("read", 0) for counts in outcomes.values()) > 30
