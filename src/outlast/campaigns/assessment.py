"""The answer of `assess`."""

from collections.abc import Mapping
from dataclasses import asdict, astuple
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from outlast.campaigns.sampler import Findings
from outlast.report.result import Example, Result
from outlast.stats.estimate import Estimate
from outlast.stats.rates import complement, difference
from outlast.stats.strata import NEGLIGIBLE, Goal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMES = {
    "masked": "Masked",
    "corrected": "Corrected",
    "detected": "Detected",
    "silent": "Silent",
    "sdc": "Changed prediction (SDC)",
    "non_finite": "Non-finite output",
    "accuracy_lost": "Accuracy lost",
    "any_input": "Faults that corrupt any input",
}
_NONE = Estimate(0.0, 0.0, 0.0)


class Assessment(Result):
    """How often a single fault matters, with 95% intervals.

    A (fault, input) pair whose prediction changed (`sdc`, which includes `non_finite`) is `detected` if its
    row raised an alarm, and otherwise `silent`. Any other is `corrected` if it would have changed with no
    code, guard or vote, and otherwise `masked`. Those and `accuracy_lost` are shares of pairs, and
    `any_input` is a share of faults. The last two are None unless there were labels, or each fault met every
    input. `worst` is a schedule of the most harmful faults met, and `route` says how the pairs were run.
    `by_kind` has the share of pairs with each kind of change that the task tells apart.
    """

    title = "Assessment"

    def __init__(
        self,
        findings: Findings,
        goal: Goal,
        settings: dict[str, Any],
        kinds: Mapping[str, str],
        examples: list[Example],
        parts: list[str],
    ) -> None:
        self._parts = np.array(parts, dtype=object)  # The kind of each group of the population.
        self._findings, self.settings, self._examples = findings, settings, examples
        self._names = _NAMES | dict(kinds)
        self._is_protected = settings["corrects"] or settings["detects"]
        self.pairs = findings.pairs
        self.route = findings.route
        self.worst = findings.worst.faults.schedule
        self.exact = findings.survey.is_census

        rate = findings.survey.rate
        self.sdc = rate("sdc")
        self.masked = complement(rate("harmful"))
        self.corrected = rate("corrected") if settings["corrects"] else _NONE
        self.detected = rate("detected") if settings["detects"] else _NONE
        self.silent = rate("silent")
        self.non_finite = rate("non_finite")
        self.by_kind = {kind: rate(kind) for kind in kinds}
        lost = Estimate(*(findings.stakes * end for end in astuple(difference(rate("lost"), rate("gained")))))
        self.accuracy_lost = lost if settings["labels"] else None
        self.any_input = rate("any_input") if findings.every_input else None
        self.without_effect = rate("without_effect")
        self.unused = rate("unused")
        self.margin_met = self.exact or goal.is_met(self.sdc)

    @cached_property
    def by_layer(self) -> pd.DataFrame:
        """The SDC rate of the faults in each tensor, and the `share` of all SDCs that they cause."""
        return self._table(["layer"])

    @cached_property
    def by_part(self) -> pd.DataFrame:
        """As `by_layer`, for each kind of number, such as weights, scales and the cache."""
        return self._table(["part"])

    @cached_property
    def by_bit(self) -> pd.DataFrame:
        """As `by_layer`, for each bit. A burst counts at its first; faults in whole words leave it empty."""
        return self._table(["bit"]).drop(index=-1, errors="ignore").sort_index()

    @cached_property
    def by_layer_and_bit(self) -> pd.DataFrame:
        """As `by_layer`, for each bit of each tensor."""
        return self._table(["layer", "bit"]).query("bit >= 0")

    def conclusion(self) -> str:
        interval = "exactly" if self.exact else f"95% interval {_span(self.sdc)}"
        text = (
            f"A single fault changes the prediction for {_percent(self.sdc.value)} of (fault, input) pairs "
            f"({interval}; {self.pairs:,} pairs run)."
        )
        if self._is_protected:
            ends = (f"{_percent(getattr(self, name).value)} {name}" for name in ("corrected", "detected"))
            text += (
                f" The pairs end {', '.join(ends)} and {_percent(self.silent.value)} silent"
                f"{'' if self.exact else f' ({_span(self.silent)})'}."
            )
        for table, kind in ((self._compared, "part"), (self.by_layer, "layer"), (self.by_bit, "bit")):
            if self.sdc.value and len(table) > 1:
                text += f" {_main_cause(table, kind)}"
        if not self.margin_met and (self.settings["margin"] or self.settings["relative_margin"]):
            cause = "the budget ran out" if self.settings["budget"] else f"the rate is under {NEGLIGIBLE:.2%}"
            text += f" Sampling stopped short of the margin because {cause}; a larger budget would go on."
        return f"{text} {self.settings['left_out']}".rstrip()

    def summary(self) -> pd.DataFrame:
        rates = {name: asdict(rate) for name, rate in self._rates().items()}
        return pd.DataFrame.from_dict(rates, orient="index").rename_axis("outcome")

    def overview(self) -> pd.DataFrame:
        rows = [
            (self._names[name], _percent(rate.value), "exact" if self.exact else _span(rate))
            for name, rate in self._rates().items()
        ]
        for part, row in self._compared.iterrows():
            rate = Estimate(*row[["sdc", "low", "high"]])
            name = f"SDC in {part} ({row['faults']:,.0f} faults)"
            value = _percent(rate.value) if row["tried"] else "not tried"
            rows.append((name, value, "exact" if self.exact else _span(rate)))
        return pd.DataFrame(rows, columns=["Outcome", "Rate", "95% interval"])

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            "by_part": self.by_part,
            "by_layer": self.by_layer,
            "by_bit": self.by_bit,
            "by_layer_and_bit": self.by_layer_and_bit,
            "worst_faults": self._findings.worst.faults.to_frame().assign(sdc=self._findings.worst.harm),
        }
        return {name: table for name, table in tables.items() if len(table)}

    def figures(self) -> dict[str, Figure]:
        from outlast.campaigns import plots

        figures = {"by_layer": plots.by_layer(self.by_layer)}
        if len(self.by_bit):
            figures |= {
                "by_bit": plots.by_bit(self.by_bit),
                "heat_map": plots.heat_map(self.by_layer_and_bit),
            }
        return figures

    def examples(self) -> list[Example]:
        return self._examples

    def assumptions(self) -> list[str]:
        settings, population = self.settings, self._findings.population
        sentences = [
            f"One fault strikes at a time: {settings['fault_in_words']}, equally likely in each of "
            f"{population.count:,} places among the {' and '.join(settings['on'])} of "
            f"{len(population.groups)} layers.",
            f"The rates describe these {settings['inputs']:,} inputs, each equally likely.",
            f"The task is {settings['task']}, and the reference is the model as given, in evaluation mode, "
            f"with no fault. An input's prediction has changed if {settings['changed_if']}, or if its output "
            "is not finite.",
            f"Of the faults, {_percent(self.without_effect.value)} left the stored number as it was, and "
            f"{_percent(self.unused.value)} struck a tensor, or a position in a text, that the output "
            "does not depend on. Both count as masked.",
            f"Route: {self.route}.",
        ]
        if self._is_protected:
            sentences.append(
                "A changed prediction is detected if its row raised an alarm, and otherwise silent. An "
                "unchanged one is corrected if it would have changed with no code, guard or vote, and "
                "otherwise masked, alarm or not. Detectors are assumed not to fail."
            )
        if "cache" in settings["on"]:
            sentences.append(
                "The cache is that of one prompt and its longest answer. A fault in it acts from the moment "
                "that its number is written, and ends with that answer, where one in a weight stays."
            )
        if settings["labels"]:
            sentences.append(f"What is lost is {settings['score']}.")
        if settings["unused_metric"]:
            sentences.append(
                f"The metric {settings['unused_metric']} cannot score single pairs, and has no part here."
            )
        return sentences

    def to_dict(self) -> dict[str, Any]:
        rates = {
            **dict.fromkeys(_NAMES),
            **self._rates(),
            "without_effect": self.without_effect,
            "unused": self.unused,
        }
        return {
            **{name: rate and asdict(rate) for name, rate in rates.items()},
            **{name: getattr(self, name) for name in ("pairs", "exact", "margin_met", "route")},
            "by_part": self.by_part.reset_index().to_dict("records"),
            "by_layer": self.by_layer.reset_index().to_dict("records"),
            "by_bit": self.by_bit.reset_index().to_dict("records"),
            "settings": self.settings,
        }

    @property
    def _compared(self) -> pd.DataFrame:
        """`by_part`, if it sets scales or a cache against the rest, as those are protected apart."""
        is_telling = len(self.by_part) > 1 and self.by_part.index.isin(["scale", "cache"]).any()
        return self.by_part if is_telling else self.by_part[:0]

    def _rates(self) -> dict[str, Estimate]:
        return {name: rate for name in _NAMES if (rate := getattr(self, name)) is not None} | self.by_kind

    def _table(self, keys: list[str]) -> pd.DataFrame:
        population, survey = self._findings.population, self._findings.survey
        names = np.array([group.name for group in population.groups], dtype=object)
        strata = {"layer": names[population.owner], "bit": population.bit, "faults": population.sizes}
        grouped = pd.DataFrame(
            {**strata, "part": self._parts[population.owner], "tried": survey.draws}
        ).groupby(keys, sort=False)
        table = grouped[["faults", "tried"]].sum()
        groups = np.asarray(grouped.ngroup(), np.int64)
        table["sdc"], table["low"], table["high"] = survey.rates("sdc", groups)
        table["non_finite"] = survey.rates("non_finite", groups)[0]
        caused = table["faults"] * table["sdc"]
        table["share"] = caused / (caused.sum() or 1)
        table["masked"] = 1 - survey.rates("harmful", groups)[0]
        ends = {name: survey.rates(name, groups)[0] for name in ("corrected", "detected", "silent")}
        return table.assign(**ends)


def _main_cause(table: pd.DataFrame, kind: str) -> str:
    """A sentence on the part that causes most changes, if its interval sets it apart from all others."""
    name = table["share"].idxmax()
    worst, others = table.loc[[name]].iloc[0], table.drop(index=name)
    if worst["faults"] * worst["low"] <= (others["faults"] * others["high"]).max():
        return f"No one {kind} clearly causes the most changes."
    size = worst["faults"] / table["faults"].sum()
    return (
        f"{kind.title()} {name} has {size:.0%} of the faults and causes {worst['share']:.0%} of the changes."
    )


def _span(rate: Estimate) -> str:
    return f"{_percent(rate.low)} to {_percent(rate.high)}"


def _percent(share: float) -> str:
    """Three significant digits, and as many more as it takes not to round up to 100%."""
    digits = 3 + (int(-np.log10(1 - share)) - 1 if 0.99 < share < 1 else 0)
    return f"{np.format_float_positional(100 * share, digits, fractional=False, trim='-')}%"
