"""The study of Gaussians under attention in continuous depth."""

from typing import Any

import jax
import numpy as np

from measureformer import control, sampling
from measureformer._base import require_seed, track, true_float64
from measureformer.core import Measure
from measureformer.results import Claim, Report
from measureformer.studies._gaussian_flow._sections import sections
from measureformer.studies._store import Directory, Scale, Store, at_scale

_SETTINGS: dict[str, dict[str, Any]] = {
    "smoke": {"tokens": 144, "orders": [12], "trials": 2},
    "default": {"tokens": 512, "orders": [8, 12, 16], "trials": 50},
    "full": {"tokens": 1024, "orders": [4, 8, 12, 16, 24], "trials": 500},
}

# The example that accompanies arXiv:2606.07600, and a mild B that is not symmetric.
_A = np.array([[1.0, -1.0], [0.0, 0.5]])
_B = np.array([[2.0, 1.0], [1.0, 2.0]])
_MEAN, _COV = np.array([-1.0, -1.0]), np.array([[0.4, 0.2], [0.2, 0.2]])
_GOAL = np.array([1.0, 2.0])
_SKEWED = np.array([[0.5, 0.4], [-0.2, 0.3]])
_EYE = np.eye(2)
_FRAMES = 41


def gaussian_flow(
    *, scale: Scale = "default", seed: int = 0, directory: Directory = None
) -> Report:
    """Compare flows of tokens with the Gaussian equations, and those with their closed forms.

    Args:
        scale: "smoke" takes seconds; "default" and "full" about a minute.
        seed: The source of the random tokens and of the random trials.
        directory: Where to keep finished parts, so that an interrupted run resumes.
    """
    require_seed(seed)
    settings, store = at_scale(scale, _SETTINGS), Store(directory)
    config = {"scale": scale, "seed": seed} | settings
    parts = {
        "paths": lambda: _paths(seed, settings["tokens"]),
        "quadrature": lambda: _quadrature(settings["orders"]),
        "closed_forms": lambda: _closed_forms(seed, settings["trials"]),
    }
    with true_float64():
        results = {name: store.get(name, config, parts[name]) for name in track(parts, "flows")}
        page = sections(results)
    return Report(
        name="gaussian-flow", config=config, results=results, claims=_claims(results), sections=page
    )


def _stable_field(strength: float) -> control.AttentionField:
    """Return the published example with A and B scaled, and its mean's rest point at the goal."""
    weights = {"A": strength * _A, "B": strength * _B, "V": -_EYE}
    cov = np.asarray(control.equilibrium(control.AttentionField(**weights)).cov)
    return control.AttentionField(**weights, b=-(strength * (_A - cov @ _B) - _EYE) @ _GOAL)


def _paths(seed: int, tokens: int) -> dict[str, Any]:
    start = control.Gaussian(_MEAN, _COV)
    cloud = sampling.gaussian(_MEAN, _COV)(jax.random.key(seed), tokens)
    exploding = control.AttentionField(A=0 * _A, B=_B / 4, V=_EYE, b=[3.0, 1.0])
    pole = float(control.flow(exploding, start, [0.0, 10.0]).blow_up_time)
    cases = {
        "stable": (_stable_field(0.25), 6.0),
        "stable, sharp attention": (_stable_field(1.0), 3.0),
        "blowing up": (exploding, 0.85 * pole),
    }
    paths = {name: _path(field, start, cloud, end) for name, (field, end) in cases.items()}
    paths["blowing up"]["blow_up_time"] = pole
    return paths


