"""The latest state of one run, kept by Orbax, and the record of which run it is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from measureformer._base import digest, is_key, require_writable


class Checkpoints:
    """Saves and restores one run. Orbax renames a checkpoint into place only once it is whole.

    Args:
        directory: The run's folder. Only its `checkpoints` subfolder is touched.
        run: Digests that identify the run, by the words used to report a difference.
        batch_at: The batch of a step. The last one trained on is part of the record too, which
            tells apart curricula that start alike.
    """

    def __init__(
        self, directory: str | os.PathLike[str], run: dict[str, str], batch_at: Callable[[int], Any]
    ) -> None:
        import orbax.checkpoint as ocp

        self._directory = Path(directory)
        self._run = run
        self._batch_at = batch_at
        self.folder = self._directory.resolve() / "checkpoints"
        if not self.folder.is_dir():
            require_writable(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="step",
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(_literal(self.folder), options=options)

    def save(self, done: int, state: Any, losses: np.ndarray) -> None:
        """Replace the checkpoint with the state after `done` steps."""
        import orbax.checkpoint as ocp

        contents = ocp.args.Composite(
            run=ocp.args.JsonSave(self._record(done)),
            arrays=ocp.args.StandardSave(_arrays(state, losses)),
        )
        try:
            self._manager.save(done, args=contents, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(
                f"Cannot save step {done} in {self._directory}; is the disk full? Any earlier "
                "checkpoint is whole, so make room and run the same call again."
            ) from error

    def restore(self, state: Any, losses: np.ndarray) -> tuple[int, Any, np.ndarray]:
        """Return the steps done, the state and the losses: those given, if nothing is saved."""
        import orbax.checkpoint as ocp

        done = self._manager.latest_step()
        if done is None:
            return 0, state, losses
        self._check_run(done, self._read(done, run=ocp.args.JsonRestore())["run"])
        template = ocp.args.StandardRestore(_arrays(state, losses))
        arrays = self._read(done, arrays=template)["arrays"]
        leaves, structure = jax.tree.flatten(state)
        leaves = [_like(leaf, arrays.get(str(index))) for index, leaf in enumerate(leaves)]
        return done, jax.tree.unflatten(structure, leaves), np.array(arrays["losses"])

    def _record(self, done: int) -> dict[str, str]:
        return {**self._run, "latest batch": digest(self._batch_at(done - 1))}

    def _check_run(self, done: int, saved: dict[str, str]) -> None:
        differences = [name for name, value in self._run.items() if saved.get(name) != value]
        # Only the same run is sure to have a batch for that step.
        if not differences and saved != self._record(done):
            differences = ["data"]
        if differences:
            raise ValueError(
                f"{self._directory} holds a checkpoint of a different run (it differs in: "
                f"{'; '.join(differences)}). Choose another directory, or delete this one to "
                "start again."
            )

    def _read(self, done: int, **items: Any) -> Any:
        import orbax.checkpoint as ocp

        try:
            return self._manager.restore(done, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore report damage by many types.
            raise ValueError(
                f"The checkpoint in {self._directory} cannot be read. Choose another directory, "
                "or delete this one to start again."
            ) from error


def _literal(folder: Path) -> Any:
    """Return `folder` as a path of Orbax's kind, whose own name is never read as a pattern.

    Orbax globs for the parts of a checkpoint, and its paths do not escape themselves: in `run[1]`
    it would find no parts, or those of `run1`.
    """
    from etils import epath

    class LiteralPath(type(epath.Path(folder))):  # type: ignore[misc]
        def glob(self, pattern: str) -> Iterator[Any]:
            return map(LiteralPath, Path(self).glob(pattern))

    return LiteralPath(folder)


def _arrays(state: Any, losses: np.ndarray) -> dict[str, Any]:
    """Name the leaves by number, so that any pytree can be stored. Orbax refuses empty arrays."""
    leaves = enumerate(jax.tree.leaves(state))
    return {"losses": losses} | {
        str(index): jax.random.key_data(leaf) if is_key(leaf) else leaf
        for index, leaf in leaves
        if leaf.size > 0
    }


def _like(leaf: jax.Array, stored: jax.Array | None) -> jax.Array:
    """Undo what `_arrays` did to one leaf."""
    if stored is None:
        return leaf
    if is_key(leaf):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(leaf))
    return stored
