"""Finished tasks on disk, one file each."""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outlast.jobs.atomic import write_atomically
from outlast.jobs.digest import digest, own_source

type Arrays = dict[str, NDArray[Any]]

VERSION = 2
_CHECKSUM_BYTES = 32  # They follow the archive, whose own checksums leave out its names and directory.


class Store:
    """The results of one job. Any other job, or other code, gets another subfolder of `folder`."""

    def __init__(self, folder: Path, job: object) -> None:
        key = digest(job, own_source(), str(torch.__version__), np.__version__)
        self._folder = folder / f"v{VERSION}-{key[:24]}"

    def get(self, task: object) -> Arrays | None:
        """A task's result; None if it is missing or fails its checksum, so that it is computed again."""
        path = self._path(task)
        content = path.read_bytes() if path.exists() else b""
        archive, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if hashlib.sha256(archive).digest() != checksum:
            return None
        with np.load(io.BytesIO(archive), allow_pickle=False) as arrays:
            return {name.removeprefix("_"): arrays[name] for name in arrays}

    def put(self, task: object, result: Arrays) -> None:
        """Keep a task's result."""
        # The prefix keeps results apart from the arguments of `savez`.
        arrays: dict[str, Any] = {f"_{name}": array for name, array in result.items()}
        np.savez(file := io.BytesIO(), **arrays)
        archive = file.getvalue()
        write_atomically(self._path(task), archive + hashlib.sha256(archive).digest())

    def _path(self, task: object) -> Path:
        return self._folder / f"{digest(task)[:24]}.npz"
