"""A table's columns as inputs and targets."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast.calling import Inputs
from outlast.capacity import require_memory
from outlast.errors import InputError, listing
from outlast.files import hub
from outlast.files.cells import Cells
from outlast.files.dataset import Column, Dataset, Schema
from outlast.files.numbers import is_number, unit_of
from outlast.files.sheets import Sheet, read_sheet
from outlast.files.targets import Expected, as_targets, describe
from outlast.files.totals import totals_row
from outlast.files.words import Words, plain_key

_NUMBERS_AT_ONCE = 2**17  # Columns are interleaved in pieces that stay in the cache.
_IDENTIFIER = re.compile(r"(.*[ _])?(id|index|idx)|row|nr|no|#|unnamed: 0")


def read_table(
    source: Path | pd.DataFrame,
    target: str | None,
    ignore: Sequence[str],
    model: nn.Module | None,
    expected: Expected,
    drop_incomplete: bool,
) -> Dataset:
    """A table as data. A model that remembers its columns gets those, in its own order."""
    table = _read(source, target)
    for name in [table.find(name) for name in ignore]:
        table.columns.pop(name, None)
    schema = expected.layout
    if schema.columns and not (table.is_named or table.is_laid_out_as(schema)):
        target = table.name_after(schema, target)
    remembered = schema.columns
    target = _target(table, target, schema)
    if model is None and remembered:  # No model binds the order of these columns, or their categories.
        table.keep([*(column.name for column in remembered), *filter(None, [target])])
        remembered = ()
    elif model is None:  # A model that exists decides its own inputs.
        table.drop_identifiers(target)
    if drop_incomplete:
        used = [table.find(column.name) for column in remembered] or list(table.columns)
        table.drop_incomplete([*used, *filter(None, [target])])

    targets: Tensor | None = None
    classes: tuple[str, ...] = ()
    if target is not None:
        cells, what = table.columns.pop(target), f"column {target!r}"
        values = table.noted(cells, _answers(cells, expected))
        if isinstance(values, Words) and not expected.has_model:
            cells.require_categories(values)
        targets, classes = as_targets(values, what, expected)
        table.notes.append(describe(what, targets, classes))
    if not table.columns:
        raise InputError(
            f"{table.path} has no columns left for inputs. If it has no target, say --target none."
        )

    inputs: Inputs
    columns: tuple[Column, ...] = ()
    origin = hub.origin(model)
    if origin is not None and origin.main_input_name == "input_ids":
        inputs, notes = hub.tokenized(table.texts(), origin)
        table.notes += notes
    else:
        inputs, columns = table.inputs(remembered)
    return Dataset(inputs, targets, Schema(columns, target, classes), tuple(table.notes))


def _read(source: Path | pd.DataFrame, target: str | None) -> _Table:
    table = _Table(read_sheet(source, target))
    if table.columns and (end := totals_row(list(table.columns.values()), table.path)):
        # Read again, since that row's label or gaps can change a column's type.
        table = _Table(read_sheet(source, target, end))
        table.notes.append(f"Row {end} sums up the rows above it, so it was left out.")
    return table


def _target(table: _Table, named: str | None, remembered: Schema) -> str | None:
    if named is not None:
        return None if named == "none" else table.find(named)
    if remembered.columns:
        key = plain_key(remembered.target or "")
        return next((name for name in table.columns if plain_key(name) == key), None)
    if remembered.target in table.columns:
        return remembered.target
    return list(table.columns)[-1] if len(table.columns) > 1 else None


def _answers(cells: Cells, expected: Expected) -> Words | NDArray[np.float64]:
    if any(unit_of(name) and is_number(name) for name in expected.classes):  # The model knows 30% as a name.
        return cells.words()
    return cells.values(may_mix=expected.task == "classification")


class _Table:
    """The `columns` that are still to be used, and `notes` on the choices made so far."""

    def __init__(self, sheet: Sheet) -> None:
        path = sheet.path
        if sheet.cells.empty:
            raise InputError(f"There are no rows of data in {path}.")
        self.path = path
        self.is_named = sheet.is_named
        self.notes = list(sheet.notes)
        self.columns: dict[str, Cells] = {}
        for place, (name, cells) in enumerate(zip(sheet.names, sheet.columns, strict=True), 1):
            if cells.is_blank():
                self.notes += [f"Column {name!r} is empty and was left out."] if name else []
            elif not name and cells.empty().mean() > 0.5:
                raise InputError(
                    f"Row {cells.row_numbers[~cells.empty()][0]} of {path} has more cells than the others."
                )
            elif not name and self.is_named and cells.identifies_rows():
                self.notes.append(f"Unnamed column {place} only numbers the rows, so it was left out.")
            elif cells.name in self.columns:
                raise InputError(f"{path} has two columns called {cells.name!r}. Rename one.")
            else:
                self.columns[cells.name] = cells

    def keep(self, names: Sequence[str]) -> None:
        """Leave out all other columns."""
        kept = set(map(self.find, names))
        self.columns = {name: cells for name, cells in self.columns.items() if name in kept}

    def drop_identifiers(self, target: str | None) -> None:
        """Leave out columns such as `id`, from which a network would learn the order of the rows."""
        for name, cells in list(self.columns.items()):
            if name != target and _IDENTIFIER.fullmatch(plain_key(name)) and cells.counts_rows():
                self.notes.append(f"Column {name!r} only numbers the rows, so it was left out.")
                del self.columns[name]

    def drop_incomplete(self, names: Sequence[str]) -> None:
        """Leave out the rows that lack a value in any of these columns."""
        is_whole = ~np.any([self.columns[name].gaps() for name in names], axis=0)
        if not is_whole.any():
            raise InputError(f"Every row of {self.path} lacks a value. Leave a column out with --ignore.")
        if not is_whole.all():
            rows = listing(self.columns[names[0]].row_numbers[~is_whole], 10)
            self.notes.append(f"{(~is_whole).sum():,} rows lack a value and were left out: {rows}.")
            self.columns = {name: cells.take(is_whole) for name, cells in self.columns.items()}

    def is_laid_out_as(self, schema: Schema) -> bool:
        """Whether numbered columns are those of the file that a model came from, with the target."""
        return {schema.target, *(column.name for column in schema.columns)} <= self.columns.keys()

    def name_after(self, schema: Schema, target: str | None) -> str:
        """Give unnamed columns a model's names, in its order, and return what the target is then called."""
        if target is None:
            target = list(self.columns)[-1] if len(self.columns) > len(schema.columns) else "none"
        named = {} if target == "none" else {schema.target or "target": self.columns.pop(self.find(target))}
        names = [column.name for column in schema.columns]
        if len(self.columns) != len(names):
            raise InputError(
                f"{self.path} has no header, and {len(self.columns)} columns of inputs where the model "
                f"takes {len(names)}: {listing(names)}."
            )
        self.notes.append(f"The columns were taken for the model's, in its order: {listing(names)}.")
        self.columns = dict(zip(names, self.columns.values(), strict=True)) | named
        return next(iter(named), "none")

    def find(self, name: str) -> str:
        """The column of this name, whatever its letter case and spacing."""
        alike = [own for own in self.columns if plain_key(own).casefold() == plain_key(name).casefold()]
        if name not in alike and len(alike) != 1:
            raise InputError(f"There is no column {name!r} in {self.path}. It has: {listing(self.columns)}.")
        return name if name in alike else alike[0]

    def noted(self, cells: Cells, values: Words | NDArray[Any]) -> Words | NDArray[Any]:
        """A column's values, with a note of any spellings that were made one."""
        if isinstance(values, Words) and values.merged:
            merged = listing(values.merged, 10)
            self.notes.append(f"In column {cells.name!r}, other spellings of {merged} count as the same.")
        return values

    def inputs(self, remembered: tuple[Column, ...]) -> tuple[Tensor, tuple[Column, ...]]:
        """The columns side by side, and what they are."""
        if remembered:
            columns, values = remembered, list(map(self._as_before, remembered))
            used = {self.find(column.name) for column in remembered}
            if unused := [name for name in self.columns if name not in used]:
                self.notes.append(f"The model does not use these columns: {listing(unused)}.")
        else:
            fresh = list(map(self._fresh, self.columns.values()))
            columns, values = tuple(column for column, _ in fresh), [own for _, own in fresh]
        return torch.from_numpy(_side_by_side(columns, values, self.path)), columns

    def texts(self) -> list[str]:
        """The one column that is left, for a tokenizer."""
        cells, *others = self.columns.values()
        if others:
            raise InputError(
                f"A text model reads one column, but {self.path} has the inputs {listing(self.columns)}. "
                "Leave the others out with --ignore."
            )
        return cells.texts()

    def _fresh(self, cells: Cells) -> tuple[Column, NDArray[Any]]:
        name, values = cells.name, self.noted(cells, cells.values(must_keep_digits=True))
        if isinstance(values, Words):
            cells.require_categories(values)
            categories = values.names
            self.notes.append(f"Column {name!r} has {len(categories)} categories: {listing(categories, 10)}.")
            return Column(name, categories), values.codes
        if cells.counts_rows():
            self.notes.append(f"Column {name!r} counts the rows. If it is no measurement, --ignore it.")
        return Column(name), values

    def _as_before(self, column: Column) -> NDArray[Any]:
        cells = self.columns[self.find(column.name)]
        values = self.noted(cells, cells.words() if column.categories else cells.values())
        if not isinstance(values, Words):
            return values
        known = {plain_key(category): place for place, category in enumerate(column.categories)}
        codes = np.take([known.get(plain_key(word), -1) for word in values.names], values.codes)
        knows = listing(column.categories) or "numbers"
        cells.require(codes >= 0, f"is new to the model, which knows {knows}")
        return codes


def _side_by_side(columns: Sequence[Column], values: list[NDArray[Any]], path: Path) -> NDArray[np.float32]:
    rows, width = len(values[0]), sum(len(column.categories) or 1 for column in columns)
    require_memory(f"the {width:,} inputs of {path}", 8 * rows * width)
    inputs, step = np.empty((rows, width), np.float32), max(_NUMBERS_AT_ONCE // width, 256)
    for start in range(0, rows, step):
        by_input = []
        for column, own in zip(columns, values, strict=True):
            piece, categories = own[None, start : start + step], len(column.categories)
            by_input.append(np.arange(categories)[:, None] == piece if categories else piece)
        inputs[start : start + step] = np.concatenate(by_input, dtype=np.float32).T
    return inputs
