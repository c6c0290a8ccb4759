"""The answer of `sweep`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.errors import InputError
from outlast.faults.wear import TRANSIENT
from outlast.report.result import Result
from outlast.stats.estimate import Estimate
from outlast.stats.rates import bounded_mean
from outlast.stats.survival import median_life

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Result):
    """The `scores` [runs, rates] of devices at each of the `rates`, beside the `healthy` model's."""

    rates: NDArray[np.float64]
    scores: NDArray[np.float64]
    healthy: float
    _bounds: tuple[float, float]
    settings: dict[str, Any]

    title = "Sweep"

    def highest_rate(self, score: float) -> Estimate:
        """The highest rate up to which the median device keeps at least `score`.

        The value is one of the rates tried, or 0. The interval allows for the gaps between them.
        """
        if not score <= self.healthy:
            raise InputError(f"Even the healthy model scores only {self.healthy:.4g}, which is not {score}.")
        kept = np.logical_and.accumulate(self.scores >= score, axis=1).sum(1)
        edges, never = np.concatenate([[0], self.rates, [1]]), np.zeros(len(kept), bool)
        last_good, first_bad = median_life(edges[kept], never, 1), median_life(edges[kept + 1], never, 1)
        return Estimate(float(np.quantile(edges[kept], 0.5, method="lower")), last_good.low, first_bad.high)

    def conclusion(self) -> str:
        rate, score = self.settings["rate"], self.settings["score"]
        limit, floor = (
            self.highest_rate(self.healthy - self.settings["drop"]),
            self.healthy - self.settings["drop"],
        )
        reach = {0: f"at no {rate} tried", self.rates[-1]: f"at every {rate} tried, up to {limit.value:.3g}"}
        where = reach.get(limit.value, f"up to a {rate} of {limit.value:.3g}")
        return (
            f"The healthy model's {score} is {self.healthy:#.3g}. The median device keeps at least "
            f"{floor:#.3g} {where} (95% interval of the limit: {limit.low:.3g} to {limit.high:.3g}). "
            f"{self.settings['left_out']}"
        ).rstrip()

    def summary(self) -> pd.DataFrame:
        means = [asdict(bounded_mean(column, *self._bounds)) for column in self.scores.T]
        table = pd.DataFrame(means, index=pd.Index(self.rates, name="rate")).rename(columns={"value": "mean"})
        table[["p5", "median", "p95"]] = np.quantile(self.scores, [0.05, 0.5, 0.95], axis=0).T
        return table

    def overview(self) -> pd.DataFrame:
        rows = [
            (f"{rate:.3g}", f"{Estimate(mean, low, high):#.3g}", f"{median:#.3g}", f"{p5:#.3g} to {p95:#.3g}")
            for rate, mean, low, high, p5, median, p95 in self.summary().itertuples()
        ]
        mean = f"Mean {self.settings['score']} (95% interval)"
        return pd.DataFrame(rows, columns=[self.settings["rate"].capitalize(), mean, "Median", "90% of runs"])

    def tables(self) -> dict[str, pd.DataFrame]:
        index = pd.MultiIndex.from_product(
            [range(len(self.scores)), self.rates.tolist()], names=["run", "rate"]
        )
        return {"scores": pd.DataFrame({"score": self.scores.ravel()}, index)}

    def figures(self) -> dict[str, Figure]:
        from outlast.campaigns.plots import score_against_rate

        rate, score = self.settings["rate"], self.settings["score"]
        return {"score_against_rate": score_against_rate(self.summary(), rate, score, self.healthy)}

    def assumptions(self) -> list[str]:
        settings = self.settings
        is_transient = settings["on"][0] in TRANSIENT
        return [
            f"Each of {settings['runs']} runs is one device. Each fault is {settings['fault_in_words']}. "
            f"They are spread evenly over {settings['components']:,} components among the "
            f"{' and '.join(settings['on'])}, none twice{', and anew for each input' * is_transient}.",
            f"The task is {settings['task']}, and the score is {settings['score']} on these "
            f"{settings['inputs']:,} inputs, in evaluation mode. A non-finite output is always wrong.",
            "The interval of a mean allows for rare devices that fail altogether, even if no run did.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "healthy": self.healthy,
            "highest_rate": {
                "score": self.healthy - self.settings["drop"],
                **asdict(self.highest_rate(self.healthy - self.settings["drop"])),
            },
            "rates": self.summary().reset_index().to_dict("records"),
            "settings": self.settings,
        }
