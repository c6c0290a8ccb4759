"""A table as a model's inputs and targets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.files import hub
from outlast.files.dataset import Column, Dataset, Schema
from outlast.files.tables import Table
from outlast.files.tables.cells import Cells
from outlast.files.targets import Expected, as_targets, describe
from outlast.files.text import plain_key
from outlast.memory_limits import require_memory


def read_table(
    source: Path | pd.DataFrame,
    target: str | None,
    ignore: Sequence[str],
    model: nn.Module | None,
    expected: Expected,
    drop_incomplete: bool,
) -> Dataset:
    """A table as data. A model that remembers its columns gets those, in its own order."""
    table, schema, origin = Table(source, target), expected.layout, hub.origin(model)
    is_text = origin is not None and origin.main_input_name == "input_ids"
    if not is_text:
        table.drop_totals([*expected.classes, *(name for own in schema.columns for name in own.categories)])
    for name in {table.find(name) for name in ignore}:
        del table.columns[name]
    target = _target(table, target, schema)
    remembered = schema.columns
    used = {*filter(None, [target]), *(table.find(column.name) for column in remembered)}
    if model is None and remembered:  # No model binds the order of these columns, or their categories.
        table.columns = {name: cells for name, cells in table.columns.items() if name in used}
        remembered = ()
    elif model is None:  # A model that exists decides its own inputs.
        table.drop_identifiers(target)
    if not table.columns.keys() - {target}:
        raise InputError(
            f"{table.source} has no columns left for inputs. If it has no target, say --target none."
        )
    if drop_incomplete:
        table.drop_incomplete(used if remembered else table.columns)

    targets: Tensor | None = None
    classes: tuple[str, ...] = ()
    if target is not None and is_text and expected.task == "generation":
        targets = hub.answers(_lines(table.columns.pop(target)), origin)
        table.notes.append(f"The wanted answers are column {target!r}.")
    elif target is not None:
        values = table.pop_target(target, expected.task, expected.classes if expected.has_model else None)
        targets, classes = as_targets(values, f"column {target!r}", expected)
        table.notes.append(describe(f"column {target!r}", targets, classes))
    if is_text:
        tokens, notes = hub.tokenized(_texts(table), origin, expected.task)
        return Dataset(tokens, targets, Schema((), target, classes), (*table.notes, *notes))
    inputs, columns = _one_hot(table.frame(remembered), table.source)
    return Dataset(inputs, targets, Schema(columns, target, classes), tuple(table.notes))


def _target(table: Table, named: str | None, schema: Schema) -> str | None:
    remembered = {schema.target, *(column.name for column in schema.columns)}
    if schema.columns and not (table.has_header or remembered <= table.columns.keys()):
        return _name_as_remembered(table, named, schema)
    if named is not None:
        return None if named == "none" else table.find(named)
    if schema.columns:
        return next(
            (name for name in table.columns if plain_key(name) == plain_key(schema.target or "")), None
        )
    if schema.target in table.columns:
        return schema.target
    return list(table.columns)[-1] if len(table.columns) > 1 else None


def _name_as_remembered(table: Table, target: str | None, schema: Schema) -> str | None:
    """Give columns with no header a model's names, in its order, and return the target's."""
    names = [column.name for column in schema.columns]
    if target is None:
        target = list(table.columns)[-1] if len(table.columns) > len(names) else "none"
    named = {} if target == "none" else {schema.target or "target": table.columns.pop(table.find(target))}
    if len(table.columns) != len(names):
        raise InputError(
            f"{table.source} has no header, and {len(table.columns)} columns of inputs where the model "
            f"takes {len(names)}: {listing(names)}."
        )
    table.notes.append(f"The columns were taken for the model's, in its order: {listing(names)}.")
    table.columns = dict(zip(names, table.columns.values(), strict=True)) | named
    return next(iter(named), None)


def _texts(table: Table) -> list[str]:
    cells, *others = table.columns.values()
    if others:
        raise InputError(
            f"A text model reads one column, but {table.source} has the inputs {listing(table.columns)}. "
            "Leave the others out with --ignore."
        )
    return _lines(cells)


def _lines(cells: Cells) -> list[str]:
    cells.require_values(cells.is_empty)
    return [str(cell).strip() for cell in cells.written.tolist()]


def _one_hot(frame: pd.DataFrame, source: str) -> tuple[Tensor, tuple[Column, ...]]:
    """The columns side by side, with an input of 0 or 1 for each category, and what they are."""
    columns = tuple(
        Column(str(name), tuple(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else ())
        for name, dtype in frame.dtypes.items()
    )
    width = sum(len(column.categories) or 1 for column in columns)
    require_memory(f"the {width:,} inputs of {source}", 9 * len(frame) * width)
    by_input = [
        np.arange(len(column.categories))[:, None] == values.cat.codes.to_numpy()
        if column.categories
        else values.to_numpy()[None]
        for column, (_, values) in zip(columns, frame.items(), strict=True)
    ]
    return torch.from_numpy(np.concatenate(by_input, dtype=np.float32).T.copy()), columns
