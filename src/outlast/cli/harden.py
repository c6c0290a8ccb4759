"""`outlast harden`."""

from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.analog import Analog
from outlast.cli.options import Failures, Running, Source, command, split_list
from outlast.cli.run import CHIP_FILE, Run
from outlast.cli.terminal import tell
from outlast.errors import InputError

_METHODS = (
    "In order, with commas between: compensate, resample, retrain, guard-weights, guard-activations, "
    "spare-bits, secded, dec, scrub, checksum, check-activations, check-products. "
    "By default, the best of those that suit the failures."
)
_LAYERS = "Harden only tensors so named. May be repeated."
_CHIP = (
    "One chip's failures, in place of a rate: a CSV file with the columns tensor, index and fault or, for a "
    "crossbar, layer, row, column and stuck."
)
_CELLS_FILE = "cells.safetensors"


@command
def harden(
    source: Source,
    failures: Failures,
    analog: Analog,
    running: Running,
    methods: Annotated[str | None, typer.Option(metavar="NAMES", help=_METHODS)] = None,
    layers: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_LAYERS)] = None,
    chip: Annotated[Path | None, typer.Option(metavar="FILE", help=_CHIP)] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Samples of the failures to score under.")] = 16,
    horizon: Annotated[int, typer.Option(metavar="INPUTS", help="How many inputs it must serve.")] = 0,
) -> None:
    """Give me the version that lasts: write it to model.safetensors, with its scores before and after."""
    wear = failures.wear()
    if chip is None and wear.when is None:
        raise InputError("Say what to harden against: --fraction 0.3, --rate, --fit with --hours, or --chip.")
    if chip is not None and failures != Failures():
        raise InputError("--chip lists every failure, so it cannot go with the other failure options.")

    crossbar = analog.crossbar()

    import outlast
    from outlast.crossbars.layers import tiles_of
    from outlast.faults.wording import wear_in_words
    from outlast.files.saved import FILE_NAME
    from outlast.hardening.methods import as_methods
    from outlast.life.members import Untrained

    recipe = None if methods is None else as_methods(split_list(methods))
    faults = wear if chip is None else outlast.Schedule.load(chip)
    dataset, module = source.load(request := source.request())
    run, test = Run(running, dataset, module, writes=[FILE_NAME, CHIP_FILE, _CELLS_FILE]), None
    run.subject["failures"] = wear_in_words(wear) if chip is None else f"those of one chip, in {chip}"
    if outlast.Scrub() in (recipe or ()):
        run.subject["scrubs"] = "100, spread evenly over the horizon, since no interval was given"
    if module is None:
        dataset, held = dataset.split(seed=running.seed)
        (module,), test = Untrained(1).trained(dataset, running.seed, run.jobs), held.pair
    if crossbar:
        module, run.subject["crossbar"] = crossbar.map(module), repr(crossbar)
    result = outlast.harden(
        module,
        dataset,
        faults,
        recipe,
        task=request.or_else("classification" if dataset.classes else None),
        test=test,
        layers=layers or (),
        horizon=horizon,
        runs=runs,
        seed=running.seed,
        jobs=run.jobs,
    )
    run.present(result, result.model, None if chip else result.chip)
    if tiles_of(result.model):
        outlast.Crossbar.export(result.model, run.folder / _CELLS_FILE)
        tell(f"Cells: {run.folder / _CELLS_FILE}")
