"""The Hölder exponent that given pairs of measures show."""

import math
from collections.abc import Iterable

import numpy as np

from measureformer import kernels
from measureformer.core import Cloud, require_measure
from measureformer.probes import _rounding
from measureformer.probes._checks import require_host_map
from measureformer.probes._distance import Pair, by_position
from measureformer.probes._log_transport import log_bracket, log_lower
from measureformer.probes._maps import Calls, Map, precise, support, widen
from measureformer.probes._scaling import Scaling, fit_line, slope_interval


def modulus(f: Map, pairs: Iterable[Pair]) -> Scaling:
    """Fit W1(f(μ), f(ν)) ≈ C · W1(μ, ν)^γ over given pairs.

    Each pair's ratio is witnessed: a coupling bounds the inputs' distance from above, and a test
    function bounds the outputs' from below, after allowing for the rounding measured in `f`. Both
    work in log space, so atoms may weigh e⁻⁵⁰⁰; give such masses as `log_weights`. The exponent γ
    is a fitted estimate. `f` runs in float64, and measures with positions are compared position by
    position.

    Args:
        f: Any callable from a Measure to a Measure.
        pairs: Two or more pairs `(mu, nu)`, at different distances.

    Returns:
        The fit, with the pairs that it used in `.pairs`, as float64. A pair is left out, with a
        sentence in `.warnings`, if rounding hides the distance between its inputs or its outputs.

    Examples:
        >>> import measureformer as mf
        >>> root = lambda mu: mu.map(lambda x: abs(x) ** 0.5)
        >>> pairs = [(mf.Measure([0.0]), mf.Measure([h])) for h in (1e-2, 1e-4, 1e-6)]
        >>> round(modulus(root, pairs).exponent, 3)
        0.5
    """
    pairs = _checked_pairs(pairs)
    require_host_map("modulus", f, pairs[0][0], pairs)
    call = Calls(f)
    with precise():
        pairs = [(widen(mu), widen(nu)) for mu, nu in pairs]
        widest = max(
            (mu for pair in pairs for mu in pair),
            key=lambda mu: abs(Cloud.with_padding(mu).points).max(),
        )
        return fit_pairs(call, pairs, _rounding.relative_rounding(call, widest))


def fit_pairs(call: Calls, pairs: list[Pair], rounding: float) -> Scaling:
    """Witness each float64 pair and fit the line, given f's relative rounding error."""
    kept, logs = [], []
    notes: dict[str, list[int]] = {}
    for index, pair in enumerate(pairs):
        log_input, log_output, note = _witness(call, pair, rounding)
        if note:
            notes.setdefault(note, []).append(index)
        if log_output > -math.inf:
            kept.append(pair)
            logs.append((log_input, log_output))
    warnings = [f"Pairs {indices} {note}." for note, indices in notes.items()]
    log_x, log_y = np.reshape(logs, (-1, 2)).T
    exponent, log_constant = fit_line(log_x, log_y)
    if math.isnan(exponent):
        warnings.append("There is no exponent: it takes two usable pairs at different distances.")
    return Scaling(
        exponent=exponent,
        interval=slope_interval(log_x, log_y),
        log_constant=log_constant,
        log_x=log_x,
        log_y=log_y,
        x_label="W1 between inputs",
        y_label="W1 between outputs",
        pairs=tuple(kept),
        warnings=tuple(warnings),
    )


def _witness(call: Calls, pair: Pair, rounding: float) -> tuple[float, float, str]:
    """Return log W1 of the inputs from above and of the outputs from below, and any caveat."""
    brackets = [share + np.array(log_bracket(a, b)) for share, a, b in by_position(*pair)]
    lower, upper = np.logaddexp.reduce(brackets)
    if not upper < lower + math.log(2):
        return upper, -math.inf, "are left out: their two measures are equal, within rounding"
    with kernels.reference(True):
        images = call(pair[0]), call(pair[1])
    clouds = [support(image) for image in images]
    if not all(map(_rounding.is_finite, clouds)):
        return upper, -math.inf, "are left out: f returned NaN or overflowed"
    blur = rounding * _rounding.size(*clouds)
    parts = [share + log_lower(a, b, blur, rounding) for share, a, b in by_position(*images)]
    output = np.logaddexp.reduce(parts)
    if output == -math.inf:
        return upper, output, "are left out: their two outputs are equal, within rounding"
    if output < _rounding.log_floor(blur):
        return upper, output, "may read low: moves of their heavy atoms would be lost in rounding"
    return upper, output, ""


def _checked_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    pairs = list(pairs)
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"pairs[{index}] must be a pair (mu, nu), but got a {type(pair).__name__}. "
                "Pass a list of pairs: [(mu, nu), ...]."
            )
        for side in (0, 1):
            require_measure(pair[side], f"pairs[{index}][{side}]")
    if len(pairs) < 2:
        raise ValueError(f"A slope needs two or more pairs, but got {len(pairs)}.")
    return pairs
