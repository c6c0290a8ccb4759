"""Saving models as they are deployed: exported, or quantised by torchao, PT2E or torch.ao."""

import json

import pytest
import torch
from files.exported_models import example, first, pt2e, write_onnx, write_pt2
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization

import outlast
from outlast.checksums import write_checked
from outlast.files.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def contents(value):
    """Every type, setting and byte in a state dict."""
    if isinstance(value, dict):
        return {name: contents(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [contents(each) for each in value]
    if isinstance(value, torch.ScriptObject):
        return contents(value.__getstate__())
    if hasattr(value, "__tensor_flatten__"):
        names, settings = value.__tensor_flatten__()
        return type(value), settings, [contents(getattr(value, name)) for name in names]
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return value.qscheme(), contents(value.int_repr()), contents(value.dequantize())
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.flatten().view(torch.uint8).tolist()
    return value


def round_trip(folder, model, inputs, like=None):
    outlast.save(model, folder / "model.safetensors")
    loaded = outlast.load(folder, like)
    assert contents(loaded.state_dict()) == contents(model.state_dict())
    assert list(dict(loaded.named_parameters())) == list(dict(model.named_parameters()))
    assert contents(loaded(*inputs)) == contents(model(*inputs))
    return loaded


def tampered(folder, old, new):
    path = folder / "model.safetensors"
    with safe_open(path, "pt") as file:
        header = file.metadata()["outlast"]
    assert old in header
    write_checked(
        path, {k: v.clone() for k, v in load_file(path).items()}, {"outlast": header.replace(old, new)}
    )
    return path


@pytest.mark.parametrize("kind", ["cnn", "bert"])
@pytest.mark.parametrize(("write", "name"), [(write_onnx, "net.onnx"), (write_pt2, "net.pt2")])
def test_exported_models(tmp_path, kind, write, name):
    model, inputs = example(kind)
    round_trip(tmp_path, outlast.load(write(tmp_path / name, model, inputs)), inputs)


def test_a_hardened_cluster_of_exported_models(tmp_path):
    model, inputs = example("mlp", rows=20)
    loaded = outlast.load(write_pt2(tmp_path / "net.pt2", model, inputs))
    wear, task = outlast.Wear("bitflip", when=outlast.Exactly(fraction=0.01)), outlast.Classification()
    members = [
        outlast.harden(loaded, *inputs, wear, "secded", task=task, jobs=outlast.Jobs(1)).model
        for _ in range(2)
    ]
    round_trip(tmp_path, outlast.Cluster(members).eval(), inputs)


@pytest.mark.parametrize("per_channel", [True, False])
def test_pt2e_models(tmp_path, per_channel):
    model, inputs = example("cnn")
    converted = pt2e(model, inputs, per_channel)
    loaded = round_trip(tmp_path, converted, inputs)
    assert outlast.inventory(loaded).equals(outlast.inventory(converted))
    round_trip(tmp_path, loaded, inputs)
    with pytest.raises(RuntimeError, match="sizes mismatch"):
        loaded(*first(inputs, 2))

    program = outlast.load(write_pt2(tmp_path / "net.pt2", converted, inputs, 7))
    assert round_trip(tmp_path, program, inputs).quantised_tensors() == program.quantised_tensors()


def test_an_exported_graph_with_keywords_and_a_free_batch(tmp_path):
    model, (ids, mask) = example("bert")
    inputs = {"input_ids": ids, "attention_mask": mask}
    shapes = dict.fromkeys(inputs, (torch.export.Dim("batch"), None))
    outlast.save(
        torch.export.export(model.bert, (), inputs, dynamic_shapes=shapes).module(), tmp_path / "graph"
    )
    outputs = outlast.load(tmp_path / "graph")(attention_mask=mask[:3], input_ids=ids[:3])
    torch.testing.assert_close(outputs, {"logits": model(ids[:3], mask[:3])})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"aten.relu.default"', '"aten.from_file.default"'),
        ('"0.weight"]', json.dumps('0", CODE, "0.weight') + "]"),
        ('"0.weight"]', '"__class__"]'),
        ('["list", ["input"]]', '["list", ["input=CODE"]]'),
        ('"kwargs": ["dict", []]', '"kwargs": ["dict", [["a=CODE, b", 1]]]'),
        ('["Value", {"name": "relu"}]', '["module", "0"]'),
    ],
)
def test_a_saved_graph_cannot_write_source_code(tmp_path, old, new):
    model, inputs = example("mlp")
    outlast.save(torch.export.export(model, inputs).module(), tmp_path / "model.safetensors")
    with pytest.raises(outlast.InputError, match=r"is no (name|tensor|operator)|cannot hold a Module"):
        outlast.load(tampered(tmp_path, old, new.replace("CODE", "print()")))


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()


