"""Progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, done: int, total: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    """A function to call as each task ends. A terminal shows a bar, and a log gets a line now and then."""
    if not shown:
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    # No redirection, which would take over the user's standard output.
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (console.is_interactive or console.is_jupyter),
    )
    row = bar.add_task(label, total=total, completed=done)
    last_shown = -float("inf")

    def show() -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown > (10 if bar.disable else 0.1):
            last_shown = time.monotonic()
            bar.refresh()
            if bar.disable and total > 1:
                console.out(f"{label}: {bar.tasks[0].completed} of {total} done", highlight=False)

    def advance() -> None:
        bar.advance(row)
        show()

    with bar:
        show()
        yield advance
