"""Point files, checkpoints, Hugging Face weights and Flax modules."""

# Names outside __all__ are shared with the packages above, and are not public.
# ruff: noqa: F401
from measureformer.io._checkpoints import load, save
from measureformer.io._flax import from_flax, to_flax
from measureformer.io._points import PointFile, read, read_matched
from measureformer.io._pretrained import (
    Output,
    Tokens,
    as_chat,
    commit,
    context_length,
    cutting_later,
    from_pretrained,
    grey_level,
    overlength,
    prepare_image,
    tokenize,
    whole_model,
)
from measureformer.io._text import read_text

__all__ = ["from_flax", "from_pretrained", "load", "read", "save", "to_flax", "tokenize"]
