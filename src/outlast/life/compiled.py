"""The paper's feedback, pattern by pattern, in the compiled loop."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from outlast.batches import Indices
from outlast.faults.schedule import Schedule
from outlast.healing.consensus import Consensus
from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns
from outlast.kernel.plan import UnsuitableError
from outlast.kernel.settings import Learning
from outlast.life.design import Design
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.training.rules import Backprop

_LANES = 16


class KernelServing:
    """What `Serving` does, with runs side by side in the kernel's vector lanes."""

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        """How many runs of the design it takes at once: 0 if it cannot run it."""
        if design.strategy.batch_size != 1 or design.mended:
            return 0
        try:
            KernelServing(Runs(design, service, range(1)), ExitStack())
        except UnsuitableError:
            return 0
        return _LANES

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        strategy, service = runs.design.strategy, runs.service
        stream, task, sample = service.stream, service.scorer.task.without_metric(), service.scorer.sample
        rule = strategy.repair.rule if type(strategy.repair) is Consensus else None
        if type(rule) is not Backprop or rule.weight_decay or not isinstance(strategy.judge, str):
            raise UnsuitableError("The kernel learns by plain Backprop, under a judge of its own.")
        if not (isinstance(stream, Tensor) and stream.ndim == 2):
            raise UnsuitableError("The kernel takes rows of numbers.")
        self._networks = Networks([runs.design.cluster().members] * len(runs), judge=strategy.judge)
        if not torch.equal(task.activations(sample).flatten(), sample.flatten()):
            raise UnsuitableError("The kernel feeds back the outputs themselves, with no softmax.")
        self._networks.wear(list(map(_joined, runs.schedules)))
        targets = None
        if runs.labels is not None:
            ideal = task.activations(sample, task.targets(stream, sample, runs.labels))
            targets = ideal.flatten(1).numpy()
        self._patterns = Patterns(stream.numpy(), targets, runs.rows(0, len(stream)).T)
        self._learning = Learning(rule.learning_rate, rule.momentum, feedback="judge")
        self.runs = len(runs)
        self._weights = sum(each.numel() for member in runs.design.members for each in member.parameters())

    def advance(self, time: float) -> bool:
        """Serve the inputs, and meet the failures, up to `time`."""
        self._networks.present(self._patterns, int(time), self._learning)
        self._networks.advance(int(time))
        return True

    def passes(self) -> float:
        """One forward, and one backward that counts as two."""
        return 3.0

    def written(self, time: float) -> float:
        """Every weight, for every input."""
        return time * self._weights

    def predict(self, runs: Indices, inputs: Any) -> Tensor:
        """Some runs' outputs as they are now, run after run."""
        return torch.from_numpy(self._networks.judged(inputs.numpy())[runs]).flatten(0, 1)


def _joined(schedules: list[Schedule]) -> Schedule:
    """The members' schedules as one, under the names that a list of the members gives their tensors."""
    return Schedule.join(
        [
            Schedule(schedule.failures, [f"{place}.{name}" for name in schedule.names])
            for place, schedule in enumerate(schedules)
        ]
    )
