"""`mf.w1` against POT's exact solver, ott-jax tuned to the same accuracy, and geomloss.

Every time includes the cost matrix. Our error is the bracket's relative width, or infinity if the
bracket misses the exact value; a peer's is its relative distance from that value.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import measureformer as mf
from benchmarks.harness import Contender, Row, compiled, missing, race

KINDS = ("Gaussian", "clustered", "heavy-tailed")
TARGETS = {1e-2: 5.0, 1e-3: 3.0}  # tolerance: speed-up over POT
LOW_DIM_TARGETS = {1e-2: 10.0, 1e-3: 7.0}  # the same at n = 4,096 and d = 3
# Kind, n, d, tolerance, and the time to stay under, in POT's solves of 4,096 points.
LARGE = (
    ("Gaussian", 32_768, 8, 0.03, 2),
    ("one law", 65_536, 3, 0.01, 5),
    ("Gaussian", 10**6, 2, 0.005, 2),
    ("Gaussian", 10**6, 3, 0.03, 4),
)

Pair = tuple[mf.Measure, mf.Measure]


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows of the suite."""
    for n in (1024,) if quick else (1024, 4096):
        for dim in (3, 64):
            for kind in KINDS:
                with_ott = n == 1024 and kind == "Gaussian" and (dim == 64 or not quick)
                yield from one_problem(kind, n, dim, 3 if n == 1024 else 0, with_ott)
    if not quick:
        yield _against_geomloss()
    for dim in (3,) if quick else (3, 64):
        yield _many_problems(dim)
    for n in (1024,) if quick else (1024, 4096):
        yield _small_displacement(n)
    for case in LARGE[:1] if quick else LARGE:
        yield _large(*case)
    yield _first_call()


def clouds(kind: str, n: int, dim: int, seed: int = 0) -> Pair:
    """Two float32 clouds with Dirichlet(4) weights.

    Gaussian: N(0, I) against 1.2 N(0, I), shifted by 0.85. Heavy-tailed: the same with Student's t
    of 3 degrees of freedom. Clustered: two samples of eight clusters of width 0.5, whose centres
    are N(0, 16 I). One law: two samples of N(0, I).
    """
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(2, n, dim))
    if kind == "clustered":
        centres = 4 * generator.normal(size=(8, dim))
        x, y = (centres[generator.integers(8, size=n)] + 0.5 * noise for noise in (x, y))
    elif kind != "one law":
        if kind == "heavy-tailed":
            x, y = (noise / np.sqrt(generator.chisquare(3, (n, 1)) / 3) for noise in (x, y))
        y = 1.2 * y + 0.85 / np.sqrt(dim)
    a, b = generator.dirichlet(np.full(n, 4.0), size=2)
    return mf.Measure(x.astype(np.float32), a), mf.Measure(y.astype(np.float32), b)


def one_problem(kind: str, n: int, dim: int, rounds: int, with_ott: bool) -> Iterator[Row]:
    """One pair of clouds, at each tolerance."""
    pair = clouds(kind, n, dim)
    exact = float(mf.w1(*pair, method="exact").value)
    for rtol, target in (LOW_DIM_TARGETS if (n, dim) == (4096, 3) else TARGETS).items():
        function, seconds = _program(n, dim, rtol)
        call = functools.partial(function, *pair)
        contenders = {
            "ours": Contender(call, functools.partial(_width, exact), rtol, seconds),
            "POT": _pot([pair], exact),
        }
        if with_ott:
            contenders["ott-jax"] = _tuned_ott(pair, exact, rtol)
        yield race(
            f"w1 to {100 * rtol:g}%, {kind}, n = {n:,}, d = {dim}",
            contenders,
            rounds=rounds,
            targets={"POT": target},
            n=n,
            series=f"w1 to 1%, Gaussian, d = {dim}" if (kind, rtol) == (KINDS[0], 1e-2) else None,
        )


@functools.cache
def _program(n: int, dim: int, rtol: float) -> tuple[Any, float | None]:
    """One compiled `w1` for every cloud of this shape, and its compile time."""
    function = jax.jit(lambda mu, nu: mf.w1(mu, nu, rtol=rtol))
    arguments = clouds("Gaussian", n, dim)
    seconds = compiled(function, *arguments).compile_seconds
    jax.block_until_ready(function(*arguments))
    return function, seconds


def _against_geomloss() -> Row:
    """Its multiscale Sinkhorn solver gives no bracket, so its error is recorded and not judged."""
    pair = clouds("Gaussian", 4096, 3)
    exact = float(mf.w1(*pair, method="exact").value)
    call = functools.partial(_program(4096, 3, 1e-2)[0], *pair)
    contenders = {
        "ours": Contender(call, functools.partial(_width, exact), 1e-2),
        "geomloss": _geomloss(pair, exact),
    }
    row = race("w1 to 1% beside geomloss, Gaussian, n = 4,096, d = 3", contenders, rounds=1)
    if "geomloss" in row.timings:
        row.notes["geomloss's error"] = row.timings["geomloss"].error
    return row


def _many_problems(dim: int) -> Row:
    pairs = [clouds("Gaussian", 128, dim, seed) for seed in range(256)]
    exact = np.array([mf.w1(*pair, method="exact").value for pair in pairs], np.float64)
    batch = jax.tree.map(lambda *leaves: jax.numpy.asarray(np.stack(leaves)), *pairs)

    def solve(batch: Pair) -> mf.Bracket:
        return jax.lax.map(lambda pair: mf.w1(*pair, rtol=1e-2), batch)

    ours = compiled(solve, batch, error=functools.partial(_width, exact), tolerance=1e-2)
    contenders = {"ours": ours, "POT": _pot(pairs, exact)}
    return race(f"256 x w1 to 1%, n = 128, d = {dim}", contenders, rounds=3, targets={"POT": 3})


