"""A table of failures that can be read, saved and replayed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from outlast.errors import InputError, listing, require_choice
from outlast.faults.kinds import KINDS, Fault, as_fault
from outlast.faults.records import FAILURE, SITES, Failures, blank_failures

Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_SIGNATURE, _VERSION = "# outlast schedule, format ", "1"
_NUMBERS: dict[str, tuple[float, float]] = {"time": (0, np.finfo(float).max), "index": (0, 2**53)}


class Schedule:
    """Failures, one to a row. Rows keep the order that they were given in, and `+` joins schedules."""

    def __init__(self, failures: Failures, names: Sequence[str], shapes: Shapes = ()) -> None:
        self.failures = failures
        self.names = tuple(names)
        self.shapes = shapes  # Of the masks that it was read from, which the model's tensors must match.

    def __len__(self) -> int:
        return len(self.failures)

    def __getitem__(self, rows: slice | NDArray[Any] | list[int]) -> "Schedule":
        return Schedule(self.failures[rows], self.names, self.shapes)

    def __add__(self, other: "Schedule") -> "Schedule":
        return Schedule.join([self, other])

    @staticmethod
    def join(schedules: Sequence["Schedule"]) -> "Schedule":
        """The rows of one schedule after another."""
        every_name = [name for schedule in schedules for name in schedule.names]
        places = {name: place for place, name in enumerate(dict.fromkeys(every_name))}
        # As plain bytes the records are copied whole, and not field by field.
        failures = np.frombuffer(bytearray().join(each.failures.tobytes() for each in schedules), FAILURE)
        firsts = np.cumsum([0, *(len(each.names) for each in schedules[:-1])])
        among_all = failures["tensor"] + firsts.repeat([len(each) for each in schedules])
        failures["tensor"] = np.array([places[name] for name in every_name], int)[among_all]
        return Schedule(failures, list(places), tuple(shape for each in schedules for shape in each.shapes))

    @property
    def kinds(self) -> set[str]:
        """The names of the faults that occur."""
        return {name.decode() for name in set(self.failures["fault"].tolist())}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.to_frame().equals(other.to_frame())

    def __repr__(self) -> str:
        return f"Schedule of {len(self):,} failures\n{self[:10].to_frame().to_string()}"

    def to_frame(self) -> pd.DataFrame:
        """The columns time, tensor, index, fault, bit, value, timescale and site."""
        rows = self.failures
        return pd.DataFrame(
            {
                "time": rows["time"],
                "tensor": np.array(self.names, dtype=object)[rows["tensor"]],
                "index": rows["index"],
                "fault": rows["fault"].astype(str),
                "bit": pd.arrays.IntegerArray(rows["bit"].astype(np.int64), rows["bit"] < 0),
                "value": rows["value"],
                "timescale": rows["timescale"],
                "site": np.array(SITES, dtype=object)[rows["site"]],
            }
        )

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Schedule":
        """Read the columns of `to_frame`. It needs tensor, index, fault and those that the faults use."""
        frame = frame.rename(columns=lambda name: str(name).strip().lower())
        failures = blank_failures(len(frame))
        failures["tensor"], names = pd.factorize(_column(frame, "tensor").fillna("").astype(str))
        for name, bounds in _NUMBERS.items():
            if name == "index" or name in frame:
                failures[name] = _numbers(frame, name, bounds)
        for site, rows in _rows_by_word(frame, "site").items() if "site" in frame else ():
            require_choice("site", site, SITES)
            failures["site"][rows] = SITES.index(site)
        for fault, rows in _rows_by_word(frame, "fault").items():
            require_choice("fault", fault, KINDS)
            failures["fault"][rows] = fault
            for name, bounds in KINDS[fault].columns.items():
                failures[name][rows] = _numbers(frame.iloc[rows], name, bounds)
        return cls(failures, list(names))

    @classmethod
    def from_map(
        cls, failed: Mapping[str, ArrayLike], fault: Fault | str = "dead", seed: int = 0
    ) -> "Schedule":
        """A measured fault map: for each state-dict name, a mask in the tensor's shape. All fail at once."""
        fault, rng = as_fault(fault), np.random.default_rng(seed)
        if fault.positions(64) is not None:
            raise InputError("A mask does not say which bits failed; use Schedule.from_frame.")
        masks = {name: torch.as_tensor(mask) for name, mask in failed.items()}
        places = [mask.flatten().nonzero()[:, 0].cpu().numpy() for mask in masks.values()]
        failures = blank_failures(sum(map(len, places)))
        failures["tensor"] = np.repeat(np.arange(len(places)), [len(index) for index in places])
        failures["index"] = np.concatenate([np.empty(0, int), *places])
        fault.draw(failures, rng)
        return cls(failures, list(masks), tuple((name, tuple(mask.shape)) for name, mask in masks.items()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file whose first line gives the format's version."""
        Path(path).write_text(
            f"{_SIGNATURE}{_VERSION}\n{self.to_frame().to_csv(index=False)}", "utf-8", newline=""
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schedule":
        """Read what `save` wrote."""
        with Path(path).open(encoding="utf-8") as file:
            first = file.readline().strip()
            if not first.startswith(_SIGNATURE):
                raise InputError(
                    f"{path} is not a saved schedule. Read other tables with Schedule.from_frame."
                )
            if (version := first.removeprefix(_SIGNATURE)) != _VERSION:
                raise InputError(f"{path} has format {version}; this Outlast reads {_VERSION}. Upgrade it.")
            return cls.from_frame(pd.read_csv(file, dtype=str, keep_default_na=False))


def _column(frame: pd.DataFrame, name: str) -> "pd.Series[Any]":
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
