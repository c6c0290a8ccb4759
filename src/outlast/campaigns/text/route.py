"""Sorting pairs into batches, and generating only those whose text changes, from where it does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.graph.route import rows_that_fit
from outlast.campaigns.outcomes import RAN_PLAINLY, UNUSED, Outcomes
from outlast.campaigns.pairs import FaultBatch
from outlast.campaigns.protections import corrects, has_detectors
from outlast.campaigns.strikes import Strikes, WeightPatches
from outlast.campaigns.text.divergence import Divergence, Reach, is_negligible
from outlast.campaigns.text.forced import ForcedPasses, Record
from outlast.campaigns.text.trials import Trial, each_in_force
from outlast.campaigns.workload import Workload
from outlast.errors import InputError, is_out_of_memory
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.activations import watching
from outlast.faults.targets import require_inside, require_width
from outlast.tasks.generation import Generation
from outlast.tasks.writing import ENDED, can_write, write

_HEALTHY_AT_ONCE, _FAULTY_AT_ONCE = 32, 64  # Answers.
_FEW_TOKENS, _MOST_TOKENS = 256, 1024  # In a pass: enough to pay for reading the weights, and a limit.


@dataclass(frozen=True)
class _Block:
    """Some rows of the workload, and what the healthy model computed for them."""

    rows: Indices
    workload: Workload
    record: Record

    def inputs(self, trials: Sequence[Trial]) -> Batch:
        """Each trial's prompt."""
        inputs: Batch = batches.take(self.workload.inputs, torch.tensor([each.row for each in trials]))
        return inputs

    def judge(self, trials: Sequence[Trial], answers: Tensor, outcomes: Outcomes) -> None:
        """Fill in the outcomes of trials that gave these answers."""
        ids, rows = outcomes.flags.new_tensor([(each.id, each.row) for each in trials], dtype=torch.int64).T
        outcomes.record(ids, *self.workload.judge(answers, self.record["answers"][rows], rows))


