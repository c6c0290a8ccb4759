import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import outlast
from outlast.checksums import read_checked, write_checked
from outlast.files.models import load_model
from outlast.healing import checkpoints

CPU = torch.device("cpu")
KINDS = {
    "model": (lambda path: outlast.save(nn.Linear(2, 2), path), outlast.load),
    "named model": (lambda path: outlast.save(nn.Linear(2, 2), path), lambda path: load_model(str(path))),
    "healer": (
        lambda path: checkpoints.write(path, {"served": 3, "weights": {"w": torch.ones(2, 2)}}),
        lambda path: checkpoints.read(path, CPU),
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_anywhere_in_a_file_is_refused(path, kind):
    write, read = KINDS[kind]
    write(path)
    content = path.read_bytes()
    read(path)
    for place, byte in enumerate(content):
        path.write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        with pytest.raises(outlast.InputError):
            read(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tail", [b"", bytes(16)])
def test_a_lost_tail_is_called_damage(path, kind, tail):
    write, read = KINDS[kind]
    write(path)
    path.write_bytes(path.read_bytes()[:-16] + tail)
    with pytest.raises(outlast.InputError, match="is damaged"):
        read(path)


def test_tensors_of_any_type_and_shape_come_back_from_an_ordinary_file(path):
    tensors = {
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.ones(0, 3),
        "flags": torch.tensor([True, False]),
        "strided": torch.arange(4)[1::4],
    }
    write_checked(path, tensors, {"name": "é"})
    torch.testing.assert_close(read_checked(path)[0], tensors)
    torch.testing.assert_close(load_file(path), tensors)
