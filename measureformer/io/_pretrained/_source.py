"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import importlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from measureformer._base import read_within

_MAX_BYTES = 64 * 2**20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})$")


class Source:
    """The files of one model. Those on the hub are downloaded one by one, as they are needed."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"Expected a hub name or a folder, but got a {type(name_or_folder).__name__}."
            )
        self.name = os.fspath(name_or_folder)
        path = Path(os.path.expanduser(self.name))  # noqa: PTH111 (Path's raises on "~typo")
        self.folder = path if self.name and path.is_dir() else None
        if path.is_file():
            raise ValueError(
                f"{self.name} is a file. Give the folder that holds config.json and the weights, "
                "or open a measureformer checkpoint with mf.load."
            )
        on_hub = isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(self.name)
        if self.folder is None and not on_hub:
            raise FileNotFoundError(
                f"There is no folder {self.name!r}. Give a model's folder, or a hub name such as "
                "'distilbert/distilgpt2'."
            )
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision must name a branch, a tag or a commit, not {revision!r}.")
        if revision is not None and self.folder is not None:
            raise ValueError(
                f"{self.name} is a folder, which has no revisions; leave revision out."
            )
        self._at = {} if revision is None else {"revision": revision}

    def find(self, *files: str) -> Path | None:
        """Return the local path of the first of `files` that the model has, or None.

        Raises:
            OSError: None was found, and the hub did not say that they are absent.
        """
        failure = None
        for file in files:
            try:
                if not self._is_known_absent(file) and (path := self._fetch(file)):
                    return path
            except OSError as error:
                failure = failure or error
        if failure:
            raise failure
        return None

    def require(self, file: str) -> Path:
        """Return the local path of `file`, which must exist."""
        path = self._fetch(file)
        if path is None:
            raise self.missing(file, "Give a model as transformers saves it, with save_pretrained.")
        return path

    def overrides(self, file: str) -> dict[str, Any] | None:
        """Read a JSON file that most models can do without. It is empty if it is absent.

        If the hub cannot say, warn and return None, so that a model's main files work offline.
        """
        try:
            path = self.find(file)
        except OSError as error:
            warnings.warn(f"Going on without any settings in {file}. {error}", stacklevel=4)
            return None
        return {} if path is None else read_json(path)

    def missing(self, file: str, remedy: str) -> FileNotFoundError:
        """Return the error for a file that was not found."""
        where = "in the folder" if self.folder else "on the hub for"
        check = "" if self.folder else f" Check the name{' and the revision' * len(self._at)} too."
        return FileNotFoundError(f"Found no {file} {where} {self.name}. {remedy}{check}")

    def _is_known_absent(self, file: str) -> bool:
        """Ask the hub's local cache, which remembers absent files and answers offline too."""
        if self.folder is not None:
            return False
        known = self._hub().try_to_load_from_cache(self.name, file, **self._at)
        return not isinstance(known, str | None)

    def _fetch(self, file: str) -> Path | None:
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        hub = self._hub()
        try:
            return Path(hub.hf_hub_download(self.name, file, **self._at))
        except Exception as error:  # The client's errors share no base across its versions.
            if _says_absent(error):
                return None
            causes = filter(None, (error.__cause__, error))
            reason = " ".join(" ".join(map(str, causes)).split())
            raise OSError(
                f"{self.name} is not a folder, and its {file} could not be downloaded: {reason} "
                "Check the name and the network; a gated model needs `hf auth login`."
            ) from error

    def _hub(self) -> Any:
        return import_extra("huggingface_hub", f"Downloading {self.name} (it is not a folder)")


def commit(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> str | None:
    """Return the hub commit that a model's files come from, or None for a folder of one's own."""
    folder = Source(name_or_folder, revision).require("config.json").parent
    snapshot = _SNAPSHOT.search(folder.resolve().as_posix())
    return snapshot[1] if snapshot else None


def _says_absent(error: Exception) -> bool:
    errors = importlib.import_module("huggingface_hub.errors")
    if isinstance(error, errors.LocalEntryNotFoundError):
        # This wraps any failure, from a lost connection to a mirror's plain 404.
        return getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
    return isinstance(error, errors.EntryNotFoundError)


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a file that holds one JSON object, or else one list."""
    text = read_bytes(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fetch it again.") from error
    if not isinstance(content, kind):
        wanted = "object" if kind is dict else "list"
        raise ValueError(f"{path} must hold a JSON {wanted}, but holds a {type(content).__name__}.")
    return content


def read_bytes(path: Path) -> bytes:
    """Read one of a model's files of settings or of words."""
    return read_within(path, _MAX_BYTES, "Fetch it again.")


def import_extra(module: str, purpose: str) -> Any:
    """Import a module of the `hub` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs {module}. Install it with: pip install "measureformer[hub]"'
        ) from error
