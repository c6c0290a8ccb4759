"""Tiny language models of the real classes, and `generate` under faults that are put in by hand."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
import transformers as T
from torchao import quantization as q

PAD, STOP, PROMPT, TOKENS = 1, 3, 5, 7
_SPECIAL = {"vocab_size": 24, "bos_token_id": 0, "pad_token_id": PAD, "eos_token_id": STOP}
_SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SPECIAL, **_SHAPE, "num_key_value_heads": 1, "initializer_range": 0.4}
_SEQ2SEQ = {**_SPECIAL, "d_model": 16, "decoder_start_token_id": 0}


def _int4():
    model = T.LlamaForCausalLM(T.LlamaConfig(**_LLAMA))
    q.quantize_(model, q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(8)))
    return model


def _penalised():
    model = MAKERS["sliding"]()
    model.generation_config.repetition_penalty = 1.5
    return model


MAKERS = {
    "gpt2": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(**_SPECIAL, n_embd=16, n_layer=2, n_head=2, n_positions=12, initializer_range=0.4)
    ),
    "sliding": lambda: T.MistralForCausalLM(T.MistralConfig(**_LLAMA, sliding_window=4)),
    "t5": lambda: T.T5ForConditionalGeneration(
        T.T5Config(**_SEQ2SEQ, d_kv=8, d_ff=16, num_layers=2, num_heads=2, initializer_factor=3.0)
    ),
    "int4": _int4,
    "penalised": _penalised,
}


def prompts(rows=4):
    """They are padded on the left."""
    mask = (torch.arange(PROMPT) >= torch.arange(rows)[:, None] % 3).long()
    ids = torch.randint(4, 24, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.where(mask == 1, PAD), "attention_mask": mask}


@cache
def built(name):
    """Seeded so that it stops early on some of the prompts, and not on others."""
    with torch.random.fork_rng([]):
        torch.manual_seed({"sliding": 4, "t5": 9, "penalised": 4}.get(name, 0))
        return MAKERS[name]().eval().requires_grad_(False)


def generated(model, x):
    """Each row's tokens, up to the one that stops it, or up to a None for scores that are not finite."""
    found = model.generate(**x, max_new_tokens=TOKENS, return_dict_in_generate=True, output_scores=True)
    is_finite = torch.stack(found.scores, 1).amax(-1).isfinite()
    answers = []
    for tokens, finite in zip(found.sequences[:, -is_finite.shape[1] :].tolist(), is_finite, strict=True):
        own = [token if ok else None for token, ok in zip(tokens, finite, strict=True)]
        answers.append(own[: min([own.index(end) + 1 for end in (STOP, None) if end in own], default=None)])
    return answers


def listed(answers):
    """What a task gives, in the form of `generated`."""
    return [[None if each.isnan() else int(each) for each in row if each != -100] for row in answers]


@contextmanager
def flipped(model, site, name, index, bit):
    """One flip. An activation's index counts through all passes, as does that of a part of the cache."""
    seen = 0

    def strike(values):
        nonlocal seen
        flat = values.flatten(1).clone()
        if seen <= index < seen + flat.shape[1]:
            flat.view(torch.int32)[:, index - seen] ^= torch.tensor(1 << bit).int()
        seen += flat.shape[1]
        return flat.view(values.shape)

    with ExitStack() as stack:
        if site == "weight":
            scale = (
                model.get_parameter(name.removesuffix(".scale")).scale if name.endswith(".scale") else None
            )
            stored = scale if scale is not None else model.state_dict()[name]
            stored = getattr(stored, "qdata", stored)
            words = stored.view(torch.int8 if stored.itemsize == 1 else torch.int32).view(-1)
            mask = -8 if stored.itemsize == 1 and bit == 3 else 1 << bit  # An int4's sign fills its byte.
            words[index] ^= (mask := torch.tensor(mask).to(words.dtype))
            stack.callback(words[index : index + 1].bitwise_xor_, mask)
        elif site == "activation":
            if name == "lm_head" and not model.config.is_encoder_decoder:
                seen = (PROMPT - 1) * model.config.vocab_size
            stack.enter_context(model.get_submodule(name).register_forward_hook(lambda *a: strike(a[2])))
        else:
            kind, layer, part = name.split(".")
            update, caches = T.DynamicCache.update, []

            def written(cache, keys, values, place, *args, **kwargs):
                caches.extend([cache] * (cache not in caches))  # The decoder's own is written first.
                both = {"keys": keys, "values": values}
                if (place, caches.index(cache)) == (int(layer), kind == "cross_cache"):
                    both[part] = strike(both[part].transpose(1, 2)).transpose(1, 2)
                return update(cache, *both.values(), place, *args, **kwargs)

            stack.enter_context(patch.object(T.DynamicCache, "update", written))
        yield
