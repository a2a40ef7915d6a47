"""The text, tables and figures of the gaussian-flow study."""

from typing import Any

import numpy as np

from measureformer import control
from measureformer._base import REFERENCE, WITNESSED, panels
from measureformer.results import Section, Table


def sections(results: dict[str, Any]) -> list[Section]:
    """Lay out the study's page."""
    return [_paths(results["paths"]), _quadrature(results["quadrature"])]


def _paths(paths: dict[str, Any]) -> Section:
    figure, axes = panels(len(paths), 2, width=3.6, height=3.0, height_ratios=[3, 2])
    for index, (name, path) in enumerate(paths.items()):
        plane, traces = axes[index], axes[index + len(paths)]
        gaussian, pole = _restored(path), float(path["blow_up_time"])
        for tokens, colour in (("first_tokens", REFERENCE), ("last_tokens", WITNESSED)):
            x, y = np.transpose(path[tokens])
            plane.scatter(x, y, s=2, color=colour, alpha=0.5, linewidth=0)
        gaussian.plot(plane)
        plane.set_title(f"{name}, to t = {path['times'][-1]:.3g}")

        spread = np.trace(gaussian.states.cov, axis1=1, axis2=2)
        traces.plot(gaussian.times, spread, color="C1", label="Gaussian")
        traces.plot(gaussian.times, path["token_traces"], "--", color=WITNESSED, label="tokens")
        if np.isfinite(pole):
            traces.axvline(pole, color=REFERENCE, linestyle=":", label="blow-up")
        traces.set(xlabel="time", ylabel="trace of the covariance", ylim=(0, None))
    axes[-1].legend()
    rows = [
        [name, path["times"][-1], path["covariance_error"], path["blow_up_time"]]
        for name, path in paths.items()
    ]
    return Section(
        "Mean paths and covariance ellipses",
        "The Gaussian's mean and its 2σ ellipses, over random tokens at the start (grey) and the "
        "end (blue). Finitely many tokens never blow up, since attention stays in their convex "
        "hull, so they fall behind the Gaussian as its blow-up nears. Under sharp attention they "
        "leave it even though it is stable.",
        Table(["case", "last time", "relative error of the tokens' covariance", "blow-up"], rows),
        figure,
    )


def _restored(path: dict[str, Any]) -> control.Flow:
    fields: dict[str, Any] = {name: np.asarray(path[name]) for name in ("times", "reached")}
    moments = {name: np.asarray(values) for name, values in path["states"].items()}
    fields["states"] = control.Gaussian._from_fields(moments)
    fields["blow_up_time"] = float(path["blow_up_time"])
    return control.Flow(**fields)


def _quadrature(cases: dict[str, Any]) -> Section:
    orders = [f"{order} × {order}" for order in cases["mild"]["errors"]]
    rows = [[name, case["sharpness"], *case["errors"].values()] for name, case in cases.items()]
    return Section(
        "Quadrature tokens against the Gaussian equations",
        "The largest error in an entry of the mean or covariance at t = 0.5. Attention from x "
        "looks ΣBx away from the mean. When B is large, that is past the outermost tokens, and "
        "a finer rule no longer helps.",
        Table(["B", "|Σ₀B|", *orders], rows),
    )
