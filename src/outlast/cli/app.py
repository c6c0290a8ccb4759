"""The commands, and the way that they end."""

import sys
from typing import Annotated

import typer

from outlast.cli.assess import assess, sweep
from outlast.cli.harden import harden
from outlast.cli.lifetime import lifetime
from outlast.cli.mission import mission
from outlast.cli.reproduce import reproduce
from outlast.cli.terminal import tell
from outlast.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (lifetime, mission, assess, sweep, harden, reproduce):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("outlast"))
        raise typer.Exit


@app.callback()
def outlast(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """How long a neural network keeps working while its hardware fails, and how to make it last longer."""


def main() -> None:
    """Run a command. A fault in the input or the file system is one line, with no traceback."""
    try:
        app()
    except (InputError, OSError) as error:
        tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
