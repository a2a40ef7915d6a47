"""Hashes that tell whether data, or a traced function, is the same as before."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


def digest(tree: Any) -> str:
    """Hash the shapes, types and values of a pytree's leaves."""
    sha = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        sha.update(f"{array.dtype}{array.shape}".encode())
        sha.update(array.tobytes())
    return sha.hexdigest()


def program_text(traced: jax.stages.Traced) -> str:
    """Return a text that changes with a function's code, and with every array it closes over."""
    text = traced.lower().as_text()
    # From jax 0.12, large constants become arguments, whose values the program does not show.
    return text + digest(list(_constants(traced.jaxpr))) if "jax.const" in text else text


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, ClosedJaxpr | Jaxpr):
                yield from _constants(parameter)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key, which NumPy cannot read."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
