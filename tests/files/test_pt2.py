"""Files from torch.export.save, against the modules that they were exported from."""

import io
import json
import zipfile

import pytest
import torch
from files.exported_models import example, first, pt2e, write_pt2
from torch import nn
from torch.testing import assert_close

import outlast


class Computing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def exported(folder, function, batch):
    torch.manual_seed(0)
    model, x = Computing(function).eval(), torch.randn(12, 4)
    return model, outlast.load(write_pt2(folder / "net.pt2", model, (x,), batch)), x


def calls_of(layer, run):
    seen = []
    with layer.register_forward_hook(lambda *call: seen.append(len(call[-1]))):
        run()
    return seen


@pytest.mark.parametrize("batch", [1, 3, None])
@pytest.mark.parametrize("kind", ["cnn", "attention", "bert"])
def test_float_models_keep_their_names_and_take_any_rows_at_once(tmp_path, kind, batch):
    model, inputs = example(kind)
    loaded = outlast.load(write_pt2(tmp_path / "net.pt2", model, inputs, batch))
    for rows in (1, 2, 7):
        assert_close(loaded(*first(inputs, rows)), model(*first(inputs, rows)), atol=2e-5, rtol=1e-4)
    assert_close(dict(loaded.named_parameters()), dict(model.named_parameters()), atol=0, rtol=0)
    head = loaded.bert.classifier if kind == "bert" else loaded.head
    assert calls_of(head, lambda: loaded(*inputs)) == [7]


def test_a_decomposed_program_loads(tmp_path):
    model, inputs = example("cnn")
    torch.export.save(torch.export.export(model, first(inputs, 1)).run_decompositions(), tmp_path / "net.pt2")
    assert_close(outlast.load(tmp_path / "net.pt2")(*inputs), model(*inputs))


@pytest.mark.parametrize("per_channel", [True, False])
def test_pt2e_keeps_codes_and_scales_and_drops_the_unused_floats(tmp_path, per_channel):
    model, inputs = example("cnn")
    converted = pt2e(model, inputs, per_channel)
    loaded = outlast.load(write_pt2(tmp_path / "net.pt2", converted, inputs, 7))
    assert torch.equal(loaded(*inputs), converted(*inputs))
    assert_close(loaded(*first(inputs, 2)), converted(*inputs)[:2])
    assert not [
        name for name, each in loaded.state_dict().items() if each.ndim > 1 and each.dtype != torch.int8
    ]
    declared = loaded.quantised_tensors()["head.weight"]
    assert declared == ("head.weight_scale", "head.weight_zero_point", 0 if per_channel else None)
    assert_close(
        loaded.head.weight * loaded.head.weight_scale.reshape(-1, 1), model.head.weight, atol=0.002, rtol=0
    )
    assert set(outlast.inventory(loaded).kind) == {"weight", "bias", "scale", "zero_point"}
    glitches = outlast.assess(loaded, inputs, on="activations", budget=200)
    assert "head" in glitches.by_layer.index
    with pytest.raises(outlast.InputError, match="Cannot reach the nodes"):
        outlast.Wear("dead", "nodes", outlast.Exactly(1)).sample(loaded)
    healthy = loaded(*inputs)
    loaded.quantize_per_tensor.scale *= 64
    assert not torch.equal(loaded(*inputs), healthy)


def test_torchao_weights_load(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model, inputs = example("mlp")
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    assert_close(outlast.load(write_pt2(tmp_path / "net.pt2", model, inputs))(*inputs), model(*inputs))


def _written_through_a_view(x):
    result = torch.zeros(x.shape)
    result[:, 1] = x[:, 0]
    return result


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.abs().max(),
        lambda x: x.softmax(0),
        lambda x: x.flip(0),
        lambda x: x.cumsum(0),
        lambda x: x + x[:1],
        lambda x: x * (x > 100).logical_not().roll(1, 0),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: x @ x.t() @ x,
        lambda x: x.reshape(4, -1).t(),
        lambda x: x.squeeze().reshape(-1, 4),
        _written_through_a_view,
    ],
)
@pytest.mark.parametrize("batch", [1, 2, 3])
def test_rows_meet_only_those_of_their_own_exported_batch(tmp_path, function, batch):
    model, loaded, x = exported(tmp_path, function, batch)
    x = x * torch.tensor([1000, 1, 1, 1] * 3)[:, None]
    assert_close(loaded(x), torch.cat([model(piece) for piece in x.split(batch)]), atol=1e-4, rtol=1e-4)


