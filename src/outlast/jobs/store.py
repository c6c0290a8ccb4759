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

VERSION = 3
_CHECKSUM_BYTES = 32  # They follow the archive, whose own checksums leave out its names and directory.


def job_folder(parent: Path, job: object) -> Path:
    """Where a job's results go. Any other job, or other code, gets another folder."""
    key = digest(job, own_source(), str(torch.__version__), np.__version__)
    return parent / f"v{VERSION}-{key[:24]}"


def result_path(folder: Path, task: object) -> Path:
    """The file for a task's result, in its job's folder."""
    return folder / f"{digest(task)[:24]}.npz"


def read_result(path: Path) -> Arrays | None:
    """None if the file is missing or fails its checksum, so that the task is computed again."""
    content = path.read_bytes() if path.exists() else b""
    archive, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if hashlib.sha256(archive).digest() != checksum:
        return None
    with np.load(io.BytesIO(archive), allow_pickle=False) as arrays:
        return {name.removeprefix("_"): arrays[name] for name in arrays}


def write_result(path: Path, result: Arrays) -> None:
    """Keep a task's result."""
    # The prefix keeps results apart from the arguments of `savez`.
    arrays: dict[str, Any] = {f"_{name}": array for name, array in result.items()}
    np.savez(file := io.BytesIO(), **arrays)
    archive = file.getvalue()
    write_atomically(path, archive + hashlib.sha256(archive).digest())
