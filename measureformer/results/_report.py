"""The record of one run."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from measureformer._base import Result, plain, read_within, write_together
from measureformer.results import _render
from measureformer.results._claim import Claim
from measureformer.results._sections import Section

FORMAT = 1
_KEYS = {"name": str, "config": dict, "environment": dict, "results": dict, "claims": list}
_MAX_BYTES = 256 * 2**20


def _environment() -> dict[str, Any]:
    return {
        "measureformer": importlib.metadata.version("measureformer"),
        "jax": jax.__version__,
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
    }


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report(Result):
    """What a probe or a study found, as data and as a page.

    It prints as a short table in a terminal, and shows as its page in a notebook. The data are
    strict JSON: NaN is stored as null, and the infinities as "inf" and "-inf".

    Attributes:
        name: The study's name.
        config: What was run.
        results: What came out.
        claims: Statements checked against this run.
        sections: The text, tables and figures of the page. They are kept in report.html alone.
        environment: Versions and device.
    """

    name: str
    config: dict[str, Any]
    results: dict[str, Any]
    claims: Sequence[Claim] = ()
    sections: Sequence[Section] = dataclasses.field(default=(), compare=False)
    environment: dict[str, Any] = dataclasses.field(default_factory=_environment)

    def __post_init__(self) -> None:
        # A report in memory then equals the same report read back.
        vars(self).update(
            config=plain(self.config), results=plain(self.results), claims=tuple(self.claims)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of report.json."""
        return {"format": FORMAT} | {key: plain(getattr(self, key)) for key in _KEYS}

    def to_json(self) -> str:
        """Return the text of report.json."""
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)

    def to_html(self) -> str:
        """Return one self-contained page, with the figures inside it."""
        return self._page(standalone=True)

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write report.json and report.html in `directory`, and return the page's path.

        An earlier report there stays whole unless both new files could be written.
        """
        page = Path(directory) / "report.html"
        texts = {page.with_suffix(".json"): self.to_json() + "\n", page: self.to_html()}
        write_together({path: text.encode(errors="replace") for path, text in texts.items()})
        return page

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report.json of at most 256 MiB, or the folder that holds one."""
        path = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
        content = read_within(path, _MAX_BYTES, "Is it a report.json?")
        try:
            data = json.loads(content)
            if data["format"] in range(1, FORMAT + 1):
                return cls(**_checked(data))
            newer = data["format"] > FORMAT
        except (ValueError, KeyError, TypeError, RecursionError):
            newer = False
        if newer:
            raise ValueError(
                f"{path} has format {data['format']}, and this release reads up to {FORMAT}; "
                "upgrade measureformer."
            )
        raise ValueError(
            f"{path} is not a whole measureformer report; run the command again to remake it."
        )

    def __repr__(self) -> str:
        return _render.text(self.__rich__())

    def __rich__(self) -> Any:
        return _render.summary(self.name, self.sections, self.claims)

    def _repr_html_(self) -> str:
        return self._page(standalone=False)

    def _page(self, *, standalone: bool) -> str:
        settings = [*self.config.items(), *self.environment.items()]
        return _render.page(self.name, self.sections, self.claims, settings, standalone=standalone)


def _checked(data: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a stored report, or raise if it could not be printed and saved."""
    if not all(isinstance(data[key], kind) for key, kind in _KEYS.items()):
        raise TypeError("A part of the report has another type.")
    claims = [Claim(**plain(claim)) for claim in data["claims"]]
    for claim in claims:
        if not (isinstance(claim.expected, dict | None) and isinstance(claim.holds, bool | None)):
            raise TypeError("A claim has no range or no verdict.")
    return {key: plain(data[key]) for key in _KEYS} | {"claims": claims}
