"""Small networks of the kinds that people export, and their files."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F


class Residual(nn.Module):
    """A ResNet's block, then a MobileNet's."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.ReLU6(), nn.Hardswish())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Linear(8, 5)
        for norm in (self.stem[1], self.block[1]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        y = self.block(x)
        y += x
        y = self.depthwise(y)
        y = F.adaptive_avg_pool2d(y * self.excite(y), 1)
        return self.head(y.view(y.size(0), -1))


class Attending(nn.Module):
    """A class token, and attention that moves the batch off the first axis."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.layer(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))[:, 0])


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.BertConfig(vocab_size=20, initializer_range=0.5, num_labels=5, **sizes)
        self.bert = transformers.BertForSequenceClassification(config)

    def forward(self, ids, mask):
        return self.bert(ids, mask).logits


def _mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 5))


def _tokens(rows):
    return torch.randint(20, (rows, 6)), (torch.arange(6) < torch.randint(2, 7, (rows, 1))).long()


_KINDS = {
    "mlp": (_mlp, lambda rows: (torch.randn(rows, 6),)),
    "cnn": (Residual, lambda rows: (torch.randn(rows, 3, 12, 12),)),
    "attention": (Attending, lambda rows: (torch.randn(rows, 4, 8),)),
    "bert": (Bert, _tokens),
}


def example(kind, rows=7):
    """A model, and inputs for it."""
    torch.manual_seed(0)
    build, inputs = _KINDS[kind]
    return build().eval(), inputs(rows)


def first(inputs, rows):
    return tuple(each[:rows].clone() for each in inputs)


def _free_batch(inputs):
    batch = torch.export.Dim("batch")
    return [{0: batch} for _ in inputs]


def write_pt2(path: Path, model, inputs, batch=1):
    """With a `batch` of None, the batch axis is dynamic."""
    shapes = None if batch else _free_batch(inputs)
    torch.export.save(torch.export.export(model, first(inputs, batch or 2), dynamic_shapes=shapes), path)
    return path


def write_onnx(path: Path, model, inputs, batch=1, dynamo=False, **options):
    pytest.importorskip("onnxscript")
    names = [f"input{place}" for place in range(len(inputs))]
    if batch is None and dynamo:
        options["dynamic_shapes"] = _free_batch(inputs)
    elif batch is None:
        options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, first(inputs, batch or 2), path, input_names=names, dynamo=dynamo, verbose=False, **options
        )
    return path


def by_onnxruntime(path, inputs, batch=None):
    """The first output, with each operator run as it is written."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    pieces = zip(*(each.split(batch) for each in inputs), strict=True) if batch else [inputs]
    feeds = ({name: each.numpy() for name, each in zip(names, piece, strict=True)} for piece in pieces)
    return torch.cat([torch.atleast_1d(torch.from_numpy(session.run(None, feed)[0])) for feed in feeds])


def pt2e(model, inputs, per_channel=True):
    """The model with static int8 weights and activations, for batches like this one."""
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationSpec
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config()
    if not per_channel:
        weight = QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_symmetric)
        config = type(config)(config.input_activation, config.output_activation, weight, config.bias)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)