def _small_displacement(n: int) -> Row:
    mu, _ = clouds("Gaussian", n, 3)
    noise = np.random.default_rng(1).normal(size=(n, 3)).astype(np.float32)
    pair = mu, mu.replace(points=mu.points + 1e-3 * noise)
    exact = float(mf.w1(*pair, method="exact").value)

    def solve(mu: mf.Measure, points: jax.Array) -> mf.Bracket:
        return mf.w1(mu, mu.replace(points=points))  # so that the weights are known to be the same

    error = functools.partial(_width, exact)
    ours = compiled(solve, mu, pair[1].points, error=error, tolerance=1e-3)
    work = f"w1 to 0.1%, a cloud and its displacement by 0.001, n = {n:,}, d = 3"
    return race(work, {"ours": ours, "POT": _pot([pair], exact)}, rounds=3, targets={"POT": 20})


def _large(kind: str, n: int, dim: int, rtol: float, allowed: float) -> Row:
    """Too large for an exact reference, so only the width is checked. POT does a smaller one."""
    pair, small = clouds(kind, n, dim), clouds("Gaussian", 4096, 3)
    call = functools.partial(mf.w1, *pair, rtol=rtol)
    contenders = {
        "ours": Contender(call, lambda out: _width(out.value, out), rtol),
        "POT at 4,096": _pot([small], float(mf.w1(*small, method="exact").value)),
    }
    work = f"w1 to {100 * rtol:g}%, {kind}, n = {n:,}, d = {dim}"
    return race(work, contenders, rounds=0, targets={"POT at 4,096": 1 / allowed})


def _first_call() -> Row:
    """Whole scripts, with their imports. POT is spared the array libraries that it would load."""
    points = "import numpy as np; x, y = np.random.default_rng(0).normal(size=(2, 1024, 3)); y += 1"
    scripts = {
        "ours": "import measureformer as mf; print(mf.w1(mf.Measure(x), mf.Measure(y)).value)",
        "POT": "import ot; print(ot.emd2([], [], ot.dist(x, y, 'euclidean'), numItermax=10**9))",
    }
    spared = {f"POT_BACKEND_DISABLE_{name}": "1" for name in ("PYTORCH", "JAX", "TENSORFLOW")}

    def run_script(name: str) -> float:
        command = [sys.executable, "-c", f"{points}; {scripts[name]}"]
        return float(subprocess.check_output(command, env=os.environ | spared))

    error = functools.partial(_miss, run_script("POT"))
    contenders = {
        name: Contender(functools.partial(run_script, name), error, 1e-3) for name in scripts
    }
    work = "The first w1 of a new process, n = 1,024, d = 3"
    return race(work, contenders, rounds=3, targets={"POT": 1})


def _width(exact: Any, bracket: mf.Bracket) -> float:
    lower, upper = np.asarray(bracket.lower, np.float64), np.asarray(bracket.upper, np.float64)
    if not np.all((lower <= exact) & (exact <= upper)):
        return np.inf
    return float(np.max(1 - lower / upper))


def _miss(exact: Any, value: Any) -> float:
    return float(np.max(np.abs(np.asarray(value, np.float64) / exact - 1)))


def _pot(pairs: list[Pair], exact: Any) -> Contender | str:
    if reason := missing("ot"):
        return reason
    import ot
    from scipy.spatial.distance import cdist

    def arrays(mu: mf.Measure) -> tuple[np.ndarray, np.ndarray]:
        weights = np.exp(np.asarray(mu.log_weights, np.float64))
        return np.asarray(mu.points, np.float64), weights / weights.sum()

    problems = [(*arrays(mu), *arrays(nu)) for mu, nu in pairs]

    def solve() -> list[float]:
        return [ot.emd2(a, b, cdist(x, y), numItermax=10**9) for x, a, y, b in problems]

    return Contender(solve, functools.partial(_miss, exact), 1e-6)


def _geomloss(pair: Pair, exact: float) -> Contender | str:
    if reason := missing("geomloss") or missing("pykeops"):
        return reason
    import torch
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", p=1, blur=0.01, scaling=0.9, debias=False, backend="multiscale")
    arrays = [torch.tensor(np.asarray(x)) for mu in pair for x in (mu.weights, mu.points)]
    return Contender(lambda: float(loss(*arrays)), functools.partial(_miss, exact))


def _tuned_ott(pair: Pair, exact: float, rtol: float) -> Contender | str:
    """ott-jax's plan cost at the largest ε that is accurate enough, chosen knowing the answer."""
    if reason := missing("ott"):
        return reason
    for epsilon in exact * 0.1 * 0.6 ** np.arange(11):
        call = functools.partial(_ott_cost, *pair, np.float32(epsilon))
        if _miss(exact, call()) <= rtol:
            return Contender(call, functools.partial(_miss, exact), rtol)
    return "no ε reached this accuracy within 1,000 iterations"


@jax.jit
def _ott_cost(mu: mf.Measure, nu: mf.Measure, epsilon: jax.Array) -> jax.Array:
    from ott.geometry import costs, epsilon_scheduler, geometry
    from ott.solvers import linear

    matrix = costs.Euclidean().all_pairs(mu.points, nu.points)
    schedule = epsilon_scheduler.Epsilon(epsilon, init=16.0, decay=0.8)
    problem = geometry.Geometry(matrix, epsilon=schedule)
    return linear.solve(problem, mu.weights, nu.weights, max_iterations=1000).primal_cost
