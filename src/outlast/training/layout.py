"""Images with their channels last in memory, on which the CPU's convolutions and pools are much faster."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.calling import Inputs
from outlast.training.snapshot import Snapshot


def fastest_layout(model: nn.Module, inputs: Inputs) -> Callable[[Inputs], Inputs]:
    """What to pass batches of these inputs through. The model, in its present mode, will answer the same."""
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if convolves and any(map(_is_images, calling.tensors(inputs))) and _is_indifferent(model, inputs):
        return partial(calling.each, _channels_last)
    return _as_it_is


def _as_it_is(batch: Inputs) -> Inputs:
    return batch


def _is_indifferent(model: nn.Module, inputs: Inputs) -> bool:
    """Whether two rows get the same answers either way. A `view` of a feature map, for one, would fail."""
    rows, buffers = calling.take(inputs, slice(2)), Snapshot(model.buffers())

    def answer(arrange: Callable[[Tensor], Tensor]) -> Tensor:
        try:
            with calling.seeded(0), torch.no_grad():
                return calling.call(model, calling.each(lambda tensor: arrange(tensor.clone()), rows))
        finally:
            buffers.restore()

    try:
        usual, other = answer(Tensor.contiguous), answer(_channels_last)
    except RuntimeError, ValueError:
        return False
    return bool((other - usual).abs().max() <= 1e-3 * usual.abs().max())


def _is_images(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_cpu and tensor.dtype == torch.float32


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if _is_images(tensor) else tensor