def test_a_part_of_a_batch_is_refused_where_rows_meet(tmp_path):
    _, loaded, x = exported(tmp_path, lambda x: x - x.mean(0), 4)
    with pytest.raises(outlast.InputError, match="batches of 4 rows, and cannot be adapted to 6"):
        loaded(x[:6])


def test_outputs_without_rows_are_not_joined(tmp_path):
    model, loaded, x = exported(tmp_path, torch.squeeze, 1)
    assert_close(loaded(x[:1]), model(x[:1]))
    with pytest.raises(outlast.InputError, match="no row for each input"):
        loaded(x)


def test_outputs_keep_their_arrangement(tmp_path):
    model, loaded, x = exported(tmp_path, lambda x: {"a": torch.no_grad()(torch.exp)(x), "b": x.max(1)[:]}, 1)
    assert_close(loaded(x=x), model(x))


def test_other_inputs_are_refused(tmp_path):
    _, loaded, x = exported(tmp_path, torch.relu, 1)
    with pytest.raises(outlast.InputError, match=r"'x' is any × 4 of torch.float32; got 3 × 4 × 4"):
        loaded(x.reshape(3, 4, 4))
    with pytest.raises(outlast.InputError, match="takes the inputs x; got y"):
        loaded(y=x)


def test_training_mode_is_refused(tmp_path):
    model, inputs = example("cnn")
    with pytest.raises(outlast.InputError, match=r"its own state.*training mode"):
        outlast.load(write_pt2(tmp_path / "net.pt2", model.train(), inputs, 2))


def edited(path, edit):
    """Rewrite each entry of an archive."""
    with zipfile.ZipFile(path) as file:
        entries = {name: file.read(name) for name in file.namelist()}
    with zipfile.ZipFile(path, "w") as file:
        for name, content in entries.items():
            file.writestr(name, edit(name, content))
    return path


class Touching:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_samples_guards_and_shapes_are_never_run(tmp_path):
    model, inputs = example("mlp")
    mark = tmp_path / "mark"
    code = f"open({str(mark)!r}, 'w')"

    def edit(name, content):
        if name.endswith("models/model.json"):
            program = json.loads(content) | {"guards_code": [code]}
            for meta in program["graph_module"]["graph"]["tensor_values"].values():
                meta["sizes"][0].get("as_expr", {})["expr_str"] = code
            return json.dumps(program)
        return pickled(Touching(mark)) if "sample_inputs" in name else content

    loaded = outlast.load(edited(write_pt2(tmp_path / "net.pt2", model, inputs, None), edit))
    assert_close(loaded(*inputs), model(*inputs))
    assert not mark.exists()


def test_pickled_objects_are_refused(tmp_path):
    def edit(name, content):
        if "weights/weight_" in name:
            return pickled(Touching(tmp_path / "mark"))
        return content.replace(b'"use_pickle": false', b'"use_pickle": true')

    with pytest.raises(outlast.InputError, match="pickled objects"):
        outlast.load(edited(write_pt2(tmp_path / "net.pt2", *example("mlp")), edit))
    assert not (tmp_path / "mark").exists()


def test_other_operators_are_refused_at_once(tmp_path):
    def edit(name, content):
        for old, new in (("ops.aten.relu", "ops.aten.from_file"), ("ops.aten.tanh", "ops.mine.warp")):
            content = content.replace(old.encode(), new.encode())
        return content.replace(b"torch.ops.aten.linear.default", b"torch.save")

    with pytest.raises(outlast.InputError, match=r"aten.from_file.default, mine.warp.default, torch.save"):
        outlast.load(edited(write_pt2(tmp_path / "net.pt2", *example("mlp")), edit))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = write_pt2(tmp_path / "net.pt2", *example("mlp"))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(outlast.InputError, match="damaged"):
        outlast.load(path)


@pytest.mark.parametrize("on", ["nodes", "activations"])
def test_only_the_loaded_file_has_layers_whose_outputs_can_fail(tmp_path, on):
    model, inputs = example("mlp")
    path, settings = write_pt2(tmp_path / "net.pt2", model, inputs), {"on": on, "exhaustive": True}
    with pytest.raises(outlast.InputError, match=f"the {on} of 0, .*outlast.load"):
        outlast.assess(
            torch.export.load(write_pt2(tmp_path / "any.pt2", model, inputs, None)).module(),
            inputs,
            "dead",
            **settings,
        )
    found, expected = (
        outlast.assess(each, inputs, "dead", **settings) for each in (outlast.load(path), model)
    )
    assert found.sdc.value == expected.sdc.value > 0
