"""The public names, signatures, fields and flags stay. Additions pass, and anything else fails.

`python -m tests.test_api` pins what has been added since the snapshot.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import itertools
import json
import os
import re
import typing
from pathlib import Path
from unittest import mock

import pytest

import measureformer as mf
from measureformer.cli import main

SNAPSHOT = Path(__file__).parent / "data" / "api.json"
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    """Spell a signature without its annotations: `["a", "b=1", "*", "c=None"]`."""
    signature = inspect.signature(function)
    public = [p for name, p in signature.parameters.items() if not re.match("self$|_", name)]
    parts = [re.sub(r"<.*>", "...", str(p.replace(annotation=p.empty))) for p in public]
    kinds = [p.kind for p in public]
    parts = [
        f"/{part}" if p.kind == p.POSITIONAL_ONLY else part
        for p, part in zip(public, parts, strict=True)
    ]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        parts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return parts


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("measureformer")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def describe(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from describe(f"{path}.{name}", getattr(value, name))
        return
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    is_function = callable(value) and not is_error and typing.get_origin(value) is None
    yield path, parameters(value) if is_function else None
    if inspect.isclass(value):
        for name in members(value):
            member = getattr(value, name, None)
            yield f"{path}.{name}", parameters(member) if callable(member) else None


def flags(command):
    """Yield each flag and each choice that a command's help lists."""
    shown = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="400"),
        contextlib.redirect_stdout(shown),
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    for line in re.findall(r"^\W?\s*(--[a-z]\S*(?: \{\S+\})?|\{\S+\})", shown.getvalue(), re.M):
        flag = re.match(r"[-\w]*", line)[0]
        for choice in re.search(r"\{(.*)\}|$", line).groups("")[0].split(","):
            yield " ".join(f"measureformer {command} {flag} {choice}".split()), None


def surface():
    found = dict(describe("mf", mf))
    # These belong to a result whose class is private.
    tokens = typing.get_type_hints(mf.tokenize)["return"]
    found |= {
        f"mf.tokenize().{name}": None
        for name in ("ids", "pieces", "types", "encode", "decode")
        if hasattr(tokens, name)
    }
    for command in ("probe", "w1", "generate", "study"):
        found.update(flags(command))
    return found


def accepts(new, old):
    """Whether every call that fits the signature `old` means the same under `new`."""

    def places(parts):
        """The parameters that can be given by position, without their defaults."""
        ahead = itertools.takewhile(lambda part: part != "*" and "**" not in part, parts)
        names = [part.partition("=")[0] for part in ahead]
        return next((names[: i + 1] for i, name in enumerate(names) if "*" in name), names)

    kept = all(any(p == part or p.startswith(f"{part}=") for p in new) for part in set(old) - {"*"})
    optional = all("=" in part or "*" in part for part in set(new) - set(old))
    return kept and optional and places(new)[: len(places(old))] == places(old)


def options(signatures):
    """Name each parameter by itself, so that a new one is pinned without editing an old entry."""
    return {f"{name}({part})": None for name, parts in signatures.items() for part in parts or ()}


def breaks(now, pinned):
    now = now | options(now)
    return [
        f"{name}: was {old}, is {now.get(name, 'gone')}"
        for name, old in pinned.items()
        if name not in now
        or (old is None) != (now[name] is None)
        or (old is not None and not accepts(now[name], old))
    ]


def test_nothing_public_is_removed_or_changed():
    pinned = json.loads(SNAPSHOT.read_text("utf-8"))
    assert {"mf.w1", "mf.Bracket.lower", "measureformer study --scale full"} <= pinned.keys()
    assert breaks(surface(), pinned) == []


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
    ],
)
def test_additions_pass_and_other_changes_do_not(function, passes):
    pinned = {"f": ["a", "b=1", "*", "c=2"], "T.field": None}
    now = {"f": parameters(function), "T.field": None, "g": []}
    assert (breaks(now, pinned) == []) == passes
    assert breaks({"f": pinned["f"]}, pinned) == ["T.field: was None, is gone"]


@pytest.mark.parametrize("package", ["core", "kernels", "transport", "io"])
def test_packages_without_a_namespace_lend_every_name_to_the_top(package):
    assert set(importlib.import_module(f"measureformer.{package}").__all__) <= set(mf.__all__)


if __name__ == "__main__":
    current = surface()
    pinned = json.loads(SNAPSHOT.read_text("utf-8"))
    if broken := breaks(current, pinned):
        raise SystemExit("\n".join(broken))
    added = options(current).keys() - options(current | pinned).keys()
    current = current | pinned | dict.fromkeys(added)
    lines = (f"{json.dumps(name)}: {json.dumps(current[name])}" for name in sorted(current))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
