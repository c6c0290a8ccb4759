"""The answer of `mission`."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.filesize import decimal
from torch import nn

from outlast.errors import listing, require_choice
from outlast.missions.budget import Budget
from outlast.missions.requirement import Requirement
from outlast.missions.wording import as_count, as_duration, as_share, rounded
from outlast.report.result import Result
from outlast.stats.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = ("wrong_per_million", "survival", "availability", "coverage", "false_alarms", "silent_fit")
_PLAIN = ("meets", "longest_interval", "healthy_score", "states", "storage_bytes", "safe_bytes")
_WORDS = {True: "pass", False: "fail", None: "undecided"}


@dataclass(frozen=True, eq=False)
class Verdict:
    """How one design fares. Each figure has a `value`, and `low` and `high` for its 95% interval.

    Args:
        wrong_per_million: Answers that differ from the healthy model's with no alarm, over the mission.
        survival: The chance that the score is never more than `drop` down.
        availability: The share of the time that it is not.
        coverage: The share of harmful single upsets that are corrected or raise an alarm.
        false_alarms: The share of inputs on which the healthy design raises one.
        silent_fit: Single upsets in 10⁹ hours that make a given answer wrong with no alarm.
        parts: Those figures for each part of the model's memory.
        limits: For each limit of the requirement, True, False or None (undecided).
        meets: The same for all of them.
        longest_interval: The most hours between repairs that were shown to meet it, if any were.
        healthy_score: The score when new.
        states: How many states of damage were tried.
        storage_bytes: The memory that can fail.
        safe_bytes: The memory that is assumed not to.
        seconds: The measured time for one answer.
        codes: The name of the code on each tensor that has one.
        model: The design, to be saved or exported.
    """

    wrong_per_million: Estimate
    survival: Estimate
    availability: Estimate
    coverage: Estimate
    false_alarms: Estimate
    silent_fit: Estimate
    parts: pd.DataFrame = field(repr=False)
    limits: dict[str, bool | None]
    meets: bool | None
    longest_interval: float | None
    healthy_score: float
    states: int
    storage_bytes: int
    safe_bytes: int
    seconds: float
    codes: dict[str, str] = field(repr=False)
    model: nn.Module = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Mission(Result):
    """The `verdicts` on several designs, which `result[name]` gives one by one."""

    verdicts: dict[str, Verdict]
    requirement: Requirement | None
    budget: Budget | None
    plain_bytes: int
    settings: dict[str, Any]

    title = "Mission"

    def __getitem__(self, name: str) -> Verdict:
        require_choice("strategy", name, self.verdicts)
        return self.verdicts[name]

    @property
    def cheapest(self) -> str | None:
        """Of the designs that meet the requirement, the one with the least storage, safe memory included."""
        passed = {name: each for name, each in self.verdicts.items() if each.meets}
        return min(
            passed, key=lambda name: passed[name].storage_bytes + passed[name].safe_bytes, default=None
        )

    def conclusion(self) -> str:
        if self.budget is None:
            return self._verdicts_in_words()
        chosen = self["budget+reload"]
        codes = listing(
            f"{code} on {count:,}" for code, count in Counter(chosen.codes.values()).most_common()
        )
        return (
            f"{self._verdicts_in_words()} Within {self.budget}, the tensors get {codes}. "
            f"They add {chosen.storage_bytes / self.plain_bytes - 1:.1%} to the storage."
        )

    def _verdicts_in_words(self) -> str:
        settings = self.settings
        repairs = f", with a repair every {as_duration(settings['every'])}"
        span = as_duration(settings["hours"]) + repairs * (settings["every"] < settings["hours"])
        if self.requirement is None:
            name = min(self.verdicts, key=lambda name: self[name].wrong_per_million.high)
            wrong = as_count(self[name].wrong_per_million)
            return f"Over {span}, {name} has the fewest wrong answers: {wrong} per million."
        sentences = [f"The requirement is {self.requirement}, over {span}."]
        for outcome, word in _WORDS.items():
            if names := [name for name, each in self.verdicts.items() if each.meets is outcome]:
                sentences.append(f"{word.capitalize()}: {', '.join(names)}.")
        if best := self.cheapest:
            safe = f", and {decimal(self[best].safe_bytes)} that is assumed never to fail"
            sentences.append(
                f"The least storage that passes is that of {best}: {decimal(self[best].storage_bytes)}"
                f"{safe * bool(self[best].safe_bytes)}."
            )
        sentences += [
            f"{name} passes with a repair every {as_duration(each.longest_interval)}."
            for name, each in self.verdicts.items()
            if each.longest_interval and not each.meets
        ]
        if any(each.meets is None for each in self.verdicts.values()):
            sentences.append(f"More samples than {settings['samples']:,} may decide the undecided.")
        return " ".join(sentences)

    def summary(self) -> pd.DataFrame:
        rows = [
            _flat({name: getattr(each, name) for name in (*_FIGURES, *_PLAIN, "seconds")})
            for each in self.verdicts.values()
        ]
        return pd.DataFrame(rows, pd.Index(self.verdicts, name="strategy"))

    def overview(self) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                "strategy": name,
                "verdict": _WORDS[each.meets],
                "wrong per million": as_count(each.wrong_per_million),
                "survival": as_share(each.survival),
                "longest interval": as_duration(each.longest_interval) if each.longest_interval else "none",
                "storage": decimal(each.storage_bytes)
                + f" + {decimal(each.safe_bytes)} safe" * bool(each.safe_bytes),
                "time": f"{rounded(1000 * each.seconds)} ms",
            }
            for name, each in self.verdicts.items()
        )
        table = table.set_index("strategy")
        return table if self.requirement else table.drop(columns=["verdict", "longest interval"])

    def tables(self) -> dict[str, pd.DataFrame]:
        parts = {
            (name, part): row for name, each in self.verdicts.items() for part, row in each.parts.iterrows()
        }
        index = pd.MultiIndex.from_tuples(parts, names=["strategy", "part"])
        tables = {"parts": pd.DataFrame([_flat(row.to_dict()) for row in parts.values()], index)}
        if self.budget:
            tables["codes"] = pd.Series(self["budget+reload"].codes).rename_axis("tensor").to_frame("code")
        return tables

    def figures(self) -> dict[str, Figure]:
        from outlast.missions.plots import against_limit

        limits = self.requirement.limits if self.requirement else {}
        return {
            name: against_limit(
                name, {own: getattr(each, name) for own, each in self.verdicts.items()}, limits.get(name)
            )
            for name in _FIGURES[:2]
        }

    def assumptions(self) -> list[str]:
        settings, upsets = self.settings, self.settings["upsets"]
        return [
            f"All that a design stores, check bits included, meets {upsets['text']}. The rate is constant, "
            f"with no storms. {upsets['source']}".rstrip(),
            "Decoders, checks, voters and a clean copy never fail. A repair takes no time. No bit is stuck.",
            *["Nothing fails in the computation itself."] * (not upsets["per_inference"]),
            f"The task is {settings['task']}, and an answer is wrong if {settings['changed_if']}. A design "
            f"is down while its {settings['score']} is more than {settings['drop']:g} below that when new. "
            f"Both are judged on these {settings['inputs']:,} inputs; intervals do not cover their choice.",
            "Survival looks at the score just before each repair. What a repair leaves stays for good.",
            "A checksum is looked at in every pass. With a clean copy, its alarm brings a reload at once.",
            "A loss that a scrub reports is detected, for coverage. The answers that it spoils still count.",
            f"Coverage and silent FIT come from {settings['single_upsets']:,} single upsets in the "
            f"unprotected model, on {settings['single_upset_inputs']:,} of the inputs.",
            *["The budget's codes were chosen on other upsets than those behind the figures."]
            * bool(self.budget),
            "Times are for one input, on the machine that made this report. It claims no safety level.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {  # With no times, so that the same call gives the same record.
            "cheapest": self.cheapest,
            "strategies": {
                name: {figure: asdict(getattr(each, figure)) for figure in _FIGURES}
                | {figure: getattr(each, figure) for figure in ("limits", *_PLAIN)}
                for name, each in self.verdicts.items()
            },
            "settings": self.settings,
        }


def _flat(cells: dict[Any, Any]) -> dict[str, Any]:
    """With three columns for each estimate."""
    flat: dict[str, Any] = {}
    for name, cell in cells.items():
        is_estimate = isinstance(cell, Estimate)
        flat |= (
            {name: cell.value, f"{name}_low": cell.low, f"{name}_high": cell.high}
            if is_estimate
            else {name: cell}
        )
    return flat
