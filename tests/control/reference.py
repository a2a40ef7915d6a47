"""The control problem written out plainly in NumPy float64."""

import itertools

import numpy as np

from measureformer import control


def random_actions(rng, count, dim, beta=0.5):
    W, A, Q, K, V = rng.uniform(-1, 1, (5, count, dim, dim))
    return control.Actions(W=W, A=A, b=rng.uniform(-1, 1, (count, dim)), Q=Q, K=K, V=V, beta=beta)


def attend(queries, keys, values, beta=0.5, masses=1.0):
    scores = np.exp(beta * queries @ keys.mT) * masses
    return scores / scores.sum(axis=-1, keepdims=True) @ values


def task(rng, count, tokens, dim, noise=0.0):
    x = rng.uniform(-1, 1, (count, tokens, dim))
    return x, np.clip(attend(x, x, x) + noise * rng.normal(size=x.shape), -1, 1)


def centres(cells):
    return np.linspace(-1, 1, 2 * cells + 1)[1::2]


def nearest(x, cells):
    if cells is None:
        return x
    return centres(cells)[np.abs(x[..., None] - centres(cells)).argmin(axis=-1)]


def run(actions, choices, x, cells=None, masses=1.0):
    weights = [np.asarray(getattr(actions, name), np.float64) for name in "WAbQKV"]
    x = nearest(x, cells)
    for choice in choices:
        W, A, b, Q, K, V = (stack[choice] for stack in weights)
        mixed = attend(x @ Q.T, x @ K.T, x @ V.T, actions.beta, masses)
        x = nearest(np.clip(np.maximum(x @ A.T + b, 0) @ W.T + mixed, -1, 1), cells)
    return x


def losses(actions, choices, x, y, cells=None):
    return np.sum((run(actions, choices, x, cells) - nearest(y, cells)) ** 2, axis=2).mean(axis=1)


def sequences(actions, depth):
    return list(itertools.product(range(len(actions)), repeat=depth))


def all_pairs(tokens, dim, cells):
    pairs = np.array(list(itertools.product(centres(cells), repeat=2 * tokens * dim)))
    return pairs.reshape(-1, 2, tokens, dim).swapaxes(0, 1)


def rho(x, y, other_x, other_y):
    def rms(a, b):
        return np.sqrt(np.sum((a[:, None] - b[None]) ** 2, axis=3).mean(axis=2))

    return rms(x, other_x) + rms(y, other_y)