def _path(
    field: control.AttentionField, start: control.Gaussian, cloud: Measure, end: float
) -> dict[str, Any]:
    times = np.linspace(0, end, _FRAMES)
    gaussian = control.flow(field, start, times)
    points = np.asarray(control.flow(field, cloud, times, tolerance=1e-5).states.points)
    covs = np.array([np.cov(frame.T, bias=True) for frame in points])
    error = np.linalg.norm(covs[-1] - gaussian[-1].cov) / np.linalg.norm(gaussian[-1].cov)
    return gaussian.to_dict() | {
        "first_tokens": points[0].round(3),
        "last_tokens": points[-1].round(3),
        "token_traces": np.trace(covs, axis1=1, axis2=2),
        "covariance_error": error,
    }


def _quadrature(orders: list[int]) -> dict[str, Any]:
    start, times = control.Gaussian(_MEAN, _COV), [0.0, 0.5]
    rows = {}
    for name, B in {"mild": _SKEWED, "doubled": 2 * _SKEWED, "sharp": _B}.items():
        field = control.AttentionField(A=_A, B=B, V=-_EYE)
        expected = control.flow(field, start, times)[-1]
        rules = (sampling.quadrature(_MEAN, _COV, order=order) for order in orders)
        ends = (control.Gaussian.fit(control.flow(field, rule, times)[-1]) for rule in rules)
        rows[name] = {
            "sharpness": np.linalg.norm(_COV @ B, 2),
            "errors": {order: _gap(end, expected) for order, end in zip(orders, ends, strict=True)},
        }
    return rows


def _closed_forms(seed: int, trials: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)

    def random_gaussian() -> control.Gaussian:
        root = rng.normal(size=(2, 4))
        return control.Gaussian(rng.normal(size=2), root @ root.T / 4)

    blow_up, steering = [], []
    for _ in range(trials):
        start, target = random_gaussian(), random_gaussian()
        end = control.flow(control.steer(start, target), start, [0.0, 1.0])[-1]
        steering.append(_gap(end, target))

        # A positive diagonal gives B + Bᵀ a positive eigenvalue, so the covariance blows up.
        B = np.where(_EYE, rng.uniform(0.5, 1.5, (2, 2)), rng.normal(size=(2, 2)))
        pole = 1 / np.linalg.eigvals(np.asarray(start.cov) @ (B + B.T)).real.max()
        field = control.AttentionField(A=0 * _A, B=B, V=_EYE)
        found = control.flow(field, start, [0.0, 2 * pole]).blow_up_time
        blow_up.append(abs(float(found) - pole))

    stable = _stable_field(1.0)
    settled = control.flow(stable, control.Gaussian(_MEAN, _COV), [0.0, 40.0])[-1]
    return {
        "blow_up": float(np.max(blow_up)),
        "steering": float(np.max(steering)),
        "equilibrium": _gap(settled, control.equilibrium(stable)),
    }


def _gap(one: control.Gaussian, other: control.Gaussian) -> float:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return float(np.max([np.abs(np.subtract(a, b)).max() for a, b in pairs]))


def _claims(results: dict[str, Any]) -> list[Claim]:
    errors, quadrature = results["closed_forms"], results["quadrature"]
    return [
        Claim.check(
            "quadrature-error",
            "Under mild attention, 12 × 12 quadrature tokens follow the Gaussian equations.",
            quadrature["mild"]["errors"]["12"],
            source="arXiv:2606.07600",
            high=1e-7,
        ),
        Claim.check(
            "blow-up-error",
            "With A = 0 and V = I, the covariance blows up at 1 / λmax(Σ₀(B + Bᵀ)).",
            errors["blow_up"],
            high=1e-6,
        ),
        Claim.check(
            "equilibrium-error",
            "The stable flow settles at the equilibrium that a Lyapunov equation gives.",
            errors["equilibrium"],
            high=1e-6,
        ),
        Claim.check(
            "steering-error",
            "A constant field carries one Gaussian of full rank to any other in unit time.",
            errors["steering"],
            high=1e-6,
        ),
        Claim.check(
            "sharp-quadrature-error",
            "Under sharp attention, the error of the same 12 × 12 tokens.",
            quadrature["sharp"]["errors"]["12"],
        ),
    ]
