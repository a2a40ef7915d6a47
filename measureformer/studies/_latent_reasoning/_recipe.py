"""How one model of the study is built, trained and kept."""

import dataclasses
import functools
import shutil
from typing import Any, Literal

import jax
import numpy as np

from measureformer import io, reasoning, training
from measureformer.core import Attention, Rotary
from measureformer.studies._latent_reasoning._chain import chain_problems, words
from measureformer.studies._store import Store
from measureformer.tasks import GraphArithmetic, Graphs

MAX_DEPTH = 6  # of training graphs, as in the paper


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides a trained model, but for its seed. See `reasoning` for the arguments."""

    task: GraphArithmetic
    nodes: int
    updates: int
    batch: int
    optimizer: Literal["muon", "adamw"] = "muon"
    rate: float = 0.02  # Muon's; that of its Adam is half as much
    # The share of leaves set to 0, which starts to fall and ends at these shares of the run.
    zeros: tuple[float, float, float] = (0.8, 0.2, 0.4)
    # The share of the run that starts it on smaller graphs, their nodes, and their batch.
    warm_up: tuple[float, int, int] | None = None
    # Whether repeat r has the plain seed `seed + r`, as the model that the manual ships has.
    plain_seeds: bool = False

    dim: int
    layers: int
    heads: int
    hidden: int | None = None
    reach: int = 8
    rotary: bool = False

    window: int | None
    focus: float = 30.0
    slots_only: bool = True

    steps: int | None = None
    supervised: bool = True
    anchored: bool = True
    corruption: float = 0.5
    chain: Literal[False, "plain", "annotated"] = False

    def pose(self, graphs: Graphs) -> reasoning.Problems | Graphs:
        """Return the graphs as this model reads them."""
        if not self.chain:
            return graphs
        return chain_problems(graphs, annotate=self.chain == "annotated")

    def draw(self, key: jax.Array, update: int) -> reasoning.Problems | Graphs:
        """Return the batch of one update."""
        most, start, end = self.zeros
        zeros = float(np.interp(update / self.updates, [start, end], [most, 0]))
        nodes, batch = self.nodes, self.batch
        if self.warm_up is not None and update < self.warm_up[0] * self.updates:
            _, nodes, batch = self.warm_up
        graphs = self.task.sample(key, batch, nodes=nodes, max_depth=MAX_DEPTH, zeros=zeros)
        return self.pose(graphs)

    def init(self, key: jax.Array) -> reasoning.Reasoner:
        """Draw the untrained model."""
        model = reasoning.Reasoner.init(
            key,
            vocabulary=(len(words(self.task)),) if self.chain else self.task.vocabulary,
            dim=self.dim,
            depth=self.layers,
            heads=self.heads,
            hidden=self.hidden,
            reach=self.reach,
            window=self.window,
            focus=self.focus,
            slots_only=self.slots_only,
            steps=self.steps,
            anchored=self.anchored,
        )
        if not self.rotary:
            return model
        return jax.tree.map(
            lambda node: node.replace(encoding=Rotary()) if isinstance(node, Attention) else node,
            model,
            is_leaf=lambda node: isinstance(node, Attention),
        )


@dataclasses.dataclass(frozen=True)
class Run:
    """A recipe and a seed. The model is trained when first needed, and kept in the store."""

    store: Store
    recipe: Recipe
    seed: int
    repeat: int

    def measure(self, function: Any, **options: Any) -> Any:
        """Return `function(key, model, recipe, **options)`, from disk if it has finished before."""

        def compute() -> Any:
            return function(self._keys[2], self.model, self.recipe, **options)

        return self.store.get(function.__name__, self._config | options, compute)

    @property
    def file(self) -> str | None:
        """The checkpoint's name within the study's folder."""
        folder = self.store.scratch("reasoner", self._config)
        return None if folder is None else f"{folder.parent.name}/{folder.name}.safetensors"

    @functools.cached_property
    def model(self) -> reasoning.Reasoner:
        """The trained model."""
        folder = self.store.scratch("reasoner", self._config)
        path = None if folder is None else folder.with_suffix(".safetensors")
        if path is not None and path.exists():
            return io.load(path)
        recipe = self.recipe
        model = reasoning.train(
            self._keys[1],
            jax.jit(recipe.init)(self._keys[0]),
            recipe.draw,
            steps=recipe.updates,
            supervised=recipe.supervised,
            corruption=recipe.corruption,
            optimizer=_optimizer(recipe),
            directory=folder,
        ).model
        if folder is not None and path is not None:
            io.save(path, model)
            shutil.rmtree(folder, ignore_errors=True)
        return model

    @property
    def _config(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "seed": self.seed, "repeat": self.repeat}

    @property
    def _keys(self) -> jax.Array:
        if self.recipe.plain_seeds:
            return jax.random.split(jax.random.key(self.seed + self.repeat), 3)
        return jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.repeat), 3)


def _optimizer(recipe: Recipe) -> Any:
    import optax

    if recipe.optimizer == "adamw":
        return optax.adamw(1e-3, weight_decay=0.01)
    return training.muon(recipe.updates, rate=recipe.rate, adam_rate=recipe.rate / 2, decay=0.03)
