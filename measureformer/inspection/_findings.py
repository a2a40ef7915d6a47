"""What an inspection finds. Tokens are numbered by their rows in the input as it was given."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np

from measureformer import bounds, io, probes
from measureformer.core import Layer, Measure
from measureformer.inspection._tokens import TokenSet

Metric = Literal["w1", "w2"]
METRICS: tuple[Metric, ...] = ("w1", "w2")
Role = Literal["tokens", "context", "queries"]
BOUND_NAMES = {
    "local": "Local certificate",
    "hull": "Hull certificate",
    "ball": "Bound on the ball",
}

ALPHA = 2.0  # of every class SG(α, β) in a report
# Past this constant, rounding the tokens to float32 could move them by their own length.
_LOG_VACUOUS = 24 * math.log(2)
# A certificate this many times above its witness is true, but tells a reader little.
LOOSE = 1e3
# Below this exponent, halving the input's distance lowers the bound by less than 1%.
VACUOUS_EXPONENT = 0.01


@contextlib.contextmanager
def affordable() -> Iterator[None]:
    """A report sets its own budgets, so its reader need not hear that a method was skipped."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only the product of norms")
        yield


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A classifier's label, the margin within which it provably stays, and a move that flips it."""

    flip: probes.Attack
    proven: float = 0.0
    refusal: str = ""

    @property
    def label(self) -> int:
        """The label before any move."""
        assert self.flip.labels is not None
        return self.flip.labels[0]

    @property
    def new_label(self) -> int | None:
        """The label after the flip, if one was found."""
        return self.flip.labels[1] if self.flip.labels and not self.flip.reason else None

    def certified(self, model: Layer, mu: Measure, **limits: Any) -> Self:
        """Add the proven margin in the flip's metric, or why there is none."""
        options: dict[str, Any] = limits | {"metric": self.flip.metric}
        try:
            return dataclasses.replace(self, proven=bounds.certified_margin(model, mu, **options))
        except bounds.NotCovered as reason:
            return dataclasses.replace(self, refusal=str(reason))


def pinned_margin(curve: probes.Sensitivity, otherwise: float) -> float:
    """Return the largest margin at which the answer is known within a factor of 2."""
    pinned = curve.margins[curve.upper <= 2 * curve.lower]
    return float(pinned.max() if pinned.size else otherwise)


