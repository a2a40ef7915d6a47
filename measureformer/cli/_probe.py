"""The `probe` command."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

import measureformer as mf
from measureformer.cli._cache import compilation_cache
from measureformer.cli._flags import given, refuse
from measureformer.cli._output import announce, deliver, tell
from measureformer.cli._tables import Tables, standardized


def probe(
    points: Annotated[Path | None, arg(metavar="POINTS")] = None,
    /,
    *,
    queries: Annotated[Path | None, arg(metavar="POINTS")] = None,
    model: str | None = None,
    text: Path | None = None,
    pair: Path | None = None,
    image: Path | None = None,
    revision: str | None = None,
    depth: int | None = None,
    heads: int | None = None,
    standardize: bool = False,
    max_tokens: int | None = None,
    layers: Annotated[tuple[int, ...] | None, arg(metavar="INT ...")] = None,
    margin: float | None = None,
    seconds: float | None = None,
    gibibytes: float | None = None,
    seed: int = 0,
    out: Path = Path("reports/probe"),
    json: bool = False,
    no_cache: bool = False,
    tables: Tables = Tables(),
) -> None:
    """Report how far a transformer's output can move when its tokens do.

    Args:
        points: A point file: a table, an array, a mesh or a scan. By default, a normal sample.
        queries: A second point file. It makes POINTS the context of cross-attention.
        model: A checkpoint, a Hugging Face name or a model folder. By default, a random model.
        text: A text file, for a pretrained model. By default, the opening of Alice in Wonderland.
        pair: A second text file, such as the passage that a reranker scores against --text.
        image: A picture, for a pretrained vision model.
        revision: The branch, tag or commit of a model on the hub.
        depth: The random model's number of blocks; 2 by default.
        heads: Its heads in each block; 2 by default.
        standardize: Give each column of each point file mean 0 and variance 1.
        max_tokens: Probe at most this many tokens of the text.
        layers: Probe only these blocks of a pretrained model, counted from 0.
        margin: How far each token moves. By default, the most at which the proof is within a
            factor of 2 of the attack.
        seconds: The most that a certificate for a whole pretrained model may take, on two cores.
        gibibytes: The most memory that it may take; 4 by default.
        seed: Seeds everything random.
        out: The folder for report.json and report.html.
        json: Print the report as JSON, and nothing else.
        no_cache: Neither read nor keep compiled programs in your cache folder.
        tables: How to read point files.
    """
    # Imported here, so that --help loads no JAX.
    from measureformer import inspection
    from measureformer._base import require_seed
    from measureformer.io import read_text

    require_seed(seed, "--seed")
    common = given(seed=seed, margin=margin, announce=None if json else announce)
    shape = given(depth=depth, heads=heads)
    reading = given(standardize=standardize, **dataclasses.asdict(tables))
    pretrained = given(text=text, pair=pair, image=image, max_tokens=max_tokens, layers=layers)
    pretrained |= given(revision=revision, seconds=seconds, gibibytes=gibibytes)
    if model is not None:
        refuse(shape, "describes the random model, so it does not go with --model")
    if points is None and queries is None:
        refuse(reading, "needs a point file")

    def on_tokens(model: str) -> mf.Report:
        refuse(given(queries=queries), "needs POINTS as its context")
        words = {name: read_text(path) for name, path in given(text=text, pair=pair).items()}
        options: dict[str, Any] = pretrained | common | words
        return inspection.probe_model(model, **options)

    def on_points() -> mf.Report:
        refuse(
            pretrained,
            "needs --model with a Hugging Face name or folder, and no point file",
        )
        layer = None if model is None else _read_layer(model)
        mu, eta = _read_points([points, queries], tables, standardize)
        return inspection.probe(mu, queries=eta, model=layer, **common, **shape)

    def run() -> mf.Report:
        if model is None or points is not None or _is_checkpoint(model):
            report = on_points()
        else:
            report = on_tokens(model)
        inputs = given(
            points=points, queries=queries, model=model, text=text, pair=pair, image=image
        )
        return dataclasses.replace(report, config=report.config | inputs | reading)

    with compilation_cache(enabled=not no_cache):
        deliver(run, out, json=json)


def _is_checkpoint(name: str) -> bool:
    path = Path(name)
    return path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())


def _read_layer(name: str) -> mf.Layer:
    import jax

    is_checkpoint = _is_checkpoint(name)
    with jax.enable_x64(is_checkpoint):
        model = mf.load(name) if is_checkpoint else mf.from_pretrained(name)
    layer = model.body if isinstance(model, mf.TokenModel) else model
    if not isinstance(layer, mf.Layer):
        raise ValueError(f"{name} holds a {type(layer).__name__}; --model needs a saved layer.")
    return layer


def _read_points(
    paths: list[Path | None], tables: Tables, standardize: bool
) -> list[mf.Measure | None]:
    import jax

    # Centring in float64 keeps the digits of coordinates that share a large offset.
    with jax.enable_x64(True) if standardize else contextlib.nullcontext():
        files = tables.read(*filter(None, paths)) if any(paths) else []
    for file in files:
        tell(str(file))
    measures = (standardized(file.measure) if standardize else file.measure for file in files)
    return [None if path is None else next(measures) for path in paths]
