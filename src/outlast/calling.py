"""Calling any model on any batch: a tensor, or a tuple or dict of tensors, with rows along axis 0."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from outlast.capacity import require_memory
from outlast.errors import InputError
from outlast.layers import run
from outlast.products import fast_products

type Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
_LARGE_ANSWERS, _COPIES_OF_ANSWERS = 2**27, 3  # Healthy and damaged ones, and those in batches.

# Once it has freed a block this large, glibc keeps freed activations for the next batch. Until then it may
# hand them back to the system after every layer, and mapping them again can double a model's time.
np.empty(31 * 2**20, np.uint8)


class Loaded:
    """Inputs with their targets, if there are any. Every call that takes data takes these too."""

    inputs: Inputs
    targets: Tensor | None


def tensors(inputs: Inputs) -> list[Tensor]:
    """The tensors of a batch, in order."""
    if isinstance(inputs, Tensor):
        return [inputs]
    return list(inputs.values() if isinstance(inputs, dict) else inputs)


def each(function: Callable[..., Tensor], first: Inputs, *others: Any) -> Inputs:
    """Apply `function` to corresponding tensors of one or more batches, keeping their structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return tuple(function(*parts) for parts in zip(first, *others, strict=True))


def count(inputs: Inputs) -> int:
    """The number of rows in a batch."""
    return (inputs if isinstance(inputs, Tensor) else tensors(inputs)[0]).shape[0]


def take(inputs: Inputs, rows: Tensor | slice) -> Inputs:
    """Some rows of a batch."""
    return each(lambda tensor: tensor[rows], inputs)


def spread(rows: int, most: int) -> slice:
    """At most `most` of so many rows, evenly spaced."""
    return slice(None, None, math.ceil(rows / most))


def concatenate(batches: Sequence[Inputs]) -> Inputs:
    """Batches of one structure, joined end to end."""
    return each(lambda *parts: torch.cat(parts), *batches)


def batches(inputs: Inputs, size: int | None = None) -> Iterator[Inputs]:
    """Consecutive batches of at most `size` rows: by default, few enough to stay in the cache."""
    if size is None:
        # A whole number is likely a token, which stands for a few hundred activations.
        numbers = sum(each[:1].numel() * (1 if each.is_floating_point() else 96) for each in tensors(inputs))
        fitting = 2**16 // max(numbers, 1)
        size = min(max(fitting, min(6 * fitting, 128), 8), 1024)  # On fewer, calls cost more than misses.
        size = evened(size, count(inputs))
    return (take(inputs, slice(start, start + size)) for start in range(0, count(inputs), size))


def evened(size: int, rows: int) -> int:
    """A batch size near `size` that leaves no small batch at the end."""
    return math.ceil(max(rows, 1) / max(round(rows / size), 1))


