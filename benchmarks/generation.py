"""Whether greedy text changes under single flips: `replay` against a `generate` loop, in speed and outcome.

    python benchmarks/generation.py TEXT [--model NAME] [--int4] [--on memory activations cache]

TEXT is a file of prose, such as WikiText-2's test set, whose lines begin the prompts. The loop is slow, so it
runs `--looped` of the faults: half at random, which give its speed, and half of those that changed a text,
which test the outcomes harder. Times are processor seconds on one thread, and `replay`'s include set-up.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import outlast
from outlast.campaigns.workload import transient_outputs

PROMPTS, PROMPT_TOKENS = 8, 16


def loaded(name, int4, dtype):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(name, dtype=dtype).eval().requires_grad_(False)
    if int4:
        from torchao import quantization as q

        q.quantize_(model, q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(32)))
    return model, transformers.AutoTokenizer.from_pretrained(name)


def prompts(path, model, tokenizer, is_ragged):
    """The openings of paragraphs. Ragged ones are whole requests, so they are padded and end early."""
    lines = [line.strip() for line in path.read_text().splitlines() if len(line) > 400]
    lines = [line for line in lines if "<unk>" not in line[:120]][:PROMPTS]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not is_ragged:
        return dict(tokenizer(lines, truncation=True, max_length=PROMPT_TOKENS, return_tensors="pt"))
    lines = [f"Translate to German: {' '.join(line.split()[: 3 + k])}" for k, line in enumerate(lines)]
    if tokenizer.chat_template:
        chats = [[{"role": "system", "content": ""}, {"role": "user", "content": line}] for line in lines]
        lines = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    side = "right" if model.config.is_encoder_decoder else "left"
    return dict(tokenizer(lines, padding=True, padding_side=side, return_tensors="pt"))


def flips(model, x, task, on, count, match):
    """Equally likely in every bit."""
    wear = outlast.Wear("bitflip", on, outlast.Exactly(count), match=match)
    groups = transient_outputs(model, x, task, wear).layers if wear.is_transient else wear.groups(model)
    return wear.draw(groups, 0, 0)


def generated(model, x, tokens):
    """The tokens, with the one that stops a row repeated to the end."""
    stop = np.ravel(model.generation_config.eos_token_id)[0].item()
    text = model.generate(**x, max_new_tokens=tokens, do_sample=False, pad_token_id=stop)
    text = text[:, 1 if model.config.is_encoder_decoder else x["input_ids"].shape[1] :]
    return torch.nn.functional.pad(text, (0, tokens - text.shape[1]), value=stop)


def compare(model, x, on, options):
    task, jobs = outlast.Generation(tokens=options.tokens), outlast.Jobs(workers=1)
    faults, rng = flips(model, x, task, on, options.faults, options.match), np.random.default_rng(0)
    is_transient = on in ("activations", "cache")
    if is_transient:  # One prompt to a fault.
        x = {name: each[:1] for name, each in x.items()}
    healthy, seconds, first = generated(model, x, options.tokens), [], []

    def loop_over(chosen):
        for fault in chosen:
            with outlast.damage(model, faults[[fault]]):
                began = time.process_time()
                differs, place = (generated(model, x, options.tokens) != healthy).max(1)
                seconds.append(time.process_time() - began)
            first.append(place.where(differs, -1).numpy())

    # Before and after `replay`, in case the machine's speed drifts.
    at_random = rng.permutation(len(faults))[: options.looped // 2]
    loop_over(at_random[: len(at_random) // 2])
    began = time.process_time()
    found = outlast.replay(model, x, faults, task=task, jobs=jobs)
    ours = time.process_time() - began
    looped = [*at_random, *rng.permutation(np.flatnonzero(found.changed.any(1)))[: len(at_random)]]
    loop_over(looped[len(first) :])
    timed = seconds[: len(at_random)]
    first, own, loop = np.array(first), found.first_change[looped], np.mean(timed)
    each, whether = ours / len(faults), ((first >= 0) == (own >= 0)).sum()
    print(
        f"{on}: {len(faults)} faults changed {found.changed.mean():.1%} of texts (route: {found.route}).\n"
        f"  {each:.3f} s a fault, against {loop:.2f} s ({min(timed):.2f} to {max(timed):.2f}): "
        f"{loop / each:.1f} times as fast.\n"
        f"  Of {first.size} texts the loop changed {(first >= 0).sum()}, and replay {(own >= 0).sum()}. "
        f"They agree on whether in {whether}, and on where in {(first == own).sum()}.",
        flush=True,
    )
    if options.finish:
        began = time.process_time()
        broken = found.non_finite.sum(), (found.differences["looping"] != 0).sum()
        total = ours + time.process_time() - began
        print(
            f"  With every text written to its end, {loop * len(faults) / total:.1f} times as fast: "
            f"{broken[0]} met a NaN and {broken[1]} loop."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--on", nargs="+", default=["memory", "activations", "cache"])
    parser.add_argument("--match", nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--faults", type=int, default=400)
    parser.add_argument("--looped", type=int, default=8)
    for flag in "--int4", "--ragged", "--finish":
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, tokenizer = loaded(options.model, options.int4, options.dtype)
    for on in options.on:
        compare(model, prompts(options.text, model, tokenizer, options.ragged), on, options)
