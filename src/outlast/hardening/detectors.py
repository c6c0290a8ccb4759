"""What every detector has in common: it is a hook that changes nothing, and may raise an alarm."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, ClassVar

from torch import Tensor, fx, nn

from outlast.alarming import detect
from outlast.hardening.clamps import Guard, guards_of
from outlast.hardening.graphs import keep_whole

_DETECTORS: dict[str, type[Detector]] = {}


class Detector(Guard, ABC):
    """A module's hook. What it `expects` is plain JSON, and is assumed not to fail."""

    name: ClassVar[str]
    looks_last = True  # After the hooks that simulate faults in an output.

    def __init_subclass__(cls) -> None:
        _DETECTORS[cls.name] = cls

    def __init__(self, expects: Any) -> None:
        super().__init__({}, after=True)
        self.expects = expects

    @property
    @abstractmethod
    def storage_bytes(self) -> int:
        """The size of what it expects."""

    @abstractmethod
    def suspects(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        """Whether a call went wrong, for each row or for all; or None. One that raised has no `output`."""

    def renew(self, layer: nn.Module) -> None:
        """Take the module's weights, as they are now, for right."""

    def attach(self, layer: nn.Module) -> None:
        """Watch a module from now on."""
        if isinstance(layer, fx.GraphModule):
            keep_whole(layer)
        # Hooks are numbered afresh in each process, so after unpickling a new one could take its number.
        key: Any = self.name
        layer._forward_hooks[key] = self
        layer._forward_hooks_always_called[key] = True

    def __call__(self, layer: nn.Module, *passing: Any) -> None:
        detect(layer, self.name, self.suspects, layer, *passing)


def detectors_of(model: nn.Module) -> list[tuple[str, Detector]]:
    """Each detector in a model, after the name of its module."""
    hooks = ((name, hook) for name, layer in model.named_modules() for hook in guards_of(layer))
    return [(name, hook) for name, hook in hooks if isinstance(hook, Detector)]


def renew_detectors(model: nn.Module) -> None:
    """Take what a model stores now for right."""
    for name, detector in detectors_of(model):
        detector.renew(model.get_submodule(name))


def describe_detectors(model: nn.Module) -> list[dict[str, Any]]:
    """A model's detectors as JSON values."""
    return [{"layer": at, "name": each.name, "expects": each.expects} for at, each in detectors_of(model)]


def attach_detectors(model: nn.Module, described: list[dict[str, Any]]) -> None:
    """Put described detectors on a model."""
    for module in "checks", "checksum":  # Importing a detector is what gives it its name.
        import_module(f"outlast.hardening.{module}")
    for each in described:
        _DETECTORS[each["name"]](each["expects"]).attach(model.get_submodule(each["layer"]))
