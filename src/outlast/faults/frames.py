"""Failures as a DataFrame that people can read and write."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.errors import InputError, listing, require_choice
from outlast.faults.kinds import KINDS
from outlast.faults.records import SITES, Failures, blank_failures

_TIMES, _INDICES = (0, np.finfo(float).max), (0, 2**53)


def as_frame(failures: Failures, names: Sequence[str]) -> pd.DataFrame:
    """A row for each failure, with names in place of codes."""
    return pd.DataFrame(
        {
            "time": failures["time"],
            "tensor": np.array(names, dtype=object)[failures["tensor"]],
            "index": failures["index"],
            "fault": failures["fault"].astype(str),
            "bit": pd.arrays.IntegerArray(failures["bit"].astype(np.int64), failures["bit"] < 0),
            "value": failures["value"],
            "timescale": failures["timescale"],
            "site": np.array(SITES, dtype=object)[failures["site"]],
        }
    )


def read_frame(frame: pd.DataFrame) -> tuple[Failures, list[str]]:
    """Checked failures, and the names of their tensors."""
    frame = frame.rename(columns=lambda name: str(name).strip().lower())
    failures = blank_failures(len(frame))
    failures["tensor"], names = pd.factorize(_column(frame, "tensor").fillna("").astype(str))
    failures["index"] = _numbers(frame, "index", _INDICES)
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


def _column(frame: pd.DataFrame, name: str) -> pd.Series[Any]:
    if name not in frame:
        raise InputError(f"The schedule needs a column {name!r}. It has: {listing(frame.columns)}.")
    return frame[name]


def _rows_by_word(frame: pd.DataFrame, name: str) -> dict[str, NDArray[np.intp]]:
    codes, words = pd.factorize(_column(frame, name).fillna("").astype(str).str.strip().str.lower())
    return {word: np.flatnonzero(codes == code) for code, word in enumerate(words)}


def _numbers(frame: pd.DataFrame, name: str, bounds: tuple[float, float]) -> NDArray[np.float64]:
    values = pd.to_numeric(_column(frame, name), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    whole = name in ("index", "bit")
    usable = (bounds[0] <= values) & (values <= bounds[1]) & ((values == np.floor(values)) | (not whole))
    if not usable.all():
        row = int(np.argmin(usable))
        raise InputError(
            f"Row {frame.index[row]} of the schedule has {name} = {frame[name].iloc[row]}; it must be a "
            f"{'whole ' * whole}number from {bounds[0]:g} to {bounds[1]:g}."
        )
    return frame[name].to_numpy(np.float64)  # Exact for text, which `to_numeric` may round.
