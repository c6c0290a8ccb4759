"""Lincoln and Skrzypek's Figures 2 to 5, and the studies around them."""

from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from outlast.jobs.jobs import Pool
from outlast.papers.bench import PaperConfig
from outlast.papers.lincoln_skrzypek import analysis, drift, synergy, tolerance
from outlast.papers.lincoln_skrzypek.trial import INPUTS_PER_FAILURE, MEMBERS, PASS, TAUGHT, USUAL
from outlast.papers.reproduction import Finding, Reproduction, means
from outlast.stats.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LincolnSkrzypek(Reproduction):
    """Error and life of a cluster on the eight spheres. Time is in passes, of one point from each sphere."""

    title = "Lincoln and Skrzypek"
    default_runs = 64

    @staticmethod
    def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
        runs = synergy.measure(pool, settings) | drift.measure(pool, settings)
        return runs | tolerance.measure(pool, settings)

    @cached_property
    def findings(self) -> dict[str, Finding]:
        return analysis.findings(self.runs)

    def summary(self) -> pd.DataFrame:
        """A row for each scheme: its life in passes, and that over the single network's."""
        return analysis.life_table(self.runs["lives"])

    def overview(self) -> pd.DataFrame:
        table = self.summary()

        def shown(name: str, spec: str) -> list[str]:
            return [
                format(Estimate(*row), spec)
                for row in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            ]

        return pd.DataFrame(
            {"median life, passes (95%)": shown("life", ",.0f"), "× single": shown("ratio", ".2f")},
            table.index,
        )

    def studies(self) -> dict[str, pd.DataFrame]:
        runs, errors = self.runs, ("member_error", "error")
        spreads = ("between_members", "between_inputs")
        outside = runs["generalisation"].melt("run", ["single", "cluster"], "answered_by", "accuracy")
        history = runs["tolerance"][runs["tolerance"]["passes"] <= tolerance.SHOWN]
        return {
            "advantage": means(
                runs["advantage"], ["passes", "recipe"], *errors, "advantage", "absolute_advantage"
            ),
            "generalisation": means(outside, ["answered_by"], "accuracy"),
            "tolerance": means(history, ["scheme", "passes"], "error"),
            "drift": means(runs["drift"], ["links_fail", "teacher_passes", "passes"], "error").sort_index(),
            "self_organisation": means(runs["self_organisation"], ["passes"], *spreads, "accuracy"),
            "drift_model": drift.drift_model(runs["drift"]),
        }

    def figures(self) -> dict[str, Figure]:
        from outlast.papers.lincoln_skrzypek import plots

        studies = self.studies()
        return {
            "figure_2_advantage": plots.advantage(self.runs["advantage"]),
            "figure_3_hidden_size": plots.hidden_size(studies["advantage"]),
            "figure_4_fault_tolerance": plots.fault_tolerance(studies["tolerance"], studies["drift"]),
            "figure_5_no_teacher": plots.no_teacher(studies["drift"]),
            "lives": plots.lives(self.summary()),
            "self_organisation": plots.self_organisation(studies["self_organisation"]),
            "drift_model": plots.drift_model(drift.changes(self.runs["drift"]), studies["drift_model"]),
        }

    def assumptions(self) -> list[str]:
        return [
            f"Each experiment has {self.settings.runs} runs, each with its own first weights, lessons and "
            "failures. Intervals are 95%, over runs, for one set of about 2,100 evenly spread test points. "
            "An answer is yes only where the interval shows it.",
            f"The paper leaves these open: learning rate {USUAL.learning_rate}, momentum {USUAL.momentum}, "
            "first weights uniform in ±0.5, and error as 1,000 times the mean squared error of an output.",
            f"After {TAUGHT:,} passes of {PASS} points the teacher leaves, and one link of the {MEMBERS} "
            f"members dies in every {INPUTS_PER_FAILURE} inputs. Other schemes have the same rate per link.",
            f"Life ends when accuracy is first under {tolerance.FLOOR}%, interpolated between checks "
            f"{tolerance.STEP} passes apart.",
            "Biases, the judge and the learning rule never fail.",
            "Spares have a perfect switch that knows the true accuracy. Cold ones do not age as they wait.",
            "Stable weights, sharpened feedback and the true teacher are not in the paper.",
        ]
