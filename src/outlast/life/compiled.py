"""The paper's feedback, pattern by pattern, in the compiled loop."""

from contextlib import ExitStack

import torch
from torch import Tensor

from outlast import calling
from outlast.cluster.feedback import is_plain
from outlast.cluster.meanings import meaning_of
from outlast.faults.schedule import Schedule
from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns
from outlast.kernel.plan import UnsuitableError
from outlast.kernel.settings import Learning
from outlast.life.design import Design
from outlast.life.rigs import Rig
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.training.losses import as_outputs
from outlast.training.rules import Backprop

_LANES = 16


class KernelRig(Rig):
    """Runs side by side in the kernel's vector lanes."""

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        if design.strategy.feedback != "paper" or design.strategy.batch_size != 1:
            return 0
        try:
            KernelRig(Runs(design, service, range(1)), ExitStack())
        except UnsuitableError:
            return 0
        return _LANES

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        design, service, rule = runs.design, runs.service, runs.design.strategy.rule
        stream, test = service.stream, service.test
        if not (type(rule) is Backprop and is_plain(rule) and not rule.weight_decay):
            raise UnsuitableError("The kernel learns by plain Backprop.")
        if not (isinstance(stream, Tensor) and isinstance(test, Tensor) and stream.ndim == 2):
            raise UnsuitableError("The kernel takes rows of numbers.")
        self._networks = Networks([design.cluster().members] * len(runs), judge=design.strategy.judge)
        healthy = calling.predict(design.members[0], stream[:64])
        if meaning_of(service.task, healthy) == "logits":
            raise UnsuitableError("The kernel feeds back the outputs themselves, with no softmax.")
        self._networks.wear(list(map(_joined, runs.schedules)))
        targets = None
        if design.strategy.teacher and service.labels is not None:
            targets = as_outputs(service.labels, torch.Size([len(stream), healthy.shape[1]])).numpy()
        self._patterns = Patterns(stream.numpy(), targets, runs.rows(0, len(stream)).T)
        self._learning = Learning(rule.learning_rate, rule.momentum, feedback="judge")
        self._test = test.numpy()

    def serve_until(self, time: int) -> bool:
        self._networks.present(self._patterns, time, self._learning)
        self._networks.advance(time)
        return True

    def answers(self) -> Tensor:
        return torch.from_numpy(self._networks.judged(self._test))

    def passes(self) -> float:
        return 3.0


def _joined(schedules: list[Schedule]) -> Schedule:
    """The members' schedules as one, under the names that a list of the members gives their tensors."""
    return Schedule.join(
        [
            Schedule(schedule.failures, [f"{place}.{name}" for name in schedule.names])
            for place, schedule in enumerate(schedules)
        ]
    )
