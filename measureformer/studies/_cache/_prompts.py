"""The study's texts, and the facts that are planted in them.

Each file in `texts/` is the middle of a longer work. The manual credits them.
"""

import dataclasses
from importlib.resources import files

import numpy as np

from measureformer.io import tokenize

NEXT = 64  # real tokens after the prompt, on which the KL is measured
PROSE = ("persuasion", "thursday", "parents-assistant", "stories", "moby-dick", "lincoln")
CODE = ("tableparser", "circuit", "statemachine", "frontend", "states", "lemon")
LONG = (*PROSE[-2:], *CODE[-2:])

_COLOURS = ("blue", "red", "green", "black")
_PLACES = (0.15, 0.35, 0.55, 0.75)  # of the facts, as shares of the prompt


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A prompt, the tokens that really follow it, and a question and its answer for each fact."""

    ids: list[int]
    following: list[int]
    questions: list[list[int]]
    answers: list[list[int]]


def plant(model: str, text: str, length: int, rng: np.random.Generator) -> Prompt:
    """Make a prompt of `length` tokens from a text, with four door codes in it."""
    tokens = tokenize(model, (files(__package__) / "texts" / f"{text}.txt").read_text("utf-8"))
    ids, questions, answers = tokens.opening + tokens.text, [], []
    codes = rng.integers(1000, 10_000, len(_COLOURS))
    for place, colour, code in zip(_PLACES, rng.permutation(_COLOURS), codes, strict=True):
        fact, at = f"The code for the {colour} door is", round(place * length)
        ids[at:at] = tokens.encode(f"\n{fact} {code}.\n")
        question = f"\n\nQuestion: What is the code for the {colour} door?\nAnswer: {fact}"
        questions.append(tokens.encode(question))
        answers.append(tokens.encode(f" {code}"))
    if len(ids) < length + NEXT:
        raise ValueError(f"{model} reads {text} as only {len(ids)} tokens; choose another model.")
    return Prompt(ids[:length], ids[length : length + NEXT], questions, answers)
