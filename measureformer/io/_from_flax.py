"""Read Flax modules. NNX and Linen name their options alike, so one reader serves both."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from measureformer.core import MLP, Attention, Layer, Linear, Norm, Transformer
from measureformer.io._to_flax import LayerModule

_ACTIVATIONS = {
    jax.nn.relu: "relu",
    jax.nn.gelu: "gelu_tanh",
    jax.nn.silu: "silu",
    jnp.tanh: "tanh",
}
_PRODUCTS = [
    f"{place}dot_general{form}" for place in ("", "qkv_", "out_") for form in ("", "_cls")
] + ["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"]
_PROMOTIONS = (nnx.nn.dtypes.promote_dtype, linen.dtypes.promote_dtype)
_LAST_AXIS = (-1, (-1,), [-1])
_DROPOUTS = (nnx.Dropout, linen.Dropout)

# The values of each option under which a module computes what our layer does.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "attention_fn": (nnx.dot_product_attention, linen.dot_product_attention),
    "decode": (None, False),
    "normalize_qk": (False,),
    "batch_dims": ((), []),
    "batch_axis": ({},),
    "axis_name": (None,),
    **dict.fromkeys(("axis", "reduction_axes", "feature_axes"), _LAST_AXIS),
    **dict.fromkeys(("promote_dtype", "qkv_promote_dtype", "out_promote_dtype"), _PROMOTIONS),
    **dict.fromkeys(_PRODUCTS, (None, jax.lax.dot_general)),
}


def convert(module: Any, params: Any) -> Layer:
    """Return the layer for `module`, and warn of each way in which it differs; see `from_flax`."""
    _reader(module)
    conversion = _Conversion()
    layer = conversion.layer(_bound(module, params))
    for difference in dict.fromkeys(conversion.differences):
        warnings.warn(difference, stacklevel=3)
    return layer


class _Conversion:
    """One walk through a module, which notes the weights it has met and what it cannot keep."""

    def __init__(self) -> None:
        self.differences: list[str] = []
        self._met: set[Hashable] = set()

    def layer(self, module: Any) -> Layer:
        read = _reader(module)
        _require_plain(module, _PLAIN)
        return read(self, module)

    def unwrap(self, module: LayerModule) -> Layer:
        for name in module.names:
            self._meet(id(module.params[name]), module, name)
        return module.layer

    def attention(self, module: Any) -> Attention:
        self._note_dropout(module, "dropout_rate")
        parts = {name: self._projection(module, name) for name in ("query", "key", "value", "out")}
        layer = Attention(**parts)  # type: ignore[arg-type]
        _, heads, width = layer.query.weight.shape
        _require_match(module, "num_heads", heads)
        _require_match(module, "qkv_features", heads * width)
        _require_match(module, "out_features", layer.out.weight.shape[-1])
        if getattr(module, "force_fp32_for_softmax", False) and layer.key.weight.itemsize > 4:
            self.differences.append(
                "force_fp32_for_softmax rounds the attention weights to float32, but the layer "
                "keeps them in float64. Leave it out to compare the two."
            )
        return self._typed(module, layer)

    def dense(self, module: Any) -> Linear:
        layer = self._affine(module)
        if layer.weight.ndim != 2:
            raise ValueError(
                f"A kernel of shape {layer.weight.shape} does not map tokens to tokens; "
                "use one input axis and one output axis."
            )
        _require_match(module, "features", layer.weight.shape[1])
        return self._typed(module, layer)

    def norm(self, module: Any, *, rms: bool) -> Norm:
        bias = None if rms else self._optional(module, "bias")
        scale = self._optional(module, "scale")
        if scale is None and bias is not None:
            scale = jnp.ones_like(bias)
        elif scale is None and hasattr(module, "num_features"):
            scale = jnp.ones(module.num_features, module.param_dtype)
        elif scale is None:
            raise ValueError(
                "A Linen norm with no scale and no bias does not know its dimension. "
                f"Use mf.Norm(jnp.ones(d), eps={module.epsilon}, rms={rms})."
            )
        return self._typed(module, Norm(scale, bias, module.epsilon, rms))

    def sequence(self, module: Any) -> Transformer:
        steps: list[Any] = []
        for step in module.layers:
            if any(_is_plain(step, kind) for kind in _DROPOUTS):
                self._note_dropout(step, "rate")
            elif isinstance(step, nnx.Module | linen.Module):
                steps.append(self.layer(step))
            else:
                steps.append(_activation(step))
        return _chain(steps)

    def _projection(self, module: Any, name: str) -> Linear:
        if isinstance(module, linen.Module):
            return self._affine(module, name)
        # NNX keeps each projection as a module, which may have been changed or replaced.
        part = getattr(module, name)
        if not _is_plain(part, nnx.LinearGeneral):
            raise TypeError(
                f"Cannot convert a {type(module).__name__} whose {name} is a "
                f"{type(part).__name__}. Give it a plain nnx.LinearGeneral, or subclass mf.Layer."
            )
        options = _PLAIN | ({"axis": ((-2, -1),)} if name == "out" else {})
        _require_plain(part, options, f"{type(module).__name__}.{name}")
        return self._typed(part, self._affine(part))

    def _affine(self, module: Any, *path: str) -> Linear:
        return Linear(self._weight(module, *path, "kernel"), self._optional(module, *path, "bias"))

    def _optional(self, module: Any, *path: str) -> Any:
        # Linen obeys use_bias and use_scale; NNX uses whatever the module holds.
        if isinstance(module, linen.Module):
            is_used = getattr(module, f"use_{path[-1]}")
        else:
            is_used = getattr(module, path[-1]) is not None
        return self._weight(module, *path) if is_used else None

    def _weight(self, module: Any, *path: str) -> Any:
        if isinstance(module, nnx.Module):
            variable = getattr(module, path[-1])
            if isinstance(variable, nnx.Variable):
                self._meet(id(variable), module, path[-1])
            return variable[...]  # This runs a variable's hooks, as the module's call does.
        if module.scope is None:
            raise TypeError(
                f"A Linen {type(module).__name__} inside an NNX module needs its parameters: "
                "put module.bind(variables) in its place."
            )
        self._meet((id(module.scope.root), *module.path, *path), module, ".".join(path))
        return linen.meta.unbox(_look_up(module, path))

    def _meet(self, identity: Hashable, module: Any, name: str) -> None:
        if identity in self._met:
            self.differences.append(
                f"The {name} of a {type(module).__name__} is shared, and the layer holds a copy "
                "for each use. The outputs are the same, but training will untie the copies."
            )
        self._met.add(identity)

    def _note_dropout(self, module: Any, rate: str) -> None:
        if getattr(module, rate) > 0 and module.deterministic is False:
            self.differences.append(
                f"A {type(module).__name__} has {rate}={getattr(module, rate)} and "
                "deterministic=False, but the layer leaves dropout out, as at inference."
            )

    def _typed(self, module: Any, layer: Any) -> Any:
        """Widen the weights to the type that `module` computes in, or note that it rounds."""
        name = type(module).__name__
        for option in ("dtype", "preferred_element_type"):
            if getattr(module, option, None) is None:
                continue
            asked = jax.dtypes.canonicalize_dtype(getattr(module, option))
            if not jnp.issubdtype(asked, jnp.floating):
                raise ValueError(f"No layer matches a {name} with {option}={asked}; use a float.")
            sizes = [leaf.dtype.itemsize for leaf in jax.tree.leaves(layer)]
            if asked.itemsize < max(4, *sizes):
                self.differences.append(
                    f"A {name} with {option}={asked} rounds to that type, but the layer computes "
                    "in the common type of its weights and tokens, so the outputs differ by that "
                    f"rounding. Leave {option} out to compare the two."
                )
            else:
                layer = jax.tree.map(functools.partial(jnp.asarray, dtype=asked), layer)
        if _is_algorithm(getattr(module, "precision", None)):
            self.differences.append(
                f"A {name} has precision={module.precision}, but the layer follows "
                "jax.default_matmul_precision. Set that for the same rounding."
            )
        return layer


def _is_plain(module: Any, kind: type) -> bool:
    # A subclass with a call of its own, or its own way to fetch a weight, may compute anything.
    return isinstance(module, kind) and all(
        getattr(type(module), method, None) is getattr(kind, method, None)
        for method in ("__call__", "param")
    )


def _reader(module: Any) -> Callable[[_Conversion, Any], Layer]:
    for kind, reader in _READERS.items():
        if _is_plain(module, kind):
            return reader
    raise TypeError(
        f"Cannot convert a {type(module).__name__}. from_flax reads Flax's own attention, dense, "
        "LayerNorm, RMSNorm and Sequential modules: convert those inside it, and join them with "
        "mf.Residual and mf.Transformer."
    )


def _require_plain(module: Any, options: Mapping[str, Any], label: str | None = None) -> None:
    for option, allowed in options.items():
        if getattr(module, option, allowed[0]) not in allowed:
            raise ValueError(
                f"No layer matches a {label or type(module).__name__} with {option}="
                f"{getattr(module, option)!r}. Leave it at its default, or subclass mf.Layer."
            )


def _require_match(module: Any, option: str, found: int) -> None:
    """Raise if a Linen module states a size that its parameters do not have."""
    stated = getattr(module, option, None) if isinstance(module, linen.Module) else None
    if stated not in (None, found, (found,), [found]):
        raise ValueError(
            f"The module has {option}={stated}, but its parameters have {found}. "
            "Pass those of this very module."
        )


def _is_algorithm(precision: Any) -> bool:
    if isinstance(precision, str):
        return precision in jax.lax.DotAlgorithmPreset.__members__
    return isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)


def _bound(module: Any, params: Any) -> Any:
    """Return a module that holds its parameters. Flax then knows where each step's are."""
    if isinstance(module, nnx.Module):
        if params is not None:
            raise TypeError("An NNX module holds its own parameters; leave params out.")
        return module
    if params is None and module.scope is not None:
        return module
    if not isinstance(params, Mapping):
        raise TypeError(
            "A Linen module needs its parameters: from_flax(module, module.init(key, x)). "
            f"Got {type(params).__name__}."
        )
    params = params.get("params", params)
    return module.bind({"params": _by_position(module, params, params)})


