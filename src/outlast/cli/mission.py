"""`outlast mission`."""

from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from outlast.cli.options import FAILURES, Running, Source, command, option, split_list
from outlast.cli.run import model_and_data
from outlast.cli.upsets import Radiation

_REQUIREMENT, _BUDGET = "The requirement", "The budget"
_STRATEGIES = "With commas between. By default single, reload, secded+scrub, checksum+reload and scrub+tmr."


@dataclass(frozen=True)
class Limits:
    """What a design must keep to."""

    wrong_per_million: Annotated[
        float | None, option(_REQUIREMENT, "N", "The most answers in a million that are wrong with no alarm.")
    ] = None
    survival: Annotated[
        float | None, option(_REQUIREMENT, "SHARE", "The least chance of never being down, such as 0.999.")
    ] = None
    availability: Annotated[
        float | None, option(_REQUIREMENT, "SHARE", "The least share of the time that it is not down.")
    ] = None
    coverage: Annotated[
        float | None, option(_REQUIREMENT, "SHARE", "The least share of harmful upsets that it catches.")
    ] = None


@dataclass(frozen=True)
class Extra:
    """What protection may add."""

    extra_storage: Annotated[
        float | None, option(_BUDGET, "SHARE", "Choose codes that add at most this, such as 0.1.")
    ] = None
    extra_time: Annotated[
        float | None, option(_BUDGET, "SHARE", "Likewise, for the time that one answer takes.")
    ] = None


@command
def mission(
    source: Source,
    running: Running,
    radiation: Radiation,
    limits: Limits,
    extra: Extra,
    per_inference: Annotated[
        float, option(FAILURES, "N", "Bit flips in the activations of one inference.")
    ] = 0,
    strategies: Annotated[str | None, typer.Option(metavar="NAMES", help=_STRATEGIES)] = None,
    drop: Annotated[float, option(_REQUIREMENT, "SHARE", "The loss of score that counts as down.")] = 0.05,
    tolerance: Annotated[
        float | None, option(_REQUIREMENT, "AMOUNT", "For regression: how far an output may move.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="The most states of damage for a figure.")
    ] = None,
) -> None:
    """Does it meet my requirement under upsets, and with which protection?"""
    import outlast
    from outlast.files.saved import FILE_NAME

    upsets, given = radiation.described(per_inference), asdict(limits)
    require = outlast.Requirement(**given) if set(given.values()) != {None} else None
    budget = None if extra == Extra() else outlast.Budget(storage=extra.extra_storage, time=extra.extra_time)
    request = source.request(tolerance=tolerance)
    run, model, dataset = model_and_data(source, running, request, [FILE_NAME])
    assert radiation.hours is not None
    result = outlast.mission(
        model,
        (dataset.inputs, dataset.targets),
        upsets,
        hours=radiation.hours,
        every=radiation.every,
        strategies=None if strategies is None else split_list(strategies),
        require=require,
        budget=budget,
        task=request,
        drop=drop,
        samples=samples,
        seed=running.seed,
        jobs=run.jobs,
    )
    saved = result.cheapest if require else "budget+reload" if budget else None
    run.present(result, result[saved].model if saved else None)
