"""The options that commands share, in groups, and the decorator that hands a command its groups.

The library is imported inside the functions, so that `--help` answers at once.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, wraps
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.cli.terminal import tell
from outlast.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from outlast.faults.wear import Wear
    from outlast.files.dataset import Dataset
    from outlast.tasks.choice import Request

SOURCE, FAILURES, RUNNING = "Data and model", "Failures", "Running"  # The panels of `--help`.

_DATA = (
    "digits, iris or spheres; a CSV, Excel, Parquet, .npz or IDX file; a folder of images; or lines of text."
)
_TARGET = "The column to predict: by default the last. `none` if there is none."
_TASK = (
    "classification, multilabel, regression, segmentation, detection, next-token or generation; or "
    "file.py:name for a Task, or a dict of them. By default, what the model or the target declares."
)
_METRIC = (
    "auroc, f1 or miou; or file.py:name for a function of outputs and targets, or a torchmetrics object."
)
_MODEL = (
    "file.py:function, package.module:function, hf:NAME, a Hugging Face folder, an .onnx or .pt2 file, or a "
    "saved model."
)
_NORMALISE = "Normalise images for --model: imagenet, or MEANS/DEVIATIONS such as 0.5/0.25."
_FAULT = "dead, stuck, saturated, weakened, noise, drift, bitflip or stuckbit; or burst, word, row or column."
_OUT = "Where to write; by default a new folder in outlast-results."


def option(panel: str, metavar: str, help: str, **more: Any) -> Any:
    """An option that takes a value, and is named after its parameter."""
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, **more)


def split_list(text: str) -> list[str]:
    """The items of a list written with commas."""
    return [item.strip() for item in text.split(",") if item.strip()]


@dataclass(frozen=True)
class Source:
    """The data and the model."""

    data: Annotated[str, typer.Argument(metavar="[DATA]", help=_DATA)] = "digits"
    target: Annotated[str | None, option(SOURCE, "COLUMN", _TARGET)] = None
    task: Annotated[str | None, option(SOURCE, "KIND", _TASK)] = None
    metric: Annotated[str | None, option(SOURCE, "NAME", _METRIC)] = None
    tokens: Annotated[
        int | None, option(SOURCE, "N", "Generate answers of up to so many tokens. By default 48.")
    ] = None
    ignore: Annotated[
        list[str] | None, option(SOURCE, "COLUMN", "A column to leave out. May be repeated.")
    ] = None
    drop_incomplete: Annotated[
        bool,
        typer.Option("--drop-incomplete", help="Leave out rows that lack a value.", rich_help_panel=SOURCE),
    ] = False
    model: Annotated[str | None, option(SOURCE, "SPEC", _MODEL)] = None
    weights: Annotated[
        Path | None, option(SOURCE, "FILE", "Weights for --model: safetensors or a state dict.")
    ] = None
    normalise: Annotated[str | None, option(SOURCE, "HOW", _NORMALISE)] = None
    image_size: Annotated[
        str | None, option(SOURCE, "SIZE", "Stretch a detector's images: 640, or height by width as 480x640.")
    ] = None
    device: Annotated[str, option(SOURCE, "NAME", "cpu, cuda, cuda:1 and so on.")] = "cpu"

    def __post_init__(self) -> None:
        if self.weights is not None and self.model is None:
            raise InputError("--weights needs --model, which builds the network that they belong to.")
        if self.normalise is not None and self.model is None:
            raise InputError(
                "--normalise needs --model. A network that Outlast trains scales its own inputs."
            )

    def request(self, prediction: str | None = None, tolerance: float | None = None) -> Request:
        """The task and the metric, from their names or from the user's code."""
        from outlast.files.models import from_code
        from outlast.tasks.choice import TASKS, Request
        from outlast.tasks.generation import Generation

        def named(spec: str | None) -> Any:
            where, _, name = (spec or "").rpartition(":")
            return from_code(where, name) if where else spec

        # Beside either shorthand, a task's name only says how to read the target.
        task = None if self.task in TASKS and (prediction, tolerance) != (None, None) else named(self.task)
        if self.tokens is not None:
            task = Generation() if task in (None, "generation") else task
            if not isinstance(task, Generation):
                raise InputError("--tokens goes with --task generation.")
            task = task.replaced(tokens=self.tokens)
        return replace(Request.of(task, prediction, tolerance), metric=named(self.metric))

    def load(self, request: Request) -> tuple[Dataset, nn.Module | None]:
        """The data and, if one is named, the model: checked against each other, and on the device."""
        from outlast.files.annotations import is_detector
        from outlast.files.data import load_data
        from outlast.files.models import as_device, load_model
        from outlast.tasks.choice import TASKS

        device = as_device(self.device)
        model = None if self.model is None else load_model(self.model, self.weights)
        kind = self.task if self.task in TASKS else request.kind if self.task or self.tokens else None
        dataset = load_data(
            self.data,
            self.target,
            kind or ("detection" if is_detector(model) else None),
            ignore=self.ignore or (),
            model=model,
            drop_incomplete=self.drop_incomplete,
            normalise=self.normalise,
            image_size=None if self.image_size is None else _size(self.image_size),
        )
        for note in dataset.notes:
            tell(note)
        return dataset.to(device), None if model is None else model.to(device)


