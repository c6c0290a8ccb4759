import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from outlast import BitFlip, Exactly, InputError, Jobs, Wear, harden
from outlast.checksums import write_checked
from outlast.cluster.cluster import Cluster
from outlast.files.data import load_data
from outlast.files.dataset import Column, Dataset, Schema
from outlast.files.saved import load, save
from outlast.files.scaling import scaled
from outlast.hardening.description import describe
from outlast.hardening.memory import unsealed
from outlast.heads import heads_of
from outlast.modules import seeded

IRIS = load_data("iris")
X = IRIS.inputs[::10].clone()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.squash = nn.Linear(4, 4), lambda x: x.tanh()
        self.register_buffer("shift", torch.rand(4), persistent=False)

    def forward(self, x):
        return x + self.squash(self.layer(x)) + self.shift


def perceptron():
    return scaled(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), IRIS).eval()


def protected(model, methods="spare-bits+guard-weights+guard-activations"):
    rows, wear = X.repeat(7, 1), Wear(BitFlip(), when=Exactly(1))
    return harden(model, rows, wear, methods, task="classification", runs=2, jobs=Jobs(1)).model


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model.append(model[0])


MODELS = {
    "perceptron": perceptron,
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2)),
    "recurrent": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True), 2
    ).eval(),
    "tied": tied,
    "cluster": lambda: Cluster([perceptron(), perceptron(), nn.Linear(4, 3)], "median").eval(),
    "hardened": lambda: protected(perceptron()),
    "secded": lambda: protected(perceptron(), "secded"),
    "hardened cluster": lambda: Cluster([protected(perceptron()) for _ in range(3)], "weighted").eval(),
}


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same(loaded, model):
    assert repr(loaded) == repr(model)
    assert [module.training for module in loaded.modules()] == [module.training for module in model.modules()]
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert describe(loaded) == describe(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(heads_of(loaded(X)), heads_of(model(X)), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_back_in_one_call(path, name):
    model = MODELS[name]()
    save(model, path)
    assert_same(load(path), model)


@pytest.mark.parametrize("methods", ["spare-bits", "secded"])
def test_a_loaded_model_still_corrects_a_flip(path, methods):
    model = protected(perceptron(), methods)
    save(model, path)
    loaded = load(path)
    loaded.network[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30
    assert torch.equal(loaded(X), model(X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["cluster", "hardened"])
@pytest.mark.slow
def test_a_loaded_model_exports(path, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = MODELS[name]()
    save(model, path)
    shapes = torch.export.ShapesCollection()
    shapes[X] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(load(path), (X,), dynamic_shapes=shapes)
    expected = model(IRIS.inputs).detach()
    torch.testing.assert_close(exported.module()(IRIS.inputs), expected)
    with unsealed(loaded := load(path)):
        onnx = torch.onnx.export(
            loaded, (X,), dynamic_shapes=shapes.dynamic_shapes(model, (X,)), verbose=False
        ).model_proto
    session = onnxruntime.InferenceSession(onnx.SerializeToString(), providers=["CPUExecutionProvider"])
    (answers,) = session.run(None, {session.get_inputs()[0].name: IRIS.inputs.numpy()})
    np.testing.assert_allclose(answers, expected, atol=1e-5)


@pytest.mark.parametrize("around", [lambda make: protected(make()), lambda make: Cluster([make(), make()])])
def test_the_users_own_classes_come_from_the_users_own_model(path, around):
    model, like = around(Residual), Residual()
    weight = like.layer.weight.clone()
    save(model, path)
    assert_same(load(path, like), model)
    assert torch.equal(like.layer.weight, weight)
    with pytest.raises(InputError, match="Residual with your own code"):
        load(path)


def test_a_hook_is_never_lost(path):
    def doubled():
        model = nn.Linear(4, 2)
        model.register_forward_hook(lambda module, args, output: 2 * output)
        return model

    model = doubled()
    save(model, path)
    assert_same(load(path, doubled()), model)
    with pytest.raises(InputError, match="your own code"):
        load(path, nn.Linear(4, 2))


def test_names_travel_with_the_model_and_weights_keep_theirs(path):
    model = nn.Linear(4, 3)
    save(model, path, IRIS)
    assert Schema.of(load(path)) == IRIS.schema
    assert Schema.of(model) is None
    torch.testing.assert_close(load_file(path), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 3', '"version": 4', "format version 4"),
        ("torch.nn.modules.linear", "this", "no module of PyTorch or Outlast"),
        ("torch.nn.modules.linear", "outlast.absent", "damaged"),
        ('"Linear"', '"Parameter"', "no module of PyTorch or Outlast"),
        ('"in_features": 4', '"forward": ["function", "importlib"]', "unknown value"),
        ('["weight", true', '["other", true', "damaged"),
    ],
)
def test_an_edited_file_is_refused_and_imports_nothing(path, old, new, cause):
    save(nn.Linear(4, 3), path)
    with safe_open(path, "pt") as file:
        header = file.metadata()["outlast"]
    assert json.loads(header.replace(old, new)) != json.loads(header)
    write_checked(path.with_name("edited"), load_file(path), {"outlast": header.replace(old, new)})
    with pytest.raises(InputError, match=cause):
        load(path.with_name("edited"))
    assert "this" not in sys.modules


def test_the_file_has_ordinary_permissions(path):
    save(nn.Linear(2, 2), path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_what_cannot_be_saved_whole_is_refused(path):
    with pytest.raises(InputError, match="Cannot save weight"):
        save(nn.Linear(2, 2, device="meta"), path)
    assert not list(path.parent.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_loads_onto_the_cpu(path):
    model = perceptron().cuda()
    save(model, path)
    assert_same(load(path), model.cpu())


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "model.safetensors").touch(0o600)
    before = path.stat().st_mode
    save(nn.Linear(2, 2), path)
    assert path.stat().st_mode == before


class Attached(nn.Module):
    """Its code holds on to a layer and to a tensor."""

    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 3), nn.Parameter(torch.randn(3))
        self.run, scale = self.layer.forward, self.scale
        self.scaled = lambda x: x * scale

    def forward(self, x):
        return self.scaled(self.run(x))


@pytest.mark.parametrize(
    "build", [Attached, lambda: torch.compile(nn.Sequential(nn.Linear(4, 3)), backend="eager")]
)
def test_code_that_holds_on_to_its_layers_gets_the_saved_weights(build, tmp_path):
    model, like, x = build(), build(), torch.randn(5, 4)
    own = like(x)
    save(model, tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path / "model.safetensors", like=like)(x), model(x))
    assert torch.equal(like(x), own)


@pytest.mark.parametrize("schema", [Schema(target="flow"), Schema(target="state", classes=("ok", "worn"))])
def test_data_that_names_less_does_not_make_a_model_forget(tmp_path, schema):
    model, schema = nn.Linear(2, 2), replace(schema, columns=(Column("a"), Column("b")))
    schema.attach(model)
    (tmp_path / "unlabelled.csv").write_text("b,a\n1.5,2\n3,4\n")
    for data in load_data(tmp_path / "unlabelled.csv", model=model), Dataset(torch.ones(2, 2)):
        save(model, tmp_path / "model.safetensors", data)
        assert Schema.of(load(tmp_path)) == schema
