"""The `w1` command."""

from json import dumps
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import measureformer as mf
from measureformer.cli._output import tell
from measureformer.cli._tables import Tables

# Two cores take about a minute over 10,000 points a side.
_PAIRS_A_MINUTE = 10**8


def w1(
    a: Annotated[Path, arg(metavar="A")],
    b: Annotated[Path, arg(metavar="B")],
    /,
    *,
    rtol: float = 1e-3,
    json: bool = False,
    tables: Tables = Tables(),
) -> None:
    """Print proven bounds on the W1 distance between two point files.

    Args:
        a: A point file: a table, an array, a mesh or a scan.
        b: Another, of the same dimension.
        rtol: The widest that the bracket may be, relative to its upper end.
        json: Print the result as JSON.
        tables: How to read point files.
    """
    import jax

    with jax.enable_x64(True):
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
        if dims[0] > 1:  # On a line, sorting does it.
            _tell_cost(len(mu.points) * len(nu.points))
        result = mf.w1(mu, nu, rtol=rtol).to_dict()
    if json:
        print(dumps(result))
        return
    value, lower, upper = (float(result[key]) for key in ("value", "lower", "upper"))
    width = "" if result["converged"] else f", wider than the {rtol:g} asked for"
    print(f"W1 = {value:.6g}  (proven to lie in [{lower}, {upper}]{width})")


def _tell_cost(pairs: int) -> None:
    minutes = pairs / _PAIRS_A_MINUTE
    if minutes >= 2:
        time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        tell(
            f"notice: these files make {pairs:,} pairs of points, which may take {time} or more on "
            "two cores. For a quicker answer, raise --rtol, reduce the clouds with "
            "mf.sampling.quantize, or take the lower bound of mf.sliced_w1."
        )
