"""The tensors in a model's safetensors files, and the layers that hold them."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any, Self

import numpy as np

from measureformer.core import Linear, Norm, TiedHead
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_json

Shape = tuple[int, ...]

_PREFIX = re.compile(r"^(bert|dinov2|distilbert|gpt_neox|model|mpnet|roberta|transformer|vit)\.")
_FLOATS = ("F16", "BF16", "F32", "F64")


class Weights(contextlib.ExitStack):
    """Open weight files. Each tensor is taken once, so that those left over can be refused."""

    def __init__(self, source: Source, paths: list[Path], dtype: np.dtype) -> None:
        super().__init__()
        self.source, self.dtype, self._paths = source, dtype, paths
        self._unread: dict[str, tuple[Any, str]] = {}

    def __enter__(self) -> Self:
        import safetensors

        for path in self._paths:
            try:
                file = self.enter_context(safetensors.safe_open(path, "numpy"))
            except safetensors.SafetensorError as error:
                self.close()
                raise ValueError(
                    f"{path} is truncated or not a safetensors file ({error!s:.200}); "
                    "fetch it again."
                ) from error
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                if _canonical(key) in self._unread:
                    self.close()
                    raise ValueError(f"The weights hold {_canonical(key)} twice; keep one copy.")
                self._unread[_canonical(key)] = file, key
        return self

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def rename(self, pattern: str, replacement: str) -> None:
        """Give tensors another name. One whose new name is taken is left over, to be refused."""
        for name in list(self._unread):
            if (new := re.sub(pattern, replacement, name)) not in self:
                self._unread[new] = self._unread.pop(name)

    def tie(self, name: str, twin: str) -> None:
        """Let `twin` stand in for `name`, since a file may hold tied weights under either."""
        self.rename(f"^{re.escape(twin)}$", name)

    def take(self, name: str, *shape: int | None) -> Any:
        """Return a NumPy array of the given shape, in which None stands for any size."""
        if name not in self._unread:
            raise ValueError(
                f"The weights lack {name}, which config.json calls for. "
                "Check that both come from the same model."
            )
        file, key = self._unread.pop(name)
        header = file.get_slice(key)
        found, stored = header.get_shape(), header.get_dtype()
        sizes = zip(found, shape, strict=False)
        if len(found) != len(shape) or any(wanted not in (None, size) for size, wanted in sizes):
            raise ValueError(
                f"{key} has shape {found}, but config.json calls for {list(shape)}. "
                "Check that both come from the same model."
            )
        if stored not in _FLOATS:
            raise ValueError(f"{key} is stored as {stored}; use the model's unquantized weights.")
        with np.errstate(over="ignore"):
            tensor = file.get_tensor(key).astype(self.dtype, copy=False)
        if not np.isfinite(tensor).all():
            raise ValueError(
                f"{key} holds a value that is NaN or infinite in {self.dtype}. "
                "Fetch the weights again, or ask for a wider dtype."
            )
        return tensor

    def linear(self, name: str, inputs: Shape, outputs: Shape, *, bias: bool = True) -> Linear:
        """Take a `torch.nn.Linear`, which is stored outputs first, with its heads flattened."""
        weight = self.take(f"{name}.weight", math.prod(outputs), math.prod(inputs))
        offset = self.take(f"{name}.bias", math.prod(outputs)).reshape(outputs) if bias else None
        return Linear(weight.T.reshape(inputs + outputs), offset)

    def scores(self, name: str, dim: int, *, bias: bool = True) -> Linear:
        """Take a classifier's last layer, which has any number of outputs."""
        weight = self.take(f"{name}.weight", None, dim)
        return Linear(weight.T, self.take(f"{name}.bias", len(weight)) if bias else None)

    def norm(self, name: str, dim: int, eps: float, *, rms: bool = False) -> Norm:
        """Take a LayerNorm, or an RMSNorm, which has no bias."""
        scale = self.take(f"{name}.weight", dim)
        bias = None if rms else self.take(f"{name}.bias", dim)
        return Norm(scale, bias, eps, rms)

    def language_head(self, tokens: Any, *, tied: bool) -> Linear | TiedHead | None:
        """Take the head that scores the next token, given the embedding matrix."""
        if "lm_head.weight" not in self:
            return TiedHead() if tied else None
        weight = self.take("lm_head.weight", *tokens.shape)
        return TiedHead() if tied and np.array_equal(weight, tokens) else Linear(weight.T)

    def refuse_unread(self, skipped: str) -> None:
        """Refuse any tensor that was not taken, unless its name matches the pattern `skipped`."""
        keys = [key for name, (_, key) in self._unread.items() if not re.fullmatch(skipped, name)]
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(
                f"The weights hold {', '.join(keys[:3])}{more}, which the architecture in "
                "config.json has no place for. Loading without them would give another model."
            )


def _canonical(key: str) -> str:
    name = _PREFIX.sub("", key)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def weight_files(source: Source, config: Config) -> list[Path]:
    """Return the files that hold a model's tensors."""
    named = config.get("transformers_weights")
    if named is None:
        found = source.find("model.safetensors", "model.safetensors.index.json")
    elif is_inside(named) and named.endswith((".safetensors", ".safetensors.index.json")):
        found = source.require(named)
    else:
        reason = "it must name a safetensors file, or its index, in the model's folder"
        raise config.refusal("transformers_weights", reason)
    if found is None:
        raise source.missing(
            "model.safetensors",
            "Pickled weights (.bin) are never read; save the model again with save_pretrained.",
        )
    if found.suffix == ".safetensors":
        return [found]
    files = read_json(found).get("weight_map")
    if not isinstance(files, dict) or not all(map(is_inside, files.values())):
        raise ValueError(f"weight_map in {found} must map each tensor to a file in that folder.")
    return [source.require(file) for file in sorted(set(files.values()))]


def is_inside(file: Any) -> bool:
    """Whether `file` is a path that stays within the model's folder."""
    if not isinstance(file, str) or len(file) > 255:
        return False
    return not Path(file).anchor and ".." not in Path(file).parts
