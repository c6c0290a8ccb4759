"""The model that a spec names. Code runs only when the spec names it, and no file is unpickled."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from outlast.checksums import read_checked
from outlast.errors import InputError, listing
from outlast.files import hub, saved
from outlast.files.exported.reading import is_exported
from outlast.files.packed import is_torchao_tensor
from outlast.files.unpickling import tensors_only
from outlast.modules import seeded, set_mode

# Where training scripts tend to put the state dict in a checkpoint.
_NESTED = ("state_dict", "model_state_dict", "model")


def load_model(spec: str, weights: str | os.PathLike[str] | None = None) -> nn.Module:
    """A model in evaluation mode.

    Args:
        spec: `file.py:function`, `package.module:function`, `hf:NAME`, a Hugging Face folder, an ONNX or
            .pt2 file, or a file from `outlast.save`.
        weights: A safetensors file, a state dict, or a model saved from the same code.
    """
    with seeded(0):  # A function that initialises its own weights gives the same model every time.
        model = _build(spec)
    if weights is not None and saved.is_saved(Path(weights)):
        model = saved.load(weights, like=model)
    elif weights is not None:
        _assign(model, _read_weights(Path(weights)), Path(weights))
    for part in filter(hub.is_pretrained, model.modules()):
        hub.declare_padding(part)
    return set_mode(model, training=False)


def as_device(name: str) -> torch.device:
    """A device that this machine has."""
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


def _build(spec: str) -> nn.Module:
    path = Path(spec)
    if spec.startswith("hf:") or (path / "config.json").is_file():
        return hub.load(spec.removeprefix("hf:"))
    if is_exported(path) or saved.is_saved(path / saved.FILE_NAME if path.is_dir() else path):
        return saved.load(path)
    where, _, name = spec.rpartition(":")
    if where and name and not path.exists():
        return _from_code(where, name)
    if path.is_file() and path.suffix != ".py":
        raise InputError(
            f"{spec} does not describe a network. Name the code that builds it, and these weights: "
            f"--model file.py:function --weights {spec}"
        )
    raise InputError(
        f"{spec!r} names no model. Give file.py:function, package.module:function, hf:NAME, "
        "a Hugging Face folder, an .onnx or .pt2 file, or a file that Outlast saved."
    )


def _from_code(where: str, name: str) -> nn.Module:
    model = from_code(where, name, lambda found: found if isinstance(found, nn.Module) else found())
    if not isinstance(model, nn.Module):
        raise InputError(f"{where}:{name} gave {type(model).__name__}, which is not a torch.nn.Module.")
    return model


def from_code(where: str, name: str, use: Callable[[Any], Any] = lambda found: found) -> Any:
    """What `use` makes of something that a file or a module names."""
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"There is no file {where}.")
    try:
        with _importing_from(Path(where).resolve().parent if is_file else Path.cwd()):
            module = _run_file(Path(where)) if is_file else importlib.import_module(where)
            return use(reduce(getattr, name.split("."), module))
    except (Exception, SystemExit) as error:  # The user's own code, which may raise anything.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename.startswith(("<", __file__)) else f" at {frame.filename}:{frame.lineno}"
        raise InputError(f"{where}:{name} raised {type(error).__name__}{place}: {error}") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """A block in which a folder's modules come first, as under `python file.py` or `python -m module`.

    Afterwards they come last, so that Outlast and its libraries get their own `random` or `queue` back.
    """
    shadowed = {each.name for each in pkgutil.iter_modules([folder]) if _is_elsewhere(each.name, folder)}

    def take_out() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in shadowed]
        return {name: sys.modules.pop(name) for name in names}

    hidden = take_out()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))
        for module in take_out().values():
            module.__name__ += " (local)"  # So a worker is sent its code, and does not import its namesake.
        sys.modules.update(hidden)


def _is_elsewhere(name: str, folder: Path) -> bool:
    """Whether `import name` finds a file outside the folder. No file shadows what is built into Python."""
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if name == "__main__" or spec is None or not spec.has_location:
        return False
    file = Path(str(spec.origin))
    return (file.parent.parent if spec.submodule_search_locations else file.parent).resolve() != folder


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"outlast_model_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # Other machines do not have the file.
    return module


def _read_weights(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() == ".safetensors":
        return read_checked(path)[0]
    state = tensors_only(path, str(path))
    if isinstance(state, Mapping):
        state = next((state[key] for key in _NESTED if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InputError(f"{path} does not hold a state dict.")
    return state


def _assign(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):  # Left by torch.compile and DataParallel.
        if all(name.startswith(wrapper) and name not in own for name in state):
            state = _without_prefix(state, wrapper)
    try:
        # torchao's weights replace the model's own, so the code that builds it need not quantise it.
        replaces = any(map(is_torchao_tensor, state.values()))
        missing, unknown = model.load_state_dict(state, strict=False, assign=replaces)
    except KeyError as error:  # From a quantised layer, which looks its entries up unchecked.
        raise InputError(f"{path} does not fit the model. It lacks: {error.args[0]}.") from error
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model: {' '.join(str(error).split())}") from error
    # safetensors keeps one name for tied weights.
    loaded = {id(value) for name, value in own.items() if name not in missing}
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    if missing or unknown:
        raise InputError(
            f"{path} does not fit the model. It lacks: {listing(missing, 8) or 'nothing'}. "
            f"The model has no place for: {listing(unknown, 8) or 'nothing'}."
        )


def _without_prefix(state: Mapping[str, Tensor], prefix: str) -> Mapping[str, Tensor]:
    renamed = OrderedDict((name.removeprefix(prefix), value) for name, value in state.items())
    # Quantised layers choose how to read their entries by the versions that are recorded here.
    versions = getattr(state, "_metadata", {})
    vars(renamed)["_metadata"] = {
        f"{name}.".removeprefix(prefix)[:-1]: each for name, each in versions.items()
    }
    return renamed
