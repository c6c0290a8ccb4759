"""What every hardening method has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from outlast.batches import Batch
from outlast.errors import InputError, listing
from outlast.faults.components import fits
from outlast.faults.schedule import Schedule
from outlast.faults.sites import Site, Sites, sites_of, stored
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

    def sites(self, model: nn.Module) -> list[Site]:
        """All that the chosen layers store, each once, apart from check bits and a crossbar's cells."""
        sites = sites_of(model)
        chosen = [site for site in self.chosen(sites) if site.size or site.format is None]
        chosen = [site for site in chosen if site.kind != "cell"]
        if unreachable := [site.name for site in chosen if not _can_be_decoded(site, sites)]:
            raise InputError(
                f"Cannot protect {listing(unreachable)}: they are packed by torch.ao, sparse, or share "
                "memory in another layout. Choose the others with `layers`, or quantise with torchao."
            )
        if not chosen:
            raise InputError("The model stores nothing to protect.")
        return chosen

    def parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The floating-point parameters of the chosen layers, by name, each once. Quantised ones are not."""
        return {
            site.name: tensor
            for site in self.chosen(sites_of(model))
            if type(tensor := site.tensor) is nn.Parameter and site.format and tensor.is_floating_point()
        }

    def chosen(self, sites: Sites) -> list[Site]:
        """Those of the sites that `layers` picks, apart from check bits."""
        own = [site for site in stored(sites) if site.kind != "check"]
        known = [name for site in own for name in site.names]
        for pattern in self.layers:
            if not fits(known, [pattern]):
                raise InputError(
                    f"The pattern {pattern!r} fits no parameters or buffers. These could match: "
                    f"{listing(known)}."
                )
        return [site for site in own if not self.layers or fits(site.names, self.layers)]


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


def _can_be_decoded(site: Site, sites: Sites) -> bool:
    """Whether the model reads these words through its attributes, and under no other layout."""
    has_views = any(sites[name].is_view for name in site.names)
    return bool(site.format and site.holders) and not (site.write_back or has_views)
