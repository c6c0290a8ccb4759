"""Running any module: its calling convention, its mode, its device and its random numbers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from outlast import batches
from outlast.batches import IMAGES, SIZES, Batch

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class OneByOne(list[Any]):
    """What a model returned for each of several images, which it was given one at a time."""


def forward(model: Callable[..., Any], inputs: Batch) -> Any:
    """Call a model in its own convention: a tuple is positional arguments, a dict is keywords."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    if batches.has_sizes(inputs):  # In one batch, an image's answer would depend on the sizes of the others.
        return OneByOne(forward(model, _unpadded(image)) for image in batches.rows_of(inputs))
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def _unpadded(image: dict[str, Tensor]) -> Batch:
    height, width = image[SIZES][0].tolist()
    parts = {name: part[..., :height, :width].contiguous() for name, part in image.items() if name != SIZES}
    return parts.get(IMAGES, parts)


def run_over(model: nn.Module, inputs: Batch, run: Callable[[Any, Batch], Any] = forward) -> None:
    """Run all rows in evaluation mode, for hooks to see."""
    with in_mode(model, training=False), torch.no_grad():
        for batch in batches.split(inputs):
            run(model, batches.each(torch.clone, batch))  # It may start with an in-place operator.


def set_mode[Model: nn.Module](model: Model, *, training: bool) -> Model:
    """`model.train(training)`, which an exported graph refuses, as its mode is built in."""
    try:
        model.train(training)
    except NotImplementedError:
        for module in model.modules():
            module.training = training
    return model


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch a model's mode, then give every submodule its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    if all(was_training == training for _, was_training in before):
        yield
        return
    set_mode(model, training=training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def learning() -> Iterator[None]:
    """Gradients on, whatever the caller's loop has set."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def evaluating() -> Iterator[None]:
    """A block to run a model in, operator by operator and with no gradients."""
    with torch.no_grad(), uncompiled():
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """A block without `torch.compile`, whose code would ignore new hooks."""
    is_loaded = "torch._dynamo" in sys.modules  # Importing it would take a second.
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def reseed(seed: int) -> None:
    """Seed the global generators, which initialisers and dropout use, of the devices that are in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`reseed` for the length of a block."""
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
        reseed(seed)
        yield


def is_traced() -> bool:
    """Whether the running code is being recorded as a graph, and so must not branch on values."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def is_altered(module: nn.Module) -> bool:
    """Whether hooks or a `forward` of its own make a module do more than its class says."""
    return any(getattr(module, hooks) for hooks in _HOOKS) or "forward" in vars(module)


def is_stock(module: nn.Module) -> bool:
    """Whether a module is one of PyTorch's own layers, as it comes."""
    return type(module).__module__.startswith("torch.nn.modules.") and not is_altered(module)
