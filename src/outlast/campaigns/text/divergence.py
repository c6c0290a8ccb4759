"""Whether and where a fault makes a text leave the healthy one, from the least part of one forced pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.strikes import Strikes, WeightPatches
from outlast.campaigns.text.forced import ForcedPasses, Record
from outlast.campaigns.text.head import Head, differs
from outlast.campaigns.text.trials import Trial, each_in_force, hits_by_outlet, rows_by_fault, struck_units
from outlast.evaluation.tensors import alike
from outlast.faults.transients import in_rows
from outlast.faults.words import computable
from outlast.tasks.writing import ENDED, best

# One pass and many steps give a block's output vectors that differ by up to about so many epsilons of their
# length. A fault that does no more can only break a tie.
_ROUNDING = 64


class Reach(NamedTuple):
    """The `stages` in which a fault acts, in order, and whether it does in the `head`. None is anywhere."""

    stages: tuple[str, ...] | None
    head: bool


class _Batch(NamedTuple):
    """Some `trials` and their `rows`, in a block that has these `inputs` and this healthy `record`."""

    trials: Sequence[Trial]
    rows: Tensor
    inputs: Batch
    record: Record

    @property
    def start(self) -> int:
        return min(each.start for each in self.trials)


class Divergence:
    """It studies the model on a few `inputs` and their `answers`, and refuses one that it cannot follow.

    The decoder meets so many `positions`, and the first answer token follows that at `first`.
    """

    def __init__(self, passes: ForcedPasses, inputs: Batch, answers: Tensor, healthy: Record) -> None:
        self._passes, self._model = passes, passes.model
        self._order = [name for name, calls in passes.calls.items() if calls == 1]
        self._repeated = {name for name, calls in passes.calls.items() if calls > 1}
        self._blocks = [name for name in self._order if name in passes.blocks]
        self._owners: dict[nn.Module, list[str]] = defaultdict(list)
        for name, stage in passes.stages.items():
            for module in stage.modules():
                self._owners[module].append(name)
        self.positions = healthy["cache.0.keys"].shape[2]
        self.first = self.positions - answers.shape[1]

        logits, hidden, is_live = healthy["logits"], healthy["hidden"], answers >= 0
        chosen = logits.gather(-1, answers.clamp(min=0).long()[..., None])[..., 0]
        if not alike(chosen[is_live], logits.amax(-1)[is_live]):
            raise Uncapturable("one pass over its text does not give the tokens that it generates")
        known = {name: healthy[name] for name in self._blocks[:-1]}
        resumed = passes.run(inputs, answers, self.positions // 2, healthy, known, "hidden")["hidden"]
        if not alike(resumed, hidden[:, -resumed.shape[1] :]):
            raise Uncapturable("it answers differently from the middle of its text")
        head, tokens = Head(passes.head, hidden), logits.topk(min(8, logits.shape[-1])).indices
        is_linear = not passes.has_rules and alike(head.scores(hidden, tokens), logits.gather(-1, tokens))
        self._head = head if is_linear else None

    def kept(self, record: Record, answers: Tensor) -> Record:
        """What is needed later of a healthy pass."""
        kept = {name: each for name, each in record.items() if each.shape[:1] == answers.shape[:1]}
        logits = kept.pop("logits")
        return kept | Head.shortlist(logits) | {"answers": answers, "best": best(logits)}

    def reach(self, strikes: Strikes) -> Reach:
        """Where faults in one target act."""
        if isinstance(strikes, WeightPatches):
            modules = [module for module, _ in strikes.site.holders]
        elif strikes.target.site == "activation":
            modules = [self._model.get_submodule(strikes.target.name)]
        else:  # The decoder's blocks run last, and each has a layer of the cache.
            layer = strikes.target.name.split(".")[-2]
            modules = [self._passes.stages.get(f"{self._blocks[-1].rpartition('.')[0]}.{layer}", self._model)]
        others = [each for each in modules if each is not self._passes.head]
        names, head = {name for each in others for name in self._owners[each]}, len(others) < len(modules)
        stages = tuple(name for name in self._order if name in names)
        is_placed = all(map(self._owners.get, others)) and (stages or head) and not names & self._repeated
        return Reach(stages if is_placed else None, head)

    def negligible(self, patches: WeightPatches) -> Tensor:
        """For each fault, whether it moves a block's matrix by less than rounding all of it would."""
        weight, stages = patches.stored, self.reach(patches).stages
        is_matrix = patches.site.kind == "weight" and weight.ndim == 2 and weight.itemsize >= 4
        if not (is_matrix and weight.is_floating_point() and stages and set(stages) <= self._passes.blocks):
            return torch.zeros_like(patches.has_effect)
        moved = (patches.values - weight.take(patches.index)).abs()
        return ~patches.any_of(~(moved <= torch.finfo(weight.dtype).eps * weight.norm()))

    def answers(self, trials: Sequence[Trial], reach: Reach, inputs: Batch, record: Record) -> Tensor:
        """Each trial's answer, up to and with the first token that differs. If none does, all is `ENDED`.

        A NaN may have spread to earlier positions, as it does not in steps, so that token is only a suspect.
        """
        rows = torch.tensor([each.row for each in trials], device=record["answers"].device)
        answers, batch = record["answers"][rows], _Batch(trials, rows, inputs, record)
        tokens = self._in_logits(trials, rows, record) if self._head and reach == ((), True) else None
        if tokens is None:
            later = self._best(batch, reach)
            tokens = torch.cat([answers[:, : -later.shape[1]], later], 1)
        steps = torch.arange(answers.shape[1], device=rows.device)
        is_reached = steps >= rows.new_tensor([each.start - self.first for each in trials])[:, None]
        has_left = differs(tokens, {"answers": answers, "best": record["best"][rows]}) & is_reached
        is_kept = (has_left.cumsum(1) <= has_left.long()) & has_left.any(1, keepdim=True)
        return tokens.where(has_left, answers).where(is_kept, ENDED)

    def _best(self, batch: _Batch, reach: Reach) -> Tensor:
        """The best tokens from the batch's start on."""
        units = self._units(batch.trials) if reach.head else {}
        head = self._head if reach.stages is not None and units is not None else None
        moved, known = self._screened(batch, reach, keeps_all=reach.head and not head)
        names, skipped = ("answers", "best", "hidden", "shortlist", "floor"), max(batch.start - self.first, 0)
        healthy = {name: batch.record[name][batch.rows, skipped:] for name in names}
        tokens, hidden = healthy["answers"].clone(), healthy["hidden"].clone()
        if len(moved) and not head:
            tokens[moved] = best(self._run(batch, moved, known, None)["logits"])
        elif len(moved):
            hidden[moved] = self._run(batch, moved, known, "hidden")["hidden"]
        if head and units:
            for (patches, fault), own in rows_by_fault(batch.trials).items():
                with patches.in_force(fault):
                    before = batches.take(healthy, moved.new_tensor(own))
                    tokens[own] = head.best(hidden[own], before, units[patches, fault])
        elif head and len(moved):
            tokens[moved] = head.best(hidden[moved], batches.take(healthy, moved), None)
        return tokens

    def _screened(self, batch: _Batch, reach: Reach, keeps_all: bool) -> tuple[Tensor, Record]:
        """The trials that the struck stages alone show to have moved, and the blocks' outputs up to there."""
        record, rows, stages = batch.record, batch.rows, reach.stages
        everyone = torch.arange(len(rows), device=rows.device)
        if stages is None:
            return everyone, {}
        if not stages:
            moved = everyone if keeps_all else everyone[:0]
            return moved, {name: record[name][rows[moved]] for name in self._blocks}
        known = {name: record[name][rows] for name in self._blocks_up_to(stages[-1]) if name not in stages}
        found = self._run(batch, everyone, known, stages[-1])
        are_still = torch.stack([self._is_still(name, found, record, rows) for name in stages])
        moved = everyone if keeps_all else everyone[~are_still.all(0)]
        return moved, {name: found[name][moved] for name in self._blocks_up_to(stages[0])}

    def _blocks_up_to(self, stage: str) -> list[str]:
        return [name for name in self._order[: self._order.index(stage) + 1] if name in self._passes.blocks]

    def _run(self, batch: _Batch, chosen: Tensor, known: Record, until: str | None) -> Record:
        """A pass for some of a batch's trials, each under its own fault."""
        rows, start = batch.rows[chosen], batch.start
        cached = {name: each[rows] for name, each in batch.record.items() if start and "cache." in name}
        inputs, answers = batches.take(batch.inputs, rows), batch.record["answers"][rows]
        with each_in_force(self._model, [batch.trials[place] for place in chosen.tolist()]):
            return self._passes.run(inputs, answers, start, cached, known, until)

    def _units(self, trials: Sequence[Trial]) -> dict[tuple[WeightPatches, int], Tensor] | None:
        """The tokens whose scores each fault in the head changes, if that can be told."""
        found = {key: struck_units(*key, self._passes.head) for key in rows_by_fault(trials)}
        units = {key: each for key, each in found.items() if each is not None}
        return units if units and len(units) == len(found) else None

    def _is_still(self, stage: str, found: Record, record: Record, rows: Tensor) -> Tensor:
        """For each row, whether a stage's output is within rounding of the healthy one at every position."""
        if stage not in record or found[stage].ndim != 3 or self._passes.makes_extras(stage):
            return torch.zeros_like(rows, dtype=torch.bool)
        return _is_within_rounding(found[stage], record[stage][rows, -found[stage].shape[1] :])

    def _in_logits(self, trials: Sequence[Trial], rows: Tensor, record: Record) -> Tensor | None:
        """The answers under faults that each strike the logits of one step; None for any others."""
        outlets = hits_by_outlet(trials)
        if len(outlets) != 1 or rows_by_fault(trials):
            return None
        (((_, name), hits),) = outlets.items()
        starts = rows.new_tensor([each.start for each in trials])
        logits = self._passes.head(record["hidden"][rows, starts - self.first])
        hits["index"] = hits["index"] - starts.cpu().numpy()[hits["time"].astype(int)] * logits.shape[-1]
        if hits["index"].max() >= logits.shape[-1]:
            return None
        tokens = best(in_rows(name, hits, 0, logits))
        return record["answers"][rows].scatter(1, (starts - self.first)[:, None], tokens[:, None])


def is_negligible(trial: Trial, record: Record) -> bool:
    """Whether a fault in the cache stays within rounding, which takes no pass to tell."""
    if (target := trial.strikes.target).site != "cache":
        return False
    (hits,) = hits_by_outlet([trial]).values()
    part = record[target.name][trial.row].transpose(0, 1)
    first, last = (int(end) // part[0].numel() for end in (hits["index"].min(), hits["index"].max()))
    healthy = part[None, first : last + 1].flatten(2)
    return bool(_is_within_rounding(in_rows(target.name, hits, first * part[0].numel(), healthy), healthy))


def _is_within_rounding(faulty: Tensor, healthy: Tensor) -> Tensor:
    """For each row of `[rows, positions, width]`. Narrow floats get no more leeway than float32 does."""
    faulty, healthy = computable(faulty), computable(healthy)
    tolerance = _ROUNDING * torch.finfo(faulty.dtype).eps
    is_close: Tensor = (faulty - healthy).norm(dim=-1) <= tolerance * healthy.norm(dim=-1)
    return is_close.all(1)
