"""The default feedback: consensus with anchors.

The *judge's* answer is trained back to what the anchors recorded, so members make up for each other's faults.
A weak pull of each member towards the judge on live inputs keeps them alike where there are no anchors.
"""

from typing import Any

import torch
from torch import Tensor

from outlast import calling
from outlast.answers import real_positions
from outlast.calling import Inputs, learning
from outlast.cluster.anchors import Anchors
from outlast.cluster.cluster import Cluster
from outlast.cluster.feedback import Feedback, Work, checked_labels
from outlast.cluster.meanings import Meaning
from outlast.cluster.stepper import WILD, Stepper
from outlast.faults.words import computable, within
from outlast.training.layout import fastest_layout

ROUND = 64  # A round comes once in this many inputs, and replays as many anchors.
# Shares of the error of a cluster that always gives its average answer: the least that is worth a step, and
# the most that a step aims to remove. Aiming higher can throw a badly damaged deep network into saturation.
_TOLERANCE, _AMBITION = 1e-3, 0.3
_LONGEST_REST = 32  # Rounds between checks while nothing is wrong.
_CONSENSUS_EVERY, _CONSENSUS_WEIGHT = 8, 0.05
_TEACHER_WEIGHT = 0.25


class AnchoredFeedback(Feedback):
    """Checks the anchors ever more rarely while they hold, and learns in every round while they do not."""

    optimiser: Stepper

    def __init__(self, cluster: Cluster, meaning: Meaning, anchors: Anchors) -> None:
        super().__init__(cluster, meaning)
        self.anchors, self.optimiser = anchors, Stepper(self.weights, cluster.stacked)
        self._ignorance = meaning.ignorance(anchors.real_answers())
        self._limit = WILD * float(anchors.answers.abs().max())
        self._arranged = fastest_layout(cluster, anchors[:2][0])
        self._rounds = self._inputs_in_round = 0
        self._rest = [0] * cluster.runs
        self._next_check = [0] * cluster.runs

    def serve(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        with torch.no_grad():
            answer = self.cluster.verdict(self._screened(inputs, self.work), served=True)
        labels = None if labels is None else checked_labels(labels, inputs, answer)
        rows = answer.shape[0]
        self.work.forward += rows
        self._inputs_in_round += rows
        if self._inputs_in_round >= ROUND or labels is not None:
            self._rounds, self._inputs_in_round = self._rounds + 1, 0
            if min(self._next_check) <= self._rounds:
                with learning():
                    self._heal(inputs, labels)
        return answer

    def member_outputs(self, inputs: Inputs) -> Tensor:
        return self._screened(inputs, Work())  # Only serving and healing are counted.

    def state(self) -> dict[str, Any]:
        clock = self._rounds, self._inputs_in_round, self._rest, self._next_check
        return super().state() | {"clock": clock}

    def resume(self, state: dict[str, Any]) -> None:
        super().resume(state)
        self._rounds, self._inputs_in_round, rest, next_check = state["clock"]
        self._rest, self._next_check = list(rest), list(next_check)

    def _screened(self, inputs: Inputs, work: Work) -> Tensor:
        """Outputs far beyond the healthy range lead to mending, and are then left out if they can be."""
        outputs = super().member_outputs(inputs)
        if within(outputs, self._limit):
            return outputs
        if self.optimiser.mend():
            self._next_check = [0] * self.cluster.runs
            work.forward += calling.count(inputs)
            outputs = super().member_outputs(inputs)
        return self._tamed(outputs)

    def _heal(self, live: Inputs, labels: Tensor | None) -> None:
        self.optimiser.mend()
        size = min(ROUND, len(self.anchors))
        inputs, recorded = self.anchors.going_round(self._rounds * size, size)
        verdict = computable(self.cluster.verdict(self._screened(self._arranged(inputs), self.work)))
        losses = self._by_run(
            self.meaning.distance(verdict, computable(recorded)), real_positions(inputs, verdict)
        )
        errors = losses.tolist()
        active = [self._check(run, error, size) for run, error in enumerate(errors)]
        if not any(active):
            return

        rows = 0
        if labels is not None or (self._rounds % _CONSENSUS_EVERY == 0 and self.cluster.size > 1):
            live, rows = calling.take(live, slice(ROUND)), min(calling.count(live), ROUND)
            losses = losses + self._live_losses(live, None if labels is None else labels[:ROUND].clone())
        aims = [min(error, _AMBITION * self._ignorance) for error in errors]
        self.optimiser.learn(self._gradients(losses), aims, active)
        self.optimiser.mend()  # A step can turn a weight with a stuck exponent bit into an infinity.
        self.work.forward += rows * sum(active) / len(active)
        self.work.backward += (size + rows) * sum(active) / len(active)

    def _check(self, run: int, error: float, rows: int) -> bool:
        """Whether a run takes a step. If its check was due, this sets the time of the next."""
        if self._next_check[run] > self._rounds:
            return False
        hurt = error > _TOLERANCE * self._ignorance
        self._rest[run] = 1 if hurt else min(max(2 * self._rest[run], 1), _LONGEST_REST)
        self._next_check[run] = self._rounds + self._rest[run]
        self.work.forward += rows / self.cluster.runs
        return hurt

    def _tamed(self, outputs: Tensor) -> Tensor:
        tame = outputs.detach().abs().amax(-1, keepdim=True) <= self._limit
        return torch.where(tame | ~tame.any(0), outputs, torch.nan)

    def _live_losses(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        outputs = computable(self._tamed(super().member_outputs(inputs)))
        real = real_positions(inputs, outputs[0])
        if labels is not None:
            verdict = self.cluster.verdict(outputs)
            return _TEACHER_WEIGHT * self._by_run(self.meaning.label_loss(verdict, labels), real)
        consensus = self.cluster.verdict(outputs.detach())
        outputs = torch.where(outputs.isfinite(), outputs, consensus)
        return _CONSENSUS_WEIGHT * self._by_run(self.meaning.distance(outputs, consensus), real)
