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


def chain_problems(graphs: Graphs, *, substitute: bool) -> Problems:
    """Pose each graph as one step, in which every slot's word turns into the word after it.

    The slots are the words of the chain, and the prompt's defining words so that later blocks can
    see the prompt. Greedy decoding writes the right chain exactly when all of these are right.
    """
    ids, (count, prompt, _), nodes = words(graphs.task), graphs.tokens.shape, graphs.names.shape[1]
    gained = 2 + 2 * graphs.task.operands * substitute  # "= value", and "= numbers" before it
    chain = prompt + gained * (nodes - graphs.task.leaves)
    text = np.full((count, prompt + 1 + chain), -1, np.int32)
    slots = np.full((count, nodes + chain), -1, np.int32)
    for row in range(count):
        thought = graphs.chain_of_thought(row, substitute=substitute)
        line = f"{graphs.text(row)} {_MARKER} {thought}".split()
        text[row, : len(line)] = [ids[word] for word in line]
        read = [*graphs.slots[row], *range(line.index(_MARKER), len(line) - 1)]
        slots[row, : len(read)] = read
    before, after = (np.take_along_axis(text, slots + ahead, axis=1) for ahead in (0, 1))
    return Problems(text[..., None], slots, np.stack([before, after], axis=1))
