"""Models from ONNX and .pt2 files, as programs of steps that a small interpreter runs."""
