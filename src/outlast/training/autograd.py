"""The autograd path: any module, on any device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.errors import InputError
from outlast.faults.damage import damage
from outlast.products import fast_products
from outlast.training.course import Course, Replica, trainable
from outlast.training.descent import Descent
from outlast.training.layout import fastest_layout
from outlast.training.losses import LOSSES, Loss, checked_loss
from outlast.training.snapshot import Snapshot


def train_by_autograd(replica: Replica, course: Course) -> None:
    """Train one module in place."""
    model, rule = replica.model, course.rule
    if not (parameters := trainable(model)):
        raise InputError("The model has nothing to train: no parameter requires a gradient.")
    optimiser = rule.optimiser(parameters)
    descent = Descent(course, [replica], optimiser)
    optimiser.register_step_post_hook(descent.clip)  # So that it runs before those of faults and codes.

    with ExitStack() as stack:
        stack.enter_context(calling.seeded(replica.seed))
        stack.enter_context(calling.in_mode(model, training=True))
        stack.enter_context(torch.enable_grad())
        objective = _Objective(replica, rule.loss)
        fresh = course.fresh_failures(replica)
        statistics = _running_statistics(model) if course.has_failures([replica]) else []
        damaged = stack.enter_context(damage(model, replica.schedule)) if len(replica.schedule) else None
        for step, rows in enumerate(rows for order in course.orders(replica) for rows in course.split(order)):
            if damaged is not None:
                damaged.advance(step)
            optimiser.zero_grad()
            with _kept_finite(statistics), fresh.strike() if fresh else nullcontext():
                objective(rows).backward()
            descent.prepare(step)
            optimiser.step()
    descent.finish()


def _running_statistics(model: nn.Module) -> list[Tensor]:
    """The means and variances that batch normalisation and its kin keep."""
    return [each for name, each in model.named_buffers() if name.endswith(("running_mean", "running_var"))]


class _Objective:
    """A replica's loss on some of its rows."""

    def __init__(self, replica: Replica, loss: str | Loss | None) -> None:
        self._replica, self._asked = replica, loss
        self._loss: Loss | None = None  # Settled by the first outputs.
        self._arrange = fastest_layout(replica.model, replica.inputs)
        self._products = fast_products(replica.model)

    def __call__(self, rows: Tensor) -> Tensor:
        targets = self._replica.targets
        if self._loss is not None:
            return self._loss(self._outputs(rows), targets[rows])
        try:
            outputs = self._outputs(rows)
        except RuntimeError as error:
            raise InputError(f"The model cannot take these inputs: {error}") from error
        asked = self._asked
        self._loss = asked if callable(asked) else LOSSES[checked_loss(asked, targets, outputs.shape[1:])]
        return self._loss(outputs, targets[rows])

    def _outputs(self, rows: Tensor) -> Tensor:
        # On wide rows, `index_select` is several times as fast as indexing.
        batch = calling.each(lambda each: each.index_select(0, rows.to(each.device)), self._replica.inputs)
        with self._products:
            return calling.call(self._replica.model, self._arrange(batch)).contiguous()


@contextmanager
def _kept_finite(statistics: list[Tensor]) -> Iterator[None]:
    """A running mean that has met one infinity never recovers, so such a step leaves no trace in them."""
    before = Snapshot(statistics)
    yield
    flat = [each.flatten() for each in statistics]
    if flat and not math.isfinite(torch.cat(flat).sum(dtype=torch.float32)):
        before.restore()
