"""The examples in the README and the manual run as they stand, and print what the page shows."""

import os
import re
import shlex
from pathlib import Path

import pytest
from matplotlib import pyplot

import measureformer as mf
from measureformer.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r'^```(\w*(?: title="Output")?)\n(.*?)^```', re.M | re.S)
OUTPUT = 'text title="Output"'
HUB_NAME = re.compile(
    r"\b(?:HuggingFaceTB|cross-encoder|distilbert|google|openai-community|sentence-transformers)/[\w.-]+"
)
GPT2, PREDICTION = "docs/tutorials/gpt2.md", "docs/tutorials/prediction.md"
# Each of these takes ten seconds or more, so `make test-manual` runs them.
COSTLY = {f"docs/{name}.md" for name in ("backends", "compression", "control", "probes", "stable")}
COSTLY |= {page for page in PAGES if "tutorials" in page} - {GPT2, PREDICTION}
on_request = pytest.mark.skipif(not os.environ.get("ALL_EXAMPLES"), reason="set ALL_EXAMPLES=1")


def examples(page):
    """Return a page's Python blocks and their outputs; in a tutorial, its commands too."""
    kinds = ("python", OUTPUT, "sh") if "tutorials" in page else ("python", OUTPUT)
    return [(kind, body) for kind, body in BLOCK.findall(PAGES[page]) if kind in kinds]


def offline(page):
    """Return the examples that come before the first to need a download."""
    blocks = examples(page)
    return blocks[: min([i for i, b in enumerate(blocks) if HUB_NAME.search(b[1])] + [len(blocks)])]


def words(text, number=float):
    parts = re.findall(r"-?\d+\.\d+|\w+|\S", text)
    return [number(part) if re.fullmatch(r"-?\d+\.\d+", part) else part for part in parts]


def assert_shows(printed, output):
    """Decimals may differ by 15%, as machines round differently and searches and training drift."""
    shown, ellipsis, _ = output.partition("...")
    expected = words(shown, lambda part: pytest.approx(float(part), rel=0.15))
    assert words(printed)[: len(expected) if ellipsis else None] == expected, printed


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(blocks):
        names, printed = {"__name__": "example"}, ""
        for kind, body in blocks:
            if kind == OUTPUT:
                assert_shows(printed, body)
            elif kind == "python":
                exec(body, names)
            else:
                program, *arguments = shlex.split(body)
                assert (program, main(arguments)) == ("measureformer", 0)
            printed = capsys.readouterr().out
        return names

    yield run
    pyplot.close("all")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[on_request] * (page in COSTLY)) for page in PAGES if offline(page)],
)
def test_a_pages_examples_run_in_order(page, run):
    run(offline(page))


@on_request
@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != GPT2 and offline(page) != examples(page)]
)
def test_a_pages_examples_run_with_their_downloads(page, run):
    run(examples(page))


def test_a_wrong_output_is_caught(run):
    assert_shows("token 1: 1.0", "token 1: 1.1")
    for wrong in "token 2: 1.0", "token 1: 1.3", "token 1:":
        with pytest.raises(AssertionError):
            run([("python", "print('token 1: 1.0')"), (OUTPUT, wrong)])


@pytest.mark.hub
@pytest.mark.slow
def test_the_gpt2_tutorial_finds_the_layer_and_token_that_it_names(run):
    names = run([block for block in examples(GPT2) if block[0] != "sh"])
    ratios = [witness.ratio for witness in names["scan"]]
    assert min(ratios[0], ratios[-1]) > 100 > max(ratios[1:-1])
    assert names["worst"].verify(names["blocks"][0]) == ratios[0]


@pytest.mark.hub
def test_the_prediction_tutorial_finds_its_flip_and_can_afford_its_certificate(run):
    """The certificate itself takes six minutes, and runs on request with the rest of the page."""
    *before, (_, certificate), _ = examples(PREDICTION)
    names = run(before)
    assert "certified_margin" in certificate
    mf.bounds.require_affordable(
        names["classifier"], names["mu"], margins=2, seconds=300, gibibytes=4
    )


@on_request
def test_the_gpt2_tutorial_and_its_command_agree_on_a_tiny_model(run):
    folder = (ROOT / "tests/data/pretrained/gpt2").as_posix()
    blocks = [
        (kind, HUB_NAME.sub(shlex.quote(folder) if kind == "sh" else folder, body))
        for kind, body in examples(GPT2)
        if kind != OUTPUT
    ]
    names = run(blocks)
    (layer,) = mf.Report.load("reports/probe").results["layers"]
    found, quick = layer["block"]["w1"], names["scan"][0]
    assert (found["token"], found["constant"]) == (
        quick.token,
        pytest.approx(quick.ratio, rel=0.01),
    )