class TextRoute:
    """Unless it `finishes` them, texts end at the first token that differs."""

    def __init__(
        self,
        model_copy: ModelCopy,
        workload: Workload,
        watched: Sequence[tuple[str, str]],
        memory: int,
        finishes: bool,
    ) -> None:
        task, model = workload.task, model_copy.model
        assert isinstance(task, Generation)
        if not can_write(model) or corrects(model) or has_detectors(model) or model_copy.writes_itself:
            raise Uncapturable("only an unprotected Hugging Face model can go on from the middle of a text")
        self._model_copy, self._workload, self._tokens = model_copy, workload, task.tokens
        self.finishes = finishes or task.check is not None or workload.targets is not None
        self._written = cache(self._write_healthy)
        self._block: _Block | None = None
        inputs, answers = batches.take(workload.inputs, slice(2)), self._written(0)[:2]
        try:
            self._passes = ForcedPasses(model_copy, task.tokens)
            with watching(model, watched, len(answers)) as calls:
                record = self._passes.run(inputs, answers, 0, {}, {}, None)
            self._divergence = Divergence(self._passes, inputs, answers, record)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise Uncapturable(f"it cannot go on from the middle of a text: {error!r}") from error
        self._outlets = {name: own[0] for name, own in calls.items() if len(own) == 1 and own[0]}
        self._encoded = record["cross_cache.0.keys"].shape[2] if "cross_cache.0.keys" in record else 0
        self.row_bytes = sum(each[0].nbytes for each in self._divergence.kept(record, answers).values())
        self._most_rows = min(_FAULTY_AT_ONCE, rows_that_fit(self.row_bytes, memory))

    def outputs_on(self, rows: Indices) -> Tensor:
        """The healthy answers to these rows. Each is always written beside the same others."""
        places = (divmod(row, _HEALTHY_AT_ONCE) for row in rows.tolist())
        return torch.stack([self._written(number)[place] for number, place in places])

    def run(self, rows: Indices, fault_batches: Sequence[FaultBatch], outcomes: Outcomes) -> list[FaultBatch]:
        """Fill in the outcomes of pairs on a block of rows, and return those that it cannot follow."""
        block, left = self._load(rows), []
        by_reach: dict[tuple[Reach, type], list[Trial]] = defaultdict(list)
        for fault_batch in fault_batches:
            if self._can_follow(fault_batch.strikes):
                (strikes,) = fault_batch.strikes
                trials = self._trials(fault_batch, block.record, outcomes)
                by_reach[self._divergence.reach(strikes), type(strikes)] += trials
            else:
                left.append(fault_batch)
                outcomes.record(fault_batch.pairs.ids, RAN_PLAINLY)
        unfinished: dict[Any, list[tuple[Trial, Tensor]]] = defaultdict(list)
        for (reach, _), trials in by_reach.items():
            for batch in self._batches(trials):
                answers = self._divergence.answers(batch, reach, block.workload.inputs, block.record)
                for trial, answer in zip(batch, answers, strict=True):
                    if not (length := _length(answer)):
                        continue
                    if self.finishes or answer.isnan().any():
                        # A suspect needs only a step or two, and need not wait for one that comes later.
                        key = self._company(trial), 0 if self.finishes else length
                        unfinished[key].append((trial, answer))
                    else:
                        block.judge([trial], answer[None], outcomes)
        for waiting in unfinished.values():
            self._write_on(sorted(waiting, key=lambda each: _length(each[1])), block, outcomes)
        return left

    def _write_on(self, waiting: list[tuple[Trial, Tensor]], block: _Block, outcomes: Outcomes) -> None:
        """Generate the rest of some answers, each under its own fault."""
        model = self._model_copy.model
        for part in batches.slices(len(waiting), self._most_rows):
            trials, begun = zip(*waiting[part], strict=True)
            with self._model_copy.fresh(), each_in_force(model, trials):
                answers = write(
                    model, block.inputs(trials), self._tokens, torch.stack(begun).nan_to_num(ENDED)
                )
            block.judge(trials, answers, outcomes)

    def _write_healthy(self, number: int) -> Tensor:
        rows = slice(number * _HEALTHY_AT_ONCE, (number + 1) * _HEALTHY_AT_ONCE)
        answers = self._workload.outputs(self._model_copy, batches.take(self._workload.inputs, rows))
        self._workload.reference(answers)  # Refuses a NaN.
        return answers

    def _load(self, rows: Indices) -> _Block:
        if self._block is None or not np.array_equal(self._block.rows, rows):
            self._block = None  # Freed first, so that two blocks are never held at once.
            workload, answers, parts = self._workload.take(rows), self.outputs_on(rows), []
            for part in batches.slices(len(rows), max(_MOST_TOKENS // self._divergence.positions, 1)):
                record = self._passes.run(batches.take(workload.inputs, part), answers[part], 0, {}, {}, None)
                parts.append(self._divergence.kept(record, answers[part]))
            common = [{name: each[name] for name in set.intersection(*map(set, parts))} for each in parts]
            self._block = _Block(rows, workload, batches.concatenate(common))
        return self._block

    def _can_follow(self, strikes: Sequence[Strikes]) -> bool:
        first, target = strikes[0], strikes[0].target
        if isinstance(first, WeightPatches):  # A whole number in a buffer may be an index, and raise.
            return len(strikes) == 1 and (first.site.kind != "buffer" or first.stored.is_floating_point())
        # A peak is that of a pass, so it depends on how many tokens that has.
        is_known = target.site != "node" and target.name in self._outlets
        return len(strikes) == 1 and is_known and not target.hits.uses("peaks")

    def _trials(self, fault_batch: FaultBatch, record: Record, outcomes: Outcomes) -> list[Trial]:
        """The live pairs, less those whose fault is within rounding or, which is flagged, is never met."""
        (strikes,), pairs, divergence = fault_batch.strikes, fault_batch.pairs, self._divergence
        target, starts = strikes.target, torch.zeros_like(pairs.faults)
        if isinstance(strikes, WeightPatches):
            if not self._model_copy.reads(target.name):  # Other rows may, and a change then proves it.
                outcomes.record(pairs.ids, UNUSED)
            is_sought = ~divergence.negligible(strikes)[pairs.faults]
        else:
            group, what = self._outlets[target.name], f"the output of {target.name}"
            require_inside(what, group.first + group.size, target.hits)
            require_width(what, group.width, target.hits)
            is_head = divergence.reach(strikes) == ((), True)
            least = divergence.first * group.columns * is_head  # No token comes of the prompt's logits.
            if is_head or self._encoded != group.rows == divergence.positions:
                indices = (strikes.hits(fault)["index"] for fault in range(len(fault_batch.places)))
                firsts = [each[each >= least].min(initial=group.first + group.size) for each in indices]
                starts = starts.new_tensor(np.array(firsts) // group.columns)[pairs.faults]
            is_sought = starts < divergence.first + (record["answers"][pairs.rows] >= 0).sum(1)
            outcomes.record(pairs.ids[~is_sought], UNUSED)
        columns = torch.stack([pairs.ids, pairs.rows, pairs.faults, starts], 1)[is_sought].tolist()
        trials = (Trial(place, row, strikes, fault, start) for place, row, fault, start in columns)
        return [each for each in trials if not is_negligible(each, record)]

    def _batches(self, trials: list[Trial]) -> Iterator[list[Trial]]:
        """Trials that start at about the same position. The rows of a fault in a weight stay together."""
        batch: list[Trial] = []
        for trial in sorted(trials, key=lambda each: each.start):
            if batch:
                last, tokens = batch[-1], len(batch) * (self._divergence.positions - batch[0].start)
                is_same = (last.strikes, last.fault) == (trial.strikes, trial.fault)
                if tokens >= (_MOST_TOKENS if is_same else _FEW_TOKENS) or not (
                    is_same or self._company(last) == self._company(trial)
                ):
                    yield batch
                    batch = []
            batch.append(trial)
        if batch:
            yield batch

    def _company(self, trial: Trial) -> tuple[Strikes, int] | None:
        """Trials can share a batch if this is the same. Most faults can be put into single rows."""
        if not isinstance(trial.strikes, WeightPatches):
            return None
        layers = [self._by_row.get(layer) for layer, _ in trial.strikes.site.holders]
        return None if any(layers) and False not in layers else (trial.strikes, trial.fault)

    @cached_property
    def _by_row(self) -> dict[nn.Module, bool]:
        """For each module that runs, whether it can be run again on some of the rows."""
        found: dict[nn.Module, bool] = {}

        def note(rows: int, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            has_rows = all(isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in (*args, output))
            found[module] = found.get(module, True) and has_rows and not (kwargs or any(module.children()))

        for rows in 2, 3:  # No axis but the batch's can have both lengths.
            with self._model_copy.fresh(), ExitStack() as hooks:
                for module in self._model_copy.model.modules():
                    hooks.enter_context(module.register_forward_hook(partial(note, rows), with_kwargs=True))
                inputs = batches.take(self._workload.inputs, torch.arange(rows) % len(self._workload))
                self._workload.task.outline(self._model_copy.model, inputs)
        return found


def _length(answer: Tensor) -> int:
    return int((answer != ENDED).sum())