@dataclasses.dataclass(frozen=True)
class Answer:
    """How far the whole model's output can move.

    Attributes:
        tokens: Those that it holds for.
        margin: The distance that the report speaks of first.
        each: The band for moves of each token.
        budgets: The band for W1 budgets, at the same margins.
        prediction: Of a classifier.
        noun: What the output is called.
        constants: The global constants, if the model has layers that declare theirs.
        prediction_in_w1: Of a classifier with such layers.
    """

    tokens: TokenSet
    margin: float
    each: probes.Sensitivity
    budgets: probes.Sensitivity | None = None
    prediction: Prediction | None = None
    noun: str = "the output"
    constants: probes.GlobalConstants | None = None
    prediction_in_w1: Prediction | None = None

    @property
    def index(self) -> int:
        """The place of `margin` in the curves."""
        return self.each.margins.tolist().index(self.margin)


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """For each token of a text, its spelling, the nearest other word, and whether it is a word."""

    own: list[str]
    words: list[str]
    distances: np.ndarray
    are_words: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scale:
    """How far a token moves by rounding to float16, by a change of word, or by one grey level."""

    rounding: float
    neighbours: Neighbours | None = None
    grey_level: float | None = None

    @property
    def nearest_word(self) -> float | None:
        """The least move that changes one word of the text into another."""
        if self.neighbours is None or not self.neighbours.are_words.any():
            return None
        return float(self.neighbours.distances[self.neighbours.are_words].min())


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a whole pretrained model returns. A classifier or a scorer has labels and logits."""

    output: io.Output
    scale: Scale
    labels: Sequence[str] = ()
    logits: np.ndarray | None = None
    prediction: Prediction | None = None
    skipped: str = ""  # why it was not attacked


@dataclasses.dataclass(frozen=True)
class Constant:
    """A witnessed local constant, and the one that takes over once its token is frozen."""

    witness: probes.Witness
    token: int
    frozen: "Constant | None" = None

    @property
    def ratio(self) -> float:
        """The constant."""
        return self.witness.ratio

    def reach(self, mu: Measure) -> float:
        """Return how far from its place in `mu` a token of the W1 pair can be."""
        pair = np.array([self.witness.mu.points, self.witness.nu.points])
        moves = pair - np.asarray(mu.points)
        return float(np.linalg.norm(moves, axis=-1).max())


@dataclasses.dataclass(frozen=True)
class Bound:
    """A proven W1 constant, beside the witnesses whose pairs it covers.

    Attributes:
        log_constant: None if no result covers the model.
        refusals: Why none does.
        witnessed: The ratio of each kind of move.
        scope: Which pairs it holds for, in words.
        extent: The margin of a local certificate, or the radius of a ball.
    """

    log_constant: float | None
    refusals: list[str]
    witnessed: dict[str, float]
    scope: str
    extent: float | None

    @classmethod
    def prove(
        cls,
        log_constant: Callable[[], float],
        witnessed: dict[str, float] | None = None,
        *,
        scope: str = "",
        extent: float | None = None,
    ) -> Self:
        """Compute a bound, or record its refusal."""
        try:
            with affordable():
                return cls(log_constant(), [], witnessed or {}, scope, extent)
        except bounds.NotCovered as refusal:
            return cls(None, [str(refusal)], witnessed or {}, scope, extent)

    @property
    def is_vacuous(self) -> bool:
        """Whether it is true but says nothing."""
        return self.log_constant is not None and not self.log_constant <= _LOG_VACUOUS

    @property
    def share(self) -> float | None:
        """The largest witness over the bound, if there are both. Above 1, one of them is wrong."""
        if self.log_constant is None or not self.witnessed:
            return None
        worst = max(self.witnessed.values())
        with np.errstate(over="ignore"):
            return float(np.exp(math.log(worst) - self.log_constant)) if worst else 0.0


@dataclasses.dataclass(frozen=True)
class Response:
    """How the whole model responds to one input. What was left out is None, with a note."""

    role: Role
    tokens: TokenSet
    constants: dict[Metric, Constant]
    margin: float
    bounds: dict[str, Bound]
    tails: probes.Tails
    beta: float
    proven_exponent: float | None
    holder: probes.Scaling | None
    sampling: probes.Scaling | None
    notes: dict[str, str]


@dataclasses.dataclass(frozen=True)
class ByLength:
    """A witnessed constant at each of several lengths, and its fitted slope."""

    constants: list[float]
    slope: float


@dataclasses.dataclass(frozen=True)
class Tail:
    """The lengths of the tokens that enter a block."""

    beta: float
    median_length: float
    longest_length: float
    longest_token: int
    beta_without_longest: float | None


@dataclasses.dataclass(frozen=True)
class Sink:
    """The token that receives most attention, averaged over queries and heads."""

    token: int
    share: float
    share_if_scores_were_equal: float


@dataclasses.dataclass(frozen=True)
class Exponents:
    """An attention's proven Hölder exponents on SG(α, `beta`), by method, or why there are none."""

    beta: float
    proven: dict[str, float]
    refusals: list[str]


@dataclasses.dataclass(frozen=True)
class Segment:
    """A block, or its attention sublayer, at the tokens that reach it."""

    constants: dict[Metric, Constant]
    bounds: dict[str, Bound]


@dataclasses.dataclass(frozen=True)
class Block:
    """One block. `exponents` and `sink` are None unless its context is read by an `Attention`."""

    index: int
    whole: Segment
    sublayer: Segment
    lengths: list[int]
    growth: dict[Metric, ByLength]
    tail: Tail
    exponents: Exponents | None
    sink: Sink | None


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that a report says.

    Attributes:
        tokens: The tokens, or in cross-attention the context.
        answer: For the whole model, unless only its blocks were probed.
        responses: One for each input, if the model was probed as a whole.
        blocks: Those that were probed singly.
        verdict: Of a pretrained model.
    """

    tokens: TokenSet
    answer: Answer | None
    responses: list[Response]
    blocks: list[Block]
    verdict: Verdict | None = None
