"""What tells one function, class or module from another.

A library's counts by its name and release. The user's counts as it is loaded, and not by its text: a notebook
may have none, and a file may have changed since it ran.
"""

import dis
import site
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # New in Python 3.15.
_METHODS = (FunctionType, staticmethod, classmethod, property)


def parts_of_code(code: type | FunctionType | CodeType | ModuleType) -> object:
    """The values that decide what this code does."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_exceptiontable
    release = _release(_home(code))
    if isinstance(code, ModuleType):
        return release or (code.__name__, (path := _file(code)) and path.read_bytes())
    if isinstance(code, type):
        return code.__name__, code.__bases__, release or _attributes(code)
    closure = [_contents(cell) for cell in code.__closure__ or ()]
    if release:
        return code.__qualname__, release, closure
    return code.__code__, code.__defaults__, code.__kwdefaults__, vars(code), closure, _globals_read(code)


def is_users_code(value: object) -> bool:
    """Whether this is a function, class or module from outside Python, Outlast and the installed packages."""
    return isinstance(value, type | FunctionType | ModuleType) and not _release(_home(value))


def resolved(value: Any) -> Any:
    """What a name bound by `lazy import` stands for, or None if that is not installed."""
    with suppress(ImportError):
        return value.resolve() if isinstance(value, LAZY_IMPORT) else value
    return None


def _home(code: type | FunctionType | ModuleType) -> str:
    if isinstance(code, FunctionType):  # A wrapper borrows the `__module__` of what it wraps.
        return str(code.__globals__.get("__name__"))
    return code.__name__ if isinstance(code, ModuleType) else str(code.__module__)


@cache
def _release(module: str) -> str | None:
    """The name and version of a library's module, or its text if it has no version. None for the user's."""
    name = module.partition(".")[0]
    if name == "__main__":  # In a worker, this is a library's program.
        return None
    if name == "outlast" or name in sys.stdlib_module_names:
        return module
    package = sys.modules.get(name)
    path = _file(sys.modules.get(module)) or _file(package)
    if not path or not any(map(path.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
        return None
    version = str(getattr(package, "__dict__", {}).get("__version__", "")).partition("+")[0]
    return f"{module} {version or sha256(path.read_bytes()).hexdigest()}"


def _file(module: ModuleType | None) -> Path | None:
    path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    return path if path.is_file() else None


def _attributes(cls: type) -> list[tuple[str, object]]:
    """What a class adds to its bases, less Python's entries, which hold line numbers or appear with use."""
    inherited = {(name, id(value)) for base in cls.__bases__ for name, value in vars(base).items()}
    return [
        (name, value)
        for name, value in sorted(vars(cls).items())
        if (name, id(value)) not in inherited
        if not name.startswith(("__", "_abc_")) or (isinstance(value, _METHODS) and "annotate" not in name)
    ]


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # A variable that was never set.
        return cell.cell_contents
    return None


def _globals_read(function: FunctionType) -> list[object]:
    """With what the function names in the user's modules. A global that it assigns is state, and left out."""
    steps = list(_instructions(function.__code__))
    read, assigned, attributes = (
        {step.argval for step in steps if step.opname == operation}
        for operation in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_ATTR")
    )
    found = _looked_up(read - assigned, function.__globals__)
    for value in found:  # It grows, so as to follow `package.module.name`.
        if isinstance(value, ModuleType) and is_users_code(value):
            known = set(map(id, found))
            named = _looked_up(attributes, vars(value))
            found += [each for each in named if not isinstance(each, ModuleType) or id(each) not in known]
    return found


def _looked_up(names: set[str], scope: dict[str, object]) -> list[object]:
    return [resolved(scope[name]) for name in sorted(names) if name in scope]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
