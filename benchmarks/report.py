"""Rows as JSON, Markdown and figures."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness import Row, Speedup

Results = dict[str, list[Row]]

PACKAGES = ("measureformer", "jax", "nvidia-cudnn-cu13", "libtpu", "torch", "pot", "ott-jax")
COLUMNS = ("Work", "Ours", "Compile", "Peak MiB", "Error", "Speed-up (range)", "Target", "Notes")


def environment() -> dict[str, Any]:
    """The machine, and the versions of the contenders."""
    installed = {package.name.lower(): package for package in importlib.metadata.distributions()}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": cores,
        **{name: installed[name].version for name in PACKAGES if name in installed},
    }


def growth(rows: list[Row]) -> dict[str, dict[str, float]]:
    """The fitted exponent of time against n, for each series and contender."""
    return {
        series: {name: float(np.polyfit(*np.log(curve), 1)[0]) for name, curve in curves.items()}
        for series, curves in _curves(rows).items()
    }


def _curves(rows: list[Row]) -> dict[str, dict[str, np.ndarray]]:
    """Sizes and median times, [2, points], of the contenders that ran at two sizes or more."""
    points: dict[tuple[str, str], dict[int, float]] = {}
    for row in rows:
        if row.series and row.n:
            for name, timing in row.timings.items():
                points.setdefault((row.series, name), {})[row.n] = timing.median
    curves: dict[str, dict[str, np.ndarray]] = {}
    for (series, name), times in points.items():
        if len(times) > 1:
            curves.setdefault(series, {})[name] = np.array(sorted(times.items())).T
    return curves


def line(row: Row) -> str:
    """One row, for the terminal."""
    return " | ".join(cell for cell in _cells(row, "; ") if cell)


def markdown(results: Results) -> str:
    """A table for each suite."""
    lines = [", ".join(f"{key} {value}" for key, value in environment().items())]
    for suite, rows in results.items():
        if not rows:
            continue
        table = [COLUMNS, ["---"] * len(COLUMNS), *(_cells(row, "<br>") for row in rows)]
        lines += ["", f"### {suite.capitalize()}", ""]
        lines += [f"| {' | '.join(cells)} |" for cells in table]
        for series, exponents in growth(rows).items():
            fits = ", ".join(f"{name} n^{exponent:.2f}" for name, exponent in exponents.items())
            lines += ["", f"Fitted growth of time ({series}): {fits}."]
    return "\n".join(lines) + "\n"


def _cells(row: Row, separator: str) -> list[str]:
    ours = row.ours
    speedups = [f"{name} {_ratio(speedup)}" for name, speedup in row.speedups.items()]
    targets = [
        f"{name} {speedup.target:g}x: {'met' if speedup.median >= speedup.target else 'MISSED'}"
        for name, speedup in row.speedups.items()
        if speedup.target is not None
    ]
    notes = [f"{key}: {_number(value)}" for key, value in row.notes.items()]
    notes += [f"{name} skipped: {reason}" for name, reason in row.skipped.items()]
    notes += [f"{name} is WRONG" for name, timing in row.timings.items() if not timing.correct]
    return [
        row.work,
        _duration(ours.median),
        "" if ours.compile_seconds is None else _duration(ours.compile_seconds),
        "" if ours.peak_mib is None else f"{ours.peak_mib:.0f}",
        "" if ours.error is None else f"{ours.error:.0e}",
        *(separator.join(parts) for parts in (speedups, targets, notes)),
    ]


def _number(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{_number(seconds * 1e3)} ms" if seconds < 1 else f"{_number(seconds)} s"


def _ratio(speedup: Speedup) -> str:
    spread = f" ({_number(speedup.low)}–{_number(speedup.high)})"
    return f"{_number(speedup.median)}x{spread if speedup.low < speedup.high else ''}"


def write_tables(folder: Path, results: Results, quick: bool) -> None:
    """Write results.json, in which a figure that is not finite is null, and results.md."""
    folder.mkdir(parents=True, exist_ok=True)
    suites = {
        suite: {"rows": [dataclasses.asdict(row) for row in rows], "growth": growth(rows)}
        for suite, rows in results.items()
    }
    record = {"format": 1, "quick": quick, "environment": environment(), "suites": suites}
    loose = json.dumps(record, default=lambda value: np.asarray(value).tolist())
    strict = json.loads(loose, parse_constant=lambda _: None)
    (folder / "results.json").write_text(json.dumps(strict, indent=1), encoding="utf-8")
    (folder / "results.md").write_text(markdown(results), encoding="utf-8")


def write_figures(folder: Path, results: Results) -> None:
    """Write each suite's speed-ups, and its growth with n."""
    for suite, rows in results.items():
        if any(row.speedups for row in rows):
            _speedup_figure(rows).savefig(folder / f"{suite}-speedup.png", dpi=100)
        if curves := _curves(rows):
            _growth_figure(curves).savefig(folder / f"{suite}-growth.png", dpi=100)


def _speedup_figure(rows: list[Row]) -> Figure:
    rows = [row for row in rows if row.speedups]
    figure = Figure(figsize=(9, 1.4 + 0.28 * len(rows)), layout="constrained")
    ax = figure.subplots()
    for peer in dict.fromkeys(peer for row in rows for peer in row.speedups):
        found = {y: row.speedups[peer] for y, row in enumerate(rows) if peer in row.speedups}
        low, median, high = np.array([(s.low, s.median, s.high) for s in found.values()]).T
        bars = ax.errorbar(median, list(found), xerr=(median - low, high - median), fmt="o", ms=4)
        bars.set_label(peer)
        targets = {y: s.target for y, s in found.items() if s.target is not None}
        ax.plot(list(targets.values()), list(targets), "|", ms=12, color=bars[0].get_color())
    ax.axvline(1, color="0.5", linewidth=1)
    ax.set_yticks(range(len(rows)), [row.work for row in rows], fontsize=8)
    ax.set(xscale="log", xlabel="peer's time / ours (median and range; a tick marks the target)")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _growth_figure(curves: dict[str, dict[str, np.ndarray]]) -> Figure:
    columns = min(len(curves), 3)
    rows = -(-len(curves) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    for index, (series, contenders) in enumerate(curves.items(), start=1):
        ax = figure.add_subplot(rows, columns, index)
        for name, (sizes, seconds) in contenders.items():
            ax.loglog(sizes, seconds, "o-", ms=4, label=name)
        ax.set_xscale("log", base=2)
        ax.set(xlabel="n", ylabel="seconds")
        ax.set_title(series, fontsize=10)
        ax.legend(frameon=False, fontsize=8)
    return figure