def _by_position(module: Any, params: Any, outer: Any) -> Any:
    """File the named steps of a `Sequential` by position. `@compact` files them under a parent."""
    if not (isinstance(module, linen.Sequential) and isinstance(params, Mapping)):
        return params
    filed = dict(params)
    for index, step in enumerate(module.layers):
        if isinstance(step, linen.Module):
            is_named = step.name is not None and not step.name.startswith("layers_")
            own = params.get(f"layers_{index}", outer.get(step.name, {}) if is_named else {})
            if own := _by_position(step, own, outer):
                filed[f"layers_{index}"] = own
    return filed


def _look_up(module: Any, path: tuple[str, ...]) -> Any:
    params = module.scope.root.variables().get("params", {})
    for depth, name in enumerate((*module.path, *path)):
        if not isinstance(params, Mapping) or name not in params:
            found = list(params) if isinstance(params, Mapping) else []
            remedy = "Pass those of this very module, such as params['params']['Dense_0']."
            if depth < len(module.path) and name.startswith("layers_"):
                remedy = (
                    "If the Sequential was built inside @compact, Flax filed its steps under the "
                    "enclosing module. Pass that module's parameters and name each step as they "
                    "do, as in Dense(4, name='Dense_0')."
                )
            raise ValueError(f"The parameters hold {found}, but not {name!r}. {remedy}")
        params = params[name]
    return params


