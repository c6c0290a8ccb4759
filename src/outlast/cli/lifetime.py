"""`outlast lifetime`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.cli.options import Failures, Running, Source, command, split_list
from outlast.cli.run import Run
from outlast.cli.terminal import tell
from outlast.cli.upsets import Radiation
from outlast.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from outlast.life.result import Lifetime

_STRATEGIES = (
    "With commas between: single, tmr, vote, spare-cells, cold-spares, paper, heal, frugal, teacher, "
    "compensate, reload, scrub+tmr; heal-3 for three members; harden+heal or checksum+reload to harden "
    "first; all to compare every suitable design."
)
_CHIP = "A saved schedule of what has failed already. The other options say what fails after that."
_SAFE_MEMORY = "Recommend only what takes at most this much memory never to fail."
_WRITES = "Recommend only what writes each stored number at most this often in its life."


@command
def lifetime(
    source: Source,
    failures: Failures,
    radiation: Radiation,
    running: Running,
    hidden: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Hidden layers of the members to train: 64, or 64,32.")
    ] = None,
    members: Annotated[
        int | None, typer.Option(metavar="N", help="Members to train (5), or copies of --model (3).")
    ] = None,
    strategies: Annotated[str | None, typer.Option(metavar="NAMES", help=_STRATEGIES)] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Lives to simulate for each strategy.")] = 16,
    horizon: Annotated[int | None, typer.Option(metavar="INPUTS", help="How many inputs to serve.")] = None,
    drop: Annotated[float, typer.Option(metavar="SHARE", help="The loss of score that ends a life.")] = 0.05,
    chip: Annotated[Path | None, typer.Option(metavar="FILE", help=_CHIP)] = None,
    safe_memory: Annotated[int | None, typer.Option(metavar="BYTES", help=_SAFE_MEMORY)] = None,
    writes: Annotated[float | None, typer.Option(metavar="N", help=_WRITES)] = None,
) -> None:
    """How long will it last, and which protection buys most?"""
    sizes = split_list("64" if hidden is None else hidden)
    if not all(size.isdecimal() for size in sizes):
        raise InputError(f"--hidden takes whole numbers with commas between, such as 64,32; got {hidden!r}.")
    if hidden is not None and source.model is not None:
        raise InputError("--hidden shapes the members that Outlast trains, so it cannot go with --model.")
    if radiation.upsets and failures != Failures(
        burst=radiation.burst, interleave=radiation.interleave, hours=radiation.hours
    ):
        raise InputError("--upsets flips bits in all memory, so it takes no other fault, rate or part.")
    wear = radiation.described() if radiation.upsets else failures.wear()

    import outlast
    from outlast.copying import copied
    from outlast.files.saved import FILE_NAME
    from outlast.life.members import Untrained

    untrained = Untrained(5 if members is None else members, tuple(map(int, sizes)))
    dataset, module = source.load(request := source.request())
    run = Run(running, dataset, module, writes=[FILE_NAME])
    if module is not None:
        networks = [module] if members is None else [copied(module) for _ in range(members)]
    life = outlast.lifetime(
        untrained if module is None else networks,
        dataset,
        wear,
        task=request,
        strategies=None if strategies is None else split_list(strategies),
        hours=radiation.hours if radiation.upsets else None,
        every=radiation.every,
        horizon=horizon,
        runs=runs,
        seed=running.seed,
        drop=drop,
        chip=None if chip is None else outlast.Schedule.load(chip),
        safe_memory=safe_memory,
        writes=writes,
        jobs=run.jobs,
    )
    if module is None:
        run.subject["model"] = f"{life.settings.model}; Outlast trained {untrained.count} on part of the data"
    run.present(life, _export(life, module))


def _export(life: Lifetime, given: nn.Module | None) -> nn.Module | None:
    """The recommended design, unless that is just the model that was given."""
    from outlast.files.architecture import unsavable

    if (choice := life.recommended) is None:
        return None
    lives = life[choice]
    if given is None or lives.strategy.hardening:
        return life.model(choice)
    if lives.members == 1:
        return None
    if not unsavable(given):
        return life.model(choice)
    tell(
        f"Packed or sparse weights cannot be saved. Build {choice} as outlast.Cluster([copy.deepcopy(model) "
        f"for _ in range({lives.members})], judge={lives.strategy.judge!r}).eval()."
    )
    return None
