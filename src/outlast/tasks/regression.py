"""Outputs that are real values."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor

from outlast.batches import Batch
from outlast.errors import InputError, require_positive
from outlast.heads import finite_rows
from outlast.tasks.metrics import is_from_torchmetrics
from outlast.tasks.padding import Padded
from outlast.tasks.task import DROP, any_in_row, by_row, require_fit, squeezed


@dataclass(frozen=True, kw_only=True)
class Regression(Padded):
    """Real values, scored by R². It is never under −1, so that one overflow cannot swamp a mean.

    Args:
        metric: Your own score: `f(outputs, targets) -> float`, where higher is better, or a torchmetrics
            `Metric`. Targets then go to it as they are, and may be any tensor, or a tuple or dict of them.
        tolerance: How far an output may move and count as unchanged. `assess` and `replay` need it. The score
            is then the share of rows that are within it.
        units: Which outputs share a unit, and so a variance. With "each", none do, as in scikit-learn's
            `r2_score`. With "shared" all do, as pixels do. An axis gives each channel along it one.
        padded: Whether to leave out the positions that the inputs' `attention_mask` hides. The others then
            share their channel's unit.

    >>> import outlast, torch
    >>> x = torch.tensor([[0.0], [1.0], [2.0], [3.0]])
    >>> round(outlast.evaluate(torch.nn.Identity(), (x, x + 0.5), outlast.Regression()).value, 3)
    0.8
    """

    tolerance: float | None = None
    units: Literal["each", "shared"] | int = "each"
    _gains: Tensor = field(init=False, repr=False, compare=False, default=torch.ones(()))
    _blame: Tensor = field(init=False, repr=False, compare=False, default=torch.ones(()))
    _means: Tensor = field(init=False, repr=False, compare=False, default=torch.zeros(()))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)
        if self.units not in ("each", "shared") and not (isinstance(self.units, int) and self.units):
            raise InputError(f'`units` is "each", "shared" or an axis other than 0; got {self.units!r}.')

    @property
    def worst(self) -> float:  # type: ignore[override]
        return -1.0 if self.tolerance is None else 0.0

    def settled(self, outputs: Tensor, inputs: Batch, squashed: frozenset[str]) -> Self:
        self.require_clear_positions(outputs, inputs)
        if isinstance(self.units, int) and not -outputs.ndim < self.units < outputs.ndim:
            raise InputError(f"Outputs of shape {list(outputs.shape)} have no axis {self.units} of channels.")
        has_positions = self.padding(inputs, outputs) is not None
        return self.replaced(units=-1) if has_positions and self.units == "each" else self

    def changed(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        if self.tolerance is None:
            raise InputError(
                "Real values change a little under almost any fault. Say how far one may move: pass a "
                "tolerance, or task=outlast.Regression(tolerance=...)."
            )
        # Unsigned outputs would wrap round in a plain difference.
        return any_in_row(faulty.maximum(healthy) - faulty.minimum(healthy) > self.tolerance)

    @property
    def changed_if(self) -> str:
        return "any output moves" + (f" by more than {self.tolerance:g}" if self.tolerance else "")

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Any:
        if self.metric is not None:
            return outputs if labels is None else labels
        hint = "Give a value for each output, or a metric of your own, which takes any targets."
        values = outputs if labels is None else require_fit(labels, outputs.shape[1:], hint)
        wide = torch.promote_types(outputs.dtype, torch.float32)
        return self.without_padding(values.to(wide), inputs, outputs)

    def fitted(self, targets: Any, answers: Any = None, drop: float = DROP) -> Self:
        if self.metric is not None:
            return self
        values = targets.cpu().double()
        means = values.nanmean(0, keepdim=True)
        squares = (values - means).square_()
        variances, sizes = self._pooled(squares), self._pooled(means.square())
        varies = variances > sizes * torch.finfo(targets.dtype).eps ** 2
        if not varies.any():
            return self.replaced(_gains=torch.ones(()), _means=means.to(targets), _blame=torch.ones(()))
        # A constant has no variance, but must not be free to go wrong.
        variances = variances.where(varies, sizes.nan_to_num(0).clamp(min=variances[varies].mean()))
        gains = (variances * (squares / variances).nansum() / len(values)).rsqrt()
        blame = torch.ones(())
        if answers is not None:
            # Chance moves R² through an output's variance only as far as that output has errors.
            missed = (self._pooled((answers.cpu() - values).square_()) / variances).nan_to_num(0)
            total = (missed * gains.square() * squares).nansum() / len(values)
            blame = missed / total if 0 < total < torch.inf else blame
        return self.replaced(_gains=gains.to(targets), _means=means.to(targets), _blame=blame.to(targets))

    def errors(self, answers: Tensor, targets: Tensor) -> Tensor:
        if self.tolerance is not None:
            return (self.changed(targets, answers) | ~finite_rows(answers)).float()
        return self.loss(answers, targets).nan_to_num(torch.inf, torch.inf)

    def stakes(self, targets: Tensor) -> Tensor:
        if self.tolerance is not None:
            return super().stakes(targets)
        return self._squares((self._means - targets).nan_to_num(0) * self._blame.sqrt())

    def score(self, outputs: Tensor, targets: Any) -> float:
        is_alike = isinstance(targets, Tensor) and squeezed(outputs.shape) == squeezed(targets.shape)
        if is_alike and is_from_torchmetrics(self.metric):
            outputs = outputs.reshape(targets.shape)
        return super().score(outputs, targets)

    def score_name(self, labelled: bool) -> str:
        return "R²" if self.metric is None and self.tolerance is None else super().score_name(labelled)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squares(torch.where(targets.isnan(), 0, outputs - targets))

    def divergence(self, outputs: Tensor, healthy: Tensor) -> Tensor:
        return self._squares(outputs.to(torch.promote_types(outputs.dtype, torch.float32)) - healthy)

    @property
    def has_units(self) -> bool:
        return True

    def _squares(self, differences: Tensor) -> Tensor:
        if self.units == "each" and self._gains.ndim and differences.shape[1:] != self._gains.shape[1:]:
            raise InputError(
                f"Rows of {list(differences.shape[1:])} outputs follow rows of "
                f"{list(self._gains.shape[1:])}. Say which axis has the channels: "
                "task=outlast.Regression(units=-1)."
            )
        return by_row((differences * self._gains).square())

    def _pooled(self, squares: Tensor) -> Tensor:
        """The mean over rows, and over outputs that share a unit."""
        axes = set(range(squares.ndim))
        if self.units == "each":
            axes = {0}
        elif self.units != "shared":
            axes.remove(self.units % squares.ndim)
        return squares.nanmean(tuple(axes), keepdim=True)
