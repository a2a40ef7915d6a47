"""The text and tables of a report: on the whole model first, then block by block."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from measureformer.inspection import _figures as figures
from measureformer.inspection._findings import (
    ALPHA,
    BOUND_NAMES,
    LOOSE,
    METRICS,
    VACUOUS_EXPONENT,
    Block,
    Bound,
    Constant,
    Findings,
    Response,
)
from measureformer.inspection._lead import lead
from measureformer.inspection._tokens import TokenSet, one_line
from measureformer.inspection._verdict import opening
from measureformer.results import Section, Table, show, show_log


def sections(found: Findings, config: dict[str, Any]) -> list[Section]:
    """Lay out the page: the answer, each input's summary, and then the details."""
    page: list[Section] = []
    if found.verdict:
        page += opening(found.verdict, found.answer, found.tokens, config["model"])
    elif found.answer:
        page += lead(found.answer, _subject(config))
    page += map(_summary, found.responses)
    if "warning" in config:
        page.insert(1, Section("Caution", config["warning"]))
    for response in found.responses:
        suffix = "" if len(found.responses) == 1 else f": {response.role}"
        for part in _constants, _bounds, _tails, _sampling:
            section = part(response)
            page.append(dataclasses.replace(section, title=section.title + suffix))
    if blocks := found.blocks:
        page += [
            _block_constants(found.tokens, blocks),
            *_places(found.tokens, blocks),
            _growth(found.tokens, blocks),
            _certificates(blocks),
        ]
        if any(block.sink for block in blocks):  # only softmax attention has one
            page += [_sinks(found.tokens, blocks), _exponents(blocks)]
        page += _not_covered(blocks)
    return page


def _subject(config: dict[str, Any]) -> str:
    if config["model"] == "random":
        return f"a random transformer (depth {config['depth']}, heads {config['heads']})"
    return "your model" if config["model"] == "given" else config["model"]


def _proven(bound: Bound) -> str:
    if bound.log_constant is None:
        return "not covered"
    return show_log(bound.log_constant) + " (vacuous)" * bound.is_vacuous


def _summary(found: Response) -> Section:
    """Only rows that inform. Vacuous bounds and unresolved fits have their place further down."""
    role, tokens = found.role, found.tokens
    n, dim = tokens.whole.points.shape
    rows: list[list[Any]] = []
    for metric, constant in found.constants.items():
        how = f"token {constant.token} moves {'alone' if metric == 'w1' else 'most'}"
        how += ", after screening" * constant.witness.screened
        rows.append([f"Local constant in {metric.upper()}", constant.ratio, "witnessed", how])
    for kind, bound in found.bounds.items():
        if not bound.is_vacuous and (bound.share or 0) >= 1 / LOOSE:
            rows.append([BOUND_NAMES[kind], _proven(bound), "proven", bound.scope])
    if (found.proven_exponent or 0) >= VACUOUS_EXPONENT:
        where = f"on SG({ALPHA:g}, {found.beta:.3g})"
        rows.append(["Hölder exponent, at least", found.proven_exponent, "proven", where])
    if found.holder is not None and found.holder.interval[0] > 0:
        how = "from {:.2f} to {:.2f}".format(*found.holder.interval)
        rows.append(["Hölder exponent", found.holder.exponent, "fitted", how])
    if tokens.subsample:
        rows.append(["Tokens probed", len(tokens), "", tokens.subsample])

    source = "drawn from a standard normal law" if tokens.law else "as given"
    text = (
        f"At the smallest distances, some move of one token is stretched "
        f"{show(found.constants['w1'].ratio)} times in W1. The cloud has {n:,} tokens of dimension "
        f"{dim}, {source}; they are counted from 0.\n\n"
        "A witnessed number comes from a real pair of measures, so the true constant is at least "
        "that. A proven one is a guarantee. A fitted one is an estimate."
    )
    title = "Summary" if role == "tokens" else f"Summary: {role}"
    return Section(title, text, Table(["Quantity", "Value", "Kind", "Note"], rows), summary=True)


def _constants(found: Response) -> Section:
    text = (
        "Derivatives find the move of the tokens that the model stretches most, and exact "
        "transport confirms it on a real pair. In W1 the worst move is always one token's. In W2 "
        "all tokens move, and the figure marks the one that moves most. Arrows are magnified."
    )
    if found.constants["w1"].witness.screened:
        text += " In W1 the tokens were screened, and only the most promising were tried singly."
    return Section("Local constants", text, figure=figures.worst_moves(found))


def _bounds(found: Response) -> Section:
    text = (
        "Each true constant lies between the witnesses and the bound of its row. The certificates "
        "read these tokens, while the bound on the ball must allow for any. "
        "The local certificate measures an input's move token by token, which equals W1 when one "
        "token moves, or when no two are closer than four times the margin.\n\n"
        "A particle move shifts a token whole. A split shifts a sliver of one, a teleport carries "
        "that sliver anywhere in the ball, and a ghost is a sliver added anywhere and then shifted."
    )
    named = {BOUND_NAMES[kind]: bound for kind, bound in found.bounds.items()}
    rows = [[name, bound.scope, bound.witnessed, _proven(bound)] for name, bound in named.items()]
    reasons = [f"{name}: {reason}" for name, bound in named.items() for reason in bound.refusals]
    return Section(
        "Witnessed beside proven",
        "\n\n".join([text, found.notes.get("slivers", ""), *reasons]),
        Table(["Bound", "Holds for", "Witnessed", "Proven"], rows),
        figures.gaps(found),
    )


