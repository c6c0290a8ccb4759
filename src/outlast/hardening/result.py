"""A hardened model, with its scores before and after."""

from dataclasses import asdict, astuple, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import nn

from outlast.crossbars.layers import tiles_of
from outlast.errors import listing
from outlast.faults.schedule import Schedule
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.memory import stores_of
from outlast.hardening.methods import Recipe, name_of
from outlast.report.result import Result
from outlast.stats.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUMMARY = [state + end for state in ("clean", "damaged") for end in ("", "_low", "_high")]


@dataclass(frozen=True)
class ModelScores:
    """One model's scores and size. `runs` holds its damaged score under each sample of the wear."""

    clean: Estimate
    damaged: Estimate
    storage_bytes: int
    runs: NDArray[np.float64] = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Hardening(Result):
    """The hardened `model`, the `methods` that made it, and its scores `before` and `after`.

    `chip` holds the failures if the scores are for one chip, and `tried` the recipes that were compared.
    """

    model: nn.Module
    methods: Recipe
    before: ModelScores
    after: ModelScores
    metric: str
    chip: Schedule | None
    tried: pd.DataFrame | None
    settings: dict[str, Any]

    title = "Hardening"

    def conclusion(self) -> str:
        names = self.settings["unprotected"]
        unprotected = f"Left with no code or guard: {listing(names, 5)}." if names else ""
        return " ".join(filter(None, [self._gain(), unprotected, self.settings["left_out"]]))

    def _gain(self) -> str:
        before, after, style = self.before, self.after, self._style
        where = "Under these failures" if self.chip is None else "On this chip"
        metric = self.metric.replace("agreement", "agreement with the healthy model")
        if not self.methods:
            return (
                f"No method beat the model as it is, so it is returned unchanged. {where} its {metric} is "
                f"{before.damaged:{style}}, against {before.clean.value:{style}} clean."
            )
        growth = after.storage_bytes - before.storage_bytes
        cost = f"{growth:,} more bytes" if growth else "no more storage"
        verdict = "" if after.damaged.value >= before.damaged.value else " It did not help."
        return (
            f"{where}, {name_of(self.methods)} takes {metric} from {before.damaged:{style}} to "
            f"{after.damaged:{style}}.{verdict} With no failures it goes from "
            f"{before.clean.value:{style}} to {after.clean.value:{style}}. It takes {cost}."
        )

    def summary(self) -> pd.DataFrame:
        rows = [
            (*astuple(scores.clean), *astuple(scores.damaged), scores.storage_bytes)
            for scores in self._scores.values()
        ]
        return pd.DataFrame(rows, pd.Index(list(self._scores), name="model"), [*_SUMMARY, "storage_bytes"])

    def overview(self) -> pd.DataFrame:
        rows = [
            {
                f"Clean {self.metric}": format(scores.clean, self._style),
                f"Damaged {self.metric}": format(scores.damaged, self._style),
                "Worst run": format(scores.runs.min(), self._style),
                "Storage": f"{scores.storage_bytes:,} bytes",
            }
            for scores in self._scores.values()
        ]
        return pd.DataFrame(rows, pd.Index(list(self._scores), name="Model"))

    def tables(self) -> dict[str, pd.DataFrame]:
        runs = pd.DataFrame({name: each.runs for name, each in self._scores.items()}).rename_axis("run")
        return {"runs": runs} if self.tried is None else {"runs": runs, "tried": self.tried}

    def figures(self) -> dict[str, Figure]:
        from outlast.report.style import colour, legend, plot

        figure, axes = plot("Before and after hardening", "", self.metric[0].upper() + self.metric[1:])
        for series, (name, scores) in enumerate(self._scores.items()):
            places = np.arange(2) + 0.3 * series - 0.15
            value, low, high = np.transpose([astuple(scores.clean), astuple(scores.damaged)])
            bars, own = np.abs([value - low, high - value]), colour(series)
            axes.errorbar(places, value, bars, fmt="o", capsize=5, color=own, label=name)
            axes.plot([places[1] + 0.06] * len(scores.runs), scores.runs, ".", alpha=0.4, color=own)
        axes.set_xticks([0, 1], ["Clean", "Damaged (each small dot is a run)"])
        axes.set_xlim(-0.5, 1.5)
        legend(axes)
        return {"scores": figure}

    def assumptions(self) -> list[str]:
        settings, stores = self.settings, stores_of(self.model)
        failures = (
            "the failures of one chip"
            if self.chip is not None
            else f"{settings['runs']} fresh samples of the wear, at one rate per component for both models"
        )
        use = "also chose its methods on" if settings["chose_on_scored_rows"] else "did not use"
        notes = [
            f"The task is {settings['task']}. Scores are on {settings['scored_rows']:,} rows that "
            f"hardening {use}, under {failures}. The model that was given may have been trained on "
            "those rows.",
        ]
        if self.chip is None:
            unseen = 1 - 0.05 ** (1 / settings["runs"])
            notes.append(
                "The 95% intervals cover the rows and the spread between runs. A disaster that strikes under "
                f"{unseen:.0%} of missions may be missing from these runs: add runs to look for rarer ones."
            )
        if not settings["labelled"]:
            unmapped = ", as they were before it was mapped to cells" if tiles_of(self.model) else ""
            notes.append(f"There were no labels: the targets are the given model's own outputs{unmapped}.")
        if any(isinstance(method, Compensate) for method in self.methods):
            notes.append(
                "compensate had the clean weights and an exact map of the faults. It suits this chip alone, "
                "and takes every write to a sound part to be exact. Outside linear and convolution layers, "
                "each number only gets the nearest value that it can hold."
            )
        if any(not method.learns for method in self.methods):
            notes.append(
                "Check bits fail with the numbers that they guard. The logic that decodes and guards, the "
                "guards' bounds, and the corrected numbers during one forward pass do not."
            )
        if intervals := {store.scrub_every for store in stores if store.scrub_every}:
            notes.append(
                f"The serving loop calls outlast.scrub(model) after every {min(intervals):,g} inputs."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        models = {name: asdict(each) | {"runs": each.runs.tolist()} for name, each in self._scores.items()}
        return {
            "methods": [method.name for method in self.methods],
            "metric": self.metric,
            **models,
            "tried": [] if self.tried is None else self.tried.reset_index().to_dict("records"),
            "settings": {"methods": [repr(method) for method in self.methods], **self.settings},
        }

    @property
    def _scores(self) -> dict[str, ModelScores]:
        return {"before": self.before, "after": self.after}

    @property
    def _style(self) -> str:
        return ".1%" if self.metric.removeprefix("balanced ") in ("accuracy", "agreement") else "#.3g"
