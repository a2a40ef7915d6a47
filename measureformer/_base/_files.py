"""Reading files within a limit, and writing them so that a failure loses nothing."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path


def read_within(path: str | os.PathLike[str], limit: int, remedy: str) -> bytes:
    """Return a file's content, or raise without reading it if it has more than `limit` bytes."""
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe reports no size, so it is read up to the limit.
        content = b"" if size > limit else file.read(size or limit + 1)
    if max(size, len(content)) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB. {remedy}")
    return content


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write `content` whole, or leave what was at `path` as it was."""
    write_together({Path(path): content.encode() if isinstance(content, str) else content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write each file beside its destination, and rename them only once all are on the disk."""
    staged: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            target = _destination(path)
            staged[target] = target.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                _stage(staged[target], content, target)
            except OSError as error:
                reason = f"{error.strerror}. Nothing was replaced"
                raise OSError(error.errno, reason, str(path)) from error
        for target, scratch in staged.items():
            scratch.replace(target)
    finally:
        for scratch in filter(os.path.exists, staged.values()):
            scratch.unlink()


def require_writable(directory: str | os.PathLike[str], *names: str) -> None:
    """Raise now, before any long work, if `directory` could not take files such as `names`."""
    folder = Path(os.path.realpath(directory))
    existing = next(filter(os.path.exists, (folder, *folder.parents)))
    try:
        # Missing folders are rehearsed inside a scratch one, so that a refusal leaves nothing.
        with tempfile.TemporaryDirectory(dir=existing, prefix=".") as scratch:
            rehearsal = Path(scratch, folder.relative_to(existing))
            rehearsal.mkdir(parents=True, exist_ok=True)
            (rehearsal / "byte").write_bytes(b"\0")
    except OSError as error:
        raise OSError(
            f"Cannot write in {directory}: {error.strerror}. Choose another folder."
        ) from error
    for name in names:
        _destination(Path(directory, name))


def _destination(path: Path) -> Path:
    """Follow links, and refuse to put a file in the place of a folder, a pipe or a device."""
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file. Choose another place.")
    return Path(os.path.realpath(path))


def _stage(scratch: Path, content: bytes, target: Path) -> None:
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with scratch.open("xb") as file:
        if target.exists():
            shutil.copymode(target, scratch)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
