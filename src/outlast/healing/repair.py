"""What keeps a cluster working while it serves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.cluster.cluster import Cluster
from outlast.errors import InputError
from outlast.faults.weights import unmasked
from outlast.healing.checkpoints import bytes_in
from outlast.modules import forward, learning
from outlast.tasks.task import Task


@dataclass
class Work:
    """Rows that the cluster has `served`, rows passed `forward` and `backward`, and numbers `written`."""

    served: float = 0
    forward: float = 0
    backward: float = 0
    written: float = 0

    @property
    def passes(self) -> float:
        """Forward passes for each input served, counting a backward pass as two."""
        return (self.forward + 2 * self.backward) / max(self.served, 1)


class Repair(ABC):
    """A way to mend a cluster in service, for a `Healer` or a `Strategy`. Each gets its own copy of it.

    A repair of your own needs `step`, and `start` if it keeps anything. It has the `cluster` and its `task`.
    Put what it keeps, as tensors and plain values, in the dict `state`: that is saved with a healer, and is
    counted as safe memory. Add its passes over the cluster to `work`.

    >>> import outlast, torch
    >>> class Restore(outlast.Repair):
    ...     def start(self, inputs, seed):
    ...         self.state["clean"] = {k: v.clone() for k, v in self.cluster.state_dict().items()}
    ...
    ...     def step(self, inputs, labels):
    ...         self.cluster.load_state_dict(self.state["clean"])
    >>> healer = outlast.Healer(torch.nn.Linear(4, 3), torch.ones(9, 4), task="regression", repair=Restore())
    >>> healer.storage_bytes
    60
    """

    cluster: Cluster
    task: Task
    state: dict[str, Any]
    work: Work

    keeps_runs_apart: ClassVar[bool] = False  # Whether it can serve a cluster of several `runs`.
    needs_task: ClassVar[bool] = True  # If not, it may have no `task`.
    counts_writes: ClassVar[bool] = False  # In `work`. If not, a lifetime counts the numbers that change.

    def start(self, inputs: Batch, seed: int) -> None:  # noqa: B027
        """Take note of the cluster while it is healthy. `inputs` are like those that it will serve."""

    @abstractmethod
    def step(self, inputs: Batch, labels: Any) -> None:
        """Mend the cluster, if need be, after it has answered a batch. `labels` are mostly None."""

    def resume(self) -> None:  # noqa: B027
        """Carry on from a `state` that was loaded, in the place of `start`."""

    def member_outputs(self, inputs: Batch) -> Any:
        """The outputs that the judge gets to see."""
        # Cloned because a member may work in place, and autograd cannot keep tensors made in inference mode.
        return forward(self.cluster.member_outputs, batches.each(torch.clone, inputs))

    def answer(self, inputs: Batch, *, served: bool = False) -> Any:
        """What the cluster returns for a batch. Its judge learns from one that is `served`."""
        with torch.no_grad():
            return self.cluster.verdict(self.member_outputs(inputs), served=served)

    def serve(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        """Answer a batch, then take a step. A simulation need not compute an answer that nobody hears."""
        answer = self.answer(inputs, served=True) if is_heard else None
        self.work.served += (rows := batches.count(inputs) / self.cluster.runs)
        self.work.forward += rows
        self.step(inputs, labels)
        return answer

    def __call__(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        """`serve`, with gradients that do not give away which weights have failed."""
        with unmasked(self.cluster):
            return self.serve(inputs, labels, is_heard=is_heard)

    def attach(self, cluster: Cluster, task: Task | None) -> None:
        """Become this cluster's, with nothing kept yet."""
        self.cluster, self.state, self.work = cluster, {}, Work()
        vars(self)["task"] = task

    @property
    def storage_bytes(self) -> int:
        """The memory that its state holds."""
        return bytes_in(self.state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def learning_weights(cluster: Cluster) -> list[Tensor]:
    """The parameters that a repair may train."""
    weights: list[Tensor] = [weight for weight in cluster.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("No parameter requires a gradient, so none can heal. Call requires_grad_().")
    if any(weight.is_inference() for weight in weights):
        raise InputError("The model was built in inference mode, so it cannot learn. Build it outside.")
    return weights


@contextmanager
def differentiating(cluster: Cluster) -> Iterator[None]:
    """A block for a backward pass. cuDNN's recurrent layers allow one only in training mode."""
    with learning(), ExitStack() as undo:
        for layer in (each for each in cluster.modules() if isinstance(each, nn.RNNBase)):
            undo.callback(vars(layer).update, training=layer.training, dropout=layer.dropout)
            layer.training, layer.dropout = True, 0.0
        yield
