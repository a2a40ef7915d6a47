"""Call any map of measures in float64, compiling it as seldom as possible."""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import kernels
from measureformer._base import is_concrete, program_text, true_float64
from measureformer.core import Cloud, Layer, Measure, require_measure

Map = Callable[[Measure], Measure]
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MOST_FUNCTIONS = 16  # each keeps about 5 MiB of compiled code
_functions: list["_Function"] = []
_compiled: dict[Callable[..., Any], Callable[..., Any]] = {}


@contextlib.contextmanager
def precise() -> Iterator[None]:
    """Allow float64 and ask for full-precision products, inside this block only."""
    with true_float64(), jax.default_matmul_precision("highest"):
        yield


def with_dtype(tree: T, dtype: Any) -> T:
    """Cast the float arrays of a model or a measure. For float64, call this under `precise`."""

    def convert(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(leaf, dtype) if is_float else leaf

    return jax.tree.map(convert, tree)


def widen(mu: Measure) -> Measure:
    """Return `mu` in float64, with weights that sum to 1 in that precision."""
    mu = with_dtype(mu, jnp.float64)
    return Measure(mu.points, log_weights=mu.log_weights, positions=mu.positions)


def compiled(function: F, **options: Any) -> F:
    """`jax.jit`, for a function that takes `as_pytree(f)`. Its code is freed with those maps."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if function not in _compiled:
            # JAX keeps its caches for as long as the function that it was given lives.
            fresh = functools.wraps(function)(functools.partial(function))
            _compiled[function] = jax.jit(fresh, **options)
        return _compiled[function](*arguments)

    return cast(F, call)


def as_pytree(f: Map) -> Map:
    """Return `f` in a form that a compiled function can take as an argument.

    A layer's weights then stay arguments, so layers of one shape share a compilation. Any other
    callable shares that of an earlier one that computes the same, closed-over values included.
    """
    if not callable(f):
        raise TypeError(f"f must be a callable from Measure to Measure, not {type(f).__name__}.")
    if is_argument(f):
        return f
    for known in reversed(_functions):
        if known.adopt(f):
            return known
    if len(_functions) >= _MOST_FUNCTIONS:
        _functions.clear()
        _compiled.clear()
    _functions.append(_Function(f))
    return _functions[-1]


def is_argument(f: Map) -> bool:
    """Whether a compiled function can take `f` as it is. A Partial may hold what is no array."""
    if isinstance(f, jax.tree_util.Partial):
        arrays = jax.Array | np.ndarray | np.number | int | float
        return all(isinstance(leaf, arrays) for leaf in jax.tree.leaves(f))
    return isinstance(f, Layer)


class _Function:
    """A plain callable, with a digest of the program that it gave for each kind of input so far."""

    def __init__(self, f: Map) -> None:
        self._stand_for(f)
        self._digests: dict[_Signature, bytes | None] = {}

    def __call__(self, mu: Measure) -> Measure:
        if is_concrete(mu):
            return self._f(mu)
        signature = _Signature.of(mu)
        if signature not in self._digests:
            self._digests[signature] = signature.digest(self._traced)
        return self._traced(mu)

    def adopt(self, f: Map) -> bool:
        """Stand for `f` from now on, if all the code compiled so far is right for it too."""
        if self._origin != _origin(f) or None in self._digests.values():
            return False
        traced = _fresh_jit(f)
        try:
            same = all(each.digest(traced) == digest for each, digest in self._digests.items())
        except Exception:  # It need not take the inputs that an earlier function did.
            return False
        if same:
            self._stand_for(f)
        return same

    def _stand_for(self, f: Map) -> None:
        self._f, self._traced, self._origin = f, _fresh_jit(f), _origin(f)


# JAX's caches must not keep a function, and all that it closes over, alive.
jax.tree_util.register_pytree_node(
    _Function, lambda f: ((), weakref.ref(f)), lambda f, _: cast(_Function, f())
)


class _Signature(NamedTuple):
    """All that a trace depends on, apart from the function."""

    structure: Any
    arrays: tuple[jax.ShapeDtypeStruct, ...]
    x64: bool
    precision: str | None
    on_reference: bool

    @classmethod
    def of(cls, mu: Measure) -> "_Signature":
        leaves, structure = jax.tree.flatten(mu)
        arrays = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        settings = jax.enable_x64, jax.default_matmul_precision, kernels.reference
        return cls(structure, arrays, *(setting.value for setting in settings))

    def digest(self, traced: Any) -> bytes | None:
        """Hash the lowered program, or return None if that does not say all that it does."""
        with (
            jax.enable_x64(self.x64),
            jax.default_matmul_precision(self.precision),
            kernels.reference(self.on_reference),
        ):
            program = program_text(traced.trace(jax.tree.unflatten(self.structure, self.arrays)))
        return None if "callback" in program else hashlib.sha256(program.encode()).digest()


def _origin(f: Map) -> tuple[Any, int]:
    return getattr(f, "__code__", type(f)), threading.get_ident()


def _fresh_jit(f: Map) -> Any:
    """JAX would reuse an earlier trace of `f` itself, whatever has changed since."""
    return jax.jit(lambda mu: _with_own_constants(f, mu))


def _with_own_constants(f: Map, mu: Measure) -> Measure:
    """Trace `f(mu)` with copies of the NumPy arrays that it closes over.

    While a trace holds such an array, JAX gives it that trace's precision everywhere. A kept
    float64 trace would therefore break the caller's next float32 call of `f`.
    """
    program, image = jax.make_jaxpr(lambda mu: checked(f, mu), return_shape=True)(mu)
    constants = [each.copy() if isinstance(each, np.ndarray) else each for each in program.consts]
    leaves = jax.core.eval_jaxpr(program.jaxpr, constants, *jax.tree.leaves(mu))
    return jax.tree.unflatten(jax.tree.structure(image), leaves)


def checked(f: Map, mu: Measure) -> Measure:
    """Return `f(mu)`, raising unless it is a measure."""
    image = f(mu)
    require_measure(image, "What f returns")
    return image


apply = compiled(checked)
"""`checked`, compiled. Pass `as_pytree(f)`."""


def apply_reference(f: Map, mu: Measure) -> Measure:
    """`apply` on the reference kernel, so that a faster kernel never vouches for its own fault."""
    with kernels.reference(True):
        return apply(f, mu)


def support(image: Measure) -> Cloud:
    """Return an output of `f` on the host, without its padding. It may hold NaN."""
    cloud = Cloud.with_padding(image)
    return cloud.take(cloud.log_weights != -np.inf)


def finite_support(image: Measure) -> Cloud:
    """Return an output of `f` on the host, raising if it holds NaN or an infinity."""
    cloud = support(image)
    if not (np.isfinite(cloud.points).all() and np.isfinite(cloud.log_weights).all()):
        raise ValueError(
            "f returned NaN or an infinity, so its output is not finite. Check its weights, or "
            "rescale the points."
        )
    return cloud


class Calls:
    """Calls `f` compiled, once for each shape, or directly if it turns out to need real values."""

    def __init__(self, f: Map) -> None:
        self.f = as_pytree(f)
        self.traceable = True

    def __call__(self, mu: Measure) -> Measure:
        """Return f(μ)."""
        image = self._try(apply, mu)
        return checked(self.f, mu) if image is None else image

    def on_reference(self, mu: Measure) -> Measure:
        """Return f(μ) on the reference kernel, as `apply_reference` does."""
        with kernels.reference(True):
            return self(mu)

    def each(self, batch: Cloud) -> Cloud:
        """Return the image of every cloud in a batch, padded to one size."""
        images = self._try(_apply_to_each, batch.points, batch.log_weights)
        if images is not None:
            return Cloud.with_padding(images)
        clouds = [
            Cloud.with_padding(self(Measure(points, log_weights=log_weights)))
            for points, log_weights in zip(batch.points, batch.log_weights, strict=True)
        ]
        n = max(map(len, clouds))
        return Cloud(
            np.stack([np.pad(c.points, ((0, n - len(c)), (0, 0)), mode="edge") for c in clouds]),
            np.stack([np.r_[c.log_weights, np.full(n - len(c), -np.inf)] for c in clouds]),
        )

    def _try(self, function: Callable[..., Measure], *arguments: Any) -> Measure | None:
        if self.traceable:
            try:
                return function(self.f, *arguments)
            except Exception:
                # Code that reads a tracer can fail in any way. A real fault in f comes up again,
                # with a plainer traceback, in the direct call.
                self.traceable = False
        return None


@compiled
def _apply_to_each(f: Map, points: jax.Array, log_weights: jax.Array) -> Measure:
    return jax.vmap(lambda x, logs: checked(f, Measure(x, log_weights=logs)))(points, log_weights)
