"""Run the suites, and write results.json, results.md and figures."""

import argparse
import importlib
import sys
from pathlib import Path

import jax

from benchmarks import report
from benchmarks.harness import Row

SUITES = ("attention", "models", "decoding", "million", "accelerator", "transport", "control")


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if one of our results was wrong. A missed speed target is only reported."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    parser.add_argument("--out", type=Path, default=Path("reports/benchmarks"), metavar="DIR")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")

    # A cache would turn compile times into load times.
    jax.config.update("jax_enable_compilation_cache", False)
    results: dict[str, list[Row]] = {}
    on_cpu = jax.default_backend() == "cpu"
    for suite in options.suites or [x for x in SUITES if not (on_cpu and x == "accelerator")]:
        results[suite] = []
        for row in importlib.import_module(f"benchmarks.{suite}").run(options.quick):
            results[suite].append(row)
            print(report.line(row), flush=True)
            report.write_tables(options.out, results, options.quick)
        jax.clear_caches()
    report.write_tables(options.out, results, options.quick)
    report.write_figures(options.out, results)
    print(f"Wrote {options.out}")
    return int(not all(row.ours.correct for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
