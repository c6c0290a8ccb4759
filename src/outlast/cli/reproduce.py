"""`outlast reproduce`."""

from typing import Annotated

import typer

from outlast.cli.options import Running, command
from outlast.cli.run import Run


@command
def reproduce(
    running: Running,
    paper: Annotated[str, typer.Argument(metavar="PAPER", help="ghosh-tanaka or lincoln-skrzypek.")],
    runs: Annotated[
        int | None, typer.Option(metavar="N", help="Repeats: 512 for ghosh-tanaka, 64 for lincoln-skrzypek.")
    ] = None,
    steepness: Annotated[
        float, typer.Option(metavar="SLOPE", help="Of every sigmoid: 1 / θ₀, from 0.1 to 10.")
    ] = 1.0,
) -> None:
    """Rerun a paper's experiments, and see which of its claims hold."""
    from outlast.papers.reproduce import reproduce

    run = Run(running)
    run.present(reproduce(paper, runs=runs, seed=running.seed, steepness=steepness, jobs=run.jobs))
