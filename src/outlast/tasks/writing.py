"""Greedy decoding with a Hugging Face model, or with a cluster of them that votes on every token.

An answer is a row of floats, so that it can hold a NaN: its tokens, then `ENDED` up to a fixed width.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast.alarming import begin_pass
from outlast.batches import Batch
from outlast.cluster.cluster import Cluster
from outlast.errors import InputError, listing
from outlast.heads import heads_of
from outlast.tasks.padding import UNLABELLED

ENDED = UNLABELLED


def can_write(model: Any) -> bool:
    """Whether a module is itself a Hugging Face model that generates."""
    return hasattr(model, "can_generate") and bool(model.can_generate())


def write(model: nn.Module, inputs: Batch, tokens: int, given: Tensor | None = None) -> Tensor:
    """The answers, of at most so many `tokens`. Those that are `given`, and not `ENDED`, are not chosen."""
    with writing(model, inputs, tokens) as writers:
        writer = writers[0]
        text, step = writer.prompt, 0
        answers = torch.full((len(text), tokens), ENDED, dtype=torch.float32, device=text.device)
        if given is not None:
            step = max(int((given != ENDED).sum(1).min()) - 1, 0)  # The last may be one that stops.
            answers[:, :step], text = given[:, :step], torch.cat([text, given[:, :step].long()], 1)
        is_open = torch.ones(len(text), dtype=torch.bool, device=text.device)
        while step < tokens and is_open.any():
            chosen = best(writer.rules(text, logits_of(model(text))[:, -1].float()))
            if given is not None:
                chosen = chosen.where(given[:, step] == ENDED, given[:, step])
            answers[:, step] = chosen.where(is_open, ENDED)
            is_open &= chosen.isfinite()
            text = torch.cat([text, chosen.where(is_open, writer.filler).long()[:, None]], 1)
            is_open &= ~writer.stops(text, None)
            step += 1
    return answers


def in_one_pass(model: nn.Module, inputs: Batch, tokens: int, steps: int) -> Tensor:
    """A stand-in for the answers: the best tokens in so many `steps`, if all before were padding."""
    with writing(model, inputs, tokens) as writers:
        for writer in writers:
            writer.last = steps
        text = F.pad(writers[0].prompt, (0, steps - 1), value=writers[0].filler)
        return F.pad(best(logits_of(model(text))[:, -steps:]), (0, tokens - steps), value=ENDED)


def best(scores: Tensor) -> Tensor:
    """The token with the highest score, or NaN if that score is not finite."""
    highest, token = scores.max(-1)
    return token.float().where(highest.isfinite(), torch.nan)


def logits_of(output: Any) -> Tensor:
    """Those of a model, or the lone tensor that a cluster gives."""
    heads = heads_of(output)
    logits: Tensor = heads["logits"] if "logits" in heads else heads[""]
    return logits


@contextmanager
def writing(model: nn.Module, inputs: Batch, tokens: int) -> Iterator[list[Writer]]:
    """A block in which `model(text)` goes on from its last call, each member with its own cache."""
    begin_pass(model, (inputs,), {})  # An encoder runs before the model is called, and may raise an alarm.
    writers = [Writer(member, inputs, tokens) for member in _members(model)]
    with ExitStack() as hooks:
        for writer in writers:
            member = writer.model
            hooks.enter_context(
                member.register_forward_pre_hook(writer.begin, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(member.register_forward_hook(writer.end))
        yield writers


class Writer:
    """One model partway through its answers, which begin with the decoder's `prompt`.

    `generate` prepares it, so it keeps the `rules` of the model's generation config, and `stops` where that
    would. Its `cache` holds so many `seen` positions, and a call gives the logits of the `last` few.
    """

    def __init__(self, model: Any, inputs: Batch, tokens: int) -> None:
        self.model, self.seen, self.last = model, 0, 1
        prompts, declared = as_prompts(model, inputs), model.generation_config
        _require_room(model.config, prompts, tokens)
        self.filler = max(declared.pad_token_id or 0, 0)
        model.generate(
            **prompts,
            **{"max_new_tokens": tokens, "max_length": None, "pad_token_id": self.filler, "use_cache": True},
            **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1},
            custom_generate=self._prepare,
        )

    def begin(self, module: nn.Module, args: tuple[Tensor], kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """A hook that turns the text so far into the model's arguments."""
        (text,), given = args, self._arguments | {"cache": self.cache}
        added = text.shape[1] - self.prompt.shape[1]
        mask = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        if given.get(mask) is not None:
            given[mask] = F.pad(given[mask], (0, added), value=1)
        if (places := given.get("position_ids")) is not None:
            later = places[..., -1:] + torch.arange(1, added + 1, device=places.device)
            given["position_ids"] = torch.cat([places, later], -1)
        if "logits_to_keep" in given:
            given["logits_to_keep"] = self.last
        new, is_first, self.seen = text.shape[1] - self.seen, not self.seen, text.shape[1]
        given = self.model.prepare_inputs_for_generation(
            text, next_sequence_length=new, is_first_iteration=is_first, **given
        )
        return (), given | {"return_dict": True}

    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        """A hook that keeps the cache, as some models make their own."""
        self.cache = output.get("cache")
        self.seen *= self.cache is not None

    def _prepare(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> None:
        self.prompt, self.rules, self.stops = input_ids, logits_processor, stopping_criteria
        self.cache, self._arguments = model_kwargs.pop("cache", None), model_kwargs


def as_prompts(model: Any, inputs: Batch) -> dict[str, Tensor]:
    """The arguments of `generate`. A decoder goes on from the last position, so padding moves to the left."""
    if isinstance(inputs, tuple):
        raise InputError('Name the parts of the prompts: {"input_ids": ..., "attention_mask": ...}.')
    prompts = dict(inputs) if isinstance(inputs, dict) else {model.main_input_name: inputs}
    if model.config.is_encoder_decoder:
        if prompts.pop("decoder_attention_mask", None) is not None:  # They were made from the labels.
            del prompts["decoder_input_ids"]
        return prompts
    if "input_ids" not in prompts or prompts.keys() - {"input_ids", "attention_mask"}:
        raise InputError(f"A decoder's prompts are input_ids and an attention_mask; got {listing(prompts)}.")
    mask = prompts.setdefault("attention_mask", torch.ones_like(prompts["input_ids"])).long()
    if not mask.any(1).all():
        raise InputError("A prompt is all padding, so there is nothing to go on from.")
    order = mask.argsort(dim=1, stable=True)
    return {"input_ids": prompts["input_ids"].gather(1, order), "attention_mask": mask.gather(1, order)}


def _members(model: nn.Module) -> list[nn.Module]:
    return (
        [each for own in model.members for each in _members(own)] if isinstance(model, Cluster) else [model]
    )


def _require_room(config: Any, prompts: dict[str, Tensor], tokens: int) -> None:
    """Only a table of positions has an end."""
    config, mask = config.get_text_config(decoder=True), prompts.get("attention_mask")
    if not hasattr(config, "max_position_embeddings") or getattr(config, "rope_parameters", None):
        return
    taken = 1 if config.is_encoder_decoder or mask is None else int(mask.sum(1).max())
    if (room := config.max_position_embeddings - taken + 1) < tokens:
        raise InputError(f"The model has room for {max(room, 0)} tokens after the prompt, and not {tokens}.")
