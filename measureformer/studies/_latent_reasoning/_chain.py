"""Chain of thought, posed to a reasoner as next-word prediction."""

import functools

import numpy as np

from measureformer.reasoning import Problems
from measureformer.tasks import GraphArithmetic, Graphs

_MARKER = "<think>"


@functools.cache
def words(task: GraphArithmetic) -> dict[str, int]:
    """Number the words of the task's texts."""
    names = (f"x{name}" for name in range(task.names))
    every = [*map(str, range(task.modulus)), *names, *"+-*=;", _MARKER]
    return {word: index for index, word in enumerate(every)}


def annotated(graphs: Graphs, index: int) -> str:
    """Repeat a graph's text with each variable's value after it: `x42 17 + x7 5 = x3 22 ;`."""
    pairs = zip(graphs.names[index].tolist(), graphs.values[index].tolist(), strict=True)
    known = {f"x{name}": f"x{name} {value}" for name, value in pairs}
    return " ".join(known.get(word, word) for word in graphs.text(index).split())


def chain_problems(graphs: Graphs, *, annotate: bool) -> Problems:
    """Pose each graph as one step, in which every slot's word turns into the word after it.

    Greedy decoding writes the right chain exactly when all of these are right.
    """
    ids, (count, prompt, _), nodes = words(graphs.task), graphs.tokens.shape, graphs.names.shape[1]
    # An equation gains a value after each variable, or else "= value".
    chain = prompt + nodes * (graphs.task.operands + 1 if annotate else 2)
    text = np.full((count, prompt + 1 + chain), -1, np.int32)
    slots = np.full((count, chain), -1, np.int32)
    for row in range(count):
        thought = annotated(graphs, row) if annotate else graphs.chain_of_thought(row)
        line = f"{graphs.text(row)} {_MARKER} {thought}".split()
        text[row, : len(line)] = [ids[word] for word in line]
        read = range(line.index(_MARKER), len(line) - 1)
        slots[row, : len(read)] = read
    before, after = (np.take_along_axis(text, slots + ahead, axis=1) for ahead in (0, 1))
    return Problems(text[..., None], slots, np.stack([before, after], axis=1))
