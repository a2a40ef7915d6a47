"""The `w1` command."""

from __future__ import annotations

import io
from json import dumps
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import measureformer as mf
from measureformer.cli._cache import compilation_cache
from measureformer.cli._output import announce, tell
from measureformer.cli._tables import Tables

# Past this many pairs of points, a bracket narrower than this takes minutes or more.
_MANY_PAIRS, _QUICK_RTOL = 10**9, 0.02


def w1(
    a: Annotated[Path, arg(metavar="A")],
    b: Annotated[Path, arg(metavar="B")],
    /,
    *,
    rtol: float = 1e-3,
    w2: bool = False,
    plan: Annotated[Path | None, arg(metavar="FILE")] = None,
    json: bool = False,
    no_cache: bool = False,
    tables: Tables = Tables(),
) -> None:
    """Print proven bounds on the W1 distance between two point files.

    Args:
        a: A point file: a table, an array, a mesh or a scan.
        b: Another, of the same dimension.
        rtol: The widest that the bracket may be, relative to its upper end.
        w2: Bound the W2 distance instead.
        plan: Write the moves to this CSV file: a row of A, a row of B, and the mass between them.
        json: Print the result as JSON.
        no_cache: Neither read nor keep compiled programs in your cache folder.
        tables: How to read point files.
    """
    from measureformer._base import true_float64

    if plan is not None:
        _require_place(plan, a, b)
    with true_float64(), compilation_cache(enabled=not no_cache):
        mu, nu = _read(a, b, tables)
        _tell_if_long(mu, nu, rtol)
        if plan is None:
            _print((mf.w2 if w2 else mf.w1)(mu, nu, rtol=rtol), rtol, w2=w2, json=json)
            return
        coupling = mf.coupling(mu, nu, metric="w2" if w2 else "w1", rtol=rtol)
        _print(coupling.bracket, rtol, w2=w2, json=json)
    _write(coupling, plan)
    if not json:
        announce(f"Wrote {len(coupling.masses):,} moves to {plan}.")


def _require_place(plan: Path, *inputs: Path) -> None:
    from measureformer._base import require_writable

    if plan.exists() and any(map(plan.samefile, inputs)):
        raise ValueError(f"--plan would replace the point file {plan}. Choose another name.")
    require_writable(plan.parent, plan.name)


def _read(a: Path, b: Path, tables: Tables) -> tuple[mf.Measure, mf.Measure]:
    files = tables.read(a, b)
    mu, nu = (file.measure for file in files)
    dims = mu.points.shape[1], nu.points.shape[1]
    if dims[0] != dims[1]:
        raise ValueError(
            f"The dimensions differ: {a} has {dims[0]} coordinates and {b} has {dims[1]}. "
            "Choose the same ones in both with --columns."
        )
    for file in files:
        tell(str(file))
    return mu, nu


def _tell_if_long(mu: mf.Measure, nu: mf.Measure, rtol: float) -> None:
    (n, dim), m = mu.points.shape, len(nu.points)
    if dim > 1 and n * m > _MANY_PAIRS and rtol < _QUICK_RTOL:  # on a line, sorting does it
        tell(
            f"notice: these files make {n * m:,} pairs of points, so a bracket of {rtol:g} may "
            f"take many minutes. --rtol {_QUICK_RTOL:g} answers much sooner."
        )


def _print(bracket: mf.Bracket, rtol: float, *, w2: bool, json: bool) -> None:
    result = bracket.to_dict()
    value, lower, upper = (float(result[key]) for key in ("value", "lower", "upper"))
    width = "" if result["converged"] else f", wider than the {rtol:g} asked for"
    sentence = f"W{2 if w2 else 1} = {value:.6g}  (proven to lie in [{lower}, {upper}]{width})"
    announce(dumps(result) if json else sentence)


def _write(coupling: mf.transport.Coupling, path: Path) -> None:
    import numpy as np

    from measureformer._base import write_atomically

    table = io.BytesIO()
    moves = np.c_[coupling.rows, coupling.columns, coupling.masses]
    np.savetxt(table, moves, "%d,%d,%.17g", header="a,b,mass", comments="")
    write_atomically(path, table.getvalue())
