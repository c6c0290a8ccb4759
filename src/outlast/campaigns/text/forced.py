"""One pass over given answers, from any position on, in which blocks whose outputs are known do not run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast.batches import Batch
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import tensors_in
from outlast.faults.cache import caches_of
from outlast.tasks.writing import logits_of, writing

type Record = dict[str, Tensor]  # What a pass computed, with a row for each of its prompts.


class _ReachedError(Exception):
    """A pass has come as far as it was to go."""


class ForcedPasses:
    """A model's passes over answers of so many `tokens`.

    Its `stages` are its `blocks`, which are what its lists of modules hold, and the layers outside them.
    """

    def __init__(self, model_copy: ModelCopy, tokens: int) -> None:
        self._model_copy, self._tokens = model_copy, tokens
        model: Any = model_copy.model
        self.model, self.head = model, model.get_output_embeddings()
        found = list(_stages(self.model))
        self.stages = {name: module for name, module, _ in found if module is not self.head}
        self.blocks = {name for name, _, is_block in found if is_block}
        self.calls = Counter[str]()  # In the last pass, in order.
        self.has_rules = False  # Whether its generation config changes the logits.
        self._extras: dict[str, Any] = {}  # What each stage returns beside its first tensor.

    def run(
        self, inputs: Batch, answers: Tensor, start: int, cached: Record, known: Record, until: str | None
    ) -> Record:
        """The stages' outputs, the head's `hidden` inputs, the `logits`, and the parts of the cache.

        It goes on from position `start` of what is `cached`, takes the `known` outputs of some blocks, and
        stops after the stage that is named `until`, or at "hidden".
        """
        record: Record = {}
        self.calls.clear()
        with self._model_copy.fresh(), ExitStack() as stack, suppress(_ReachedError):
            for name, stage in self.stages.items():
                hook = partial(self._after_stage, name, known.get(name), record, until)
                stack.enter_context(stage.register_forward_hook(hook))
                if name in known and not self.makes_extras(name):
                    vars(stage)["forward"] = partial(self._recalled, name, known[name])
                    stack.callback(vars(stage).pop, "forward")
            stack.enter_context(self.head.register_forward_pre_hook(partial(self._at_head, record, until)))
            (writer,) = stack.enter_context(writing(self.model, inputs, self._tokens))
            text = torch.cat([writer.prompt, answers.where(answers >= 0, writer.filler).long()[:, :-1]], 1)
            writer.cache, writer.seen = self._cache(cached, start), start
            writer.last = steps = min(self._tokens, text.shape[1] - start)
            logits = logits_of(self.model(text))[:, -steps:]
            self.has_rules = bool(writer.rules)
            if self.has_rules:
                ends = range(text.shape[1] - steps + 1, text.shape[1] + 1)
                ruled = (writer.rules(text[:, :end], logits[:, k].float()) for k, end in enumerate(ends))
                logits = torch.stack(list(ruled), 1)
            record["logits"] = logits
            for kind, cache in caches_of(writer.cache).items():
                for place, layer in enumerate(cache.layers):
                    record |= {f"{kind}.{place}.keys": layer.keys, f"{kind}.{place}.values": layer.values}
        return record

    def makes_extras(self, name: str) -> bool:
        """Whether a stage returns more tensors than one, other than those that a block only hands on."""
        return bool(tensors_in(self._extras[name])) and (name not in self.blocks or name.endswith(".0"))

    def _after_stage(
        self, name: str, known: Tensor | None, record: Record, until: str | None, _: Any, __: Any, output: Any
    ) -> Any:
        first, extras = (output[0], output[1:]) if isinstance(output, tuple) else (output, None)
        self.calls[name] += 1
        self._extras[name] = extras
        record[name] = first if known is None else known[:, -first.shape[1] :]
        if name == until:
            raise _ReachedError
        return record[name] if extras is None else (record[name], *extras)

    def _recalled(self, name: str, known: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = known[:, -tensors_in([args, list(kwargs.values())])[0].shape[1] :]
        if tensors_in(extras := self._extras[name]):  # As T5's first block shares its bias of positions.
            extras = self._extras[f"{name.rpartition('.')[0]}.0"]
        return output if extras is None else (output, *extras)

    def _at_head(self, record: Record, until: str | None, module: nn.Module, args: tuple[Tensor]) -> None:
        record["hidden"] = args[0][:, -self._tokens :]
        if until == "hidden":
            raise _ReachedError

    def _cache(self, cached: Record, start: int) -> Any:
        """One that keeps every position, where a sliding window would let some go."""
        from transformers import DynamicCache, EncoderDecoderCache

        caches = {"cache": DynamicCache(), "cross_cache": DynamicCache()}
        for kind, end in (("cache", start), ("cross_cache", None)) if start else ():
            while f"{kind}.{(place := len(caches[kind]))}.keys" in cached:
                keys, values = (cached[f"{kind}.{place}.{part}"][:, :, :end] for part in ("keys", "values"))
                caches[kind].update(keys, values, place)
        return (
            EncoderDecoderCache(*caches.values()) if self.model.config.is_encoder_decoder else caches["cache"]
        )


def _stages(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, bool]]:
    for own, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + own, child, True
        elif any(child.children()):
            yield from _stages(child, f"{prefix}{own}.")
        elif child._parameters or child._buffers:
            yield prefix + own, child, False
