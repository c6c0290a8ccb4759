"""Serving a model while it heals."""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.answers import real_positions, require_clear_positions
from outlast.calling import Inputs, learning
from outlast.cluster import checkpoints
from outlast.cluster.anchored import AnchoredFeedback
from outlast.cluster.anchors import Anchors
from outlast.cluster.cluster import Cluster
from outlast.cluster.feedback import Feedback, PaperFeedback, Work, member_outputs
from outlast.cluster.health import Health
from outlast.cluster.meanings import MEANINGS, Values, meaning_of, require_doubt
from outlast.errors import InputError, listing, require_between, require_choice, require_count
from outlast.faults.damage import settle
from outlast.faults.words import computable
from outlast.hardening.description import describe
from outlast.products import fast_products
from outlast.training.rules import Adam, Rule
from outlast.units import least_variances, variances

_SET_ASIDE = 8  # One anchor in this many is never learnt from, and so can tell the cluster's health.
_BATCH, _PROBED, _SAMPLED = 64, 16, 256
_is_training = attrgetter("training")


@dataclass(frozen=True)
class _Habits:
    """What commissioning found: the outputs' `meaning`, whether they are `flat`, and the inputs' `axes`.

    A regression's outputs have `variances`, unless they never vary.
    """

    meaning: str
    flat: bool
    axes: tuple[int, ...]
    variances: Tensor | None = None