def forward(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call a model in its own convention: a tuple is positional arguments, a dict is keywords."""
    if isinstance(inputs, Tensor):
        return run(model, inputs)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def main_output(output: Any) -> Tensor:
    """The tensor that carries a model's answer: its `logits` if it names them, otherwise its first."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return main_output(output.logits)
    if isinstance(output, Mapping) and output:
        return main_output(output["logits"] if "logits" in output else next(iter(output.values())))
    if isinstance(output, Sequence) and not isinstance(output, str) and output:
        return main_output(output[0])
    raise InputError(f"The model returned {type(output).__name__}, which holds no tensor.")


def call(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """The model's answer on a batch."""
    return with_rows(main_output(forward(model, inputs)), count(inputs))


def with_rows(output: Tensor, rows: int, axis: int = 0) -> Tensor:
    """An output with its axis of rows, which a model that ends in `squeeze()` loses on a batch of one."""
    return output.unsqueeze(axis) if rows == 1 and output.shape[axis : axis + 1] != (1,) else output


def predict(model: nn.Module, inputs: Inputs, batch_size: int | None = None) -> Tensor:
    """The model's answers on all rows, in evaluation mode, leaving the model and inputs as they were."""
    with in_mode(model, training=False), torch.no_grad(), fast_products(model):
        # Cloned because a model may start with an in-place operator.
        answers = (call(model, each(torch.clone, batch)) for batch in batches(inputs, batch_size))
        first = next(answers)
        if (size := first.nbytes * count(inputs) / max(len(first), 1)) > _LARGE_ANSWERS:
            require_memory(f"the model's outputs on {count(inputs):,} rows", _COPIES_OF_ANSWERS * size)
        return torch.cat([first, *answers])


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


def uncompiled() -> AbstractContextManager[Any]:
    """A block without `torch.compile`, whose code would ignore new hooks."""
    is_loaded = "torch._dynamo" in sys.modules  # Importing it would take a second.
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def reseed(seed: int) -> None:
    """Seed PyTorch's global generators, which initialisers and dropout use."""
    # Seeding every backend takes half a millisecond, even where there is none.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`reseed` for the length of a block."""
    with torch.random.fork_rng():
        reseed(seed)
        yield


def as_inputs(x: Any, model: nn.Module | None = None) -> Inputs:
    """Checked tensors from arrays, tensors or a DataLoader, on the model's device and in its float type."""
    if (pair := _unpacked(x)) is not x:
        x, _ = pair
    if isinstance(x, Mapping):
        inputs: Inputs = {key: _as_tensor(value, f"input {key!r}", model) for key, value in x.items()}
    elif isinstance(x, tuple):
        inputs = tuple(_as_tensor(value, f"input {place}", model) for place, value in enumerate(x))
    else:
        inputs = _as_tensor(x, "the inputs", model)
    rows = {len(tensor) for tensor in tensors(inputs)}
    if len(rows) != 1:
        raise InputError(f"The inputs must all have the same number of rows; got {sorted(rows)}.")
    return inputs


def as_examples(data: Any, model: nn.Module | None = None, *, narrow: bool = True) -> tuple[Inputs, Tensor]:
    """Checked inputs and targets from a pair `(x, y)` or a DataLoader of such pairs.

    The targets follow the model into a 16-bit type only if they may be `narrow`.
    """
    pair = _unpacked(data)
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
        raise InputError("The data must be a pair (inputs, targets), or a DataLoader of such pairs.")
    inputs, targets = as_inputs(pair[0], model), _as_tensor(pair[1], "the targets", model, narrow)
    if len(targets) != count(inputs):
        raise InputError(f"There are {count(inputs)} rows of inputs but {len(targets)} targets.")
    return inputs, targets if targets.is_floating_point() else targets.long()


def as_data(data: Any, model: nn.Module | None = None) -> tuple[Inputs, Tensor | None]:
    """Like `as_examples`, but the targets may be missing. Give two unlabelled inputs as `((a, b), None)`."""
    pair = _unpacked(data)
    if not (isinstance(pair, tuple) and len(pair) == 2):
        return as_inputs(pair, model), None
    return (as_inputs(pair[0], model), None) if pair[1] is None else as_examples(pair, model, narrow=False)


def _as_tensor(values: Any, what: str, model: nn.Module | None, narrow: bool = True) -> Tensor:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {what} as an array of numbers: {error}") from error
    if tensor.ndim == 0 or len(tensor) == 0:
        raise InputError(f"There are no rows in {what}.")
    weight = (
        next((p for p in model.parameters() if p.is_floating_point()), None) if model is not None else None
    )
    if weight is not None:
        dtype = weight.dtype if narrow else torch.promote_types(weight.dtype, torch.float32)
        tensor = tensor.to(weight.device, dtype if tensor.is_floating_point() else None)
    # A sum is finite only if every term is, and costs no mask the size of the data.
    if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
        row = int(tensor.isfinite().logical_not().nonzero()[0, 0])
        raise InputError(f"There is a NaN or an infinity in {what}, first in row {row} (counting from 0).")
    return tensor


def _unpacked(data: Any) -> Any:
    """A DataLoader, or what `load_data` gives, as a pair."""
    if isinstance(data, DataLoader):
        return _drain(data)
    return (data.inputs, data.targets) if isinstance(data, Loaded) else data


def _drain(loader: DataLoader[Any]) -> tuple[Inputs, Tensor | None]:
    with seeded(0):  # A shuffling loader draws from the global generator.
        pairs = [_split_batch(batch) for batch in loader]
    if not pairs:
        raise InputError("The DataLoader is empty.")
    inputs, targets = zip(*pairs, strict=True)
    try:
        return concatenate(inputs), None if targets[0] is None else torch.cat(targets)
    except RuntimeError as error:
        raise InputError(f"The DataLoader's batches differ in shape; pad them alike. {error}") from error


def _split_batch(batch: Any) -> tuple[Inputs, Tensor | None]:
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels")
    if len(batch) == 1:
        return _split_batch(batch[0])
    *parts, targets = batch
    inputs = parts[0] if len(parts) == 1 else parts
    if isinstance(inputs, Mapping):
        return dict(inputs), targets
    return inputs if isinstance(inputs, Tensor) else tuple(inputs), targets
