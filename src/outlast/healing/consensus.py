"""Lincoln and Skrzypek's repair: each member takes a step towards the judge's output, or the teacher's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError
from outlast.heads import map_heads
from outlast.healing.repair import Repair, differentiating, learning_weights
from outlast.training.rules import Adam, Rule


@dataclass(unsafe_hash=True)
class Consensus(Repair):
    """The paper's feedback. It keeps no anchors, and so drifts.

    Args:
        rule: The steps to take on the squared error: by default Adam's.
    """

    rule: Rule | None = None

    keeps_runs_apart = counts_writes = True

    def __post_init__(self) -> None:
        rule = self.rule or Adam()
        if rule.loss not in (None, "squared") or rule.anneal or rule.max_norm or rule.max_step or rule.clip:
            raise InputError(
                "The paper's feedback takes plain steps on the squared error: "
                "its rule can have no other loss, and no anneal, max_norm, max_step or clip."
            )

    def start(self, inputs: Batch, seed: int) -> None:
        if tiles_of(self.cluster):
            raise InputError("The paper's feedback takes finer steps than a crossbar's levels. Use heal.")
        self.state["optimiser"] = [{} for _ in learning_weights(self.cluster)]
        self.resume()

    def resume(self) -> None:
        self._weights = learning_weights(self.cluster)
        self._optimiser = (self.rule or Adam()).optimiser(self._weights)
        self._optimiser.state.update(zip(self._weights, self.state["optimiser"], strict=True))

    def __call__(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        """As printed, and as in the kernel, a weakened link passes back only its share of the gradient."""
        return self.serve(inputs, labels, is_heard=is_heard)

    def serve(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        """One pass both answers and learns."""
        with differentiating(self.cluster):
            outputs = self.member_outputs(inputs)
            self._learn(self._loss(outputs, inputs, labels))
        self.work.served += (rows := batches.count(inputs) / self.cluster.runs)
        self.work.forward += rows
        self.work.backward += rows
        with torch.no_grad():
            return self.cluster.verdict(outputs, served=True) if is_heard else None

    def step(self, inputs: Batch, labels: Any) -> None:
        self.serve(inputs, labels)

    def _loss(self, outputs: Any, inputs: Batch, labels: Any) -> Tensor:
        task, members = self.task, range(self.cluster.size)
        own = [task.read(map_heads(lambda _, head, k=k: head[k], outputs), inputs) for k in members]  # type: ignore[misc]
        found = batches.each(lambda *parts: torch.stack(parts), *map(task.activations, own))
        wanted = self.cluster.verdict(batches.each(Tensor.detach, found))
        if labels is not None:
            taught = task.activations(own[0], task.targets(inputs, own[0], labels))
            wanted = batches.each(lambda ideal, voted: voted.where(ideal.isnan(), ideal), taught, wanted)
        errors = batches.tensors(batches.each(lambda ours, aim: (ours - aim).square().sum(), found, wanted))
        return torch.stack(errors).sum() * (self.cluster.runs / 2 / batches.count(inputs))

    def _learn(self, loss: Tensor) -> None:
        held = [weight.grad for weight in self._weights]
        gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient.to_dense().nan_to_num(0, 0, 0)
        self._optimiser.step()
        self.work.written += sum(map(Tensor.numel, self._weights)) / self.cluster.runs
        for weight, own in zip(self._weights, held, strict=True):
            weight.grad = own
