"""What a lifetime found."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import nn

from outlast.errors import require_choice
from outlast.life import verdict
from outlast.life.assumptions import assumptions
from outlast.life.design import Design
from outlast.life.lives import Conditions, Lives
from outlast.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Lifetime(Result):
    """How long each strategy lasted, and what it cost. `life["heal"]` holds one strategy's runs."""

    title = "Lifetime"

    def __init__(
        self,
        settings: Conditions,
        times: NDArray[np.int64],
        lives: Sequence[Lives],
        designs: Sequence[Design],
    ) -> None:
        self._designs = {design.strategy.name: design for design in designs}
        self.settings, self.times = settings, times
        self.strategies = {each.name: each for each in lives}

    def __getitem__(self, strategy: str) -> Lives:
        return self.strategies[strategy]

    @property
    def recommended(self) -> str | None:
        """The cheapest strategy that does about as well as the best within the limits. Never the teacher."""
        choice = verdict.recommended([each for each in self.strategies.values() if each.keeps(self.settings)])
        return None if choice is None else choice.name

    def model(self, strategy: str) -> nn.Module:
        """A strategy's network or cluster as it enters service. One that heals needs a `Healer` on top."""
        require_choice("strategy", strategy, self._designs)
        cluster = self._designs[strategy].cluster(mended=True)
        return cluster if cluster.size > 1 else cluster.members[0]

    def conclusion(self) -> str:
        return verdict.conclusion(self.strategies, self.settings)

    def assumptions(self) -> list[str]:
        return assumptions(self.strategies, self.settings, len(self.times))

    def summary(self) -> pd.DataFrame:
        """A row for each strategy. `life` is a share of components, and `time` counts inputs served."""
        rows = {}
        for name, figures in self._figures().items():
            rows[name] = {
                f"{key}{suffix}": number
                for key, figure in figures.items()
                for suffix, number in (
                    zip(("", "_low", "_high"), figure.values(), strict=True)
                    if isinstance(figure, dict)
                    else [("", figure)]
                )
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("strategy")

    def overview(self) -> pd.DataFrame:
        tmr, rows = self.strategies.get("tmr"), {}
        for name, lives in self.strategies.items():
            at_least = "≥ " * lives.outlived_horizon
            # Upsets come and go, so under them a share of failed bits says little.
            row = {} if self.settings.upsets else {"life: share failed (95%)": f"{at_least}{lives.life:#.3g}"}
            row[self.settings.unit if row else "life in hours (95%)"] = at_least + self.settings.durations(
                lives.time
            )
            if tmr is not None:
                row["× tmr"] = verdict.ratio_text(lives, tmr)
            if any(each.survivors for each in self.strategies.values()):
                row["survived"] = f"{lives.survivors}/{self.settings.runs}"
            row["when new"] = f"{lives.healthy_score:#.3g}"
            row["storage"] = decimal(lives.storage_bytes)
            row["of it safe"] = decimal(lives.safe_bytes) if lives.safe_bytes else "none"
            row |= {"compute": f"{lives.compute:.1f}×", "writes": verdict.count_text(lives.writes)}
            if self.settings.safe_memory is not None or self.settings.writes is not None:
                row["in limits"] = "yes" if lives.keeps(self.settings) else "no"
            rows[name] = row
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("strategy")

    def tables(self) -> dict[str, pd.DataFrame]:
        """Each run's life, and each run's score at every checkpoint until it was no longer followed."""
        runs, scores = [], []
        for name, lives in self.strategies.items():
            ends = {"life": lives.shares, "time": lives.times, "censored": lives.censored}
            runs.append(pd.DataFrame({"strategy": name, "run": range(self.settings.runs), **ends}))
            run, step = np.nonzero(~np.isnan(lives.scores))
            seen = {
                "time": self.times[step],
                "failed": lives.failed[run, step],
                "score": lives.scores[run, step],
            }
            scores.append(pd.DataFrame({"strategy": name, "run": run, **seen}))
        return {
            "runs": pd.concat(runs).set_index("strategy"),
            "scores": pd.concat(scores).set_index("strategy"),
        }

    def figures(self) -> dict[str, Figure]:
        from outlast.life import plots

        lives = list(self.strategies.values())
        return {
            "lifetime": plots.over_time(lives, self.times, self.settings),
            "cost": plots.against_cost(lives, self.settings),
        }

    def to_dict(self) -> dict[str, Any]:
        settings = vars(self.settings) | {"wear": repr(self.settings.wear)}
        designs = {name: repr(lives.strategy) for name, lives in self.strategies.items()}
        return {
            "recommended": self.recommended,
            "strategies": self._figures(),
            "settings": settings | {"strategies": designs},
        }

    def _figures(self) -> dict[str, dict[str, Any]]:
        tmr, everyone, found = self.strategies.get("tmr"), list(self.strategies.values()), {}
        merits = {each.name: verdict.merit(each, everyone) for each in everyone}
        for name, lives in self.strategies.items():
            estimates = {"life": lives.life, "time": lives.time, "survival": lives.survival}
            if self.settings.hours:
                estimates["hours"] = self.settings.estimate_in_units(lives.time)
            if tmr is not None:
                estimates["ratio_to_tmr"] = lives.ratio_to(tmr)
            found[name] = {key: asdict(estimate) for key, estimate in estimates.items()} | {
                "censored": lives.outlived_horizon,
                "survivors": lives.survivors,
                "members": lives.members,
                "spares": lives.spares,
                "storage_bytes": lives.storage_bytes,
                "safe_bytes": lives.safe_bytes,
                "compute": lives.compute,
                "writes": lives.writes,
                "within_limits": lives.keeps(self.settings),
                "healthy_score": lives.healthy_score,
                "hardened_by": lives.hardened_by,
                "scrub_every": lives.scrub_every,
                "rewrite_every": lives.rewrite_every,
                "rank": 1 + sum(other > merits[name] for other in merits.values()),
                "efficient": verdict.is_efficient(lives, everyone),
            }
        return found
