"""Whole ONNX models, against onnxruntime and against the modules that they were exported from."""

import numpy as np
import pytest
import torch
from files.exported_models import by_onnxruntime, example, first, write_onnx
from torch import nn
from torch.testing import assert_close

import outlast

onnx = pytest.importorskip("onnx")
helper = onnx.helper


def rows_seen(model, inputs):
    """The first axis of each output of the model's last layer with weights."""
    seen = []
    with list(model.children())[-1].register_forward_hook(lambda *call: seen.append(len(call[-1]))):
        model(*inputs)
    return seen


@pytest.mark.parametrize(
    ("kind", "batch", "dynamo"),
    [
        *((kind, batch, False) for kind in ("mlp", "cnn", "attention", "bert") for batch in (1, 4, None)),
        ("cnn", 1, True),
        ("attention", 2, True),
        ("bert", 1, True),
        ("bert", None, True),
    ],
)
def test_float_models_take_any_rows_at_once(tmp_path, kind, batch, dynamo):
    model, inputs = example(kind)
    loaded = outlast.load(write_onnx(tmp_path / "net.onnx", model, inputs, batch, dynamo))
    for rows in (1, 2, 7):
        assert_close(loaded(*first(inputs, rows)), model(*first(inputs, rows)), atol=2e-5, rtol=1e-4)
    assert rows_seen(loaded, inputs) == [7]
    assert all(each.is_floating_point() for each in loaded.state_dict().values())


def test_one_row_of_any_length_runs_row_by_row(tmp_path):
    model, (ids, mask) = example("bert")
    lengths = {name: {1: "tokens"} for name in ("input0", "input1")}
    loaded = outlast.load(write_onnx(tmp_path / "net.onnx", model, (ids, mask), dynamic_axes=lengths))
    assert_close(loaded(ids[:, :4], mask[:, :4]), model(ids[:, :4], mask[:, :4]), atol=2e-5, rtol=1e-4)


def quantised(folder, kind, form, per_channel, batch):
    quantization = pytest.importorskip("onnxruntime.quantization")
    model, inputs = example(kind, rows=8)
    source, path = write_onnx(folder / "float.onnx", model, inputs, batch), folder / "int8.onnx"
    # Seven bits keep onnxruntime's sums from saturating on processors without VNNI.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QInt8, **options)
        return path, inputs

    class Reader(quantization.CalibrationDataReader):
        rows = iter(range(8))

        def get_next(self):
            row = next(self.rows, None)
            return None if row is None else {f"input{k}": x[[row]].numpy() for k, x in enumerate(inputs)}

    if kind == "bert":  # The quantiser gives the sums with the mask an infinite scale.
        options["op_types_to_quantize"] = ["Gather", "Gemm", "MatMul"]
    if form == "QOperator":
        options["activation_type"] = quantization.QuantType.QUInt8
    quantization.quantize_static(source, path, Reader(), quantization.QuantFormat[form], **options)
    return path, inputs


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize(
    ("kind", "per_channel", "batch"),
    [("mlp", True, None), ("cnn", False, None), ("cnn", True, 1), ("bert", False, 1)],
)
def test_int8_models_match_onnxruntime_and_keep_their_bytes(tmp_path, kind, per_channel, batch, form):
    path, inputs = quantised(tmp_path, kind, form, per_channel, batch)
    loaded, expected = outlast.load(path), by_onnxruntime(path, inputs, batch)
    # A sum that lands between two codes may round either way, and that changes its row.
    assert torch.isclose(loaded(*inputs), expected, atol=1e-5).all(1).sum() >= 7
    assert rows_seen(loaded, inputs) == [8]

    arrays = [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    state = loaded.state_dict()
    held = {(each.numpy().dtype, each.numpy().tobytes()) for each in state.values()}
    assert {(each.dtype, each.tobytes()) for each in arrays if each.dtype != np.int64} <= held
    weights = {name for name, each in state.items() if each.itemsize == 1 and each.ndim > 1}
    assert weights
    assert weights <= set(loaded.quantised_tensors())


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_declared_codes_and_scales_give_the_float_weights(tmp_path, form, per_channel):
    loaded = outlast.load(quantised(tmp_path, "mlp", form, per_channel, 1)[0])
    declared = {name: rest for name, rest in loaded.quantised_tensors().items() if name.endswith(".weight")}
    for layer, (name, (scale, zero_point, axis)) in zip(
        example("mlp")[0][::2], declared.items(), strict=True
    ):
        assert (scale, zero_point) == (f"{name}_scale", f"{name}_zero_point")
        assert (axis is not None) == per_channel
        codes = loaded.get_buffer(name).float().movedim(axis or 0, -1)
        values = ((codes - loaded.get_buffer(zero_point)) * loaded.get_buffer(scale)).movedim(-1, axis or 0)
        assert_close(values.t() if form == "dynamic" else values, layer.weight, atol=0.005, rtol=0)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_every_int8_layer_has_biases_and_activations_that_can_fail(tmp_path, form):
    path, inputs = quantised(tmp_path, "mlp", form, False, 1)
    loaded, layers = outlast.load(path), example("mlp")[0][::2]
    outputs = sum(layer.out_features for layer in layers)
    assert outlast.Wear("dead", "biases").components(loaded) == outputs
    found = outlast.assess(loaded, inputs, on="activations", budget=100, jobs=outlast.Jobs(1))
    # Codes; floats; or integer sums, and then floats with their biases.
    assert found.by_layer.faults.sum() == outputs * {"QOperator": 8, "QDQ": 32, "dynamic": 64}[form]


def test_nodes_hold_their_tensors(tmp_path):
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval(), (torch.randn(2, 3),)
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        nn.init.uniform_(tensor, 1, 2)
    loaded = outlast.load(write_onnx(tmp_path / "net.onnx", model, inputs))
    norm = "1_BatchNormalization"
    assert list(dict(loaded.named_parameters())) == [
        "0_Gemm.weight",
        "0_Gemm.bias",
        f"{norm}.weight",
        f"{norm}.bias",
    ]
    assert list(dict(loaded.named_buffers())) == [f"{norm}.running_mean", f"{norm}.running_var"]
    assert_close(loaded.get_submodule("0_Gemm")(*inputs), model[0](*inputs))


def written(path, nodes, tensors=(), shape=(1, 2), outputs="y"):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "graph", [x], results, tensors)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()
    )
    return path


