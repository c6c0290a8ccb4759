"""Exporting a hardened model to ONNX, with its decoder and its guards at work in every pass."""

import os
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import torch
from torch import fx, nn

from outlast.errors import InputError
from outlast.modules import in_mode

_OPSET = 26  # It adds BitCast, and changes nothing. The exporter stops one short of it.
_KEEPS_DECODER = ContextVar("keeps_decoder", default=False)


def export_onnx(model: nn.Module, inputs: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Write a hardened model as an ONNX file that holds its words as they are stored, and corrects them.

    Nothing is folded, and the stored tensors are optional inputs, so that no runtime folds them either.

    Args:
        model: It is exported in evaluation mode.
        inputs: An example: a tensor, a tuple of arguments, or a dict of keywords.
        path: The file.
        options: For `torch.onnx.export`, such as `input_names` and `dynamic_shapes`.
    """
    if find_spec("onnxscript") is None:
        raise InputError("Exporting to ONNX needs a library: pip install onnxscript")
    arguments = inputs if isinstance(inputs, tuple) else () if isinstance(inputs, dict) else (inputs,)
    model = _Calling(model) if isinstance(model, fx.GraphModule) else model
    options.setdefault("verbose", False)
    with _KEEPS_DECODER.set(True), in_mode(model, training=False):
        program = torch.onnx.export(
            model,
            arguments,
            kwargs=inputs if isinstance(inputs, dict) else None,
            opset_version=_OPSET - 1,
            optimize=False,
            custom_translation_table={torch.ops.aten.view.dtype: _bit_cast},
            **options,
        )
    assert program is not None
    program.model.opset_imports[""] = _OPSET
    for node in program.model.graph:  # The decoder's stack traces would outweigh the weights.
        node.metadata_props.clear()
    program.save(path, keep_initializers_as_inputs=True)


def require_decoder() -> None:
    """Refuse any other export to ONNX, which would fold the decoder away if it could translate it."""
    if _drops_decoder():
        raise InputError(
            "torch.onnx.export would drop this model's decoder. Use outlast.export_onnx to keep it, or "
            "export inside `with outlast.unsealed(model):` for a plain graph."
        )


# The exporter's second try is a trace, in which PyTorch denies that it is exporting to ONNX.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _drops_decoder() -> bool:
    return torch.onnx.is_in_onnx_export() and not _KEEPS_DECODER.get()


class _Calling(nn.Module):
    """A graph's own `forward` is only exported from within another module's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def _bit_cast(values: Any, dtype: int) -> Any:
    from onnxscript import ir, opset18

    cast: Any = opset18.Cast(values, to=dtype)  # Between integers of one width, it keeps the bits.
    if values.dtype.is_floating_point() != ir.DataType(dtype).is_floating_point():
        cast.producer().op_type = "BitCast"
    return cast
