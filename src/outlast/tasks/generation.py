"""The text that a language model writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast import batches
from outlast.batches import Batch
from outlast.cluster.cluster import first_member
from outlast.errors import InputError, require_count
from outlast.heads import finite_rows
from outlast.modules import forward
from outlast.tasks.task import Task
from outlast.tasks.writing import ENDED, can_write, in_one_pass, write

# A text loops if it ends in the same few tokens, over and over.
_LONGEST_LOOP, _TURNS, _SHORTEST_STRETCH = 8, 3, 12


@dataclass(frozen=True, kw_only=True)
class Generation(Task):
    """A language model's greedy answers to prompts, scored by the share that are right.

    The model is a Hugging Face decoder or encoder-decoder, a `Cluster` of them, or a module that holds one
    and returns what it generates. Targets are the tokens of the wanted answers, padded with -100.

    Args:
        tokens: The most that an answer may have. It stops earlier where the model's `generate` would.
        check: `check(answer, wanted) -> bool`, on two strings: whether the answer will do. `wanted` is the
            target, or the healthy model's answer. By default the two must be the same.
        tokenizer: What turns tokens into text. By default the one saved with the model; if there is none,
            the text is the tokens' numbers.
        metric: Your own score: `f(tokens, targets) -> float`, where higher is better.

    >>> import outlast
    >>> task = outlast.Generation(tokens=8, check=lambda answer, wanted: wanted in answer)
    """

    tokens: int = 48
    check: Callable[[str, str], bool] | None = None
    tokenizer: Any = field(default=None, repr=False)
    _origin: str = field(init=False, repr=False, default="")  # Where the model was loaded from.

    kinds: ClassVar[Mapping[str, str]] = {"diverged": "Text differs", "looping": "Text ends in a new loop"}

    def __post_init__(self) -> None:
        require_count("tokens", self.tokens)
        if not (self.check is None or callable(self.check)):
            raise InputError(f"`check` must be a function of two strings; got {self.check!r}.")
        super().__post_init__()

    def spelling_as(self, model: nn.Module) -> Self:
        """The task, knowing where to find the model's tokenizer."""
        writer: Any = next(filter(can_write, model.modules()), None)
        return self if writer is None else self.replaced(_origin=writer.name_or_path)

    def run(self, model: Any, inputs: Batch) -> Tensor:
        if can_write(first_member(model)):
            return write(model, inputs, self.tokens)
        # In a batch, a row's padding would depend on how long the others' answers are.
        rows = (batches.take(inputs, slice(row, row + 1)) for row in range(batches.count(inputs)))
        return torch.cat([self._padded(_after_prompt(forward(model, row), row)) for row in rows])

    def outline(self, model: Any, inputs: Batch, in_full: bool = False) -> Tensor:
        if not can_write(first_member(model)):
            return self.run(model, inputs)
        return in_one_pass(model, inputs, self.tokens, self.tokens if in_full else 1)

    def changed(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        return self._fails(faulty, healthy, self.check)

    def differences(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        """The first token that differs, counted from 1, and whether the faulty text has a loop of its own."""
        differs, first = (healthy != faulty).max(1)
        last = faulty.gather(1, (faulty != ENDED).sum(1, keepdim=True).clamp(min=1) - 1)
        is_old = loops(healthy) & (healthy == last).any(1)  # A small model loops by itself.
        return torch.stack([differs * (first + 1), loops(faulty) & ~is_old], 1)

    def shown(self, inputs: Batch, healthy: Tensor, faulty: Tensor) -> dict[str, str | bytes]:
        first, is_looping = self.differences(healthy, faulty)[0].tolist()
        if not first:  # Alone, a row may break a tie otherwise than in its batch.
            return {}
        ending = ", ending in NaN" if faulty.isnan().any() else ", ending in a loop" * is_looping
        prompt = inputs.get("input_ids") if isinstance(inputs, dict) else inputs
        if isinstance(inputs, dict) and are_tokens(prompt) and "attention_mask" in inputs:
            prompt = prompt.where(inputs["attention_mask"] != 0, ENDED)
        cells = {"Prompt": prompt} if are_tokens(prompt) else {}
        cells |= {"Healthy": healthy, f"With the fault: differs from token {first}{ending}": faulty}
        return {heading: self.text(tokens[0]).replace("\n", "↵") for heading, tokens in cells.items()}

    def errors(self, answers: Tensor, targets: Tensor) -> Tensor:
        """A target's text is what counts: a tokenizer may split it otherwise than the model does."""
        return self._fails(answers, targets, self.check or _is_same_text).float()

    @property
    def changed_if(self) -> str:
        differs = f"its greedy text of up to {self.tokens:,} tokens differs"
        return differs if self.check is None else f"{differs}, and the check does not accept it"

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Tensor:
        if labels is None:
            return outputs
        if not are_tokens(labels):
            raise InputError("The targets of Generation are tokens, as [rows, length], padded with -100.")
        if (labels[:, self.tokens :] != ENDED).any():
            raise InputError(f"A target is longer than the {self.tokens} tokens that an answer may have.")
        return self._padded(labels)

    @property
    def reads_labels(self) -> bool:
        return True

    def text(self, tokens: Tensor) -> str:
        """One row of tokens as a string, up to its end or to a NaN."""
        numbers = tokens[tokens >= 0].long().tolist()
        if (tokenizer := self.tokenizer or _saved_tokenizer(self._origin)) is None:
            return " ".join(map(str, numbers))
        return str(tokenizer.decode(numbers, skip_special_tokens=True))

    def _fails(self, answers: Tensor, wanted: Tensor, check: Callable[[str, str], bool] | None) -> Tensor:
        fails = (answers != wanted).any(1)
        if check is not None:
            for row in (fails & finite_rows(answers)).nonzero()[:, 0].tolist():
                fails[row] = not check(self.text(answers[row]), self.text(wanted[row]))
        return fails

    def _padded(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens.float(), (0, self.tokens - tokens.shape[1]), value=ENDED)


def are_tokens(values: Any) -> TypeGuard[Tensor]:
    """Whether these are rows of whole numbers."""
    return isinstance(values, Tensor) and values.ndim == 2 and not values.is_floating_point()


def loops(answers: Tensor) -> Tensor:
    """For each row, whether it ends in a loop."""
    places = (
        (answers != ENDED).sum(1, keepdim=True) - 1 - torch.arange(_LONGEST_LOOP * _TURNS).to(answers.device)
    )
    backwards = answers.gather(1, places.clamp(min=0)).where(places >= 0, torch.nan)
    found = torch.zeros_like(answers[:, 0], dtype=torch.bool)
    for period in range(1, _LONGEST_LOOP + 1):
        stretch = backwards[:, : max(period * _TURNS, _SHORTEST_STRETCH)]
        found |= (stretch[:, period:] == stretch[:, :-period]).all(1)
    return found


def _is_same_text(answer: str, wanted: str) -> bool:
    return answer.strip() == wanted.strip()


def _after_prompt(tokens: Any, row: Batch) -> Tensor:
    """`generate` gives a decoder's answer after its prompt."""
    if not are_tokens(tokens):
        raise InputError(
            "Generation needs a Hugging Face model that generates, or a module that returns tokens."
        )
    prompt = row["input_ids"] if isinstance(row, dict) and "input_ids" in row else batches.tensors(row)[0]
    has_prompt = are_tokens(prompt) and torch.equal(tokens[:, : prompt.shape[1]], prompt)
    answer: Tensor = tokens[:, prompt.shape[1] * has_prompt :]
    return answer


@cache
def _saved_tokenizer(origin: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(origin, trust_remote_code=False) if origin else None
    except OSError, ValueError:
        return None
    return tokenizer if tokenizer and len(tokenizer) > len(tokenizer.all_special_tokens) else None
