"""A hardened model as an ONNX file, run by onnxruntime."""

from functools import partial

import numpy as np
import pytest
import torch
from faults.formats import INPUTS, built, network
from hardening.shortcuts import hardened, predict

import outlast
from outlast import Exactly, Wear

runtime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

FLIPS = Wear("bitflip", when=Exactly(1))


def run(proto, x, **overrides):
    session = runtime.InferenceSession(proto.SerializeToString())
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy(), **overrides})[0])


def flipped(array, mask, step=8):
    """With bits of every eighth byte flipped: one error to a number, or to a block of narrow ones."""
    array = array.copy()
    array.reshape(-1).view(np.uint8)[array.itemsize - 1 :: step] ^= mask
    return array


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("float32", "secded"),
        ("float32", "dec"),
        ("float16", "spare-bits+guard-weights"),
        ("int8 by PT2E", "secded"),
        ("uint8", "secded+guard-weights"),
    ],
)
def test_the_file_corrects_its_initialisers_in_every_pass(name, methods, tmp_path):
    model, x = built(name)
    tough = hardened(model, methods, FLIPS, x)
    outlast.export_onnx(tough, x, tmp_path / "model.onnx")
    proto, healthy = onnx.load(tmp_path / "model.onnx"), predict(tough, x)
    close = partial(torch.testing.assert_close, atol=2e-3 if name == "float16" else 1e-5, rtol=0)
    initialisers = {each.name.removeprefix("model."): each for each in proto.graph.initializer}
    names = [name for name in outlast.inventory(model)["tensor"] if "tracked" not in name]
    arrays = {name: onnx.numpy_helper.to_array(initialisers[name]) for name in names}
    struck = partial(flipped, step=16 if methods == "dec" else 8)

    close(run(proto, x, **{initialisers[name].name: struck(arrays[name], 0x40) for name in names}), healthy)
    for mask in (0x40, 0x60):  # Correctable, and then past that.
        for name in names:
            initialisers[name].raw_data = struck(arrays[name], mask).tobytes()
            tough.state_dict()[name].data.copy_(torch.tensor(struck(arrays[name], mask)))
        close(run(proto, x), healthy if mask == 0x40 else predict(tough, x))


def test_pytorchs_own_export_is_refused_unless_the_model_is_unsealed():
    tough = hardened(network(), "secded+guard-weights+guard-activations", FLIPS, INPUTS)
    with pytest.raises(Exception, match=r"outlast\.export_onnx"):
        torch.onnx.export(tough, (INPUTS,), verbose=False)
    tough[3].weight.data.view(torch.int32)[0, 0] ^= 1 << 23
    with outlast.unsealed(tough):
        proto = torch.onnx.export(tough, (INPUTS,), verbose=False).model_proto
    for x in (INPUTS, INPUTS * 1e6):
        torch.testing.assert_close(run(proto, x), predict(tough, x), atol=1e-4, rtol=1e-3)


def test_torchao_weights_are_not_exported_without_their_code(tmp_path):
    model, x = built("int8")
    tough = hardened(model, "secded+guard-weights", FLIPS, x)
    with pytest.raises(Exception, match="torchao weight cannot be exported"):
        outlast.export_onnx(tough, x, tmp_path / "model.onnx")
    with outlast.unsealed(tough):
        assert torch.equal(torch.export.export(tough, (x,)).module()(x), model(x))


def test_a_graph_is_exported_with_its_code_or_not_at_all():
    model, x = built("int8 by PT2E")
    tough = hardened(model, "secded", FLIPS, x)
    with pytest.raises(outlast.InputError, match="Sequential"):
        torch.export.export(tough, (x,))
    program = torch.export.export(torch.nn.Sequential(tough), (x,)).module()
    program.get_buffer("0._frozen_param2")[0, 0] ^= 0x40
    assert torch.equal(program(x), model(x))
