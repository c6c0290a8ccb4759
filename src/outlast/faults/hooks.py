"""Hooks that leave nothing behind: not in the process, and not in copies of a model."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class InertInCopies:
    """A module hook that is inert in copies and pickles, so that those are plain snapshots."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return InertInCopies, ()


def on_output(module: nn.Module, hook: Callable[..., Any]) -> RemovableHandle:
    """Register a forward hook that puts faults in, ahead of the detectors that are to see them."""
    handle = module.register_forward_hook(hook)
    for key in [key for key, each in module._forward_hooks.items() if getattr(each, "looks_last", False)]:
        module._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]
    return handle


class GlobalHook:
    """Registers `hook` at the first `acquire`, and removes it at the last `release`.

    A step walks PyTorch's table of global hooks with no lock, and raises if the table changes before the walk
    reaches its last hook. A table of one hook is safe to change at any time, so all users share one.
    """

    def __init__(self, register: Callable[[Any], RemovableHandle], hook: Callable[..., Any]) -> None:
        self._register, self._hook = register, hook
        self._users = 0
        self._handle: RemovableHandle | None = None
        self._lock = threading.RLock()  # The garbage collector may call `release` in a thread that holds it.

    def acquire(self) -> None:
        """Have the hook in place until a matching `release`."""
        with self._lock:
            self._users += 1
            if self._handle is None:
                self._handle = self._register(self._hook)

    def release(self, *, from_finalizer: bool = False) -> None:
        """If a step may be walking other people's hooks, ours stays idle among them until a later release."""
        with self._lock:
            self._users -= 1
            if self._users or self._handle is None:
                return
            may_be_stepping = from_finalizer or threading.active_count() > 1
            if not may_be_stepping or len(self._handle.hooks_dict_ref() or ()) == 1:
                self._handle.remove()
                self._handle = None
