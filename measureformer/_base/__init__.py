"""What every package needs: checks, pytrees, results, printing, files, progress and figures."""

from measureformer._base._checks import (
    generator,
    require_key,
    require_not_negative,
    require_numbers,
    require_positive,
    require_seed,
    require_sizes,
)
from measureformer._base._digest import digest, is_key, program_text
from measureformer._base._figures import (
    FITTED,
    PROVEN,
    REFERENCE,
    WITNESSED,
    axes,
    literal,
    panels,
    png,
    tick_at,
)
from measureformer._base._files import (
    read_within,
    require_writable,
    write_atomically,
    write_together,
)
from measureformer._base._platform import float_limits, is_imitated, platform, true_float64
from measureformer._base._printing import as_numbers, as_shapes, printable
from measureformer._base._progress import stage, track
from measureformer._base._pytree import TAGS, Frozen, is_concrete, is_eager, keeps_float64, static
from measureformer._base._result import Result, plain
from measureformer._base._threads import side_by_side

__all__ = [
    "FITTED",
    "PROVEN",
    "REFERENCE",
    "TAGS",
    "WITNESSED",
    "Frozen",
    "Result",
    "as_numbers",
    "as_shapes",
    "axes",
    "digest",
    "float_limits",
    "generator",
    "is_concrete",
    "is_eager",
    "is_imitated",
    "is_key",
    "keeps_float64",
    "literal",
    "panels",
    "plain",
    "platform",
    "png",
    "printable",
    "program_text",
    "read_within",
    "require_key",
    "require_not_negative",
    "require_numbers",
    "require_positive",
    "require_seed",
    "require_sizes",
    "require_writable",
    "side_by_side",
    "stage",
    "static",
    "tick_at",
    "track",
    "true_float64",
    "write_atomically",
    "write_together",
]