def _tails(found: Response) -> Section:
    paragraphs = [
        "SG(α, β) holds the measures whose mass beyond a radius r is at most α exp(−r²/β). These "
        f"tokens are in SG({ALPHA:g}, {found.beta:.3g}). On such a class a transformer need not be "
        "Lipschitz, only Hölder: inputs δ apart give outputs about δ^γ apart, or less.",
        *found.tails.warnings,
        found.notes.get("proven_exponent", ""),
        found.notes.get("holder", ""),
    ]
    if found.proven_exponent is not None:
        verdict = ", which is vacuous" if found.proven_exponent < VACUOUS_EXPONENT else ""
        paragraphs[0] += f" Every γ below {found.proven_exponent:.3g} is proven{verdict}."
    if found.holder is not None:
        if not found.holder.interval[0] > 0:
            paragraphs.append("The fit is not resolved: the worst pairs do not tell it from 0.")
        paragraphs += found.holder.warnings
    text = "\n\n".join(paragraphs)
    return Section("Tails and the Hölder exponent", text, figure=figures.tails(found))


def _sampling(found: Response) -> Section:
    title = "Error against sample size"
    if found.sampling is None:
        return Section(title, found.notes["sample_complexity"])
    expected = "−1/2 at fixed queries, or flatter where attention is sharp"
    if found.role != "context":
        expected = "−1/d for a cloud that fills d ≥ 3 dimensions, and −1/2 for fewer"
    text = (
        f"Two independent samples of size N from the {found.role} go through the model, and "
        f"their outputs are compared exactly. Expect a slope near {expected}."
    )
    low, high = found.sampling.interval
    if low <= high:
        text += f" The fitted one is {found.sampling.exponent:.2f}, with a 95% interval"
        text += f" from {low:.2f} to {high:.2f}."
    text = "\n\n".join([text, *found.sampling.warnings])
    return Section(title, text, figure=figures.rate(found.sampling))


def _block_constants(tokens: TokenSet, blocks: list[Block]) -> Section:
    def entries(constant: Constant) -> list[Any]:
        frozen = constant.frozen
        return [constant.ratio, tokens.name(constant.token), frozen and frozen.ratio]

    rows = [
        [block.index, *entries(block.whole.constants["w1"]), *entries(block.whole.constants["w2"])]
        for block in blocks
    ]
    text = (
        f"{tokens.description}\n\n"
        "Each block is probed at the tokens that reach it. A constant is how far the output moves "
        "for each unit that the input moves. All are witnessed lower bounds: a real pair of "
        "inputs attains each. W2 is the spectral norm of the Jacobian. W1 is larger where one "
        "token moves many others. “Frozen” repeats the search with that token held still."
    )
    columns = ["layer", "W1", "at token", "W1 frozen", "W2", "at token", "W2 frozen"]
    table, figure = Table(columns, rows), figures.constants(blocks)
    return Section(
        f"How far each block can move{tokens.cut_note}", text, table, figure, summary=True
    )


def _places(tokens: TokenSet, blocks: list[Block]) -> Iterator[Section]:
    """Show the tokens that attain the constants, in the text or on the picture."""
    counts: collections.defaultdict[int, float] = collections.defaultdict(float)
    for constant in (block.whole.constants[metric] for block in blocks for metric in METRICS):
        counts[constant.token] += 1
        if constant.frozen:
            counts[constant.frozen.token] += 0.5
    most = max(counts.values())
    shades = {token: 0.25 + 0.75 * count / most for token, count in counts.items()}
    title = "The tokens that attain them"
    text = (
        "A token is shaded if it attains a constant above, and more deeply the more often it "
        "does. The table also gives the token that takes over once the first is frozen."
    )

    def place(constant: Constant | None) -> str | None:
        if constant is None:
            return None
        token, pieces = constant.token, tokens.pieces
        if pieces is None:
            return tokens.name(token)
        before, after = pieces[max(token - 2, 0) : token], pieces[token + 1 : token + 3]
        space = " " if pieces[token].startswith(" ") else ""
        return one_line(f"{''.join(before)}{space}«{tokens.label(token)}»{''.join(after)}").strip()

    rows = []
    for block in blocks:
        w1, w2 = block.whole.constants["w1"], block.whole.constants["w2"]
        rows.append([block.index, *map(place, (w1, w1.frozen, w2, w2.frozen))])
    table = Table(["layer", "W1", "then", "W2", "then"], rows)
    if tokens.pieces is not None:
        yield Section(title, text, table, tokens=tokens.shaded(shades))
    elif tokens.pixels is not None:
        yield Section(title, text, table, figures.patches(tokens.pixels, tokens.patch, shades))


