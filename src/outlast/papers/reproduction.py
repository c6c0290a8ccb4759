"""What a reproduction found."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from numpy.typing import ArrayLike

from outlast.jobs.jobs import Pool
from outlast.papers.bench import PaperConfig
from outlast.report.export import with_index
from outlast.report.result import Result
from outlast.stats.estimate import mean_of


@dataclass(frozen=True)
class Finding:
    """A question, and whether each of the measured `checks` says yes."""

    question: str
    checks: Sequence[bool]
    evidence: str

    @property
    def answer(self) -> str:
        """Yes, no or partly."""
        return "yes" if all(self.checks) else "partly" if any(self.checks) else "no"


class Reproduction(Result):
    """A paper's experiments. `runs` holds every measurement, and `findings` what they say of its claims."""

    default_runs: ClassVar[int]

    def __init__(self, settings: PaperConfig, runs: Mapping[str, pd.DataFrame]) -> None:
        self.settings, self.runs = settings, runs

    @staticmethod
    @abstractmethod
    def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
        """Run the experiments."""

    @cached_property
    @abstractmethod
    def findings(self) -> dict[str, Finding]:
        """The answers, by topic."""

    @abstractmethod
    def studies(self) -> dict[str, pd.DataFrame]:
        """The figures that the summary leaves out."""

    def conclusion(self) -> str:
        found = self.findings.values()
        return "\n\n".join(f"{each.question} {each.answer.capitalize()}. {each.evidence}" for each in found)

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.studies() | {f"runs_{name}": table for name, table in self.runs.items()}

    def to_dict(self) -> dict[str, Any]:
        tables = {"summary": self.summary(), **self.studies()}
        return {
            "findings": {
                topic: {"question": each.question, "answer": each.answer, "evidence": each.evidence}
                for topic, each in self.findings.items()
            },
            "tables": {name: with_index(table).to_dict("records") for name, table in tables.items()},
            "settings": self.settings,
        }


def by_run(table: pd.DataFrame, keys: Sequence[str], value: str) -> pd.DataFrame:
    """A row for each run, and a column for each combination of `keys`: the run's mean `value` there."""
    return table.pivot_table(value, "run", list(keys), sort=False)


def means(table: pd.DataFrame, keys: Sequence[str], *values: str) -> pd.DataFrame:
    """The mean of each of these `values` over runs, with its interval, for each combination of `keys`."""
    runs = table.groupby([*keys, "run"], sort=False)[list(values)].mean().groupby(list(keys), sort=False)
    found = [
        pd.DataFrame(
            [astuple(mean_of(own)) for _, own in runs[name]], columns=[name, f"{name}_low", f"{name}_high"]
        )
        for name in values
    ]
    return pd.concat(found, axis=1).set_index(runs.size().index)


def with_margin(samples: ArrayLike, decimals: int = 1) -> str:
    """A mean and half of its 95% interval, as text."""
    mean = mean_of(samples)
    return f"{mean.value:.{decimals}f} ± {mean.high - mean.value:.{decimals}f}"


def exceeds(samples: pd.Series[float], others: pd.Series[float] | float) -> bool:
    """Whether the 95% interval of the difference, run by run, lies above zero."""
    return mean_of(samples - others).low > 0
