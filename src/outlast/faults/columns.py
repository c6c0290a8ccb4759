"""A table for millions of failures, most of whose fields are the same in every row."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Selection = slice | NDArray[Any] | list[int]


class Columns:
    """Indexed like a structured array, but a column that holds one value throughout is stored as that value.

    Tables share their columns, so replace a column and never write into it.
    """

    blank: ClassVar[Mapping[str, NDArray[Any]]]  # What each column holds until it is set.

    def __init_subclass__(cls, blank: NDArray[np.void]) -> None:
        cls.blank = {name: _frozen(blank[name].reshape(())) for name in blank.dtype.names or ()}

    def __init__(self, size: int, given: dict[str, NDArray[Any]] | None = None) -> None:
        self._size, self._given = size, given or {}

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, key: str) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, key: Selection) -> Self: ...
    def __getitem__(self, key: str | Selection) -> NDArray[Any] | Self:
        if not isinstance(key, str):
            return self.take(key)
        values = self.packed(key)
        return values if values.ndim else np.ndarray(self._size, values.dtype, values, strides=0)

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        column = np.asarray(values, self.blank[name].dtype)
        if column.strides == (0,) and len(column):
            column = column[0, ...]
        self._given[name] = np.ascontiguousarray(column) if column.ndim else _frozen(column)

    def packed(self, name: str) -> NDArray[Any]:
        """A column as it is stored: with no axis if it holds one value."""
        return self._given[name] if name in self._given else self.blank[name]

    def uses(self, name: str) -> bool:
        """Whether a column is other than blank in any row."""
        return name in self._given and bool(np.count_nonzero(self._given[name] != self.blank[name]))

    def take(self, rows: Selection) -> Self:
        """Some rows."""
        if isinstance(rows, slice):
            size = len(range(self._size)[rows])
        else:
            rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows)
            size = len(rows)
        chosen = {name: values[rows] if values.ndim else values for name, values in self._given.items()}
        return type(self)(size, chosen)

    def put(self, rows: NDArray[np.intp], other: Self) -> None:
        """Copy into some rows the columns that `other` has set."""
        for name, values in other._given.items():
            column = self[name].copy()
            column[rows] = values
            self._given[name] = column

    def copy(self) -> Self:
        """A table whose columns can be replaced without changing this one."""
        return type(self)(self._size, dict(self._given))

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        """The rows of one table after another."""
        joined = cls(sum(map(len, tables)))
        for name in dict.fromkeys(name for table in tables for name in table._given):
            parts = [table.packed(name) for table in tables]
            is_constant = all(not part.ndim and part == parts[0] for part in parts)
            joined[name] = parts[0] if is_constant else np.concatenate([table[name] for table in tables])
        return joined


def _frozen(values: NDArray[Any]) -> NDArray[Any]:
    values = values.copy()
    values.flags.writeable = False
    return values
