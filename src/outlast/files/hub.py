"""Hugging Face models and their preprocessing. Code that comes with a model is never run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast.capacity import require_memory
from outlast.errors import InputError, listing


def load(name: str) -> nn.Module:
    """A model from the hub or a folder, with the head that it was saved with."""
    with _transformers(f"the model {name!r}") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _model_class(transformers, (config.architectures or ["AutoModel"])[0])
        model, report = kind.from_pretrained(
            name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise InputError(f"{name} has no weights for {listing(sorted(missing))}, which would be random.")
    return cast(nn.Module, model)


def origin(model: nn.Module | None) -> Any:
    """The outermost Hugging Face model in a model, or None."""
    return None if model is None else next(filter(is_pretrained, model.modules()), None)


def is_pretrained(module: nn.Module) -> bool:
    """Whether a module is a Hugging Face model, without importing that library."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "save_pretrained")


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


def tokenized(lines: list[str], model: Any) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Padded tokens for a model, and notes on how they were made."""
    with _transformers(f"the tokenizer of {model.name_or_path!r}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"There is no tokenizer in {model.name_or_path}.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20))
    lengths = [len(tokens) for tokens in tokenizer(lines, verbose=False)["input_ids"]]
    require_memory(f"{len(lines):,} padded lines", 100 * len(lines) * min(most, max(lengths)))
    inputs = tokenizer(
        lines, padding=True, padding_side="right", truncation=True, max_length=most, return_tensors="pt"
    )
    notes = [f"Each of the {len(lines):,} texts is one input, padded to {min(most, max(lengths))} tokens."]
    if cut := sum(length > most for length in lengths):
        notes.append(f"{cut:,} of them were cut to the model's limit of {most} tokens.")
    return dict(inputs), tuple(notes)


def image_reader(model: Any) -> Callable[[Any], NDArray[Any]]:
    """The function that resizes and normalises an image as a model expects."""
    with _transformers(f"the image processor of {model.name_or_path!r}") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=False
        )
    return lambda image: processor(image.convert("RGB"), return_tensors="pt")["pixel_values"][0].numpy()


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
