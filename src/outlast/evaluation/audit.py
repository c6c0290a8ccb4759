"""Seeing which tensors a model's operators use."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from outlast.evaluation.tensors import memory_of, tensors_in


class Watcher(TorchDispatchMode):
    """Sees each operator that runs on plain tensors. A wrapper, such as torchao's, first unwraps itself."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        return self.see(op, args, kwargs or {})

    def see(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator."""
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it. `evaluating` does that job.


class Audit(Watcher):
    """Notes the tensors that operators use, and stops short of the first write to `protected` memory."""

    def __init__(self, protected: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.objects: set[int] = set()
        self.memories: set[int] = set()
        self.wrote, self.made_bytes = False, 0
        self._protected = protected

    def see(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        used = tensors_in([args, list(kwargs.values())])
        self.objects.update(map(id, used))
        self.memories.update(map(memory_of, used))
        if not self._protected.isdisjoint(map(memory_of, written_by(op, args, kwargs))):
            self.wrote = True
            raise PermissionError("The tensor is borrowed.")
        result = op(*args, **kwargs)
        if not op.is_view:
            self.made_bytes += sum(each.numel() * each.itemsize for each in tensors_in(result))
        return result


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes."""
    if not op._schema.is_mutable:
        return []
    formal = op._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(argument.name) for argument in formal if argument.is_write])