def by_torchao(name):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "packed": PrototypeInt4WeightOnlyConfig(32),
        "float8": ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(model := wide(), configs[name])
    return model, (torch.randn(3, 64),)


@pytest.mark.parametrize("name", ["int8", "dynamic", "int4", "packed", "float8"])
def test_torchao_models_and_their_state_dicts(tmp_path, name):
    model, inputs = by_torchao(name)
    round_trip(tmp_path, model, inputs)
    assert "0.weight.qdata" in load_file(tmp_path / "model.safetensors")

    torch.save(model.state_dict(), tmp_path / "weights.pt")
    loaded = load_model("files.test_saved_quantised:wide", tmp_path / "weights.pt")
    assert contents(loaded.state_dict()) == contents(model.state_dict())
    assert torch.equal(loaded(*inputs), model(*inputs))


def test_tied_torchao_weights_stay_tied(tmp_path):
    model, inputs = by_torchao("int8")
    model[2].weight = model[0].weight
    loaded = round_trip(tmp_path, model, inputs)
    assert loaded[2].weight is loaded[0].weight


@pytest.mark.parametrize("name", ["torch.Tensor", "torchao.quantization.quantize_", "torchao.utils.torch"])
def test_only_torchaos_own_tensors_are_built(tmp_path, name):
    outlast.save(by_torchao("int8")[0], tmp_path / "model.safetensors")
    with pytest.raises(outlast.InputError, match="not among torchao's classes"):
        outlast.load(tampered(tmp_path, "torchao.quantization.Int8Tensor", name))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.relu, self.head = nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Linear(48, 5)
        self.skip = torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x):
        x = self.quant(x)
        return self.dequant(self.head(self.skip.add(x, self.relu(self.conv(x))).flatten(1)))


def static(seed=1, qconfig=quantization.default_per_channel_qconfig):
    torch.manual_seed(seed)
    model = quantization.fuse_modules(Block().eval(), ["conv", "relu"])
    model.qconfig = qconfig
    quantization.prepare(model, inplace=True)(torch.randn(8, 3, 4, 4))
    return quantization.convert(model)


@pytest.mark.parametrize("qconfig", [quantization.default_qconfig, quantization.default_per_channel_qconfig])
def test_static_torch_ao_models(tmp_path, qconfig):
    model, inputs = static(0, qconfig), (torch.randn(2, 3, 4, 4),)
    for like in (static(), Block()):
        round_trip(tmp_path, model, inputs, like)
    with pytest.raises(outlast.InputError, match="like=model"):
        outlast.load(tmp_path)


def test_dynamic_torch_ao_models(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LSTM(4, 4)).eval()
    dynamic = quantization.default_dynamic_qconfig
    configs = {"0": quantization.float_qparams_weight_only_qconfig, "1": dynamic, "2": dynamic}
    round_trip(tmp_path, quantization.quantize_dynamic(model, configs), (torch.randint(9, (2, 3)),))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_torch_ao_state_dicts(tmp_path, wrap):
    model, x = static(0), torch.randn(2, 3, 4, 4)
    torch.save(wrap(model).state_dict(), tmp_path / "weights.pt")
    assert torch.equal(load_model("files.test_saved_quantised:static", tmp_path / "weights.pt")(x), model(x))
    torch.save(Block().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(outlast.InputError, match="does not fit the model"):
        load_model("files.test_saved_quantised:static", tmp_path / "weights.pt")
