"""PyTorch's AdamW and SGD without their classes, whose first use imports the compiler and takes a second."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
_SGD: dict[str, Any] = {"foreach": False, "dampening": 0, "nesterov": False, "maximize": False}
_STEPS_PER_FLUSH, _NEGLIGIBLE = 256, 1e-25
_ONE = torch.ones((), device="cpu")  # A Python number would be made a tensor again for each parameter.


class Lean(torch.optim.Optimizer):
    """An optimiser of one group, which step hooks see as they see any other."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Move the parameters that have gradients."""
        with torch.no_grad():
            self.descend()

    def descend(self) -> None:
        """`step`, unseen by hooks and the profiler, which take longer than a small network's update."""
        settings = dict(self.param_groups[0])
        self._update([each for each in settings.pop("params") if each.grad is not None], settings)

    def _update(self, parameters: list[Any], settings: dict[str, Any]) -> None:
        raise NotImplementedError


class LeanAdam(Lean):
    """AdamW, fused. It takes `lr` and `weight_decay`, and works in float32 at least."""

    def _update(self, parameters: list[Any], settings: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for parameter in parameters:
            if _is_fusable(parameter):
                alike[parameter.device, parameter.dtype].append(parameter)
            else:
                self._update_through_copy(parameter, settings)
        for group in alike.values():
            self._fuse(group, group, settings)
        self.defaults["calls"] = calls = self.defaults.get("calls", 0) + 1
        if calls % _STEPS_PER_FLUSH == 0:
            self._flush()

    def _flush(self) -> None:
        """Where no gradient comes, as at a dead link, averages decay into denormals, at half the speed."""
        for state in filter(None, self.state.values()):
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = state[name].hardshrink(_NEGLIGIBLE)

    def _update_through_copy(self, parameter: Tensor, settings: dict[str, Any]) -> None:
        """What a 16-bit weight is too coarse to take of a step is carried over to the next."""
        wide = _fusable(parameter).add_(self.state[parameter].get("carry", 0))
        self._fuse([parameter], [wide], settings)
        parameter.copy_(wide)
        if wide.dtype != parameter.dtype:
            self.state[parameter]["carry"] = wide.sub_(parameter).nan_to_num_(0, 0, 0)

    def _fuse(self, parameters: list[Any], weights: list[Tensor], settings: dict[str, Any]) -> None:
        gradients = [_fusable(each.grad) for each in parameters]
        states = [self.state[each] for each in parameters]
        for state, weight in zip(states, weights, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        steps, means, powers = ([each[name] for each in states] for name in ("step", "exp_avg", "exp_avg_sq"))
        torch._foreach_add_(steps, _ONE, alpha=1)
        torch._fused_adamw_(weights, gradients, means, powers, [], steps, **_ADAMW, **settings)


class LeanSGD(Lean):
    """SGD. It takes `lr`, `momentum` and `weight_decay`."""

    def _update(self, parameters: list[Any], settings: dict[str, Any]) -> None:
        velocities = [self.state[each].get("momentum_buffer") for each in parameters]
        sgd(parameters, [each.grad.to_dense() for each in parameters], velocities, **_SGD, **settings)
        if settings["momentum"]:
            for parameter, velocity in zip(parameters, velocities, strict=True):
                self.state[parameter]["momentum_buffer"] = velocity


def _is_fusable(tensor: Tensor) -> bool:
    """The fused kernel walks through memory whatever the strides, and Adam's squares underflow in 16 bits."""
    return tensor.itemsize >= 4 and tensor.is_contiguous()


def _fusable(tensor: Tensor) -> Tensor:
    if _is_fusable(tensor):
        return tensor
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
