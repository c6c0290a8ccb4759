"""An exported graph as plain data, whichever format it came from. Saved models hold these records by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

type Scope = dict[str, Any]
type Quantised = dict[str, tuple[str, str | None, int | None]]  # Codes: their scale, zero point and axis.


@dataclass(frozen=True)
class Value:
    """An argument that stands for an input, a stored tensor or the output of an earlier step."""

    name: str


@dataclass(frozen=True)
class PerRow:
    """An argument that is a multiple of the number of rows."""

    count: int


ROWS, DEVICE = Value("#rows"), Value("#device")  # Those of the inputs.


@dataclass(frozen=True)
class Layout:
    """Where a batch's rows lie in a tensor: `axis` holds `outer` × rows × some more entries."""

    axis: int = 0
    outer: int = 1

    def split(self, tensor: Tensor, rows: int) -> Tensor:
        """A stack of what the tensor would be for each row alone."""
        parts = torch.unflatten(tensor, self.axis, (self.outer, rows, -1))
        return parts.movedim(self.axis + 1, 0).flatten(self.axis + 1, self.axis + 2)

    def join(self, stack: Tensor) -> Tensor:
        """The inverse of `split`."""
        parts = torch.unflatten(stack, self.axis + 1, (self.outer, -1))
        return parts.movedim(0, self.axis + 1).flatten(self.axis, self.axis + 2)


@dataclass(frozen=True)
class ByRow:
    """How to run a step that only takes `batch` rows: on each row of these values, repeated that often."""

    batch: int
    layouts: dict[str, Layout]


@dataclass(frozen=True)
class Step:
    """One call of an operator. If it `spreads`, it returns a sequence with an item for each output."""

    name: str
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[str]
    spreads: bool = False
    by_row: ByRow | None = None
    spent: list[str] = field(default_factory=list)  # The values that no later step reads.

    @property
    def reads(self) -> list[str]:
        """The values that it needs, each once."""
        return names_in([self.args, self.kwargs, ROWS if self.by_row else None])


@dataclass(frozen=True)
class Input:
    """A tensor that a model takes. An axis of any length has None."""

    name: str
    dtype: torch.dtype
    shape: list[int | None]


@dataclass(frozen=True)
class Graph:
    """What a file holds. The `result` is Values, alone or in tuples, lists and dicts.

    `paths` are the state-dict names of those `stored` tensors that have names worth keeping.
    """

    inputs: list[Input]
    steps: list[Step]
    result: Any
    stored: dict[str, Tensor]
    quantised: Quantised
    paths: dict[str, str] = field(default_factory=dict)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples, lists and dicts, with a function applied to all else in them."""
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([mapped(function, item) for item in tree])
    return {key: mapped(function, item) for key, item in tree.items()} if kind is dict else function(tree)


def filled(tree: Any, scope: Mapping[str, Any]) -> Any:
    """Arguments, with what their Values and PerRows stand for."""

    def meaning(leaf: Any) -> Any:
        if type(leaf) is Value:
            return scope[leaf.name]
        return leaf.count * scope[ROWS.name] if type(leaf) is PerRow else leaf

    return mapped(meaning, tree)


def names_in(tree: Any) -> list[str]:
    """The values that arguments need, each once."""
    leaves: list[Any] = []
    mapped(leaves.append, tree)
    needed = (ROWS if isinstance(leaf, PerRow) else leaf for leaf in leaves)
    return list(dict.fromkeys(leaf.name for leaf in needed if isinstance(leaf, Value)))


def leading_to(
    names: Iterable[str], steps: Sequence[Step], keep: Callable[[Step], bool] = lambda _: False
) -> list[Step]:
    """The steps that these values need, with any that are to be kept and what those need."""
    needed, found = set(names), []
    for step in reversed(steps):
        if needed.intersection(step.outputs) or keep(step):
            needed.update(step.reads)
            found.append(step)
    return found[::-1]


def with_spent(steps: Sequence[Step], result: Any) -> list[Step]:
    """The steps, each marked with the values that can be freed after it."""

    def backwards() -> Iterator[Step]:
        later = set(names_in(result))
        for step in reversed(steps):
            yield replace(step, spent=[name for name in step.reads if name not in later])
            later.update(step.reads)

    return list(backwards())[::-1]
