"""Dynamic programming against the same exhaustive search in NumPy."""

from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.harness import Contender, Row, race
from measureformer import control

PAIRS, CELLS = 35, 10
# NumPy searches one subtree of about this many sequences, and its time is scaled up.
PEER_SEQUENCES = 10_000


def run(quick: bool) -> Iterator[Row]:
    """Time the published search, a million sequences wide and deep, and longer sequences.

    The two long searches are timed once, compilation included.
    """
    yield _search(actions=100, depth=2, target_seconds=1, rounds=3)
    yield _search(actions=100, depth=3, target_seconds=15)
    if not quick:
        yield _search(actions=10, depth=6, target_seconds=15)
        yield _search(actions=100, depth=2, tokens=16, dim=4, rounds=3)


def _search(
    *,
    actions: int,
    depth: int,
    tokens: int = 4,
    dim: int = 2,
    target_seconds: float | None = None,
    rounds: int = 0,
) -> Row:
    x = np.random.default_rng(0).uniform(-1, 1, (PAIRS, tokens, dim)).astype(np.float32)
    y = _attend(x, x, x)
    data = control.Ensemble(x, y)
    choices = control.Actions.sample(jax.random.key(0), actions, dim=dim)
    weights = [np.asarray(getattr(choices, name)) for name in "WAbQKV"]

    def replay_error(plan: control.Plan) -> float:
        state = _round(x)
        for choice in plan.choices:
            state = _layer(state, *(stack[choice] for stack in weights))
        return abs(plan.value - _risk(state, _round(y)))

    def exhaust(state: np.ndarray, remaining: int) -> float:
        if remaining == 0:
            return _risk(state, targets)
        layers = zip(*weights, strict=True)
        return min(exhaust(_layer(state, *layer), remaining - 1) for layer in layers)

    targets = _round(y)
    peer_depth = min(depth, int(np.log(PEER_SEQUENCES + 1) / np.log(actions)))
    row = race(
        f"{actions}^{depth} action sequences on {PAIRS} pairs, N = {tokens}, d = {dim}",
        {
            # The tolerance allows a few tokens to round into the next cell in float32.
            "ours": Contender(
                lambda: control.solve(choices, data, depth=depth, cells=CELLS),
                error=replay_error,
                tolerance=2e-3,
            ),
            "NumPy": Contender(
                lambda: exhaust(_round(x), peer_depth), time_factor=actions ** (depth - peer_depth)
            ),
        },
        rounds=rounds,
    )
    row.notes["sequence-samples per second"] = actions**depth * PAIRS / row.ours.median
    if peer_depth < depth:
        row.notes["NumPy's time is scaled from sequences"] = actions**peer_depth
    if target_seconds is not None:
        row.notes["target seconds"] = target_seconds
        row.notes["target met"] = row.ours.median < target_seconds
    return row


def _attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    kernel = np.exp(0.5 * queries @ keys.mT)
    return kernel / kernel.sum(axis=2, keepdims=True) @ values


def _layer(x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    W, A, b, Q, K, V = weights
    return _round(np.maximum(x @ A.T + b, 0) @ W.T + _attend(x @ Q.T, x @ K.T, x @ V.T))


def _round(x: np.ndarray) -> np.ndarray:
    return (2 * np.clip(np.floor((x + 1) * CELLS / 2), 0, CELLS - 1) + 1) / CELLS - 1


def _risk(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.sum((x - y) ** 2, axis=2).mean())
