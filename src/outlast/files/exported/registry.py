"""The functions that steps can name, beside PyTorch's own operators. Saved models hold these names."""

from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Let steps call a function by this name.

    An ONNX operator is `onnx.Name`, and its signature declares all that is checked at load. Inputs are the
    positional parameters, and a stored tensor is named after its parameter. An input that is not annotated
    as a Tensor arrives as Python numbers. Attributes are keywords, and a `Literal` lists those that work.
    """

    def add(function: Function) -> Function:
        FUNCTIONS[name] = function
        return function

    return add
