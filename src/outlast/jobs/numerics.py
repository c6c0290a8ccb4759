"""PyTorch's global settings that change what a model computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch

_CUDA_PRECISIONS = "cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"
_BACKEND_FLAGS = (
    *_CUDA_PRECISIONS,
    "cudnn.enabled",
    "cudnn.deterministic",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "mkldnn.enabled",
    "quantized.engine",
)


@dataclass(frozen=True)
class Numerics:
    """The caller's settings, which its workers adopt and its kept results are filed under."""

    autocast: dict[str, torch.dtype]
    default_dtype: torch.dtype
    backend_flags: dict[str, object]

    @classmethod
    def current(cls) -> Numerics:
        """The settings of this thread."""
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
        return cls(
            {device: torch.get_autocast_dtype(device) for device in devices},
            torch.get_default_dtype(),
            {path: getattr(*_flag(path)) for path in _BACKEND_FLAGS},
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """These settings, for the length of a block."""
        before = Numerics.current()
        with ExitStack() as undo:
            for device, dtype in self.autocast.items():
                undo.enter_context(torch.autocast(device, dtype))
                torch.clear_autocast_cache()  # An outer block would keep an earlier task's weights.
            if self.default_dtype != before.default_dtype:
                undo.callback(torch.set_default_dtype, before.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            for path, value in self.backend_flags.items() - before.backend_flags.items():
                undo.callback(setattr, *_flag(path), before.backend_flags[path])
                setattr(*_flag(path), value)
            yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU's TF32 rounds differently at each size of batch, by enough to pass for the effect of a fault."""
    flags = dict.fromkeys(_CUDA_PRECISIONS if torch.cuda.is_initialized() else (), "ieee")
    with replace(Numerics.current(), backend_flags={**flags}).applied():
        yield


def _flag(path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return reduce(getattr, owners, torch.backends), name
