"""A tree of modules as JSON values and tensors, and back.

A description can name only PyTorch's layers and operators, torchao's tensors and Outlast's modules. Any other
module is taken from a model that the caller built (or a Hugging Face configuration), and then filled in.
"""

import importlib
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from outlast.copying import copied
from outlast.crossbars.layers import connect, plain_class
from outlast.errors import InputError, listing
from outlast.files import hub
from outlast.files.dataset import SCHEMA_ATTRIBUTE
from outlast.files.exported.program import Routine
from outlast.files.exported.steps import ByRow, Input, Layout, PerRow, Step, Value
from outlast.files.fx_graphs import graph_of, is_export_machinery, routine_of
from outlast.files.packed import FORMS, inner_tensors, is_packed, is_torchao_tensor
from outlast.hardening.clamps import guards_of
from outlast.modules import is_altered

_QUANTISED = "torch.ao.nn."
_TRUSTED = ("torch.nn.modules.", _QUANTISED, "outlast.")
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "list": list, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}
_RECORDS: dict[str, type] = {
    kind.__name__: kind for kind in (ByRow, Input, Layout, PerRow, Routine, Step, Value)
}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONTENTS = ("training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
# The libraries' own bookkeeping, which changes between their versions.
_BOOKKEEPING = frozenset(vars(nn.Module())).difference(_CONTENTS) | {
    "_flat_weight_refs",
    "_compiled_call_impl",
    "extra_repr",
    hub.CAPTURING_FLAG,
}


class _OpaqueError(Exception):
    """A value that JSON cannot describe."""


def unsavable(model: nn.Module) -> list[str]:
    """The entries of a state dict that no file can hold."""
    own = set(map(id, (*model.parameters(), *model.buffers())))

    def is_savable(name: str, value: Any) -> bool:
        if id(value) in own:
            return _is_plain(value) or is_packed(value)
        # PyTorch's quantised layers make their entries from attributes, which are saved instead.
        holder = modules.get(name.rpartition(".")[0])
        parts = vars(holder).values() if type(holder).__module__.startswith(_QUANTISED) else None
        return parts is not None and all(is_packed(p) for p in parts if isinstance(p, torch.ScriptObject))

    modules = dict(model.named_modules(remove_duplicate=False))
    return [name for name, value in model.state_dict(keep_vars=True).items() if not is_savable(name, value)]


class ArchitectureWriter:
    """Describes a model, and collects its `tensors` under their state-dict names."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.tensors: dict[str, Tensor] = {}
        named = [*model.named_parameters(), *model.named_buffers()]
        for name, tensor in named:  # The list grows, so tensors within those within are found too.
            if is_torchao_tensor(tensor):
                named += [(f"{name}.{part}", each) for part, each in inner_tensors(tensor).items()]
        self._tensor_names = {id(tensor): name for name, tensor in reversed(named)}
        self._parts: list[Any] = []  # Kept alive, so that their ids stay theirs.
        self._module_names = {id(module): name for name, module in model.named_modules()}
        self._storages: set[int] = set()
        if packed := unsavable(model):
            raise InputError(f"Cannot save {listing(packed, 5)}: they are sparse, opaque or hold no values.")

    def describe(self) -> dict[str, Any]:
        """Every module by name, parents first."""
        return {name: self._module(module) for name, module in self._model.named_modules()}

    def _module(self, module: nn.Module) -> dict[str, Any]:
        if is_export_machinery(module):
            return self._module(nn.Module().train(module.training))
        if not _hooks(module) and not _has_own_forward(module) and (routine := routine_of(module)):
            return self._graph_module(module, routine)
        kind, attributes = plain_class(module), {}
        is_whole = _trusted_class(kind.__module__, kind.__name__) is kind and not _hooks(module)
        for name, value in vars(module).items():
            try:
                if name not in _BOOKKEEPING and not _is_protection(value, module):
                    attributes[name] = self._value(value)
            except _OpaqueError:
                is_whole = False
        described = {"class": kind.__name__, "attributes": attributes}
        if hub.is_pretrained(module) and not any(map(_has_own_forward, module.modules())):
            described["transformers"] = hub.recipe(module)
        return described | ({"from": kind.__module__} if is_whole else {"hooks": _hooks(module)})

    def _graph_module(self, module: nn.Module, routine: Routine) -> dict[str, Any]:
        kept = {*_CONTENTS, *routine.held.values(), SCHEMA_ATTRIBUTE}
        attributes = {name: self._value(value) for name, value in vars(module).items() if name in kept}
        return {"class": type(module).__name__, "attributes": attributes, "graph": self._value(routine)}

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind in (type(None), bool, int, float, str):
            return value
        if kind in _COLLECTIONS.values():
            items = sorted(value, key=repr) if kind is set else value
            return [kind.__name__, [self._value(item) for item in items]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [[self._value(key), self._value(item)] for key, item in value.items()]]
        if kind in _RECORDS.values():
            return [kind.__name__, {name: self._value(item) for name, item in vars(value).items()}]
        if kind in _CONSTANTS:
            return [kind.__name__, str(value).removeprefix("torch.")]
        if kind is torch.device and value.type == "cpu":
            return ["device", "cpu"]
        if _is_plain(value):
            return ["tensor", [self._tensor(value), kind is nn.Parameter, value.requires_grad]]
        if id(value) in self._module_names:
            return ["module", self._module_names[id(value)]]
        if callable(value) and _function(getattr(value, "__name__", "")) is value:
            return ["function", value.__name__]
        return self._packed(value)

    def _packed(self, value: Any) -> Any:
        for name, form in FORMS.items():
            if form.fits(value):
                self._parts.append(parts := form.parts(value))
                return [name, [self._value(part) for part in parts]]
        raise _OpaqueError

    def _tensor(self, tensor: Tensor) -> str:
        name = self._tensor_names.setdefault(id(tensor), f"attribute {len(self._tensor_names)}")
        if name not in self.tensors:
            values = tensor.detach().cpu().contiguous()
            storage = values.untyped_storage().data_ptr()
            self.tensors[name] = values.clone() if storage in self._storages else values
            self._storages.add(storage)
        return name


class ArchitectureReader:
    """Builds a described model from its tensors, and from `like` where the description is not enough."""

    def __init__(self, tensors: dict[str, Tensor], like: nn.Module | None) -> None:
        self._tensors, self._spares = tensors, _Spares(like)
        self._modules: dict[str, nn.Module] = {}
        # The user's code may hold on to a spare's layers and tensors, so those are filled, and not replaced.
        self._homes: dict[str, Tensor] = {}
        self._packed: dict[str, Any] = {}  # By description, so that tied weights stay one object.

    def build(self, description: dict[str, Any]) -> nn.Module:
        """The model."""
        scopes = {"": self._spares}
        for name, described in description.items():
            spares = scopes[name.rpartition(".")[0]]
            if "transformers" in described and spares is self._spares and described["class"] not in spares:
                spares = _Spares(hub.rebuilt(described["transformers"]))
            scopes[name] = spares
            parent, _, key = name.rpartition(".")
            held = self._modules[parent]._modules.get(key) if name else None
            self._modules[name] = _blank(name, described, spares, held)
        self._homes = dict(_plain_tensors(self._modules))
        for name, described in description.items():
            module = self._modules[name]
            state = {key: self._value(value) for key, value in described["attributes"].items()}
            vars(module).update(state)
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
        for name, described in description.items():
            if isinstance(module := self._modules[name], fx.GraphModule) and "graph" in described:
                module.graph = graph_of(self._value(described["graph"]), module)
        connect(self._modules[""])
        return self._modules[""]

    def _value(self, described: Any) -> Any:
        match described:
            case None | bool() | int() | float() | str():
                return described
            case [kind, items] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind]([self._value(item) for item in items])
            case [kind, pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]((self._value(key), self._value(item)) for key, item in pairs)
        return self._object(described)

    def _object(self, described: Any) -> Any:
        match described:
            case [kind, fields] if kind in _RECORDS:
                return _RECORDS[kind](**{name: self._value(item) for name, item in fields.items()})
            case ["dtype" | "layout" | "memory_format", name] if type(vars(torch).get(name)) in _CONSTANTS:
                return vars(torch)[name]
            case ["device", "cpu"]:
                return torch.device("cpu")
            case [kind, parts] if kind in FORMS:
                if (key := repr(described)) not in self._packed:
                    self._packed[key] = FORMS[kind].build(*map(self._value, parts))
                return self._packed[key]
            case ["tensor", [name, is_parameter, requires_grad]]:
                return self._tensor(name, is_parameter, requires_grad)
            case ["module", name]:
                return self._modules[name]
            case ["function", name] if _function(name):
                return _function(name)
        raise ValueError(f"unknown value {described!r:.80}")

    def _tensor(self, name: str, is_parameter: bool, requires_grad: bool) -> Tensor:
        tensor, home = self._tensors[name], self._homes.pop(name, None)
        if home is not None and isinstance(home, nn.Parameter) == is_parameter:
            home.requires_grad_(False).data = tensor
            tensor = home.requires_grad_(is_parameter and requires_grad)
        elif is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad)
        self._tensors[name] = tensor
        return tensor


class _Spares:
    """The modules of a model, handed out in order by class, from as many copies as a cluster needs."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._originals = _by_class(model)
        self._copies: list[dict[str, list[nn.Module]]] = []
        self._taken: Counter[str] = Counter()

    def __contains__(self, kind: str) -> bool:
        return kind in self._originals

    def skip(self, kind: str) -> None:
        self._taken[kind] += 1

    def take(self, kind: str) -> nn.Module | None:
        if self._model is None or kind not in self._originals:
            return None
        turn, place = divmod(self._taken[kind], len(self._originals[kind]))
        self.skip(kind)
        while len(self._copies) <= turn:
            self._copies.append(_by_class(copied(self._model)))
        return self._copies[turn][kind][place]


def _plain_tensors(modules: dict[str, nn.Module]) -> Iterable[tuple[str, Tensor]]:
    """The modules' own tensors in main memory, each under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules.items():
        for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
            if _is_plain(tensor) and tensor.is_cpu:
                found.setdefault(id(tensor), (name, tensor))
    return found.values()


def _by_class(model: nn.Module | None) -> dict[str, list[nn.Module]]:
    found: dict[str, list[nn.Module]] = {}
    for module in model.modules() if model is not None else ():
        found.setdefault(type(module).__name__, []).append(module)
    return found


def _blank(name: str, described: dict[str, Any], spares: _Spares, held: nn.Module | None) -> nn.Module:
    """The module to fill in. `held` is what its parent, if that is a spare, has in its place."""
    if "graph" in described:
        spares.skip(described["class"])
        return fx.GraphModule(nn.Module(), fx.Graph())
    if "from" in described:
        if (kind := _trusted_class(described["from"], described["class"])) is None:
            raise ValueError(f"{described['from']}.{described['class']} is no module of PyTorch or Outlast")
        spares.skip(described["class"])
        if held is not None and type(held) is kind and not is_altered(held):
            return held
        blank = kind.__new__(kind)
        nn.Module.__init__(blank)
        return blank
    spare = spares.take(described["class"])
    if spare is None or _hooks(spare) != described["hooks"]:
        raise InputError(
            f"{name or 'The saved model'} is a {described['class']} with your own code, which a file never "
            "holds. Name the code that builds it: outlast.load(path, like=model), "
            "or --model file.py:function --weights PATH."
        )
    return spare


def _trusted_class(module: str, name: str) -> type[nn.Module] | None:
    if not module.startswith(_TRUSTED) or "__" in module:
        return None
    kind = getattr(importlib.import_module(module), name, None)
    is_own = isinstance(kind, type) and issubclass(kind, nn.Module) and kind.__module__ == module
    return kind if is_own else None


def _function(name: str) -> Any:
    """The function of that name in torch.nn.functional, if it is one of those that compute on tensors."""
    found = vars(F).get(name)
    return found if callable(found) and found in torch.overrides.get_testing_overrides() else None


def _hooks(module: nn.Module) -> int:
    """The number of the user's own hooks."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return sum(not (hub.is_capturing_hook(hook) or is_export_machinery(hook)) for hook in hooks) - len(
        guards_of(module)
    )


def _has_own_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and not _is_protection(module.forward, module)


def _is_protection(value: Any, module: nn.Module) -> bool:
    """Whether this is what hardening puts around a class's `forward`, which it describes by itself."""
    wrapped = getattr(getattr(value, "__wrapped__", None), "__func__", None)
    return wrapped is type(module).forward and type(value).__module__.startswith("outlast.hardening")


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized)
