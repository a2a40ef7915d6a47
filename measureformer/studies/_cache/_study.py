"""What compressing a prompt costs in predictions and in recall, beside other methods."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from measureformer import io
from measureformer._base import digest, generator, require_seed, track
from measureformer.results import Report
from measureformer.studies._cache._prompts import CODE, LONG, NEXT, PROSE, plant
from measureformer.studies._cache._report import claims, sections
from measureformer.studies._cache._trial import HEADLINE, run_trial
from measureformer.studies._store import Directory, Scale, Store, at_scale

_SMOL, _GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
_LONG_LENGTH = 2048


@dataclasses.dataclass(frozen=True)
class _Grid:
    models: tuple[str, ...]
    texts: tuple[str, ...]
    length: int = 512
    factors: tuple[int, ...] = (4, HEADLINE, 16, 32)


_GRIDS = {
    "smoke": _Grid(("distilbert/distilgpt2",), PROSE[:1], 128, (HEADLINE,)),
    "default": _Grid((_SMOL,), (*PROSE[:2], *CODE[:2])),
    "full": _Grid((_SMOL, _GPT2), (*PROSE, *CODE)),
}


def cache(
    *,
    scale: Scale = "default",
    seed: int = 0,
    directory: Directory = None,
    models: Sequence[str] | None = None,
) -> Report:
    """Compress prompts to between 1/4 and 1/32 of their cache, by our method and by five others.

    The models are downloaded, which needs the `hub` extra.

    Args:
        scale: "smoke" takes one short text on DistilGPT2, and "default" four texts of 512 tokens on
            SmolLM2. "full" takes twelve, four of them of 2,048 tokens, on SmolLM2 and GPT-2.
        seed: Decides the planted facts and the rehearsed queries.
        directory: Keeps each text's scores, so that a killed run resumes.
        models: Hub names or folders of other language models to try.
    """
    require_seed(seed)
    grid = at_scale(scale, _GRIDS)
    if models is not None and (isinstance(models, str) or not models):
        raise ValueError(f"models must list one or more names or folders, but got {models!r}.")
    names, store = [str(name) for name in models or grid.models], Store(directory)
    prompts = [prompt for name in names for prompt in _prompts(name, grid, seed, store)]
    return Report(
        name="cache",
        config={"scale": scale, "seed": seed, "models": names},
        results={"prompts": prompts},
        claims=claims(prompts),
        sections=sections(prompts),
    )


def _prompts(name: str, grid: _Grid, seed: int, store: Store) -> Iterator[dict[str, Any]]:
    model, room = io.from_pretrained(name), io.context_length(name) - NEXT
    weights = digest(model)
    for text in track(grid.texts, name):
        length = min(_LONG_LENGTH if text in LONG else grid.length, room)
        planting, key = jax.random.split(
            jax.random.fold_in(jax.random.key(seed), (PROSE + CODE).index(text))
        )
        prompt = plant(name, text, length, generator(planting))
        trial = functools.partial(run_trial, key, model, prompt, grid.factors)
        scores = store.get(text, [name, weights, seed, prompt, grid.factors], trial)
        kind = "prose" if text in PROSE else "code"
        about = {"model": name, "text": text, "kind": kind, "tokens": length}
        yield about | {"scores": scores} | dataclasses.asdict(prompt)
