"""Ghosh and Tanaka's Tables 1 to 4, and the studies around them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from outlast.papers.ghosh_tanaka import analysis, experiments
from outlast.papers.ghosh_tanaka.printed import ACCURACY, ARMS, RULES
from outlast.papers.reproduction import Finding, Reproduction, by_run, means
from outlast.stats.estimate import Estimate, mean_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAPER_MEANS = dict(zip(ARMS, np.mean(list(ACCURACY.values()), axis=0).tolist(), strict=True))


class GhoshTanaka(Reproduction):
    """Accuracy on Iris, in percent, when links die during learning or after it."""

    title = "Ghosh and Tanaka"
    default_runs = 512
    measure = staticmethod(experiments.measure)

    @cached_property
    def findings(self) -> dict[str, Finding]:
        return analysis.findings(self.runs["damaged"], self.runs["fresh"])

    @cached_property
    def means(self) -> dict[str, Estimate]:
        """Each arm's mean over the twelve rows of the tables."""
        runs = by_run(analysis.table_runs(self.runs["damaged"]), ["arm"], "accuracy")
        return {arm: mean_of(runs[arm]) for arm in ARMS}

    def summary(self) -> pd.DataFrame:
        """A row for each cell of the paper's tables."""
        ours = means(analysis.table_runs(self.runs["damaged"]), analysis.CELL, "accuracy")
        return analysis.cells(self.runs["damaged"]).join(ours)

    def overview(self) -> pd.DataFrame:
        cells = self.summary().apply("{0.accuracy:.1f}±{0.deviation:.1f} ({0.paper:.0f})".format, axis=1)
        rows = {
            f"{table}: η {RULES[table][0]} α {RULES[table][1]} {percent}%": [
                cells[table, percent, arm] for arm in ARMS
            ]
            for table, percent in ACCURACY
        }
        rows["mean of all"] = [f"{self.means[arm].value:.1f} ({_PAPER_MEANS[arm]:.1f})" for arm in ARMS]
        headings = [arm.replace("_", " ") for arm in ARMS]
        return pd.DataFrame.from_dict(rows, "index", columns=headings).rename_axis("ours ± s.d. (paper)")

    def studies(self) -> dict[str, pd.DataFrame]:
        return {
            "studies": means(self.runs["damaged"], ["study", "damage", "arm"], "accuracy"),
            "fresh_failures": means(self.runs["fresh"], ["study", "links", "training"], "before", "accuracy"),
            "wall_clock": analysis.wall_clock(),
        }

    def figures(self) -> dict[str, Figure]:
        from outlast.papers.ghosh_tanaka import plots

        studies = self.studies()
        return {
            "tables": plots.tables(self.summary()),
            "studies": plots.studies(studies["studies"]),
            "fresh_failures": plots.fresh_failures(studies["fresh_failures"]),
        }

    def assumptions(self) -> list[str]:
        further = experiments.runs_in_further_studies(self.settings)
        return [
            f"Each cell has {self.settings.runs} runs, and each row of a further study {further}. In the "
            "table ± is the standard deviation of the runs; in the text it is a 95% interval for the mean "
            "over all twelve rows. An answer is yes only where that interval shows it.",
            f"The paper leaves these open: {experiments.EPOCHS:,} shuffled epochs, first weights uniform in "
            "±0.5, equally many training irises of each species, and inputs in centimetres.",
            "Accuracy is on all 150 irises, those trained on included, as in the paper.",
            "The testing arm has the learning arm's first weights, and loses the same components.",
            "Biases never fail. A dead link stays at zero, whatever its gradient and momentum.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "means": {arm: mean.value for arm, mean in self.means.items()},
            "intervals": self.means,
            "paper_means": _PAPER_MEANS,
        } | super().to_dict()