class Healer:
    """Serves a `Cluster` or a single network, and trains it in place to make up for failures, without labels.

    Make it while the model is healthy, from `inputs` like those that it will serve: it keeps up to `anchors`
    of them with the model's answers. `task` is "classification", "multilabel" or "regression". With
    `feedback="paper"` it keeps none, and every member learns the judge's output by `rule` (default: Adam).

    >>> import outlast, torch
    >>> cluster = outlast.Cluster([torch.nn.Linear(4, 3) for _ in range(3)])
    >>> healer = outlast.Healer(cluster, torch.randn(500, 4), task="classification")
    >>> healer(torch.randn(64, 4)).shape, healer.health().warning
    (torch.Size([64, 3]), False)
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        task: str,
        feedback: str = "anchors",
        anchors: int = 2048,
        rule: Rule | None = None,
        seed: int = 0,
    ) -> None:
        require_choice("feedback", feedback, ("anchors", "paper"))
        require_count("anchors", anchors)
        if rule is not None and feedback != "paper":
            raise InputError('A rule is for feedback="paper"; healing with anchors sizes its own steps.')
        self._adopt(model)
        inputs = calling.as_inputs(inputs, model)
        with self._serving(), learning(), torch.no_grad():
            first = calling.take(inputs, slice(2 if feedback == "anchors" else _BATCH))
            if not self.cluster.stacked:
                _require_one_output(self.cluster.members[0], first)
                _require_one_function(self.cluster, calling.take(inputs, slice(_PROBED)))
            healthy = calling.forward(self.cluster.member_outputs, calling.each(torch.clone, first))[0]
            if task != "classification":
                require_clear_positions(inputs, healthy)
            kept = None
            if feedback == "anchors":
                answer = partial(self._in_batches, partial(member_outputs, self.cluster))
                with fast_products(self.cluster):
                    kept = Anchors.record(answer, inputs, anchors, seed)
            meaning = meaning_of(task, healthy if kept is None else kept.answers)
            spread = None
            if kept is not None and meaning == "logits":
                require_doubt(kept.real_answers())
            if kept is not None and meaning == "values":
                sample, recorded = kept[:_SAMPLED]
                least = least_variances(self.cluster, sample, None, recorded, self.cluster.stacked)
                with suppress(InputError):
                    spread = variances(kept.real_answers(), least)
            self._commission(kept, _Habits(meaning, healthy.ndim == 1, _axes(inputs), spread), rule)

    def __call__(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        """Answer a batch, then learn. Give `labels` whenever there are any."""
        inputs = self._as_batch(inputs)
        if not (rows := calling.count(inputs)):
            return calling.call(self.cluster, inputs).detach()
        if labels is not None:
            labels = torch.as_tensor(labels, device=calling.tensors(inputs)[0].device)
            labels = calling.with_rows(labels, rows)
            labels = labels if labels.is_floating_point() else labels.long()
        with self._serving():
            answer = self._feedback.serve(inputs, labels)
        self.work.served += rows
        return answer[..., 0] if self._habits.flat else answer

    def answer(self, inputs: Inputs) -> Tensor:
        """Answer a batch without learning from it."""
        with self._serving(), torch.no_grad():
            answer = self.cluster.verdict(self._feedback.member_outputs(self._as_batch(inputs)))
        return answer[..., 0] if self._habits.flat else answer

    def health(self, drop: float = 0.05) -> Health:
        """Test the cluster on anchors that it never learns from. It warns once half of `drop` may be gone."""
        require_between("drop", drop, 0, 1)
        if self._anchors is None:
            raise InputError('Health is measured on anchors, and feedback="paper" keeps none.')
        inputs, recorded = self._anchors[: self._witnesses]
        with self._serving(), torch.no_grad():
            answers = self._in_batches(self._feedback.member_outputs, inputs)
        real = real_positions(inputs, recorded)
        return Health.of(self._feedback.meaning, computable(answers), computable(recorded), real, drop)

    @property
    def work(self) -> Work:
        """How much has been computed so far."""
        return self._feedback.work

    @property
    def storage_bytes(self) -> int:
        """The memory that it holds beside the model: anchors and the optimiser's state."""
        return sum(tensor.nbytes for tensor in checkpoints.tensors_in(self._state()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's weights and all of the healer's state to one file."""
        model = {"weights": self.cluster.state_dict(), "protections": _protections(self.cluster)}
        checkpoints.write(Path(path), self._state() | model)

    @classmethod
    @learning()
    def load(cls, path: str | os.PathLike[str], model: nn.Module, rule: Rule | None = None) -> Healer:
        """Carry on exactly where `save` left off, in a `model` built like the saved one."""
        healer = cls.__new__(cls)
        healer._adopt(model)
        own = healer.cluster.state_dict()
        state = checkpoints.read(Path(path), next(iter(own.values())).device)
        if state.get("protections", found := _protections(healer.cluster)) != found:
            raise InputError(
                f"The model lacks the codes or guards of the one in {path}, or has others. "
                "Keep the hardened model with outlast.save, and pass what outlast.load gives."
            )
        saved = state["weights"]
        for name in sorted(own.keys() | saved.keys()):
            if name not in own or name not in saved or own[name].shape != saved[name].shape:
                raise InputError(f"The model is not built like the one in {path}: they differ at {name}.")
        for what, found in {"judge": type(healer.cluster.judge).__name__, "rule": repr(rule)}.items():
            if state[what] != found:
                raise InputError(f"{path} was saved with the {what} {state[what]}, not {found}.")
        healer.cluster.load_state_dict(saved)
        for name, parameter in healer.cluster.named_parameters():
            parameter.requires_grad_(name in state["learning"])
        with healer._serving():
            anchors = state["anchors"] and Anchors(**state["anchors"])
            healer._commission(anchors, _Habits(**state["habits"]), rule)
        healer._feedback.resume(state["feedback"])
        return healer

    def _adopt(self, model: nn.Module) -> None:
        self.cluster = model if isinstance(model, Cluster) else Cluster([model])
        self._modules = [module for member in self.cluster.members for module in member.modules()]

    def _commission(self, anchors: Anchors | None, habits: _Habits, rule: Rule | None) -> None:
        self._anchors, self._habits, self._rule = anchors, habits, rule
        meaning = MEANINGS[habits.meaning] if habits.variances is None else Values(habits.variances)
        self._feedback: Feedback
        if anchors is None:
            self._feedback = PaperFeedback(self.cluster, meaning, rule or Adam())
        else:
            self._witnesses = max(len(anchors) // _SET_ASIDE, 2)
            self._feedback = AnchoredFeedback(self.cluster, meaning, anchors.after(self._witnesses))

    def _state(self) -> dict[str, Any]:
        healed = set(map(id, self._feedback.weights))
        return {
            "judge": type(self.cluster.judge).__name__,
            "rule": repr(self._rule),
            "habits": vars(self._habits),
            "learning": [name for name, each in self.cluster.named_parameters() if id(each) in healed],
            "anchors": None if self._anchors is None else vars(self._anchors),
            "feedback": self._feedback.state(),
        }

    def _as_batch(self, inputs: Any) -> Inputs:
        # Tensors go through unchecked: a serving loop must get its answers even if one row is NaN.
        batch = (
            inputs if isinstance(inputs, Tensor | tuple | dict) else calling.as_inputs(inputs, self.cluster)
        )
        if (axes := _axes(batch)) != self._habits.axes:
            raise InputError(
                f"The healer was commissioned on inputs with {listing(self._habits.axes)} axes, and these "
                f"have {listing(axes)}. Give a single input as a batch of one: x[None]."
            )
        return batch

    def _in_batches(self, outputs_of: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
        return torch.cat([self.cluster.verdict(outputs_of(batch)) for batch in calling.batches(inputs)])

    def _serving(self) -> AbstractContextManager[None]:
        """Dropout and batch statistics off, whatever mode the model was left in."""
        settle(self.cluster)  # The members are called past the cluster's own hooks.
        if any(map(_is_training, self._modules)):
            return calling.in_mode(self.cluster, training=False)
        return nullcontext()


def _protections(cluster: Cluster) -> str:
    return json.dumps(describe(cluster), sort_keys=True)


def _axes(inputs: Inputs) -> tuple[int, ...]:
    if isinstance(inputs, Tensor):
        return (inputs.ndim,)
    return tuple(sorted(tensor.ndim for tensor in calling.tensors(inputs)))


def _require_one_output(member: nn.Module, inputs: Inputs) -> None:
    """Healing one of a model's answers would move the weights that it shares with the others."""
    output = calling.forward(member, calling.each(torch.clone, inputs))
    if type(output) is dict and "logits" not in output:
        output = list(output.values())
    parts = output if type(output) in (tuple, list) else ()
    if sum(isinstance(part, Tensor) and part.shape[:1] == (calling.count(inputs),) for part in parts) > 1:
        raise InputError(
            "The model returns several tensors, and healing one could harm the rest. Wrap it to return the "
            'one that matters, or all of them joined along the last axis with task="regression".'
        )


def _require_one_function(cluster: Cluster, inputs: Inputs) -> None:
    """The fused path of a padded encoder takes no gradients, so healing would train another function."""
    if not any(isinstance(module, nn.TransformerEncoder) for module in cluster.modules()):
        return
    served = member_outputs(cluster, inputs)
    with torch.enable_grad():
        trained = member_outputs(cluster, inputs)
    if (trained - served).abs().max() > 0.05 * served.abs().max():
        raise InputError(
            "The model answers differently when gradients are on, so it cannot heal. Leave padded positions "
            "out of its answer, or build nn.TransformerEncoder with enable_nested_tensor=False."
        )
