"""Parse the command line, and turn a user's mistake into one message."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from measureformer.cli._generate import generate
from measureformer.cli._output import BoundExceeded, tell
from measureformer.cli._probe import probe
from measureformer.cli._study import study
from measureformer.cli._w1 import w1

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    That is 0, 1 if a witness exceeds its bound, 2 for a user's mistake, or 130 for Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a token's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _notice
            # Python warns of a dependency's source when it first compiles it.
            warnings.simplefilter("ignore", SyntaxWarning)
            tyro.extras.subcommand_cli_from_dict(
                {"probe": probe, "w1": w1, "generate": generate, "study": study},
                prog="measureformer",
                description="How far can a transformer's output move when its tokens do?",
                args=argv,
                config=(
                    tyro.conf.FlagCreatePairsOff,
                    tyro.conf.OmitArgPrefixes,
                    tyro.conf.DisallowNone,
                ),
            )
    except BoundExceeded as error:
        tell(f"measureformer: {error}")
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        tell(f"measureformer: {_explain(error)}")
        return 2
    except KeyboardInterrupt:
        print("measureformer: interrupted. Earlier results are as they were.", file=sys.stderr)
        return INTERRUPTED
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory. Use fewer points or tokens, or a smaller model."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _notice(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"notice: {message}")
