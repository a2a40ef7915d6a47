"""The model: a block that maps one state of a problem to the next."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from measureformer._base import Frozen, require_sizes
from measureformer.core import MLP, Attention, Linear, Measure, Norm, Residual, Transformer
from measureformer.reasoning._positions import Disentangled


class Reasoner(Frozen, tag="reasoner"):
    """A causal transformer that is applied to its own output until a problem is solved.

    A token is the sum of its factors' embeddings. At the *slots*, the tokens that hold the state,
    a latent vector stands in for the last factor's. One `step` updates all of those vectors.

    Args:
        factors: An embedding table for each factor of a token, `[ids, d]`.
        body: Its blocks, and a final norm.
        head: Reads the last factor from a slot.
        steps: A fixed number of steps, where 1 is a feed-forward model. With None, the number
            follows the input.
        anchored: Whether a step's output is decoded and embedded afresh. If not, the hidden state
            is carried over.
        slots_only: Whether the first block alone reads the other tokens. If not, every block does.
    """

    factors: tuple[jax.Array, ...]
    body: Transformer
    head: Linear
    steps: int | None = None
    anchored: bool = True
    slots_only: bool = False

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        vocabulary: Sequence[int],
        dim: int = 96,
        depth: int = 2,
        heads: int = 6,
        hidden: int | None = None,
        reach: int = 8,
        window: int | None = None,
        focus: float = 0.0,
        slots_only: bool = False,
        steps: int | None = None,
        anchored: bool = True,
    ) -> "Reasoner":
        """Draw pre-norm blocks with SwiGLU MLPs, and DeBERTa positions where they read tokens.

        `window`, `focus` and `slots_only` are priors that the paper does not use. With them, a
        small model learns in minutes.

        Args:
            key: A random key.
            vocabulary: The number of ids in each factor. States take their ids from the last.
            dim: The width.
            depth: The number of blocks in a step.
            heads: Attention heads in a block.
            hidden: The MLPs' width, 2 × `dim` by default. The first of several has half of `dim`.
            reach: Offsets beyond this look alike to attention.
            window: If given, the first block sees only this many tokens, its own included.
            focus: Head h of the first block starts with this score on the token h + 1 places back.
            slots_only: As in the constructor. It is about twice as fast.
            steps: As in the constructor.
            anchored: As in the constructor.
        """
        hidden = 2 * dim if hidden is None else hidden
        require_sizes(dim=dim, depth=depth, heads=heads, hidden=hidden, reach=reach)
        require_sizes(steps=1 if steps is None else steps)
        if not isinstance(vocabulary, Sequence) or not vocabulary:
            raise ValueError(
                f"vocabulary must list the size of each factor, as task.vocabulary does; got "
                f"{vocabulary!r}."
            )
        require_sizes(**{f"vocabulary[{index}]": size for index, size in enumerate(vocabulary)})
        factors_key, head_key, *block_keys = jax.random.split(key, depth + 2)
        norm = Norm.init(key, dim=dim, rms=True, bias=False)
        blocks = []
        for index, block_key in enumerate(block_keys):
            keys, first = jax.random.split(block_key, 3), index == 0
            positions = Disentangled.init(
                keys[0], heads=heads, head_dim=-(-dim // heads), reach=reach, focus=focus * first
            )
            attention = Attention.init(
                keys[1],
                dim=dim,
                heads=heads,
                causal=True,
                window=window if first else None,
                encoding=positions if first or not slots_only else None,
            )
            width = -(-dim // 2) if first and depth > 1 else hidden
            mlp = MLP.init(keys[2], dim=dim, hidden=width, activation="silu", gated=True)
            blocks.append(Transformer(Residual(norm, attention), Residual(norm, mlp)))
        factors = tuple(
            0.5 * jax.random.normal(jax.random.fold_in(factors_key, index), (size, dim))
            for index, size in enumerate(vocabulary)
        )
        head = Linear.init(head_key, dim=dim, out_dim=vocabulary[-1])
        return cls(factors, Transformer(*blocks, norm), head, steps, anchored, slots_only)

    @property
    def vocabulary(self) -> tuple[int, ...]:
        """The number of ids in each factor."""
        return tuple(len(table) for table in self.factors)

    def embed(self, state: jax.Array) -> jax.Array:
        """Return the latent vectors, `[n, d]`, of one state, `[n]`."""
        return self.factors[-1][state]

    def step(
        self, tokens: jax.Array, slots: jax.Array, latent: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Take one step on one problem. Use `jax.vmap` for a batch.

        Args:
            tokens: `[length, factors]` ids, with -1 for padding.
            slots: `[n]` indices of the tokens that hold the state, with -1 for padding.
            latent: `[n, d]`, from `embed` or from the step before.

        Returns:
            The next latent vectors, and the logits of the next state, `[n, ids]`, in the order
            that `jax.lax.scan` expects. Gradients pass an anchor straight through.
        """
        hidden = self._hidden(tokens, slots, latent)
        logits = self.head._apply(hidden)
        if not self.anchored:
            return hidden, logits
        soft = jax.nn.softmax(logits)
        through = (soft - jax.lax.stop_gradient(soft)) @ self.factors[-1]
        return self.embed(logits.argmax(axis=-1)) + through, logits

    def _hidden(self, tokens: jax.Array, slots: jax.Array, latent: jax.Array) -> jax.Array:
        rows = [table[ids] for table, ids in zip(self.factors, tokens.T, strict=True)]
        x = sum(rows[:-1], rows[-1].at[slots].set(latent, mode="drop", wrap_negative_indices=False))
        context = Measure(x, log_weights=_padding(tokens[:, 0]), positions=jnp.arange(len(x)))
        # Only the slots are read in the end, so the last block need not update any other token.
        wide = 0 if self.slots_only else len(self.body) - 2
        context = self.body[:wide](context)
        queries = Measure(context.points[slots], log_weights=_padding(slots), positions=slots)
        return self.body[wide + 1 :](self.body[wide](context, queries)).points


def _padding(ids: jax.Array) -> jax.Array:
    return jnp.where(ids < 0, -jnp.inf, 0.0)
