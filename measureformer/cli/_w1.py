"""The `w1` command."""

from json import dumps
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import measureformer as mf
from measureformer.cli._tables import Tables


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
        a: A point file: .npy, .npz, or a text table.
        b: Another, of the same dimension.
        rtol: The widest that the bracket may be, relative to its upper end.
        json: Print the result as JSON.
        tables: How to read point files.
    """
    import jax

    with jax.enable_x64(True):
        mu, nu = tables.read(a), tables.read(b)
        dims = mu.points.shape[1], nu.points.shape[1]
        if dims[0] != dims[1]:
            raise ValueError(
                f"The dimensions differ: {a} has {dims[0]} coordinates and {b} has {dims[1]}. "
                "Choose the same ones in both with --columns."
            )
        result = mf.w1(mu, nu, rtol=rtol).to_dict()
    if json:
        print(dumps(result))
        return
    value, lower, upper = (float(result[key]) for key in ("value", "lower", "upper"))
    width = "" if result["converged"] else f", wider than the {rtol:g} asked for"
    print(f"W1 = {value:.6g}  (proven to lie in [{lower}, {upper}]{width})")