def _chain(steps: list[Any]) -> Transformer:
    """Join layers and the names of activations, each of which must end up inside an `MLP`."""
    layers: list[Any] = []
    for step in steps:
        layers.append(step)
        match layers[-3:]:
            case [Linear() as up, str(activation), Linear() as down]:
                layers[-3:] = [MLP(up, down, activation)]
            case [*_, str(activation), Linear() as down]:
                identity = Linear(jnp.eye(len(down.weight), dtype=down.weight.dtype))
                layers[-2:] = [MLP(identity, down, activation)]
    if loose := [layer for layer in layers if isinstance(layer, str)]:
        raise ValueError(f"A {loose[0]} must come just before a dense module, to form an mf.MLP.")
    return Transformer(*layers)


def _activation(function: Any) -> str:
    if type(function) is functools.partial and function.func is jax.nn.gelu and not function.args:
        return "gelu_tanh" if function.keywords.get("approximate", True) else "gelu"
    for known, name in _ACTIVATIONS.items():
        if function is known:
            return name
    raise ValueError(
        f"No layer matches {getattr(function, '__name__', function)} in a Sequential. "
        "The activations are jax.nn's relu, gelu, silu and tanh."
    )


_READERS: dict[Any, Callable[[_Conversion, Any], Layer]] = {
    LayerModule: _Conversion.unwrap,
    **dict.fromkeys(
        [nnx.MultiHeadAttention, linen.MultiHeadDotProductAttention, linen.SelfAttention],
        _Conversion.attention,
    ),
    **dict.fromkeys(
        [nnx.Linear, nnx.LinearGeneral, linen.Dense, linen.DenseGeneral], _Conversion.dense
    ),
    **dict.fromkeys(
        [nnx.LayerNorm, linen.LayerNorm], functools.partial(_Conversion.norm, rms=False)
    ),
    **dict.fromkeys([nnx.RMSNorm, linen.RMSNorm], functools.partial(_Conversion.norm, rms=True)),
    **dict.fromkeys([nnx.Sequential, linen.Sequential], _Conversion.sequence),
}
