"""`outlast assess` and `outlast sweep`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.cli import options
from outlast.cli.options import FAILURES, RUNNING, Running, Source, command, option, split_list
from outlast.cli.run import Run, model_and_data
from outlast.errors import InputError

if TYPE_CHECKING:
    from outlast.faults.kinds import Fault

_OUTCOME, _STOP = "What counts as a change", "When to stop"


@dataclass(frozen=True)
class CampaignOptions:
    """What fails, and what counts as a change."""

    fault: options.Fault = "bitflip"
    bits: Annotated[
        str | None,
        option(FAILURES, "BITS", "The bits that can fail, such as 23-30 or 30,31. By default all."),
    ] = None
    burst: options.Burst = None
    interleave: options.Interleave = None
    block: options.Block = None
    match: options.Match = None
    exclude: options.Exclude = None
    prediction: Annotated[
        str | None, option(_OUTCOME, "KIND", "class, next-token, logit or probability.")
    ] = None
    tolerance: Annotated[
        float | None, option(_OUTCOME, "AMOUNT", "For regression: how far an output may move.")
    ] = None

    def prepared(self, source: Source, running: Running) -> tuple[Run, dict[str, Any]]:
        """The run, and the arguments that `assess` and `sweep` share."""
        from outlast.cli.patterns import shaped

        fault = shaped(self._fault(), self.burst, self.interleave, self.block)
        request = source.request(self.prediction, self.tolerance)
        run, model, dataset = model_and_data(source, running, request)
        return run, {
            "model": model,
            "x": dataset.inputs,
            "fault": fault,
            "match": self.match or (),
            "exclude": self.exclude or (),
            "labels": dataset.targets,
            "task": request,
            "seed": running.seed,
            "jobs": run.jobs,
        }

    def _fault(self) -> Fault | str:
        from outlast.faults.kinds import BitFlip, StuckBit

        if self.bits is None:
            return self.fault
        if self.fault not in ("bitflip", "stuckbit"):
            raise InputError(f"--bits goes with the faults bitflip and stuckbit, not with {self.fault}.")
        bits = _bits(self.bits)
        return BitFlip(bits) if self.fault == "bitflip" else StuckBit(bits=bits)


@command
def assess(
    source: Source,
    running: Running,
    campaign: CampaignOptions,
    on: options.On = None,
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

    run, shared = campaign.prepared(source, running)
    result = outlast.assess(
        **shared,
        on=on and split_list(on),
        relative_margin=relative_margin,
        margin=margin,
        budget=budget,
        exhaustive=exhaustive,
        any_input=any_input,
        memory=memory * 1e9,
    )
    run.present(result)


@command
def sweep(
    source: Source,
    running: Running,
    campaign: CampaignOptions,
    on: options.On = None,
    rates: Annotated[
        str | None, option(FAILURES, "SHARES", "Bit error rates or failed fractions, such as 1e-6,1e-5.")
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Devices to simulate.")] = 32,
    drop: Annotated[float, typer.Option(metavar="SHARE", help="The loss of score to report on.")] = 0.05,
) -> None:
    """How many faults at once can it take? Scores it at a range of fault rates."""
    import outlast

    grid = None if rates is None else _rates(rates)
    run, shared = campaign.prepared(source, running)
    run.present(outlast.sweep(**shared, on=on and split_list(on), rates=grid, runs=runs, drop=drop))


def _bits(text: str) -> list[int]:
    spans = [item.split("-", 1) for item in split_list(text)]
    if not all(end.isdecimal() and int(end) < 64 for span in spans for end in span):
        raise InputError(f"--bits takes bits from 0 to 63 or ranges of them, such as 23-30,31; got {text!r}.")
    ends = [sorted(map(int, span)) for span in spans]
    return [bit for span in ends for bit in range(span[0], span[-1] + 1)]


def _rates(text: str) -> list[float]:
    try:
        return [float(rate) for rate in split_list(text)]
    except ValueError as error:
        raise InputError(f"--rates takes numbers with commas, such as 1e-6,1e-5; got {text!r}.") from error
