"""A small model in each number format, and a loop that flips bits in their raw bytes."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import nn
from torchao import quantization as q
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

INPUTS = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))


def network(hidden=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, 3))
    model[3].weight.data *= 4
    model(INPUTS * 2)
    return model.eval()


def in_type(dtype):
    return lambda: (network().to(dtype), INPUTS.to(dtype))


def by_torchao(config, hidden=3):
    def build():
        model = network(hidden)
        q.quantize_(model, config, lambda layer, name: name == "0")
        return model, INPUTS

    return build


class Unsigned(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", (40 * network()[0].weight.detach() + 100).to(torch.uint8))
        self.register_buffer("step", torch.tensor([0.02, 0.03, 0.04]))
        self.register_buffer("zero", torch.tensor([99, 100, 101], dtype=torch.uint8))

    def quantised_tensors(self):
        return {"codes": ("step", "zero", 0)}

    def forward(self, x):
        return x @ ((self.codes.float() - self.zero[:, None]) * self.step[:, None]).T


def by_pt2e():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(2, 3, 3),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Conv2d(3, 2, 1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    x, rows = INPUTS.view(-1, 2, 4, 4), ({0: torch.export.Dim.DYNAMIC},)
    graph = torch.export.export(nn.Sequential(*layers).eval(), (x,), dynamic_shapes=rows).module()
    quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    (graph := prepare_pt2e(graph, quantiser))(x)
    return convert_pt2e(graph), x


_INT4 = {"weight_dtype": torch.int4, "granularity": q.PerGroup(16)}
BUILDERS = {
    "float32": in_type(torch.float32),
    "float16": in_type(torch.float16),
    "bfloat16": in_type(torch.bfloat16),
    "float8_e4m3fn": by_torchao(q.Float8WeightOnlyConfig()),
    "int8": by_torchao(q.Int8WeightOnlyConfig()),
    "uint8": lambda: (Unsigned(), INPUTS),
    "int4": by_torchao(q.IntxWeightOnlyConfig(**_INT4, mapping_type=q.MappingType.ASYMMETRIC)),
    "uint4 packed": by_torchao(PrototypeInt4WeightOnlyConfig(group_size=32), hidden=16),
    "int8 by PT2E": by_pt2e,
}


@cache
def built(name):
    """The model in a format, which tests must leave as it is, and its inputs."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        return BUILDERS[name]()


def raw_bytes(model, name):
    """The memory of a tensor, found by its name alone."""
    holder = model
    for attribute in name.split("."):
        holder = getattr(holder, attribute)
    tensor = getattr(holder, "qdata", holder).detach()
    return tensor.view(-1).view(torch.uint8).numpy()


@torch.no_grad()
def flip_every_bit(model, x, name, bits, is_unpacked_int4=False):
    """`[numbers, bits, rows, classes]`: the outputs with each bit of a tensor flipped in turn."""
    memory, outputs = raw_bytes(model, name), []
    for byte, bit in np.ndindex(len(memory), 4 if is_unpacked_int4 else 8):
        mask = 0xF8 if is_unpacked_int4 and bit == 3 else 1 << bit
        memory[byte] ^= mask
        outputs.append(model(x))
        memory[byte] ^= mask
    return torch.stack(outputs).unflatten(0, (-1, bits))
