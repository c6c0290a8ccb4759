"""What a cluster does with the inputs that it serves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast import calling
from outlast.answers import is_known, real_positions, without_padding
from outlast.calling import Inputs, learning
from outlast.cluster.cluster import Cluster
from outlast.cluster.meanings import Meaning
from outlast.errors import InputError
from outlast.products import fast_products
from outlast.training.losses import as_outputs, checked_loss
from outlast.training.rules import Rule

_FEW_NUMBERS = 2**12  # A batch with fewer is unlikely to make a large product.


@dataclass
class Work:
    """Rows that the cluster has `served`, and that it has passed `forward` and `backward` in all."""

    served: float = 0
    forward: float = 0
    backward: float = 0

    @property
    def passes(self) -> float:
        """Forward passes for each input served, counting a backward pass as two."""
        return (self.forward + 2 * self.backward) / max(self.served, 1)


class Feedback(ABC):
    """A way to train a cluster while it serves."""

    optimiser: torch.optim.Optimizer

    def __init__(self, cluster: Cluster, meaning: Meaning) -> None:
        self.cluster, self.meaning, self.work = cluster, meaning, Work()
        self.weights: list[Tensor] = [weight for weight in cluster.parameters() if weight.requires_grad]
        if not self.weights:
            raise InputError("No parameter requires a gradient, so none can heal. Call requires_grad_().")
        if any(weight.is_inference() for weight in self.weights):
            raise InputError("The model was built in inference mode, so it cannot learn. Build it outside.")
        self._products = fast_products(cluster)

    @abstractmethod
    def serve(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        """The cluster's answer, which is given before it learns from these inputs."""

    def member_outputs(self, inputs: Inputs) -> Tensor:
        """The outputs that the judge gets to see."""
        if isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.numel() < _FEW_NUMBERS:
            return member_outputs(self.cluster, inputs)
        with self._products:
            return member_outputs(self.cluster, inputs)

    def state(self) -> dict[str, Any]:
        """Everything that changes as it serves, apart from the cluster."""
        return {"work": vars(self.work), "optimiser": [self.optimiser.state[each] for each in self.weights]}

    def resume(self, state: dict[str, Any]) -> None:
        """Carry on from `state`."""
        self.work = Work(**state["work"])
        self.optimiser.state.update(zip(self.weights, state["optimiser"], strict=True))

    def _gradients(self, losses: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(losses.sum(), self.weights, materialize_grads=True)

    def _by_run(self, losses: Tensor, real: Tensor | None) -> Tensor:
        """Each run's mean, over the `real` positions or over all."""
        return (losses if real is None else losses[..., real]).reshape(-1, self.cluster.runs).mean(0)


class PaperFeedback(Feedback):
    """Lincoln and Skrzypek's: each member takes a step towards the judge's output, or the teacher's."""

    def __init__(self, cluster: Cluster, meaning: Meaning, rule: Rule) -> None:
        super().__init__(cluster, meaning)
        if not is_plain(rule):
            raise InputError(
                "The paper's feedback takes plain steps on the squared error: "
                "its rule can have no other loss, and no anneal, max_norm, max_step or clip."
            )
        self.optimiser = rule.optimiser(self.weights)

    @learning()
    def serve(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        outputs = self.member_outputs(inputs)
        found = self.meaning.activations(outputs)
        wanted = self.cluster.verdict(found.detach())
        if labels is not None:
            taught = as_outputs(checked_labels(labels, inputs, wanted), wanted.shape).to(wanted)
            wanted = torch.where(taught.isfinite(), taught, wanted)
        losses = self._by_run((found - wanted).square().sum((0, -1)) / 2, real_positions(inputs, wanted))
        held = [weight.grad for weight in self.weights]
        for weight, gradient in zip(self.weights, self._gradients(losses), strict=True):
            weight.grad = gradient.nan_to_num(0, 0, 0)
        self.optimiser.step()
        for weight, own in zip(self.weights, held, strict=True):
            weight.grad = own
        self.work.forward += calling.count(inputs)
        self.work.backward += calling.count(inputs)
        return self.cluster.verdict(outputs.detach(), served=True)


def checked_labels(labels: Tensor, inputs: Inputs, answer: Tensor) -> Tensor:
    """Labels that fit the cluster's answer, with NaN where there is none."""
    if len(labels) != len(answer):
        raise InputError(f"There are {len(answer)} rows of inputs but {len(labels)} labels.")
    labels = without_padding(labels, inputs, answer)
    if labels.is_floating_point() or (known := is_known(labels)).all():
        checked_loss("squared", labels, answer.shape[1:])
        return labels
    checked_loss("squared", labels * known, answer.shape[1:])
    wanted = as_outputs(labels * known, answer.shape).float()
    return wanted.where(known.reshape(*answer.shape[:-1], -1), torch.nan)


def is_plain(rule: Rule) -> bool:
    """Whether a rule asks for nothing but its optimiser's steps."""
    return rule.loss in (None, "squared") and not (rule.anneal or rule.max_norm or rule.max_step or rule.clip)


def member_outputs(cluster: Cluster, inputs: Inputs) -> Tensor:
    """The members' outputs as `[members, rows, ..., width]`, even where a member gives a number per row."""
    # Cloned because a member may work in place, and autograd cannot keep tensors made in inference mode.
    outputs = calling.forward(cluster.member_outputs, calling.each(torch.clone, inputs))
    outputs = calling.with_rows(outputs, calling.count(inputs), axis=1)
    return outputs[..., None] if outputs.ndim == 2 else outputs
