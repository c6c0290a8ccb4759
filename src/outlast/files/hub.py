"""Hugging Face models and their preprocessing. Code that comes with a model is never run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.memory_limits import require_memory
from outlast.tasks.padding import UNLABELLED

# Asked for hidden states, transformers adds hooks and this attribute. A model without both adds them again.
CAPTURING_FLAG = "_output_capturing_hooks_installed"
FIRST_TOKEN_NOTE = "The decoder is given its start token, so the outputs are the first token of each answer."


def load(name: str) -> nn.Module:
    """A model from the hub or a folder, with the head that it was saved with."""
    with _transformers(f"the model {name!r}") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _model_class(transformers, _declared_class(config) or "AutoModel")
        model, report = kind.from_pretrained(
            name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise InputError(f"{name} has no weights for {listing(sorted(missing))}, which would be random.")
    if (unused := report["unexpected_keys"]) and not _declared_class(config):
        raise InputError(
            f"{name} names no class in its `architectures`, and would lose {listing(sorted(unused), 5)}. "
            "Load it in a function, and name that."
        )
    return cast(nn.Module, model)


def declare_padding(model: Any) -> None:
    """Tell a classifier such as GPT-2's which token pads a text, without which it takes no batch."""
    if _lacks_padding(model):
        with suppress(InputError):  # With no tokenizer to ask, the model goes on saying what it lacks.
            model.config.get_text_config().pad_token_id = _tokenizer(model).pad_token_id


def origin(model: nn.Module | None) -> Any:
    """The outermost Hugging Face model in a model, or None."""
    return None if model is None else next(filter(is_pretrained, model.modules()), None)


def is_pretrained(module: nn.Module) -> bool:
    """Whether a module is a Hugging Face model, without importing that library."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "save_pretrained")


def is_capturing_hook(hook: object) -> bool:
    """Whether transformers itself added this hook, to collect hidden states or attentions."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def classes(model: Any) -> tuple[str, ...]:
    """A classifier's names for its outputs, unless they are placeholders."""
    names = tuple(name for _, name in sorted((model.config.id2label or {}).items()))
    return () if not names or names[0] == "LABEL_0" else names


def recipe(model: Any) -> dict[str, Any]:
    """The JSON values from which `rebuilt` makes a model of the same architecture."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    return {"class": type(model).__name__, "config": config, "name": model.name_or_path}


def rebuilt(described: dict[str, Any]) -> nn.Module:
    """A model with no weights yet."""
    with _transformers("the saved model") as transformers, torch.device("meta"):
        kind = _model_class(transformers, described["class"])
        # An attention implementation can name code on the hub.
        config = kind.config_class.from_dict(described["config"], attn_implementation=None)
        config.name_or_path = described["name"]
        model: nn.Module = kind(config)
        return model


def tokenized(
    lines: list[str], model: Any, task: str | None = None
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Padded tokens for a model, and notes on how they were made."""
    tokenizer = _tokenizer(model)
    if task == "generation":
        return _prompts(lines, tokenizer)
    if _lacks_padding(model):
        raise InputError(
            "The classifier cannot tell where a padded text ends. "
            f"Set model.config.pad_token_id = {tokenizer.pad_token_id}."
        )
    most = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20))
    lengths = [len(tokens) for tokens in tokenizer(lines, verbose=False)["input_ids"]]
    require_memory(f"{len(lines):,} padded lines", 100 * len(lines) * min(most, max(lengths)))
    inputs = tokenizer(
        lines, padding=True, padding_side="right", truncation=True, max_length=most, return_tensors="pt"
    )
    notes = [f"Each of the {len(lines):,} texts is one input, padded to {min(most, max(lengths))} tokens."]
    if cut := sum(length > most for length in lengths):
        notes.append(f"{cut:,} of them were cut to the model's limit of {most} tokens.")
    if start := decoder_start(model, len(lines)):
        notes.append(FIRST_TOKEN_NOTE)
    return dict(inputs) | start, tuple(notes)


def answers(lines: list[str], model: Any) -> Tensor:
    """The tokens of wanted answers, padded as Hugging Face's labels are."""
    tokens = _tokenizer(model)(lines, add_special_tokens=False, padding=True, padding_side="right")
    return torch.tensor(tokens.input_ids).where(torch.tensor(tokens.attention_mask) == 1, UNLABELLED)


def decoder_start(model: Any, rows: int) -> dict[str, Tensor]:
    """What an encoder-decoder needs beside its inputs to begin an answer. A classifier makes its own."""
    if not (model.config.is_encoder_decoder and (model.can_generate() or model.base_model is model)):
        return {}
    declared = model.generation_config if model.can_generate() else model.config
    token = getattr(declared, "decoder_start_token_id", None)
    return {} if token is None else {"decoder_input_ids": torch.full((rows, 1), token)}


def image_processor(model: Any) -> Any:
    """What resizes and normalises an image as a model expects."""
    with _transformers(f"the image processor of {model.name_or_path!r}") as transformers:
        return transformers.AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)


def _prompts(lines: list[str], tokenizer: Any) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """None is cut, since the answer goes on from its end."""
    if is_chat := bool(tokenizer.chat_template):
        chats = [[{"role": "user", "content": line}] for line in lines]
        lines = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    encoded = tokenizer(lines, add_special_tokens=not is_chat, return_token_type_ids=False, verbose=False)
    longest = max(map(len, encoded.input_ids))
    require_memory(f"{len(lines):,} padded lines", 100 * len(lines) * longest)
    notes = [f"Each of the {len(lines):,} texts is one prompt, padded to {longest} tokens."]
    if is_chat:
        notes.append("Each is a user's message in the tokenizer's chat template.")
    return dict(tokenizer.pad(encoded, padding_side="right", return_tensors="pt")), tuple(notes)


def _tokenizer(model: Any) -> Any:
    with _transformers(f"the tokenizer of {model.name_or_path!r}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"There is no tokenizer in {model.name_or_path}.")
    if tokenizer.pad_token is None:
        declared = getattr(model.config, "pad_token_id", None)
        tokenizer.pad_token_id = declared if declared in range(len(tokenizer)) else tokenizer.eos_token_id
    return tokenizer


def _lacks_padding(model: Any) -> bool:
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    return is_classifier and getattr(model.config.get_text_config(), "pad_token_id", None) is None


def _declared_class(config: Any) -> str | None:
    if config.architectures:
        return str(config.architectures[0])
    if config.model_type == "timm_wrapper":  # timm's files give a number of classes in place of a class.
        return "TimmWrapperForImageClassification" if config.num_labels else "TimmWrapperModel"
    return None


def _model_class(transformers: Any, name: str) -> Any:
    kind = getattr(transformers, name, None)
    if name != "AutoModel" and not (
        isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ):
        raise ValueError(f"transformers has no model {name!r}; build it in a function, and name that")
    return kind


@contextmanager
def _transformers(what: str) -> Iterator[Any]:
    if not find_spec("transformers"):
        raise InputError("Hugging Face models need Outlast's `transformers` extra.")
    import transformers

    try:
        yield transformers
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot load {what}: {' '.join(str(error).split())}") from error
