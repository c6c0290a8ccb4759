"""Giving two sets of data one schema, so that an input or a class index means the same in both."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from outlast.errors import InputError, listing
from outlast.files.dataset import Column, Dataset, Schema
from outlast.files.text import plain_key


def recoded(data: Dataset, schema: Schema, *, may_add: bool = False) -> Dataset:
    """The data with its inputs and classes where `schema` has them. Its others come last, if it `may_add`."""
    own, inputs, targets = data.schema, data.inputs, data.targets
    if isinstance(inputs, Tensor) and own.columns and schema.columns and own.columns != schema.columns:
        inputs, columns = _rearranged(inputs, own.columns, schema.columns, may_add)
        own = replace(own, columns=columns)
    differ = own.classes and schema.classes and own.classes != schema.classes
    are_numbers = _are_numbers(own.classes)  # Against names, they go by their place.
    if targets is not None and differ and are_numbers == _are_numbers(schema.classes):
        places, classes = _placed(own.classes, schema.classes, "class", may_add or are_numbers)
        targets, own = torch.tensor(places, device=targets.device)[targets], replace(own, classes=classes)
    return replace(data, inputs=inputs, targets=targets, schema=own)


def _rearranged(
    inputs: Tensor, own: Sequence[Column], wanted: Sequence[Column], may_add: bool
) -> tuple[Tensor, tuple[Column, ...]]:
    names, their_names = (tuple(column.name for column in each) for each in (own, wanted))
    lacks_header = _are_numbers(names) or _are_numbers(their_names)
    if lacks_header and len(own) == len(wanted) and set(names) != set(their_names):
        names = their_names
    blocks = inputs.split([len(column.categories) or 1 for column in own], dim=1)
    parts, columns = [], []
    for column, place in zip(wanted, _placed(their_names, names, "column")[0], strict=True):
        block, given, categories = blocks[place], own[place].categories, column.categories
        if bool(given) != bool(categories):
            raise InputError(
                f"Column {column.name!r} holds numbers in one set of data and text in the other."
            )
        if given:
            places, categories = _placed(given, categories, "category", may_add)
            block = inputs.new_zeros(len(inputs), len(categories))
            block[:, places] = blocks[place]
        parts.append(block)
        columns.append(Column(column.name, categories))
    return torch.cat(parts, dim=1), tuple(columns)


def _placed(
    names: Sequence[str], known: tuple[str, ...], what: str, may_add: bool = False
) -> tuple[list[int], tuple[str, ...]]:
    """Each name's place among those that are known, and those with any that were added."""
    places = {plain_key(name): place for place, name in enumerate(known)}
    if (new := [name for name in names if plain_key(name) not in places]) and not may_add:
        raise InputError(f"The two sets of data differ: the {what} {new[0]!r} is not among {listing(known)}.")
    places |= {plain_key(name): place for place, name in enumerate(new, len(known))}
    return [places[plain_key(name)] for name in names], (*known, *new)


def _are_numbers(names: Iterable[str]) -> bool:
    return all(map(str.isdecimal, names))