def _size(text: str) -> tuple[int, int]:
    if len(sides := text.lower().split("x")) > 2 or not all(map(str.isdecimal, sides)):
        raise InputError(f"--image-size takes a number of pixels, or two such as 480x640; got {text!r}.")
    return int(sides[0]), int(sides[-1])


_PARTS = (
    "memory, links (or weights), biases, gains, parameters, buffers, scales, cells, nodes or activations, "
    "with commas between. By default memory for a bit fault, and otherwise links."
)
# Typer does not look through a `type` statement.
Fault = Annotated[str, option(FAILURES, "NAME", _FAULT)]
On = Annotated[str | None, option(FAILURES, "PARTS", _PARTS)]
Match = Annotated[
    list[str] | None, option(FAILURES, "PATTERN", "Strike only tensors so named. May be repeated.")
]
Burst = Annotated[
    str | None, option(FAILURES, "SIZES", "Adjacent bits in each event: 2, or shares such as 1:0.9,2:0.1.")
]
Interleave = Annotated[int | None, option(FAILURES, "WORDS", "For bursts: how many words are interleaved.")]
Block = Annotated[
    str | None, option(FAILURES, "SHAPE", "Numbers in each event: row, column, or rows by columns as 16x16.")
]
Hours = Annotated[float | None, option(FAILURES, "NUMBER", "The length of the mission.")]
Exclude = Annotated[list[str] | None, option(FAILURES, "PATTERN", "Spare tensors so named. May be repeated.")]


@dataclass(frozen=True)
class Failures:
    """What fails, where, and how often."""

    fault: Fault = "dead"
    burst: Burst = None
    interleave: Interleave = None
    block: Block = None
    on: On = None
    match: Match = None
    exclude: Exclude = None
    fraction: Annotated[
        float | None, option(FAILURES, "SHARE", "The share of components that fail, from 0 to 1.")
    ] = None
    rate: Annotated[
        float | None, option(FAILURES, "NUMBER", "Failures per component for each input served.")
    ] = None
    fit: Annotated[
        float | None, option(FAILURES, "NUMBER", "Failures per component in 10⁹ hours. Needs --hours.")
    ] = None
    hours: Hours = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.fraction, self.rate, self.fit)) > 1:
            raise InputError("Give only one of --fraction, --rate and --fit.")

    def wear(self) -> Wear:
        """The same as a Wear. With no rate among the options, its `when` is None."""
        from outlast.cli.patterns import shaped
        from outlast.faults.timing import FIT, Exactly, Poisson, Timing
        from outlast.faults.wear import Wear

        if (self.fit is None) != (self.hours is None):
            raise InputError("--fit and --hours go together: a failure rate, and the length of the mission.")
        when: Timing | None = None
        if self.fraction is not None:
            when = Exactly(fraction=self.fraction)
        elif self.rate is not None:
            when = Poisson(self.rate, per_component=True)
        elif self.fit is not None and self.hours is not None:
            when = FIT(self.fit, self.hours)
        on = self.on and split_list(self.on)
        fault = shaped(self.fault, self.burst, self.interleave, self.block)
        return Wear(fault, on, when, match=self.match or (), exclude=self.exclude or ())


@dataclass(frozen=True)
class Running:
    """How to run, and where to write. Of these, only the seed changes the answer."""

    context: typer.Context
    seed: Annotated[int, option(RUNNING, "N", "Fixes every random choice.", min=0, max=2**32 - 1)] = 0
    out: Annotated[Path | None, option(RUNNING, "DIR", _OUT)] = None
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON, alone.", rich_help_panel=RUNNING)
    ] = False
    workers: Annotated[
        int | None, option(RUNNING, "N", "Processes to use; by default one for each core.")
    ] = None
    scheduler: Annotated[
        str | None, option(RUNNING, "ADDRESS", "Run on the Dask cluster at this address.")
    ] = None

    def __post_init__(self) -> None:
        if self.as_json:  # Whatever the user's model prints goes to standard error, so the JSON stands alone.
            self.context.meta["stdout"] = sys.stdout
            self.context.with_resource(redirect_stdout(sys.stderr))


def command(function: Callable[..., None]) -> Callable[..., None]:
    """A function as Typer should see it: a parameter that is a dataclass becomes its fields.

    Groups that have a field of the same name share that option.
    """
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(function).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(function, assigned=("__name__", "__doc__"))
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values[field.name] for field in fields(group)})
        _import_libraries()
        function(**{name: values[name] for name in signature(function).parameters})

    flat = {parameter.name: parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters}
    call.__signature__ = Signature(list(flat.values()))  # type: ignore[attr-defined]
    return call


@cache
def _import_libraries() -> None:
    """Hide the libraries from the garbage collector, which would spend a second on them, mostly at exit.

    This comes before any of the user's code runs, since a frozen file would never be flushed.
    """
    gc.disable()
    for name in ("torch", "pandas", "scipy.special", "matplotlib.figure"):
        import_module(name)
    gc.freeze()
    gc.enable()
