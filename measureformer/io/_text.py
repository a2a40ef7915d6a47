"""Turn bytes into text, for point files and for the texts that a model is probed on."""

import math
import os
import re
import warnings

from measureformer._base import read_within

_MAX_TEXT_BYTES = 16 * 2**20
# A table has too few words to tell a hundred code pages apart. The last two stand in for the
# others, in which labels come out wrong but numbers do not.
_ENCODINGS = "ascii utf_8 utf_16 utf_16_le utf_16_be utf_32 cp1252 latin_1 gb2312"


def decode(data: bytes) -> tuple[str, str]:
    """Return the text, with LF line ends, and the name of its encoding."""
    from charset_normalizer import from_bytes

    # The default threshold refuses text that is mostly digits and punctuation.
    match = from_bytes(data, cp_isolation=_ENCODINGS.split(), threshold=math.inf).best()
    assert match is not None  # Any bytes are Latin-1.
    return str(match).replace("\r\n", "\n").replace("\r", "\n"), match.encoding


def is_binary(text: str) -> bool:
    """Whether the start has more control characters than any text does."""
    head = text[:4096]
    return len(re.findall(r"[\x00-\x08\x0e-\x19]", head)) > 1 + len(head) / 32


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a text file, with a notice if it is not in Unicode."""
    text, encoding = decode(read_within(path, _MAX_TEXT_BYTES, "Pass an excerpt."))
    if is_binary(text):
        raise ValueError(f"{path} is not plain text. Save it as UTF-8 text.")
    if not encoding.startswith(("ascii", "utf_8")):
        warnings.warn(
            f"{path}: read as {encoding}, it starts {text[:60]!r}. If that is wrong, save it as "
            "UTF-8.",
            stacklevel=2,
        )
    return text
