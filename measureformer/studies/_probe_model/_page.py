"""The page of the layer-by-layer report."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from measureformer.results import Section, Table
from measureformer.results._sections import show, show_log
from measureformer.studies._probe_model import _figures as figures
from measureformer.studies._probe_model._inputs import Input, one_line

Layers = list[dict[str, Any]]


def sections(given: Input, layers: Layers) -> list[Section]:
    """Lay out the measurements of `measure_blocks`."""
    return [
        _constants(given, layers),
        *_places(given, layers),
        _growth(given, layers),
        _tails(given, layers),
        _certificates(layers),
        _exponents(layers),
        *_not_covered(layers),
    ]


def _constants(given: Input, layers: Layers) -> Section:
    def cells(witness: dict[str, Any]) -> list[Any]:
        frozen = witness["frozen"]
        return [witness["constant"], given.name(witness["token"]), frozen and frozen["constant"]]

    rows = [
        [layer["layer"], *cells(layer["block"]["w1"]), *cells(layer["block"]["w2"])]
        for layer in layers
    ]
    text = (
        f"{given.description}\n\n"
        "Each block is probed at the tokens that reach it. A constant is how far the output moves "
        "for each unit that the input moves. All are witnessed lower bounds: a real pair of "
        "inputs attains each. W2 is the spectral norm of the Jacobian. W1 is larger where one "
        "token moves many others. “Frozen” repeats the search with that token held still."
    )
    columns = ["layer", "W1", "at token", "W1 frozen", "W2", "at token", "W2 frozen"]
    table, figure = Table(columns, rows), figures.constants(layers)
    title = "How far each block can move"
    if given.cut:  # A terminal shows the title and the table alone.
        title += f", on the first {len(given.mu.points):,} of {given.total:,} tokens"
    return Section(title, text, table, figure, summary=True)


def _places(given: Input, layers: Layers) -> Iterator[Section]:
    """Show the tokens that attain the constants, in the text or on the picture."""
    counts: collections.defaultdict[int, float] = collections.defaultdict(float)
    for layer in layers:
        for witness in (layer["block"]["w1"], layer["block"]["w2"]):
            counts[witness["token"]] += 1
            if witness["frozen"]:
                counts[witness["frozen"]["token"]] += 0.5
    most = max(counts.values())
    shades = {token: 0.25 + 0.75 * count / most for token, count in counts.items()}
    title = "The tokens that attain them"
    text = (
        "A token is shaded if it attains a constant above, and more deeply the more often it "
        "does. The table also gives the token that takes over once the first is frozen."
    )

    def place(witness: dict[str, Any] | None) -> str | None:
        if witness is None:
            return None
        token = witness["token"]
        if given.pieces is None:
            return given.name(token)
        before, after = given.pieces[max(token - 2, 0) : token], given.pieces[token + 1 : token + 3]
        space = " " if given.pieces[token].startswith(" ") else ""
        return one_line(f"{''.join(before)}{space}«{given.label(token)}»{''.join(after)}").strip()

    rows = []
    for layer in layers:
        w1, w2 = layer["block"]["w1"], layer["block"]["w2"]
        rows.append([layer["layer"], *map(place, (w1, w1["frozen"], w2, w2["frozen"]))])
    table = Table(["layer", "W1", "then", "W2", "then"], rows)
    if given.pieces is not None:
        tokens = []
        for token, piece in enumerate(given.pieces):
            if piece.startswith(" ") and piece != " ":
                tokens.append((" ", 0.0))
                piece = piece[1:]
            tokens.append((piece, shades.get(token, 0.0)))
        yield Section(title, text, table, tokens=tokens)
    elif given.pixels is not None:
        yield Section(title, text, table, figures.patches(given.pixels, given.patch, shades))


def _growth(given: Input, layers: Layers) -> Section:
    title = "Growth with length"
    if not given.shorter:
        return Section(title, "The input is too short to show growth: that takes 8 tokens.")
    shorter = "the opening of the text" if given.pieces else "random subsets of the tokens"
    text = (
        "The attention sublayer is the block up to its attention, with the skip connection. Its "
        f"witnessed constants are measured again on {shorter}, at the lengths "
        f"{show(layers[0]['growth']['lengths'])}. The slopes are fitted, on logarithmic axes and "
        "on this one input. Castin, Ablin and Peyré (arXiv:2312.14820) report about 1/4 for W2 on "
        "text. At worst the slope tends to 1/2 in W2 and to 1 in W1."
    )
    rows = [
        [
            layer["layer"],
            layer["attention"]["w1"]["constant"],
            layer["growth"]["w1"]["slope"],
            layer["attention"]["w2"]["constant"],
            layer["growth"]["w2"]["slope"],
        ]
        for layer in layers
    ]
    table = Table(["layer", "W1", "W1 slope", "W2", "W2 slope"], rows)
    return Section(title, text, table, figures.growth(layers))


def _tails(given: Input, layers: Layers) -> Section:
    text = (
        "β is the least for which the mass beyond each radius r is at most 2 exp(−r²/β), among "
        "the tokens that enter the block. If it falls without the longest token, that one token "
        "sets the tail.\n\n"
        "The sink is the token that receives most attention, averaged over heads and queries. "
        "“If even” is its share when all scores are equal, which a causal mask tilts towards the "
        "first token."
    )
    rows = []
    for layer in layers:
        tails, sink = layer["tails"], layer["sink"]
        rest = tails["beta_without_longest"]
        row = [layer["layer"], math.sqrt(tails["beta"]), given.name(tails["longest_token"])]
        row += [None if rest is None else math.sqrt(rest)]
        if sink is None:
            rows.append([*row, None, None, None])
            continue
        shares = (f"{sink[share]:.1%}" for share in ("share", "share_if_scores_were_equal"))
        rows.append([*row, given.name(sink["token"]), *shares])
    columns = ["layer", "√β", "longest token", "√β without it", "sink", "its share", "if even"]
    return Section("Tails and attention sinks", text, Table(columns, rows))


def _certificates(layers: Layers) -> Section:
    def bound(certificate: dict[str, Any]) -> str:
        if "not_covered" in certificate:
            return "not covered"
        return show_log(certificate["log_constant"]) + " (vacuous)" * certificate["vacuous"]

    text = (
        "Proven upper bounds on the attention sublayer's W1 constant, beside the witness. “Local” "
        "holds while no token moves further than the margin, which is the length of the witness's "
        "move, so the true constant there lies between the two. “Hull” holds against any "
        "reweighting or pruning of these tokens. “Ball” holds for all inputs no longer than the "
        "longest token. The last column is the local bound for the whole block, at its own "
        "witness's margin.\n\n"
        "A bound above 2²⁴ is marked vacuous: it is true, but for all it says, rounding the "
        "tokens to float32 could move the output by their own length."
    )
    rows = []
    for layer in layers:
        proven = layer["attention"]["certificates"]
        row = [layer["layer"], layer["attention"]["w1"]["constant"], bound(proven["local"])]
        row += [proven["local"]["margin"], bound(proven["hull"]), bound(proven["ball"])]
        rows.append([*row, bound(layer["block"]["certificate"])])
    table = Table(["layer", "witness", "local", "margin", "hull", "ball", "whole block"], rows)
    return Section("Certificates for the attention sublayer", text, table, summary=True)


def _exponents(layers: Layers) -> Section:
    def exponent(holder: dict[str, Any] | None, method: str) -> str:
        if holder is None or "not_covered" in holder:
            return "not covered"
        return show(holder[method]["exponent"]) + " (vacuous)" * holder[method]["vacuous"]

    text = (
        "Proven exponents γ such that attention's output moves by at most C · W1^γ, over all "
        "inputs with tails like those of the tokens that it reads: this project's own, and that "
        "of Theorem 3.4 of Cole, Nelsen and Furuya (arXiv:2610.07717). An exponent below 0.01 is "
        "marked vacuous: halving the input's distance then lowers the bound by less than 1%."
    )
    rows = []
    for layer in layers:
        holder = layer["attention"]["holder"]
        rows.append([layer["layer"], exponent(holder, "sharp"), exponent(holder, "paper")])
    return Section("Hölder exponents", text, Table(["layer", "ours", "Theorem 3.4"], rows))


def _not_covered(layers: Layers) -> Iterator[Section]:
    reasons: collections.defaultdict[str, set[int]] = collections.defaultdict(set)
    for layer in layers:
        attention = layer["attention"]
        results = [layer["block"]["certificate"], *attention["certificates"].values()]
        for result in [*results, attention["holder"] or {}]:
            for reason in result.get("not_covered", ()):
                # The rest of a refusal is advice to a programmer, which this report has followed.
                reasons[reason.partition(". ")[0].rstrip(".") + "."].add(layer["layer"])
    rows = [
        ["all" if len(where) == len(layers) > 1 else sorted(where), reason]
        for reason, where in reasons.items()
    ]
    if rows:
        text = "The witnessed constants above need no theorem, and hold for these layers too."
        table = Table(["layers", "reason"], rows)
        yield Section("Where no result applies", text, table, summary=True)