def test_all_that_cannot_run_is_refused_at_once(tmp_path):
    nodes = [
        helper.make_node("Det", ["x"], ["a"]),
        helper.make_node("Frobnicate", ["a", "w"], ["b"], domain="com.example"),
        helper.make_node("Resize", ["b"], ["c"], mode="cubic"),
        helper.make_node("Relu", ["c"], ["d"], leak=1),
        helper.make_node("MaxPool", ["d"], ["e", "y"], kernel_shape=[1]),
    ]
    packed = helper.make_tensor("w", onnx.TensorProto.INT4, [2], [1, 2])
    causes = (
        r"Det, MaxPool \(with more.*Relu \(.*leak.*Resize \(mode='cubic'\), com.example.Frobnicate, .*int4"
    )
    with pytest.raises(outlast.InputError, match=causes):
        outlast.load(written(tmp_path / "net.onnx", nodes, [packed]))


def test_several_outputs_come_by_name(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Exp", ["x"], ["z"])]
    x = torch.randn(3, 2)
    assert_close(
        outlast.load(written(tmp_path / "net.onnx", nodes, outputs="yz"))(x=x), {"y": -x, "z": x.exp()}
    )


@pytest.mark.parametrize("location", ["weights.bin", "../weights.bin", "link.bin", "absolute"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    for place in (folder, tmp_path):
        (place / "weights.bin").write_bytes(np.array([3, 4], np.float32).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2], data_location="EXTERNAL")
    tensor.external_data.add(
        key="location", value=location.replace("absolute", str(tmp_path / "weights.bin"))
    )
    path = written(folder / "net.onnx", [helper.make_node("Add", ["x", "w"], ["y"])], [tensor])
    if location == "weights.bin":
        assert outlast.load(path)(torch.zeros(1, 2)).tolist() == [[3, 4]]
    else:
        with pytest.raises(outlast.InputError, match="Cannot read"):
            outlast.load(path)


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_damaged_files_are_refused(tmp_path, content):
    path = written(tmp_path / "net.onnx", [helper.make_node("Neg", ["nowhere"], ["y"])])
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(outlast.InputError, match=r"Cannot read|nothing gives nowhere"):
        outlast.load(path)
