"""Large problems against closed forms, and each solver for them against POT on small ones."""

import functools
import io
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import measureformer as mf
from measureformer._base import _progress
from measureformer.transport import _multiscale, _simplex
from tests.transport.references import arrays, assert_holds, assert_optimal, emd, random_pair

DISTANCES = {1: mf.w1, 2: mf.w2}
LIMITS = {
    "simplex": {},
    "scaling": {
        (_multiscale, "_SCALING_ATOMS"): 0,
        (_simplex, "MAX_PAIRS"): 0,
        (_multiscale, "_SIMPLEX_PAIRS"): 0,
    },
    "cells": {(_multiscale, "FINEST"): 128},
}


def limit(patch, solver):
    """Makes a small problem take the way of a large one."""
    patch.setattr(_multiscale, "DENSE_PAIRS", 32**2)
    patch.setattr(_multiscale, "_COARSEST", 32)
    for (module, name), value in LIMITS[solver].items():
        patch.setattr(module, name, value)


@st.composite
def awkward_pairs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dim, sizes = draw(st.sampled_from([2, 3, 20])), draw(st.sampled_from([(230, 230), (420, 9)]))
    x, y = (rng.standard_t(draw(st.sampled_from([1, 30])), size=(n, dim)) for n in sizes)
    change = draw(st.sampled_from(["shift", "lattice", "repeats", "nudge", "share"]))
    if change == "lattice":
        x, y = (2 * x).round(), (2 * y).round()
    elif change == "repeats":
        x[::2], y[::3] = x[0], y[0]
    else:
        y = {"shift": y + 3, "nudge": x[: len(y)] + 1e-6 * y, "share": x[: len(y)]}[change]
    unit, offset = draw(st.sampled_from([2.0**-400, 1, 2.0**400])), draw(st.sampled_from([0, 1e6]))
    a, b = (np.exp(draw(st.sampled_from([0, 1, 100])) * rng.normal(size=n)) for n in sizes)
    return x + offset, a, y + offset, b, unit


@pytest.mark.filterwarnings("ignore:For .* atoms the bracket closed")
@pytest.mark.parametrize("solver", LIMITS)
@settings(max_examples=25)
@given(problem=awkward_pairs(), power=st.sampled_from([1, 2]))
def test_any_weights_repeats_and_offsets(solver, problem, power, x64):
    x, a, y, b, unit = problem
    mu, nu = mf.Measure(unit * x, a), mf.Measure(unit * y, b)
    with pytest.MonkeyPatch.context() as patch:
        limit(patch, solver)
        plan = mf.coupling(mu, nu, metric=f"w{power}", rtol=0.02)
        brackets = DISTANCES[power](mu, nu, rtol=0.02), plan.bracket
    cost, noise = emd(x, a, y, b, power) ** power, 1e-12 * np.ptp(np.vstack([x, y])) ** power
    for bracket in brackets:
        lower, upper = (float(end / unit) ** power for end in (bracket.lower, bracket.upper))
        assert lower - noise <= cost <= upper + noise
        assert bracket.converged or solver != "simplex" or cost < 1e3 * noise
    assert_optimal(plan, (unit * x, a), (unit * y, b))


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("kind", ["normal", "heavy"])
def test_scaling_alone_meets_the_tolerance(kind, power, monkeypatch):
    limit(monkeypatch, "scaling")
    mu, nu = random_pair(kind, 700, 610, 3)
    assert_holds(DISTANCES[power](mu, nu, rtol=5e-3), emd(*arrays(mu), *arrays(nu), power), 5e-3)


def test_the_simplex_takes_over_where_scaling_stalls(monkeypatch):
    mu, nu = random_pair("clustered", 700, 610, 3)
    limit(monkeypatch, "scaling")
    with pytest.warns(UserWarning, match="not rtol"):
        assert_holds(mf.w2(mu, nu, rtol=5e-3), value := emd(*arrays(mu), *arrays(nu), 2))
    monkeypatch.setattr(_multiscale, "_SIMPLEX_PAIRS", 700 * 610)
    assert_holds(mf.w2(mu, nu, rtol=5e-3), value, 5e-3)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("scale", [1.0, 1.5], ids=["translation", "dilation"])
def test_past_the_simplex_against_closed_forms(scale, power, x64):
    """Both maps are gradients of convex functions, and move each point along its own ray."""
    rng = np.random.default_rng(0)
    x, a, order = rng.normal(size=(20_000, 2)), rng.random(20_000), rng.permutation(20_000)
    y = scale * x + [0.6, 0.8]
    value = np.average(np.linalg.norm(y - x, axis=1) ** power, weights=a) ** (1 / power)
    mu, nu = mf.Measure(x, a), mf.Measure(y[order], a[order])
    distance = jax.jit(lambda mu, nu: DISTANCES[power](mu, nu, rtol=0.01))
    assert_holds(distance(mu, nu), value, 0.01)


@pytest.mark.parametrize("power", [1, 2])
def test_a_small_translation_needs_no_solver(power, monkeypatch, x64):
    monkeypatch.setattr(_multiscale, "solve", None)
    mu = mf.Measure(np.random.default_rng(0).normal(size=(50_000, 3)))
    nu = mu.replace(points=mu.points + np.array([[0, 0.03, 0.04]]))
    assert_holds(DISTANCES[power](mu, nu), 0.05, 1e-3)


def test_a_bracket_that_stays_wide_is_announced(monkeypatch):
    limit(monkeypatch, "cells")
    monkeypatch.setattr(_simplex, "MAX_PAIRS", 128**2)
    mu, nu = random_pair("normal", 400, 400, 3)
    for solve in mf.w1, mf.w2, lambda *both: mf.coupling(*both).bracket:
        with pytest.warns(UserWarning, match=r"400 and 400 atoms .* not rtol=0.001") as caught:
            assert not solve(mu, nu).converged
        assert caught[0].filename == __file__


def test_a_long_solve_shows_its_progress_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(_progress, "_display", functools.cache(_progress._display.__wrapped__))
    pair = random_pair("normal", 300, 300, 2)
    mf.w1(*pair)
    assert not terminal.getvalue()
    monkeypatch.setattr(_multiscale, "_SHOWN_PAIRS", 0)
    mf.w1(*pair)
    assert "Transport between 300 and 300 points" in terminal.getvalue()
