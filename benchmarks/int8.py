"""A pretrained int8 ResNet-18 in each of its forms: python benchmarks/int8.py IMAGES [--keep FOLDER].

IMAGES is a folder of photographs, such as ImageNet's. It needs timm, onnx, onnxscript and onnxruntime.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from campaigns import ONE_WORKER, compare, timed
from onnxruntime import quantization as ort
from PIL import Image
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import outlast


def pretrained(folder, count):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    chosen = np.linspace(0, len(paths) - 1, count).astype(int)
    return model, torch.stack([transform(Image.open(paths[place]).convert("RGB")) for place in chosen])


def by_torchao(model, x, folder):
    """Weights alone. Batch norm stays apart."""
    config, model = ao.IntxWeightOnlyConfig(granularity=ao.PerAxis(0)), copy.deepcopy(model)
    ao.quantize_(model, config, lambda layer, _: isinstance(layer, nn.Conv2d | nn.Linear))
    torch.save(model.state_dict(), folder / "torchao.pt")
    return model


def by_pt2e(model, x, folder):
    quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(torch.export.export(copy.deepcopy(model), (x[:1],)).module(), quantiser)
    with torch.no_grad():
        for image in x.split(1):
            prepared(image)
    torch.export.save(torch.export.export(convert_pt2e(prepared), (x[:1],)), folder / "int8.pt2")
    return outlast.load(folder / "int8.pt2")


def by_onnxruntime(model, x, folder):
    class Images(ort.CalibrationDataReader):
        left = iter([{"x": image.numpy()} for image in x.split(1)])

        def get_next(self):
            return next(self.left, None)

    torch.onnx.export(
        model, (x[:1],), folder / "float.onnx", input_names=["x"], external_data=False, verbose=False
    )
    ort.quantize_static(folder / "float.onnx", folder / "int8.onnx", Images(), per_channel=True)
    return outlast.load(folder / "int8.onnx")


def floor(path, x):
    """The seconds that onnxruntime takes for the images: the least that a fault could cost there."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    return min(
        timed(lambda: [session.run(None, {"x": row.numpy()}) for row in x.split(1)])[0] for _ in range(5)
    )


FORMS = {"torchao": by_torchao, ".pt2": by_pt2e, ".onnx": by_onnxruntime}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--faults", type=int, default=1000, help="To replay, on 8 images.")
    parser.add_argument("--pairs", type=int, default=20_000, help="To assess, on 32 images.")
    parser.add_argument("--keep", type=Path, help="A folder for the models' files.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, x = pretrained(options.images, 32)
    with tempfile.TemporaryDirectory() as scratch:
        for form in options.forms:
            quantised = FORMS[form](model, x, options.keep or Path(scratch))
            print(f"\n{form}: {outlast.inventory(quantised).bits.sum() / 8e6:.2f} MB", flush=True)
            compare(form, quantised, x[:8], options.faults, 16, 0, on="memory")
            if form == ".onnx":
                least = floor((options.keep or Path(scratch)) / "int8.onnx", x[:8]) * options.faults
                print(f"  onnxruntime, with no time for injecting: {least:.1f} s")
            for on in ("links", "memory") if options.pairs else ():
                seconds, found = timed(
                    outlast.assess, quantised, x, on=on, budget=options.pairs, jobs=ONE_WORKER
                )
                rate = f"{found.sdc.value:.3%} ({found.sdc.low:.3%} to {found.sdc.high:.3%})"
                print(f"  assess {on}: {rate} in {seconds:.0f} s ({found.route})", flush=True)


if __name__ == "__main__":
    main()
