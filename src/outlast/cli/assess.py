"""`outlast assess` and `outlast sweep`."""

from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from outlast.cli import options
from outlast.cli.options import FAILURES, RUNNING, Running, Subject, command, option, split_list
from outlast.cli.run import Run
from outlast.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from outlast.files.dataset import Dataset

_OUTCOME, _STOP = "What counts as a change", "When to stop"


Prediction: TypeAlias = Annotated[str, option(_OUTCOME, "KIND", "class, next-token, logit or probability.")]
Tolerance: TypeAlias = Annotated[
    float | None, option(_OUTCOME, "AMOUNT", "For regression: how far an output may move.")
]
Bits: TypeAlias = Annotated[
    str | None, option(FAILURES, "BITS", "The bits that can fail, such as 23-30 or 30,31. By default all.")
]
On: TypeAlias = Annotated[
    str,
    option(FAILURES, "PARTS", "activations; or links, biases, gains, parameters or nodes, with commas."),
]


@command
def assess(
    subject: Subject,
    running: Running,
    fault: options.Fault = "bitflip",
    bits: Bits = None,
    on: On = "links",
    match: options.Match = None,
    exclude: options.Exclude = None,
    prediction: Prediction = "class",
    tolerance: Tolerance = None,
    relative_margin: Annotated[
        float | None, option(_STOP, "SHARE", "At an interval within this share of the rate. By default 0.1.")
    ] = None,
    margin: Annotated[float | None, option(_STOP, "RATE", "At an interval within this of the rate.")] = None,
    budget: Annotated[int | None, option(_STOP, "PAIRS", "After this many (fault, input) pairs.")] = None,
    exhaustive: Annotated[
        bool,
        typer.Option("--exhaustive", help="After every fault has met every input.", rich_help_panel=_STOP),
    ] = False,
    any_input: Annotated[
        bool, typer.Option("--any-input", help="Also find the share of faults that corrupt any input.")
    ] = False,
    memory: Annotated[float, option(RUNNING, "GB", "The most that each worker's caches may take.")] = 2,
) -> None:
    """Where does it break, and how often? Tries one fault at a time."""
    import outlast

    kind = _fault(fault, bits)
    dataset, module = subject.load()
    run = Run(running, dataset, module)
    dataset, module = _under_test(dataset, module, running.seed, run)
    result = outlast.assess(
        module,
        dataset.inputs,
        kind,
        on=split_list(on),
        match=match or (),
        exclude=exclude or (),
        relative_margin=relative_margin,
        margin=margin,
        budget=budget,
        exhaustive=exhaustive,
        any_input=any_input,
        labels=dataset.targets,
        prediction=prediction,
        tolerance=tolerance,
        memory=memory * 1e9,
        seed=running.seed,
        jobs=run.jobs,
    )
    run.present(result)


@command
def sweep(
    subject: Subject,
    running: Running,
    fault: options.Fault = "bitflip",
    bits: Bits = None,
    on: options.On = "links",
    match: options.Match = None,
    exclude: options.Exclude = None,
    rates: Annotated[
        str | None, option(FAILURES, "SHARES", "Bit error rates or failed fractions, such as 1e-6,1e-5.")
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Devices to simulate.")] = 32,
    prediction: Prediction = "class",
    tolerance: Tolerance = None,
) -> None:
    """How many faults at once can it take? Scores it at a range of fault rates."""
    try:
        grid = None if rates is None else [float(rate) for rate in split_list(rates)]
    except ValueError as error:
        raise InputError(
            f"--rates takes numbers with commas between, such as 1e-6,1e-5; got {rates!r}."
        ) from error

    import outlast

    kind = _fault(fault, bits)
    dataset, module = subject.load()
    run = Run(running, dataset, module)
    dataset, module = _under_test(dataset, module, running.seed, run)
    result = outlast.sweep(
        module,
        dataset.inputs,
        kind,
        rates=grid,
        runs=runs,
        on=split_list(on),
        match=match or (),
        exclude=exclude or (),
        labels=dataset.targets,
        prediction=prediction,
        tolerance=tolerance,
        seed=running.seed,
        jobs=run.jobs,
    )
    run.present(result)


def _fault(name: str, bits: str | None) -> Any:
    from outlast.faults.kinds import BitFlip, StuckBit

    if bits is None:
        return name
    if name not in ("bitflip", "stuckbit"):
        raise InputError(f"--bits goes with the faults bitflip and stuckbit, not with {name}.")
    spans = [item.split("-", 1) for item in split_list(bits)]
    if not all(end.isdecimal() and int(end) < 64 for span in spans for end in span):
        raise InputError(f"--bits takes bits from 0 to 63 or ranges of them, such as 23-30,31; got {bits!r}.")
    ends = [sorted(map(int, span)) for span in spans]
    chosen = [bit for span in ends for bit in range(span[0], span[-1] + 1)]
    return BitFlip(chosen) if name == "bitflip" else StuckBit(bits=chosen)


def _under_test(
    dataset: "Dataset", module: "nn.Module | None", seed: int, run: Run
) -> "tuple[Dataset, nn.Module]":
    """The user's model and data, or else a small network trained on some rows, and the other rows."""
    from outlast.life.members import Untrained

    if module is not None:
        return dataset, module
    training, held = dataset.split(seed=seed)
    typer.echo(
        f"No --model given: training a small network, to be tried on {len(held):,} other rows.", err=True
    )
    return held, Untrained(1).trained(training, seed, run.jobs)[0]
