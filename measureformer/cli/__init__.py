"""The `measureformer` command: parse, call one public function, print.

JAX and the other packages are imported only once a command runs, so that `--help` answers at once.
"""

from measureformer.cli._main import INTERRUPTED as INTERRUPTED
from measureformer.cli._main import main

__all__ = ["main"]
