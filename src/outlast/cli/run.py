"""One run of a command: its folder, its jobs, and presenting its result."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from outlast.cli.options import Running, Source
from outlast.cli.terminal import show, tell
from outlast.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from outlast.faults.schedule import Schedule
    from outlast.files.dataset import Dataset
    from outlast.report.result import Result
    from outlast.tasks.choice import Request

CHIP_FILE = "chip.csv"
_TRAINED_HERE = "a small dense network, which Outlast trained on part of the data"
# The options that leave the answer as it is.
_HOW_TO_RUN = ("out", "as_json", "workers", "scheduler")


class Run:
    """The `folder` that a command writes to, and the `jobs` that do its work.

    `writes` names the command's own files there, so that it cannot overwrite a user's file of that name.
    `subject` heads the report, and a command may add to it.
    """

    def __init__(
        self,
        running: Running,
        dataset: Dataset | None = None,
        model: nn.Module | None = None,
        writes: Sequence[str] = (),
    ) -> None:
        from importlib.metadata import version

        from outlast.jobs.digest import digest
        from outlast.jobs.jobs import Jobs
        from outlast.report.result import Origin, require_free

        context, self._running, self._dataset = running.context, running, dataset
        line = _command_line(context)
        key = digest(line, _named_files(context), dataset, model, version("outlast"))
        self.subject = _subject(context, dataset, model)
        self._origin = Origin(line, key, () if dataset is None else dataset.notes, self.subject)
        self.folder = running.out or Path("outlast-results", f"{context.info_name}-{key[:10]}")
        require_free(self.folder, key, [*writes, "report.html", "summary.csv"])
        context.with_resource(_reserved(self.folder))
        self.jobs = Jobs(
            running.workers, progress=True, folder=self.folder / "tasks", scheduler=running.scheduler
        )

    def present(self, result: Result, model: nn.Module | None = None, chip: Schedule | None = None) -> None:
        """Write a result's files, with the `model` and the `chip` that it is about, and then print it."""
        from outlast.files.saved import FILE_NAME, save

        try:
            result.save(self.folder, self._origin)
            if model is not None:
                save(model, self.folder / FILE_NAME, data=self._dataset)
            if chip is not None:
                chip.save(self.folder / CHIP_FILE)
        finally:  # A full disk does not hide the answer.
            if self._running.as_json:
                typer.echo(result.to_json(self._origin), file=self._running.context.meta["stdout"])
            else:
                show(result)
        tell(f"Report: {self.folder / 'report.html'}")
        if model is not None:
            tell(f"Model: {self.folder / FILE_NAME}")


def model_and_data(
    source: Source, running: Running, request: Request, writes: Sequence[str] = ()
) -> tuple[Run, nn.Module, Dataset]:
    """With no model given, a small network is trained on some of the rows, to be tried on the others."""
    dataset, model = source.load(request)
    run = Run(running, dataset, model, writes)
    if model is None:
        from outlast.life.members import Untrained

        training, dataset = dataset.split(seed=running.seed)
        tell(f"No --model given: training a small network, to be tried on {len(dataset):,} other rows.")
        model = Untrained(1).trained(training, running.seed, run.jobs)[0]
    return run, model, dataset


@contextmanager
def _reserved(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. The system lifts the lock if this one is killed."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / "tasks" / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is writing to {folder}. Choose another folder, or wait.") from None
    with lock:
        yield


def _subject(context: typer.Context, dataset: Dataset | None, model: nn.Module | None) -> dict[str, str]:
    """The model and the data, by the names that they were given under."""
    from outlast.evaluation.subject import data_in_words, model_in_words

    if dataset is None:
        return {}
    named = " with ".join(str(name) for key in ("model", "weights") if (name := context.params.get(key)))
    return {
        "model": _TRAINED_HERE if model is None else f"{named}: {model_in_words(model)}",
        "data": f"{context.params.get('data')}: {data_in_words(dataset.inputs)}",
    }


def _named_files(context: typer.Context) -> list[bytes]:
    """What the options' files hold, such as a fault map. The data and the model stand for their own."""
    values = [value for name, value in context.params.items() if name not in ("weights", *_HOW_TO_RUN)]
    return [value.read_bytes() for value in values if isinstance(value, Path)]


def _command_line(context: typer.Context) -> str:
    """The command that gives the same answer again."""
    words = ["outlast", str(context.info_name)]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        is_option = parameter.param_type_name == "option"
        is_default = value is None or (is_option and value == parameter.default and parameter.name != "seed")
        if is_default or parameter.name in _HOW_TO_RUN:
            continue
        if isinstance(value, bool):
            words.append(parameter.opts[0] if value else parameter.secondary_opts[0])
            continue
        for item in value if isinstance(value, list | tuple) else [value]:
            words += [parameter.opts[0], str(item)] if is_option else [str(item)]
    return shlex.join(words)
