"""Each ONNX operator, alone, against onnxruntime."""

import numpy as np
import pytest
import torch
from files.exported_models import by_onnxruntime

import outlast

onnx = pytest.importorskip("onnx")
helper = onnx.helper
RANDOM = np.random.default_rng(0)


def real(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 100, shape).astype(dtype)


def case(operator, *inputs, opset=24, outputs=1, **attributes):
    """The first input is fed and the others are stored. A list holds int64."""
    return pytest.param(operator, inputs, attributes, opset, outputs, id=operator)


f32, u8 = np.float32, np.uint8
X, IMAGE, BYTES = 2 * real(2, 3, 4), real(2, 4, 7, 6), codes(2, 4, 7, 6)
IN, OUT = (f32(0.0317), u8(41)), (f32(0.0231), u8(103))  # Scales and zero points.
WHOLE, FLAGS = np.array([[-7, 7, 3], [4, -1, 0]]), X > 0
SIGNED = "Abs Atan Ceil Cos Erf Exp Floor HardSwish Identity Mish Neg Reciprocal Relu Round Sigmoid Sign Sin"
DEFAULTS = (
    "Softplus Softsign Tanh Elu Selu LeakyRelu HardSigmoid Gelu Swish Softmax LogSoftmax Flatten Transpose"
)
POOLS = [
    {"pads": [1, 1, 1, 1], "strides": [2, 2]},
    {"pads": [0, 2, 1, 0], "strides": [2, 3], "ceil_mode": 1},
    {"strides": [3, 2], "ceil_mode": 1},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
]
CASES = [
    *(case(name, X) for name in f"{SIGNED} {DEFAULTS} ArgMax ArgMin Dropout Trilu Shape Size".split()),
    *(case(name, abs(X)) for name in ("Log", "Sqrt")),
    *(case(name, X * f32([1, np.inf, np.nan, 1])) for name in ("IsNaN", "IsInf")),
    *(case(name, X, X[0].round()) for name in ("Add", "Sub", "Mul", "Div", "PRelu", "Max", "Min", "Sum")),
    *(
        case(name, X.round(), X[0].round())
        for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    ),
    *(case(name, FLAGS, FLAGS[0]) for name in ("And", "Or", "Xor")),
    *(case(name, WHOLE, [2, -3, 5]) for name in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(case(f"Reduce{name}", X, [0, -1]) for name in ("L1", "L2", "LogSumExp", "Max", "Min", "SumSquare")),
    case("ReduceMean", X, opset=13, axes=[1], keepdims=0),
    case("ReduceSum", X),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("Not", FLAGS),
    case("Pow", abs(X), real(4)),
    case("Mod", WHOLE, [2, -3, 5], fmod=1),
    case("Where", FLAGS, real(4), f32(3)),
    case("Clip", X, None, f32(0.5)),
    case("Clip", X, opset=10, min=-0.5, max=0.5),
    case("Gelu", X, approximate="tanh"),
    case("Softmax", X, opset=11),
    case("LogSoftmax", X, opset=11),
    case("CumSum", X, np.int64(1)),
    case("Cast", X, to=onnx.TensorProto.INT32),
    case("CastLike", X, np.int32(1)),
    case("ConstantOfShape", np.array([2, 3]), value=onnx.numpy_helper.from_array(f32([1.5]))),
    case("Range", np.int64(7), np.int64(0), np.int64(-2)),
    case("Reshape", X, [0, -1, 2]),
    case("Flatten", X, axis=-1),
    case("Squeeze", X[:, :1], [1]),
    case("Unsqueeze", X, [-1, 1]),
    case("Unsqueeze", X, opset=11, axes=[0]),
    case("Expand", X[:, :1], [5, 1, 2, 1]),
    case("Tile", X, [1, 2, 3]),
    case("Concat", X, real(2, 1, 4), axis=-2),
    case("Split", IMAGE, outputs=3, axis=2, num_outputs=3),
    case("Split", X, outputs=2, opset=13, axis=2),
    case("Split", X, [1, 2], outputs=2, axis=1),
    case("Slice", IMAGE, [1, -1], [2**63 - 1, -100], [-1, 2], [2, -3]),
    case("Slice", X, opset=9, starts=[1], ends=[-1], axes=[2]),
    case("Gather", X, [[0, -1], [1, 1]], axis=1),
    case("GatherElements", X[0], [[0, -1], [1, 1], [3, 2]], axis=1),
    case("GatherND", X, [[0, -1], [1, 1]]),
    case("ScatterND", X, [[0, 2], [1, 1]], real(2, 4)),
    case("Trilu", X, np.int64(1), upper=0),
    case("Pad", X, [1, 0, 2, 0, -1, 1], f32(3)),
    *(case("Pad", IMAGE, [1, 2], None, [-1], mode=mode) for mode in ("reflect", "edge", "wrap")),
    *(case("DepthToSpace", real(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("MatMul", X, real(2, 4, 5)),
    case("Gemm", X[0], real(5, 3), real(4, 1), alpha=2.0, beta=0.5, transA=1, transB=1),
    case("Einsum", X, real(4, 5), equation="bij,jk->bki"),
    case("Attention", IMAGE, real(2, 2, 5, 6), real(2, 2, 5, 3), real(7, 5), scale=0.3),
    case(
        "Attention", X, real(2, 3, 4), real(2, 3, 4), real(3, 3), is_causal=1, q_num_heads=2, kv_num_heads=2
    ),
    case("Conv", X, real(5, 3, 2), real(5), dilations=[2], pads=[0, 2]),
    case("Conv", IMAGE, real(6, 2, 2, 3), group=2, auto_pad="SAME_LOWER", strides=[2, 2]),
    case(
        "ConvTranspose",
        IMAGE,
        real(4, 2, 3, 3),
        real(2),
        strides=[2, 2],
        pads=[1, 0, 1, 2],
        output_padding=[1, 1],
    ),
    *(
        case(name, IMAGE, kernel_shape=[3, 3], **each)
        for name in ("MaxPool", "AveragePool")
        for each in POOLS
    ),
    *(case("AveragePool", IMAGE, kernel_shape=[3, 3], count_include_pad=1, **each) for each in POOLS[:2]),
    case("MaxPool", BYTES, kernel_shape=[2, 2], dilations=[2, 1]),
    *(case(name, IMAGE) for name in ("GlobalAveragePool", "GlobalMaxPool")),
    case("BatchNormalization", X, real(3), real(3), real(3), abs(real(3)), epsilon=0.1),
    case("InstanceNormalization", X, real(3), real(3)),
    case("GroupNormalization", IMAGE, real(4), real(4), num_groups=2),
    case("LayerNormalization", X, real(3, 4), real(3, 4), axis=1),
    case("RMSNormalization", X, real(4)),
    *(
        case("Resize", IMAGE, None, *sizes, mode=mode, coordinate_transformation_mode=coordinates)
        for sizes in ([f32([1, 1, 2, 0.6])], [None, [2, 4, 1, 8]])
        for mode in ("nearest", "linear")
        for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ),
    *(
        case("Resize", IMAGE, None, f32([1, 1, 2, 0.5]), nearest_mode=mode)
        for mode in ("floor", "ceil", "round_prefer_ceil")
    ),
    case("QuantizeLinear", f32([[0.5, 1.5, 2.5, 900, -900, np.nan, np.inf, 0]]), f32(1), np.int8(3)),
    case("QuantizeLinear", X, f32([0.1, 0.2, 0.3])),
    case("DequantizeLinear", BYTES, real(6), codes(6), axis=-1),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("DynamicQuantizeLinear", 0 * X, outputs=3),
    case("MatMulInteger", BYTES, codes(6, 3), u8(9), codes(3)),
    case("ConvInteger", BYTES, codes(3, 4, 3, 3), u8(9), u8(50), pads=[1, 1, 1, 1]),
    case("QLinearMatMul", BYTES, *IN, codes(6, 3), f32([0.01, 0.02, 0.03]), codes(3), *OUT),
    case("com.microsoft.QLinearMul", BYTES, *IN, codes(6), *IN, *OUT),
    case("com.microsoft.QLinearSigmoid", BYTES, *IN, *OUT),
    case("com.microsoft.QLinearLeakyRelu", BYTES, *IN, *OUT, alpha=0.3),
    case("com.microsoft.QLinearAveragePool", BYTES, *IN, *OUT, kernel_shape=[3, 3]),
    case("com.microsoft.QLinearSoftmax", BYTES, *IN, f32(1 / 256), u8(0), axis=-1),
    case("com.microsoft.QLinearConcat", *OUT, BYTES, *IN, BYTES, *OUT, axis=1),
    case("com.microsoft.QLinearWhere", FLAGS, codes(4), *IN, codes(3, 1), *OUT, *OUT),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes", "opset", "outputs"), CASES)
def test_an_operator_matches_onnxruntime(tmp_path, operator, inputs, attributes, opset, outputs):
    domain, _, kind = operator.rpartition(".")
    names = ["" if each is None else f"input{place}" for place, each in enumerate(inputs)]
    x, *stored = (
        onnx.numpy_helper.from_array(np.array(each), n) for n, each in zip(names, inputs, strict=True) if n
    )
    if kind == "QLinearSoftmax":
        attributes = attributes | {"opset": 13}
    results = [f"output{place}" for place in range(outputs)]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    free = helper.make_tensor_value_info(x.name, x.data_type, [None] * len(x.dims))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    fed = torch.from_numpy(np.array(inputs[0]))
    for result in results:
        graph = helper.make_graph([node], "graph", [free], [onnx.ValueInfoProto(name=result)], stored)
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=11), path := tmp_path / "net.onnx"
        )
        ours, theirs = outlast.load(path)(fed), by_onnxruntime(path, (fed,))
        torch.testing.assert_close(*torch.atleast_1d(ours, theirs), atol=1e-5, rtol=1e-5, equal_nan=True)
