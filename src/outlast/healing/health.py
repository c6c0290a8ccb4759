"""How much a cluster has lost since it was commissioned."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from outlast import batches
from outlast.evaluation.scorer import Scorer, Z
from outlast.healing.anchored import TOLERANCE, Anchored, heaviest
from outlast.healing.coverage import Recent, uncovered_share
from outlast.stats.estimate import Estimate, mean_of
from outlast.stats.rates import bounded_mean
from outlast.tasks.task import DROP


@dataclass(frozen=True)
class Health:
    """How much of its `metric` a cluster has `lost`, and whether to act on that.

    `uncovered` is the share of the inputs lately served that are unlike the anchors; the interval allows for
    losing them all. With any of those, or with too few anchors, `can_tell` is false and `warning` is set.
    """

    lost: Estimate
    warning: bool
    metric: str
    can_tell: bool
    uncovered: float


def health_of(repair: Anchored, labels: Any, served: Recent, drop: float) -> Health:
    """From today's outputs for the anchors that are never learnt from, and any `labels` of theirs."""
    task, (inputs, recorded) = repair.fitted, repair.kept[: repair.witnesses]
    outputs, most = repair.outputs(inputs), heaviest(task, repair.kept)
    if repair.task.has_metric or labels is not None:
        scored = repair.task if repair.task.has_metric else task
        scorer, likely = _lost_by_score(scored, inputs, labels, recorded, outputs)
        metric, most = scorer.name, most * scorer.span
        # The rule of three: a few anchors that all still pass do not show that nothing is lost.
        lost = Estimate(likely.value, likely.low, max(likely.high, 3 * most / batches.count(inputs)))
    else:
        targets = task.targets(inputs, recorded, None)
        rows = task.regret(outputs, recorded, targets).clamp(max=1e6).cpu().numpy()
        metric, likely = task.score_name(labelled=True), mean_of(rows)
        most = max(float(task.stakes(targets).max()), float(rows.max()), most)
        lost = likely if task.worst else bounded_mean(rows, most=most)
    is_worn = likely.high > drop / 2
    # A few anchors can all keep their class by luck. That is no comfort once their outputs have moved.
    has_moved = not task.divergence(outputs, recorded).mean() <= TOLERANCE * repair.spread
    uncovered = uncovered_share(served, inputs, repair.learnt[:][0])
    can_tell = not uncovered and (is_worn or not has_moved or lost.high <= drop)
    lost = Estimate(lost.value, min(max(lost.low, 0), lost.value), lost.high + uncovered)
    return Health(lost, is_worn or not can_tell, metric, can_tell, uncovered)


def _lost_by_score(
    task: Any, inputs: Any, labels: Any, recorded: Any, outputs: Any
) -> tuple[Scorer, Estimate]:
    def replaying(whole: Any) -> Any:
        parts = (
            batches.take(whole, rows)
            for rows in batches.slices(batches.count(inputs), batches.batch_size(inputs))
        )
        return lambda _: next(parts)

    scorer = Scorer(task, replaying(recorded), inputs, labels, DROP)
    then, now = scorer.healthy, scorer.measure(replaying(outputs))
    lost, margin = then.score - now.score, Z * float(np.linalg.norm(then.deviations() - now.deviations()))
    return scorer, Estimate(lost, lost - margin, lost + margin)
