"""What every answer has in common."""

import hashlib
import json
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from outlast.checksums import checksum
from outlast.errors import InputError
from outlast.jobs.atomic import write_atomically
from outlast.report.export import as_csv, as_json, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_RECORD = "result.json"


@dataclass(frozen=True)
class Origin:
    """The command behind a result, a digest of its options, data and model, and how it read the data.

    `subject` names the "model" and the "data", in the place of those in the result's settings.
    """

    command: str
    digest: str
    notes: Sequence[str] = ()
    subject: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Example:
    """One case to look at. Its `cells` stand side by side: under each heading, text or a PNG."""

    title: str
    cells: Mapping[str, str | bytes]


class Result(ABC):
    """An answer that can be printed, shown in a notebook and saved."""

    title: ClassVar[str] = "Result"

    @abstractmethod
    def conclusion(self) -> str:
        """The answer in a few plain sentences."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """The main figures, as numbers."""

    @abstractmethod
    def overview(self) -> pd.DataFrame:
        """The main figures as text for people, with units and intervals."""

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """The data behind the summary and the figures, by file stem."""

    @abstractmethod
    def figures(self) -> dict[str, Figure]:
        """The plots, by file stem."""

    def examples(self) -> list[Example]:
        """What the worst faults did."""
        return []

    @abstractmethod
    def assumptions(self) -> list[str]:
        """What the answer rests on, a sentence each."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The answer as JSON values, with what repeats it under "settings"."""

    def to_json(self, origin: Origin | None = None) -> str:
        """The answer as strict JSON, with its conclusion, its assumptions and the versions that gave it."""
        return as_json(self._record(origin))

    def save(self, folder: str | os.PathLike[str], origin: Origin | None = None) -> None:
        """Write result.json, the tables as CSV, the plots, and report.html, which holds all of it.

        Only the files of this same answer are ever overwritten.
        """
        from outlast.report.page import render

        folder, record, pictures = Path(folder), self._record(origin), self._pictures()
        tables = {"summary": self.summary(), **self.tables()}
        today = datetime.now(UTC).date()  # Only on the page, so that the same run gives the same JSON.
        page = render("report.html", result=self, date=today, record=record, tables=tables, pictures=pictures)
        files = {
            _RECORD: as_json(record).encode(),  # First, since it marks the other files as this answer's.
            **{f"{name}.csv": as_csv(table) for name, table in tables.items()},
            **{f"{name}.png": png for name, png in pictures.items()},
            "report.html": page.encode(),
        }
        require_free(folder, record["digest"], list(files))
        for name, content in files.items():
            write_atomically(folder / name, content)

    def __repr__(self) -> str:
        return f"{self.conclusion()}\n\n{self.overview().to_string()}"

    def _repr_html_(self) -> str:
        from outlast.report.page import render

        return render("notebook.html", result=self, pictures=self._pictures())

    def _pictures(self) -> dict[str, bytes]:
        from outlast.report.style import as_png

        return {name: as_png(figure) for name, figure in self.figures().items()}

    def _record(self, origin: Origin | None) -> dict[str, Any]:
        answer = plain(self.to_dict())
        libraries = {name: version(name) for name in ("outlast", "torch", "numpy")}
        subject = {key: text for key, text in answer.get("settings", {}).items() if key in ("model", "data")}
        record = {
            "format_version": FORMAT_VERSION,
            "conclusion": self.conclusion(),
            "subject": subject | dict(origin.subject if origin else {}),
            **answer,
            "assumptions": [*self.assumptions(), *(origin.notes if origin else ())],
            "command": origin.command if origin else None,
            "digest": origin.digest if origin else hashlib.sha256(as_json(answer).encode()).hexdigest(),
            "versions": {**libraries, "python": platform.python_version()},
        }
        return record | {"checksum": checksum(plain(record))}


def load_result(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a result's JSON, which must match its checksum if it has one.

    Args:
        path: The file, or the folder that holds `result.json`.
    """
    path = Path(path, _RECORD) if Path(path).is_dir() else Path(path)
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        found = record["format_version"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a saved result: {error!r}") from error
    content = {key: value for key, value in record.items() if key != "checksum"}
    if "checksum" in record and record["checksum"] != checksum(content):
        raise InputError(f"{path} is damaged: it does not match its checksum. Run its command again.")
    if found != FORMAT_VERSION:
        raise InputError(f"{path} has format {found}; this Outlast reads {FORMAT_VERSION}. Upgrade it.")
    return record


def require_free(folder: Path, digest: str, names: Sequence[str] = ()) -> None:
    """Refuse a folder that holds another answer, or files of these `names` that belong to no answer."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Results need a folder.")
    if (folder / _RECORD).exists():
        try:
            is_same = json.loads((folder / _RECORD).read_bytes())["digest"] == digest
        except ValueError, LookupError, TypeError:
            is_same = False
        if not is_same:
            raise InputError(
                f"{folder} holds the results of other settings, data or weights. "
                "Choose another folder, or delete that one."
            )
    elif taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists and would be overwritten. Choose another folder.")
