"""Measurements of dynamic programming and of its risk bounds."""

import itertools
from typing import Any

import numpy as np

from measureformer import control
from measureformer._base import true_float64
from measureformer.studies._optimal_control import _tasks as tasks
from measureformer.studies._optimal_control._tasks import CELLS, DEPTH, DIM, TINY_CELLS

# The tiny task changes its action set after this many resamples, so no one set decides a claim.
_RESAMPLES_PER_SET = 25
_TEST_PAIRS = 20_000


def exactness(rng: np.random.Generator, *, problems: int) -> float:
    """Return the largest gap between the value, brute force and a replay of the weights."""
    gaps = []
    with true_float64():
        for _ in range(problems):
            data = tasks.draw(rng, 6, tokens=3)
            actions = control.Actions.sample(tasks.new_key(rng), 5, dim=DIM)
            plan = control.solve(actions, data, depth=3, cells=8)
            risks = {
                choices: float(data.risk(actions[choices].model(), cells=8))
                for choices in itertools.product(range(5), repeat=3)
            }
            gaps += [plan.value - min(risks.values()), plan.value - risks[plan.choices]]
    return float(np.abs(gaps).max())


def errors_by_count(
    data: control.Ensemble, test: control.Ensemble, actions: control.Actions, counts: list[int]
) -> dict[str, list[float]]:
    """Return the training and test error of the best plan among the first k actions, for each k."""
    # Repeating the first k actions changes no minimum, and lets every k share one compilation.
    nested = (actions[np.arange(len(actions)) % count] for count in counts)
    plans = [control.solve(each, data, depth=DEPTH, cells=CELLS) for each in nested]
    return {
        "training": [plan.value for plan in plans],
        "test": [float(test.risk(plan.model)) for plan in plans],
    }


def tiny_bounds(rng: np.random.Generator, *, pairs: int, resamples: int) -> dict[str, Any]:
    """Compare all three bounds with the exact quantized risk of the tiny task."""
    task, runs = tasks.TinyTask(), []
    for index in range(resamples):
        if index % _RESAMPLES_PER_SET == 0:
            actions = control.Actions.sample(tasks.new_key(rng), tasks.TINY_ACTIONS, dim=1)
        plan = control.solve(actions, task.draw(rng, pairs), depth=DEPTH, cells=TINY_CELLS)
        bounds = [
            control.risk_bound(plan, quantized=True),
            control.risk_bound(plan, method="total-variation", quantized=True),
            control.risk_bound(plan, method="wasserstein", quantized=True),
        ]
        runs.append((float(task.law.risk(plan.model, cells=TINY_CELLS)), bounds))
    return _summary(pairs, runs, task.law)


def published_bounds(
    rng: np.random.Generator, *, pairs: int, resamples: int, actions: int
) -> dict[str, Any]:
    """Compare the finite-class bound with the unquantized risk on a large test set."""
    test, runs = tasks.draw(rng, _TEST_PAIRS), []
    for _ in range(resamples):
        choices = control.Actions.sample(tasks.new_key(rng), actions, dim=DIM)
        plan = control.solve(choices, tasks.draw(rng, pairs), depth=DEPTH, cells=CELLS)
        runs.append((float(test.risk(plan.model)), [control.risk_bound(plan)]))
    return _summary(pairs, runs, test)


def quantization(
    rng: np.random.Generator, *, grids: list[int], pairs: int, actions: int
) -> list[dict[str, float]]:
    """Measure, on each grid, how far rounding moves the outputs, and the transferred bound."""
    data, test = tasks.draw(rng, pairs), tasks.draw(rng, _TEST_PAIRS)
    choices = control.Actions.sample(tasks.new_key(rng), actions, dim=DIM)
    rows = []
    for cells in grids:
        plan = control.solve(choices, data, depth=DEPTH, cells=cells)
        exact, rounded = test.push(plan.model), test.push(plan.model, cells=cells)
        moves = np.asarray(exact.inputs.points) - np.asarray(rounded.inputs.points)
        rows.append(
            {
                "cells": cells,
                "error": float(np.linalg.norm(moves, axis=2).max()),
                "error_bound": plan.rounding_error,
                "risk": float(exact.risk()),
                "direct_bound": control.risk_bound(plan).value,
                "transferred_bound": control.risk_bound(plan, quantized=True).transfer().value,
            }
        )
    return rows


def _summary(
    pairs: int, runs: list[tuple[float, list[control.RiskBound]]], law: control.Ensemble
) -> dict[str, Any]:
    risks = np.array([risk for risk, _ in runs])
    values = np.array([[bound.value for bound in bounds] for _, bounds in runs])
    methods = [bound.method for bound in runs[0][1]]
    targets, weights = np.asarray(law.targets.points), np.asarray(law.weights)
    errors = (targets - np.average(targets, axis=0, weights=weights)) ** 2
    return {
        "pairs": pairs,
        "resamples": len(runs),
        "risk": np.median(risks),
        "constant_risk": np.average(errors.sum(axis=2).mean(axis=1), weights=weights),
        "ceiling": runs[0][1][0].ceiling,
        "bounds": dict(zip(methods, np.median(values, axis=0), strict=True)),
        "failures": dict(zip(methods, np.mean(values < risks[:, None], axis=0), strict=True)),
    }