def _growth(tokens: TokenSet, blocks: list[Block]) -> Section:
    title = "Growth with length"
    if not tokens.shorter:
        return Section(title, "The input is too short to show growth: that takes 8 tokens.")
    shorter = "the opening of the text" if tokens.pieces else "random subsets of the tokens"
    text = (
        "The sublayer is the block up to its attention, if it has any, with the skip. Its "
        f"witnessed constants are measured again on {shorter}, at the lengths "
        f"{show(blocks[0].lengths)}. The slopes are fitted, on logarithmic axes and "
        "on this one input. Castin, Ablin and Peyré (arXiv:2312.14820) report about 1/4 for W2 on "
        "text. At worst the slope tends to 1/2 in W2 and to 1 in W1."
    )
    rows = []
    for block in blocks:
        w1, w2 = block.growth["w1"], block.growth["w2"]
        rows.append([block.index, w1.constants[-1], w1.slope, w2.constants[-1], w2.slope])
    table = Table(["layer", "W1", "W1 slope", "W2", "W2 slope"], rows)
    return Section(title, text, table, figures.growth(blocks))


def _sinks(tokens: TokenSet, blocks: list[Block]) -> Section:
    text = (
        "β is the least for which the mass beyond each radius r is at most 2 exp(−r²/β), among "
        "the tokens that enter the block. If it falls without the longest token, that one token "
        "sets the tail.\n\n"
        "The sink is the token that receives most attention, averaged over heads and queries. "
        "“If even” is its share when all scores are equal, which a causal mask tilts towards the "
        "first token."
    )
    rows = []
    for block in blocks:
        tail, sink, rest = block.tail, block.sink, block.tail.beta_without_longest
        row = [block.index, math.sqrt(tail.beta), tokens.name(tail.longest_token)]
        row += [None if rest is None else math.sqrt(rest)]
        if sink is None:
            rows.append([*row, None, None, None])
            continue
        shares = (f"{share:.1%}" for share in (sink.share, sink.share_if_scores_were_equal))
        rows.append([*row, tokens.name(sink.token), *shares])
    columns = ["layer", "√β", "longest token", "√β without it", "sink", "its share", "if even"]
    return Section("Tails and attention sinks", text, Table(columns, rows))


def _certificates(blocks: list[Block]) -> Section:
    text = (
        "Proven upper bounds on the sublayer's W1 constant, beside the witness. “Local” "
        "holds while no token moves further than the margin, which is the length of the witness's "
        "move, so the true constant there lies between the two. “Hull” holds against any "
        "reweighting or pruning of these tokens. “Ball” holds for all inputs no longer than the "
        "longest token. The last column is the local bound for the whole block, at its own "
        "witness's margin.\n\n"
        "A bound above 2²⁴ is marked vacuous: it is true, but for all it says, rounding the "
        "tokens to float32 could move the output by their own length."
    )
    rows = []
    for block in blocks:
        proven = block.sublayer.bounds
        row = [block.index, block.sublayer.constants["w1"].ratio, _proven(proven["local"])]
        row += [proven["local"].extent, _proven(proven["hull"]), _proven(proven["ball"])]
        rows.append([*row, _proven(block.whole.bounds["local"])])
    table = Table(["layer", "witness", "local", "margin", "hull", "ball", "whole block"], rows)
    subject = "the attention sublayer" if any(block.sink for block in blocks) else "each block"
    return Section(f"Certificates for {subject}", text, table, summary=True)


def _exponents(blocks: list[Block]) -> Section:
    def marked(block: Block, method: str) -> str:
        if block.exponents is None or block.exponents.refusals:
            return "not covered"
        exponent = block.exponents.proven[method]
        return show(exponent) + " (vacuous)" * (exponent < VACUOUS_EXPONENT)

    text = (
        "Proven exponents γ such that attention's output moves by at most C · W1^γ, over all "
        "inputs with tails like those of the tokens that it reads: this project's own, and that "
        "of Theorem 3.4 of Cole, Nelsen and Furuya (arXiv:2610.07717). An exponent below 0.01 is "
        "marked vacuous: halving the input's distance then lowers the bound by less than 1%."
    )
    rows = [[block.index, marked(block, "sharp"), marked(block, "paper")] for block in blocks]
    return Section("Hölder exponents", text, Table(["layer", "ours", "Theorem 3.4"], rows))


def _not_covered(blocks: list[Block]) -> Iterator[Section]:
    reasons: collections.defaultdict[str, set[int]] = collections.defaultdict(set)
    for block in blocks:
        for result in block.whole.bounds["local"], *block.sublayer.bounds.values(), block.exponents:
            for reason in result.refusals if result else ():
                # The rest of a refusal is advice to a programmer, which this report has followed.
                reasons[reason.partition(". ")[0].rstrip(".") + "."].add(block.index)
    rows = [
        ["all" if len(where) == len(blocks) > 1 else sorted(where), reason]
        for reason, where in reasons.items()
    ]
    if rows:
        text = "The witnessed constants above need no theorem, and hold for these layers too."
        table = Table(["layers", "reason"], rows)
        yield Section("Where no result applies", text, table, summary=True)
