"""Reading an ONNX or .pt2 file as a module."""

import zipfile
import zlib
from importlib.util import find_spec
from pathlib import Path

from outlast.errors import InputError, is_out_of_memory, listing
from outlast.files.exported import onnx_graph, pt2_graph
from outlast.files.exported.assembly import assemble
from outlast.files.exported.program import Program
from outlast.files.exported.pt2_file import Archive
from outlast.files.exported.steps import Graph

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def is_exported(path: Path) -> bool:
    """Whether a file is for `read_exported`."""
    return path.suffix.lower() in _READERS and not path.is_dir()


def read_exported(path: Path) -> Program:
    """The model in a file, on the CPU. No code comes from the file."""
    try:
        return assemble(_READERS[path.suffix.lower()](path))
    except _DAMAGE as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{path} is damaged, or is no {path.suffix} file: {error!r}") from error


def _onnx(path: Path) -> Graph:
    if find_spec("onnx") is None:
        raise InputError(f"Reading {path} needs the onnx package: pip install 'outlast[onnx]'")
    from outlast.files.exported.onnx_file import parse

    return _accepted(path, onnx_graph.Translation(parse(path)))


def _pt2(path: Path) -> Graph:
    with zipfile.ZipFile(path) as file:
        return _accepted(path, pt2_graph.Translation(Archive(path, file)))


def _accepted(path: Path, translation: onnx_graph.Translation | pt2_graph.Translation) -> Graph:
    if refused := sorted(translation.refused):
        raise InputError(
            f"{path} uses what Outlast cannot run: {listing(refused, len(refused))}. Export the model "
            "without them, or name the code that builds it: --model file.py:function."
        )
    return translation.graph()


_READERS = {".onnx": _onnx, ".pt2": _pt2}
