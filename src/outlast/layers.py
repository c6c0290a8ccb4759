"""Running a plain chain of layers without `Module.__call__`, which takes as long as a small layer itself."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_own_hooks = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = (
    hooks._global_forward_hooks,
    hooks._global_forward_pre_hooks,
    hooks._global_backward_hooks,
    hooks._global_backward_pre_hooks,
)


def is_traced() -> bool:
    """Whether the running code is being recorded as a graph, and so must not branch on values."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def is_altered(module: nn.Module) -> bool:
    """Whether hooks or a `forward` of its own make a module do more than its class says."""
    return any(_own_hooks(own := module.__dict__)) or "forward" in own


def is_stock(module: nn.Module) -> bool:
    """Whether a module is one of PyTorch's own layers, as it comes."""
    return type(module).__module__.startswith("torch.nn.modules.") and not is_altered(module)


def run(model: Any, x: Any) -> Any:
    """`model(x)`, bit for bit."""
    if type(model) is not nn.Sequential or type(x) is not Tensor or any(_GLOBAL_HOOKS) or is_traced():
        return model(x)
    if is_altered(model) or "_compiled_call_impl" in model.__dict__:
        return model(x)
    is_scratch = False  # Whether nothing else can hold `x`.
    layers: Iterable[Any] = model._modules.values()
    for layer in layers:
        kind = type(layer)
        if kind is nn.Linear and len(own := layer._parameters) == 2 and not is_altered(layer):
            x, is_scratch = F.linear(x, own["weight"], own["bias"]), not torch.is_grad_enabled()
        elif kind is nn.ReLU and is_scratch and not is_altered(layer):
            x = x.relu_()
        else:
            x, is_scratch = layer(x), False
    return x
