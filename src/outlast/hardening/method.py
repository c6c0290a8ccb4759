"""What every hardening method has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from outlast.batches import Batch
from outlast.errors import InputError, listing
from outlast.faults.components import select
from outlast.faults.schedule import Schedule
from outlast.faults.sites import CHECK_BITS
from outlast.faults.wear import Wear
from outlast.tasks.task import Task


@dataclass(frozen=True)
class Context:
    """What a model is hardened for, and with: `wear` up to `horizon`, and rows to learn from.

    With no `labels`, a method that learns imitates the model. Only `layers`, if any, change.
    """

    wear: Wear | Schedule
    horizon: float
    inputs: Batch
    labels: Batch | None
    task: Task
    layers: tuple[str, ...] = ()
    seed: int = 0

    def chip(self, model: nn.Module) -> Schedule:
        """The failures of one chip: the schedule that was given, or one sample of the wear."""
        wear = self.wear
        return wear if isinstance(wear, Schedule) else wear.sample(model, self.horizon, [self.seed, 0])

    def parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The parameters of the chosen layers, by name, each once."""
        state = model.state_dict(keep_vars=True)
        names = (group.name for group in select(model, ["parameters"], self.layers))
        chosen = {name: state[name] for name in names if not name.endswith(CHECK_BITS)}
        if others := [name for name, value in chosen.items() if not _is_plain_float(value)]:
            raise InputError(
                f"Cannot harden {listing(others)}: they are quantised, or otherwise not plain floats. "
                "Choose the others with `layers`."
            )
        return chosen


class Method(ABC):
    """A way to make a model last. A subclass that sets `name` can be asked for by it, also as a strategy."""

    name: ClassVar[str]
    # Whether it changes what the healthy model computes by more than rounding.
    learns: ClassVar[bool] = False
    # Whether it looks at the mission's rows, which then cannot serve to score it.
    reads_rows: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    def label(self) -> str:
        """The name, with the settings that differ from the defaults."""
        changed = [
            f"{key}={value}"
            for key, value in vars(self).items()
            if value != getattr(self.__class__, key, None)
        ]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    @abstractmethod
    def apply(self, model: nn.Module, context: Context) -> None:
        """Harden a model in place."""


METHODS: dict[str, type[Method]] = {}


def _is_plain_float(value: Tensor) -> bool:
    return type(value) is nn.Parameter and value.is_floating_point()
