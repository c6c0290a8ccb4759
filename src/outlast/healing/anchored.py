"""The default repair: it trains the judge's answer back to the anchors, so members cover for each other."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError, require_count
from outlast.faults.words import peak, within
from outlast.heads import finite_rows, heads_of, map_heads
from outlast.healing.anchors import Anchors
from outlast.healing.counters import Counters
from outlast.healing.polyak import WILD, Polyak
from outlast.healing.repair import Repair, differentiating, learning_weights
from outlast.tasks.task import DISAGREEMENT, Task

ROUND = 64  # A round comes once in this many inputs, and replays as many anchors.
# Shares of the divergence of an answer that ignores the input: the least that is worth a step, and the most
# that a step aims to remove. Aiming higher can throw a badly damaged deep network into saturation.
TOLERANCE, _AMBITION = 1e-3, 0.3
_LONGEST_REST = 32  # Rounds between checks while nothing is wrong.
_SET_ASIDE = 8  # One anchor in this many is never learnt from, and so can tell the cluster's health.
_POOL = 16  # Inputs searched for a rare class, for each anchor.
_TEACHER_WEIGHT = 0.25


@dataclass(unsafe_hash=True)
class Anchored(Repair):
    """Replays inputs that were kept with their healthy outputs, and learns in every round while those moved.

    Args:
        anchors: The most inputs to keep.
    """

    anchors: int = 2048

    keeps_runs_apart = counts_writes = True
    _rerun = 0  # Rows of this batch that were passed again after mending.

    def __post_init__(self) -> None:
        require_count("anchors", self.anchors)

    def start(self, inputs: Batch, seed: int) -> None:
        runs, weights = self.cluster.runs, learning_weights(self.cluster)
        self.state["optimiser"] = self._optimiser_kind().fresh_state(self.cluster, weights, runs)
        self._limits: dict[str, float] = {}
        self._require_one_function(batches.take(inputs, slice(16)))
        self.state |= {
            "anchors": vars(self._chosen_anchors(inputs, torch.Generator().manual_seed(seed))),
            "limits": self._usual_limits(batches.take(inputs, batches.spread(batches.count(inputs), 256))),
            "clock": {"rounds": 0, "inputs": 0, "rest": (0,) * runs, "due": (0,) * runs},
        }
        self.resume()

    def resume(self) -> None:
        self.kept, self.witnesses = self._kept()
        self.learnt, self.fitted = self.kept.after(self.witnesses), self._fitted_to(self.kept)
        self._clock, self._limits = self.state["clock"], self.state["limits"]
        self.spread = self.fitted.spread(self.kept.outputs())
        self._weights = learning_weights(self.cluster)
        self._optimiser = self._optimiser_kind()(self._weights, self.state["optimiser"])

    def outputs(self, inputs: Batch) -> Any:
        """What the task reads of the cluster's answer to any number of inputs."""

        def of_first_run(batch: Batch) -> Any:
            tiled = self._for_each_run(batch)
            return batches.take(self.task.read(self.answer(tiled), tiled), slice(batches.count(batch)))

        return batches.concatenate(list(map(of_first_run, batches.split(inputs))))

    def member_outputs(self, inputs: Batch) -> Any:
        """Outputs far beyond the healthy range lead to mending, and are then left out if they can be."""
        outputs = super().member_outputs(inputs)
        heads = heads_of(outputs) if self._limits else {}
        limited = (name for name in self._limits if name in heads and heads[name].numel())
        if all(within(heads[name], self._limits[name]) for name in limited):
            return outputs
        if self._mend():
            outputs, self._rerun = super().member_outputs(inputs), self._rerun + batches.count(inputs)
        return map_heads(lambda name, head: _tamed(head, self._limits.get(name)), outputs)

    def answer(self, inputs: Batch, *, served: bool = False) -> Any:
        if not served and self._ends_round(batches.count(inputs)):
            self._mend()
        return super().answer(inputs, served=served)

    def serve(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        if self._ends_round(batches.count(inputs) // self.cluster.runs) or labels is not None:
            self._mend()  # Behind a sigmoid or a norm, a wild weight gives no wild output.
        self._rerun = 0
        answer = super().serve(inputs, labels, is_heard=is_heard)
        self.work.forward += self._rerun / self.cluster.runs
        return answer

    def step(self, inputs: Batch, labels: Any) -> None:
        clock = self._clock
        clock["inputs"] += batches.count(inputs) // self.cluster.runs
        if clock["inputs"] >= ROUND or labels is not None:
            clock["rounds"], clock["inputs"] = clock["rounds"] + 1, 0
            if min(clock["due"]) <= clock["rounds"]:
                with differentiating(self.cluster):
                    self._heal(inputs, labels)

    def _optimiser_kind(self) -> type[Polyak]:
        """A crossbar's cells take whole levels only."""
        return Counters if tiles_of(self.cluster) else Polyak

    def _kept(self) -> tuple[Anchors, int]:
        """The anchors, and how many of them are set aside."""
        anchors = Anchors(**self.state["anchors"])
        return anchors, max(len(anchors) // _SET_ASIDE, 2)

    def _ends_round(self, rows: int) -> bool:
        return bool(self._limits) and self._clock["inputs"] + rows >= ROUND

    def _mend(self) -> bool:
        if has_mended := self._optimiser.mend():
            self._clock["due"] = (0,) * self.cluster.runs
        return has_mended

    def _chosen_anchors(self, inputs: Batch, rng: torch.Generator) -> Anchors:
        """At random, but a rare class gets the share of them that it has in the task's own score."""
        self.chosen = torch.randperm(batches.count(inputs), generator=rng)
        anchors = Anchors.record(self.outputs, inputs, self.chosen, self.anchors)
        task, pool = self._fitted_to(anchors), self.chosen[: _POOL * len(anchors)]
        if self.task.has_metric or len(pool) == len(anchors) or heaviest(task, anchors) <= 1:
            return anchors
        parts = batches.split(batches.take(inputs, pool))
        rarity = torch.cat([task.rarity(task.targets(part, self.outputs(part), None)) for part in parts])
        drawn = torch.multinomial(rarity.cpu() + 1e-9, len(anchors), generator=rng)
        self.chosen, self.task = pool[drawn.sort().values], self.task.replaced(**task.settings())
        return Anchors.record(self.outputs, inputs, self.chosen, self.anchors)

    def _fitted_to(self, anchors: Anchors) -> Task:
        task = self.task.without_metric()
        targets = _targets(task, anchors)
        return task.fitted(targets, targets, DISAGREEMENT)

    def _heal(self, live: Batch, labels: Any) -> None:
        size, runs = min(ROUND, len(self.learnt)), self.cluster.runs
        inputs, recorded = map(
            self._for_each_run, self.learnt.going_round(self._clock["rounds"] * size, size)
        )
        losses = self.fitted.divergence(self._differentiable(inputs), recorded).view(runs, -1).mean(1)
        errors = losses.tolist()
        if not any(active := self._check(errors, size)):
            return
        rows = 0
        if labels is not None:
            rows = batches.count(live) // runs
            losses = losses + _TEACHER_WEIGHT * self._taught(live, labels).view(runs, -1).mean(1)
        gradients = torch.autograd.grad(losses.sum(), self._weights, materialize_grads=True)
        aims = [min(error, _AMBITION * self.spread) for error in errors]
        self.work.written += self._optimiser.learn(gradients, aims, active) / runs
        self._optimiser.mend()  # A step can turn a weight with a stuck exponent bit into an infinity.
        self.work.forward += rows * sum(active) / runs
        self.work.backward += (size + rows) * sum(active) / runs

    def _check(self, errors: list[float], rows: int) -> list[bool]:
        """Whether each run takes a step. Where its check was due, this sets the time of the next."""
        now, rests, dues = self._clock["rounds"], list(self._clock["rest"]), list(self._clock["due"])
        active = [
            due <= now and error > TOLERANCE * self.spread for due, error in zip(dues, errors, strict=True)
        ]
        for run in (run for run, due in enumerate(self._clock["due"]) if due <= now):
            rests[run] = 1 if active[run] else min(max(2 * rests[run], 1), _LONGEST_REST)
            dues[run] = now + rests[run]
            self.work.forward += rows / self.cluster.runs
        self._clock.update(rest=tuple(rests), due=tuple(dues))
        return active

    def _taught(self, inputs: Batch, labels: Any) -> Tensor:
        """Each live row's loss. None counts for much more than a blind answer, nor a wild one at all."""
        usable = finite_rows(inputs)
        inputs = batches.each(lambda each: each.nan_to_num(0, 0, 0), inputs)
        outputs = self._differentiable(inputs)
        losses = self.fitted.loss(outputs, self.fitted.targets(inputs, outputs, labels))
        sizes = losses.detach() / self.spread
        return (losses / (sizes / 8).clamp(min=1)).where(usable & (sizes <= WILD**2), 0)

    def _differentiable(self, inputs: Batch) -> Any:
        return self.task.read(self.cluster.verdict(self.member_outputs(inputs)), inputs)

    def _for_each_run(self, batch: Batch) -> Any:
        runs = self.cluster.runs
        return batch if runs == 1 else batches.each(lambda each: torch.cat([each] * runs), batch)

    def _usual_limits(self, inputs: Batch) -> dict[str, float]:
        limits: dict[str, float] = {}
        for batch in batches.split(inputs):
            for name, head in heads_of(self.answer(self._for_each_run(batch))).items():
                if isinstance(head, Tensor) and head.is_floating_point():
                    limits[name] = max(limits.get(name, 0), WILD * peak(head))
        return limits

    def _require_one_function(self, inputs: Batch) -> None:
        """The fused path of a padded encoder takes no gradients, so healing would train another function."""
        if not any(isinstance(module, nn.TransformerEncoder) for module in self.cluster.modules()):
            return
        with differentiating(self.cluster):
            trained = self._differentiable(inputs)
        for ours, served in zip(*map(batches.tensors, (trained, self.outputs(inputs))), strict=True):
            if (ours - served).abs().max() > 0.05 * served.abs().max():
                raise InputError(
                    "The model answers differently when gradients are on, so it cannot heal. Leave padded "
                    "positions out of its answer, or build nn.TransformerEncoder with "
                    "enable_nested_tensor=False."
                )


def heaviest(task: Task, anchors: Anchors) -> float:
    """How many average rows the rarest of the anchors counts for."""
    return float(task.rarity(_targets(task, anchors)).max())


def _targets(task: Task, anchors: Anchors) -> Any:
    return task.targets(anchors.codes, anchors.outputs(), None)  # Inputs count only for their padding.


def _tamed(outputs: Any, limit: float | None) -> Any:
    if limit is None:
        return outputs
    sizes = outputs.detach().abs()
    tame = (sizes.amax(-1, keepdim=True) if outputs.ndim > 2 else sizes) <= limit
    return torch.where(tame | ~tame.any(0), outputs, torch.nan)
