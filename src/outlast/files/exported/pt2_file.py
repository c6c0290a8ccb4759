"""The archive that `torch.export.save` writes, read as data.

`torch.export.load` is not used. It unpickles weights, constants and sample inputs, evaluates the text of
shapes, runs the file's guards as Python, and loads compiled libraries.
"""

import io
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.files.unpickling import tensors_only

_SCHEMA = 8
# fmt: off
DTYPES = {
    1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.float16,
    7: torch.float32, 8: torch.float64, 10: torch.complex64, 11: torch.complex128, 12: torch.bool,
    13: torch.bfloat16, 28: torch.uint16, 29: torch.float8_e4m3fn, 30: torch.float8_e5m2,
    31: torch.float8_e4m3fnuz, 32: torch.float8_e5m2fnuz, 33: torch.float8_e8m0fnu, 34: torch.uint32,
    35: torch.uint64,
}
# fmt: on


class Archive:
    """The one `program` in a file, as JSON, and its tensors."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self._path, self._file = path, file
        self._entries = {name.partition("/")[2]: name for name in file.namelist()}
        self._tensors: dict[str, Tensor] = {}
        names = [Path(entry).stem for entry in self._entries if Path(entry).match("models/*.json")]
        if len(names) != 1:
            raise InputError(
                f"{path} should hold one exported program, and has {listing(names) or 'none'}. Write it with "
                "torch.export.save; a package that AOTInductor compiled is code, and cannot be read."
            )
        self.program = json.loads(self._read(f"models/{names[0]}.json"))
        configs = {kind: f"data/{kind}/{names[0]}_{kind}_config.json" for kind in ("weights", "constants")}
        is_native = "byteorder" not in self._entries or self._read("byteorder").decode() == sys.byteorder
        is_known = self.program["schema_version"]["major"] == _SCHEMA and configs["weights"] in self._entries
        if not (is_known and is_native):
            raise InputError(
                f"{path} is in a format that Outlast does not read, from PyTorch "
                f"{self.program.get('torch_version')}. Export it again with {torch.__version__}."
            )
        self._payloads = {
            name: (f"data/{kind}/{payload['path_name']}", payload)
            for kind, config in configs.items()
            for name, payload in json.loads(self._read(config))["config"].items()
        }

    def tensor(self, name: str) -> Tensor:
        """A parameter, buffer or constant, on the CPU. Tied ones are one object."""
        entry, payload = self._payloads[name]
        key = repr([entry, payload["tensor_meta"], payload["is_param"]])
        if key not in self._tensors:
            if payload["use_pickle"]:
                tensor = tensors_only(io.BytesIO(self._read(entry)), f"{name} in {self._path}")
            else:
                tensor = _strided(self._read(entry), payload["tensor_meta"])
            if not isinstance(tensor, Tensor):
                raise InputError(f"{name} in {self._path} is no tensor.")
            if payload["is_param"] and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, payload["tensor_meta"]["requires_grad"])
            self._tensors[key] = tensor
        return self._tensors[key]

    def _read(self, entry: str) -> bytes:
        return self._file.read(self._entries[entry])


def _strided(content: bytes, meta: dict[str, Any]) -> Tensor:
    dtype = DTYPES[meta["dtype"]]
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    flat = torch.frombuffer(bytearray(content), dtype=dtype)
    view = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return view.clone(memory_format=torch.contiguous_format)
