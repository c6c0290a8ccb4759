"""What the signature of a registered function says about the ONNX nodes that it can run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from torch import Tensor

from outlast.files.exported.steps import Value

DEVICE_PARAMETER = "device"  # Of the functions that make a tensor from none.


class Signature:
    """The inputs and attributes that a function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._inputs = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
        self.needs_device = DEVICE_PARAMETER in self._signature.parameters
        self.spreads = get_origin(self._signature.return_annotation) is tuple

    def role(self, place: int) -> str:
        """The name of an input."""
        return self._input(place).name

    def takes_tensor(self, place: int) -> bool:
        """Whether an input is a tensor, and not Python numbers."""
        return Tensor in _options(self._input(place).annotation)

    def objections(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[str]:
        """The inputs and attributes that the function cannot honour."""
        device = {DEVICE_PARAMETER: None} if self.needs_device else {}
        try:
            given = self._signature.bind(*inputs, **attributes, **device).arguments
        except TypeError as error:
            return [str(error)]
        return [
            f"{name}={value!r}"
            for name, value in given.items()
            if not _allows(self._signature.parameters[name].annotation, value)
        ]

    def _input(self, place: int) -> inspect.Parameter:
        return self._inputs[min(place, len(self._inputs) - 1)]


def _options(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, TypeAliasType):
        yield from _options(annotation.__value__)
    elif get_origin(annotation) in (UnionType, list):
        for each in get_args(annotation):
            yield from _options(each)
    else:
        yield annotation


def _allows(annotation: Any, value: Any) -> bool:
    choices = [
        each for option in _options(annotation) if get_origin(option) is Literal for each in get_args(option)
    ]
    if not choices or value is None:
        return True
    return not isinstance(value, Value) and all(
        each in choices for each in (value if isinstance(value, list) else [value])
    )
