"""Other ways to flip one bit of one weight. Each yields the faulty model for each fault in turn."""

import copy
import logging
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from outlast.faults.sites import sites_of
from outlast.faults.words import as_words


def mask(bit):
    return -(2**31) if bit == 31 else 1 << bit


def loop(model, faults):
    """Flip the bit in place, and flip it back."""
    sites = sites_of(model)
    for name, index, bit in faults:
        words = as_words(sites[name].tensor.data).view(-1)
        flip = -(1 << bit) if bit == 8 * words.itemsize - 1 else 1 << bit
        words[index] ^= flip
        yield model
        words[index] ^= flip


def pytorchfi(model, faults, x):
    from pytorchfi.core import fault_injection

    kinds = (nn.Conv2d, nn.Linear)
    injector = fault_injection(model, len(x), list(x.shape[1:]), list(kinds))
    layers = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, kinds)]
    for name, index, bit in faults:
        place = [*map(int, np.unravel_index(index, model.get_parameter(name).shape)), None, None]

        def flipped(weight, at, bit=bit):
            return (weight[at].view(torch.int32) ^ mask(bit)).view(torch.float32)

        where = {key: [at] for key, at in zip(("k", "dim1", "dim2", "dim3"), place, strict=False)}
        yield injector.declare_weight_fi(function=flipped, layer_num=[layers.index(name)], **where)


def mrfi(model, faults):
    from mrfi import MRFI, EasyConfig

    logging.disable(logging.WARNING)  # It warns of each matched container that has no weight of its own.
    injection = {
        "type": "weight",
        "enabled": False,
        "module_type": ["Conv2d", "Linear", "Conv1D", "Embedding"],
        "selector": {"method": "FixPosition", "position": 0},
        "error_mode": {"method": "FloatFixedBitFlip", "bit": 0},
    }
    wrapped = MRFI(copy.deepcopy(model), EasyConfig({"faultinject": [injection]}))
    for name, index, bit in faults:
        layer = wrapped.model.get_submodule(name.removesuffix(".weight"))
        config = layer.FI_config.weights[0]
        config.enabled, config.selector.args.position, config.error_mode.args.bit = True, index, bit
        yield wrapped
        config.enabled = False
        layer.weight.data.copy_(config.weight_copy)


def faultforge(model, faults):
    from faultforge import BitFlip, tensor_list_fault

    weights = model.state_dict()
    for name, index, bit in faults:
        shape = weights[name].shape  # It counts elements in column-major order.
        place = 32 * int(np.ravel_multi_index(np.unravel_index(index, shape), shape, order="F")) + bit
        tensor_list_fault([weights[name]], BitFlip(), place)
        yield model
        tensor_list_fault([weights[name]], BitFlip(), place)


def peers(x):
    """The peers that are installed and can take these inputs, and why the others are left out."""
    known = {"pytorchfi": lambda *args: pytorchfi(*args, x), "mrfi": mrfi, "faultforge": faultforge}
    left_out = {name: "not installed" for name in known if not find_spec(name)}
    if not torch.is_tensor(x):
        left_out["pytorchfi"] = "it takes only float tensors as inputs"
    return {name: peer for name, peer in known.items() if name not in left_out}, left_out
