"""Failures as a DataFrame that people can read and write."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.errors import InputError, listing, require_choice
from outlast.faults import coordinates
from outlast.faults.kinds import KINDS
from outlast.faults.records import SITES, Failures, blank_failures

_TIMES, _INDICES = (0, np.finfo(float).max), (0, 2**53)
_INJECTIONS = _LINES = (0, 2**31 - 1)
_SCHEDULE, _CELL_MAP = {"tensor", "index", "fault"}, {"layer", "row", "column", "stuck"}
_FAULT_LIST = {"layer", "tensorindex", "bit"}  # As those of cad-polito-it/dnn-benchmarks have.


def as_frame(failures: Failures, names: Sequence[str]) -> pd.DataFrame:
    """A row for each failure, with names in place of codes."""
    frame = pd.DataFrame(
        {
            "time": failures["time"],
            "tensor": np.array(names, dtype=object)[failures["tensor"]],
            "index": _indices(failures),
            "fault": failures["fault"].astype(str),
            "bit": _optional(failures["bit"]),
            "value": failures["value"],
            "timescale": failures["timescale"],
            "site": np.array(SITES, dtype=object)[failures["site"]],
        }
    )
    injections = failures["injection"]
    return frame.assign(injection=_optional(injections)) if (injections >= 0).any() else frame


def lists_failures(columns: Iterable[object]) -> bool:
    """Whether a table has the columns of a schedule, a list of flips or a map of cells."""
    return any(each <= set(map(_tidy, columns)) for each in (_SCHEDULE, _FAULT_LIST, _CELL_MAP))


def read_frame(frame: pd.DataFrame) -> tuple[Failures, list[str]]:
    """Checked failures, and the names of their tensors."""
    frame = frame.rename(columns=_tidy)
    if set(frame.columns) >= _CELL_MAP:
        return _read_cell_map(frame)
    if set(frame.columns) >= _FAULT_LIST:
        layers = frame["layer"].astype(str).str.removesuffix(".weight")
        implied: dict[str, Any] = {
            "tensor": layers + ".weight",
            "index": frame["tensorindex"],
            "fault": "bitflip",
        }
        frame = frame.assign(**{name: column for name, column in implied.items() if name not in frame})
    failures = blank_failures(len(frame))
    failures["tensor"], names = pd.factorize(_column(frame, "tensor").fillna("").astype(str))
    _read_indices(frame, failures)
    if "injection" in frame:
        is_set = (frame["injection"].astype("string").fillna("").str.strip() != "").to_numpy(bool)
        failures["injection"][is_set] = _numbers(frame[is_set], "injection", _INJECTIONS)
    if "time" in frame:
        failures["time"] = _numbers(frame, "time", _TIMES)
    for site, rows in _rows_by_word(frame, "site").items() if "site" in frame else ():
        require_choice("site", site, SITES)
        failures["site"][rows] = SITES.index(site)
    for fault, rows in _rows_by_word(frame, "fault").items():
        require_choice("fault", fault, KINDS)
        failures["fault"][rows] = fault
        for name, bounds in KINDS[fault].columns.items():
            failures[name][rows] = _numbers(frame.iloc[rows], name, bounds)
    return failures, list(names)


def _read_cell_map(frame: pd.DataFrame) -> tuple[Failures, list[str]]:
    """A crossbar's stuck cells, as a tester lists them: off, on, or at a share of the full conductance."""
    failures = blank_failures(len(frame))
    failures["tensor"], layers = pd.factorize(frame["layer"].fillna("").astype(str).str.strip())
    places = [_numbers(frame, name, _LINES).astype(np.int64) for name in ("row", "column")]
    failures["index"], failures["axes"] = coordinates.joined(places), len(places)
    states = frame["stuck"].astype(str).str.strip().str.lower().replace({"off": "0", "on": "1"})
    failures["fault"], failures["value"] = "stuck", _numbers(frame.assign(stuck=states), "stuck", (0, 1))
    names = (layer if layer.endswith("crossbar") else f"{layer}.crossbar".lstrip(".") for layer in layers)
    return failures, [f"{name}.cells" for name in names]


def _tidy(name: object) -> str:
    return str(name).strip().lower()


def _optional(numbers: NDArray[np.integer]) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(numbers.astype(np.int64), numbers < 0)


def _indices(failures: Failures) -> Any:
    if not failures["axes"].any():
        return failures["index"]
    listed = failures[["index", "axes"]].tolist()
    return [coordinates.unpacked(index, axes) if axes else index for index, axes in listed]


def _read_indices(frame: pd.DataFrame, failures: Failures) -> None:
    cells, is_flat = _column(frame, "index"), np.ones(len(frame), bool)
    for row, cell in () if pd.api.types.is_numeric_dtype(cells) else enumerate(cells.tolist()):
        if coordinates.is_tuple(cell):
            if (found := coordinates.packed(cell)) is None:
                raise InputError(
                    f"Row {frame.index[row]} of the schedule has index = {cell}; a tuple must hold a whole "
                    "number from 0 up for each axis. If it is too long or too large, give a flat index."
                )
            (failures["index"][row], failures["axes"][row]), is_flat[row] = found, False
    failures["index"][is_flat] = _numbers(frame[["index"]][is_flat], "index", _INDICES)


def _column(frame: pd.DataFrame, name: str) -> pd.Series[Any]:
    if name not in frame:
        raise InputError(f"The schedule needs a column {name!r}. It has: {listing(frame.columns)}.")
    return frame[name]


def _rows_by_word(frame: pd.DataFrame, name: str) -> dict[str, NDArray[np.intp]]:
    codes, words = pd.factorize(_column(frame, name).fillna("").astype(str).str.strip().str.lower())
    return {word: np.flatnonzero(codes == code) for code, word in enumerate(words)}


def _numbers(frame: pd.DataFrame, name: str, bounds: tuple[float, float]) -> NDArray[np.float64]:
    values = pd.to_numeric(_column(frame, name), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    whole = name in ("index", "bit", "injection", "row", "column")
    usable = (bounds[0] <= values) & (values <= bounds[1]) & ((values == np.floor(values)) | (not whole))
    if not usable.all():
        row = int(np.argmin(usable))
        raise InputError(
            f"Row {frame.index[row]} of the schedule has {name} = {frame[name].iloc[row]}; it must be a "
            f"{'whole ' * whole}number from {bounds[0]:g} to {bounds[1]:g}."
        )
    return frame[name].to_numpy(np.float64)  # Exact for text, which `to_numeric` may round.
